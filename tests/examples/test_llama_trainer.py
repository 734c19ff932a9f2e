"""The example trainer computes the same model under every layout, and each layout saves what it should.

Starting torch dominates the cost, so this file doubles as a worker that runs many layouts in one launch.
"""

import json
import os
import re
import runpy
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

EXAMPLE_DIR = Path(__file__).resolve().parents[2] / "examples" / "llama"
TRAIN = str(EXAMPLE_DIR / "train.py")
TIMEOUT_S = 300
MODEL = (
    "--layers 8 --hidden-size 32 --heads 8 --kv-heads 4 --intermediate-size 64 --vocab-size 64"
    " --seq-length 16 --global-batch-size 8 --micro-batch-size 2 --steps 3"
)
LAYOUTS = [
    "--dp 4",
    "--dp 4 --micro-batch-size 1",
    "--mp 4 --micro-batch-size 8",
    "--pp 4 --micro-batch-size 1",
    "--pp 4 --vpp 2",
    "--pp 4 --vpp 2 --micro-batch-size 1",
    "--sharding-degree 4 --sharding-stage 1 --micro-batch-size 1",
    "--sharding-degree 4 --sharding-stage 2 --micro-batch-size 1",
    "--sharding-degree 4 --sharding-stage 3 --micro-batch-size 1",
    "--dp 2 --mp 2 --recompute true --recompute-granularity core_attn",
    "--dp 2 --pp 2 --sharding-stage 3 --recompute False --recompute-granularity None",
    "--dp 2 --pp 2 --vpp 4 --micro-batch-size 1",
    "--dp 2 --sharding-degree 2 --sharding-stage 1",
    "--dp 2 --sharding-degree 2 --sharding-stage 2 --recompute True --recompute-granularity full_attn",
    "--dp 2 --sharding-degree 2 --sharding-stage 3 --recompute TRUE --recompute-granularity full",
    "--mp 2 --pp 2 --recompute true --recompute-granularity full_attn",
    "--mp 2 --pp 2 --vpp 2 --recompute true --recompute-granularity full",
    "--mp 2 --sharding-degree 2 --sharding-stage 1",
    "--mp 2 --sharding-degree 2 --sharding-stage 2",
    "--mp 2 --sharding-degree 2 --sharding-stage 3 --recompute true --recompute-granularity full_attn",
    "--pp 2 --vpp 2 --sharding-degree 2 --sharding-stage 1",
]
# Each series goes from the most memory to the least.
MEMORY_SERIES = {
    "sharding": ["--dp 4", *(f"--sharding-degree 4 --sharding-stage {stage}" for stage in (1, 2, 3))],
    "recompute": [
        "--dp 4",
        *(f"--dp 4 --recompute true --recompute-granularity {part}" for part in ("full_attn", "full")),
    ],
    "micro batch": ["--dp 4", "--dp 4 --micro-batch-size 1"],
    "mp": ["--dp 4", "--dp 2 --mp 2"],
    "pp": ["--dp 4", "--dp 2 --pp 2"],
}
ESTIMATED_SHAPE = {"num_layers": 8, "hidden_size": 64, "num_attention_heads": 8, "num_key_value_heads": 4}
ESTIMATED_SHAPE |= {"intermediate_size": 160, "vocab_size": 256, "seq_length": 32, "precision": "fp32"}
ESTIMATED_MODEL = "--hidden-size 64 --intermediate-size 160 --vocab-size 256 --seq-length 32 --global-batch-size 16"
# The first three calibrate the estimate; the others have features that it has then not seen.
ESTIMATED_LAYOUTS = {
    "--dp 4 --micro-batch-size 4": {"dp_degree": 4, "micro_batch_size": 4},
    "--dp 4 --micro-batch-size 1": {"dp_degree": 4, "micro_batch_size": 1},
    "--dp 2 --mp 2": {"dp_degree": 2, "mp_degree": 2},
    "--pp 4": {"pp_degree": 4},
    "--pp 4 --vpp 2": {"pp_degree": 4, "vpp_degree": 2},
    "--sharding-degree 4 --sharding-stage 2": {"sharding_degree": 4, "sharding_stage": 2},
    "--sharding-degree 4 --sharding-stage 3": {"sharding_degree": 4, "sharding_stage": 3},
    **{
        f"--dp 4 --recompute true --recompute-granularity {part}": {
            "dp_degree": 4,
            "use_recompute": True,
            "recompute_granularity": part,
        }
        for part in ("full", "full_attn")
    },
}
STEP_LINE = re.compile(r"step (\d+) \| loss: (\d+\.\d{6}) \| step_time_s: [\d.]+ \| tokens_per_second: [\d.]+")


def launch(script, flags, world_size=1):
    """Run one process per rank on the CPU and return how each ended."""
    rank_variables = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
    env = {name: value for name, value in os.environ.items() if name not in rank_variables}
    env.update(CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo", PYTHONPATH=str(EXAMPLE_DIR))
    if world_size > 1:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        env.update(WORLD_SIZE=str(world_size), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))

    command = [sys.executable, script, *flags.split()]
    with ExitStack() as stack:
        started = []
        for rank in range(world_size):
            if world_size > 1:
                env.update(RANK=str(rank), LOCAL_RANK=str(rank))
            # Files, because a rank blocked on a full pipe would stall the others.
            stdout, stderr = (stack.enter_context(tempfile.TemporaryFile("w+")) for _ in range(2))
            process = stack.enter_context(subprocess.Popen(command, env=env, stdout=stdout, stderr=stderr))
            stack.callback(process.kill)
            started.append((process, stdout, stderr))
        results = []
        for process, stdout, stderr in started:
            status = process.wait(TIMEOUT_S)
            stdout.seek(0)
            stderr.seek(0)
            results.append(subprocess.CompletedProcess(command, status, stdout.read(), stderr.read()))
        return results


def assert_succeeded(ranks):
    assert all(rank.returncode == 0 for rank in ranks), "\n".join(rank.stderr for rank in ranks)


def printed_losses(stdout):
    return [float(loss) for _, loss in STEP_LINE.findall(stdout)]


def run_layouts_as_worker():
    from config import parse_config
    from memory import measure_peak
    from mesh import Mesh, process_group
    from trainer import train

    report = {"losses": {}, "peak_mib": {}}
    with process_group() as device:
        for layout in LAYOUTS:
            config = parse_config(f"{MODEL} {layout}".split(), world_size=4)
            report["losses"][layout] = [loss for loss, _ in train(config, Mesh(config, device))]
        report["slow_imports"] = sorted({"torch._dynamo", "sympy"} & sys.modules.keys())
        estimated = [f"{ESTIMATED_MODEL} {layout}" for layout in ESTIMATED_LAYOUTS]
        for layout in sorted({layout for series in MEMORY_SERIES.values() for layout in series}) + estimated:
            config = parse_config(f"{MODEL} {layout} --steps 1".split(), world_size=4)
            mesh = Mesh(config, device)
            with measure_peak(device) as peak:
                list(train(config, mesh))
            report["peak_mib"][layout] = peak.mib
    print(json.dumps(report))


@pytest.fixture(scope="module")
def single_process_losses():
    ranks = launch(TRAIN, f"{MODEL} --micro-batch-size 8")
    assert_succeeded(ranks)
    losses = printed_losses(ranks[0].stdout)
    assert len(losses) == 3
    return losses


@pytest.fixture(scope="module")
def rank_reports():
    ranks = launch(__file__, "", world_size=4)
    assert_succeeded(ranks)
    return [json.loads(rank.stdout) for rank in ranks]


def test_the_loss_falls(single_process_losses):
    assert single_process_losses[-1] < single_process_losses[0]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.slow
def test_layout_matches_a_single_process(layout, rank_reports, single_process_losses):
    for report in rank_reports:
        assert report["losses"][layout] == pytest.approx(single_process_losses, abs=3e-6)


@pytest.mark.parametrize("series", MEMORY_SERIES)
@pytest.mark.slow
def test_layout_saves_memory(series, rank_reports):
    peaks_mib = [max(report["peak_mib"][layout] for report in rank_reports) for layout in MEMORY_SERIES[series]]
    for index in range(1, len(peaks_mib)):
        assert 0 < peaks_mib[index] < 0.97 * peaks_mib[index - 1]


@pytest.mark.slow
def test_the_memory_estimate_matches_the_real_tensors(rank_reports):
    import raytuner

    model = ESTIMATED_SHAPE | {"global_batch_size": 16}
    search = raytuner.Search(raytuner.load_job({"model_cfg": model, "gpus_per_node": 4, "dp_degree": 4}))
    cases = [
        (
            {"micro_batch_size": 2} | axes,
            max(report["peak_mib"][f"{ESTIMATED_MODEL} {flags}"] for report in rank_reports),
        )
        for flags, axes in ESTIMATED_LAYOUTS.items()
    ]
    blind = [search.estimate(axes).memory_mib / peak_mib for axes, peak_mib in cases]
    for axes, peak_mib in cases[:3]:
        search.tell(axes, "ok", 1.0, peak_mib)
    calibrated = [search.estimate(axes).memory_mib / peak_mib for axes, peak_mib in cases[3:]]
    print("estimate over measured:", [f"{ratio:.2f}" for ratio in blind], [f"{ratio:.2f}" for ratio in calibrated])
    assert all(0.7 < ratio < 1.1 for ratio in blind)
    assert all(0.88 < ratio < 1.12 for ratio in calibrated)


def test_training_avoids_slow_imports(rank_reports):
    assert rank_reports[0]["slow_imports"] == []


def test_one_rank_prints_steps_and_every_rank_its_memory(single_process_losses):
    ranks = launch(TRAIN, f"{MODEL} --pp 8 --pp 2 --report-memory --memory-cap-mib 256", world_size=2)
    assert_succeeded(ranks)
    assert [step for step, _ in STEP_LINE.findall(ranks[0].stdout)] == ["1", "2", "3"]
    assert printed_losses(ranks[0].stdout) == pytest.approx(single_process_losses, abs=3e-6)
    assert printed_losses(ranks[1].stdout) == []
    for index, rank in enumerate(ranks):
        assert re.fullmatch(rf"rank {index} peak_tensor_mib: [\d.]+", rank.stdout.splitlines()[-1])


@pytest.mark.slow
def test_the_memory_cap_fails_only_the_layout_that_is_too_large():
    flags = f"{MODEL} --intermediate-size 4096 --seq-length 128 --steps 1 --memory-cap-mib 200"
    (too_large,) = launch(TRAIN, f"{flags} --micro-batch-size 8")
    assert too_large.returncode != 0
    assert "DefaultCPUAllocator: can't allocate memory" in too_large.stderr
    assert_succeeded(launch(TRAIN, f"{flags} --micro-batch-size 1"))


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--dp 2", "world size is 4"),
        ("--dp 0", "positive integer"),
        ("--dp 4 --recompute maybe", "--recompute"),
        ("--dp 4 --micro-batch-size 4", "global batch size (8)"),
        ("--dp 4 --hidden-size 24", "hidden size (24)"),
        ("--dp 4 --kv-heads 3", "multiple of kv heads (3)"),
        ("--dp 4 --vpp 2", "needs pp > 1"),
        ("--mp 4 --kv-heads 2", "kv heads (2)"),
        ("--mp 4 --vocab-size 66", "vocab size (66)"),
        ("--mp 4 --intermediate-size 66", "intermediate size (66)"),
        ("--pp 4 --vpp 3", "layers (8)"),
        ("--pp 4 --micro-batch-size 4", "fewer micro-batches"),
        ("--pp 4 --vpp 2 --global-batch-size 12", "multiple of pp (4)"),
        ("--pp 2 --sharding-degree 2 --sharding-stage 2", "stage 2 cannot"),
        ("--pp 2 --sharding-degree 2 --sharding-stage 3", "stage 3 cannot"),
        ("--sharding-degree 4 --sharding-stage 4", "1, 2 or 3"),
    ],
)
def test_refusal_is_one_line(flags, reason):
    command = [sys.executable, TRAIN, *f"{MODEL} {flags}".split()]
    env = {**os.environ, "WORLD_SIZE": "4"}
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=TIMEOUT_S, check=False)
    assert result.returncode != 0
    (line,) = result.stderr.splitlines()
    assert reason in line


@pytest.mark.parametrize("pp", [2, 3, 4, 8])
@pytest.mark.parametrize("vpp", [1, 2, 3])
@pytest.mark.parametrize("groups", [1, 2, 5])
def test_the_schedule_completes_when_every_send_blocks(pp, vpp, groups):
    """gloo is more forgiving than NCCL, so a passing CPU run does not show this."""
    module = runpy.run_path(str(EXAMPLE_DIR / "schedule.py"))
    queues = [
        [
            set(action.producers)
            for action in module["build_schedule"](rank, pp, vpp, groups * pp)
            if isinstance(action, module["Exchange"])
        ]
        for rank in range(pp)
    ]
    while any(queues):
        posted = [transfer for queue in queues if queue for transfer in queue[0]]
        matched = {transfer for transfer in posted if posted.count(transfer) == 2}
        assert matched, "deadlock"
        for queue in filter(None, queues):
            queue[0] -= matched
            if not queue[0]:
                queue.pop(0)


if __name__ == "__main__":
    run_layouts_as_worker()
