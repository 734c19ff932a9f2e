"""Whole runs on 30 simulated clusters, clean and with a straggler and a passing fault. No process is started.

python benchmarks/troubled_runs.py [--first-seed N]
"""

import argparse
import statistics
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from tests.simulated_runs import run_on_cluster

RUNS = 30
SETTINGS = {
    "3% noise per step, clean": {},
    "3% noise per step, with trouble": {"has_trouble": True},
    "the same with remeasure: 0": {"has_trouble": True, "remeasure": 0},
    "also 3% noise per run, clean": {"run_noise": 0.03},
    "also 3% noise per run, with trouble": {"run_noise": 0.03, "has_trouble": True},
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--first-seed", type=int, default=0)
first = parser.parse_args().first_seed
for label, settings in SETTINGS.items():
    shares, histories = zip(*(run_on_cluster(seed, **settings) for seed in range(first, first + RUNS)))
    trials = statistics.fmean(len(history.measurements) for history in histories)
    steps = statistics.fmean(sum(each.outcome.steps for each in history.measurements) for history in histories)
    print(
        f"{label:36} within 2%: {sum(share >= 0.98 for share in shares)} of {RUNS}, lowest share {min(shares):.3f}, "
        f"{trials:.1f} trials, {steps:.0f} steps",
        flush=True,
    )
