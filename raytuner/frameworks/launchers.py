"""Finds the launcher in a command, and gives it the processes and the meeting point of one layout."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from raytuner.frameworks.flags import flag_name
from raytuner.launch.edits import late
from raytuner.space.candidate import Candidate

if TYPE_CHECKING:
    from raytuner.frameworks.invocation import Invocation

_PROGRAMS = {"torchrun": "torchrun", "deepspeed": "deepspeed", "accelerate": "accelerate"}
_MODULES = {
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torchrun",
    "accelerate.commands.launch": "accelerate",
    "paddle.distributed.launch": "paddle",
}
# Any other option takes a value, and the first word that is neither is the script.
_SWITCHES = {
    *("--no-python", "--standalone", "--run-path", "--use-env", "--virtual-local-rank", "-q", "--quiet"),
    *("--no-local-rank", "--no-ssh", "--no-ssh-check", "--force-multi", "--save-pid", "--bind-cores-to-rank"),
    *("--cpu", "--multi-gpu", "--tpu", "--use-deepspeed", "--use-fsdp", "--use-megatron-lm", "--debug"),
    *("--use-parallelism-config", "--same-network", "--enable-cpu-affinity", "--downcast-bf16"),
    *("--dynamo-use-fullgraph", "--dynamo-use-dynamic", "--dynamo-use-regional-compilation"),
    *("--fp8-use-autocast-during-eval", "-m", "--module"),
}


@dataclass(frozen=True)
class Parts:
    kind: str | None
    program: list[str]
    options: list[str]
    script: list[str]
    """The script and its arguments; without a launcher, the whole command."""


def split_command(words: list[str]) -> Parts:
    for index, word in enumerate(words):
        is_module = index > 0 and words[index - 1] == "-m"
        if kind := _MODULES.get(word) if is_module else _PROGRAMS.get(Path(word).name):
            start = end = index + 1 + (words[index + 1 : index + 2] == ["launch"])
            while end < len(words) and words[end].startswith("-"):
                end += 1 if "=" in words[end] or flag_name(words[end]) in _SWITCHES else 2
            return Parts(kind, words[:start], words[start:end], words[end:])
        if is_module or word.endswith((".py", ".sh")) or word.startswith("--"):
            break
    return Parts(None, [], [], words)


def place_launcher(call: "Invocation", layout: Candidate, is_final: bool) -> None:
    if call.launcher_name == "torchrun":
        _place_torchrun(call, layout, is_final)
    elif call.launcher_name == "accelerate":
        _place_accelerate(call, layout, is_final)
    elif call.launcher_name == "deepspeed":
        _place_deepspeed(call, layout, is_final)


def _replace(call: "Invocation", **options: object) -> None:
    call.launcher.remove(*(f"--{name}" for name in options))
    call.launcher.words[:0] = [f"--{name}={value}" for name, value in options.items()]


def _place_torchrun(call: "Invocation", layout: Candidate, is_final: bool) -> None:
    call.launcher.remove("--standalone", "--rdzv-backend", "--rdzv-endpoint", "--rdzv-id", "--rdzv-conf")
    if not is_final:
        # These would hide the rank that prints the metric, or a failure.
        call.launcher.remove("--local-ranks-filter", "--redirects", "-r", "--tee", "-t", "--log-dir", "--max-restarts")
    meeting = {name: late(name) for name in ("node_rank", "master_addr", "master_port")}
    _replace(call, nproc_per_node=layout.num_gpus // layout.nodes, nnodes=layout.nodes, **meeting)


def _place_accelerate(call: "Invocation", layout: Candidate, is_final: bool) -> None:
    options = call.launcher
    options.remove("--rdzv_backend", "--rdzv_conf", "--gpu_ids")
    if not is_final:
        options.remove("--tee", "-t", "--log_dir", "--max_restarts")
    if options.has("--cpu"):
        # Under --cpu it starts one process, whatever the count.
        call.env["ACCELERATE_USE_CPU"] = "true"
    options.remove("--cpu", "--multi_gpu")
    if layout.num_gpus > 1 and not options.has("--use_deepspeed", "--use_fsdp", "--use_megatron_lm"):
        options.words.insert(0, "--multi_gpu")
    _replace(
        call,
        num_processes=layout.num_gpus,
        num_machines=layout.nodes,
        machine_rank=late("node_rank"),
        main_process_ip=late("master_addr"),
        main_process_port=late("master_port"),
        gpu_ids="all",
    )


def _place_deepspeed(call: "Invocation", layout: Candidate, is_final: bool) -> None:
    # With a count or a selection of GPUs it would ignore the devices that the trial was given.
    call.launcher.remove("--num_gpus", "--num_accelerators", "--num_nodes", "--include", "-i", "--exclude", "-e")
    call.launcher.remove("--hostfile", "-H", "--no_ssh", "--force_multi", "--node_rank", "--master_addr")
    if not is_final:
        call.launcher.remove("--enable_each_rank_log")
    if layout.nodes == 1:
        _replace(call, hostfile="/dev/null", master_port=late("master_port"))
        return
    # Without ssh the names are only counted.
    hosts = "".join(f"node{rank} slots={layout.num_gpus // layout.nodes}\n" for rank in range(layout.nodes))
    meeting = {name: late(name) for name in ("node_rank", "master_addr", "master_port")}
    call.launcher.words.insert(0, "--no_ssh")
    _replace(call, hostfile=call.write("hostfile", hosts), **meeting)
