"""Holds what `init` and `plan` say, with no trial, against published training runs.

    python benchmarks/published_runs.py FOLDER [--rows] [--source NAME]

FOLDER has recipes.jsonl, with one run on each line, and the runs' configs in models/. docs/benchmarks.md defines
the scores. Each is taken for every source, and then averaged.
"""

import argparse
import contextlib
import io
import json
import logging
import math
import statistics
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import raytuner
from raytuner import cli
from raytuner.api import engine_of
from raytuner.core.candidate import layout_label

ERRORS = ("speed", "memory")


def search_for(folder: Path, run: dict) -> raytuner.Search:
    flags = {name: run[name] for name in ("framework", "nodes", "gpus_per_node", "gpu_name")}
    flags |= {name: run["model_cfg"][name] for name in ("seq_length", "global_batch_size")}
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
        flags |= {"model": folder / "models" / f"{run['model']}.json", "out": Path(scratch) / "job.yaml"}
        cli.main(["init", *(f"--{name.replace('_', '-')}={value}" for name, value in flags.items() if value)])
        keys = {f"model_cfg.{key}": value for key, value in run["model_cfg"].items()} | run["gpu_keys"]
        keys |= {} if run["framework"] else {"metric_cfg.name": "tokens_per_s_per_gpu"}
        return raytuner.Search(raytuner.load_job(flags["out"], keys | {"search_algo": "rule_based"}))


def candidates_that_are(search: raytuner.Search, layout: dict) -> list:
    """A published layout leaves some axes open. None of them offloads, or recomputes only some layers."""
    degrees = {axis: value for axis, value in layout.items() if axis != "use_recompute"}
    if layout["sharding_degree"] == 1:
        del degrees["sharding_stage"]
    found = [
        c
        for c in search.candidates
        if all((getattr(c, axis) or 1) == value for axis, value in degrees.items())
        and (bool(c.use_recompute) and (c.recompute_granularity or "full")) == (layout["use_recompute"] and "full")
        and c.offload in (None, "none")
    ]
    most = max((c.recompute_layers or math.inf for c in found), default=0)
    return [c for c in found if (c.recompute_layers or math.inf) == most]


def judge(folder: Path, run: dict) -> tuple[dict[str, float], str]:
    logging.disable(logging.WARNING)
    ran, is_exact = run["status"] == "ok", not run["selective_recompute"]
    search = search_for(folder, run)
    listed = candidates_that_are(search, run["layout"])
    published = raytuner.Candidate(
        **run["layout"], global_batch_size=run["model_cfg"]["global_batch_size"], nodes=run["nodes"]
    )
    estimates = {layout: search.estimate(layout) for layout in listed or [published]}
    layout, own = min(estimates.items(), key=lambda item: (item[1].chance_to_fit < 0.5, item[1].step_time_s))
    tokens = (
        run["model_cfg"]["seq_length"] * run["model_cfg"]["global_batch_size"] / run["nodes"] / run["gpus_per_node"]
    )
    slower = own.step_time_s / search.estimate(search.best).step_time_s
    speed = tokens / own.step_time_s / (run["tokens_per_s_per_gpu"] or math.nan)
    memory = own.memory_mib / (run["peak_memory_mib"] or math.nan)
    shortest, longest = engine_of(search).estimator().step_time_factors(layout)
    scores = {
        "in range": (ran, shortest <= speed <= longest),
        "listed": (run["framework"] and ran, bool(listed)),
        "fits": (ran and is_exact, own.chance_to_fit >= 0.5),
        "overflows": (not ran, own.chance_to_fit < 0.5),
        "pick": (run["framework"] and run["expert"] and ran and is_exact, 0.97 <= slower <= 1.15),
        "speed": (ran, abs(speed - 1)),
        "memory": (run["peak_memory_mib"] and is_exact, abs(memory - 1)),
    }
    counted = {name: float(value) for name, (counts, value) in scores.items() if counts}
    failed = " ".join(name.upper() for name, value in counted.items() if name not in ERRORS and not value)
    row = f"{run['model']} {run['gpu_name']} [{layout_label(published)}]: speed x{speed:.2f}, "
    row += f"{own.memory_mib / 1024:.0f} GiB x{memory:.2f}, fits {own.chance_to_fit:.0%}"
    row += f", x{slower:.2f} of [{layout_label(search.best)}]" * ("pick" in counted)
    return counted, f"{row} {failed}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", action="store_true", help="print each run")
    parser.add_argument("--source", default="", help="only the sources that begin so")
    arguments = parser.parse_args()
    runs = [json.loads(line) for line in (arguments.folder / "recipes.jsonl").read_text().splitlines()]
    runs = [run for run in runs if run["source"].startswith(arguments.source)]
    values = defaultdict(lambda: defaultdict(list))
    with ProcessPoolExecutor() as pool:
        for run, (scores, row) in zip(runs, pool.map(partial(judge, arguments.folder.resolve()), runs)):
            for name, value in scores.items():
                values[name][run["source"]].append(value)
            if arguments.rows:
                print(row, flush=True)
    for name, sources in values.items():
        middle = statistics.median if name in ERRORS else statistics.fmean
        each = {source: middle(found) for source, found in sources.items()}
        details = ", ".join(f"{source} {value:.0%}" for source, value in each.items())
        print(f"{name:10}{statistics.fmean(each.values()):6.1%}  {details}")


if __name__ == "__main__":
    main()
