"""What starts a Trainer's ranks: `accelerate launch`, and the programs of TRL, LLaMA-Factory and ms-swift."""

from collections.abc import Mapping, MutableMapping
from copy import deepcopy
from typing import Any, ClassVar

from raytuner.frameworks import Fact, Invocation, Launcher, Ranks

_ACCELERATE_OPTIONS = ("num_processes", "num_machines", "main_process_port", "mixed_precision", "multi_gpu")
_TORCHRUN_OPTIONS = (
    *("--nproc-per-node", "--nnodes", "--master-addr", "--master-port", "--node-rank", "--standalone"),
    *("--rdzv-backend", "--rdzv-endpoint", "--rdzv-id", "--rdzv-conf"),
)
_FIRST_TRL_WITH_TORCHRUN = (1, 20)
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
    """Its flags, laid over its config file. TRL passes both on to it. Empty for a command with another launcher."""

    def __init__(self, call: Invocation) -> None:
        self._call, self._is_trl = call, call.launcher_name == "trl"
        self.options = call if self._is_trl else call.launcher
        self.path: str | None = None
        if self._is_trl or call.launcher_name == "accelerate":
            in_trl_file = self._trl_keys().get("accelerate_config")
            given = self.options.get("--config_file", "--accelerate_config") or in_trl_file
            ignores_default = self.options.has("--cpu") or (self._is_trl and self.options.has("--nproc_per_node"))
            self.path = given or (None if ignores_default else _default_config(call))
        if self._is_trl and self.path in _TRL_PRESETS:
            basics = {"compute_environment": "LOCAL_MACHINE", "mixed_precision": "bf16", "rdzv_backend": "static"}
            preset = deepcopy(_TRL_PRESETS[str(self.path)])
            self._keys: MutableMapping[str, Any] = {**basics, "num_processes": 8, **preset}
        else:
            self._keys = call.read(self.path) if self.path else {}

    @property
    def plugin(self) -> str | None:
        """DEEPSPEED, FSDP or MEGATRON_LM."""
        if self._call.launcher_name not in ("accelerate", "trl"):
            return None
        by_flag = next((plugin for plugin, flag in _PLUGIN_FLAGS.items() if self.options.has(flag)), None)
        in_file = None if self.options.has("--multi_gpu") else str(self._keys.get("distributed_type")).upper()
        return by_flag or (in_file if in_file in _PLUGIN_FLAGS else None)

    def get(self, name: str) -> Any:
        if self._call.launcher_name not in ("accelerate", "trl"):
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
                keys[section][name] = value

    def drop_plugin(self) -> None:
        if self.path:
            keys = self._own_keys()
            keys["distributed_type"] = "NO"
            for section in _SECTIONS.values():
                keys.pop(section, None)
        self.options.remove(*_PLUGIN_FLAGS.values())

    def _trl_keys(self) -> Mapping[str, Any]:
        """TRL hands the keys of its own file that it does not know to the launcher."""
        path = self._call.get("--config") if self._is_trl else None
        return self._call.read(path) if path else {}

    def _own_keys(self) -> MutableMapping[str, Any]:
        if self._is_trl and self.path in _TRL_PRESETS:
            self.path = self._call.write("accelerate.yaml", self._keys)
        else:
            self.path, self._keys = self._call.edit(str(self.path))
        if "accelerate_config" in self._trl_keys():
            del self._call.edit(str(self._call.get("--config")))[1]["accelerate_config"]
        self.options.remove("--config_file", "--accelerate_config")
        # In front of a launcher's `-m`, which has to stay the last of its options.
        place = len(self.options.words) if self._is_trl else 0
        self.options.words[place:place] = ["--accelerate_config" if self._is_trl else "--config_file", self.path]
        return self._keys


def _default_config(call: Invocation) -> str | None:
    home, cache, own = (call.variable(name, inherited=True) for name in ("HOME", "XDG_CACHE_HOME", "HF_HOME"))
    path = f"{own or (cache or f'{home}/.cache') + '/huggingface'}/accelerate/default_config.yaml"
    return None if call.text(path) is None else path


class Accelerate(Launcher):
    name = "accelerate"
    commands: ClassVar[tuple[str, ...]] = ("accelerate launch", "-m accelerate.commands.launch")
    switches = (
        *("--cpu", "--multi-gpu", "--tpu", "--use-deepspeed", "--use-fsdp", "--use-megatron-lm", "--debug", "-q"),
        *("--use-parallelism-config", "--same-network", "--enable-cpu-affinity", "--downcast-bf16", "--quiet"),
        *("--dynamo-use-fullgraph", "--dynamo-use-dynamic", "--dynamo-use-regional-compilation"),
        *("--fp8-use-autocast-during-eval", "--no-python", "-m", "--module"),
    )

    def place(self, call: Invocation, ranks: Ranks, is_final: bool) -> None:
        settings = AccelerateSettings(call)
        options, plugin = settings.options, settings.plugin
        options.remove("--rdzv_backend", "--rdzv_conf", "--gpu_ids")
        if not is_final:
            options.remove("--tee", "-t", "--log_dir", "--max_restarts")
        if options.has("--cpu"):
            # Under --cpu, accelerate starts one process, whatever the count.
            call.env["ACCELERATE_USE_CPU"] = "true"
        options.remove("--cpu", "--multi_gpu")
        if ranks.total > 1 and not plugin:
            self.set_options(call, "--multi_gpu")
        if ranks.nodes > 1 and plugin == "DEEPSPEED":
            # Its default would start the other nodes once more, through ssh.
            settings.set(deepspeed_multinode_launcher="standard")
        self.set_options(
            call,
            num_processes=ranks.total,
            num_machines=ranks.nodes,
            machine_rank=call.rendezvous["node_rank"],
            main_process_ip=call.rendezvous["master_addr"],
            main_process_port=call.rendezvous["master_port"],
            gpu_ids="all",
        )

    def resources(self, call: Invocation) -> dict[str, Fact | None]:
        settings, of_torchrun = AccelerateSettings(call), super().resources(call)

        def stated(name: str) -> Fact | None:
            origin = (
                f"--{name}" if settings.options.has(f"--{name}") else f"{name} in {settings.path or 'the config file'}"
            )
            return Fact(settings.get(name), origin).whole()

        return {**of_torchrun, "nodes": of_torchrun["nodes"] or stated("num_machines"), "gpus": stated("num_processes")}

    def default_config(self, call: Invocation) -> str | None:
        return _default_config(call)


class Trl(Accelerate):
    name, is_trainer = "trl", True
    commands = tuple(f"trl {verb}" for verb in ("sft", "dpo", "grpo", "kto", "reward", "rloo"))

    def place(self, call: Invocation, ranks: Ranks, is_final: bool) -> None:
        """TRL hands the flags that it does not know to accelerate, and in recent releases to torchrun."""
        settings, is_recent = AccelerateSettings(call), (call.version("trl") or ()) >= _FIRST_TRL_WITH_TORCHRUN
        names_accelerate = settings.path or settings.plugin or any(map(settings.get, _ACCELERATE_OPTIONS))
        uses_torchrun = not names_accelerate and (call.has(*_TORCHRUN_OPTIONS) or is_recent)
        (Launcher if uses_torchrun else Accelerate).place(self, call, ranks, is_final)


class Swift(Launcher):
    """It takes torchrun's options from variables."""

    name, is_trainer, takes_all_gpus = "swift", True, False
    commands = tuple(f"{program} {verb}" for program in ("swift", "megatron") for verb in ("sft", "pt", "rlhf"))

    def place(self, call: Invocation, ranks: Ranks, is_final: bool) -> None:
        values = {"nproc_per_node": ranks.per_node, "nnodes": ranks.nodes, **call.rendezvous}
        call.env |= {name.upper(): str(value) for name, value in values.items()}

    def resources(self, call: Invocation) -> dict[str, Fact | None]:
        names = {"nodes": "NNODES", "gpus_per_node": "NPROC_PER_NODE"}
        return {key: Fact(call.variable(name, inherited=True), name).whole() for key, name in names.items()}


class LlamaFactory(Swift):
    name, takes_all_gpus = "llamafactory", True
    commands = ("llamafactory-cli train", "llamafactory.cli train", "lmf train")

    def place(self, call: Invocation, ranks: Ranks, is_final: bool) -> None:
        call.env["FORCE_TORCHRUN"] = "1"
        super().place(call, ranks, is_final)
