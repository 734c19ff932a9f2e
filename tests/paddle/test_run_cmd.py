import json

import pytest

from raytuner import Candidate, InputError
from raytuner.build import JobParts
from tests.support import launchable_builder, make_job

LAYOUT = Candidate(mp_degree=2, sharding_degree=4, global_batch_size=16)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my conf").mkdir()
    (tmp_path / "llama-opt.json").write_text('{"empty": {}, "lr": 1e-4}')
    (tmp_path / "my conf/m.yml").write_text("# kept\nModel:\n  lr: 1e-4\n")
    (tmp_path / "link.json").symlink_to("llama-opt.json")


def render(command, run_cmd, layout=LAYOUT, **keys):
    return launchable_builder(make_job(command=command, run_cmd=run_cmd, **keys)).render(layout).resolve(trial_dir="T")


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("./llama-opt.json", "T/llama-opt.json"),
        ("my conf/../llama-opt.json", "T/llama-opt.json"),
        ("link.json", "T/llama-opt.json"),
        ("--config=llama-opt.json", "--config=T/llama-opt.json"),
        ("python t.py 'llama-opt.json' other.json", "python t.py 'T/llama-opt.json' other.json"),
    ],
)
def test_the_command_points_to_the_copy_however_it_spells_the_path(word, expected):
    command = render(["t", word], {"mp_degree": ["llama-opt.json", "empty.tp"]})
    assert command.argv == ["t", expected]
    assert json.loads(command.files["llama-opt.json"]) == {"empty": {"tp": 2}, "lr": 1e-4}


def test_yaml_keeps_its_comments_and_text_stays_text():
    run_cmd = {"mp_degree": ["my conf/m.yml", "Model.tp"], "search_stage": {"a": ["my conf/m.yml", "Model.save", "no"]}}
    command = render(["t", "--c=my conf/m.yml"], run_cmd)
    assert command.files == {"m.yml": "# kept\nModel:\n  lr: 1e-4\n  tp: 2\n  save: 'no'\n"}
    assert command.argv[1] == "--c=T/m.yml"


def test_every_pair_of_an_overlap_entry_applies():
    algo = {"sharding_overlap": {"sharding_mp": ["llama-opt.json", "a", 1, "b", "x"]}}
    text = render(["t", "llama-opt.json"], {}, search_algo=algo).files["llama-opt.json"]
    assert json.loads(text).items() >= {"a": 1, "b": "x"}.items()


@pytest.mark.parametrize("mp", [1, 2])
def test_twins_differ_in_their_commands(mp):
    algo = {"name": "dp_estimation", "sharding_overlap": {"sharding_mp": ["--overlap", "1"]}}
    off, on = (
        render(
            "t", {}, Candidate(mp_degree=mp, sharding_degree=2, role="twin", sharding_overlap=overlap), search_algo=algo
        )
        for overlap in (False, True)
    )
    assert (off.argv, on.argv) == (["t"], ["t", "--overlap", "1"])


def test_a_file_that_the_command_does_not_name_passes_no_axis():
    builder = JobParts(
        make_job(command="t", run_cmd={"mp_degree": ["llama-opt.json", "tp"], "vpp_degree:": ["--v", ""]})
    ).builder
    assert not builder.passed_names
    assert "did you mean 'vpp_degree'" in builder.warnings[0] and "does not name llama-opt.json" in builder.warnings[1]


@pytest.mark.parametrize(
    ("run_cmd", "message"),
    [
        ({"mp_degree": "--tp"}, "run_cmd.mp_degree: expected a list"),
        ({"mp_degree": ["a.toml", "tp"]}, "not a --flag, -o, or a .json"),
        ({"mp_degree": ["gone.json", "tp"]}, "'gone.json' in run_cmd does not exist"),
        ({"mp_degree": ["llama-opt.json", "emty.tp"]}, "no section 'emty' .did you mean 'empty'"),
        ({"run_best_stage": {"a": ["llama-opt.json", "steps"]}}, "in a stage a value too"),
    ],
)
def test_bad_entries_fail_before_any_trial(run_cmd, message):
    with pytest.raises(InputError, match=message):
        launchable_builder(make_job(command="t", run_cmd=run_cmd))
