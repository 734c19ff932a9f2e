"""A framework of the user's: the one that docs/frameworks.md shows."""

import json
import re

import pytest

import raytuner
from raytuner import InputError
from raytuner.build import JobParts
from raytuner.cli import main
from raytuner.frameworks import find_framework
from raytuner.session.fingerprint import job_fingerprint
from tests.frameworks.support import MODEL, job_for, line, render, values_of
from tests.support import ROOT

SOURCE = re.search(r"```python\n(.*?)```", (ROOT / "docs/frameworks.md").read_text(), re.DOTALL)[1]


def test_a_file_beside_the_job(folder):
    (folder / "jobs").mkdir()
    (folder / "jobs/mine.py").write_text(SOURCE)
    keys = {"framework": "mine.py:MyTrainer", "command": "python t.py --tp=8 --save real", "model_cfg": MODEL}
    (folder / "jobs/job.json").write_text(json.dumps(keys | {"dp_degree": "auto", "mp_degree": "auto"}))
    job = raytuner.load_job("jobs/job.json", {"gpus_per_node": 8})
    assert (job.metric_cfg.name, values_of(job, "mp_degree")) == ("tokens/s", {1, 2, 4})
    assert line(render(job, mp_degree=2, dp_degree=4)) == " python t.py --tp 2 --batch 1 --accumulate 8 --steps 20 "
    before = job_fingerprint(job, JobParts(job).builder)
    (folder / "jobs/mine.py").write_text(SOURCE.replace("<= 4", "<= 2"))
    assert job_fingerprint(job, JobParts(job).builder) != before


def test_a_module_and_an_entry_point(folder, monkeypatch):
    (folder / "my_adapters.py").write_text(SOURCE)
    (info := folder / "my_adapters-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: my-adapters\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[raytuner.frameworks]\nmytrainer = my_adapters:MyTrainer\n")
    monkeypatch.syspath_prepend(folder)
    assert type(find_framework("mytrainer")) is type(find_framework("my_adapters:MyTrainer"))
    with pytest.raises(InputError, match="did you mean 'mytrainer'"):
        find_framework("my_trainer")


@pytest.mark.parametrize(
    ("name", "source", "message"),
    [
        ("megatron-lm", "", "did you mean 'megatron'"),
        ("gone.py:X", "", "'gone.py' does not exist"),
        ("mine.py", SOURCE, "name the class too"),
        ("mine.py:Trainer", SOURCE, "did you mean 'MyTrainer'"),
        ("mine.py:X", "class X: pass", "not a subclass"),
        ("mine.py:X", "def (", "cannot be loaded: SyntaxError"),
        ("no_such_module:X", "", "cannot be loaded: ModuleNotFoundError"),
        ("mine.py:MyTrainer", SOURCE.replace("def configure", "def apply"), "needs a method configure"),
        ("mine.py:MyTrainer", SOURCE.replace('"mp_degree"', '"tp_degree"'), "'tp_degree', which is not an axis"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_one_gets_a_message(name, source, message, folder):
    (folder / "mine.py").write_text(source)
    with pytest.raises(InputError, match=message):
        job_for(name)


def test_it_is_recognised_by_init_planned_with_its_own_traits_and_tuned(stub, monkeypatch, capsys):
    monkeypatch.chdir(stub.folder)
    (stub.folder / "mine.py").write_text(SOURCE)
    stub.script(label="tokens/s", powers={"batch": 1, "tp": -2})
    flags = ["--depth", "4", "--width", "512", "--tp", "2", "--batch", "1", "--accumulate", "4", "--save", "real"]
    cluster = ["--gpus-per-node", "2", "--gpu-name", "A100", "--seq-length", "64"]
    assert main(["init", "--framework", "mine.py", *cluster, "--", *stub.command, *flags]) == 0
    assert re.search(r'"mine.py:MyTrainer" +from --accumulate', capsys.readouterr().out)
    job = raytuner.load_job("job.yaml")
    assert (job.model_cfg.hidden_size, job.model_cfg.global_batch_size, job.current_layout["mp_degree"]) == (512, 4, 2)

    overlapping = raytuner.load_job("job.yaml", {"command": [*job.command, "--overlap"]})
    plain_s, overlapped_s = (
        raytuner.Search(each).estimate({"dp_degree": 2}).step_time_s for each in (job, overlapping)
    )
    assert overlapped_s < plain_s

    (stub.folder / "launches.jsonl").touch()
    stub.run("--search", "grid", "--set", "writable=launches.jsonl", words=["job.yaml", "--cpu", "--out", stub.out])
    assert stub.best()["shell_command"].endswith(" --save real --tp 1 --batch 2 --accumulate 1")
    assert not any("save" in launch["flags"] for launch in stub.launches())


def test_a_subclass_of_a_built_in_adapter_inherits_its_estimates(folder):
    (folder / "mine.py").write_text(
        "from raytuner.frameworks import find_framework\nclass Mine(type(find_framework('megatron'))): pass\n"
    )
    command, model = "python p.py --bf16 --overlap-grad-reduce --tp-comm-overlap", {"hidden_size": 4096}
    jobs = [job_for(name, command, model, gpu_name="H100", dp_degree="auto") for name in ("megatron", "mine.py:Mine")]
    built_in, inherited = (raytuner.Search(job).estimate({"mp_degree": 2, "dp_degree": 4}) for job in jobs)
    assert built_in == inherited
