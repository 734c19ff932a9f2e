"""Checks, while a trial runs, that the launchers in its command have started one trainer for each GPU."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass

import psutil

WRONG_RANKS = "the ranks do not match the GPUs"
# torchrun sets the first for its ranks, and DeepSpeed's launcher the second.
_LAUNCHERS_MARKS = ("TORCHELASTIC_RUN_ID", "CROSS_RANK")
_IDENTITY = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_PORT", *_LAUNCHERS_MARKS)


@dataclass(frozen=True)
class LaunchedRanks:
    count: int
    """On this node."""
    world_sizes: frozenset[int]


def launched_ranks(processes: Iterable[psutil.Process]) -> LaunchedRanks:
    """A rank's own children, such as its data loaders, inherit its variables and are not counted."""
    identities, parents = {}, {}
    for process in processes:
        with contextlib.suppress(psutil.Error):
            variables, parents[process.pid] = process.environ(), process.ppid()
            if any(mark in variables for mark in _LAUNCHERS_MARKS) and variables.get("WORLD_SIZE", "").isdecimal():
                identities[process.pid] = tuple(map(variables.get, _IDENTITY))
    # A helper that a rank has orphaned has the guardian for its parent, and not a launcher.
    ranks = [own for pid, own in identities.items() if parents[pid] in parents and identities.get(parents[pid]) != own]
    return LaunchedRanks(len(ranks), frozenset(int(own[_IDENTITY.index("WORLD_SIZE")] or 0) for own in ranks))


def mismatch(ranks: LaunchedRanks, node_gpus: int, all_gpus: int, may_be_fewer: bool) -> str | None:
    advice = "If a script starts them, `raytuner init --run-script` writes a job for the command inside it"
    if ranks.count > node_gpus:
        return f"{WRONG_RANKS}: the command started {ranks.count} trainers on a node's {node_gpus} GPUs. {advice}"
    if wrong := [size for size in ranks.world_sizes if size > all_gpus or (size < all_gpus and not may_be_fewer)]:
        return f"{WRONG_RANKS}: the command trains with a world size of {wrong[0]} on {all_gpus} GPUs. {advice}"
    return None
