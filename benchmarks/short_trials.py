"""GPU-seconds with and without early stopping, on the stub trainer: 60 steps, a warm-up and 1% of wobble.

python benchmarks/short_trials.py
"""

from stub_runs import stub_job

totals = {}
for early_stop in (False, True):
    with stub_job() as stub:
        stub.write(early_stop=early_stop)
        stub.script(
            {"when": {"mp": 1}, "wobble": 0.05}, steps=60, step_s=0.2, warmup_steps=4, wobble=0.01, powers={"mbs": 0.3}
        )
        stub.run()
        trials = stub.trials()
        totals[early_stop] = sum(trial["outcome"]["duration_s"] * trial["num_gpus"] for trial in trials)
        best = stub.best()
        print(
            f"early_stop {early_stop}: {totals[early_stop]:.0f} GPU-s; winner mp {best['candidate']['mp_degree']}, "
            f"micro batch {best['candidate']['micro_batch_size']} at {best['metric']:.1f}; "
            f"ended: {[trial['outcome']['stopped'] for trial in trials]}"
        )
print(f"saved: {1 - totals[True] / totals[False]:.0%}")
