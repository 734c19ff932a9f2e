"""Kills the driver at seeded random moments, resuming after each, and counts what was lost, repeated or left behind.

python benchmarks/soak.py [KILLS]
"""

import contextlib
import json
import os
import random
import signal
import sys
import time
from collections import Counter

from stub_runs import stub_job

from tests.support import wait_until


def recorded(stub) -> list[int]:
    found = []
    with contextlib.suppress(FileNotFoundError):
        for line in (stub.out / "journal.jsonl").read_text().splitlines():
            with contextlib.suppress(ValueError, KeyError):
                found.append(json.loads(line)["candidate"]["n"])
    return found


def main(kills: int) -> None:
    chance, counts, trials = random.Random(0), Counter(), 8 * kills
    with stub_job() as stub:
        axis = {"custom_search_dim": {"n": list(range(1, trials + 1))}, "mp_degree": 2, "micro_batch_size": 1}
        stub.write(command=[*stub.command, "--n", "{n}"], task_limit=trials, **axis)
        stub.script(powers={"n": 1})
        for kill in range(kills):
            before, launched = recorded(stub), len(stub.launches())
            search = stub.start(start_new_session=True)
            # One kill in five comes during start-up; the others fall among the trials.
            if kill % 5:
                wait_until(lambda n=launched, run=search: len(stub.launches()) > n or run.poll() is not None)
                assert search.poll() is None, f"the search ended before kill {kill}: {search.communicate()}"
            time.sleep(chance.uniform(0, 1.2 if kill % 5 else 8))
            os.killpg(search.pid, chance.choice([signal.SIGINT, signal.SIGTERM, signal.SIGKILL]))
            stdout, _ = search.communicate(timeout=60)
            counts[f"exit {search.returncode}"] += 1
            try:
                wait_until(lambda: not stub.processes(), limit_s=10)
            except AssertionError:
                counts["leaked"] += len(stub.processes())
            after = recorded(stub)
            shown = stdout.count(" ok: ")
            counts["lost"] += len(set(before) - set(after)) + max(shown - (len(after) - len(before)), 0)
            counts["repeated"] += sum(int(launch["flags"]["n"]) in before for launch in stub.launches()[launched:])
        stub.run()
        final = recorded(stub)
        counts["lost"] += trials - len(set(final))
        counts["repeated"] += len(final) - len(set(final))
        print(f"{kills} kills, {trials} results: {counts['lost']} lost, {counts['repeated']} repeated, ", end="")
        print(f"{counts['leaked']} processes left; {len(stub.launches()) - trials} trials were cut off and run again")
        print({name: count for name, count in counts.items() if name.startswith("exit")})


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 50)
