"""The ways in which a Hugging Face Trainer is told to shard: by its own arguments, by accelerate, or by a preset."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, MutableMapping
from copy import deepcopy
from typing import Any

from raytuner import Candidate
from raytuner.frameworks import Constraint, Invocation
from raytuner.frameworks.deepspeed.config import (
    is_offload_device,
    section_of,
    set_batch_and_stage,
    sharding_in,
    shorten_config,
    zero_sharding,
)
from raytuner.frameworks.huggingface.arguments import TrainerArguments
from raytuner.frameworks.huggingface.launchers import AccelerateSettings
from raytuner.frameworks.state_sharding import FSDP_STRATEGIES, StateSharding, fsdp_sharding, fsdp_strategy

_SWIFT_PRESET = re.compile(r"zero(?P<stage>[0-3])|zero(?P<offloading_stage>[23])_offload")
_SWIFT_FSDP_PRESET = {
    "fsdp": "full_shard auto_wrap",
    "fsdp_config": {
        "fsdp_version": 2,
        "auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
        "cpu_ram_efficient_loading": True,
        "state_dict_type": "SHARDED_STATE_DICT",
        "activation_checkpointing": True,
    },
}
_FIRST_TRANSFORMERS_WITH_BARE_FSDP = (5, 10)


class Engine(ABC):
    own: StateSharding
    """As the user's command has it."""
    recomputes = False
    """The user's recompute is FSDP's own, and not the Trainer's."""

    @abstractmethod
    def configure(self, layout: Candidate, may_recompute: bool) -> bool:
        """Returns whether FSDP's own setting now does the layout's recompute, which saves an all-gather."""

    def rules(self) -> Iterator[Constraint]:
        yield from ()

    def shorten(self, loss_scale: int) -> None:
        return

    def deepspeed_config(self) -> Mapping[str, Any]:
        return {}

    def other_degrees(self) -> dict[str, Any]:
        """The kinds of parallelism in DeepSpeed's file that split more than the data."""
        config = self.deepspeed_config()
        degrees = {
            "tensor_parallel.autotp_size": section_of(config, "tensor_parallel").get("autotp_size"),
            "sequence_parallel_size": config.get("sequence_parallel_size"),
        }
        return {name: degree for name, degree in degrees.items() if degree}


def sharding_engine(call: Invocation, arguments: TrainerArguments, is_swift: bool) -> Engine:
    if deepspeed := arguments.get("deepspeed"):
        if is_swift and (preset := _SWIFT_PRESET.fullmatch(str(deepspeed))):
            return _SwiftPreset(arguments, preset)
        path, config = _own_file(call, "deepspeed", deepspeed)
        arguments.set(deepspeed=path)
        return _DeepSpeedFile(config)
    accelerate = AccelerateSettings(call)
    if accelerate.plugin == "DEEPSPEED":
        if not (given := accelerate.get("deepspeed_config_file")):
            return _AccelerateDeepSpeed(accelerate)
        path, config = call.edit(str(given))
        accelerate.set(deepspeed_config_file=path)
        return _DeepSpeedFile(config)
    if accelerate.plugin == "FSDP":
        return _AccelerateFsdp(accelerate, arguments)
    return _TrainerFsdp(call, arguments, is_swift)


def _is_true(value: Any) -> bool:
    return str(value).lower() == "true"


class _DeepSpeedFile(Engine):
    def __init__(self, config: MutableMapping[str, Any]) -> None:
        self._config, self.own = config, sharding_in(config)

    def configure(self, layout: Candidate, may_recompute: bool) -> bool:
        set_batch_and_stage(self._config, layout)
        return False

    def shorten(self, loss_scale: int) -> None:
        shorten_config(self._config, loss_scale)

    def deepspeed_config(self) -> Mapping[str, Any]:
        return self._config


class _SwiftPreset(Engine):
    def __init__(self, arguments: TrainerArguments, preset: re.Match[str]) -> None:
        self._arguments, offloads = arguments, bool(preset["offloading_stage"])
        self.own = zero_sharding(preset["stage"] or preset["offloading_stage"], offloads, offloads)

    def rules(self) -> Iterator[Constraint]:
        def has_preset(c: Candidate) -> bool:
            return (c.offload or self.own.offload) != "optimizer" or c.sharding_stage == 2 or c.num_gpus == 1

        yield Constraint("swift_presets", "ms-swift's presets offload the optimizer alone only at stage 2", has_preset)

    def configure(self, layout: Candidate, may_recompute: bool) -> bool:
        new = self.own.under(layout)
        names = {"none": f"zero{new.stage}", "optimizer": "zero2_offload", "all": "zero3_offload"}
        self._arguments.set(deepspeed=names[new.offload])
        if new.stage < 3:
            self._arguments.remove("zero_hpz_partition_size")
        return False


class _AccelerateDeepSpeed(Engine):
    def __init__(self, settings: AccelerateSettings) -> None:
        self._settings, stage = settings, settings.get("zero_stage")
        devices = (settings.get(f"offload_{part}_device") for part in ("optimizer", "param"))
        self.own = zero_sharding(2 if stage is None else stage, *map(is_offload_device, devices))

    def configure(self, layout: Candidate, may_recompute: bool) -> bool:
        new, settings = self.own.under(layout), self._settings
        settings.set(zero_stage=new.stage, gradient_accumulation_steps=layout.gradient_accumulation_steps)
        if (new.stage == 3) != (self.own.stage == 3):
            settings.set(zero3_init_flag=new.stage == 3, zero3_save_16bit_model=new.stage == 3)
        for part, is_wanted in (("optimizer", new.offload != "none"), ("param", new.offload == "all")):
            is_there = is_offload_device(settings.get(name := f"offload_{part}_device"))
            if is_there != is_wanted and (is_there or new.offload != self.own.offload):
                settings.set(**{name: "cpu" if is_wanted else "none"})
        return False


class _AccelerateFsdp(Engine):
    def __init__(self, settings: AccelerateSettings, arguments: TrainerArguments) -> None:
        self._settings, self._arguments = settings, arguments
        reshards = settings.get("fsdp_reshard_after_forward")
        self._is_first_version = str(settings.get("fsdp_version")) != "2"
        strategy = (self._is_first_version and settings.get("fsdp_sharding_strategy")) or reshards
        self.own = fsdp_sharding(strategy, _is_true(settings.get("fsdp_offload_params")))
        self.recomputes = _is_true(settings.get("fsdp_activation_checkpointing"))

    def configure(self, layout: Candidate, may_recompute: bool) -> bool:
        new, settings = self.own.under(layout), self._settings
        # The Trainer's own arguments would contradict accelerate's.
        self._arguments.remove("fsdp")
        if not new.stage:
            settings.drop_plugin()
            return False
        if self._is_first_version:
            settings.set(fsdp_sharding_strategy=fsdp_strategy(new).upper())
            if settings.get("fsdp_reshard_after_forward") is not None:
                settings.set(fsdp_reshard_after_forward=fsdp_strategy(new).upper())
        else:
            settings.set(fsdp_reshard_after_forward=new.stage == 3)
        if new.offload != self.own.offload:
            settings.set(fsdp_offload_params=new.offload == "all")
        if self.recomputes and layout.use_recompute is not None:
            settings.set(fsdp_activation_checkpointing=layout.use_recompute)
        return self.recomputes


class _TrainerFsdp(Engine):
    """Also stands for a command with plain DDP, as FSDP needs nothing to be installed."""

    def __init__(self, call: Invocation, arguments: TrainerArguments, is_swift: bool) -> None:
        self._call, self._arguments, self._is_swift = call, arguments, is_swift
        given, config = arguments.get("fsdp"), arguments.get("fsdp_config")
        is_on = str(given).lower() not in ("none", "false", "", "[]")
        if is_swift:
            # ms-swift takes one file that holds both of the Trainer's arguments.
            both = _keys_of(call, "fsdp", given) if is_on and given != "fsdp2" else deepcopy(_SWIFT_FSDP_PRESET)
            given, config = both.get("fsdp", "full_shard auto_wrap"), both.get("fsdp_config")
        # The Trainer lets a prefixed key win over a plain one.
        keys = sorted(_keys_of(call, "fsdp_config", config or {}).items(), key=lambda item: item[0].startswith("fsdp_"))
        self._config = {key.removeprefix("fsdp_"): value for key, value in keys}
        is_bare = (
            _is_true(given) if is_on else (call.version("transformers") or ()) >= _FIRST_TRANSFORMERS_WITH_BARE_FSDP
        )
        options = re.findall(r"\w+", str(given if is_on else "full_shard auto_wrap").lower())
        self._options = None if is_bare and not is_swift else options
        """The words of `--fsdp "full_shard auto_wrap"`. None for the newer form, in which the file says all."""
        options = self._options or []
        strategy = self._config.get("reshard_after_forward", next((o for o in options if o in FSDP_STRATEGIES), True))
        offloads = "offload" in options or _is_true(self._config.get("cpu_offload"))
        self.own = fsdp_sharding(strategy, offloads) if is_on else StateSharding()
        self.recomputes = is_on and _is_true(self._config.get("activation_checkpointing"))

    def configure(self, layout: Candidate, may_recompute: bool) -> bool:
        new, arguments, config, options = self.own.under(layout), self._arguments, self._config, self._options
        arguments.remove("fsdp", "fsdp_config")
        if not new.stage:
            return False
        version = str(config.get("version", 2 if options is None or self._is_swift else None))
        if version == "2" or options is None or "reshard_after_forward" in config:
            is_switch = version == "2" or isinstance(config.get("reshard_after_forward"), bool)
            config["reshard_after_forward"] = new.stage == 3 if is_switch else fsdp_strategy(new)
        if new.offload == "all" and options is None:
            config["cpu_offload"] = True
        elif new.offload != "all":
            config.pop("cpu_offload", None)
        # FSDP recomputes the units that it wraps, so without any it would recompute nothing.
        wraps_layers = options is None or "auto_wrap" in options
        # Before transformers 5, the key-value cache stays on under it, and the second forward pass crashes.
        is_safe = (self._call.version("transformers") or ()) >= (5,)
        recomputes = self.recomputes or self._is_swift or (may_recompute and wraps_layers and is_safe)
        if recomputes and layout.use_recompute is not None:
            config["activation_checkpointing"] = layout.use_recompute
        kept = [option for option in options or () if option not in (*FSDP_STRATEGIES, "offload")]
        words = " ".join([fsdp_strategy(new), *kept, *["offload"] * (new.offload == "all")])
        if self._is_swift:
            config["fsdp_version"] = config.pop("version", 2)
            arguments.set(fsdp=self._call.write("fsdp.json", {"fsdp": words, "fsdp_config": config}))
            return True
        if options is None:
            arguments.switch_on("fsdp")
        else:
            arguments.set(fsdp=words)
        if config:
            arguments.set(fsdp_config=self._call.write("fsdp_config.json", config))
        return recomputes and (self.recomputes or layout.use_recompute is not None)


def _keys_of(call: Invocation, name: str, given: Any) -> dict[str, Any]:
    """For an argument that is a path, JSON text or keys."""
    if isinstance(given, str) and given.lstrip().startswith("{"):
        try:
            given = json.loads(given)
        except ValueError as error:
            raise call.error(f"--{name} is not valid JSON: {error}") from None
    if not isinstance(given, str | Mapping):
        raise call.error(f"--{name} needs a file")
    return dict(call.read(given) if isinstance(given, str) else given)


def _own_file(call: Invocation, name: str, given: Any) -> tuple[str, MutableMapping[str, Any]]:
    if isinstance(given, str) and not given.lstrip().startswith("{"):
        return call.edit(given)
    config = _keys_of(call, name, given)
    return call.write(f"{name}.json", config), config
