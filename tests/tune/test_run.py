"""The whole product on real Ray, with the stub trainer."""

import json
import math
import os
import subprocess
import sys

import pytest

from tests import misbehaving_trainer
from tests.support import ROOT


def test_a_search_finds_the_best_and_resumes(stub):
    stub.script(
        {"when": {"mp": 2, "mbs": 2}, "hang": True, "ignore_sigterm": True},
        {"when": {"mp": 2, "mbs": 2, "rank": 1}, "fail": "oom"},
        {"when": {"mp": 1, "mbs": 1}, "speed": 999, "fail": "crash"},
        powers={"mbs": 1},
    )
    first = stub.run()
    rows = [(row["mp_degree"], row["micro_batch_size"], row["status"], row["tps"]) for row in stub.history()]
    assert rows == [
        ("1", "2", "ok", "200.0"),
        ("2", "1", "ok", "100.0"),
        ("2", "2", "oom", ""),
        ("1", "1", "error", ""),
    ]
    best = stub.best()
    assert (best["metric"], best["candidate"]["dp_degree"], best["command"][-4:]) == (
        200,
        2,
        ["--mp", "1", "--mbs", "2"],
    )
    assert best["shell_command"] in first.stdout and "resident memory" in first.stdout
    assert "ValueError: the stub was told to crash" in first.stdout and "workerlog." in first.stdout
    assert first.stderr == "" and "\x1b" not in first.stdout
    assert "CUDA out of memory" in next(stub.out.glob("trials/Job2_*/workerlog.1")).read_text()
    assert "--mbs 2" in next(stub.out.glob("trials/Job2_*/command.txt")).read_text()
    for launch in stub.launches(rank=None):
        assert (launch["env"].get("HOME"), launch["nice"]) == (os.environ.get("HOME"), os.nice(0))
        assert launch["env"].get("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER") == os.environ.get(
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
        )
        assert launch["cwd"] == str(stub.folder)

    assert "Resuming after 4 finished trials" in stub.run().stdout
    assert len(stub.launches()) == 4 and stub.best() == best

    changed = stub.run("--set", "metric_cfg.OptimizationDirection=Minimize", "--search", "random")
    assert "the metric changed" in changed.stderr
    assert stub.best()["metric"] == 100 and len(stub.launches()) >= 8
    assert "200.0" in (stub.out / "earlier/1/history.csv").read_text()
    assert len([*stub.out.glob("earlier/1/trials/*")]) == 4


@pytest.mark.slow
def test_limits_end_trials_that_do_not_end(stub):
    stub.write(max_time_per_task=4, max_stall_time=2.5, nodes=2, gpus_per_node=1)
    stub.script(
        {"when": {"mp": 2, "mbs": 1}, "steps": 10**6, "step_s": 0.5},
        {"when": {"mp": 2, "mbs": 2}, "hang": True, "speed": 999},
        {"when": {"mp": 2, "mbs": 4}, "steps": 10**6, "step_s": 0.5, "label": "other"},
        {"when": {"mp": 1, "mbs": 1}, "steps": 0},
        {"when": {"mp": 1, "mbs": 2}, "hang": True},
        {"when": {"mp": 1, "mbs": 2, "rank": 1}, "fail": "crash", "hang": False},
    )
    stub.run("--set", "mp_degree=[1,2]")
    assert [(trial["outcome"]["status"], trial["outcome"]["stopped"]) for trial in stub.trials()] == [
        ("ok", "time_limit"),
        ("timeout", "stall"),
        ("timeout", "time_limit"),
        ("no_metric", None),
        ("error", None),
    ]


@pytest.mark.usefixtures("on_shared_ray")
@pytest.mark.slow
def test_a_broken_command_is_given_up(stub):
    stub.script(fail="ModuleNotFoundError: No module named 'torch'", steps=0)
    result = stub.run("--search", "optuna", code=1)
    assert "all failed in the same way: ModuleNotFoundError" in result.stdout
    assert len(stub.launches()) == 4 and not (stub.out / "best.json").exists()


@pytest.mark.usefixtures("on_shared_ray")
def test_torchrun_needs_no_flags_and_leaves_no_rank_behind(stub):
    stub.write(command=["torchrun", "--no-python", *stub.command, "--mbs", "{micro_batch_size}"], mp_degree=1)
    stub.script(
        {"when": {"mbs": 2}, "hang": True, "ignore_sigterm": True}, {"when": {"mbs": 2, "rank": 1}, "fail": "oom"}
    )
    stub.run()
    assert [row["status"] for row in stub.history()] == ["ok", "oom"]
    assert {launch["env"]["WORLD_SIZE"] for launch in stub.launches(rank=1)} == {"2"}


def test_the_parts_work_in_a_tuner_of_ones_own(stub):
    stub.script({"when": {"mp": 2}, "hang": True, "fail": "oom"}, powers={"mbs": 1})
    words = [sys.executable, ROOT / "examples/own_tuner.py", stub.path]
    result = subprocess.run(
        words, cwd=stub.folder, env=os.environ | stub.env, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr
    assert "best: 200.0" in result.stdout
    assert [launch["flags"] for launch in stub.launches()] == [
        {"mp": "2", "mbs": "1"},
        {"mp": "1", "mbs": "1"},
        {"mp": "1", "mbs": "2"},
    ]


@pytest.mark.usefixtures("on_shared_ray")
def test_steady_and_slow_trials_are_cut_short_and_keep_their_reading(stub):
    stub.write(mp_degree=2, micro_batch_size=[1, 2])
    stub.script({"when": {"mbs": 2}, "speed": 50, "wobble": 0.1}, steps=10**6, step_s=0.1, warmup_steps=4)
    stub.run()
    steady, slow = (trial["outcome"] for trial in stub.trials())
    assert (steady["stopped"], steady["metric"], slow["stopped"], slow["status"]) == ("steady", 100, "slow", "ok")
    assert 45 < slow["metric"] < 55


def test_rule_based_launches_nothing_and_needs_no_gpu(stub):
    stub.write(
        model_cfg={"num_layers": 4, "global_batch_size": 4, "hidden_size": 512, "seq_length": 512}, gpu_name="H100"
    )
    result = stub.run(words=[stub.path, "--search", "rule_based", "--out", stub.out])
    assert "unmeasured" in result.stdout and not stub.launches()
    assert (stub.best()["measured"], stub.best()["metric"]) == (False, None)


LIVE_SCRIPT = """
import threading, optuna, raytuner
from ray import tune

class Sampler(optuna.samplers.RandomSampler):
    calls = 0
    def sample_independent(self, *arguments):
        self.calls, self.lock = self.calls + 1, threading.Lock()
        return super().sample_independent(*arguments)

def spy(trainable, param_space, **settings):
    print({name: domain.categories for name, domain in param_space.items() if len(domain.categories) > 1})
    return real_tuner(trainable, param_space=param_space, **settings)

real_tuner, tune.Tuner, sampler = tune.Tuner, spy, Sampler(seed=0)
job = raytuner.load_job("job.json", {"search_algo": {"sampler": sampler}, "task_limit": 2})
raytuner.tune_job(job, "out", cpu=True)
print("the sampler was asked:", sampler.calls > 0)
"""


def test_a_live_run_hands_tune_the_axes_and_follows_the_users_sampler(stub):
    stub.write(custom_search_dim={"shape": [[1, 2], {"a": 1}]})
    words = [sys.executable, "-c", LIVE_SCRIPT]
    result = subprocess.run(
        words, cwd=stub.folder, env=os.environ | stub.env, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr
    axes = {"mp_degree": [1, 2], "dp_degree": [1, 2], "micro_batch_size": [1, 2, 4], "shape": [[1, 2], {"a": 1}]}
    assert str(axes) in result.stdout and "the sampler was asked: True" in result.stdout
    assert [row["status"] for row in stub.history()] == ["ok", "ok"]


@pytest.mark.usefixtures("on_shared_ray")
@pytest.mark.slow
def test_a_winner_that_fails_its_longer_run_gives_way_to_the_next(stub):
    stub.path.write_text(json.dumps(misbehaving_trainer.job_keys("leak") | {"micro_batch_size": [2, 4]}))
    assert "Its longest run was" in stub.run().stdout
    assert [trial["outcome"]["status"] for trial in stub.trials()] == ["ok", "ok", "oom", "ok"]
    best = stub.best()
    assert (best["candidate"]["micro_batch_size"], best["warnings"]) == (2, [])
    assert best["longest_run_steps"] >= 60
    stub.run()
    assert len(stub.trials()) == 4


OWN_TUNER = """
import json, raytuner
from pathlib import Path
from ray import tune
from raytuner.tune import LayoutSearcher, ShortTrialScheduler, local_ray, param_space, trainable

search = raytuner.Search(job := raytuner.load_job("job.json"))
with local_ray(gpus=2):
    config = tune.TuneConfig(search_alg=LayoutSearcher(search), scheduler=ShortTrialScheduler(search), num_samples=-1)
    run = tune.RunConfig(storage_path=str(Path("out").absolute()), verbose=0)
    parts = {"param_space": param_space(job), "tune_config": config, "run_config": run}
    results = tune.Tuner(trainable(job, "out/trials", cpu=True), **parts).fit()
kinds = [(r.config["trial"]["kind"], r.config["trial"]["global_batch_size"], r.metrics["metric"]) for r in results]
Path("seen.json").write_text(json.dumps([search.best.micro_batch_size, kinds]))
"""


def with_long_steps(stub, **keys):
    """The stub's metric says that a full step takes minutes."""
    stub.write(
        command=[*stub.command, "--mbs", "{micro_batch_size}", "--batch", "{global_batch_size}"],
        model_cfg={"num_layers": 4, "hidden_size": 512, "seq_length": 1024, "global_batch_size": 4096},
        metric_cfg={"name": "tokens/s", "OptimizationDirection": "Maximize"},
        **{"mp_degree": None, "micro_batch_size": [1, 2, 4], "search_algo": {"stop_when_converged": False}} | keys,
        current_layout={"micro_batch_size": 1},
        trial_args="--steps {trial_steps}",
    )
    stub.script(label="tokens/s", speed=20_000, powers={"mbs": 0.5}, steps=5)


def test_short_steps_screen_and_the_winner_runs_the_users_batch(stub):
    with_long_steps(stub)
    said = stub.run().stdout
    batches = [int(launch["flags"]["batch"]) for launch in stub.launches()]
    assert min(batches) < 200 and batches[-1] == 4096 and "(short steps)" in said and "paid back after" in said
    assert (stub.best()["metric"], stub.best()["command"][-4:]) == (40_000, ["--mbs", "4", "--batch", "4096"])
    assert [bool(row["scaled_from_batch_size"]) for row in stub.history()] == [False, True, False]


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{}, {"short_steps": "auto"}])
def test_a_tuner_of_ones_own_confirms_its_winner_and_shortens_only_if_asked(stub, keys):
    with_long_steps(stub, confirm_steps=30, **keys)
    subprocess.run([sys.executable, "-c", OWN_TUNER], cwd=stub.folder, env=os.environ | stub.env, check=True)
    winner, trials = json.loads((stub.folder / "seen.json").read_text())
    assert winner == 4 and ["confirm", 4096, 40_000] in trials
    assert any(batch < 4096 for _, batch, _ in trials) == bool(keys)
    assert all(math.isnan(metric) == (batch < 4096) for _, batch, metric in trials)
