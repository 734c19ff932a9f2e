"""Rehearsals without Ray, and the real gloo runs to hold them against."""

import json
import os
import re
import subprocess
import sys
import tempfile
from importlib.resources import files
from pathlib import Path

from raytuner.build import JobParts
from raytuner.command.rendered import Purpose
from raytuner.injected import install
from raytuner.node.node_run import free_ports
from raytuner.rehearse.injection import furthest_report, injected

# The CPU's allocator reports each call to a running profiler, which shares nothing with the rehearsal's own meter.
_PROFILED = """
import itertools, os, runpy, sys, torch
sys.argv = sys.argv[1:]
sys.path.insert(0, os.path.dirname(os.path.abspath(sys.argv[0])))
with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profiler:
    runpy.run_path(sys.argv[0], run_name="__main__")
events = sorted((e for e in profiler.kineto_results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns())
print("peak bytes", max(itertools.accumulate(e.nbytes() for e in events)))
"""

# For collectives in which gloo copies whole buffers, as NCCL does not. This counts the trainer's own tensors.
_METERED = f"""
import runpy, sys
meter = runpy.run_path({str(files("raytuner") / "injected/rehearsal_meters.py")!r})["CpuMeter"]()
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
print("peak bytes", meter.peak_bytes)
"""


def _start(job, command, folder, rank, ranks, port, in_front=()):
    folder.mkdir(exist_ok=True)
    command = command.resolve(trial_dir=folder, master_addr="127.0.0.1", master_port=port, node_rank=0)
    for name, text in command.files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "MASTER_PORT": port}
    env = os.environ | command.env | {name: str(value) for name, value in place.items()}
    env |= {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    if command.injected:
        install(python := Path(tempfile.mkdtemp(dir=folder), "python"))
        env |= {"RAYTUNER_INJECTED": json.dumps(command.injected | {"unset": []})}
        env |= {"PYTHONPATH": os.pathsep.join(filter(None, [str(python), env.get("PYTHONPATH")]))}
    words = [sys.executable, *in_front, *command.argv[1:]] if in_front else command.argv
    cwd = JobParts(job).builder.cwd
    return subprocess.Popen(words, cwd=cwd, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


def rehearsed(job, layout, folder, stage=0):
    """The rank's report, its exit code and its output."""
    command = injected(JobParts(job).builder.render(layout, Purpose.REHEARSAL), layout, stage, True)
    process = _start(job, command, folder / f"alone{stage}", 0, 1, free_ports(1)[0])
    output = process.communicate(timeout=600)[0]
    return furthest_report(output), process.returncode, output.decode()


def real_peaks_bytes(job, layout, folder, steps=3, counts_gloos_copies=True):
    """Of each rank. The job's command has to be `python SCRIPT ...`."""
    command, port = JobParts(job).builder.render(layout, steps=steps), free_ports(1)[0]
    meter = _PROFILED if counts_gloos_copies else _METERED
    ranks = [
        _start(job, command, folder / f"real{rank}", rank, layout.num_gpus, port, ["-c", meter])
        for rank in range(layout.num_gpus)
    ]
    try:
        outputs = [rank.communicate(timeout=600)[0].decode() for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert all("peak bytes" in output for output in outputs), outputs
    return [int(re.search(r"peak bytes (\d+)", output)[1]) for output in outputs]
