import json
import re
import subprocess
import sys

import pytest

from raytuner.cli import main
from tests.support import job_keys, read_csv


@pytest.fixture
def job(tmp_path):
    path = tmp_path / "job.json"
    path.write_text(json.dumps(job_keys(command="train --tp {mp_degree} --pp {pp_degree} --mbs {micro_batch_size}")))
    return str(path)


def test_plan_shows_rules_commands_and_unseen_axes(job, tmp_path, capsys):
    words = ["--gpus-per-node", "4", "--set", "mp_degree=[1,2]", "--rules", "--csv", str(tmp_path / "c.csv")]
    assert main(["plan", job, *words]) == 0
    out, err = capsys.readouterr()
    rows = read_csv(tmp_path / "c.csv")
    assert f"{len(rows)} valid candidates" in out and {row["mp_degree"] for row in rows} == {"1", "2"}
    assert re.search(r"gpu_count +[\d,]+ +dp x sharding x mp x pp must equal the 4 GPUs", out)
    assert "train --tp " in out
    assert "use_recompute is searched but never reaches the trainer" in err and "dp_degree" not in err


def test_plan_does_not_import_ray(job):
    code = f"import sys, raytuner.cli; raytuner.cli.main(['plan', {job!r}]); sys.exit('ray' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["plan", "missing.json"], "missing.json: cannot be read"),
        (["plan", "JOB", "--set", "oops"], "expected KEY=VALUE"),
        (["plan", "JOB", "--nodes", "0"], "--nodes: expected a whole number"),
        (["plan", "JOB", "--set", "mp_degree=3"], "attention_heads"),
        (["run", "JOB", "--cpu"], "'train' was not found"),
        (["run", "JOB", "--cpu", "--set", "command=null"], "no command"),
        (["check-log", "missing.log", "--metric", "x"], "cannot be read"),
    ],
)
def test_bad_input_exits_with_2(job, capsys, words, message):
    assert main([job if word == "JOB" else word for word in words]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("layout", "answer"),
    [
        ("mp3", "rule attention_heads"),
        ("mp_degree=4,pp_degree=4", "rule gpu_count"),
        ("pp4 mbs8", "rule pipeline_fill"),
        ("mp8 mbs1", "the job searches mp_degree only over [4, 2, 1]"),
        ("mp2 pp2 mbs1 recompute=full", "valid candidates with mp2 pp2"),
    ],
)
def test_why(job, capsys, layout, answer):
    assert main(["plan", job, "--set", "mp_degree=[1,2,4]", "--why", layout]) == 0
    assert answer in capsys.readouterr().out


def test_help_imports_nothing_heavy():
    code = "import sys, raytuner.cli; raytuner.cli.build_parser(); sys.exit('pydantic' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_gpu_can_be_named_as_for_init(job, capsys):
    assert main(["plan", job, "--gpu-name", "A100-40GB"]) == 0
    assert "Estimates for A100-40GB, with 40.0 GiB" in capsys.readouterr().out


OWN = ["--gpu-name", "H100", "--set", "current_layout={mp_degree: 8}"]


def test_plan_leads_with_the_gain_and_the_cost_and_shows_the_users_layout_and_the_diff(job, capsys):
    assert main(["plan", job, *OWN]) == 0
    out = capsys.readouterr().out
    first, second, *_ = out.splitlines()
    assert re.search(r"should be about [\d.]+ times as fast as your mp8 mbs1", first) and "GPU-hours" in second
    assert "mp8 mbs1 (yours)" in out and "  - --tp 8\n" in out and "  + --tp 2\n" in out and "gpu_count" not in out


def test_plan_for_scripts(job, capsys):
    assert main(["plan", job, *OWN, "--json", "--top", "3"]) == 0
    plan = json.loads(capsys.readouterr().out)
    current_s, best_s = (each["estimate"]["step_time_s"] for each in (plan["current"], plan["best"][0]))
    assert plan["likely_gain"] == pytest.approx(current_s / best_s - 1) and len(plan["best"]) == 3
    assert "--tp 8" in plan["changes"]["remove"] and plan["search"]["gpu_hours"] > 0
    assert main(["plan", job, "--json", "--nodes", "1,2"]) == 0
    assert [size["gpus"] for size in json.loads(capsys.readouterr().out)["sizes"]] == [8, 16]
