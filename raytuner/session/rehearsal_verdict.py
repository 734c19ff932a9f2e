"""From what a lone rank showed to whether its layout fits."""

from collections.abc import Sequence
from dataclasses import dataclass

from raytuner.core.candidate import Candidate
from raytuner.core.measurement import Outcome
from raytuner.frameworks.rehearsal import RankReport
from raytuner.report.formatting import memory
from raytuner.store.rehearsals_csv import Rehearsal

_FEWEST_STEPS = 2
"""Only from the second step on does the optimizer's state exist beside the activations."""
_TIGHT_SHARE = 0.9
_SAME_SIZE_SHARE = 0.95


@dataclass(frozen=True)
class Venue:
    """Where the rehearsals run, against the GPUs of the real training."""

    on_cpu: bool
    memory_mib: float | None
    """Of the GPU here."""
    real_memory_mib: float | None
    """What the real training may use, if that is known."""

    def shows_overflow(self, exhausted: str | None) -> bool:
        """Whether running out of this memory here means running out in the real training."""
        if self.on_cpu:
            return self.real_memory_mib is None and exhausted != "killed"
        return exhausted in ("gpu", None) and (self.memory_mib or 0) >= _SAME_SIZE_SHARE * (self.real_memory_mib or 0)


def judge_rank(
    layout: Candidate, report: RankReport | None, outcome: Outcome, has_ended_well: bool, venue: Venue
) -> Rehearsal:
    if outcome.status == "oom":
        if venue.shows_overflow(outcome.exhausted):
            return Rehearsal(layout, "oom", note=outcome.cause or "")
        return Rehearsal(layout, "unknown", note="it ran out of memory here, but the real GPUs may have room")
    if not has_ended_well:
        return Rehearsal(layout, "unknown", note=f"it did not finish: {outcome.cause or 'it reached the time limit'}")
    if report is None:
        return Rehearsal(layout, "unknown", note="no tensor was seen; is it a PyTorch trainer that heeds PYTHONPATH?")
    if layout.num_gpus > 1 and not report.has_joined:
        return Rehearsal(
            layout, "unknown", note="the trainer made no process group, so it did not run as one of the ranks"
        )
    if report.steps < _FEWEST_STEPS:
        return Rehearsal(
            layout, "unknown", note=f"it needs {_FEWEST_STEPS} real optimizer steps, and made {report.steps}"
        )
    if not report.peak_bytes:
        return Rehearsal(layout, "unknown", note="the trainer did not use the GPU; to rehearse on the CPU, pass --cpu")
    peak_mib, limit_mib = round(report.peak_bytes / 2**20, 3), venue.real_memory_mib
    if limit_mib and peak_mib > limit_mib:
        return Rehearsal(layout, "oom", peak_mib, f"more than the {memory(limit_mib)} that the training may use")
    is_tight = limit_mib and peak_mib > _TIGHT_SHARE * limit_mib
    return Rehearsal(
        layout, "fits", peak_mib, "tight: the CUDA context and NCCL's buffers come on top" * bool(is_tight)
    )


def judge_layout(ranks: Sequence[Rehearsal]) -> Rehearsal:
    """One stage that overflows settles it. To fit, all have to."""
    order = ("fits", "unknown", "oom")
    return max(ranks, key=lambda rank: (order.index(rank.status), rank.peak_memory_mib or 0))
