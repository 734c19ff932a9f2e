"""What a release stored must open in every later one. Never edit the samples; add new ones beside them."""

import json
import shutil

import pytest

from raytuner.cli import main
from tests.support import DATA


@pytest.fixture
def stored(tmp_path, monkeypatch):
    shutil.copytree(DATA / "formats", tmp_path, dirs_exist_ok=True)
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path)
    return tmp_path


def run(*flags):
    return main(["run", "job.yaml", "--cpu", "--out", "out", *flags])


def test_journal_format_1_resumes_whole(stored, capsys):
    shutil.copy("journal-1.jsonl", "out/journal.jsonl")
    assert run() == 0
    out, err = capsys.readouterr()
    assert "Resuming after 4 finished trials" in out and "started" not in out and err == ""
    assert (stored / "out/history.csv").read_text() == (stored / "history-1.csv").read_text()


def test_plan_format_1_is_reused(stored, capsys):
    assert run("--set", "tuner_load_path=plan-1.json") == 0
    assert "no trial is needed" in capsys.readouterr().out
    best, plan = (json.loads((stored / name).read_text()) for name in ("out/best.json", "plan-1.json"))
    assert [best[key] for key in ("candidate", "metric", "command", "mesh")] == [
        plan[key] for key in ("candidate", "metric", "command", "mesh")
    ]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("nodes=2", "the node count differs (was 1, is 2); the GPU count differs (was 2, is 4)"),
        ("gpu_memory_gib=40", "the GPU memory differs"),
        ("model_cfg.num_layers=8", "the job's model differs"),
        ("micro_batch_size=[1,4]", "the job's search space differs"),
        ("command=sh other", "the job's command differs"),
    ],
)
def test_a_plan_for_something_else_says_what_differs(stored, capsys, change, reason):
    assert run("--set", "tuner_load_path=plan-1.json", "--set", "tuner_run_mode=run_only", "--set", change) == 2
    assert reason in capsys.readouterr().err


@pytest.mark.parametrize("text", ["", "{", "[]", '{"format": 1, "fingerprint": {}}', "\x80\x04pickle"])
def test_a_damaged_plan_gets_a_warning_and_a_search(stored, capsys, text):
    (stored / "plan.json").write_text(text)
    shutil.copy("journal-1.jsonl", "out/journal.jsonl")
    assert run("--set", "tuner_load_path=plan.json") == 0
    assert "is damaged and not used" in capsys.readouterr().err


def test_a_newer_journal_is_left_alone(stored, capsys):
    text = (stored / "journal-1.jsonl").read_text().replace('"format": 1', '"format": 2')
    (stored / "out/journal.jsonl").write_text(text)
    assert run() == 2
    assert "from a newer raytuner" in capsys.readouterr().err and (stored / "out/journal.jsonl").read_text() == text


def test_a_new_memory_limit_ranks_the_stored_results_again(stored, capsys):
    shutil.copy("journal-1.jsonl", "out/journal.jsonl")
    assert run("--set", "max_mem_usage=10") == 0
    assert "Over the job's memory limit: #4" in capsys.readouterr().out
    assert json.loads((stored / "out/best.json").read_text())["job_id"] == 1
