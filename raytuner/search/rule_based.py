"""`rule_based`: no trial at all. The answer is the best estimate."""

from raytuner.search.strategy import Strategy


class RuleBasedStrategy(Strategy):
    def choose(self) -> None:
        self.stop_reason = "rule_based runs no trial; its answer is an estimate, and unmeasured"
