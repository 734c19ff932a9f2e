"""`gbs`: one layout is run with a growing batch, until it fails. The search then uses the last batch that ran."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from raytuner.core.axis_table import divisors
from raytuner.core.candidate import Candidate
from raytuner.core.errors import InputError
from raytuner.job.settings import SpaceSettings
from raytuner.results.history import History
from raytuner.results.measurement import Ending, EndReason, Kind
from raytuner.search.availability import Availability
from raytuner.search.strategies import Strategy
from raytuner.space.enumeration import Tally
from raytuner.space.rules import RuleBook
from raytuner.space.space import Space

_MICRO_BATCHES = [2**power for power in range(10)]


def probe_space(settings: SpaceSettings, rules_for_batch: Callable[[int], RuleBook], has_framework: bool) -> Space:
    """One layout with a growing micro batch, and just enough micro-batches to fill its pipeline."""
    axes, gpus = settings.axes, settings.cluster.gpus
    for sharding, mp, pp, stage in _splits(gpus, has_framework):
        replicas = gpus // (mp * pp)
        first = Candidate(
            dp_degree=replicas // sharding,
            sharding_stage=stage,
            mp_degree=mp,
            sharding_degree=sharding,
            pp_degree=pp,
            use_recompute=False,
            recompute_granularity="full" if axes.selectors["recompute_granularity"] else None,
            custom=tuple(axes.first_custom_values.items()),
            refined=tuple((op, 0) for op in axes.refined_ops),
            global_batch_size=pp * replicas,
            nodes=settings.cluster.nodes,
            role="probe",
        )
        rules = rules_for_batch(first.global_batch_size)
        if all(rule.holds(first) for rule in (*rules.general, *rules.trainer.added) if rule.name != "pp_cap"):
            probes = [replace(first, micro_batch_size=m, global_batch_size=pp * replicas * m) for m in _MICRO_BATCHES]
            return Space(settings, probes, Tally(total=len(probes)))
    raise InputError(f"{settings.file}: no layout can probe for a batch size; set model_cfg.global_batch_size")


def _splits(gpus: int, has_framework: bool) -> Iterator[tuple[int, int, int, int]]:
    """Sharding, mp, pp and the ZeRO stage, in order of preference. Paddle's own split is as even as it can be."""
    sharding = max(d for d in divisors(gpus) if d <= round(gpus ** (1 / 3)))
    rest = gpus // sharding
    mp = max(d for d in divisors(rest) if d <= round(rest**0.5))
    yield sharding, mp, rest // mp, 1
    # The model may not be divisible in that way, and a framework may lack stage 1, or sharding altogether.
    others = sorted(((a, b, gpus // a // b) for a in divisors(gpus) for b in divisors(gpus // a)), key=max)
    yield from ((*split, stage) for stage in ((1, 2, 3) if has_framework else (1,)) for split in others)
    if has_framework:
        yield 1, 1, 1, 1


class ProbeStrategy(Strategy):
    """The probes in order, one at a time."""

    ending = Ending(EndReason.FAILURES, "the batch-size probe was abandoned")

    def __init__(self, availability: Availability, history: History) -> None:
        self._availability, self._history = availability, history

    def choose(self) -> int | None:
        index = sum(probe.is_evidence for probe in self._history.of_kind(Kind.PROBE))
        return (
            index if not self._availability.pending and self._availability.available[index : index + 1].any() else None
        )


def batch_found(history: History) -> int | None:
    """None while the probing goes on. Raises InputError if not even the smallest batch ran."""
    probes = [probe for probe in history.of_kind(Kind.PROBE) if probe.is_evidence]
    if all(probe.status == "ok" and probe.layout.micro_batch_size < _MICRO_BATCHES[-1] for probe in probes):
        return None
    if good := [probe.layout.global_batch_size for probe in probes if probe.status == "ok"]:
        return max(good)
    raise InputError("the smallest batch-size probe failed; mend that, or set model_cfg.global_batch_size")
