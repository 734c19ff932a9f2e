"""A stub trainer that misbehaves as real ones do. It trains nothing.

    misbehaving_trainer.py CASE MICRO_BATCH_SIZE

Once settled, micro batches 1, 2 and 4 give 1,000, 1,100 and 1,300 tokens per second. Each case changes that in one way.
"""

import math
import random
import sys
import time
from pathlib import Path

TRUE_SPEEDS = {1: 1000, 2: 1100, 4: 1300}
STEP_S = 0.1
CASES = {
    # name: (the micro batch that should win, what happens)
    "clean": (4, "nothing goes wrong"),
    "noisy": (4, "each step has 5% of noise, and the trainer never ends"),
    "nan": (4, "micro batch 1 diverges, gets faster, and exits with 0"),
    "recurring pause": (2, "every tenth step of micro batch 4 takes six times as long"),
    "single pause": (4, "micro batch 4 saves one checkpoint, which takes thirty steps' time"),
    "running average": (4, "the figure is an average since the start, and the first step compiles"),
    "fading": (4, "micro batch 2 starts fastest, and throttles"),
    "leak": (2, "micro batch 4 runs out of memory at step 40"),
    "long compile": (4, "micro batch 4 runs at 60% for thirty steps"),
    "batch ramp": (4, "the batch grows every twenty steps, which larger micro batches need"),
    "fp16": (2, "17 steps are skipped, and micro batch 4 runs out of memory in the first real one"),
    "dropped batches": (2, "micro batch 4 drops every other batch for want of memory"),
    "micro-batch bar": (4, "the figure is a progress bar's it/s, which counts micro-batches"),
    "hardware fault": (4, "the first launch of micro batch 4 meets an ECC error"),
    "one crash": (4, "the first launch of micro batch 4 crashes without saying why"),
    "straggler": (4, "the first launch of micro batch 4 runs at 60%"),
    "hang at exit": (4, "every trial hangs after its 14 steps"),
}
OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."


class Crash(Exception):
    """Its text is the trainer's last output."""


class Hang(Exception):
    pass


def log_lines(case, mbs, launch):
    """One line per step. `launch` counts the launches of this micro batch, from 1."""
    noise, total_s = random.Random(f"{case} {mbs} {launch}"), 0.0
    is_first_of_best = (mbs, launch) == (4, 1)
    if case == "hardware fault" and is_first_of_best:
        raise Crash("Traceback (most recent call last):\nRuntimeError: CUDA error: uncorrectable ECC error encountered")
    for step in range(1, {"noisy": 10**6, "hang at exit": 15}.get(case, 101)):
        speed = TRUE_SPEEDS[mbs] * noise.gauss(1, 0.05 if case == "noisy" else 0.003)
        speed *= _speed_factor(case, mbs, step, is_first_of_best)
        loss, skipped = 5 / step**0.2, int(case == "fp16" and step <= 17)
        if mbs == 4 and (case, step) in (("leak", 40), ("fp16", 18)):
            raise Crash(OUT_OF_MEMORY)
        if case == "one crash" and is_first_of_best and step == 5:
            raise Crash("Segmentation fault")
        if case == "nan" and mbs == 1 and step > 3:
            speed, loss = 1.5 * speed, math.nan
        if case == "running average":
            total_s += (1 + (step == 1) * 15 * mbs) / speed
            speed = step / total_s
        notice = (
            "WARNING: ran out of memory, skipping batch\n" if (case, mbs, step % 2) == ("dropped batches", 4, 0) else ""
        )
        if case == "micro-batch bar":
            yield f"Epoch 0: {step}%|# | {step}/100 [00:{step // 2:02}<00:09, {speed / 100 / mbs:.3f}it/s]"
        else:
            figures = f"loss {loss:.3f} | tokens/s: {speed:.1f} | number of skipped iterations: {skipped}"
            yield f"{notice}step {step} | {figures}"
    if case == "hang at exit":
        yield "Training finished."
        raise Hang


def _speed_factor(case, mbs, step, is_first_of_best):
    return {
        "recurring pause": 1 / 6 if mbs == 4 and step % 10 == 0 else 1,
        "single pause": 1 / 30 if (mbs, step) == (4, 13) else 1,
        "fading": 1.25 * (1 - 0.0012 * step) if mbs == 2 else 1,
        "long compile": 0.6 if mbs == 4 and step <= 30 else 1,
        "batch ramp": min(1, (1 + step // 20) / mbs) ** 0.3,
        "fp16": 1.2 if step <= 17 else 1,
        "straggler": 0.6 if is_first_of_best else 1,
    }.get(case, 1)


def job_keys(case):
    return {
        "command": [sys.executable, "-S", __file__, case, "{micro_batch_size}"],
        "gpus_per_node": 1,
        "model_cfg": {"num_layers": 2, "global_batch_size": 8},
        "metric_cfg": {
            "name": "it/s" if case == "micro-batch bar" else "tokens/s",
            "OptimizationDirection": "Maximize",
        },
        "micro_batch_size": [*TRUE_SPEEDS],
        "max_stall_time": 3,
    }


def main(case, mbs):
    with Path("launches.txt").open("a+") as launches:
        launches.write(f"{mbs}\n")
        launches.seek(0)
        launch = launches.read().split().count(str(mbs))
    try:
        for line in log_lines(case, mbs, launch):
            time.sleep(STEP_S)
            print(line, flush=True)
    except Crash as crash:
        sys.exit(str(crash))
    except Hang:
        time.sleep(600)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
