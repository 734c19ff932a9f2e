"""When failures say that going on would only burn GPU time."""

import re
from collections.abc import Sequence

from raytuner.results.outcome import TrialResult

SUSPICIOUS_FAILURES = 3
"""After this many alike, and no success, a very different layout is tried. If it fails alike, we give up."""
_HOPELESS_FAILURES = 8
"""The same where some trial ran out of memory, which shows that the command gets somewhere."""
_HOPELESS_FAULTS = 2
"""Layouts in a row that used up their retries."""


def alike_failures(results: Sequence[TrialResult]) -> list[TrialResult]:
    """The failures other than for memory, if there is no success and they differ only in numbers."""
    if any(result.outcome.status == "ok" for result in results):
        return []
    failures = [result for result in results if result.outcome.status != "oom" or result.outcome.exhausted == "killed"]
    causes = {re.sub(r"\d+|; last line.*", "", result.outcome.cause or "") for result in failures}
    return failures if len(causes) == 1 else []


def reason_to_give_up(results: Sequence[TrialResult], alike: Sequence[TrialResult]) -> str | None:
    if len(alike) > (_HOPELESS_FAILURES if len(alike) < len(results) else SUSPICIOUS_FAILURES):
        return f"the first {len(alike)} trials all failed in the same way: {alike[0].outcome.cause}"
    if len(results) >= _HOPELESS_FAULTS and all(result.outcome.fault for result in results[-_HOPELESS_FAULTS:]):
        return f"trials keep failing through no fault of their layouts: {results[-1].outcome.cause}"
    return None


def deserves_another_try(trial: TrialResult, trials: Sequence[TrialResult], retry_failed: bool) -> bool:
    """On resume. Where nothing has ever run, the cause was most likely not the layout, and may be mended by now."""
    outcome, is_probe = trial.outcome, trial.role == "probe"
    if outcome.status == "ok" or outcome.fault:
        return outcome.fault
    has_success = any(other.outcome.status == "ok" and (other.role == "probe") == is_probe for other in trials)
    if is_probe:
        # Its failure fixed the batch size, on which all later results rest.
        return not has_success
    return retry_failed or not (has_success or (outcome.status == "oom" and outcome.exhausted != "killed"))
