"""What eight speed settings add to a search, simulated on measured sweeps through `Search.next_trial`.

    python benchmarks/settings_cost.py SWEEPS [--seeds N] [--every N]

Layouts, launches and noise are those of search_cost.py. The settings are placeholders, so the search knows nothing of
them. Each seed deals them afresh: three gain 5 to 30%, one gains 1 to 3%, one does nothing, two lose 3 to 15%, and one
either crashes or is 25% faster but moves the loss by 1%. Each effect differs by a tenth of itself between layouts.
"""

import argparse
import math
import random
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from search_cost import FIRST_STEPS, LAUNCH_S, MOST_STEPS, MOST_TRIALS, Sweep, replay

import raytuner

NAMES = [f"setting_{letter}" for letter in "abcdefgh"]
FEWEST_LAYOUTS = 30


class Settings:
    def __init__(self, sweep, seed):
        draw = random.Random(f"settings {sweep.folder.name} {seed}")
        ranges = [(1.05, 1.3)] * 3 + [(1.01, 1.03), (1, 1), (0.85, 0.97), (0.85, 0.97), (1.25, 1.25)]
        names = draw.sample(NAMES, len(NAMES))
        self.gains = {name: math.log(draw.uniform(*ends)) for name, ends in zip(names, ranges)}
        self.broken, self.crashes = names[-1], draw.random() < 0.5

    def speed(self, row, names):
        def gain(name):
            return self.gains[name] * random.Random(f"{name} {sorted(row.items())}").gauss(1, 0.1)

        return math.exp(sum(map(gain, names)))

    def best_step_s(self, sweep):
        good = [name for name, gain in self.gains.items() if gain > 0 and name != self.broken]
        return min(sweep.step_s(row) / self.speed(row, good) for row in sweep.rows.values() if row["status"] == "ok")


def switched_on(layout):
    return [name for name in NAMES if layout.as_dict()[name]]


def replay_with_settings(sweep, seed):
    """Returns the winner's share of the best speed, the cluster's seconds, the launches and the crashes."""
    settings, draw = Settings(sweep, seed), random.Random(f"{sweep.folder.name} {seed}")
    search = raytuner.Search(sweep.job(seed, settings={name: [False, True] for name in NAMES}))
    total_s, launches, crashes = 0.0, 0, 0
    while launches < MOST_TRIALS and (trial := search.next_trial()) is not None:
        launches, row, spent_s, on = launches + 1, sweep.row(trial.layout), LAUNCH_S, switched_on(trial.layout)
        status = "error" if settings.crashes and settings.broken in on else row["status"]
        crashes += status != row["status"]
        step_s = status == "ok" and sweep.step_s_at(row, trial.global_batch_size) / settings.speed(row, on)
        data = random.Random(f"{sorted(row.items())} {trial.global_batch_size}")
        for step in range(MOST_STEPS * (status == "ok")):
            seconds = step_s * draw.lognormvariate(0, 0.01) * (FIRST_STEPS[step] if step < len(FIRST_STEPS) else 1)
            loss = data.uniform(9, 10) * draw.gauss(1, 3e-5) * (1.01 if settings.broken in on else 1)
            spent_s += seconds
            trial.report(step_time_s=seconds, loss=loss)
            if trial.should_stop():
                break
        memory_mib = float(row["peak_memory_mib"] or 0) if status == "ok" else 0
        search.finish(trial, status=status, peak_memory_mib=memory_mib or None, duration_s=spent_s)
        total_s += spent_s
    row, on = sweep.row(search.best), switched_on(search.best)
    share = settings.best_step_s(sweep) / (sweep.step_s(row) / settings.speed(row, on))
    return share * (settings.broken not in on), total_s, launches, crashes


def compare(folder, seed):
    sweep = Sweep(folder)
    share, seconds, launches, crashes = replay_with_settings(sweep, seed)
    _, plain_s, plain_launches, _ = replay(sweep, seed, False, False)
    spent = f"{launches:3} launches against {plain_launches:2}, {seconds / plain_s:.2f} times the GPU time"
    print(f"{folder.name:36} {share:.3f} {spent}, {crashes} crashes", flush=True)
    return share, seconds, plain_s, crashes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sweeps", type=Path)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--every", type=int, default=1, help="take only every so many of the sweeps")
    arguments = parser.parse_args()
    folders = [path.parent for path in sorted(arguments.sweeps.glob("*/results.csv"))]
    folders = [folder for folder in folders if len(Sweep(folder).rows) >= FEWEST_LAYOUTS][:: arguments.every]
    cases = [(folder, seed) for folder in folders for seed in range(arguments.seeds)]
    with ProcessPoolExecutor() as pool:
        shares, seconds, plain_s, crashes = zip(*pool.map(compare, *zip(*cases)))
    print(
        f"Within 2% in {sum(share >= 0.98 for share in shares)} of {len(shares)}; the lowest share is {min(shares):.3f}"
    )
    ratios = [own / plain for own, plain in zip(seconds, plain_s)]
    print(f"GPU time against none: {sum(seconds) / sum(plain_s):.2f} in all, median {statistics.median(ratios):.2f}")
    print(f"The most crashes in one search: {max(crashes)}")
