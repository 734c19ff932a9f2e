"""Jobs and runs for the tests."""

import contextlib
import csv
import json
import os
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil

import raytuner
from raytuner.build import JobParts, search_engine
from raytuner.job.splitting import limits_of
from raytuner.search.trial_queue import TrialQueue
from raytuner.session.options import Options
from raytuner.session.resume import resume
from raytuner.store.journal import Journal

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"
STUB = ROOT / "tests" / "stub_trainer.py"
OBSERVED_TRAINER = ROOT / "tests" / "observed_trainer.py"
ALL_AUTO = dict.fromkeys(
    (
        *("dp_degree", "mp_degree", "pp_degree", "vpp_degree", "sharding_degree", "sharding_stage"),
        *("micro_batch_size", "use_recompute", "recompute_granularity"),
    ),
    "auto",
)


def job_keys(model=None, **keys):
    shape = {"num_layers": 8, "hidden_size": 1024, "num_attention_heads": 16, "vocab_size": 32000, "seq_length": 1024}
    return {
        "gpus_per_node": 8,
        "model_cfg": shape | {"global_batch_size": 16} | (model or {}),
        "metric_cfg": {"name": "tps", "OptimizationDirection": "Maximize"},
        "task_limit": 1_000_000,
        **ALL_AUTO,
        **keys,
    }


def make_job(model=None, **keys):
    return raytuner.load_job(job_keys(model, **keys))


def read_csv(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def wait_until(condition, limit_s=120):
    deadline = time.monotonic() + limit_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting for {condition}"
        time.sleep(0.02)
    return result


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class StubJob:
    def __init__(self, folder):
        self.folder = folder
        self.path = folder / "job.json"
        self.out = folder / "out"
        self.command = [sys.executable, "-S", str(STUB), str(folder / "script.json")]
        self.env = {"STUB_TEST_ID": uuid.uuid4().hex}
        self._started = []
        self.script()
        self.write()

    def script(self, *cases, **defaults):
        (self.folder / "script.json").write_text(json.dumps(defaults | {"cases": list(cases)}))

    def write(self, **keys):
        """By default five layouts: mp2 with micro batch 1, 2 and 4, then dp2 with 1 and 2."""
        job = {
            "command": [*self.command, "--mp", "{mp_degree}", "--mbs", "{micro_batch_size}"],
            "gpus_per_node": 2,
            "model_cfg": {"num_layers": 4, "global_batch_size": 4},
            "metric_cfg": {"name": "tps", "OptimizationDirection": "Maximize"},
            "search_algo": {"name": "grid"},
            **dict.fromkeys(("dp_degree", "mp_degree", "micro_batch_size"), "auto"),
        }
        self.path.write_text(json.dumps(job | keys))

    def start(self, *flags, words=None, **options):
        words = words or [self.path, "--cpu", "--out", self.out]
        process = subprocess.Popen(
            [sys.executable, "-m", "raytuner.run", *map(str, [*words, *flags])],
            cwd=self.folder,
            env=os.environ | self.env,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            **options,
        )
        self._started.append(process)
        return process

    def run(self, *flags, code=0, **options):
        process = self.start(*flags, **options)
        stdout, stderr = process.communicate(timeout=350)
        assert process.returncode == code, stdout + stderr
        assert "Traceback" not in stderr, stderr
        return subprocess.CompletedProcess(process.args, code, stdout, stderr)

    def launches(self, rank=0):
        log = self.folder / "launches.jsonl"
        lines = log.read_text().split("\n")[:-1] if log.exists() else []
        return [launch for launch in map(json.loads, lines) if rank in (None, launch["rank"])]

    def history(self):
        return read_csv(self.out / "history.csv")

    def best(self):
        return json.loads((self.out / "best.json").read_text())

    def trials(self):
        entries = map(json.loads, (self.out / "journal.jsonl").read_text().splitlines())
        return [entry for entry in entries if entry["type"] == "trial"]

    def processes(self):
        pids = {launch["pid"] for launch in self.launches(rank=None)}
        pids |= {int(mark.name.partition("-")[2]) for mark in self.folder.glob("daemon-*")}
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("STUB_TEST_ID") == self.env["STUB_TEST_ID"]:
                    # Ray's workers and agents overwrite their environment with their title.
                    pids |= {process.pid, *(child.pid for child in process.children(recursive=True))}
        return [pid for pid in pids if is_alive(pid)]

    def assert_nothing_is_left(self):
        for process in self._started:
            process.kill()
            process.communicate()
        wait_until(lambda: not self.processes(), limit_s=20)


def stored_queue(job, folder, retry_failed=False, may_shorten=False):
    """A trial queue that resumes from the journal in `folder`, and writes to it. Returns both."""
    engine, journal = search_engine(JobParts(job)), Journal(folder / "journal.jsonl")
    resume(job, engine, journal, Options(retry_failed=retry_failed), None, [])
    return TrialQueue(engine, limits_of(job), journal.add, may_shorten=may_shorten), journal


def launchable_builder(job):
    """Raises InputError for a command that `run` would refuse."""
    builder = JobParts(job).builder
    if builder.obstacles:
        raise raytuner.InputError(builder.obstacles[0])
    return builder


def contents(folder):
    """Of all that lies below it. A folder has None."""
    return {path: path.read_bytes() if path.is_file() else None for path in folder.rglob("*")}
