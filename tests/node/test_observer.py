"""The observer inside real PyTorch trainings, held against what they print themselves."""

import re
import sys

import pytest

import raytuner
from raytuner import Candidate
from raytuner.results.measurement import StopReason
from tests.launches import launch
from tests.support import OBSERVED_TRAINER, read_csv


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def observe(folder, flags, ranks=1, steps=6, env=None, **keys):
    keys = {"command": f"{sys.executable} {OBSERVED_TRAINER} {flags}", "warmup_steps": 1} | keys
    job = raytuner.load_job(
        {"gpus_per_node": ranks, "model_cfg": {"num_layers": 2, "global_batch_size": 12 * ranks}} | keys
    )
    return launch(job, folder / "trial", Candidate(dp_degree=ranks, global_batch_size=12 * ranks), steps, env=env)


def printed(output, name):
    return [float(value) for value in re.findall(rf"{name} (\S+)", output)]


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [
        ("--ways ddp same_data", 2),
        ("--ways fsdp2", 2),
        ("--ways two_optimizers recomputed evaluated --workers 1", 1),
        ("--ways by_hand packed", 1),
    ],
)
def test_steps_samples_and_losses_are_the_trainers_own(folder, flags, ranks):
    outcome, output, records = observe(folder, f"{flags} --sleep_s 0.05", ranks)
    assert (outcome.status, outcome.measured_by, outcome.steps, len(records)) == ("ok", "observer", 6, ranks), output
    assert (outcome.observed["micro_batches"], outcome.observed["samples_per_step"]) == (3, 12 * ranks)
    assert outcome.observed.get("distinct_samples_per_step") == (12 if "same_data" in flags else None)
    assert [each["loss"] for each in records[0][:5]] == pytest.approx(printed(output, "loss")[:5], abs=1e-5)
    if "fsdp2" not in flags:
        assert [each["grad_norm"] for each in records[0][:5]] == pytest.approx(printed(output, "norm")[:5], abs=1e-5)
    assert all(each["time_s"] >= 0.05 for each in records[0][1:])
    assert outcome.metric == pytest.approx(12 * ranks / outcome.observed["step_time_s"], rel=1e-3)


def test_a_forked_training_with_two_loaders_and_work_that_recurs(folder):
    outcome = observe(folder, "--accumulate 2 --ways forked two_loaders second_network", steps=17).outcome
    assert outcome.observed["samples_per_step"] == 8 and outcome.observed["step_time_s"] >= 0.2 / 4


def test_the_trainer_is_ended_before_it_saves_and_its_script_goes_no_further(folder):
    (folder / "train.sh").write_text(f"{sys.executable} {OBSERVED_TRAINER} --ways saves no_loader\ntouch after")
    outcome, output, _ = observe(folder, "", command="bash train.sh")
    assert (outcome.status, len(printed(output, "loss"))) == ("ok", 5)
    assert outcome.observed["samples_per_step"] is None and not {"saved", "after"} & {p.name for p in folder.iterdir()}


def test_it_adds_no_graph_and_without_early_stop_the_trainer_ends_by_itself(folder):
    runs = [observe(folder, "--ways compiled --steps 8", early_stop=False, observe=is_on) for is_on in (True, False)]
    assert runs[0].outcome.steps == 8 and not runs[1].records
    assert len({re.search(r"graphs: [1-9]\d*", run.output)[0] for run in runs}) == 1


def test_a_named_metric_is_kept_and_the_wait_for_data_is_seen_beside_it(folder):
    outcome = observe(folder, "--load_s 0.05 --steps 4", metric_cfg={"name": "step_time"}).outcome
    assert (outcome.measured_by, outcome.readings) == ("log", 4) and outcome.metric > 0.15
    assert outcome.observed["data_wait_share"] > 0.1


def test_a_loss_that_stays_nan_fails_the_trial_though_nothing_prints_it(folder):
    assert "stays NaN" in observe(folder, "--ways nan no_waiting", steps=20).outcome.cause


def test_a_fault_of_the_observer_never_fails_the_training_and_the_users_sitecustomize_runs(folder):
    (folder / "sitecustomize.py").write_text(
        "import sys, torch\ntorch.Tensor.tolist = None\nprint('mine', file=sys.stderr)"
    )
    keys = {"metric_cfg": {"name": "step_time"}, "env": {"PYTHONPATH": str(folder)}}
    outcome, output, records = observe(folder, "--ways no_loader --steps 4", **keys)
    assert (outcome.status, outcome.readings, records) == ("ok", 4, []) and "mine" in output


def test_a_trainer_without_pytorch_is_told_to_name_its_metric(folder):
    outcome = observe(folder, "", command="echo step 1 tokens/s: 5").outcome
    assert outcome.stopped == StopReason.UNOBSERVED and "set metric_cfg.name" in outcome.cause
    assert "'tokens/s'" in outcome.cause


def test_a_search_needs_no_metric_and_a_layout_with_another_batch_cannot_win(stub):
    flags = "--micro {micro_batch_size} --accumulate 3 --load_s 0.01"
    stub.write(
        command=f"{sys.executable} {OBSERVED_TRAINER} {flags}",
        **dict.fromkeys(("metric_cfg", "mp_degree")),
        model_cfg={"num_layers": 2, "global_batch_size": 12},
        gpus_per_node=1,
        micro_batch_size=[2, 4],
        remeasure=0,
    )
    said = " ".join(stub.run().stdout.split())
    assert "it trains on 6 samples in each step, but the job has 12" in said and "of each step waits for data" in said
    assert {row["micro_batch_size"]: row["status"] for row in read_csv(stub.out / "history.csv")} == {
        "2": "error",
        "4": "ok",
    }
    assert (stub.best()["measured_by"], stub.best()["observed"]["samples_per_step"]) == ("observer", 12)
