"""Time and memory of one `ask` among 76,432 candidates, after 50 results.

python benchmarks/ask_cost.py
"""

import random
import resource
import time
from pathlib import Path

import raytuner

JOB = Path(__file__).parent.parent / "tests/data/scale/g512_gbs2048_rr3.json"

settings = {"nodes": 64, "gpus_per_node": 8, "gpu_name": "H100", "search_algo.stop_when_converged": False}
job = raytuner.load_job(JOB, settings)
truth, chance = raytuner.Search(job), random.Random(0)


def answer(search: raytuner.Search, candidate: raytuner.Candidate) -> None:
    expected = truth.estimate(candidate)
    if 1.2 * expected.memory_mib > 75_000:
        search.tell(candidate, "oom")
    else:
        search.tell(candidate, "ok", expected.metric * chance.lognormvariate(-0.2, 0.05), 1.2 * expected.memory_mib)


def timed_ask(search: raytuner.Search) -> tuple[raytuner.Candidate, float]:
    started = time.perf_counter()
    return search.ask(), time.perf_counter() - started


search = raytuner.Search(job)
for _ in range(50):
    answer(search, search.ask())
print(f"ask after 50 asked results: {timed_ask(search)[1]:.2f} s")
search = raytuner.Search(job)
for candidate in chance.sample(search.candidates, 50):
    answer(search, candidate)
print(f"first ask after 50 told results, with all set-up: {timed_ask(search)[1]:.2f} s")
print(f"peak memory, with two searches alive: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB")
