"""`init --run-script`, on scripts that are shaped like those that trainers ship."""

import sys
from types import SimpleNamespace

import psutil
import pytest

from raytuner.cli import main
from raytuner.init import script_run
from raytuner.node import isolation
from tests.launches import launch
from tests.support import make_job

MODEL = "--num-layers 8 --hidden-size 512 --num-attention-heads 8 --seq-length 256 --micro-batch-size 1"


def script(folder, text):
    (folder / "train.sh").write_text(f"#!/bin/bash\n{text}\n")


@pytest.fixture(autouse=True)
def nothing_is_left(folder):
    yield
    assert not [p for p in psutil.process_iter(["cwd"]) if p.info["cwd"] == str(folder) and p != psutil.Process()]


def test_the_command_its_variables_and_its_folder_are_learned_and_the_script_goes_no_further(init, folder):
    (folder / "code").mkdir()
    script(
        folder,
        "export NCCL_DEBUG=WARN HF_TOKEN=hf_secret MASTER_PORT=1\ncd code\n"
        "GPUS=$(python -c 'print(2 * 2)')\npython tools/preprocess_data.py && touch ../prepared\n"
        f'ARGS=({MODEL} --global-batch-size $((GPUS * 4)) --save "$1")\n'
        'torchrun --nproc_per_node $GPUS pretrain_gpt.py "${ARGS[@]}" 2>&1 | tee log\ntouch ../after',
    )
    job = init("--run-script", "--", "bash", "train.sh", "my checkpoints")
    assert (
        job.command[:4] == ("torchrun", "--nproc_per_node", "4", "pretrain_gpt.py")
        and job.command[-1] == "my checkpoints"
    )
    assert (job.framework, job.gpus_per_node, job.model_cfg.global_batch_size) == ("megatron", 4, 16)
    assert (job.env, job.cwd) == ({"NCCL_DEBUG": "WARN"}, str(folder / "code"))
    assert "HF_TOKEN is a secret" in init.output.err and "preprocess_data.py` was not run" in init.output.err
    assert not any((folder / name).exists() for name in ("prepared", "code/log", "after"))


@pytest.mark.parametrize(
    "line",
    [
        "srun --label python pretrain_gpt.py $ARGS",
        'srun bash -c "torchrun --nnodes $SLURM_NNODES --nproc_per_node $SLURM_GPUS_ON_NODE pretrain_gpt.py $ARGS"',
    ],
)
def test_an_sbatch_script(init, folder, line):
    directives = "#SBATCH --nodes=2\n#SBATCH --gres=gpu:4  # per node\n"
    head = (
        'head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -1)\n[ "$(srun -w $head echo up)" = up ] || exit 1'
    )
    script(folder, f'{directives}{head}\nARGS="{MODEL}"\n{line}')
    job = init("--run-script", "--", "sbatch", "-J", "mine", "train.sh")
    assert (job.nodes, job.gpus_per_node, job.model_cfg.global_batch_size) == (2, 4, 8)
    assert job.command[0] in ("python", "torchrun")


def test_a_launcher_that_is_called_by_its_path_is_stopped_too(init, folder):
    (folder / "torchrun").write_text(f"#!{sys.executable}\nimport time\ntime.sleep(3)\nopen('trained', 'w')\n")
    (folder / "torchrun").chmod(0o700)
    script(folder, f"nohup $PWD/torchrun --nproc_per_node 2 pretrain_gpt.py {MODEL} &")
    assert init("--run-script", "--", "./train.sh").command[0] == str(folder / "torchrun")
    assert not (folder / "trained").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("echo no data; exit 3", "ended with code 3 without starting a training. Its last lines:\nno data"),
        ("ssh other torchrun t.py", "through ssh"),
        ("export A=1\r\ntorchrun t.py \\\r\n --lr 1\r", "Windows (CRLF) line ends"),
    ],
)
def test_a_script_that_cannot_be_followed(folder, capsys, text, message):
    script(folder, text)
    assert main(["init", "--run-script", "--", "train.sh"]) == 2
    assert message in capsys.readouterr().err


def test_a_config_that_the_script_removes_again_is_kept_beside_the_job(init, folder):
    script(
        folder,
        "CONFIG=$(mktemp --suffix .json)\ntrap 'rm -f $CONFIG' EXIT\n"
        """echo '{"zero_optimization": {"stage": 3}}' > $CONFIG\n"""
        "torchrun --nproc_per_node 2 train.py --model_name_or_path llama --deepspeed $CONFIG",
    )
    job = init("--run-script", "--", "bash", "train.sh")
    assert [job.command[-1]] == [str(path) for path in (folder / "job-files").iterdir()]
    assert job.current_layout["sharding_stage"] == 3


def test_the_script_changes_nothing_and_its_secrets_stay_out_of_the_job(init, folder, monkeypatch):
    for name in ("last", "train.log", "data.txt"):
        (folder / name).write_text("mine")
    script(
        folder,
        "export HF_TOKEN=made-up-1111 https_proxy=http://me:made-up-2222@proxy.invalid\n"
        f"rm last; : > {folder}/data.txt\ntorchrun --nproc_per_node 1 pretrain_gpt.py {MODEL} "
        "--login $HF_TOKEN --wandb-api-key made-up-3333 | tee train.log",
    )
    job = init("--run-script", "--", "bash", "train.sh")
    assert {(folder / name).read_text() for name in ("last", "train.log", "data.txt")} == {"mine"}
    assert f"not allowed to change {folder}/data.txt" in init.output.err and job.isolation == "auto"
    assert "made-up" not in (folder / "job.yaml").read_text() + init.output.out + init.output.err
    monkeypatch.setenv("HF_TOKEN", "one")
    monkeypatch.setenv("WANDB_API_KEY", "two")
    echo = make_job(command=["echo", *job.command[-4:]])
    assert launch(echo, folder / "trial").output == "--login one --wandb-api-key two\n"


@pytest.mark.parametrize(("answer", "code"), [(None, 2), ("n", 2), ("y", 0)])
def test_without_a_fence_it_asks_first(folder, monkeypatch, answer, code):
    script(folder, f"touch {folder}/ran\ntorchrun --nproc_per_node 1 pretrain_gpt.py {MODEL}")
    for module in (isolation, script_run):
        monkeypatch.setattr(module, "available_fence", lambda *_: None)
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(isatty=lambda: answer is not None))
    monkeypatch.setattr("builtins.input", lambda question: answer)
    assert main(["init", "--run-script", "--", "train.sh"]) == code and (folder / "ran").exists() == (code == 0)
