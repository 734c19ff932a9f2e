import pytest

from raytuner.report.costs import cost_sentences
from raytuner.report.winner import caveats
from raytuner.results.measurement import Outcome
from raytuner.store.entries import RunEntry
from tests.simulated_runs import simulate
from tests.support import make_job, stored_queue

CRASH = Outcome("error", cause="ImportError: no module named x")


@pytest.fixture
def play(tmp_path):
    """Runs a search to its end, and returns its queue and its attempts. A second call resumes the first."""

    def run(answer, retry_failed=False, **keys):
        queue, _ = stored_queue(make_job(**{"search_algo": "grid"} | keys), tmp_path, retry_failed)
        attempts = []
        while (attempt := queue.next_attempt()) is not None:
            attempts.append(attempt)
            queue.complete(attempt, answer(attempt.trial.layout))
        return queue, attempts

    return run


def test_warmup_time_is_for_the_first_trial(play):
    _, trials = play(lambda c: Outcome("ok", 1.0), task_limit=3, warmup_time=50, max_time_per_task=5)
    assert [each.time_limit_s for each in trials] == [50, 5, 5]


def test_max_search_time_ends_the_search(play):
    queue, trials = play(lambda c: Outcome("ok", 1.0), max_search_time=1e-9)
    assert len(trials) == 1 and "max_search_time" in queue.ending.message


def test_failures_that_are_all_alike_end_the_search_and_are_retried_by_the_next(play):
    queue, trials = play(lambda c: CRASH)
    assert len(trials) == 4 and "all failed in the same way: ImportError" in queue.ending.message
    _, again = play(lambda c: Outcome("ok", 1.0), task_limit=2)
    assert [each.trial.layout for each in again] == [each.trial.layout for each in trials[:2]]


def test_failures_in_one_corner_of_the_space_do_not(play):
    _, trials = play(lambda c: CRASH if c.mp_degree == 8 else Outcome("ok", 1.0), task_limit=30)
    assert len(trials) == 30


@pytest.mark.parametrize("status", ["ok", "oom"])
def test_results_outside_a_narrowed_space_are_kept_but_not_ranked(play, status):
    play(lambda c: Outcome(status, 1.0 if status == "ok" else None), mp_degree=8, task_limit=1)
    queue, _ = play(lambda c: Outcome("ok", 0.5), mp_degree=4, task_limit=1)
    history = queue.engine.history
    assert [(each.trial.number, each.layout.mp_degree) for each in history.set_aside] == [(1, 8)]
    assert [(each.deciding.trial.number, each.layout.mp_degree) for each in history.standings()] == [(2, 4)]


def test_close_leaders_are_measured_again_and_luck_does_not_win(play):
    runs = {1: iter([101.0, 98.0, 98.0]), 2: iter([100.0, 100.0, 100.0]), 4: iter([50.0])}
    keys = {"mp_degree": 8, "use_recompute": False, "micro_batch_size": [1, 2, 4]}
    queue, trials = play(lambda c: Outcome("ok", next(runs[c.micro_batch_size]), noise=0.01), **keys)
    assert [each.trial.repeat_of for each in trials[:5]] == [None, None, None, 1, 2]
    assert queue.engine.history.contenders()[0].layout.micro_batch_size == 2
    assert play(lambda c: CRASH, **keys)[1] == []


def test_a_leader_that_fails_its_repeat_does_not_win(play):
    answers = iter([Outcome("ok", 101.0, noise=0.01), Outcome("ok", 100.0, noise=0.01), Outcome("oom")])
    queue, _ = play(lambda c: next(answers), mp_degree=8, use_recompute=False, micro_batch_size=[1, 2])
    assert [standing.metric for standing in queue.engine.history.contenders()] == [100.0]


@pytest.mark.parametrize("failure", [CRASH, Outcome("oom", cause="SIGKILL", exhausted="killed")])
def test_failures_are_retried_as_long_as_nothing_has_run(play, failure):
    _, failed = play(lambda c: failure, task_limit=2)
    _, again = play(lambda c: Outcome("ok", 1.0), task_limit=2)
    assert [each.trial.layout for each in again] == [each.trial.layout for each in failed]


def test_a_killed_probe_fixes_the_batch_for_good(play):
    def answer(c):
        return (
            Outcome("oom", exhausted="killed") if c.role == "probe" and c.micro_batch_size == 4 else Outcome("ok", 1.0)
        )

    keys = {"model": {"global_batch_size": "auto"}, "current_layout": {"mp_degree": 2}, "task_limit": 2}
    _, trials = play(answer, **keys)
    assert [each.trial.layout.global_batch_size for each in trials] == [4, 8, 16, 8, 8]
    assert trials[3].trial.layout.dp_degree == 4
    assert play(answer, retry_failed=True, **keys)[1] == []


def test_step_times_in_different_units_are_compared_in_one(play):
    answers = iter([Outcome("ok", 950.0, time_unit="ms"), Outcome("ok", 1.05, time_unit="s")])
    queue, _ = play(
        lambda c: next(answers), task_limit=2, metric_cfg={"name": "t", "OptimizationDirection": "Minimize"}
    )
    assert [standing.metric for standing in queue.engine.history.contenders()] == [950, 1050]


def test_retries_and_repeats_share_the_one_budget(play):
    fault = Outcome("error", cause="lost", fault=True)
    answers = iter([fault, *(Outcome("ok", 100.0 + n / 10, noise=0.01) for n in range(9))])
    queue, attempts = play(
        lambda c: next(answers), mp_degree=8, use_recompute=False, micro_batch_size=[1, 2], task_limit=3
    )
    assert [(each.trial.number, each.attempt, each.trial.kind) for each in attempts] == [
        (1, 1, "search"),
        (1, 2, "search"),
        (2, 1, "search"),
        (3, 1, "repeat"),
    ]
    assert queue.engine.history.trials_left == 0 and queue.engine.ask() is None


def test_the_unit_that_the_log_writes_beats_the_one_that_the_name_suggests():
    job = make_job(metric_cfg={"name": "step_time"}, search_algo="grid", task_limit=2)
    history = simulate(job, lambda layout, launch: (f"step {step} | step_time: 250ms" for step in range(1, 21)))
    assert {each.seconds_per_step for each in history.measurements} == {0.25}
    run = RunEntry("step_time", False, {}, "grid", 2, training_tokens=16 * 1024 * 4 * 86400)
    assert "should take 1.00 days" in " ".join(cost_sentences(history, run))


@pytest.mark.parametrize(("samples", "advice"), [(1, "give it {global_batch_size}"), (5, "Check what --batch means")])
def test_a_batch_name_that_was_misread_ends_the_search_with_the_line_to_change(play, samples, advice):
    keys = {"ambiguous_batch": "--batch", "current_layout": {"micro_batch_size": 1}}
    queue, trials = play(lambda c: Outcome("ok", 1.0, observed={"samples_per_step": samples}), **keys)
    assert len(trials) == 1 and advice in str(queue.failure) and not queue.engine.history.measurements


def test_a_batch_name_that_was_read_rightly_does_not(play):
    keys = {"ambiguous_batch": "--batch", "task_limit": 3}
    queue, trials = play(lambda c: Outcome("ok", 1.0, observed={"samples_per_step": 16}), **keys)
    assert len(trials) == 3 and not queue.failure


@pytest.mark.parametrize("is_ignored", [True, False])
def test_a_trainer_that_ignores_its_micro_batch_gets_a_warning(play, is_ignored):
    def answer(c):
        passes = 8 if is_ignored else c.gradient_accumulation_steps
        return Outcome("ok", 1.0, settled_readings=9, observed={"micro_batches": passes})

    queue, _ = play(answer, mp_degree=8, use_recompute=False)
    warnings = caveats(history := queue.engine.history, history.contenders()[0], queue.limits, False)
    assert any("ignore the micro batch" in warning for warning in warnings) == is_ignored
