"""An unchanged Megatron-LM on CPU processes, through the shim in examples/megatron."""

import json
import math
import re
import shlex
import subprocess

import pytest

import raytuner
from raytuner import Candidate
from raytuner.api import engine_of, parts_of
from raytuner.command.rendered import Purpose
from raytuner.node.node_run import free_ports
from raytuner.search.told_layouts import trial_of
from tests.frameworks.real.user import User
from tests.support import ROOT, read_csv

EXAMPLE = ROOT / "examples/megatron"
SCRIPT = f"{EXAMPLE}/pretrain_gpt.py {' '.join((EXAMPLE / 'tiny.args').read_text().split())}"
# The estimate leaves out biases, learned positions and the vocabulary's padding, which only a tiny model notices.
LIKE_LLAMA = (
    "--disable-bias-linear --position-embedding-type rope --normalization RMSNorm --swiglu --ffn-hidden-size 128 "
    "--make-vocab-size-divisible-by 8 --untie-embeddings-and-output-weights"
)
EXPERTS = "--num-experts 4 --moe-router-topk 2 --moe-token-dispatcher-type alltoall --disable-bias-linear"
STAGE_1 = {"sharding_degree": 2, "sharding_stage": 1}


class Training:
    """The job that `init` writes for a Megatron command."""

    def __init__(self, folder, ranks, flags, **keys):
        self.user = User(folder, "megatron")
        self.command = f"torchrun --nproc_per_node {ranks} --master_port {free_ports(1)[0]} {SCRIPT} {flags}"
        self.user.type(f"raytuner init --gpu-name H100 -- {self.command}")
        keys |= {"narrow_auto": False, "cwd": str(folder), "env": {"PATH": self.user.env["PATH"]}}
        self.search = raytuner.Search(raytuner.load_job(folder / "job.yaml", keys))
        self.builder = parts_of(self.search).builder

    def line(self, layout, purpose):
        place = {"master_addr": "127.0.0.1", "master_port": free_ports(1)[0], "node_rank": 0}
        command = self.builder.render(layout, purpose, steps=3).resolve(trial_dir=self.user.folder, **place)
        return shlex.join(["env", *(f"{name}={value}" for name, value in command.env.items()), *command.argv])

    def cautions(self, layout):
        return [caution for editor in self.builder.editors for caution in editor.cautions(layout)]


def losses(log):
    return {int(step): float(loss) for step, loss in re.findall(r"iteration +(\d+)/.*lm loss: (\S+)", log)}


@pytest.mark.parametrize(
    ("flags", "axes", "arguments"),
    [
        ("", {"mp_degree": 4}, {"tensor_model_parallel_size": 4, "sequence_parallel": True}),
        ("", {"pp_degree": 4}, {"pipeline_model_parallel_size": 4}),
        ("", {"pp_degree": 2, "vpp_degree": 2, "mp_degree": 2}, {"virtual_pipeline_model_parallel_size": 2}),
        ("--num-layers 7", {"pp_degree": 4}, {"pipeline_model_parallel_size": 4}),
        (EXPERTS, {"dp_degree": 4, "ep_degree": 4}, {"expert_model_parallel_size": 4}),
        (EXPERTS, {"mp_degree": 2, "dp_degree": 2, "ep_degree": 4}, {"expert_tensor_parallel_size": 1}),
        (EXPERTS, {"mp_degree": 2, "ep_degree": 2} | STAGE_1, {"expert_tensor_parallel_size": 2}),
        ("", {"dp_degree": 2} | STAGE_1, {"use_distributed_optimizer": True, "num_distributed_optimizer_instances": 2}),
        ("", {"sharding_degree": 4, "sharding_stage": 2}, {"data_parallel_sharding_strategy": "optim_grads"}),
        ("", {"sharding_degree": 4, "sharding_stage": 3}, {"data_parallel_sharding_strategy": "optim_grads_params"}),
        ("", {"dp_degree": 4, "use_recompute": True}, {"recompute_method": "uniform"}),
        ("", {"dp_degree": 4, "use_recompute": True, "recompute_layers": 2}, {"recompute_method": "block"}),
        (
            "--recompute-granularity selective --recompute-modules core_attn mlp",
            {"dp_degree": 4, "use_recompute": True, "recompute_granularity": "core_attn"},
            {"recompute_granularity": "selective", "recompute_modules": ["core_attn", "mlp"]},
        ),
    ],
    ids=lambda value: "-".join(f"{key}={n}" for key, n in value.items()) if isinstance(value, dict) else value[2:13],
)
def test_a_layout_trains_on_four_ranks_with_the_parameters_that_were_estimated(tmp_path, flags, axes, arguments):
    training = Training(tmp_path, 4, f"{LIKE_LLAMA} {flags}")
    layout = Candidate(**{"global_batch_size": 8, "use_recompute": False} | axes)
    log = training.user.type(f"{training.line(layout, Purpose.TRIAL)} 2>&1")
    assert [*losses(log)] == [1, 2, 3] and all(abs(loss - math.log(256)) < 0.5 for loss in losses(log).values())
    for name, value in arguments.items():
        assert re.search(rf"(?m)^\s+{name} \.+ (.*)$", log)[1] == str(value)
    if layout.sharding_stage > 1:
        return
    counts = re.findall(r"number of parameters on .*? rank \((?:\d+, )+(\d+)\): (\d+)", log)
    by_stage = {int(stage): int(count) for stage, count in counts}
    estimator = engine_of(training.search).estimator()
    trial = trial_of(engine_of(training.search).space, layout)
    first, middle, last = estimator.physics_of(trial).memory.parts_mib[:, 0, 0] * 2**20 / 2
    assert len(by_stage) == layout.pp_degree
    assert [first, last] == pytest.approx([by_stage[0], by_stage[layout.pp_degree - 1]], rel=0.02)
    assert layout.pp_degree < 3 or middle == pytest.approx(max(by_stage[1], by_stage[2]), rel=0.02)


DISTRIBUTED, RESHARDABLE = "--use-distributed-optimizer", "--dist-ckpt-optim-fully-reshardable"
PIPELINE, TWO_EXPERT_RANKS = "--pipeline-model-parallel-size 2", f"{EXPERTS} --expert-model-parallel-size 2"


@pytest.mark.parametrize(
    ("ranks", "flags", "axes", "remedies"),
    [
        (2, "", {"mp_degree": 2}, 0),
        (2, DISTRIBUTED, STAGE_1 | {"micro_batch_size": 2}, 0),
        (2, f"{DISTRIBUTED} {RESHARDABLE}", {"pp_degree": 2}, 1),
        (2, "", STAGE_1, 1),
        (2, f"{DISTRIBUTED} {TWO_EXPERT_RANKS}", STAGE_1, 1),
        (2, TWO_EXPERT_RANKS, {"dp_degree": 2}, 1),
        (2, "--ckpt-format torch", {"mp_degree": 2}, 1),
        (4, f"{DISTRIBUTED} {PIPELINE}", STAGE_1 | {"pp_degree": 2, "vpp_degree": 2}, 2),
        (4, f"{DISTRIBUTED} --ckpt-format torch", STAGE_1 | {"mp_degree": 2}, 1),
    ],
)
def test_a_winner_resumes_or_says_that_it_cannot_and_each_remedy_works(tmp_path, ranks, flags, axes, remedies):
    training = Training(tmp_path, ranks, f"{flags} --save saved --load saved --save-interval 2")
    user, layout = training.user, Candidate(global_batch_size=8, **axes)
    user.type(f"{training.command} --exit-interval 2")

    def winner(more="", folder="saved"):
        return f"{training.line(layout, Purpose.TRAINING)} {more} --load {folder} --save new --exit-interval 3"

    text = " ".join(training.cautions(layout))
    saved_anew, added = (re.findall(rf"{words} (--.*?),", text) for words in ("your own layout and", "add"))
    assert len(saved_anew + added) == remedies
    done = subprocess.run(["bash", "-c", winner()], cwd=tmp_path, env=user.env, capture_output=True, text=True)
    assert [*losses(done.stdout)] == ([] if remedies else [3]), done.stderr[-3000:]
    for more in saved_anew:
        user.type(f"{training.command} {more} --save anew --exit-interval 1")
        log = user.type(f"{winner(more, 'anew')} --exit-interval 4")
        assert [*losses(log)] == [4]
    for more in added:
        log = user.type(winner(more))
        assert [*losses(log)] == [3]
        # The learning rate falls from 1e-3 by a hundredth in each step.
        assert float(re.search(r"iteration +3/.*learning rate: (\S+)", log)[1]) == pytest.approx(0.99e-3)


def test_from_init_to_a_best_command_that_trains(tmp_path):
    user = User(tmp_path, "megatron")
    user.type(f"raytuner init -- torchrun --nproc_per_node 2 {SCRIPT} --save out --save-interval 100")
    user.type("raytuner run job.yaml --cpu --out results --set task_limit=8")
    history, best = read_csv(tmp_path / "results/history.csv"), json.loads((tmp_path / "results/best.json").read_text())
    assert sum(row["status"] == "ok" for row in history) >= 3 and not (tmp_path / "out").exists()
    trained = losses(user.type(best["shell_command"]))
    assert len(trained) == 100 and trained[100] < trained[1] - 0.3 and (tmp_path / "out/iter_0000100").is_dir()
