import pytest

from raytuner import Search
from raytuner.results.journal import Journal
from raytuner.results.outcome import Outcome
from raytuner.session import Session
from tests.support import make_job

CRASH = Outcome("error", cause="ImportError: no module named x")


def play(answer, journal=None, **keys):
    session = Session(Search(make_job(**{"search_algo": "grid"} | keys)), journal)
    session.resume({})
    trials = []
    while (trial := session.next_trial()) is not None:
        trials.append(trial)
        session.complete(trial, answer(trial.candidate))
    session.journal.end_run(session.stop_reason, session.gave_up, None)
    return session, trials


def test_warmup_time_is_for_the_first_trial():
    _, trials = play(lambda c: Outcome("ok", 1.0), task_limit=3, warmup_time=50, max_time_per_task=5)
    assert [trial.time_limit_s for trial in trials] == [50, 5, 5]


def test_max_search_time_ends_the_search():
    session, trials = play(lambda c: Outcome("ok", 1.0), max_search_time=1e-9)
    assert len(trials) == 1 and "max_search_time" in session.stop_reason


def test_failures_that_are_all_alike_end_the_search_and_are_retried_by_the_next():
    journal = Journal()
    session, trials = play(lambda c: CRASH, journal)
    assert len(trials) == 4 and "all failed in the same way: ImportError" in session.stop_reason
    _, again = play(lambda c: Outcome("ok", 1.0), journal, task_limit=2)
    assert [trial.candidate for trial in again] == [trial.candidate for trial in trials[:2]]


def test_failures_in_one_corner_of_the_space_do_not():
    _, trials = play(lambda c: CRASH if c.mp_degree == 8 else Outcome("ok", 1.0), task_limit=30)
    assert len(trials) == 30


@pytest.mark.parametrize("status", ["ok", "oom"])
def test_results_outside_a_narrowed_space_are_kept_but_not_ranked(status):
    journal = Journal()
    play(lambda c: Outcome(status, 1.0 if status == "ok" else None), journal, mp_degree=8, task_limit=1)
    play(lambda c: Outcome("ok", 0.5), journal, mp_degree=4, task_limit=1)
    assert len(journal.record.trials) == 2
    assert [trial.candidate["mp_degree"] for trial in journal.record.current_trials()] == [4]
