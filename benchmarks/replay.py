"""Replays a folder of measured sweeps through the public Search, with one setting for all.

    python benchmarks/replay.py FOLDER [--seed N] [--sampler NAME] [--plot FILE.png] [--leave-one-source-out]

Each subfolder has job.json and results.csv.
"""

import argparse
import csv
import itertools
import math
import statistics
from dataclasses import dataclass
from pathlib import Path

import raytuner
from raytuner.estimate.estimator import Estimator
from raytuner.estimate.speed_posterior import SpeedPriors

NEAR = 0.98
CURVE_TRIALS = 20


@dataclass
class Score:
    name: str
    to_near: int
    trials: int
    ooms: int
    share: float
    curve: list[float]
    random_curve: list[float]
    memory_errors: list[float]


def read_rows(path: Path) -> list[dict[str, str]]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def open_sweep(folder: Path, **settings) -> tuple[raytuner.Search, dict]:
    job = raytuner.load_job(folder / "job.json", {f"search_algo.{key}": value for key, value in settings.items()})
    search, rows = raytuner.Search(job), read_rows(folder / "results.csv")
    # results.csv lists the rows of candidates.csv in the same order.
    assert all(c.mp_degree == int(row["mp_degree"]) for c, row in zip(search.candidates, rows, strict=True))
    for row in rows:
        row["speed"], row["memory"] = float(row[job.metric_cfg.name] or 0), float(row["peak_memory_mib"] or 0)
    return search, dict(zip(search.candidates, rows))


def play(search: raytuner.Search, rows: dict):
    while (candidate := search.ask()) is not None:
        row = rows[candidate]
        search.tell(candidate, row["status"], row["speed"] or None, row["memory"] or None)
        yield row


def memory_errors(search: raytuner.Search, rows: dict, seen: list) -> list[float]:
    unseen = {c: row["memory"] for c, row in rows.items() if row["memory"] and row not in seen}
    return [abs(search.estimate(c).memory_mib / measured - 1) for c, measured in unseen.items()]


def expected_best_of_random(shares: list[float], draws: int) -> float:
    draws = min(draws, len(shares))
    return sum(s * math.comb(rank, draws - 1) for rank, s in enumerate(sorted(shares))) / math.comb(len(shares), draws)


def score(folder: Path, seed: int, with_memory: bool = True, sampler: str = "physics") -> Score:
    search, rows = open_sweep(folder, sampler=sampler, seed=seed)
    best = max(row["speed"] for row in rows.values())
    ended = list(play(search, rows))
    search, rows = open_sweep(folder, sampler=sampler, seed=seed, stop_when_converged=False)
    seen, errors, curve = [], [], []
    for row in play(search, rows):
        seen.append(row)
        curve.append(max([row["speed"] / best, *curve[-1:]]))
        if len(seen) == 5 and with_memory:
            errors = memory_errors(search, rows, seen)
        if curve[-1] >= NEAR and len(seen) >= CURVE_TRIALS:
            break
    shares = [row["speed"] / best for row in rows.values()]
    return Score(
        folder.name,
        to_near=next((trial for trial, share in enumerate(curve, start=1) if share >= NEAR), len(rows)),
        trials=len(ended),
        ooms=sum(row["status"] == "oom" for row in ended),
        share=max(row["speed"] for row in ended) / best,
        curve=(curve + curve[-1:] * CURVE_TRIALS)[:CURVE_TRIALS],
        random_curve=[expected_best_of_random(shares, draws) for draws in range(1, CURVE_TRIALS + 1)],
        memory_errors=errors,
    )


def summary(name: str, to_near: list, trials: list = (), ooms: list = (), shares: list = ()) -> str:
    line = f"{name:28} to near {statistics.median(to_near):4.1f} / {statistics.fmean(to_near):4.1f}"
    if trials:
        line += f"  trials {statistics.fmean(trials):4.1f}  out of memory {statistics.fmean(ooms):4.1f}"
        line += f"  hits {sum(share >= NEAR for share in shares)}/{len(shares)}  lowest share {min(shares):.3f}"
    return line


def our_summary(name: str, scores: list[Score]) -> str:
    return summary(name, *zip(*((s.to_near, s.trials, s.ooms, s.share) for s in scores)))


def print_peers(rows: list[dict[str, str]]) -> None:
    def column(name: str) -> list[float]:
        return [float(row["candidates"] if row[name] == "never" else row[name]) for row in rows]

    print(summary("random", column("random_to_near")))
    print(summary("Optuna TPE", column("tpe_to_near")))
    for order in ("memory", "performance"):
        figures = (column(f"paddle_{order}_{name}") for name in ("to_near", "trials", "ooms", "share_of_best"))
        print(summary(f"Paddle, {order} order", *figures))


def print_errors_with_no_trial(folders: list[Path]) -> None:
    errors: dict[tuple[str, str], list[float]] = {}
    for folder in folders:
        search, rows = open_sweep(folder)
        source = folder.name.partition("-")[0]
        errors.setdefault((source, "memory"), []).extend(memory_errors(search, rows, seen=[]))
        errors.setdefault((source, "speed"), []).extend(
            abs(search.estimate(c).metric / row["speed"] - 1) for c, row in rows.items() if row["speed"]
        )
    for (source, figure), found in errors.items():
        if found:
            print(
                f"{figure} error with no trial, {source}: median {statistics.median(found):.1%} over {len(found)} rows"
            )


def leave_one_source_out(folders: list[Path], seed: int) -> None:
    """Picks the priors on the other sources alone, from a grid round the defaults, and scores them on this one."""
    default, results = SpeedPriors(), []
    for width, rate, slow in itertools.product((0.5, 1, 2), (0.03, 0.1, 0.25), (0.05, 0.3)):
        widths = tuple((residual * width, noise * width) for residual, noise in default.residual_and_noise_widths)
        Estimator.priors = default._replace(
            residual_and_noise_widths=widths, outlier_rate=rate, low_bandwidth_chance=slow
        )
        results.append(
            (f"widths x{width}, outliers {rate}, slow network {slow}", [score(f, seed, False) for f in folders])
        )
    Estimator.priors = default

    def cost(scores: list[Score]) -> float:
        return statistics.fmean(s.to_near + s.trials + 30 * (s.share < NEAR) for s in scores)

    for source in sorted({folder.name.partition("-")[0] for folder in folders}):
        label, scores = min(results, key=lambda pair: cost([s for s in pair[1] if not s.name.startswith(source)]))
        print(our_summary(f"{source}, held out", [s for s in scores if s.name.startswith(source)]), f" ({label})")


def plot(scores: list[Score], path: Path) -> None:
    import matplotlib.pyplot as plt

    trials = range(1, CURVE_TRIALS + 1)
    figure, axes = plt.subplots(figsize=(7, 3.8), layout="constrained")
    for each in scores:
        axes.plot(trials, each.curve, color="tab:blue", alpha=0.15, linewidth=1)
    for label, name, color in (("raytuner", "curve", "tab:blue"), ("random order", "random_curve", "tab:gray")):
        mean = [statistics.fmean(values) for values in zip(*(getattr(each, name) for each in scores))]
        axes.plot(trials, mean, color=color, linewidth=2.5, label=f"{label}, mean of {len(scores)} sweeps")
    axes.set(xlabel="trials", ylabel="share of the best throughput", ylim=(0.3, 1.02), xticks=[1, 5, 10, 15, 20])
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sampler", default="physics", help="physics, tpe, gp or random")
    parser.add_argument("--plot", type=Path, help="needs matplotlib")
    parser.add_argument("--leave-one-source-out", action="store_true", help="takes some minutes")
    parser.add_argument("--fewest-rows", type=int, default=5, help="a smaller sweep only checks the estimates")
    arguments = parser.parse_args()
    folders = sorted(path.parent for path in arguments.folder.glob("*/results.csv"))
    small = [folder for folder in folders if len(read_rows(folder / "results.csv")) < arguments.fewest_rows]
    folders = [folder for folder in folders if folder not in small]
    scores = [score(folder, arguments.seed, sampler=arguments.sampler) for folder in folders]
    for s in scores:
        print(f"{s.name:28} to near {s.to_near:3}  trials {s.trials:3}  out of memory {s.ooms:2}  share {s.share:.3f}")
    print(f"\n{our_summary('raytuner', scores)}")
    if (arguments.folder / "baselines.csv").exists():
        print_peers(read_rows(arguments.folder / "baselines.csv"))
    errors = [error for s in scores for error in s.memory_errors]
    print(f"memory error after 5 results: median {statistics.median(errors):.1%} over {len(errors)} unseen rows")
    print_errors_with_no_trial(folders + small)
    if arguments.plot:
        plot(scores, arguments.plot)
    if arguments.leave_one_source_out:
        leave_one_source_out(folders, arguments.seed)


if __name__ == "__main__":
    main()
