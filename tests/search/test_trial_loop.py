"""`Search.next_trial` and `finish`, on trainers whose true step times are known."""

import math
import pickle
import random
from dataclasses import replace

import pytest

import raytuner
from raytuner.api import engine_of, parts_of
from raytuner.cli import main
from raytuner.node.trial_state import memory_growth_mib
from raytuner.report.winner import caveats
from raytuner.results.measurement import Outcome
from raytuner.search.orders import TrialOrders
from tests.simulated_runs import run_search
from tests.support import make_job, stored_queue

BATCH = 2048
MODEL = {
    "num_layers": 32,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "seq_length": 2048,
    "global_batch_size": BATCH,
}
KEYS = {"metric_cfg": {"name": "tokens/s"}, "gpu_name": "H100", "task_limit": 100, "use_recompute": False}
KEYS |= {"sharding_degree": 1, "sharding_stage": 1, "mp_degree": [2, 4], "pp_degree": [2, 4], "vpp_degree": [1, 2]}
KEYS |= {"micro_batch_size": [1, 2], "recompute_granularity": None}


def long_job(**keys):
    return make_job(MODEL, **KEYS | keys)


def three_layouts(**keys):
    return long_job(mp_degree=4, pp_degree=2, vpp_degree=1, micro_batch_size=[1, 2, 4], short_steps=False, **keys)


def true_step_s(layout, launch=0):
    """About a minute with the whole batch."""
    micro_batch_s = 0.2 * layout.micro_batch_size**0.9 / layout.mp_degree**0.8 / layout.pp_degree**0.93
    slots = layout.gradient_accumulation_steps + (layout.pp_degree - 1) / layout.vpp_degree + 0.5
    return micro_batch_s * slots * (1.05 if layout.vpp_degree > 1 else 1)


def test_short_steps_find_the_same_winner_for_a_fraction_of_the_time():
    jobs = (long_job(short_steps=word, search_algo={"stop_when_converged": False}) for word in ("auto", False))
    (search, trials), (in_full, _) = (run_search(job, true_step_s) for job in jobs)
    history = engine_of(search).history
    assert search.best == in_full.best == min(search.candidates, key=true_step_s)
    assert history.gpu_hours < 0.6 * engine_of(in_full).history.gpu_hours
    assert trials[0].global_batch_size < BATCH == search.best.global_batch_size
    assert search.best in [trial.layout for trial in trials] and max(trial.steps for trial in trials[-1:]) < 6
    for layout in (trial.layout for trial in trials):
        count = layout.gradient_accumulation_steps
        assert count >= max(8, layout.pp_degree * layout.vpp_degree) and count % layout.pp_degree == 0
    for trial in search.study.trials:
        layout = next(each for each in search.candidates if each.as_dict() == trial.params)
        assert trial.value == pytest.approx(BATCH * 2048 / true_step_s(layout), rel=0.06)
    low, high = search.confidence["metric_interval"]
    assert low < BATCH * 2048 / true_step_s(search.best) < high < 1.2 * low and search.stop_reason
    assert not caveats(history, history.contenders()[0], parts_of(search).limits, True)


@pytest.mark.parametrize(
    "keys",
    [{"remeasure": 0}, {"search_algo": "grid"}, {"task_limit": 2}, {"command": "train {mp_degree} {micro_batch_size}"}],
)
def test_steps_stay_whole_where_the_job_does_not_allow_short_ones(keys):
    _, trials = run_search(long_job(**{"task_limit": 5} | keys), true_step_s)
    assert {trial.global_batch_size for trial in trials} == {BATCH}


def test_a_winner_that_overflows_only_with_the_whole_batch_gives_way():
    best = min(raytuner.Search(long_job()).candidates, key=true_step_s)
    search, trials = run_search(long_job(), lambda layout, launch: "oom" if layout == best else true_step_s(layout))
    assert search.best != best and search.best in [trial.layout for trial in trials]


@pytest.mark.parametrize("keys", [{"max_gpu_hours": 2}, {"max_search_time": 900}, {"task_limit": 5}])
def test_each_budget_keeps_enough_back_to_confirm_the_winner(keys):
    search, trials = run_search(long_job(**keys, search_algo={"stop_when_converged": False}), true_step_s)
    assert search.best in [trial.layout for trial in trials] and next(iter(keys)) in search.stop_reason
    assert 2 < len(trials) <= 5 and engine_of(search).history.gpu_hours <= keys.get("max_gpu_hours", 3)


@pytest.mark.parametrize("slowed", [range(1, 2), range(1, 3), range(2, 5)])
def test_other_work_on_the_machines_is_found_and_does_not_choose_the_winner(slowed):
    search, _ = run_search(
        three_layouts(), lambda c, launch: 2 / c.micro_batch_size**0.1 * (1.5 if launch in slowed else 1)
    )
    history = engine_of(search).history
    assert search.best.micro_batch_size == 4 and {*search.confidence["disturbed_trials"]} <= {*slowed}
    assert history.contenders()[0].metric == pytest.approx(BATCH * 2048 / (2 / 4**0.1), rel=0.02)


@pytest.mark.parametrize(("current", "winner"), [(None, 1), (2, 2)])
def test_among_equals_the_current_layout_wins_and_then_the_one_with_most_memory_to_spare(current, winner):
    job = three_layouts(current_layout={"mp_degree": 4, "pp_degree": 2, "micro_batch_size": current} if current else {})
    search, _ = run_search(job, lambda c, launch: 2.0, 0.002, peak_mib=lambda c: 20_000 + 1000 * c.micro_batch_size)
    assert search.best.micro_batch_size == winner and search.confidence["tied_with"]


def test_a_fault_is_tried_again_and_several_trials_may_run_at_once():
    search = raytuner.Search(long_job())
    first, second = search.next_trial(), search.next_trial()
    search.finish(first, "fault")
    assert search.next_trial().layout == first.layout != second.layout and search.best is None
    assert pickle.loads(pickle.dumps(search)).next_trial()


def test_a_job_without_a_metric_takes_step_times_and_a_nan_loss_fails_the_trial():
    search = raytuner.Search(make_job(metric_cfg=None, task_limit=2))
    for loss in (math.nan, 2.0):
        trial = search.next_trial()
        while not trial.should_stop():
            trial.report(0.5, loss=loss)
        search.finish(trial)
    assert [(each.status, each.seconds_per_step) for each in engine_of(search).history.measurements] == [
        ("error", None),
        ("ok", 0.5),
    ]


def test_misuse_is_refused():
    trial = (search := raytuner.Search(long_job())).next_trial()
    for call in (
        trial.report,
        lambda: trial.report(-1),
        lambda: search.finish(trial, "done"),
        lambda: search.finish(trial.layout),
    ):
        with pytest.raises(raytuner.InputError):
            call()
    search.finish(trial, "oom")
    with pytest.raises(raytuner.InputError, match="not been finished"):
        search.finish(trial, "oom")


def play(folder, observed=lambda trial: None):
    queue, _ = stored_queue(long_job(), folder, may_shorten=True)
    trials = []
    while orders := queue.next_attempt():
        config, settings = orders.as_config(), queue.engine.space.settings
        trials.append(trial := TrialOrders.from_config(config, settings, queue.limits).trial)
        assert (trial.launched_layout, trial.layout) == (orders.trial.launched_layout, orders.trial.layout)
        metric = trial.launched_layout.global_batch_size * 2048 / true_step_s(trial.launched_layout)
        outcome = Outcome("ok", metric, noise=0.003, steps=5, settled_readings=3, stopped="enough", duration_s=150)
        queue.complete(orders, replace(outcome, observed=observed(trial)))
    return queue.engine.history, trials


def test_short_runs_are_stored_pass_the_check_of_the_batch_and_are_not_run_again(tmp_path):
    history, trials = play(tmp_path, lambda trial: {"samples_per_step": trial.launched_layout.global_batch_size})
    resumed, again = play(tmp_path)
    assert trials[0].short_step and not again and {each.status for each in resumed.measurements} == {"ok"}
    assert [(s.layout, s.metric) for s in resumed.standings()] == [(s.layout, s.metric) for s in history.standings()]
    assert main(["report", str(tmp_path)]) == 0 and "scaled up from steps of" in (tmp_path / "report.html").read_text()


def test_a_trainer_that_ignores_the_smaller_batch_is_not_given_another(tmp_path):
    history, trials = play(
        tmp_path, lambda t: {"micro_batches": t.layout.gradient_accumulation_steps * t.layout.vpp_degree}
    )
    assert trials[0].short_step and not any(each.trial.short_step for each in history.measurements)


def test_a_plan_says_what_the_search_should_cost(capsys):
    assert (
        main(["plan", "llama3-70b-64gpu", "--set", "current_layout={mp_degree: 8, pp_degree: 8, use_recompute: true}"])
        == 0
    )
    said = " ".join(capsys.readouterr().out.split())
    assert "GPU-hours: some 15 runs" in said and "paid back after" in said


@pytest.mark.parametrize(
    ("peak_mib", "growth"), [(lambda step: 1000 + 5 * step, 5), (lambda step: 900 + 10 * min(step, 30), 0)]
)
def test_memory_that_keeps_growing_is_seen(peak_mib, growth):
    assert memory_growth_mib({step: peak_mib(step) for step in range(61)}) == growth


def test_the_users_layout_runs_again_if_the_machines_were_busy_when_it_first_ran():
    keys = {"mp_degree": 8, "use_recompute": False, "current_layout": {"mp_degree": 8, "micro_batch_size": 1}}
    search, sizes, draw = raytuner.Search(make_job(**keys)), [], random.Random(0)
    while trial := search.next_trial():
        sizes.append(size := trial.layout.micro_batch_size)
        slowdown = 3 if len(sizes) <= 3 else 1
        while not trial.should_stop():
            trial.report(step_time_s=slowdown * (1 + 2 / size) * draw.gauss(1, 0.01))
        search.finish(trial, duration_s=100)
    low, high = search.confidence["gain_interval"]
    assert (search.best.micro_batch_size, sizes.count(1)) == (16, 2) and low - 0.05 < 3 / (1 + 2 / 16) - 1 < high + 0.05
