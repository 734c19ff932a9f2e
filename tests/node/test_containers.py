"""Trials in containers: with a stand-in for Docker, and with the real Podman and Apptainer where they are installed."""

import json
import os
import subprocess
import sys

import psutil
import pytest

import raytuner
from raytuner import Candidate
from raytuner.build import JobParts
from raytuner.session.best_command import export_command
from tests.containers import container_words
from tests.launches import launch
from tests.support import ROOT, contents, is_alive, wait_until

TRAINER = """
import json, os, sys, time
names = ("RANK", "WORLD_SIZE", "CUDA_VISIBLE_DEVICES", "HUB_TOKEN", "PYTHONPATH")
seen = {name: os.environ.get(name) for name in names} | {"config": json.load(open(sys.argv[1])), "pid": os.getpid()}
print("seen", json.dumps(seen | {"is_injected": "sitecustomize" in sys.modules}), flush=True)
time.sleep(600)
"""
VANDAL = """
import os, sys, torch
for path in ("checkpoint", sys.argv[1]):
    try:
        open(path, "w").write("damaged")
    except OSError as error:
        print("kept", os.path.basename(path))
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
print("data", len(open("large").read()))
for step in range(100):
    model(torch.ones(4)).sum().backward()
    optimizer.step()
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)
    for name, text in {"train.py": TRAINER, "vandal.py": VANDAL, "run.json": "{}", "checkpoint": "weights"}.items():
        (folder / name).write_text(text)
    (folder / "large").write_text("x" * 2**21)
    return folder


@pytest.fixture
def docker(tmp_path, project, monkeypatch):
    (program := tmp_path / "docker").write_text(
        f'#!/bin/sh\nexec {sys.executable} {ROOT}/tests/stand_in_docker.py "$@"\n'
    )
    program.chmod(0o755)
    monkeypatch.setenv("STAND_IN_SOCKET", "../socket")
    with subprocess.Popen([program, "daemon"]) as daemon:
        wait_until((tmp_path / "socket").exists)
        yield [str(program), "run", "-it", "--gpus", "2", "image"]
        for process in (*psutil.Process(daemon.pid).children(recursive=True), daemon):
            process.kill()


def job_for(command, **keys):
    keys |= {"command": command, "gpus_per_node": 2, "model_cfg": {"num_layers": 1, "global_batch_size": 8}}
    return raytuner.load_job(keys)


def seen_by_ranks(words, folder):
    edits = {"config_edits": {"run.json": {"batch": "{micro_batch_size}"}}, "env": {"HUB_TOKEN": "it's $secret"}}
    job = job_for([*words, sys.executable, "train.py", "run.json"], **edits)
    layout = Candidate(dp_degree=2, micro_batch_size=4, global_batch_size=8)
    output = launch(job, folder, layout, until=lambda text: text.count("seen {") == 2).output
    seen = [json.loads(line[5:]) for line in output.splitlines() if line.startswith("seen {")]
    assert sorted(each["RANK"] for each in seen) == ["0", "1"], output
    for each in seen:
        assert (each["WORLD_SIZE"], each["CUDA_VISIBLE_DEVICES"], each["HUB_TOKEN"]) == ("2", "0,1", "it's $secret")
        assert each["config"] == {"batch": 4} and each["is_injected"]
    return seen


def trainers(folder):
    lines = {each.pid: " ".join(each.info["cmdline"] or ()) for each in psutil.process_iter(["cmdline"])}
    return [pid for pid, line in lines.items() if f"train.py {folder}" in line and is_alive(pid)]


def test_a_daemons_container_gets_its_rank_and_files_and_ends_with_its_trial(docker, tmp_path):
    for each in seen_by_ranks(docker, tmp_path / "trial"):
        assert each["PYTHONPATH"].endswith("/python:/of/the/image") and not is_alive(each["pid"])


@pytest.mark.parametrize("kills_guardian", [False, True])
def test_a_daemons_container_ends_when_the_driver_is_killed(docker, tmp_path, kills_guardian):
    command = [*docker, sys.executable, "train.py", "run.json", str(tmp_path)]
    source = (
        "import pathlib; from tests.node.test_containers import job_for, launch; "
        f"launch(job_for({command!r}), pathlib.Path({str(tmp_path / 'trial')!r}), until=lambda text: print(text))"
    )
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen([sys.executable, "-uc", source], env=env, stdout=subprocess.PIPE, text=True) as driver:
        pid = json.loads(next(line for line in driver.stdout if line.startswith("seen {"))[5:])["pid"]
        clients = (
            p for p in psutil.process_iter(["cmdline"]) if {"run", str(tmp_path)} <= {*(p.info["cmdline"] or ())}
        )
        guardian = next(clients).parent()
        for process in [guardian, *guardian.children()] * kills_guardian:
            process.suspend() if process == guardian else process.kill()
        for process in [driver, *[guardian] * kills_guardian]:
            process.kill()
    wait_until(lambda: not is_alive(pid), 20)


REAL = [("podman", ()), ("apptainer", ()), ("apptainer", ("--cleanenv",)), ("apptainer", ("--containall",))]


def real_words(engine, options, project, place):
    is_podman = engine == "podman"
    mount = ["-v" if is_podman else "-B", f"{project}:{place}", "-w" if is_podman else "--pwd", str(place)]
    return container_words(engine, project.parent, *options, *mount * (is_podman or bool(options)))


@pytest.mark.slow
@pytest.mark.parametrize(("engine", "options"), REAL)
def test_a_real_container_gets_its_rank_and_files_and_ends_with_its_trial(project, tmp_path, engine, options):
    words = real_words(engine, options, project, "/workspace")
    seen_by_ranks(words, tmp_path / "trial")
    assert not trainers(tmp_path)
    if engine == "podman":
        assert not subprocess.check_output([*words[: words.index("run")], "ps", "--all", "--quiet"])


@pytest.mark.slow
@pytest.mark.parametrize("place", ["/workspace", "the same"])
@pytest.mark.parametrize(("engine", "options"), [REAL[0], REAL[1], REAL[3]])
def test_a_real_container_is_observed_and_kept_off_the_users_files(project, tmp_path, engine, options, place):
    (elsewhere := tmp_path / "runs").mkdir()
    (elsewhere / "last").write_text("weights")
    mount = ["-v" if engine == "podman" else "-B", f"{elsewhere}:{elsewhere}"]
    words = real_words(engine, options, project, place if place[0] == "/" else project)
    words[words.index("-v" if engine == "podman" else "-B") : 0] = mount
    before = contents(project) | contents(elsewhere)
    job = job_for([*words, sys.executable, "vandal.py", str(elsewhere / "last")], isolation="required")
    outcome, output, _ = launch(job, tmp_path / "out/trial")
    assert (outcome.status, outcome.measured_by) == ("ok", "observer"), output
    assert "kept last" in output and "kept checkpoint" not in output and f"data {2**21}" in output
    assert contents(project) | contents(elsewhere) == before and "checkpoint" in outcome.tried_to_change


@pytest.mark.slow
@pytest.mark.parametrize(("engine", "options"), [REAL[0], REAL[3]])
def test_the_best_command_runs_in_a_real_container_whose_releases_are_known(project, tmp_path, engine, options):
    (project / "train.py").write_text(TRAINER.replace("600", "0"))
    words = [*real_words(engine, options, project, "/workspace"), "env", f"PATH={sys.prefix}/bin:/usr/bin"]
    edits = {"config_edits": {"run.json": {"batch": "{micro_batch_size}"}}, "env": {"HUB_TOKEN": "secret"}}
    parts = JobParts(job_for([*words, "python", "train.py", "run.json"], **edits))
    assert parts.call().version("torch")[0] >= 2 and parts.call().lacks("absent-package") == "install absent-package"
    best = export_command(
        parts.builder, Candidate(dp_degree=2, micro_batch_size=4, global_batch_size=8), tmp_path / "best"
    )
    line = best["shell_command"].replace("torchrun", "torchrun --master-addr=127.0.0.1 --master-port=29517")
    output = subprocess.check_output(["bash", "-c", line], env=os.environ | {"HUB_TOKEN": "given"}, text=True)
    assert output.count('"HUB_TOKEN": "given"') == output.count('{"batch": 4}') == 2 and "secret" not in line
