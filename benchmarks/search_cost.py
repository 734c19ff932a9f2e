"""What whole searches cost in cluster time, replayed on measured sweeps through `Search.next_trial`.

    python benchmarks/search_cost.py SWEEPS [--trouble] [--busy-spell] [--seeds N]

A sweep gives each layout's full step. The rest is a model. A launch takes 90 s, and its first two steps are slower.
A step with fewer micro-batches keeps the pipeline's bubble and the once-per-step work, whose size differs by layout,
and is off by a further 2% that no repeat averages away. Steps vary by 1%. With --trouble they vary by 3%, whole runs by
2%, one of the first three runs that fit is 20 to 50% slower, and one of the first six meets a passing fault.
With --busy-spell, other work slows four launches in a row by 30 to 80%, beginning among the first five.
Memory is as measured, unless the step has too few micro-batches to fill the pipeline.
"""

import argparse
import csv
import json
import random
import shutil
import statistics
import tempfile
from pathlib import Path

import raytuner

LAUNCH_S, FIRST_STEPS, MOST_STEPS, MOST_TRIALS = 90.0, (2.0, 1.1), 500, 200
DEGREES = ["dp_degree", "mp_degree", "pp_degree", "vpp_degree", "sharding_degree", "micro_batch_size"]


def identity(layout, custom_axes):
    def text(name):
        return str("" if layout.get(name) is None else layout[name]).lower()

    def number(name):
        return int(float(text(name) or 1))

    stage = number("sharding_stage") if number("sharding_degree") > 1 else 1
    recompute = text("use_recompute") == "true" and text("recompute_granularity")
    return (*map(number, DEGREES), stage, recompute, *map(text, custom_axes))


class Sweep:
    def __init__(self, folder):
        self.folder, self.keys = folder, json.loads((folder / "job.json").read_text())
        self.batch = self.keys["model_cfg"]["global_batch_size"]
        self.custom_axes = list(self.keys.get("custom_search_dim", {}))
        with (folder / "results.csv").open(newline="") as file:
            self.rows = {identity(row, self.custom_axes): row for row in csv.DictReader(file)}
        self.best_step_s = min(self.step_s(row) for row in self.rows.values() if row["status"] == "ok")
        self.median_step_s = statistics.median(self.step_s(row) for row in self.rows.values() if row["status"] == "ok")

    def job(self, seed, **keys):
        """A copy that has neither the sweep's name nor its results beside it."""
        self._work = tempfile.TemporaryDirectory()
        work = Path(self._work.name)
        for name in ("job.json", "candidates.csv"):
            shutil.copy(self.folder / name, work)
        return raytuner.load_job(work / "job.json", {"search_algo.seed": seed} | keys)

    def row(self, layout):
        return self.rows[identity(layout.as_dict(), self.custom_axes)]

    def step_s(self, row):
        tokens = self.batch * self.keys["model_cfg"]["seq_length"]
        return tokens / float(row["tokens_per_s_per_gpu"]) / self.keys["nodes"] / self.keys["gpus_per_node"]

    def micro_batches(self, row, batch):
        return batch / (int(row["dp_degree"]) * int(row["sharding_degree"]) * int(row["micro_batch_size"]))

    def step_s_at(self, row, batch):
        if batch == self.batch:
            return self.step_s(row)
        quirk = random.Random(str(sorted(row.items())))
        fixed = (int(row["pp_degree"]) - 1) / int(row["vpp_degree"]) + 0.5 * quirk.lognormvariate(0, 0.7)
        share = (self.micro_batches(row, batch) + fixed) / (self.micro_batches(row, self.batch) + fixed)
        return self.step_s(row) * share * quirk.lognormvariate(0, 0.02)


def replay(sweep, seed, has_trouble, has_busy_spell):
    """Returns the winner's share of the best speed, the cluster's seconds, the launches, and how sure it was."""
    search, draw = raytuner.Search(sweep.job(seed)), random.Random(f"{sweep.folder.name} {seed}")
    straggler, faulty = (draw.randint(1, 3), draw.randint(1, 6)) if has_trouble else (0, 0)
    neighbour = random.Random(f"spell {sweep.folder.name} {seed}")
    spell_start, spell_slowdown = neighbour.randint(1, 5), neighbour.uniform(1.3, 1.8) if has_busy_spell else 1
    total_s, launches, fitting, ran_in_full = 0.0, 0, 0, []
    while launches < MOST_TRIALS and (trial := search.next_trial()) is not None:
        launches, row, spent_s = launches + 1, sweep.row(trial.layout), LAUNCH_S
        count = sweep.micro_batches(row, trial.global_batch_size)
        assert count >= 1 and count == int(count), f"{trial.global_batch_size} is no whole number of micro-batches"
        status = "fault" if launches == faulty else row["status"]
        if status == "ok":
            fitting += 1
            step_s = sweep.step_s_at(row, trial.global_batch_size) * draw.lognormvariate(0, 0.02 * has_trouble)
            step_s *= draw.uniform(1.2, 1.5) if fitting == straggler else 1
            step_s *= spell_slowdown if 0 <= launches - spell_start < 4 else 1
            for step in range(MOST_STEPS):
                seconds = step_s * draw.lognormvariate(0, 0.03 if has_trouble else 0.01)
                seconds *= FIRST_STEPS[step] if step < len(FIRST_STEPS) else 1
                spent_s += seconds
                trial.report(step_time_s=seconds)
                if trial.should_stop():
                    break
            ran_in_full += [row] * (trial.global_batch_size == sweep.batch)
        is_full = count >= min(int(row["pp_degree"]), sweep.micro_batches(row, sweep.batch))
        memory_mib = float(row["peak_memory_mib"] or 0) if status == "ok" and is_full else 0
        search.finish(trial, status=status, peak_memory_mib=memory_mib or None, duration_s=spent_s)
        total_s += spent_s
    sure = (search.confidence or {}).get("chance_within_2_percent", 0)
    winner = search.best and sweep.row(search.best)
    # A winner that never ran with the user's own batch is no measured answer.
    return sweep.best_step_s / sweep.step_s(winner) if winner in ran_in_full else 0.0, total_s, launches, sure


def score(folder, has_trouble=False, seeds=1, has_busy_spell=False):
    runs, gains = [], []
    for path in sorted(Path(folder).glob("*/results.csv")):
        if len((sweep := Sweep(path.parent)).rows) < 5:
            continue
        for seed in range(seeds):
            share, seconds, launches, sure = replay(sweep, seed, has_trouble, has_busy_spell)
            runs.append((share, seconds / 60, launches, sweep.best_step_s, sure))
            gains.append(share * sweep.median_step_s / sweep.best_step_s)
            spent = f"{launches:3} launches {seconds / 60:5.0f} min"
            print(f"{path.parent.name:36} step {sweep.best_step_s:6.1f} s {spent} {share:.3f}, {sure:.0%} sure")
    shares, minutes, launches, _, _ = zip(*runs)
    long_minutes = [run[1] for run in runs if run[3] >= 10] or [0]
    for least, most in ((0, 0.5), (0.5, 0.75), (0.75, 0.9), (0.9, 1.01)):
        if said := [run for run in runs if least <= run[4] < most]:
            hits, mean = sum(run[0] >= 0.98 for run in said), statistics.fmean(run[4] for run in said)
            print(f"From {least:.0%} sure, and {mean:.0%} on average: right in {hits} of {len(said)}")
    return {
        "within_2_percent": round(statistics.fmean(share >= 0.98 for share in shares), 2),
        "lowest_share": round(min(shares), 3),
        "winner_over_median_layout": [round(pick(gains), 2) for pick in (min, statistics.median, max)],
        "launches": round(statistics.fmean(launches), 1),
        "minutes": round(statistics.fmean(minutes)),
        "minutes_with_steps_over_10_s": round(statistics.fmean(long_minutes)),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sweeps")
    parser.add_argument("--trouble", action="store_true")
    parser.add_argument("--busy-spell", action="store_true")
    parser.add_argument("--seeds", type=int, default=1)
    arguments = parser.parse_args()
    print(score(arguments.sweeps, arguments.trouble, arguments.seeds, arguments.busy_spell))
