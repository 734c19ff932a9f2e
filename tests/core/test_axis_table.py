"""A new axis is one row. These tests add one to a copy of the package, change nothing else, and use that copy."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from raytuner import Candidate
from raytuner.core.axis_table import AXES
from tests.support import DATA, ROOT

NEW_ROW = """\
    Axis(
        name="activation_packing",
        short_names=("packing",),
        description="How tightly the kept activations are packed.",
        kind=one_of("tight", "loose", "none"),
        neutral="none",
        needs="mp_degree",
        grid_order=GridOrder.SMALLEST_FIRST,
        memory=Memory.SHRINKS,
        feature=lambda c: c.packing / 3,
    ),
"""


@pytest.fixture
def extended(stub, tmp_path_factory):
    home = tmp_path_factory.mktemp("extended")
    shutil.copytree(ROOT / "raytuner", home / "raytuner")
    table = home / "raytuner/core/axis_table.py"
    table.write_text(table.read_text().replace(")\n\nAXIS_BY_NAME =", f"{NEW_ROW})\n\nAXIS_BY_NAME ="))
    stub.env["PYTHONPATH"] = str(home)
    words = ["--mp", "{mp_degree}", "--mbs", "{micro_batch_size}", "--packing", "{activation_packing}"]
    model = {"num_layers": 4, "global_batch_size": 4, "hidden_size": 64, "seq_length": 64}
    stub.write(command=stub.command + words, model_cfg=model, micro_batch_size=[1, 2], activation_packing="auto")
    return stub


def python(stub, *words):
    done = subprocess.run(
        [sys.executable, *words],
        cwd=stub.folder,
        env=os.environ | stub.env,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0 and not done.stderr, done.stderr
    return done.stdout


@pytest.mark.slow
def test_a_new_row_is_enumerated_pruned_stored_and_shown(extended):
    plan = python(
        extended, "-m", "raytuner", "plan", "job.json", "--rules", "--set", "constraints=[packing != 'loose']"
    )
    assert "\n6 valid candidates" in plan and "inert_activation_packing" in plan

    extended.script(
        {"when": {"mp": 2, "mbs": 1, "packing": "none"}, "fail": "oom"},
        {"when": {"mbs": 2, "packing": "loose"}, "fail": "oom"},
        {"when": {"packing": "tight"}, "speed": 200},
        powers={"mbs": 1},
    )
    result = extended.run()
    # mp2 mbs2 without packing is never launched, as mbs1 ran out of memory. At mp 1 the axis is inert.
    assert [" ".join(launch["flags"].values()) for launch in extended.launches()] == [
        *("2 1 none", "2 1 loose", "2 1 tight", "2 2 loose", "2 2 tight", "1 1 none", "1 2 none")
    ]

    assert extended.history()[0]["activation_packing"] == extended.best()["candidate"]["activation_packing"] == "tight"
    assert extended.trials()[1]["name"].endswith("_PACKINGloose")
    assert "Resuming after 7 finished trials" in extended.run().stdout and len(extended.launches()) == 7

    assert "Best layout: mp2 mbs2 packing=tight" in result.stdout
    (extended.out / "report.html").unlink()
    python(extended, "-m", "raytuner", "report", "out")
    page = (extended.out / "report.html").read_text()
    assert '<h1 id="winner">mp2 mbs2 packing=tight</h1>' in page and "<h3>activation_packing</h3>" in page


def test_a_new_row_reaches_the_schema_the_study_and_the_estimates(extended):
    schema = json.loads(python(extended, "-m", "raytuner", "schema"))
    assert {"enum": ["tight", "loose", "none"]} in schema["properties"]["activation_packing"]["anyOf"]
    script = """if True:
        import raytuner
        search = raytuner.Search(raytuner.load_job("job.json", {"search_algo": "optuna", "mp_degree": 2}))
        for packing, speed in (("tight", 50), ("none", 100)):
            search.tell({"mp_degree": 2, "activation_packing": packing}, "ok", speed)
        print(search.study.best_params["activation_packing"])
        print(*(search.estimate(c).metric for c in search.candidates if c.micro_batch_size == 2))
    """
    best, none, loose, tight = python(extended, "-c", script).split()
    assert best == "none" and float(none) > float(loose) > float(tight)


def test_a_new_row_leaves_stored_results_valid(extended):
    shutil.copytree(DATA / "formats/folder-1", extended.folder, dirs_exist_ok=True)
    words = ["-m", "raytuner", "run", "job.yaml", "--cpu", "--out", "out"]
    assert "no trial is needed" in python(extended, *words, "--set", "tuner_load_path=plan.json")
    assert not re.search(r"#\d+ started", python(extended, *words))


def test_the_declared_fields_of_a_candidate_agree_with_the_table():
    assert [getattr(Candidate(), axis.name) for axis in AXES] == [axis.left_out_value for axis in AXES]
