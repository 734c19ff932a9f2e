"""All that raytuner knows of launchers such as torchrun: how to find one in a command, and what to tell it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from raytuner.command.flags import Flags, flag_name
from raytuner.command.rendered import late
from raytuner.core.candidate import Candidate
from raytuner.job.settings import CommandSettings

MEETING_POINT = ("master_addr", "master_port", "node_rank")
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


class EditedCommand(Protocol):
    """What `place_launcher` needs of the command that a framework is editing."""

    launcher_name: str | None
    launcher: Flags
    env: dict[str, str]

    def write(self, name: str, content: str) -> str: ...


def starts_own_ranks(settings: CommandSettings) -> bool:
    """Whether the command is to be started once per node, instead of once per GPU."""
    if settings.launcher:
        return settings.launcher == "per_node"
    # Paddle's launcher does not count, as a framework takes it out of a trial's command.
    names_a_module = any(_MODULES.get(word) not in (None, "paddle") for word in settings.words[:4])
    return names_a_module or any(Path(word).name in _PROGRAMS for word in settings.words[:1])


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


def place_launcher(call: EditedCommand, layout: Candidate, is_final: bool) -> None:
    """Gives the command's launcher the process count and the meeting point of one layout."""
    if call.launcher_name == "torchrun":
        _place_torchrun(call, layout, is_final)
    elif call.launcher_name == "accelerate":
        _place_accelerate(call, layout, is_final)
    elif call.launcher_name == "deepspeed":
        _place_deepspeed(call, layout, is_final)


def _replace(call: EditedCommand, **options: object) -> None:
    call.launcher.remove(*(f"--{name}" for name in options))
    call.launcher.words[:0] = [f"--{name}={value}" for name, value in options.items()]


def _place_torchrun(call: EditedCommand, layout: Candidate, is_final: bool) -> None:
    call.launcher.remove("--standalone", "--rdzv-backend", "--rdzv-endpoint", "--rdzv-id", "--rdzv-conf")
    if not is_final:
        # These would hide the rank that prints the metric, or a failure.
        call.launcher.remove("--local-ranks-filter", "--redirects", "-r", "--tee", "-t", "--log-dir", "--max-restarts")
    meeting = {name: late(name) for name in ("node_rank", "master_addr", "master_port")}
    _replace(call, nproc_per_node=layout.num_gpus // layout.nodes, nnodes=layout.nodes, **meeting)


def _place_accelerate(call: EditedCommand, layout: Candidate, is_final: bool) -> None:
    options = call.launcher
    options.remove("--rdzv_backend", "--rdzv_conf", "--gpu_ids")
    if not is_final:
        options.remove("--tee", "-t", "--log_dir", "--max_restarts")
    if options.has("--cpu"):
        # Under --cpu, accelerate starts one process, whatever the count.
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


def _place_deepspeed(call: EditedCommand, layout: Candidate, is_final: bool) -> None:
    # With a count or a selection of GPUs, DeepSpeed would ignore the devices that the trial was given.
    call.launcher.remove("--num_gpus", "--num_accelerators", "--num_nodes", "--include", "-i", "--exclude", "-e")
    call.launcher.remove("--hostfile", "-H", "--no_ssh", "--force_multi", "--node_rank", "--master_addr")
    if not is_final:
        call.launcher.remove("--enable_each_rank_log")
    if layout.nodes == 1:
        _replace(call, hostfile="/dev/null", master_port=late("master_port"))
        return
    # Without ssh, DeepSpeed only counts the hosts, so their names do not matter.
    hosts = "".join(f"node{rank} slots={layout.num_gpus // layout.nodes}\n" for rank in range(layout.nodes))
    meeting = {name: late(name) for name in ("node_rank", "master_addr", "master_port")}
    call.launcher.words.insert(0, "--no_ssh")
    _replace(call, hostfile=call.write("hostfile", hosts), **meeting)


def with_launcher(words: list[str], candidate: Candidate, per_node: bool, is_paddle: bool) -> list[str]:
    """The line to run on every node. It adds a launcher, or the flags that torchrun took from the environment."""
    gpus, nodes = candidate.num_gpus // candidate.nodes, candidate.nodes
    if is_paddle and not per_node:
        meeting = [f"--nnodes={nodes}", "--master={master_addr}:{master_port}", "--rank={node_rank}"] * (nodes > 1)
        python, script = (words[0], words[1:]) if Path(words[0]).name.startswith("python") else ("python", words)
        script = script[script[:1] == ["-u"] :]
        return [python, "-m", "paddle.distributed.launch", f"--nproc_per_node={gpus}", *meeting, *script]
    flags = [f"--nproc-per-node={gpus}"]
    if nodes > 1:
        flags += [f"--nnodes={nodes}", *(f"--{name.replace('_', '-')}={{{name}}}" for name in MEETING_POINT)]
    if not per_node:
        return ["torchrun", *flags, "--no-python", *words]
    given = {word.partition("=")[0].replace("_", "-") for word in words}
    missing = [flag for flag in flags if flag.partition("=")[0] not in given and Path(words[0]).name == "torchrun"]
    return [words[0], *missing, *words[1:]]


def with_gpu_count(words: list[str], candidate: Candidate) -> list[str]:
    """For a command that `place_launcher` has edited. In a trial, DeepSpeed counts the visible devices instead."""
    if candidate.nodes == 1 and Path(words[0]).name == "deepspeed":
        return [words[0], f"--num_gpus={candidate.num_gpus}", *words[1:]]
    return words
