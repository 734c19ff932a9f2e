"""Live runs of the default search, through Ray, on a stub trainer that misbehaves in one way at a time.

python benchmarks/misbehaving_runs.py [CASE...]
"""

import json
import sys

from stub_runs import stub_job

from tests.misbehaving_trainer import CASES, job_keys

right = 0
for case in (cases := sys.argv[1:] or [*CASES]):
    with stub_job() as stub:
        stub.path.write_text(json.dumps(job_keys(case)))
        stub.run()
        best, trials = stub.best(), stub.trials()
        winner, expected = best["candidate"]["micro_batch_size"], CASES[case][0]
        right += winner == expected
        print(
            f"{case:16} {'right' if winner == expected else 'WRONG'}: micro batch {winner}, {len(trials)} trials, "
            f"{sum(trial['outcome']['steps'] for trial in trials):3} steps, {len(best['warnings'])} warnings",
            flush=True,
        )
print(f"{right} of {len(cases)} right")
