"""Someone who types commands into a shell."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from raytuner.core.documents import read_document
from tests.support import ROOT, read_csv

_LAUNCHERS = r"\btorchrun\b|accelerate launch|^deepspeed|trl sft|swift sft|cli train"


class User:
    """Works in a folder of their own, with one environment active."""

    def __init__(self, folder, environment, **variables):
        self.folder = folder
        programs = ROOT / f".venv-{environment}/bin"
        self.env = os.environ | {"PATH": f"{programs}:{Path(sys.executable).parent}:{os.environ['PATH']}"} | variables
        self.env |= {"HF_HOME": str(folder / "cache"), "HF_HUB_OFFLINE": "1", "MODELSCOPE_CACHE": str(folder / "cache")}

    def type(self, line):
        done = subprocess.run(
            ["bash", "-c", line], cwd=self.folder, env=self.env, capture_output=True, text=True, check=False
        )
        print(f"$ {line}\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
        assert done.returncode == 0
        return done.stdout

    def tune(self, command, *settings):
        """Returns the job's model_cfg, the history, each trial's log and best.json."""
        self.type(f"raytuner init {command}")
        settings = (
            "micro_batch_size=[1,4]",
            "search_algo=grid",
            "early_stop=false",
            "remeasure=0",
            "settings=false",
            *settings,
        )
        self.type("raytuner run job.yaml --cpu --out results " + " ".join(f"--set '{each}'" for each in settings))
        history = sorted(read_csv(self.folder / "results/history.csv"), key=lambda row: int(row["job_id"]))
        assert {row["status"] for row in history} == {"ok"}
        assert not (self.folder / "out").exists() and not (self.folder / "output").exists()
        logs = [
            next(self.folder.glob(f"results/trials/Job{row['job_id']}_*/workerlog.0")).read_text() for row in history
        ]
        best = json.loads((self.folder / "results/best.json").read_text())
        model = read_document(self.folder / "job.yaml")["model_cfg"]
        # GRPO's loader hands its prompts out again and again.
        if "generation_cycle_steps" not in model:
            assert best["observed"]["samples_per_step"] in (None, int(history[0]["global_batch_size"]))
        assert len(re.findall(_LAUNCHERS, best["shell_command"])) == 1
        return model, history, logs, best
