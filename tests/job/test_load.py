import json

import pytest

import raytuner
from raytuner import InputError
from raytuner.core.axis import Range
from raytuner.job.settings import JobFile
from raytuner.job.splitting import strategy_settings
from tests.support import job_keys, make_job


def test_json_and_yaml_give_the_same_job(tmp_path):
    (tmp_path / "a.json").write_text('{"model_cfg": {"num_layers": 4}, "mp_degree": [1, 2], "command": "t \'a b\'"}')
    (tmp_path / "a.yaml").write_text("model_cfg: {num_layers: 4}\nmp_degree: [1, 2]\ncommand: [t, a b]\n")
    from_json, from_yaml = (raytuner.load_job(tmp_path / name) for name in ("a.json", "a.yaml"))
    assert from_json.model_copy(update={"source": None}) == from_yaml.model_copy(update={"source": None})
    assert from_json.command == ("t", "a b")


@pytest.mark.parametrize(
    ("written", "parsed"),
    [("auto", "auto"), (2, (2,)), ([4, 2, 4], (4, 2)), ({"min": 1, "max": 4}, Range(1, 4)), ([], None)],
)
def test_selector_forms(written, parsed):
    assert make_job(mp_degree=written).mp_degree == parsed


def test_unknown_keys_warn_with_the_nearest(caplog):
    make_job({"hiden_size": 1}, use_sequence_paralel=True)
    assert "'use_sequence_paralel' is unknown and ignored (did you mean 'use_sequence_parallel'?)" in caplog.text
    assert "'model_cfg.hiden_size'" in caplog.text


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"mp_degree": 0}, "mp_degree: expected a whole number from 1"),
        ({"mp_degree": 2.5}, "mp_degree: expected a whole number"),
        ({"mp_degree": True}, "mp_degree: expected a whole number"),
        ({"pp_degree": {"min": 4, "max": 2}}, "min 4 is above max 2"),
        ({"sharding_stage": [4]}, "sharding_stage: expected a whole number from 0 to 3"),
        ({"recompute_granularity": "half"}, "expected one of full, full_attn, core_attn"),
        ({"model_cfg": {}}, "model_cfg.num_layers is missing"),
        ({"metric_cfg": {"name": "x", "OptimizationDirection": "up"}}, "expected Maximize or Minimize"),
        ({"metric_cfg": {"name": "x", "pattern": "x: .*"}}, "needs a .group."),
        ({"command": "train | tee log"}, "needs a shell"),
        ({"command": ["train", {"mp_degree": None}]}, "put quotes round"),
        ({"search_algo": {"name": "best"}}, "search_algo.name: expected one of"),
        ({"custom_search_dim": {"mp_degree": [1]}}, "already in use"),
        ({"max_time_per_task": -1}, "must be above 0"),
    ],
)
def test_a_bad_value_names_the_file_and_the_key(tmp_path, keys, message):
    path = tmp_path / "bad.json"
    path.write_text(json.dumps(job_keys(**keys)))
    with pytest.raises(InputError, match=f"bad.json: .*{message}"):
        raytuner.load_job(path)


def test_overrides_reach_nested_keys():
    job = raytuner.load_job(job_keys(search_algo="grid"), {"model_cfg.num_layers": 2, "search_algo.seed": 3})
    assert (job.model_cfg.num_layers, job.search_algo.name, job.search_algo.seed) == (2, "grid", 3)


@pytest.mark.parametrize(
    ("keys", "name"),
    [
        ({}, "optuna"),
        ({"need_baseline": True}, "grid"),
        ({"schedule_mode": "memory"}, "grid"),
        ({"schedule_prior": ["mp2"]}, "grid"),
    ],
)
def test_default_strategy(keys, name):
    assert strategy_settings(make_job(**keys)).name == name


@pytest.mark.parametrize(
    ("name", "maximize"),
    [("tokens_per_s", True), ("it/s", True), ("s/it", False), ("step_time_s", False), ("iter (ms)", False)],
)
def test_a_missing_direction_is_guessed_aloud(caplog, name, maximize):
    assert make_job(metric_cfg={"name": name}).metric_cfg.maximize is maximize
    assert "OptimizationDirection is missing" in caplog.text


def test_paths_are_tried_beside_the_job_and_then_here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "jobs").mkdir()
    for name in ("jobs/both.csv", "both.csv", "here.csv"):
        (tmp_path / name).touch()
    (tmp_path / "jobs/job.json").write_text(json.dumps(job_keys()))
    job = raytuner.load_job("jobs/job.json")
    assert JobFile(job.source).find("key", "both.csv") == tmp_path / "jobs/both.csv"
    assert JobFile(job.source).find("key", "here.csv") == tmp_path / "here.csv"


@pytest.mark.filterwarnings("error")
def test_a_job_is_dumped_without_warnings():
    model = {"num_layers": 2, "layer_pattern": ["attention + mlp"]}
    keys = {"command": "a b", "mp_degree": [1, 2], "pp_degree": {"min": 1, "max": 2}, "constraints": "mp > 0"}
    job = raytuner.load_job(keys | {"model_cfg": model})
    dumped = job.model_dump(exclude_defaults=True)
    assert (dumped["command"], dumped["mp_degree"], dumped["pp_degree"]) == (("a", "b"), (1, 2), keys["pp_degree"])
    assert raytuner.load_job(json.loads(job.model_dump_json(exclude_defaults=True))) == job
