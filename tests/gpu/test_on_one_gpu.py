"""What only a GPU can show. None of this needs Ray, as it uses the node's own launcher and `Search`."""

import re
import sys
import time
from dataclasses import replace

import pytest

import raytuner
from raytuner import Candidate
from raytuner.build import JobParts
from raytuner.command.rendered import Command, Purpose
from raytuner.logs.formats import LogFormat
from raytuner.logs.verdict import judge
from raytuner.node.gpus import find_gpus, visible_devices
from raytuner.node.node_run import NodeRun, free_ports
from raytuner.node.orders import NodeOrders
from raytuner.node.ranks import Rendezvous
from raytuner.rehearse.injection import furthest_report, injected
from tests import launches
from tests.support import OBSERVED_TRAINER, ROOT, is_alive, wait_until

HOLD = """
import os, sys, time, torch
device = "cpu" if sys.argv[1] == "True" else "cuda"
torch.ones(1, device=device)
print("ready", os.getpid(), flush=True)
try:
    held = torch.ones(int(sys.argv[2]), dtype=torch.uint8, device=device)
    print("MiB", torch.cuda.max_memory_reserved() / 2**20 if device == "cuda" else held.nbytes / 2**20, flush=True)
except RuntimeError as error:
    print(f"{type(error).__name__}: {error}", flush=True)
time.sleep(600)
"""
WITH_A_PROCESS_GROUP = """
import runpy, sys, torch, torch.distributed as dist
on_gpu = torch.cuda.is_available()
dist.init_process_group("nccl" if on_gpu else "gloo")
dist.all_reduce(torch.ones(1, device="cuda" if on_gpu else "cpu"))
sys.path.insert(0, ".")
runpy.run_path("train.py", run_name="__main__")
"""
EXAMPLE = ROOT / "examples/llama"


class Launch:
    def __init__(self, command, folder, on_cpu, reading=LogFormat("tokens_per_second")):  # noqa: B008
        command = replace(command, files=command.resolve(trial_dir=folder).files)
        orders, (port, other) = (
            NodeOrders(command, reading, str(folder), str(EXAMPLE), logical_gpus=on_cpu),
            free_ports(2),
        )
        self._run = NodeRun(orders, visible_devices()[:1] or ["0"], Rendezvous(["127.0.0.1"], port, [[other]]), 0)
        self._reading, self.output = reading, ""

    def until(self, condition):
        def poll():
            self.report = self._run.report(0.05)
            self.output += self.report.output[0].decode()
            return condition(self)

        try:
            wait_until(poll, 240)
        except BaseException:
            self.stop()
            raise
        return self

    def to_its_end(self):
        self.until(lambda _: self.report.exit_codes)
        self.stop()
        return self

    @property
    def outcome(self):
        return judge(self.report.findings, self.report.exit_codes, self._reading, None)

    def stop(self):
        self._run.stop()


def holding(size_bytes, folder, on_cpu):
    launch = Launch(Command([sys.executable, "-c", HOLD, str(on_cpu), str(size_bytes)], {}, {}), folder, on_cpu)
    return launch.until(lambda _: "ready" in launch.output)


def example_job(on_cpu, *flags, **keys):
    hidden, tokens, layers = (192, 128, 4) if on_cpu else (1024, 1024, 8)
    model = {"num_layers": layers, "hidden_size": hidden, "num_attention_heads": 8, "num_key_value_heads": 4}
    model |= {"intermediate_size": 3 * hidden, "vocab_size": 2048, "seq_length": tokens, "global_batch_size": 8}
    command = f"{sys.executable} train.py --layers {layers} --hidden-size {hidden} --heads 8 --kv-heads 4"
    command += f" --intermediate-size {3 * hidden} --vocab-size 2048 --seq-length {tokens} --steps 8"
    command += (
        " --global-batch-size {global_batch_size} --micro-batch-size {micro_batch_size} --recompute {use_recompute}"
    )
    command += " --sharding-degree {sharding_degree} --sharding-stage {sharding_stage}"
    job = {"command": " ".join([command, *flags]), "gpus_per_node": 1, "model_cfg": model | {"precision": "fp32"}}
    job |= {"gpu_name": None if on_cpu else find_gpus(visible_devices())[0].name, "warmup_steps": 2}
    job |= {"metric_cfg": {"name": "tokens_per_second", "OptimizationDirection": "Maximize"}}
    return raytuner.load_job(job | {"micro_batch_size": [1, 2, 8], "use_recompute": "auto"} | keys)


def trained(job, layout, folder, on_cpu):
    launch = Launch(JobParts(job).builder.render(layout), folder, on_cpu, JobParts(job).log_format).to_its_end()
    assert launch.outcome.status == "ok", launch.output
    return launch


def peak_tensor_mib(launch):
    return float(re.search(r"peak_tensor_mib: ([\d.]+)", launch.output)[1])


def test_the_sampled_peak_is_torchs_and_the_memory_is_freed_after_a_kill(tmp_path, on_cpu):
    launch = holding(2**30, tmp_path, on_cpu)
    launch.until(lambda _: "MiB" in launch.output and (launch.report.peak_memory_mib or 0) > 1024)
    time.sleep(0.5)
    launch.until(lambda _: True).stop()
    own_mib = float(re.search(r"MiB ([\d.]+)", launch.output)[1])
    print(f"sampled {launch.report.peak_memory_mib} MiB, of which torch has {own_mib} MiB")
    # The rest is the CUDA context, or on the CPU the interpreter.
    assert own_mib <= launch.report.peak_memory_mib <= own_mib + 1500
    assert launch.report.memory_source == ("rss" if on_cpu else "nvml")
    assert not is_alive(int(re.search(r"ready (\d+)", launch.output)[1]))
    for gpu in [] if on_cpu else find_gpus(visible_devices()[:1]):
        wait_until(lambda gpu=gpu: gpu.used_mib() < launch.report.peak_memory_mib - own_mib, 5)


def test_a_real_out_of_memory_is_seen_while_the_trainer_still_hangs(tmp_path, on_cpu):
    launch = holding(2**50, tmp_path, on_cpu)
    launch.until(lambda _: launch.outcome.status == "oom").stop()
    assert launch.outcome.exhausted == ("host" if on_cpu else "gpu") and not launch.report.exit_codes


def test_the_example_trainer_runs_in_a_process_group(tmp_path, on_cpu):
    job = example_job(on_cpu)
    command = JobParts(job).builder.render(Candidate(micro_batch_size=8, use_recompute=False, global_batch_size=8))
    command = replace(command, argv=[sys.executable, "-c", WITH_A_PROCESS_GROUP, *command.argv[2:]])
    launch = Launch(command, tmp_path, on_cpu, JobParts(job).log_format).to_its_end()
    assert launch.outcome.status == "ok", launch.output


def test_the_search_ends_near_the_best_of_the_full_grid(tmp_path, on_cpu):
    search = raytuner.Search(job := example_job(on_cpu))
    speeds = {layout: trained(job, layout, tmp_path, on_cpu).outcome.metric for layout in search.candidates}
    tried = 0
    for layout in iter(search.ask, None):
        tried += 1
        search.tell(layout, metric=speeds[layout])
    print(f"{tried} of {len(speeds)} trials found {speeds[search.best] / max(speeds.values()):.3f} of the best")
    # On a busy CPU, the differences between micro batches are mostly noise.
    assert speeds[search.best] >= (0.7 if on_cpu else 0.95) * max(speeds.values())


@pytest.mark.parametrize("recomputes", [False, True])
def test_the_estimate_and_a_rehearsal_against_the_measured_peak(tmp_path, on_cpu, recomputes):
    layout = Candidate(micro_batch_size=8, use_recompute=recomputes, global_batch_size=8)
    real_mib = peak_tensor_mib(trained(example_job(on_cpu, "--report-memory"), layout, tmp_path, on_cpu))
    estimate_mib = raytuner.Search(job := example_job(on_cpu)).estimate(layout).memory_mib

    def rehearsed_mib(layout):
        command = injected(JobParts(job).builder.render(layout, Purpose.REHEARSAL), layout, 0, on_cpu)
        output = Launch(command, tmp_path, on_cpu).to_its_end().output
        assert furthest_report(output.encode()).steps == 5, output
        return furthest_report(output.encode()).peak_bytes / 2**20

    alone_mib = rehearsed_mib(layout)
    print(
        f"of {real_mib} MiB, the estimate is {estimate_mib / real_mib:.2f} and the rehearsal {alone_mib / real_mib:.2f}"
    )
    assert estimate_mib == pytest.approx(real_mib, rel=0.3) and alone_mib == pytest.approx(real_mib, rel=0.05)
    assert rehearsed_mib(replace(layout, sharding_degree=64, sharding_stage=3, global_batch_size=512)) < alone_mib


@pytest.mark.parametrize("ways", ["", "ddp", "by_hand", "compiled", "no_waiting"])
def test_the_observer_behind_the_fence(tmp_path, on_cpu, ways):
    """Under `no_waiting`, torch raises at any copy or read that waits for the GPU."""
    command = f"{sys.executable} {OBSERVED_TRAINER} --sleep_s 0.2 --ways {ways}"
    keys = {"isolation": "required", "cwd": str(EXAMPLE), "gpus_per_node": 1, "warmup_steps": 2}
    job = raytuner.load_job({"command": command, "model_cfg": {"num_layers": 2, "global_batch_size": 12}} | keys)
    outcome, output, (records,) = launches.launch(job, tmp_path / "trial", steps=10, on_cpu=on_cpu)
    print(outcome.observed)
    assert (outcome.status, outcome.steps, outcome.observed["samples_per_step"]) == ("ok", 10, 12), output
    assert 0.2 <= outcome.observed["step_time_s"] < 0.3 and bool(records[-1]["peak_bytes"]) != on_cpu
    losses = [float(each) for each in re.findall(r"loss (\S+)", output)]
    assert [each["loss"] for each in records[: len(losses)]] == pytest.approx(losses[:10], abs=1e-5)
