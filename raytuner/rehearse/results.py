"""From what a single rank showed to whether its layout fits, and to its row in rehearsals.csv."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from raytuner.core.candidate import Candidate
from raytuner.core.errors import InputError
from raytuner.core.tables import read_table
from raytuner.job.settings import SpaceSettings
from raytuner.rehearse.injection import RankReport
from raytuner.report.formatting import memory
from raytuner.results.measurement import Outcome
from raytuner.store.earlier_results import model_digest, rehearsed_models
from raytuner.store.files import write_csv

_RESULT_COLUMNS = ("peak_memory_mib", "rehearsed_on", "note", "status")
_CONTEXT_COLUMNS = ("num_gpus", "nodes", "global_batch_size", "seq_length", "model")

_FEWEST_STEPS = 2
"""Only from the second step on does the optimizer's state exist beside the activations."""
_TIGHT_SHARE = 0.9
_SAME_SIZE_SHARE = 0.95


@dataclass(frozen=True)
class Rehearsal:
    layout: Candidate
    status: str
    """fits, oom or unknown."""
    peak_memory_mib: float | None = None
    note: str = ""


def require_same_model(path: Path, settings: SpaceSettings) -> None:
    if path.exists() and not rehearsed_models(path) <= {model_digest(settings)}:
        raise InputError(f"{path} has rehearsals of another model_cfg; move it away, or choose another --out")


def add_rehearsals(path: Path, rehearsals: Sequence[Rehearsal], settings: SpaceSettings, device: str) -> None:
    """Earlier rows stay, unless they are of the same layout in the same context."""
    rows = [
        {
            **each.layout.as_dict(),
            "num_gpus": each.layout.num_gpus,
            "nodes": each.layout.nodes,
            "global_batch_size": each.layout.global_batch_size,
            "seq_length": settings.model_keys.tokens_per_sample,
            "model": model_digest(settings),
            **dict(zip(_RESULT_COLUMNS, (each.peak_memory_mib, device, each.note, each.status))),
        }
        for each in rehearsals
    ]
    kept = []
    if path.exists():
        columns = [*_CONTEXT_COLUMNS, *_RESULT_COLUMNS]
        kept = [row.cells for row in read_table(path, [*read_table(path, columns).other_columns, *columns]).rows]
    latest = {
        frozenset(
            (name, str(value)) for name, value in row.items() if name not in _RESULT_COLUMNS and value not in ("", None)
        ): row
        for row in (*kept, *rows)
    }
    write_csv(path, [*latest.values()])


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
