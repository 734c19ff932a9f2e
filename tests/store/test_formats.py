"""What a release stored must open in every later one. Never edit the samples; add new ones beside them."""

import json
import shutil

import pytest

from raytuner.cli import main
from raytuner.cli.report import stored_history
from raytuner.store.journal import read_journal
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


def test_a_released_folder_of_the_default_search_resumes_with_nothing_rerun(stored, monkeypatch, capsys):
    """It has a current layout, failures, repeats, a custom axis and a config file in Windows-1252."""
    monkeypatch.chdir(folder := stored / "folder-1")
    history, best = (folder / "out/history.csv").read_text(), json.loads((folder / "out/best.json").read_text())
    assert main(["report", "out"]) == 0 and "+37.3%" in (folder / "out/report.html").read_text()
    assert run() == 0
    out, err = capsys.readouterr()
    assert "Resuming after 17 finished trials" in out and "started" not in out and err == ""
    assert "over your current layout (mp4 mbs1 recompute=on kernel=flash): +37.3%" in out
    assert (folder / "out/history.csv").read_text() == history
    now = json.loads((folder / "out/best.json").read_text())
    assert [key for key in best if now[key] != best[key]] == ["command", "shell_command", "cwd"]


def test_the_plan_of_that_folder_is_reused(stored, monkeypatch, capsys):
    monkeypatch.chdir(stored / "folder-1")
    shutil.rmtree("out")
    assert run("--set", "tuner_load_path=plan.json") == 0
    out = capsys.readouterr().out
    assert "no trial is needed" in out and "Best layout: mp4 mbs4 kernel=flash" in out


def test_a_journal_alone_gives_each_result_its_context(stored, monkeypatch):
    monkeypatch.chdir(folder := stored / "folder-1")
    assert run() == 0
    content = read_journal(folder / "out/journal.jsonl")
    winner = stored_history(content, content.run).best().deciding
    assert (winner.trial.cluster.gpus, winner.trial.model.layer_count) == (4, 8)
    assert winner.seconds_per_step == pytest.approx(16 * 256 / 38_200)


@pytest.mark.parametrize("name", ["megatron", "trainer", "own"])
def test_released_folders_of_jobs_with_a_framework_resume_with_nothing_rerun(stored, monkeypatch, capsys, name):
    """The second has two config files, and the third an adapter that was written for the first release."""
    monkeypatch.chdir(stored / "folder-2")
    out = stored / f"folder-2/out-{name}"
    history, best = (out / "history.csv").read_text(), json.loads((out / "best.json").read_text())
    assert main(["run", f"{name}.yaml", "--cpu", "--out", str(out)]) == 0
    printed = capsys.readouterr()
    assert "Resuming after" in printed.out and "started" not in printed.out and printed.err == ""
    assert (out / "history.csv").read_text() == history
    now = json.loads((out / "best.json").read_text())
    assert [now[key] for key in ("candidate", "metric")] == [best[key] for key in ("candidate", "metric")]
    assert json.dumps(now["command"]) == json.dumps(best["command"]).replace(best["cwd"], now["cwd"])


def test_the_plan_and_the_rehearsals_of_such_a_folder_are_reused(stored, monkeypatch, capsys):
    monkeypatch.chdir(stored / "folder-2")
    assert main(["run", "megatron.yaml", "--cpu", "--set", "tuner_load_path=plan.json"]) == 0
    assert "no trial is needed" in capsys.readouterr().out
    (stored / "folder-2/out-megatron/journal.jsonl").unlink()
    assert main(["plan", "megatron.yaml", "--from", "out-megatron"]) == 0
    assert "Took 2 rehearsals" in capsys.readouterr().out
