"""Tells a command's launcher how many ranks to start, and where they meet."""

from pathlib import Path

from raytuner.command.accelerate_settings import AccelerateSettings
from raytuner.command.draft import Draft, sources_of
from raytuner.command.flags import Flags, flag_name
from raytuner.command.launchers import split_command
from raytuner.command.rendered import late
from raytuner.core.candidate import Candidate

MEETING_POINT = ("master_addr", "master_port", "node_rank")
_RENDEZVOUS = ("--standalone", "--rdzv-backend", "--rdzv-endpoint", "--rdzv-id", "--rdzv-conf")
TORCHRUN_PLACEMENT = ("--nproc-per-node", "--nnodes", *(f"--{name}" for name in MEETING_POINT), *_RENDEZVOUS)
_ACCELERATE_OPTIONS = ("num_processes", "num_machines", "main_process_port", "mixed_precision", "multi_gpu")
_FIRST_TRL_WITH_TORCHRUN = (1, 20)


def place_launcher(draft: Draft, layout: Candidate, is_final: bool) -> None:
    if draft.launcher_name == "torchrun":
        _place_torchrun(draft.launcher, layout, is_final)
    elif draft.launcher_name == "accelerate":
        _place_accelerate(draft, layout, is_final)
    elif draft.launcher_name == "deepspeed":
        _place_deepspeed(draft, layout, is_final)
    elif draft.launcher_name == "trl":
        _place_trl(draft, layout, is_final)
    elif draft.launcher_name in ("llamafactory", "swift"):
        draft.env |= {"FORCE_TORCHRUN": "1"} if draft.launcher_name == "llamafactory" else {}
        draft.env |= {name.upper(): str(value) for name, value in _torchrun_values(layout).items()}


def _torchrun_values(layout: Candidate) -> dict[str, object]:
    meeting = {name: late(name) for name in ("node_rank", "master_addr", "master_port")}
    return {"nproc_per_node": layout.num_gpus // layout.nodes, "nnodes": layout.nodes, **meeting}


def _add(options: Flags, words: list[str]) -> None:
    """A launcher's own options go first, as `-m` has to stay last. Those in a trainer's arguments go to the end."""
    place = len(options.words) if isinstance(options, Draft) else 0
    options.words[place:place] = words


def _replace(options: Flags, **values: object) -> None:
    options.remove(*(f"--{name}" for name in values))
    _add(options, [f"--{name}={value}" for name, value in values.items()])


def _place_torchrun(options: Flags, layout: Candidate, is_final: bool) -> None:
    options.remove(*_RENDEZVOUS)
    if not is_final:
        # These would hide the rank that prints the metric, or a failure.
        options.remove("--local-ranks-filter", "--redirects", "-r", "--tee", "-t", "--log-dir", "--max-restarts")
    _replace(options, **_torchrun_values(layout))


def _place_accelerate(draft: Draft, layout: Candidate, is_final: bool) -> None:
    settings = AccelerateSettings(draft)
    options, plugin = settings.options, settings.plugin
    options.remove("--rdzv_backend", "--rdzv_conf", "--gpu_ids")
    if not is_final:
        options.remove("--tee", "-t", "--log_dir", "--max_restarts")
    if options.has("--cpu"):
        # Under --cpu, accelerate starts one process, whatever the count.
        draft.env["ACCELERATE_USE_CPU"] = "true"
    options.remove("--cpu", "--multi_gpu")
    if layout.num_gpus > 1 and not plugin:
        _add(options, ["--multi_gpu"])
    if layout.nodes > 1 and plugin == "DEEPSPEED":
        # Its default would start the other nodes once more, through ssh.
        settings.set(deepspeed_multinode_launcher="standard")
    _replace(
        options,
        num_processes=layout.num_gpus,
        num_machines=layout.nodes,
        machine_rank=late("node_rank"),
        main_process_ip=late("master_addr"),
        main_process_port=late("master_port"),
        gpu_ids="all",
    )


def _place_trl(draft: Draft, layout: Candidate, is_final: bool) -> None:
    """TRL hands the flags that it does not know to accelerate, and in recent releases to torchrun."""
    settings, version = AccelerateSettings(draft), sources_of(draft).version("trl") or ()
    names_accelerate = settings.path or settings.plugin or any(map(settings.get, _ACCELERATE_OPTIONS))
    if not names_accelerate and (draft.has(*TORCHRUN_PLACEMENT) or version >= _FIRST_TRL_WITH_TORCHRUN):
        _place_torchrun(draft, layout, is_final)
    else:
        _place_accelerate(draft, layout, is_final)


def _place_deepspeed(draft: Draft, layout: Candidate, is_final: bool) -> None:
    options = draft.launcher
    # With a count or a selection of GPUs, DeepSpeed would ignore the devices that the trial was given.
    options.remove("--num_gpus", "--num_accelerators", "--num_nodes", "--include", "-i", "--exclude", "-e")
    options.remove("--hostfile", "-H", "--no_ssh", "--force_multi", "--node_rank", "--master_addr")
    if not is_final:
        options.remove("--enable_each_rank_log")
    if layout.nodes == 1:
        _replace(options, hostfile="/dev/null", master_port=late("master_port"))
        return
    # Without ssh, DeepSpeed only counts the hosts, so their names do not matter.
    hosts = "".join(f"node{rank} slots={layout.num_gpus // layout.nodes}\n" for rank in range(layout.nodes))
    meeting = {name: late(name) for name in ("node_rank", "master_addr", "master_port")}
    _add(options, ["--no_ssh"])
    _replace(options, hostfile=draft.write("hostfile", hosts), **meeting)


def with_launcher(words: list[str], candidate: Candidate, per_node: bool, is_paddle: bool) -> list[str]:
    """The line to run on every node. It adds a launcher, or the flags that a launcher took from the environment."""
    gpus, nodes, parts = candidate.num_gpus // candidate.nodes, candidate.nodes, split_command(words)
    if is_paddle and not per_node:
        meeting = [f"--nnodes={nodes}", "--master={master_addr}:{master_port}", "--rank={node_rank}"] * (nodes > 1)
        in_front, rest = ([], words) if parts.kind else (parts.program, parts.script)
        python, script = (rest[0], rest[1:]) if Path(rest[0]).name.startswith("python") else ("python", rest)
        script = script[script[:1] == ["-u"] :]
        return [*in_front, python, "-m", "paddle.distributed.launch", f"--nproc_per_node={gpus}", *meeting, *script]
    flags = [f"--nproc-per-node={gpus}"]
    if nodes > 1:
        flags += [f"--nnodes={nodes}", *(f"--{name.replace('_', '-')}={{{name}}}" for name in MEETING_POINT)]
    if not per_node:
        in_front, rest = ([], words) if parts.kind else (parts.program, parts.script)
        # `uv run` takes a script or a module without `python`, and so does torchrun.
        is_python = bool(in_front) and (rest[0] == "-m" or rest[0].endswith(".py"))
        return [*in_front, "torchrun", *flags, *["--no-python"] * (not is_python), *rest]
    given = {flag_name(word) for word in parts.options}
    missing = {
        "torchrun": [flag for flag in flags if flag_name(flag) not in given],
        # In a trial, DeepSpeed counts the visible devices instead.
        "deepspeed": [f"--num_gpus={gpus}"] * (nodes == 1),
    }.get(parts.kind or "", [])
    return [*parts.program, *missing, *parts.options, *parts.script]


def torchrun_defaults(candidate: Candidate) -> dict[str, str]:
    """The variables from which a torchrun inside a script takes what its flags do not say, as it does in a trial."""
    defaults = {"PET_NPROC_PER_NODE": str(candidate.num_gpus // candidate.nodes)}
    if candidate.nodes > 1:
        defaults |= {"PET_NNODES": str(candidate.nodes), **{f"PET_{n.upper()}": f"{{{n}}}" for n in MEETING_POINT}}
    return defaults
