"""From the observer's records of every rank to what a trial's steps were like."""

import math
import statistics
from collections import Counter, deque
from collections.abc import Iterable, Mapping
from typing import Any

from raytuner.logs.averaging import Averaging, summarise
from raytuner.logs.series import Series
from raytuner.logs.training_health import Health, not_finite_health
from raytuner.results.measurement import FIRST_STEPS_KEPT

Record = Mapping[str, Any]

_STEPS_KEPT = 500


class _Process:
    def __init__(self) -> None:
        self.records: deque[Record] = deque(maxlen=_STEPS_KEPT)
        self.first_records: list[Record] = []
        self.samples: Counter[int] = Counter()
        """How many steps took each number of samples."""
        self.totals: Counter[str] = Counter()
        self.data_digest: str | None = None
        self.not_finite = {"loss": 0, "grad_norm": 0}
        """For how many of the latest steps in a row."""

    def add(self, record: Record) -> None:
        self.records.append(record)
        self.first_records += [record] * (len(self.first_records) < FIRST_STEPS_KEPT)
        self.data_digest = record.get("data_digest") or self.data_digest
        for name, length in self.not_finite.items():
            self.not_finite[name] = 0 if math.isfinite(record[name] or 0) else length + 1
        # A loader reads ahead in the first step, and validation may come before it.
        if record["step"] > 1:
            self.samples[record["samples"]] += 1
            self.totals.update({name: record.get(name, 0) for name in ("samples", "values", "tokens")})

    def usual_steps(self) -> list[Record]:
        """A step that the loss scaler skips is merged with the next, and one at the end of an epoch may be short."""
        timed = [each for each in self.records if each["time_s"]]
        counts = Counter(each["micro_batches"] for each in timed)
        usual, samples = _usual(counts), _usual(self.samples)
        # Further passes over the same samples that keep coming back, as for a GAN's generator, are part of the work.
        whole = [
            each
            for each in timed
            if usual in (None, each["micro_batches"])
            or (counts[each["micro_batches"]] > 1 and each["samples"] == samples)
        ]
        return [each for each in whole if math.isfinite((each["loss"] or 0) + (each["grad_norm"] or 0))]


def _usual(counts: Counter[int]) -> int | None:
    """The value that most steps have."""
    return next((value for value, count in counts.items() if 2 * count > counts.total()), None)


class Observation:
    def __init__(self, replicas: int = 1) -> None:
        """`replicas` is the number of data-parallel ranks."""
        self._replicas, self._processes = replicas, dict[str, _Process]()
        self.imports_torch = False
        self.failure: str | None = None
        """The error on which the observer gave up."""
        self.steps = 0

    def add(self, process: str, records: Iterable[Record]) -> None:
        for record in records:
            self.imports_torch, self.failure = True, record.get("failure", self.failure)
            if "step" in record:
                self._processes.setdefault(process, _Process()).add(record)
                self.steps = max(self.steps, record["step"])

    def series(self, samples_per_step: int | None = None) -> Series:
        """Of the step times, or with `samples_per_step` of the samples per second."""
        steps = self._timing().usual_steps()
        values = tuple(samples_per_step / each["time_s"] if samples_per_step else each["time_s"] for each in steps)
        numbers = tuple(each["step"] for each in steps)
        return Series(len(values), values, numbers, numbers[0] - 1 if numbers else 0)

    def health(self) -> Health:
        losses, norms = (
            max((p.not_finite[name] for p in self._processes.values()), default=0) for name in ("loss", "grad_norm")
        )
        return not_finite_health(losses, norms, f"as the observer saw at step {self.steps}")

    def summary(self, warmup_steps: int | None) -> dict[str, Any] | None:
        """What best.json has under `observed`. None if no step was timed."""
        timed = summarise(
            self.series(), Averaging(False, warmup_steps, is_running_average=False, waits_until_settled=True)
        )
        if timed is None:
            return None
        settled, latest = timed.settled_readings or 1, [each.records[-1] for each in self._processes.values()]
        # All ranks wait for the one whose data comes last.
        waits = (statistics.fmean(r["data_wait_s"] for r in [*p.records][-settled:]) for p in self._readers())
        wait_s, steps = max(waits, default=None), self._timing().usual_steps()
        return {
            "steps": self.steps,
            "step_time_s": timed.value,
            "micro_batches": statistics.mode(each["micro_batches"] for each in steps),
            **self._batch(),
            "data_wait_share": None if wait_s is None else round(min(wait_s / timed.value, 1), 3),
            "loss": _mean_of_finite(each["loss"] for each in latest),
            "grad_norm": _mean_of_finite(each["grad_norm"] for each in latest),
            "peak_allocated_mib": round(max(each["peak_bytes"] for each in latest) / 2**20) or None,
        }

    def first_steps(self) -> tuple[tuple[float | None, float | None, str | None], ...]:
        """The loss and the gradient norm, each as the mean over the ranks that have it, and the random state."""
        # A script may have trained something small before, in another process of the same rank.
        by_rank = {name.partition("-")[0]: process.first_records for name, process in self._processes.items()}
        return tuple(
            (
                _mean_of_finite((each["loss"] for each in records), digits=9),
                _mean_of_finite(each["grad_norm"] for each in records),
                records[0].get("random_state"),
            )
            for records in zip(*(by_rank[rank] for rank in sorted(by_rank)))
        )

    def _timing(self) -> _Process:
        """That of the lowest rank. A script may have trained something small before, in another process."""
        rank = min((name.partition("-")[0] for name in self._processes), default="")
        own = [process for name, process in self._processes.items() if name.startswith(rank)]
        return own[-1] if own else _Process()

    def _readers(self) -> list[_Process]:
        return [each for each in self._processes.values() if each.totals["samples"]]

    def _batch(self) -> dict[str, float | None]:
        readers = self._readers()
        counts = [count for each in readers if (count := _usual(each.samples))]
        if not readers or len(counts) < len(readers):
            return {"samples_per_step": None, "values_per_step": None}
        # The ranks of one replica read the same samples. Where fewer read than there are replicas, they hand them out.
        samples = statistics.fmean(counts) * min(len(counts), self._replicas)
        values_per_sample = statistics.fmean(each.totals["values"] / each.totals["samples"] for each in readers)
        batch: dict[str, float | None] = {
            "samples_per_step": round(samples),
            "values_per_step": round(samples * values_per_sample) or None,
        }
        tokens, sample_count = (sum(each.totals[name] for each in readers) for name in ("tokens", "samples"))
        batch["real_tokens_per_sample"] = round(tokens / sample_count, 2) or None
        if self._replicas > 1 and len({each.data_digest or id(each) for each in readers}) == 1 < len(readers):
            # Each replica may have loaded the whole batch, and kept only its share.
            batch["distinct_samples_per_step"] = round(statistics.fmean(counts))
        return batch


def _mean_of_finite(values: Iterable[float | None], digits: int = 6) -> float | None:
    finite = [value for value in values if value is not None and math.isfinite(value)]
    return float(f"{statistics.fmean(finite):.{digits}g}") if finite else None
