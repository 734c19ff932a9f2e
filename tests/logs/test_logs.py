import json

import pytest

import raytuner
from raytuner.cli import main
from raytuner.logs.follower import LogFollower
from raytuner.logs.formats import LogFormat
from raytuner.logs.verdict import judge_file
from tests.support import DATA

CASES = json.loads((DATA / "logs" / "expected.json").read_text())
REPORTED = json.loads((DATA / "logs-reported" / "expected.json").read_text())
STEPS = "".join(f"step {step} tps: 5\n" for step in range(4))


@pytest.fixture
def read(tmp_path):
    def read(text, metric="tps", exit_code=0, **options):
        (tmp_path / "log").write_text(text)
        return raytuner.read_log(tmp_path / "log", metric, exit_code, **options)

    return read


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["file"])
def test_sample_logs(case, capsys):
    path = DATA / "logs" / case["file"]
    reading = raytuner.read_log(path, metric=case["metric"], exit_code=case["exit_code"])
    assert (reading.status, reading.metric) == (case["status"], case["value"]), case["why"]
    assert (reading.cause is None) == (case["status"] == "ok")
    main(["check-log", str(path), "--metric", case["metric"]])
    assert f"status: {case['status']}\n" in capsys.readouterr().out


@pytest.mark.parametrize("case", REPORTED, ids=lambda case: case["file"])
def test_logs_shaped_after_public_reports(case):
    path = DATA / "logs-reported" / case["file"]
    reading = raytuner.read_log(path, case["metric"], case["exit_code"], framework=case.get("framework"))
    assert (reading.status, reading.metric) == (
        case["status"],
        case["value"] and pytest.approx(case["value"], rel=0.02),
    )
    assert case.get("cause_contains", "") in (reading.cause or "")
    assert reading.fault == case.get("fault", False)
    assert reading.exhausted == case.get("exhausted", "gpu" if case["status"] == "oom" else None)


@pytest.mark.parametrize(
    ("line", "label", "value"),
    [
        ("loss: 2.5 ips: 100", "ips", 100),
        ("loss 2.5 ips 100", "ips", 100),
        ("step 3 tokens/s 1200", "tokens/s", 1200),
        ("3.2 step/s 100 tokens/s", "step/s", 3.2),
        ("ips: 1,234.5, loss: 2", "ips", 1234.5),
        ("ips=5,loss=2", "ips", 5),
        ('{"step": 1, "ips": -1.5e+03}', "ips", -1500),
        ("{'ips': '1.234e+04'}", "ips", 12340),
        ("{'ips': np.float64(7.5)}", "ips", 7.5),
        ("throughput per GPU (TFLOP/s/GPU): 400.0 |", "throughput per GPU", 400),
        ("throughput per GPU (TFLOP/s/GPU): 400.0 |", "TFLOP/s/GPU", 400),
        ("tokens/s/gpu: 5 | tokens/s: 40", "tokens/s", 40),
        ("avg samples per second: 3 | samples per second: 4", "samples per second", 4),
        ("train/tps: 9", "tps", 9),
        ("memory: 12GB", "memory", 12),
        ("speed[tok/s]: 8", "speed[tok/s]", 8),
        ("speed(x): 8", r"speed\(x\)", 8),
        ("ips: 6", "ips:", 6),
        (" 10%|#  | 1/10 [00:04<00:36,  4.00s/it]", "it/s", 0.25),
        (" 10%|#  | 1/10 [00:04<00:36,  4.00it/s]", "s/it", 0.25),
        (" 10%|#  | 1/10 [00:04<00:36,  2.00s/batch]", "batch/s", 0.5),
        ("step 10 52000 tokens/s 35.2 TFLOPs 40 MFU", "tokens/s", 52000),
        ("speed: 52000 tokens/s 35.2% MFU", "tokens/s", 52000),
        ("loss 2.5 tokens/s 1200 lr 0.1", "tokens/s", 1200),
        ("val loss: 2.1 | tps: 100 (next eval step 200)", "tps", 100),
        ("[test.py:10] val: 2.1 tps: 100", "tps", 100),
        ("tps: 52_000", "tps", 52000),
        ("tps: 1\u202f052\u202f000.5", "tps", 1052000.5),
        ("52'000 tokens/s", "tokens/s", 52000),
        ("tps: 52 100 4", "tps", 52),
        ("tps: 1.5 k", "tps", 1500),
        ("12.5 K tokens/s", "tokens/s", 12500),
        ("throughput: 1.25 M tokens/s", "throughput", 1.25e6),
        ("tps: 100 k=4", "tps", 100),
        ("tps 100 K 4 M 8", "tps", 100),
        ("tps: 100 MFU: 40", "tps", 100),
        ("tps: 1,25 loss: 2,3", "tps", 1.25),
        ("tps: 10,20,30", "tps", 10),
        ("tps -> 7", "tps", 7),
        ("tps ........ 7", "tps", 7),
        ("tps: ~7", "tps", 7),
        ("tps: tensor([7.5], device='cuda:0')", "tps", 7.5),
        ("tps: [7, 8]", "tps", None),
        ("|    tps    | 7     |", "tps", 7),
        ("| 1200 tok/s | 35 |", "tok/s", 1200),
        ("| step | tps | loss |", "tps", None),
        ("step_time: 950ms", "step_time", 950),
        ("step_time: 950ms\nstep_time: 1.05s", "step_time", 1050),
        ("step_time: 2 sec\nstep_time: 1m5s", "step_time", 65),
        ("tps: 100\n[val] step 10 tps: 900\neval | tps: 900\neval/tps: 900", "tps", 100),
        ("50%|# | 5/10 [00:30<00:30, 2.00it/s]\n100%|#| 4/4 [00:01<00:00, 20.00it/s]", "it/s", 2),
        ("100%|#| 4/4 [00:01<00:00, 20.00it/s]\n50%|# | 5/10 [00:30<00:30, 2.00it/s]", "it/s", 2),
        ("Loading weights:  50%|# | 5/10 [00:04<00:04, 300.00it/s]", "it/s", None),
        ("step_time: 0.0", "step_time", None),
        ("skips: 3", "ips", None),
        ("ips2: 3", "ips", None),
        ("loss 2.5 ips nan", "ips", None),
        ("loss: 2.5 ips: N/A", "ips", None),
        ("ips: 10:30:00", "ips", None),
        ("ips: 1e999", "ips", None),
        ("validate step: 10  loss: 2  tps: 99", "tps", None),
    ],
)
def test_figures(read, line, label, value):
    assert read(line, label).metric == value


@pytest.mark.parametrize(
    ("text", "exit_code", "status"),
    [
        ("torch.OutOfMemoryError: HIP out of memory. Tried to allocate 2 GiB", 1, "oom"),
        ("RuntimeError: CUDA error: out of memory", 1, "oom"),
        ("RuntimeError: NPU out of memory. Tried to allocate", 1, "oom"),
        ("RuntimeError: cuDNN error: CUDNN_STATUS_ALLOC_FAILED", 1, "oom"),
        ("Memory_Allocation_Failure(EL0004): Failed to allocate memory\nRuntimeError: ACL stream failed", 1, "oom"),
        ("RuntimeError: [Rank:0] FATAL ERROR :: MODULE:PT_DEVMEM Allocation failed for size::1024", 1, "oom"),
        ("RuntimeError: Memory not enough: current free memory size[0]", 1, "oom"),
        ("RuntimeError: CUDA OOM at step 3", 1, "oom"),
        ("RuntimeError: DataLoader worker is killed by signal: Bus error. It is out of shared memory.", 1, "error"),
        ("  what():  std::bad_alloc", -6, "oom"),
        ("Traceback (most recent call last):\nMemoryError", 1, "oom"),
        ("slurmstepd: error: Detected 1 oom_kill event in StepId=1.0", 1, "oom"),
        ("RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed.", 1, "oom"),
        ("loading", 137, "oom"),
        ("loading", -11, "error"),
        ("If you see CUDA out of memory, lower the batch\n" + STEPS, 0, "ok"),
        ("WARNING: CUDA out of memory, retrying with a smaller batch\n" + STEPS, 0, "ok"),
        ("RuntimeError: CUDA out of memory.\n" + STEPS, 0, "ok"),
        (STEPS + "RuntimeError: CUDA out of memory.", 0, "oom"),
        ("    except torch.OutOfMemoryError:\nKeyError: 'x'", 1, "error"),
        ("KeyError: 'x'\n  exitcode  : -9 (pid: 4)", 1, "error"),
        (STEPS + "KeyError: 'x'", 1, "error"),
        ("Traceback (most recent call last):\nKeyError: 'x'", 0, "error"),
        (STEPS + "E0101 cuda_driver.cc:1] failed to allocate 71.2GiB from device: CUDA_ERROR_OUT_OF_MEMORY", 0, "ok"),
        (STEPS + "skip_errors: ['OutOfMemoryError']", 0, "ok"),
        (STEPS + "Set this to reduce CUDA out of memory errors", 0, "ok"),
        ("apex unavailable: ModuleNotFoundError: No module named 'apex'", -9, "oom"),
        ("", 0, "no_metric"),
    ],
)
def test_statuses(read, text, exit_code, status):
    assert read(text, exit_code=exit_code).status == status


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        ("error_nan_loss.log", "found NaN"),
        ("error_nccl_watchdog_timeout.log", "Watchdog caught"),
        ("error_crash_after_recovered_warning.log", "FileNotFoundError"),
        ("oom_paddle_resource_exhausted.log", "Out of memory error on GPU 5"),
    ],
)
def test_the_cause_is_the_root_and_not_the_launchers_summary(file, cause):
    metric = next(case["metric"] for case in CASES if case["file"] == file)
    assert cause in raytuner.read_log(DATA / "logs" / file, metric, exit_code=1).cause


def test_patterns_can_be_overridden(read):
    assert read("did 7 things", pattern=r"did (\d+)").metric == 7
    assert read("arena is full", exit_code=1).status == "error"
    assert read("arena is full", exit_code=1, oom_patterns=["arena is full"]).status == "oom"


def test_an_exception_that_is_only_mentioned_is_not_the_cause(read):
    text = "no apex: ImportError: apex\nTraceback (most recent call last):\nValueError: bad shape"
    assert read(text, exit_code=1).cause == "ValueError: bad shape"


def test_ranks_that_share_a_log_give_one_reading_per_step():
    follower = LogFollower(LogFormat("tps"), ranks=8)
    follower.feed(
        "".join(f"[rank{rank}] step {step} tps: {step}\n" for step in (1, 2, 3) for rank in range(8)).encode()
    )
    assert follower.findings().metric.recent == (1, 2, 3)


ABORT = "terminate called without an active exception\n"
TORCHRUN_REPORT = "E1225 12:03:50.056000 15883 api.py:1002] failed (exitcode: -6) local_rank: 0 (pid: 15886)\n"


@pytest.mark.parametrize(
    ("text", "exit_code", "is_retried"),
    [
        (STEPS + ABORT, -6, True),
        (STEPS + ABORT + TORCHRUN_REPORT, 1, True),
        (ABORT, -6, False),
        (STEPS + "ValueError: bad shape\n" + ABORT, -6, False),
        (STEPS + "terminate called after throwing an instance of 'c10::Error'\n", -6, False),
    ],
)
def test_only_an_unexplained_abort_after_training_is_not_the_layouts_fault(tmp_path, text, exit_code, is_retried):
    (tmp_path / "log").write_text(text)
    outcome = judge_file(tmp_path / "log", LogFormat("tps"), exit_code)
    assert (outcome.status, outcome.fault) == ("error", is_retried)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("line", ["tps: 12\n", "\x1b[31mstep: 1 \x1b[34mtps: 12\x1b[39m\r\n", "caf\xe9 | tps: 12 \n"])
@pytest.mark.parametrize("lines", [1, 5000])
def test_a_log_is_read_in_any_encoding(tmp_path, encoding, line, lines):
    (tmp_path / "log").write_bytes((line * lines).encode(encoding))
    reading = raytuner.read_log(tmp_path / "log", "tps")
    assert (reading.metric, reading.readings) == (12, lines)


def test_stray_bytes_leave_a_log_in_utf_8(tmp_path):
    (tmp_path / "log").write_bytes(b"\xff\x81\0\0\n" + "吞吐量: 12\n".encode())
    assert raytuner.read_log(tmp_path / "log", "吞吐量").metric == 12


@pytest.mark.parametrize(
    ("line", "label"),
    [
        ("{'loss': '2.1', 'train_tokens_per_second': '1958', 'eval_samples_per_second': 3}", "train_tokens_per_second"),
        (" 10%|#  | 2/20 [00:01<00:09, 1.92it/s]", "it/s"),
        ("step 3 | tokens/s/gpu 5,100 | 120 MB/s", "tokens/s/gpu"),
        ("CurrSamplesPerSec=31.5, logs in /data/samples/s", "CurrSamplesPerSec"),
    ],
)
def test_a_wrong_metric_name_is_answered_with_the_one_in_the_log(read, line, label):
    assert f"in the log, which does have {label!r}; last line" in read(f"{line}\ndone\n", "tokens_per_sec").cause


@pytest.mark.parametrize(
    "warning",
    [
        "NET/IB : mlx5_2:1 Got non-fatal async event: port error(10)",
        "NET/IB : Got async event : port error",
        "NET/IB : Unable to open device mlx5_3",
        "Call to ibv_open_device failed",
        "NET/OFI aws-ofi-nccl initialization failed",
        "NET/IB : Got completion from peer 10.0.0.2 with error 12, opcode 0, len 0, vendor err 129",
    ],
)
def test_a_warning_of_nccl_does_not_outrank_the_layouts_own_error(read, warning):
    log = f"n1:7:7 [0] NCCL WARN {warning}\nTraceback (most recent call last):\nValueError: 7 layers on 2 stages\n"
    assert (read(log, exit_code=1).cause, read(log, exit_code=1).fault) == ("ValueError: 7 layers on 2 stages", False)


def test_the_cause_after_nccls_last_error_is_kept(read):
    _, *lines = (DATA / "logs-reported/error_nccl_dev_shm_full.log").read_text().splitlines(keepends=True)
    assert "/dev/shm" in read("".join(lines), exit_code=1).cause
