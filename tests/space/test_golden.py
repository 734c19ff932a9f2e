"""Against the candidates and commands of Paddle 3.3.1. data/golden/NOTES.md says where Paddle is wrong."""

import json
from pathlib import Path

import pytest
from ruamel.yaml import YAML

import raytuner
from raytuner.build import JobParts
from raytuner.command.rendered import Purpose
from tests.support import DATA, read_csv

GOLDEN = DATA / "golden"
CLUSTERS = json.loads((GOLDEN / "clusters.json").read_text())


def search_for(name, **overrides):
    return raytuner.Search(raytuner.load_job(GOLDEN / f"{name}.json", CLUSTERS[name] | overrides))


def as_text(candidate):
    return {axis: "" if value is None else str(value) for axis, value in candidate.as_dict().items()}


@pytest.mark.parametrize("name", sorted(set(CLUSTERS) - {"gbs"}))
def test_the_same_candidates_in_the_same_order(name):
    expected = read_csv(GOLDEN / f"{name}.expected.csv")
    for row in expected:
        if row["sharding_degree"] == "1":
            row["sharding_stage"] = "1"
    assert [[*as_text(c).items()] for c in search_for(name).candidates] == [[*row.items()] for row in expected]


def test_probes_have_twice_paddles_batch():
    for probe, row in zip(search_for("gbs").candidates, read_csv(GOLDEN / "gbs.expected.csv"), strict=True):
        row |= {"global_batch_size": str(2 * int(row["global_batch_size"])), "recompute_granularity": "full"}
        assert as_text(probe) == row | {"vpp_degree": "1"}
        assert probe.gradient_accumulation_steps == probe.pp_degree


@pytest.mark.parametrize("name", ["lists", "refined2"])
def test_the_same_commands_and_files(name):
    for case in json.loads((GOLDEN / f"{name}.commands.json").read_text()):
        search = search_for(name, command=["train", *case["script_args_in"]], cwd=str(GOLDEN))
        candidate = search.candidates[case["row"]]
        command = (
            JobParts(search.job)
            .builder.render(candidate, Purpose.TRAINING if case["run_best"] else Purpose.TRIAL)
            .resolve(trial_dir="/copy")
        )

        def canonical(text, candidate=candidate):
            return text.replace("stage3", "stage1") if candidate.sharding_degree == 1 else text

        words = [f"/copy/{word}" if word in case["files"] else canonical(word) for word in case["script_args_out"]]
        assert command.argv[1:] == words
        assert set(command.files) == {file for file in case["files"] if "Job" not in file}
        for file, text in command.files.items():
            assert YAML(typ="safe").load(text) == YAML(typ="safe").load(canonical(case["files"][file]))
    assert "comments do not survive" in Path(GOLDEN / "model.yaml").read_text()


def test_after_the_baseline_large_micro_batches_come_first():
    search = search_for("multinode")
    search.tell(search.ask(), "error")
    assert search.ask() == search.candidates[1]
    search.tell(search.candidates[1], "ok", 1.0)
    following = search.ask()
    assert following.mp_degree == 4
    assert following.micro_batch_size == max(c.micro_batch_size for c in search.candidates if c.mp_degree == 4)


def test_the_largest_sample_space():
    job = raytuner.load_job(DATA / "scale/g512_gbs2048_rr3.json", {"nodes": 64, "gpus_per_node": 8})
    assert len(raytuner.Search(job).candidates) == 76_432
