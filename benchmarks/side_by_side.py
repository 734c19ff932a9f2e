"""Sixteen one-GPU trials of a stub that sleeps for 8 s, one at a time and four at a time.

python benchmarks/side_by_side.py
"""

import time

from stub_runs import stub_job

seconds = {}
for cap in (1, 4):
    with stub_job() as stub:
        axis = {"custom_search_dim": {"n": list(range(1, 17))}, "micro_batch_size": 1}
        stub.write(command=[*stub.command, "--n", "{n}"], gpus_per_node=1, max_concurrent_trials=cap, **axis)
        stub.script(start_s=8, powers={"n": 1})
        started = time.monotonic()
        stub.run()
        seconds[cap] = time.monotonic() - started
        print(f"{cap} at a time: {seconds[cap]:.1f} s for {len(stub.trials())} trials, with Ray's start")
print(f"{seconds[1] / seconds[4]:.2f} times faster")
