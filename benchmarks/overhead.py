"""What the tuner adds to a trial, and how soon it frees the GPUs after an out-of-memory line.

python benchmarks/overhead.py
"""

import statistics
import time
from itertools import pairwise

from stub_runs import stub_job

from tests.support import is_alive, wait_until

PADDLE_PAUSE_S = 3.0
TRIALS = 30


def one_axis_job(stub, count: int, strategy: str) -> None:
    stub.write(
        command=[*stub.command, "--n", "{n}"],
        custom_search_dim={"n": list(range(count))},
        search_algo={"name": strategy, "stop_when_converged": False},
        mp_degree=2,
        micro_batch_size=1,
    )


def seconds_between_trials(strategy: str) -> list[float]:
    """From the start of one trial to the start of the next, so the stub's own run time is counted against us."""
    with stub_job() as stub:
        one_axis_job(stub, TRIALS, strategy)
        stub.script(steps=8)
        stub.run()
        return [after["at"] - before["at"] for before, after in pairwise(stub.launches())]


def seconds_to_free() -> list[float]:
    """Rank 1 prints the line; both ranks then hang and ignore SIGTERM."""
    with stub_job() as stub:
        one_axis_job(stub, 10, "grid")
        stub.script({"when": {"rank": 1}, "fail": "oom"}, hang=True, ignore_sigterm=True, start_s=0.3)
        process = stub.start()
        delays = []
        for trial in range(10):
            ranks = wait_until(lambda trial=trial: len(found := stub.launches(None)[2 * trial :]) == 2 and found)
            while any(is_alive(rank["pid"]) for rank in ranks):
                time.sleep(0.005)
            delays.append(time.time() - float((stub.folder / "failed_at").read_text()))
        process.communicate()
        return delays


if __name__ == "__main__":
    for name in ("grid", "optuna"):
        gaps = seconds_between_trials(name)
        median = statistics.median(gaps)
        print(
            f"per trial, {name}: median {median:.3f} s, mean {statistics.fmean(gaps):.3f} s; "
            f"Paddle's pause alone is {PADDLE_PAUSE_S / median:.0f} times that"
        )
    delays = seconds_to_free()
    print(f"out-of-memory line to no process left: median {statistics.median(delays):.2f} s, most {max(delays):.2f} s")
