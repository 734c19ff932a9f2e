"""rehearsals.csv: one row for each layout that was rehearsed. docs/results.md describes the format."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from raytuner.core.candidate import Candidate
from raytuner.core.errors import InputError
from raytuner.core.model import Model
from raytuner.job.tables import read_table
from raytuner.store.digests import digest
from raytuner.store.history_csv import write_csv

FILE_NAME = "rehearsals.csv"
_RESULT_COLUMNS = ("peak_memory_mib", "rehearsed_on", "note", "status")
_CONTEXT_COLUMNS = ("num_gpus", "nodes", "global_batch_size", "seq_length", "model")


@dataclass(frozen=True)
class Rehearsal:
    layout: Candidate
    status: str
    """fits, oom or unknown."""
    peak_memory_mib: float | None = None
    note: str = ""


def model_digest(model: Model) -> str:
    """Equal for one model that is trained in one way, whatever the batch and the sequence length."""
    sizes = (model.layer_count, model.hidden, model.vocabulary, round(model.parameters))
    return "m" + digest(
        [*sizes, model.value_bytes, model.gradient_bytes, model.optimizer_bytes, model.layer_weight_bytes]
    )


def rehearsed_models(path: Path) -> set[str]:
    return {row.cells.get("model", "") for row in read_table(path, ["model", "status"]).rows} - {""}


def require_same_model(path: Path, model: Model) -> None:
    if path.exists() and not rehearsed_models(path) <= {model_digest(model)}:
        raise InputError(f"{path} has rehearsals of another model_cfg; move it away, or choose another --out")


def add_rehearsals(path: Path, rehearsals: Sequence[Rehearsal], model: Model, device: str) -> None:
    """Earlier rows stay, unless they are of the same layout in the same context."""
    rows = [
        {
            **each.layout.as_dict(),
            "num_gpus": each.layout.num_gpus,
            "nodes": each.layout.nodes,
            "global_batch_size": each.layout.global_batch_size,
            "seq_length": None if "seq_length" in model.missing else int(model.tokens),
            "model": model_digest(model),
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
