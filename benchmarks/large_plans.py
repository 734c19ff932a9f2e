"""The time and memory of whole plans, from the ready-made jobs to one with every axis auto on 16,384 GPUs.

python benchmarks/large_plans.py
"""

import os
import re
import subprocess
import sys
import time

from raytuner.core.axis_table import AXIS_BY_NAME

EVERYTHING = [word for axis in AXIS_BY_NAME for word in ("--set", f"{axis}=auto")]
EVERYTHING += ["--set", "nodes=2048", "--set", "model_cfg.global_batch_size=16384", "--set", "enable_pp_prune=false"]
WITH_SETTINGS = ["--set", "settings=auto", "--set", "allow_numerics=[fp8,bf16_gradients]"]
# The packages of a script that is elsewhere are unknown, so no setting is left out for want of one.
WITH_SETTINGS += ["--", "bash", "train.sh"]
PLANS = {
    **{
        name: [name] for name in ("llama3-70b-64gpu", "llama3-405b-1024gpu", "qwen3-235b-256gpu", "deepseek-v3-1024gpu")
    },
    "DeepSeek-V3 on 16,384 GPUs, all auto": ["deepseek-v3-1024gpu", *EVERYTHING],
    "the same with every setting": ["deepseek-v3-1024gpu", *EVERYTHING, *WITH_SETTINGS],
    "the same with no framework": ["deepseek-v3-1024gpu", *EVERYTHING, "--set", "framework=null"]
    + ["--set", "uneven_pipeline=false", "--set", "model_cfg.num_layers=64"],
}


def plan_once(words: list[str]) -> tuple[float, float, str]:
    """Seconds, peak MB, and the number of candidates."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "raytuner", "plan", *words]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, words
    return time.perf_counter() - start, usage.ru_maxrss / 1024, re.search(r"([\d,]+) valid", output)[1]


for name, words in PLANS.items():
    seconds, megabytes, candidates = sorted(plan_once(words) for _ in range(3))[1]
    print(f"{name:40} {candidates:>8} candidates  {seconds:4.1f} s  {megabytes:4.0f} MB", flush=True)
