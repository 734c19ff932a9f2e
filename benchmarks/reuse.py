"""How many trials a search takes when it starts from the results of smaller clusters.

    python benchmarks/reuse.py SWEEPS [--seeds N]

For each model that was measured on several cluster sizes, the default search runs on the two smallest. Only those
trials go, as a spreadsheet, to a search on each larger cluster of 64 GPUs or more.
"""

import argparse
import csv
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

from replay import NEAR, open_sweep, play

import raytuner

LARGE_GPUS = 64


def write_trials(folders: list[Path], seed: int, path: Path) -> None:
    rows = []
    for folder in folders:
        search, results = open_sweep(folder, seed=seed)
        context = {
            "num_gpus": search.candidates[0].num_gpus,
            "global_batch_size": search.candidates[0].global_batch_size,
        }
        rows += [row | context for row in play(search, results)]
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def search_once(folder: Path, seed: int, earlier: list[str]) -> tuple[int, float]:
    """The trials, and the share of the best speed that they found."""
    results = open_sweep(folder)[1]
    job = raytuner.load_job(folder / "job.json", {"search_algo.seed": seed, "earlier_results": earlier})
    speeds = [row["speed"] for row in play(raytuner.Search(job), results)]
    return len(speeds), max(speeds) / max(row["speed"] for row in results.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=1)
    arguments, by_model = parser.parse_args(), defaultdict(dict)
    for path in arguments.folder.glob("*/results.csv"):
        model, _, gpus = path.parent.name.rpartition("-")
        if gpus.isdecimal():
            by_model[model][int(gpus)] = path.parent
    for seed in range(arguments.seeds):
        found = {"cold": [], "with earlier results": []}
        for _, folders in sorted(item for item in by_model.items() if len(item[1]) > 2):
            sizes = sorted(folders)
            with tempfile.TemporaryDirectory() as scratch:
                write_trials([folders[gpus] for gpus in sizes[:2]], seed, path := Path(scratch) / "earlier.csv")
                for folder in (folders[gpus] for gpus in sizes[2:] if gpus >= LARGE_GPUS):
                    cold, warm = search_once(folder, seed, []), search_once(folder, seed, [str(path)])
                    print(f"{folder.name:28} trials {cold[0]:2} -> {warm[0]:2}  share {cold[1]:.3f} -> {warm[1]:.3f}")
                    found["cold"].append(cold)
                    found["with earlier results"].append(warm)
        for name, searches in found.items():
            trials, shares = zip(*searches)
            misses = sum(share < NEAR for share in shares)
            print(
                f"seed {seed}, {name}: {statistics.fmean(trials):.1f} trials, {misses} of {len(shares)} missed", end=""
            )
            print(f", lowest share {min(shares):.3f}")


if __name__ == "__main__":
    main()
