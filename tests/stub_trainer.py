"""A stub trainer for tests. It trains nothing: a JSON script says how each layout behaves.

    stub_trainer.py SCRIPT.json [--axis value]...

The script's keys are the default behaviour. Each entry of its "cases" whose "when" matches the flags, and the
"rank" and "attempt" if given, is laid over them. Every process logs its start to launches.jsonl beside the script.
"""

import json
import os
import re
import signal
import sys
import time
from pathlib import Path

LOGGED_VARIABLES = r"OMP_NUM_THREADS|^(HOME$|RAY_ENABLE|STUB_|CUDA_|MASTER_|PET_|PADDLE_|FLAGS_)|RANK$|WORLD_SIZE$"
LINES = {
    "oom": "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.",
    "host_oom": "RuntimeError: DefaultCPUAllocator: can't allocate memory: you tried to allocate 99 bytes.",
    "crash": "ValueError: the stub was told to crash",
    "port": "torch.distributed.DistNetworkError: EADDRINUSE, message: address already in use",
}


def log_launch(folder, flags, rank):
    log = folder / "launches.jsonl"
    earlier = [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []
    files = {word: Path(word).read_text() for word in sys.argv[2:] if word.endswith((".json", ".yaml"))}
    entry = {"flags": flags, "rank": rank, "pid": os.getpid(), "at": time.time(), "argv": sys.argv[2:]}
    env = {name: value for name, value in os.environ.items() if re.search(LOGGED_VARIABLES, name)}
    entry |= {"env": env, "nice": os.nice(0), "cwd": str(Path.cwd()), "files": files}
    with log.open("a") as file:
        file.write(json.dumps(entry) + "\n")
    return 1 + sum(launch["flags"] == flags and launch["rank"] == rank for launch in earlier)


def daemonise(folder):
    if os.fork() == 0:
        os.setsid()
        if os.fork() == 0:
            (folder / f"daemon-{os.getpid()}").touch()
            time.sleep(600)
        os._exit(0)


def main():
    script = Path(sys.argv[1])
    flags = {flag[2:]: value for flag, value in zip(sys.argv[2:], sys.argv[3:]) if flag.startswith("--")}
    rank = int(os.environ.get("RANK", os.environ.get("NODE_RANK", 0)))
    facts = flags | {"rank": rank, "attempt": log_launch(script.parent, flags, rank)}
    act = json.loads(script.read_text())
    for case in act.get("cases", []):
        if all(str(facts.get(key)) == str(value) for key, value in case["when"].items()):
            act = act | case
    if act.get("ignore_sigterm"):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if act.get("daemon"):
        daemonise(script.parent)
    time.sleep(act.get("start_s", 0))
    for _ in range(act.get("flood_mib", 0)):
        sys.stdout.write(("x" * 127 + act.get("flood_end", "\n")) * 8192)
    speed = act.get("speed", 100.0)
    for flag, power in act.get("powers", {}).items():
        speed *= float(flags[flag]) ** power
    for step in range(act.get("steps", 3)):
        time.sleep(act.get("step_s", 0))
        wobble = 1 + act.get("wobble", 0) * (step * 7 % 5 - 2) / 2
        warm = min(1, (step + 1) / act.get("warmup_steps", 1))
        if rank == act.get("reporting_rank", 0):
            print(
                f"\nstep {step} | {act.get('label', 'tps')}: {speed * wobble * warm} | step_time: 2",
                flush=True,
            )
    if problem := act.get("fail"):
        (script.parent / "failed_at").write_text(str(time.time()))
        print(f"Traceback (most recent call last):\n{LINES.get(problem, problem)}", flush=True)
    if act.get("hang"):
        time.sleep(600)
    sys.exit(1 if problem else 0)


if __name__ == "__main__":
    main()
