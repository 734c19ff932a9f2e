"""Sizes, days and costs, in a plan and after a run."""

import json
import re

import pytest

from raytuner.cli import main
from raytuner.report.costs import parse_price, parse_tokens

JOB = "llama3-8b-1node"


def plan(capsys, *words):
    assert main(["plan", *words]) == 0
    return capsys.readouterr().out


def number(text):
    return parse_tokens(text) if text[-1].isalpha() else float(text.replace(",", ""))


def test_each_size_has_a_row_whose_figures_agree(capsys):
    out = plan(capsys, JOB, "--nodes", "4,1,2,3", "--tokens", "15T", "--price", "2.5")
    rows = re.findall(
        r"^ +(\d+) +(\d+) .*? (\S+) \((\S+) to (\S+)\) +\d+% +(\d+)% +(\S+) \(.*?\) +(\S+) \(", out, re.MULTILINE
    )
    assert [row[0] for row in rows] == ["1", "2", "4"] and "On 3 nodes: no valid layout" in out
    for _, gpus, rate, low, high, scaling, days, cost in ([*map(number, row)] for row in rows):
        assert low < rate < high
        assert days == pytest.approx(15e12 / rate / 86400, rel=0.01) and cost == pytest.approx(
            days * 24 * gpus * 2.5, rel=0.01
        )
        assert scaling / 100 == pytest.approx(rate / gpus / (number(rows[0][2]) / 8), abs=0.015)
    assert "The smallest size that should fit is 1 node (8 GPUs)" in out


def test_where_nothing_fits_the_plan_says_what_would(capsys):
    small = ["--gpus-per-node", "1", "--set", "gpu_name=L40S", "--set", "model_cfg.seq_length=2048"]
    out = plan(capsys, JOB, "--nodes", "1,2", *small)
    nodes = re.search(r"Nothing is likely to fit on 2 nodes.*more GPUs: (\d+) nodes.*LoRA", out, re.DOTALL)[1]
    assert f"should fit is {nodes} nodes" in plan(capsys, JOB, "--nodes", f"2,{int(nodes) // 2},{nodes}", *small)
    long = plan(capsys, "finetune-1b", "--set", "model_cfg.seq_length=131072")
    assert re.search(r"a shorter sequence: [\d,]+ tokens", long) and "a fused loss" in long


@pytest.mark.parametrize("text", ["1.5T", "1,5 t", "1500B", "1.5e12", "1,500,000,000,000", " 1.5 trillion"])
def test_tokens_as_people_type_them(text):
    assert parse_tokens(text) == 1.5e12


def test_prices_as_people_type_them():
    assert {parse_price(text) for text in ("2.5", "$2.50", "2,50 \u20ac")} == {2.5}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tokens lots", "--tokens: expected a number of tokens"),
        ("--tokens inf", "--tokens: expected a number of tokens"),
        ("--price=-1", "--price: expected the price"),
        ("--nodes 1,x", "--nodes: expected a whole number"),
        ("--nodes 1,2 --why mp2", "are for one size"),
        ("--nodes 1,2 --set model_cfg.seq_length=null", "need a number for seq_length"),
    ],
)
def test_bad_flags(flags, message, capsys):
    assert main(["plan", JOB, *flags.split()]) == 2 and message in capsys.readouterr().err


def test_a_run_and_its_report_say_what_the_search_cost_and_what_it_saves(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    job = {"command": "true {micro_batch_size}", "gpus_per_node": 2, "dp_degree": 2, "micro_batch_size": [1, 2]}
    job |= {
        "model_cfg": {"num_layers": 2, "hidden_size": 64, "seq_length": 1000, "global_batch_size": 4},
        "remeasure": 0,
    }
    job |= {
        "metric_cfg": {"name": "step_time_s"},
        "current_layout": {"micro_batch_size": 1},
        "resume_csv_file_path": "done.csv",
    }
    (tmp_path / "job.json").write_text(json.dumps(job))
    (tmp_path / "done.csv").write_text("dp_degree,micro_batch_size,step_time_s,exec_time\n2,1,3,1800\n2,2,2,3600\n")
    assert main(["run", "job.json", "--cpu", "--out", "out", "--tokens", "345.6M", "--price", "10"]) == 0
    (tmp_path / "out/report.html").unlink()
    assert main(["report", "out"]) == 0
    # 86,400 steps take two days at two seconds each, and three days at three.
    for text in (capsys.readouterr().out, (tmp_path / "out/report.html").read_text()):
        assert "trials took 3.00 GPU-hours, which cost 30.0." in text and "should take 2.00 days" in text
        assert "saves 1.00 days, or 48.0 GPU-hours, which cost 480." in text
