"""Enumeration and pruning beside Paddle's auto_tuner, in one run. Import time is left out for both.

python benchmarks/enumeration.py tests/data/scale
"""

import argparse
import json
import multiprocessing
import re
import resource
import statistics
import time
from pathlib import Path

import raytuner

PADDLE_LIMIT_S = 120


def with_raytuner(path: Path, nodes: int, results) -> None:
    search_class = raytuner.Search
    job = raytuner.load_job(path, {"nodes": nodes, "gpus_per_node": 8})
    started = time.perf_counter()
    count = len(search_class(job).candidates)
    results.put((count, time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024))


def with_paddle(path: Path, nodes: int, results) -> None:
    import logging

    from paddle.distributed.auto_tuner.tuner import AutoTuner

    logging.disable()
    job = json.loads(path.read_text()) | {"nodes": nodes, "gpus_per_node": 8, "num_gpus": 8 * nodes}
    job["search_algo"] = {"name": "grid"}
    started = time.perf_counter()
    count = len(AutoTuner(job).algo.all_tasks)
    results.put((count, time.perf_counter() - started))


def in_fresh_process(function, *arguments):
    context = multiprocessing.get_context("spawn")
    results = context.Queue()
    process = context.Process(target=function, args=(*arguments, results))
    process.start()
    process.join(PADDLE_LIMIT_S)
    if process.is_alive():
        process.kill()
        return None
    return results.get(timeout=5)


def time_pruning(path: Path, nodes: int) -> None:
    overrides = {"nodes": nodes, "gpus_per_node": 8, "search_algo": "random", "task_limit": 10**6}
    search = raytuner.Search(raytuner.load_job(path, overrides))
    seconds = []
    for _ in range(1100):
        started = time.perf_counter()
        candidate = search.ask()
        search.tell(candidate, "oom" if candidate.micro_batch_size > 2 * candidate.mp_degree else "ok", 1.0)
        seconds.append(time.perf_counter() - started)
    early, late = (1000 * statistics.fmean(part) for part in (seconds[1:101], seconds[1000:]))
    print(f"ask, tell and pruning in {path.stem}: {early:.2f} ms at first, {late:.2f} ms after 1,000 results")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="job files named g<GPUs>_*.json")
    parser.add_argument("--paddle-on-all", action="store_true", help="also give Paddle 120 s for each refined job")
    arguments = parser.parse_args()
    jobs = sorted((int(re.match(r"g(\d+)", path.name)[1]) // 8, path) for path in arguments.folder.glob("g*.json"))
    counts = {}
    for nodes, path in jobs:
        count, seconds, peak_mb = in_fresh_process(with_raytuner, path, nodes)
        counts[path, nodes] = count
        line = f"{path.stem:20} {count:7,} candidates {seconds:6.3f} s {peak_mb:4.0f} MB"
        if arguments.paddle_on_all or "refined_recompute" not in path.read_text():
            paddle = in_fresh_process(with_paddle, path, nodes)
            line += (
                f" | Paddle {paddle[0]:,} in {paddle[1]:.1f} s: {paddle[1] / seconds:.0f}x"
                if paddle
                else " | Paddle unfinished"
            )
        print(line, flush=True)
    time_pruning(*max(counts, key=counts.get))


if __name__ == "__main__":
    main()
