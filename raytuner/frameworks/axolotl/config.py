"""axolotl's YAML file with the flags that override it, its sharding, and its program."""

from collections.abc import Mapping, MutableMapping
from typing import Any

from raytuner.frameworks import Fact, Flags, Invocation, Launcher, Ranks
from raytuner.frameworks.deepspeed.config import sharding_in
from raytuner.frameworks.huggingface.arguments import TrainerArguments
from raytuner.frameworks.state_sharding import FSDP_STRATEGIES, StateSharding, fsdp_sharding, fsdp_strategy

_OF_ACCELERATE = ("num_processes", "num_machines", "machine_rank", "main_process_ip", "main_process_port")
_OF_TORCHRUN = ("nproc_per_node", "nnodes", "node_rank", "master_addr", "master_port")
_OF_MEETING = ("standalone", "rdzv_backend", "rdzv_endpoint", "rdzv_id", "multi_gpu", "gpu_ids")
_NEW_FSDP = {"auto_wrap_policy": "TRANSFORMER_BASED_WRAP", "state_dict_type": "FULL_STATE_DICT"}


def config_of(call: Invocation) -> TrainerArguments:
    words = call.words
    for before, word in zip(["", *words], words):
        if word.endswith((".yaml", ".yml")) and before not in ("--cloud", "--sweep", "--config_file"):
            return TrainerArguments(call, call.edit(word)[1])
    raise call.error("the command names no YAML file; give the one that axolotl trains by")


def deepspeed_keys(call: Invocation) -> MutableMapping[str, Any] | None:
    """Of the trial's own copy. None if the training does not use DeepSpeed."""
    given = (config := config_of(call)).get("deepspeed")
    if not isinstance(given, str):
        return given or None
    path, keys = call.edit(given)
    config.set(deepspeed=path)
    return keys


def own_sharding(call: Invocation) -> StateSharding:
    if (zero := deepspeed_keys(call)) is not None:
        return sharding_in(zero)
    config, keys = config_of(call), _fsdp_keys(call)
    options = config.get("fsdp") or ()
    if not (options or keys):
        return StateSharding()
    if _is_second_version(call):
        # axolotl passes the key on only if it is true, and accelerate's default is false.
        return fsdp_sharding(bool(keys.get("reshard_after_forward")), bool(keys.get("offload_params")))
    strategy = keys.get("sharding_strategy") or next((each for each in options if each in FSDP_STRATEGIES), True)
    return fsdp_sharding(strategy, bool(keys.get("offload_params")) or "offload" in options)


def set_fsdp(call: Invocation, sharding: StateSharding, recomputes: bool | None) -> None:
    """`recomputes` is for FSDP's own recompute, and None leaves that as it is."""
    config, keys = config_of(call), _fsdp_keys(call)
    options, is_second = [*(config.get("fsdp") or ())], _is_second_version(call) or not (keys or config.get("fsdp"))
    if not sharding.stage:
        config.remove("fsdp", "fsdp_config", "fsdp_version")
        return
    wanted: dict[str, Any] = {} if recomputes is None else {"activation_checkpointing": recomputes}
    wanted |= {"offload_params": sharding.offload == "all"}
    if is_second:
        wanted |= {"reshard_after_forward": sharding.stage == 3} | ({} if keys else _NEW_FSDP)
        config.set(**{} if _is_second_version(call) else {"fsdp_version": 2})
    else:
        wanted["sharding_strategy"] = fsdp_strategy(sharding).upper()
        others = [each for each in options if each not in (*FSDP_STRATEGIES, "offload")]
        config.set(**{"fsdp": [fsdp_strategy(sharding), *others]} if options else {})
    spelled = dict(config.get("fsdp_config") or {})
    prefix = "fsdp_" * any(key.startswith("fsdp_") and key != "fsdp_version" for key in spelled)
    config.set(fsdp_config=spelled | {prefix + key: value for key, value in wanted.items() if value or key in keys})


def _fsdp_keys(call: Invocation) -> dict[str, Any]:
    given = config_of(call).get("fsdp_config")
    return {key.removeprefix("fsdp_"): value for key, value in given.items()} if isinstance(given, Mapping) else {}


def _is_second_version(call: Invocation) -> bool:
    return str(config_of(call).get("fsdp_version") or _fsdp_keys(call).get("version")) == "2"


class AxolotlLauncher(Launcher):
    """It hands what follows a `--` to accelerate or to torchrun."""

    name, commands, is_trainer = "axolotl", ("axolotl train",), True

    def place(self, call: Invocation, ranks: Ranks, is_final: bool) -> None:
        is_torchrun = call.get("--launcher") == "torchrun"
        end = call.words.index("--") if "--" in call.words else len(call.words)
        passed_on, call.words = Flags(call.words[end + 1 :]), call.words[:end]
        for flags in (call, passed_on):
            flags.remove("--launcher", *(f"--{name}" for name in (*_OF_ACCELERATE, *_OF_TORCHRUN, *_OF_MEETING)))
        node_rank, address, port = call.rendezvous.values()
        if is_torchrun or not passed_on.words:
            own = [
                "--launcher",
                "torchrun",
                "--",
                *_options(_OF_TORCHRUN, ranks.per_node, ranks.nodes, node_rank, address, port),
            ]
        else:
            own = ["--", *_options(_OF_ACCELERATE, ranks.total, ranks.nodes, node_rank, address, port)]
        call.words += [*own, *passed_on.words]

    def resources(self, call: Invocation) -> dict[str, Fact | None]:
        total, nodes = (Fact(call.get(flag), flag).whole() for flag in ("--num_processes", "--num_machines"))
        of_torchrun = super().resources(call)
        return {**of_torchrun, "nodes": of_torchrun["nodes"] or nodes, "gpus": total}


def _options(names: tuple[str, ...], *values: object) -> list[str]:
    return [f"--{name}={value}" for name, value in zip(names, values)]
