"""The examples, tuned on two CPU processes; then the exported command, pasted into a shell."""

import json
import shutil
import subprocess
import sys

from tests.support import ROOT, read_csv


def tune(folder, job, *settings):
    """Returns the history, each trial's output, and best.json."""
    example = shutil.copytree((ROOT / "examples" / job).parent, folder / "example")
    before = {path.name: path.read_bytes() for path in example.iterdir()}
    words = [sys.executable, "-m", "raytuner.run", example / job.rpartition("/")[2], "--cpu", "--out", folder / "out"]
    for setting in ("search_algo.name=grid", "early_stop=false", "remeasure=0", *settings):
        words += ["--set", setting]
    result = subprocess.run(words, capture_output=True, text=True, cwd=folder, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert {path.name: path.read_bytes() for path in example.iterdir()} == before
    assert not [*folder.glob("out/trials/**/checkpoint-*")]
    history = sorted(read_csv(folder / "out/history.csv"), key=lambda row: int(row["job_id"]))
    assert {row["status"] for row in history} == {"ok"}, result.stdout
    logs = [next(folder.glob(f"out/trials/Job{row['job_id']}_*/workerlog.0")).read_text() for row in history]
    return history, logs, json.loads((folder / "out/best.json").read_text())


def stages(history):
    return [int(row["sharding_stage"]) if row["sharding_degree"] == "2" else 0 for row in history]


def paste(best, before=""):
    line = f"{before} {best['shell_command']}"
    result = subprocess.run(["bash", "-c", line], cwd=best["cwd"], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


def test_deepspeed(tmp_path):
    history, logs, best = tune(tmp_path, "deepspeed/cpu.yaml", "micro_batch_size=2")
    assert sorted(stages(history)) == [0, 1, 2, 3]
    for stage, log in zip(stages(history), logs):
        assert f"trained with ZeRO stage {stage} and micro batch 2" in log
        assert log.count("CurrSamplesPerSec") == 20
    assert "--steps 100" in best["shell_command"]
    assert "trained with ZeRO stage" in paste(best, "DS_ACCELERATOR=cpu LOCAL_SIZE=2")


def test_the_trainer_with_ddp(tmp_path):
    history, logs, best = tune(tmp_path, "huggingface/ddp.yaml", "use_recompute=true")
    assert sorted(row["micro_batch_size"] for row in history) == ["1", "4"]
    for log in logs:
        assert "trained as DistributedDataParallel" in log
        assert f"'num_input_tokens_seen': {21 * 8 * 64}," in log
    paste(best)
    assert (tmp_path / "example/output/checkpoint-100").is_dir()


def test_the_trainer_with_deepspeed(tmp_path):
    history, logs, _ = tune(tmp_path, "huggingface/deepspeed.yaml")
    assert sorted(stages(history)) == [0, 1, 2, 3]
    for log in logs:
        assert "trained as DeepSpeedEngine" in log and f"'num_input_tokens_seen': {21 * 8 * 64}" in log


def test_the_trainer_under_accelerate(tmp_path):
    command = "accelerate launch --num_processes 8 train.py --output_dir output --use_cpu --ddp_backend gloo"
    _, (log,), _ = tune(
        tmp_path, "huggingface/ddp.yaml", f"command={command}", "use_recompute=false", "micro_batch_size=4"
    )
    assert log.count("trained as DistributedDataParallel") == 2


def test_a_framework_from_a_file_reaches_rays_workers(stub):
    (stub.folder / "mine.py").write_text(
        "from raytuner.frameworks import Framework, LogStyle\n"
        "class Stub(Framework):\n"
        "    axes = {'micro_batch_size': 'auto'}\n"
        "    log_style = LogStyle('tps')\n"
        "    def configure(self, call, layout):\n"
        "        call.set('--mbs', layout.micro_batch_size)\n"
    )
    stub.write(framework="mine.py:Stub", command=[*stub.command, "--mbs=9"], mp_degree=None, metric_cfg=None)
    stub.script(powers={"mbs": 1})
    stub.run()
    assert (stub.best()["metric"], stub.best()["command"][-2:]) == (200, ["--mbs", "2"])
