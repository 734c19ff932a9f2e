"""Whole runs, clean and with a straggler and a passing fault. No process is started.

    python benchmarks/troubled_runs.py [--first-seed N] [--sweeps FOLDER]

The runs are on 30 simulated clusters, or with --sweeps on the measured tables that replay.py takes.
"""

import argparse
import statistics
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from replay import open_sweep, read_rows

import raytuner
from tests.misbehaving_trainer import OUT_OF_MEMORY
from tests.simulated_cluster import SimulatedCluster
from tests.simulated_runs import run_on_cluster

SIMULATED_CLUSTERS = 30
SETTINGS = {
    "3% noise per step, clean": {},
    "3% noise per step, with trouble": {"has_trouble": True},
    "the same with remeasure: 0": {"has_trouble": True, "remeasure": 0},
    "also 3% noise per run, clean": {"run_noise": 0.03},
    "also 3% noise per run, with trouble": {"run_noise": 0.03, "has_trouble": True},
}


class MeasuredCluster:
    """A sweep's table. Its figure is a rate, so `seconds` is right only up to a factor."""

    def __init__(self, folder):
        self._folder, self._rows = folder, open_sweep(folder)[1]

    def job(self, **keys):
        return raytuner.load_job(self._folder / "job.json", keys)

    def seconds(self, layout):
        return 1 / self._rows[layout]["speed"]

    def memory_mib(self, layout):
        return self._rows[layout]["memory"] or None

    def failure(self, layout):
        return {"ok": None, "oom": OUT_OF_MEMORY}.get(self._rows[layout]["status"], "RuntimeError: the run failed")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--first-seed", type=int, default=0)
parser.add_argument("--sweeps", type=Path)
arguments = parser.parse_args()
first = arguments.first_seed
tables = (
    [path for path in sorted(arguments.sweeps.glob("*/results.csv")) if len(read_rows(path)) >= 5]
    if arguments.sweeps
    else []
)
clusters = [MeasuredCluster(path.parent) for path in tables] or [
    *map(SimulatedCluster, range(first, first + SIMULATED_CLUSTERS))
]
for label, settings in SETTINGS.items():
    shares, histories = zip(*(run_on_cluster(each, seed, **settings) for seed, each in enumerate(clusters, first)))
    trials = statistics.fmean(len(history.measurements) for history in histories)
    steps = statistics.fmean(sum(each.outcome.steps for each in history.measurements) for history in histories)
    print(
        f"{label:36} within 2%: {sum(share >= 0.98 for share in shares)} of {len(shares)}, "
        f"lowest share {min(shares):.3f}, {trials:.1f} trials, {steps:.0f} steps",
        flush=True,
    )
