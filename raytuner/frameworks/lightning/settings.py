"""What a LightningCLI is told, by its config files and its flags, under dotted keys without `init_args`."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from raytuner import Candidate
from raytuner.frameworks import Invocation
from raytuner.frameworks.deepspeed.config import set_batch_and_stage, sharding_in, zero_sharding
from raytuner.frameworks.state_sharding import StateSharding, fsdp_sharding

_MICRO_BATCH_NAMES = ("micro_batch_size", "per_device_train_batch_size", "train_batch_size", "batch_size")
_STRATEGY = "trainer.strategy"


class LightningSettings:
    def __init__(self, call: Invocation) -> None:
        self._call = call
        self._values: dict[str, Any] = {}
        words = ["--config" if word == "-c" else word for word in call.words]
        for word, following in zip(words, [*words[1:], "-"]):
            flag, equals, value = word.partition("=")
            if not flag.startswith("--") or (not equals and following.startswith("-")):
                continue
            key, value = flag.removeprefix("--"), value if equals else following
            if value.endswith((".yaml", ".yml", ".json")) and key in ("config", "trainer", "data", "model"):
                self._take("" if key == "config" else key, call.read(value))
            else:
                self._take(key, _parsed(value) if value.startswith("{") else value)

    def get(self, key: str) -> Any:
        value = self._values.get(key)
        return None if value == "null" else value

    def set(self, key: str, value: object) -> None:
        """Flags at the end of the command win over all files."""
        # Arguments of the strategy that came before its new class would be refused.
        if key == _STRATEGY:
            self._call.remove(*(word.partition("=")[0] for word in self._call.words if word.startswith(f"--{key}.")))
        self._call.set(f"--{key}", value)

    @property
    def strategy(self) -> str:
        return str(self.get(_STRATEGY) or "auto")

    @property
    def micro_batch_key(self) -> str:
        """Lightning leaves the name to the user's classes."""
        for name in _MICRO_BATCH_NAMES:
            for key in self._values:
                if re.fullmatch(rf"(?:data|model)\.(?:(?!val|test|eval|predict)\w+\.)*{name}", key):
                    return key
        return "data.batch_size"

    @cached_property
    def sharding(self) -> StateSharding:
        name = self.strategy.lower()
        if "deepspeed" in name:
            if config := self._deepspeed_config():
                return sharding_in(config)
            if named := re.search(r"stage_(\d)(_offload)?", name):
                return zero_sharding(named[1], bool(named[2]), bool(named[2]))
            stage = self.get(f"{_STRATEGY}.stage")
            return zero_sharding(
                2 if stage is None else stage, self._is_on("offload_optimizer"), self._is_on("offload_parameters")
            )
        if "fsdp" in name:
            return fsdp_sharding(
                self.get(f"{_STRATEGY}.sharding_strategy"), "offload" in name or self._is_on("cpu_offload")
            )
        if "modelparallel" in name:
            raise self._call.error(
                "ModelParallelStrategy splits the model in a way that this adapter does not tune. Tune without a "
                "framework, with placeholders such as --trainer.strategy.tensor_parallel_size {mp_degree}"
            )
        return StateSharding()

    def carry_over_named_strategy(self) -> None:
        """Gives the strategy's class the arguments that a name such as deepspeed_stage_3_offload_nvme stands for."""
        own, arguments = self.sharding, {}
        if own.engine == "DeepSpeed" and own.offload != "none":
            arguments = {"offload_optimizer": "true", "offload_parameters": str(own.offload == "all").lower()}
        if self.strategy.endswith("nvme"):
            arguments |= dict.fromkeys(("remote_device", "offload_params_device", "offload_optimizer_device"), "nvme")
        for name, value in arguments.items():
            self.set(f"{_STRATEGY}.{name}", value)

    def edit_deepspeed_file(self, layout: Candidate) -> bool:
        """Returns whether the strategy has such a file, which then wins over its other arguments."""
        if not (config := self._deepspeed_config()):
            return False
        set_batch_and_stage(config, layout)
        # Lightning refuses a file that sets the accumulation, and DeepSpeed works the global batch out.
        del config["gradient_accumulation_steps"], config["train_batch_size"]
        self.set(f"{_STRATEGY}.config", self._call.write("ds_config.json", config))
        return True

    def _deepspeed_config(self) -> dict[str, Any]:
        given = self.get(f"{_STRATEGY}.config")
        return dict(self._call.read(given) if isinstance(given, str) else given or {})

    def _is_on(self, name: str) -> bool:
        return str(self.get(f"{_STRATEGY}.{name}")).lower() == "true"

    def _take(self, dotted: str, value: Any) -> None:
        key = re.sub(r"^fit\.|\.(?:init_args|class_path)\b", "", dotted)
        if key == _STRATEGY and not isinstance(value, Mapping) and _class(value) != _class(self.strategy):
            self._values = {name: old for name, old in self._values.items() if not name.startswith(f"{key}.")}
        if not isinstance(value, Mapping) or key == f"{_STRATEGY}.config":
            self._values[key] = value
            return
        for name, inner in value.items():
            self._take(f"{dotted}.{name}".lstrip("."), inner)


def _parsed(text: str) -> Any:
    from ruamel.yaml import YAML, YAMLError

    try:
        return YAML(typ="safe", pure=True).load(text)
    except YAMLError:
        return text


def _class(path: object) -> str:
    return str(path).rpartition(".")[2]
