"""What is shown while trials run."""

import pytest

from raytuner.report import terminal
from raytuner.results.measurement import Outcome
from raytuner.search.orders import TrialProgress
from raytuner.session.progress import search_line, trial_line
from tests.support import make_job, stored_queue


@pytest.fixture
def second_trial(tmp_path):
    queue, _ = stored_queue(make_job(gpu_name="H100"), tmp_path)
    first = queue.next_attempt()
    queue.complete(first, Outcome("ok", 1000))
    return queue.next_attempt().trial, queue.engine


def test_a_trial_shows_its_phase_its_speed_against_the_best_and_why_it_was_chosen(second_trial):
    trial, engine = second_trial
    so_far = Outcome("ok", 900, readings=12, steps=12, settled_readings=3, peak_memory_mib=4096)
    line = trial_line(trial, TrialProgress(so_far, 950, 1, "step 12"), engine.history)
    assert line.startswith("measuring, step 12, tps 900 (90% of the best), 4.0 GiB | expected at ")
    silent = trial_line(trial, TrialProgress(Outcome("no_metric"), None, 40, "Building the index"), engine.history)
    assert silent.startswith("starting, silent for 40 s, after: Building the index")
    assert search_line(engine.history, engine.trials_to_go).endswith("tps 1,000; about 7 more trials to go")


def test_piped_output_gets_a_line_now_and_then_without_secrets(second_trial, tmp_path, monkeypatch, capsys):
    shown = terminal.Terminal("tps", tmp_path, secrets=["hunter2hunter2"])
    shown.started(second_trial[0])
    shown.advanced(second_trial[0], "too soon")
    monkeypatch.setattr(terminal, "_PIPED_INTERVAL_S", 0)
    shown.advanced(second_trial[0], "silent, after: hunter2hunter2")
    out = capsys.readouterr().out
    assert "silent, after" in out and "too soon" not in out and "hunter2" not in out
