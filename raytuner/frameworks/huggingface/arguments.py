"""The arguments of a Trainer in Hugging Face's style: flags, `key=value` overrides, and a JSON or YAML file."""

from collections.abc import Mapping, MutableMapping
from typing import Any

from raytuner.frameworks import Flags, Invocation

_CONFIG_FLAGS = ("--config", "--config_file", "--config_path", "--cfg", "--args_file", "--training_config", "--yaml")
_CONFIG_SUFFIXES = (".json", ".yaml", ".yml")
_TRUE = ("true", "t", "yes", "y", "1")
_MICRO_BATCH = "per_device_train_batch_size"
_TRAINER_KEYS = {_MICRO_BATCH, "gradient_accumulation_steps", "num_train_epochs", "output_dir", "deepspeed", "fsdp"}


class TrainerArguments:
    def __init__(self, call: Invocation, keys: MutableMapping[str, Any] | None = None) -> None:
        """`keys` are those of the trainer's file, for a caller that has found it."""
        self._call = call
        self._keys = _positional_file(call) if keys is None else keys
        if self._keys is None:
            self._keys = _file_after_a_flag(call)
        overridden = [name for name in self._call.overrides() if name.rpartition(".")[2] == _MICRO_BATCH]
        self._hydra_group: str | None = None
        """A script that has no file and is given its micro batch as an override gets all its arguments that way."""
        if self._keys is None and overridden:
            self._hydra_group = overridden[-1].removesuffix(_MICRO_BATCH)

    def shorten(self, steps: int) -> None:
        """It then logs every step, and neither loads, saves, evaluates nor reports."""
        self.remove("resume_from_checkpoint", "load_best_model_at_end", "logging_dir", "do_eval", "do_predict")
        self.set(max_steps=steps, logging_strategy="steps", logging_steps=1, disable_tqdm=True)
        self.set(save_strategy="no", report_to="none", output_dir=f"{self._call.trial_dir}/output")

    def get(self, name: str) -> Any:
        """True for a flag without a value; None for an argument that is absent."""
        if self._call.has(f"--{name}"):
            value = self._call.get(f"--{name}")
            return True if value is None else value
        if (value := self._call.overrides().get(f"{self._hydra_group or ''}{name}")) is not None:
            return None if value == "null" else value
        return (self._keys or {}).get(name)

    def is_on(self, name: str) -> bool:
        return str(self.get(name)).lower() in _TRUE

    def set(self, **values: Any) -> None:
        self.remove(*values)
        for name, value in values.items():
            text = str(value).lower() if isinstance(value, bool) else value
            if self._keys is not None:
                self._keys[name] = value
            elif self._hydra_group is not None:
                self._call.words.append(f"++{self._hydra_group}{name}={text}")
            else:
                self._call.set(f"--{name}", text)

    def switch_on(self, name: str) -> None:
        """For an argument whose flag takes no `true`."""
        if self._keys is None and self._hydra_group is None:
            self.remove(name)
            self._call.switch(f"--{name}", True)
        else:
            self.set(**{name: True})

    def remove(self, *names: str) -> None:
        self._call.remove(*(f"--{negation}{name}" for name in names for negation in ("", "no_")))
        keys = {f"{self._hydra_group or ''}{name}" for name in names}
        self._call.words = [word for word in self._call.words if not keys & Flags([word]).overrides().keys()]
        if self._keys is not None:
            for name in names:
                self._keys.pop(name, None)


def _positional_file(call: Invocation) -> MutableMapping[str, Any] | None:
    for before, word in zip(call.words, call.words[1:]):
        if (
            word.endswith(_CONFIG_SUFFIXES)
            and not before.startswith("-")
            and not word.startswith("-")
            and not Flags([word]).overrides()
        ):
            return call.edit(word)[1]
        if word.startswith("--"):
            break
    return None


def _file_after_a_flag(call: Invocation) -> MutableMapping[str, Any] | None:
    """Such a flag may as well name a model's config, so the file has to hold some of the Trainer's arguments."""
    if call.launcher_name == "trl":
        return call.edit(path)[1] if (path := call.get("--config")) else None
    for path in filter(None, map(call.get, _CONFIG_FLAGS)):
        keys = call.read(path, optional=True) if path.endswith(_CONFIG_SUFFIXES) else {}
        sections = [name for name, value in keys.items() if isinstance(value, Mapping) and _MICRO_BATCH in value]
        if sections:
            return call.edit(path)[1][sections[0]]
        if _TRAINER_KEYS & keys.keys():
            return call.edit(path)[1]
    return None


def has_own_parser(call: Invocation) -> bool:
    return "add_argument(" in call.source and "TrainingArguments" not in call.source
