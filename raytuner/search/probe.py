"""`gbs`: the batch-size probes, one at a time, until one fails."""

from raytuner.search.ledger import Ledger
from raytuner.search.strategy import Strategy


class ProbeStrategy(Strategy):
    def choose(self) -> int | None:
        self.stop_reason = "the batch-size probe was abandoned"
        index = len(self.ledger.observations)
        return index if not self.ledger.pending and self.ledger.available[index : index + 1].any() else None


def is_probing_over(ledger: Ledger) -> bool:
    return any(seen.status != "ok" or seen.index == len(ledger.columns) - 1 for seen in ledger.observations)


def largest_good_batch(ledger: Ledger) -> int | None:
    return max((seen.candidate.global_batch_size for seen in ledger.observations if seen.status == "ok"), default=None)
