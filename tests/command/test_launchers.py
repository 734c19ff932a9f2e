"""Every way to start ranks ends in one trainer for each GPU, and in a best command with one launcher."""

import shlex

import pytest

from raytuner import Candidate, InputError
from raytuner.session.best_command import export_command
from tests.support import launchable_builder, make_job

ALONE = "--node_rank=0 --master_addr=127.0.0.1 --master_port=29500"
BY_VARIABLES = "NPROC_PER_NODE=2 NNODES=1 NODE_RANK=0 MASTER_ADDR=127.0.0.1 MASTER_PORT=29500"
SCRIPTS = {
    "ranks.sh": 'N=2\ntorchrun --standalone --nproc_per_node $N t.py "$@"',
    "bare.sh": 'exec torchrun t.py "$@"',
    "eight.sh": 'N=8\ntorchrun --nproc_per_node ${N} t.py "$@"',
    "one.sh": 'echo "start me with torchrun"\npython t.py --backend deepspeed --x "$@"',
    "slurm.sh": 'srun python t.py "$@"',
    "spawn.py": "mp.spawn(main, nprocs=torch.cuda.device_count())",
    "either.py": "if os.environ.get('RANK') is None: mp.spawn(main)",
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    for name, text in SCRIPTS.items():
        (tmp_path / name).write_text(text)
    return tmp_path


def builder_for(command, **keys):
    return launchable_builder(make_job(command=command, nodes=1, gpus_per_node=2, **keys))


@pytest.mark.parametrize(
    ("command", "launcher", "best"),
    [
        (
            "torchrun --nproc_per_node 8 --standalone t.py",
            "per_node",
            f"torchrun --nproc_per_node=2 --nnodes=1 {ALONE} t.py",
        ),
        ("python -m torch.distributed.run t.py", "per_node", "python -m torch.distributed.run --nproc-per-node=2 t.py"),
        (
            "uv run --with deepspeed torchrun t.py",
            "per_node",
            "uv run --with deepspeed torchrun --nproc-per-node=2 t.py",
        ),
        ("uv run --extra deepspeed t.py", "per_rank", "uv run --extra deepspeed torchrun --nproc-per-node=2 t.py"),
        ("A=1 CUDA_VISIBLE_DEVICES=5 torchrun t.py", "per_node", "env A=1 torchrun --nproc-per-node=2 t.py"),
        ("env A=1 python t.py", "per_rank", "env A=1 torchrun --nproc-per-node=2 --no-python python t.py"),
        ("srun -N 4 -l --gres gpu:8 torchrun t.py", "per_node", "torchrun --nproc-per-node=2 t.py"),
        ("mpirun -np 8 -mca pml ob1 python t.py", "per_rank", "torchrun --nproc-per-node=2 --no-python python t.py"),
        (
            "deepspeed --num_gpus 8 t.py",
            "per_node",
            "deepspeed --num_gpus=2 --hostfile=/dev/null --master_port=29500 t.py",
        ),
        (
            "train --strategy deepspeed --x",
            "per_rank",
            "torchrun --nproc-per-node=2 --no-python train --strategy deepspeed --x",
        ),
        ("NPROC_PER_NODE=8 swift sft", "per_node", f"{BY_VARIABLES} swift sft"),
        ("./llamafactory-cli train", "per_node", f"FORCE_TORCHRUN=1 {BY_VARIABLES} ./llamafactory-cli train"),
        ("trl sft --nproc_per_node 8", "per_node", f"trl sft --nproc_per_node=2 --nnodes=1 {ALONE}"),
        ("bash ranks.sh", "per_node", "bash ranks.sh"),
        ("bash bare.sh", "per_node", "PET_NPROC_PER_NODE=2 bash bare.sh"),
        ("bash one.sh", "per_rank", "torchrun --nproc-per-node=2 --no-python bash one.sh"),
        ("bash -c 'cd x; deepspeed t.py'", "per_node", "bash -c 'cd x; deepspeed t.py'"),
        ("python spawn.py", "per_node", "python spawn.py"),
        ("python either.py", "per_rank", "torchrun --nproc-per-node=2 --no-python python either.py"),
    ],
)
def test_the_best_command(command, launcher, best, folder):
    exported = export_command(builder_for(shlex.split(command)), Candidate(dp_degree=2, global_batch_size=2), folder)
    assert (exported["launcher"], exported["shell_command"]) == (launcher, best)


@pytest.mark.parametrize(
    ("command", "keys", "message"),
    [
        (
            "bash eight.sh",
            {},
            "starts 8 trainers on each node, but the job has gpus_per_node 2; `raytuner init --run-script",
        ),
        ("bash slurm.sh", {}, "calls srun"),
        ("sbatch slurm.sh", {}, "only put each trial in Slurm's queue"),
        ("srun --container-image=x python t.py", {}, "starts a container"),
        ("torchrun t.py", {"launcher": "per_rank"}, "each GPU would get several trainers"),
    ],
)
def test_a_command_that_would_start_other_ranks_is_refused(command, keys, message):
    with pytest.raises(InputError, match=message):
        builder_for(command, **keys)


def test_a_job_that_sets_its_launcher_keeps_its_srun():
    assert builder_for("srun -n 2 python t.py", launcher="per_node").render(Candidate()).argv[0] == "srun"
