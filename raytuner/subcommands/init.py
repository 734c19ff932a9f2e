"""`raytuner init`: a first job file for a model."""

import argparse
import json
import re
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Any

from raytuner.core.axis_table import AXES
from raytuner.core.cluster import ClusterRequest
from raytuner.core.errors import InputError
from raytuner.core.values import whole_flag
from raytuner.core.wording import counted
from raytuner.frameworks import find_framework
from raytuner.job.documents import parse_yaml
from raytuner.job.json_schema import SHIPPED_SCHEMA
from raytuner.job.model_config import model_shape
from raytuner.node.gpus import with_local_gpus
from raytuner.store.safe_writes import replace_file
from raytuner.wiring.loading import load_job
from raytuner.wiring.public_search import Search

_USUAL_TOKENS = 4096
_SEQUENCES_PER_GPU = 8
_PLAIN_COMMAND = (
    "python train.py --dp {dp_degree} --tp {mp_degree} --pp {pp_degree} --vpp {vpp_degree} "
    "--sharding {sharding_degree} --zero-stage {sharding_stage} --micro-batch {micro_batch_size} "
    "--recompute {use_recompute} --recompute-granularity {recompute_granularity}"
)


def main(arguments: argparse.Namespace) -> int:
    out = Path(arguments.out)
    if out.exists():
        raise InputError(f"{out} exists already; remove it, or choose another --out")
    text = _job_text(arguments)
    keys = parse_yaml(text, str(out))
    search = Search(load_job(keys))
    replace_file(
        out,
        json.dumps({"$schema": SHIPPED_SCHEMA.as_uri(), **keys}, indent=2) + "\n" if out.suffix == ".json" else text,
    )
    model, name = search.job.model_cfg, shlex.quote(str(out))
    print(f"Wrote {out}: {counted(len(search.candidates), 'valid layout')}.")
    print(
        f"Check that global_batch_size {model.global_batch_size} and seq_length {model.seq_length} are your training's."
    )
    if not arguments.command:
        print("The command in it is only an example; put yours there.")
    if not arguments.framework:
        print("Give each axis a {placeholder} in the command, and set metric_cfg to your trainer's speed figure.")
    print(f"  raytuner plan {name}    # what should fit and be fastest\n  raytuner run {name}     # measure it")
    return 0


def _scalar(value: Any) -> str:
    is_word = isinstance(value, str) and re.fullmatch(r"[A-Za-z][\w.-]*", value) and parse_yaml(value, "") == value
    return value if is_word else json.dumps(value, ensure_ascii=False)


def _cluster(arguments: argparse.Namespace) -> dict[str, Any]:
    given = {key: getattr(arguments, key) for key in ("nodes", "gpus_per_node")}
    keys: dict[str, Any] = {key: whole_flag(f"--{key.replace('_', '-')}", text) for key, text in given.items() if text}
    detected = with_local_gpus(ClusterRequest(gpu_name=(arguments.gpu_name or "").strip() or None, **keys))
    if detected.gpus_per_node is None:
        raise InputError("no GPU was found here to count; pass --gpus-per-node")
    return asdict(detected) | {"nodes": detected.nodes or 1}


def _sizes_in(command: list[str], gpus: int) -> tuple[int | None, int | None]:
    """The global batch and the sequence length that the command trains with, which tuning must not change."""
    pairs = re.findall(r"--([\w-]+)[ =](\d+)(?!\S)", " ".join(command))
    flags = {name.replace("-", "_"): int(number) for name, number in pairs}
    micro_batch = flags.get("per_device_train_batch_size", 0)
    batch = flags.get("global_batch_size") or micro_batch * flags.get("gradient_accumulation_steps", 1) * gpus
    # Tensor-parallel and pipeline ranks work on the same samples, so they add nothing to the batch.
    if "global_batch_size" not in flags:
        batch //= max(flags.get("tensor_parallel_degree", 1) * flags.get("pipeline_parallel_degree", 1), 1)
    lengths = ("seq_length", "max_seq_length", "seq_len", "block_size", "max_length")
    return batch or None, next((flags[name] for name in lengths if flags.get(name)), None)


def _job_text(arguments: argparse.Namespace) -> str:
    framework = find_framework(arguments.framework) if arguments.framework else None
    cluster, shape = _cluster(arguments), model_shape(arguments.model)
    given_batch, given_tokens = _sizes_in(arguments.command, cluster["nodes"] * cluster["gpus_per_node"])
    tokens = arguments.seq_length or given_tokens or min(shape.get("seq_length", _USUAL_TOKENS), _USUAL_TOKENS)
    batch = (
        arguments.global_batch_size or given_batch or _SEQUENCES_PER_GPU * cluster["nodes"] * cluster["gpus_per_node"]
    )
    shape.pop("seq_length", None)
    axes = dict(framework.axes) if framework else {axis.name: "auto" for axis in AXES if not axis.is_optional}
    if "num_experts" not in shape:
        axes.pop("ep_degree", None)
    command = shlex.join(arguments.command) or (framework.example_command if framework else _PLAIN_COMMAND)

    def entries(keys: dict[str, Any], indent: str = "") -> list[str]:
        return [f"{indent}{key}: {_scalar(value)}" for key, value in keys.items() if value is not None]

    if framework:
        trainer = ["# raytuner sets the framework's layout flags, and reads its speed from the log."]
        trainer += entries({"framework": arguments.framework, "command": command})
    else:
        trainer = ["# Each {axis} is filled in. Try the metric with `raytuner check-log LOG --metric NAME`."]
        trainer += [
            *entries({"command": command}),
            "metric_cfg: {name: tokens_per_second, OptimizationDirection: Maximize}",
        ]
    lines = [
        f"# yaml-language-server: $schema={SHIPPED_SCHEMA}",
        *trainer,
        "",
        *entries(cluster),
        *([] if cluster["gpu_name"] else ["# gpu_name: H100  # lets `raytuner plan` say what fits; a run detects it"]),
        "",
        "model_cfg:",
        f"  global_batch_size: {batch}  # sequences per step; set this and the next to your training's",
        f"  seq_length: {tokens}",
        *entries(shape, "  "),
        "",
        "# An axis is auto, a value, a [list] or {min: a, max: b}.",
        *entries(axes),
        *(["enable_pp_prune: false  # pipelines of any depth"] if "pp_degree" in axes else []),
        "",
        "# current_layout: {micro_batch_size: 1}  # tried first, to show what the winner gains",
        "max_time_per_task: 900  # seconds",
    ]
    return "\n".join(lines) + "\n"
