"""Speed settings in the trial loop, on a simulated trainer."""

import math
import pickle
import random
from dataclasses import replace

import pytest

import raytuner
from raytuner.api import engine_of, queue_of
from raytuner.core.candidate import layout_label
from raytuner.report.answer import settings_lines
from raytuner.results.measurement import Outcome
from raytuner.search.setting_runs import SettingRuns
from tests.support import make_job, stored_queue

SMALL = {"gpus_per_node": 1, "use_recompute": False, "recompute_granularity": None, "micro_batch_size": [1, 2, 4]}


def job_with(*names, model=None, **keys):
    return make_job(model, **SMALL | {"settings": {name: [False, True] for name in names}} | keys)


def tuned(job, speeds=(), shifts=(), status=lambda layout: "ok", loss_noise=0.0, has_loss=True):
    """`speeds` and `shifts` give each setting's factor on the speed and on the loss."""
    search, draw, layouts = raytuner.Search(job), random.Random(0), []
    while trial := search.next_trial():
        layouts.append(layout := trial.layout)
        speed, shift = (
            math.prod(dict(each).get(name, 1) for name, _ in layout.changed_settings) for each in (speeds, shifts)
        )
        step = 0
        while status(layout) == "ok" and not trial.should_stop():
            step += 1
            loss = (10 - step / 10 + layout.micro_batch_size) * shift * draw.gauss(1, loss_noise)
            step_s = (1 + 0.2 / layout.micro_batch_size) / speed * draw.gauss(1, 0.01)
            trial.report(step_time_s=step_s, loss=loss if has_loss else None)
        search.finish(trial, status(layout), duration_s=90 + step)
    findings = SettingRuns(engine_of(search), 20).findings(engine_of(search).history.contenders()[0])
    return search, layouts, findings


def changed(layout):
    return {name for name, _ in layout.changed_settings}


def test_ten_settings_multiply_neither_the_space_nor_the_trials():
    names, speeds = "abcdefghij", {"a": 1.2, "b": 1.1, "c": 0.85, "d": 1.3, "e": 0.9}
    search, layouts, findings = tuned(job_with(*names), speeds)
    assert len(search.candidates) == 3 and len(layouts) < 30
    assert not layouts[0].changed_settings and search.best.micro_batch_size == 4
    assert {"a", "b", "d"} <= changed(search.best) and not {"c", "e"} & changed(search.best)
    assert search.best.as_dict()["a"] is True and search.best.settings["c"] is False
    for entry in findings["changed"]:
        assert entry["is_gain"] == (entry["name"] in speeds)
        assert entry["gain"] == pytest.approx(speeds.get(entry["name"], 1) - 1, abs=0.03)
    assert findings["same_training"]["is_checked"] and max(map(len, map(changed, layouts[:4]))) > 1


@pytest.mark.parametrize("strategy", ["optuna", "grid", "random"])
def test_a_wrong_setting_is_found_among_the_others_and_refused(strategy):
    job = job_with(*"abcd", search_algo=strategy)
    search, _, findings = tuned(job, {"a": 1.1, "b": 1.6, "c": 1.1, "d": 1.1}, {"b": 1.002})
    assert changed(search.best) == {"a", "c", "d"} and findings["same_training"]["is_checked"]
    assert [*findings["dropped"]] == ["b=true"] and "loss differs by 0.2" in findings["dropped"]["b=true"]
    assert not search.study.best_params["b"]


def test_a_very_large_gain_is_not_taken_for_a_straggler_before_it():
    search, _, findings = tuned(job_with(*"abcd"), {"a": 3, "b": 1.1})
    assert findings["changed"][0]["gain"] == pytest.approx(2, abs=0.15) and not search.confidence["disturbed_trials"]


def test_a_setting_that_crashes_is_dropped_for_all_layouts():
    search, layouts, findings = tuned(
        job_with(*"abcd"), dict.fromkeys("abcd", 1.1), status=lambda layout: "error" if layout.settings["c"] else "ok"
    )
    assert changed(search.best) == {"a", "b", "d"} and [*findings["dropped"]] == ["c=true"]
    assert sum(layout.settings["c"] for layout in layouts) <= 2


def test_the_tolerance_follows_how_well_the_reference_repeats_itself():
    speeds = {"a": 1.2, "b": 1.2}
    search, _, findings = tuned(job_with("a", "b"), speeds, {"b": 1.03}, loss_noise=1e-3)
    assert changed(search.best) == {"a"} and findings["same_training"]["is_checked"]
    search, _, findings = tuned(job_with("a", "b"), speeds, loss_noise=0.02)
    assert changed(search.best) == {"a", "b"} and "a fixed seed" in findings["same_training"]["detail"]


@pytest.mark.parametrize(
    ("keys", "has_loss", "why"),
    [
        ({"model": {"has_dropout": True}}, True, "as for dropout"),
        ({}, False, "no loss was observed"),
        ({"allow_numerics": ["a"]}, True, "allow_numerics lets a=true change"),
    ],
)
def test_a_winner_that_cannot_be_checked_says_so_and_why(keys, has_loss, why):
    search, _, findings = tuned(job_with("a", **keys), {"a": 1.3}, {"a": 1.01}, has_loss=has_loss)
    verdict = [*settings_lines({"settings": findings})][-1]
    assert changed(search.best) == {"a"} and "was not checked" in verdict and why in verdict


def test_where_the_reference_does_not_fit_the_check_is_on_the_nearest_layout_that_it_does():
    def status(layout):
        return "oom" if layout.micro_batch_size > 2 and not layout.settings["lean"] else "ok"

    search = raytuner.Search(job := job_with("lean", gpu_memory_gib=80))
    while trial := search.next_trial():
        layout = trial.layout
        while status(layout) == "ok" and not trial.should_stop():
            trial.report(step_time_s=1 + 1 / layout.micro_batch_size, loss=5.0 + layout.micro_batch_size)
        peak_mib = (10_000 + 22_000 * layout.micro_batch_size) * (0.7 if layout.settings["lean"] else 1)
        search.finish(trial, status(layout), peak_mib if status(layout) == "ok" else None, 100)
    assert layout_label(search.best) == "mbs4 lean=true" and job.settings
    findings = SettingRuns(engine_of(search), 20).findings(engine_of(search).history.contenders()[0])
    assert findings["changed"][0]["is_needed_to_fit"] and findings["same_training"]["detail"].endswith("on mbs2")


def test_a_setting_is_tried_where_nothing_fits_without_it():
    search, _, findings = tuned(job_with("a"), status=lambda layout: "ok" if layout.settings["a"] else "oom")
    assert changed(search.best) == {"a"} and "no layout was found on which" in findings["same_training"]["detail"]


def test_constraints_may_name_settings():
    _, layouts, _ = tuned(job_with("a", "b", constraints=["not (a and b)", "not a or mbs < 4"]), {"a": 1.3, "b": 1.1})
    assert any(c.settings["a"] for c in layouts)
    assert not any(c.settings["a"] and (c.settings["b"] or c.micro_batch_size == 4) for c in layouts)


def test_ask_and_tell_search_settings_too():
    search = raytuner.Search(job_with("a", "b"))
    search.tell({"micro_batch_size": 2, "use_recompute": False, "b": True}, metric=50)
    while layout := (search := pickle.loads(pickle.dumps(search))).ask():
        search.tell(layout, metric=100 * (1.2 if layout.settings["a"] else 1) * (0.5 if layout.settings["b"] else 1))
    assert changed(search.best) == {"a"}


def test_a_csv_that_lists_a_setting_keeps_to_its_rows(tmp_path):
    (rows := tmp_path / "rows.csv").write_text("micro_batch_size,a\n1,false\n1,true\n4,true\n")
    search, layouts, _ = tuned(job_with("a", configs_csv=str(rows)), {"a": 1.2})
    assert {*layouts} <= {*search.candidates} and layout_label(search.best) == "mbs4 a=true"


def finish(queue, speed=lambda layout: 1, most=100, **observed):
    """Through the queue itself, as a live run does. Returns the layouts."""
    layouts = []
    while len(layouts) < most and (orders := queue.next_attempt()):
        layouts.append(layout := orders.trial.layout)
        seen = {key: value(layout) for key, value in observed.items()}
        outcome = Outcome("ok", 100 * speed(layout), observed=seen, duration_s=100)
        queue.complete(orders, replace(outcome, noise=0.003, settled_readings=15, steps=60))
    return layouts


def trainer_job(**keys):
    keys = {
        "framework": "huggingface",
        "command": "bash missing.sh",
        "metric_cfg": {"name": "train_steps_per_second"},
    } | keys
    return make_job(**SMALL | {"settings": "auto"} | keys)


@pytest.mark.parametrize("strategy", ["optuna", "grid"])
def test_loader_workers_come_first_if_the_steps_wait_for_data_and_never_if_they_do_not(strategy):
    job = trainer_job(search_algo=strategy, micro_batch_size=1)
    waiting, fed = (
        finish(queue_of(raytuner.Search(job)), data_wait_share=lambda _, s=share: s) for share in (0.4, 0.01)
    )
    assert changed(waiting[1]) == {"loader_workers"} and "compile" in set().union(*map(changed, fed))
    assert not any("loader_workers" in changed(each) for each in fed)


def test_packing_is_ranked_by_real_tokens():
    command = "llamafactory-cli train --stage sft"
    search = raytuner.Search(trainer_job(command=command, settings=["packing"], allow_numerics=["packing"]))
    finish(
        queue_of(search),
        speed=lambda layout: 0.5 if layout.settings["packing"] else 1,
        real_tokens_per_sample=lambda layout: 900 if layout.settings["packing"] else 300,
    )
    assert changed(search.best) == {"packing"} and engine_of(search).history.best().metric == pytest.approx(150)


def test_a_search_with_settings_resumes_and_keeps_its_results_when_they_are_turned_off(tmp_path):
    def speed(layout):
        return 1.3 if layout.settings.get("a") else 1

    job = job_with("a", "b")
    whole = finish(queue_of(raytuner.Search(job)), speed)
    first = finish(stored_queue(job, tmp_path)[0], speed, most=3)
    assert first + finish(stored_queue(job, tmp_path)[0], speed) == whole
    history = stored_queue(job_with(settings=False), tmp_path)[0].engine.history
    assert len(history.measurements) == sum(not each.changed_settings for each in whole) > 0


@pytest.mark.parametrize(("shift", "is_kept"), [(1.05, True), (1.5, False)])
def test_other_loader_workers_may_augment_the_data_differently(shift, is_kept):
    job = job_with("loader_workers")
    search, _, findings = tuned(job, {"loader_workers": 1.5}, {"loader_workers": shift})
    assert bool(changed(search.best)) == is_kept and bool(findings["dropped"]) != is_kept
