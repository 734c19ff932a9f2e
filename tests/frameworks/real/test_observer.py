"""The observer on real trainers, behind the fence."""

import pytest

from tests.frameworks.real.observed_runs import RUNS, STEPS, observed


@pytest.mark.parametrize("name", RUNS)
def test_it_sees_the_steps_that_the_trainer_logs(tmp_path, name):
    seen, logged_s = observed(run := RUNS[name], tmp_path)
    assert STEPS <= seen["steps"] <= 50 and seen["micro_batches"] == run.micro_batches and 0 < seen["loss"] < 10
    assert seen["samples_per_step"] == (run.layout.global_batch_size if run.has_loader else None)
    assert seen["grad_norm"] or name not in ("DDP", "FSDP2", "Trainer")
    # benchmarks/observer.py compares the two times.
    assert seen["step_time_s"] > 0 and logged_s > 0
