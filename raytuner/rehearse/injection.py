"""Makes a trial's command run as one rank of its layout, alone, and reads what that rank reports."""

import json
import re
from dataclasses import replace
from typing import NamedTuple

from raytuner.command.rendered import Command
from raytuner.core.candidate import Candidate

_MARKER = "raytuner rehearsal: "
_STEPS = 5


class RankReport(NamedTuple):
    steps: int = 0
    peak_bytes: int = 0
    has_joined: bool = False
    """The trainer asked for a process group, as one rank of several does."""


def stages_to_rehearse(layout: Candidate) -> list[int]:
    """The first stage has the most activations, and the last has the loss."""
    return sorted({0, layout.pp_degree - 1})


def injected(command: Command, layout: Candidate, stage: int, on_cpu: bool) -> Command:
    """For the first rank of a stage, where stages are the outermost axis."""
    rank, per_node = stage * layout.num_gpus // layout.pp_degree, layout.num_gpus // layout.nodes
    # A launcher sets these for the one rank that it starts, so they can only be changed inside that process.
    variables = {"RANK": rank, "WORLD_SIZE": layout.num_gpus, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": per_node}
    # DeepSpeed on the CPU would otherwise wait for its neighbours in shared memory.
    variables |= {"LOCAL_SIZE": 1}
    place = {"rank": rank, "world_size": layout.num_gpus, "on_cpu": on_cpu, "steps": _STEPS, "marker": _MARKER}
    is_distributed = layout.num_gpus > 1
    place |= {"variables": {name: str(value) for name, value in variables.items() if is_distributed}}
    # Compiled code would hide its tensors from the meter.
    env = {"TORCHDYNAMO_DISABLE": "1"} if on_cpu else {}
    return replace(command, env=command.env | env, injected={"module": "rehearsal", **place})


def furthest_report(output: bytes) -> RankReport | None:
    """A launcher's own process may report too, with no steps."""
    lines = re.findall(
        re.escape(_MARKER.encode()) + rb'(\{"steps": \d+, "peak_bytes": \d+, "has_joined": (?:true|false)\})', output
    )
    return max((RankReport(**json.loads(line)) for line in lines), default=None)
