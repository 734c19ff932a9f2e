import pytest

from raytuner import Search
from raytuner.results.journal import Journal
from raytuner.results.outcome import Outcome
from raytuner.results.ranking import contenders
from raytuner.tuning.session import Session
from tests.support import make_job

CRASH = Outcome("error", cause="ImportError: no module named x")


def play(answer, journal=None, **keys):
    session = Session(Search(make_job(**{"search_algo": "grid"} | keys)), journal)
    session.resume({})
    trials = []
    while (trial := session.next_trial()) is not None:
        trials.append(trial)
        session.complete(trial, answer(trial.candidate))
    session.journal.end_run(session.stop_reason, None)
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


def test_close_leaders_are_measured_again_and_luck_does_not_win():
    runs = {1: iter([101.0, 98.0, 98.0]), 2: iter([100.0, 100.0, 100.0]), 4: iter([50.0])}
    keys = {"mp_degree": 8, "use_recompute": False, "micro_batch_size": [1, 2, 4]}
    session, trials = play(
        lambda c: Outcome("ok", next(runs[c.micro_batch_size]), noise=0.01), journal := Journal(), **keys
    )
    assert [trial.repeat_of for trial in trials[:5]] == [None, None, None, 1, 2]
    assert contenders(session.journal.record)[0].trial.candidate["micro_batch_size"] == 2
    assert play(lambda c: CRASH, journal, **keys)[1] == []


def test_a_leader_that_fails_its_repeat_does_not_win():
    answers = iter([Outcome("ok", 101.0, noise=0.01), Outcome("ok", 100.0, noise=0.01), Outcome("oom")])
    session, _ = play(lambda c: next(answers), mp_degree=8, use_recompute=False, micro_batch_size=[1, 2])
    assert [standing.metric for standing in contenders(session.journal.record)] == [100.0]


@pytest.mark.parametrize("failure", [CRASH, Outcome("oom", cause="SIGKILL", exhausted="killed")])
def test_failures_are_retried_as_long_as_nothing_has_run(failure):
    _, failed = play(lambda c: failure, journal := Journal(), task_limit=2)
    _, again = play(lambda c: Outcome("ok", 1.0), journal, task_limit=2)
    assert [trial.candidate for trial in again] == [trial.candidate for trial in failed]


def test_a_killed_probe_fixes_the_batch_for_good():
    def answer(c):
        return (
            Outcome("oom", exhausted="killed") if c.role == "probe" and c.micro_batch_size == 4 else Outcome("ok", 1.0)
        )

    keys = {"model": {"global_batch_size": "auto"}, "current_layout": {"mp_degree": 2}, "task_limit": 2}
    _, trials = play(answer, journal := Journal(), **keys)
    assert [trial.candidate.global_batch_size for trial in trials] == [4, 8, 16, 8, 8]
    assert trials[3].candidate.dp_degree == 4
    resumed = Session(Search(make_job(search_algo="grid", **keys)), journal)
    resumed.resume({}, retry_failed=True)
    assert not resumed.has_work()


def test_step_times_in_different_units_are_compared_in_one():
    answers = iter([Outcome("ok", 950.0, time_unit="ms"), Outcome("ok", 1.05, time_unit="s")])
    session, _ = play(
        lambda c: next(answers), task_limit=2, metric_cfg={"name": "t", "OptimizationDirection": "Minimize"}
    )
    assert [standing.metric for standing in contenders(session.journal.record)] == [950, 1050]
