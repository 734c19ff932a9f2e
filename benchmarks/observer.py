"""What the observer costs, and how far its step time is from each trainer's own.

python benchmarks/observer.py   (after `make test-frameworks`, which installs the trainers)
"""

import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import raytuner
from tests.frameworks.real.observed_runs import RUNS, observed
from tests.launches import launch

STEP_S, MICRO_BATCHES, ROUNDS = 0.2, 8, 3
# The model is so small that nearly all of the difference between two runs is the observer's.
LOOP = f"""
import statistics, sys, time, torch
torch.set_num_threads(1)
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.01) if sys.argv[1] == "torch" else None
batches, times_s = iter(torch.utils.data.DataLoader(torch.randn(20000, 4))), []
for step in range(2000):
    start = time.perf_counter()
    for _ in range({MICRO_BATCHES}):
        model(next(batches)).square().mean().backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step() if optimizer else [each.data.sub_(0.01 * each.grad) for each in model.parameters()]
    model.zero_grad()
    times_s.append(time.perf_counter() - start)
print(statistics.fmean(times_s[100:]))
"""


def step_s(optimizer: str, is_observed: bool, folder: Path) -> float:
    (folder / "loop.py").write_text(LOOP)
    keys = {
        "command": [sys.executable, str(folder / "loop.py"), optimizer],
        "model_cfg": {"num_layers": 1, "global_batch_size": 8},
    }
    job = raytuner.load_job(keys | {"gpus_per_node": 1, "observe": is_observed, "early_stop": False})
    return float(launch(job, folder / "trial").output.split()[-1])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        for optimizer in ("torch", "hand-written"):
            pairs = [[step_s(optimizer, is_on, Path(name)) for is_on in (True, False)] for _ in range(ROUNDS)]
            cost_s = statistics.median(on - off for on, off in pairs)
            print(f"{optimizer} optimizer: {cost_s * 1000:.2f} ms a step, or {cost_s / STEP_S:.2%} of {STEP_S} s")
        for trainer, run in RUNS.items():
            seen, logged_s = observed(run, Path(name, trainer))
            difference = seen["step_time_s"] / logged_s - 1
            print(f"{trainer}: its log has {logged_s * 1000:.1f} ms a step, and the observer {difference:+.1%}")
