"""What `accelerate launch` is told: its flags, laid over its config file. TRL's program passes both on to it."""

from collections.abc import Mapping, MutableMapping
from copy import deepcopy
from typing import Any

from raytuner.command.config_files import quoted_where_needed
from raytuner.command.draft import Draft, sources_of

_PLUGIN_FLAGS = {"DEEPSPEED": "--use_deepspeed", "FSDP": "--use_fsdp", "MEGATRON_LM": "--use_megatron_lm"}
_SECTIONS = {"DEEPSPEED": "deepspeed_config", "FSDP": "fsdp_config"}
_FSDP_PRESET: dict[str, Any] = {
    "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
    "fsdp_cpu_ram_efficient_loading": True,
    "fsdp_state_dict_type": "FULL_STATE_DICT",
}
_FIRST_FSDP = {"fsdp_version": 1, "fsdp_backward_prefetch": "BACKWARD_PRE", "fsdp_forward_prefetch": True}
_ZERO_3 = {"zero_stage": 3, "zero3_init_flag": True, "zero3_save_16bit_model": True}
_TRL_PRESETS: dict[str, dict[str, Any]] = {
    "single_gpu": {"distributed_type": "NO", "num_processes": 1},
    "multi_gpu": {"distributed_type": "MULTI_GPU"},
    "zero1": {"distributed_type": "DEEPSPEED", "deepspeed_config": {"zero_stage": 1}},
    "zero2": {"distributed_type": "DEEPSPEED", "deepspeed_config": {"zero_stage": 2}},
    "zero3": {"distributed_type": "DEEPSPEED", "deepspeed_config": _ZERO_3},
    "fsdp1": {"distributed_type": "FSDP", "fsdp_config": _FSDP_PRESET | _FIRST_FSDP},
    "fsdp2": {"distributed_type": "FSDP", "fsdp_config": _FSDP_PRESET | {"fsdp_version": 2}},
}
"""What the names mean that TRL takes in place of a file."""


class AccelerateSettings:
    """Empty for a command that does not go through accelerate."""

    def __init__(self, draft: Draft) -> None:
        self._draft, self._is_trl = draft, draft.launcher_name == "trl"
        self.options = draft if self._is_trl else draft.launcher
        self.path: str | None = None
        if self._is_trl or draft.launcher_name == "accelerate":
            in_trl_file = self._trl_keys().get("accelerate_config")
            given = self.options.get("--config_file", "--accelerate_config") or in_trl_file
            ignores_default = self.options.has("--cpu") or (self._is_trl and self.options.has("--nproc_per_node"))
            self.path = given or (None if ignores_default else sources_of(draft).default_accelerate_config)
        if self._is_trl and self.path in _TRL_PRESETS:
            basics = {"compute_environment": "LOCAL_MACHINE", "mixed_precision": "bf16", "rdzv_backend": "static"}
            preset = deepcopy(_TRL_PRESETS[str(self.path)])
            self._keys: MutableMapping[str, Any] = {**basics, "num_processes": 8, **preset}
        else:
            self._keys = draft.read(self.path) if self.path else {}

    @property
    def plugin(self) -> str | None:
        """DEEPSPEED, FSDP or MEGATRON_LM."""
        if self._draft.launcher_name not in ("accelerate", "trl"):
            return None
        by_flag = next((plugin for plugin, flag in _PLUGIN_FLAGS.items() if self.options.has(flag)), None)
        in_file = None if self.options.has("--multi_gpu") else str(self._keys.get("distributed_type")).upper()
        return by_flag or (in_file if in_file in _PLUGIN_FLAGS else None)

    def get(self, name: str) -> Any:
        if self._draft.launcher_name not in ("accelerate", "trl"):
            return None
        if (value := self.options.get(f"--{name}")) is not None:
            return value
        sections = [self._keys.get(_SECTIONS.get(self.plugin or "", "")), self._keys.get("parallelism_config")]
        holders = [self._trl_keys(), *(each for each in sections if isinstance(each, Mapping)), self._keys]
        return next((holder[name] for holder in holders if holder.get(name) is not None), None)

    def set(self, **values: Any) -> None:
        """For the keys of the plug-in's section."""
        for name, value in values.items():
            if self.options.has(_PLUGIN_FLAGS[str(self.plugin)], f"--{name}"):
                self.options.set(f"--{name}", str(value).lower() if isinstance(value, bool) else value)
            else:
                keys, section = self._own_keys(), _SECTIONS[str(self.plugin)]
                keys[section] = keys.get(section) or {}
                keys[section][name] = quoted_where_needed(value)

    def drop_plugin(self) -> None:
        if self.path:
            keys = self._own_keys()
            keys["distributed_type"] = quoted_where_needed("NO")
            for section in _SECTIONS.values():
                keys.pop(section, None)
        self.options.remove(*_PLUGIN_FLAGS.values())

    def _trl_keys(self) -> Mapping[str, Any]:
        """TRL hands the keys of its own file that it does not know to the launcher."""
        path = self._draft.get("--config") if self._is_trl else None
        return self._draft.read(path) if path else {}

    def _own_keys(self) -> MutableMapping[str, Any]:
        if self._is_trl and self.path in _TRL_PRESETS:
            self.path = self._draft.write("accelerate.yaml", self._keys)
        else:
            self.path, self._keys = self._draft.edit(str(self.path))
        if "accelerate_config" in self._trl_keys():
            del self._draft.edit(str(self._draft.get("--config")))[1]["accelerate_config"]
        self.options.remove("--config_file", "--accelerate_config")
        # In front of a launcher's `-m`, which has to stay the last of its options.
        place = len(self.options.words) if self._is_trl else 0
        self.options.words[place:place] = ["--accelerate_config" if self._is_trl else "--config_file", self.path]
        return self._keys
