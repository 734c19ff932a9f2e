"""Whole runs, clean and with a straggler and a passing fault. No process is started.

    python benchmarks/troubled_runs.py [--first-seed N]

The runs are on 30 simulated clusters, with thousands of layouts each. search_cost.py has the measured sweeps.
"""

import argparse
import statistics
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from raytuner.api import engine_of
from tests.simulated_cluster import SimulatedCluster
from tests.simulated_runs import run_on_cluster

SIMULATED_CLUSTERS = 30
SETTINGS = {
    "3% noise per step, clean": {},
    "3% noise per step, with trouble": {"has_trouble": True},
    "also 3% noise per run, with trouble": {"run_noise": 0.03, "has_trouble": True},
}


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--first-seed", type=int, default=0)
first = parser.parse_args().first_seed
for label, settings in SETTINGS.items():
    seeds = range(first, first + SIMULATED_CLUSTERS)
    shares, searches = zip(*(run_on_cluster(SimulatedCluster(seed), seed, **settings) for seed in seeds))
    runs = statistics.fmean(len(engine_of(search).history.measurements) for search in searches)
    hits = sum(share >= 0.98 for share in shares)
    print(f"{label:36} within 2%: {hits} of {len(shares)}, lowest share {min(shares):.3f}, {runs:.1f} runs", flush=True)
