"""`raytuner run -- COMMAND`, up to the search itself, and the words with which a run ends."""

import json
import sys
from pathlib import Path

import pytest

from raytuner.cli import main, run
from raytuner.report.answer import gain_sentence, shown_diff
from raytuner.report.winner import CURRENT_LAYOUT, Margin

COMMAND = ["--", "python", "train.py", "--config", "run.yaml"]


@pytest.fixture(autouse=True)
def searches(tmp_path, monkeypatch):
    """The job and the folder of each search that would have started."""
    monkeypatch.chdir(tmp_path)
    Path("run.yaml").write_text("micro_batch_size: 2\naccumulation_steps: 4\n")
    started = []
    monkeypatch.setattr(run, "run_session", lambda job, options: started.append((job, options.out)) or {"metric": 5})
    return started


def test_the_job_goes_into_the_output_folder_and_the_same_command_keeps_its_edits(searches, capsys):
    assert main(["run", "--cpu", *COMMAND]) == 0 and "global_batch_size 8" in capsys.readouterr().out
    (path,) = Path().glob("raytuner-results/train-*/job.yaml")
    path.write_text(path.read_text() + "task_limit: 3\n")
    assert main(["run", "--cpu", "--json", *COMMAND]) == 0 and json.loads(capsys.readouterr().out) == {"metric": 5}
    assert [(job.task_limit, out) for job, out in searches] == [(100, path.parent), (3, path.parent)]


def test_a_changed_config_gets_a_new_job_and_the_old_one_is_kept(searches):
    main(["run", "--cpu", "--out", "out", *COMMAND])
    Path("run.yaml").write_text("micro_batch_size: 2\naccumulation_steps: 8\n")
    main(["run", "--cpu", "--out", "out", *COMMAND])
    assert [job.model_cfg.global_batch_size for job, _ in searches] == [8, 16] and len([*Path("out").iterdir()]) == 2


def test_a_changed_default_in_the_script_gets_a_new_job(searches):
    for micro in (2, 4):
        Path("train.py").write_text(f"parser.add_argument('--micro_batch_size', default={micro})")
        main(["run", "--cpu", "--", "python", "train.py", "--accum_steps", "3"])
    assert [job.model_cfg.global_batch_size for job, _ in searches] == [6, 12]


def test_an_ambiguous_batch_goes_on_unless_the_ranks_were_guessed_too(searches, capsys):
    arguments = ["train.py", "--batch_size", "2", "--accum_steps", "3"]
    assert main(["run", "--cpu", "--", "torchrun", "--nproc_per_node", "2", *arguments]) == 0
    assert main(["run", "--cpu", "--gpus-per-node", "2", "--", "python", *arguments]) == 2 and len(searches) == 1


def test_a_job_file_of_the_users_is_never_replaced(capsys):
    Path("job.yaml").write_text("mine")
    assert main(["run", "--cpu", "--out", ".", *COMMAND]) == 2 and Path("job.yaml").read_text() == "mine"


def test_a_batch_that_cannot_be_read_is_named_or_asked_for(searches, capsys, monkeypatch):
    words, answers = ["run", "--cpu", "--", "python", "train.py"], iter(["many", " 48 "])
    assert main(words) == 2 and "Add --global-batch-size" in capsys.readouterr().err and not searches
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True, raising=False)
    monkeypatch.setattr("builtins.input", lambda question: next(answers))
    assert main(words) == main(words) == 0
    assert [job.model_cfg.global_batch_size for job, _ in searches] == [48, 48]


@pytest.mark.parametrize(
    ("margin", "interval", "expected"),
    [
        (("+30.0%", "dp8", 0.3), [0.2, 0.4], "Gain over your current layout (dp8): +30.0%, with a 90% interval of +20"),
        (("+0.2%", "dp8", 0.002), [-0.02, 0.06], "Nothing clearly beats your own layout"),
        (("it is the winner", "dp8", 0.0, True), None, "so keep your command as it is"),
        (("it ran out of memory", "dp8"), None, "(dp8): it ran out of memory"),
    ],
)
def test_the_gain_is_stated_plainly(margin, interval, expected):
    margins = [Margin(CURRENT_LAYOUT, *margin)]
    best = {"confidence": {"gain_interval": interval}, "changes": {"add": ["--x"], "remove": [], "files": {}}}
    assert expected in gain_sentence(best, margins)
    assert bool(shown_diff(best, margins)) != margins[0].is_the_winner
