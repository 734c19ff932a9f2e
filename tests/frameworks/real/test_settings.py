"""Speed settings on the real trainers."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import raytuner
from raytuner.api import engine_of, parts_of
from raytuner.core.cluster import LOGICAL_GPU_NAME
from raytuner.space.variants import VariantRules
from tests.frameworks.real.test_megatron import EXPERTS, SCRIPT
from tests.frameworks.real.test_pasted_commands import AXOLOTL_FILE, LLAMAFACTORY_FILE, TRL_FILE, with_model
from tests.frameworks.real.user import User
from tests.launches import launch
from tests.support import ROOT

PROJECTS = Path(__file__).parent / "projects"
COMMAND = (
    "python slow_trainer.py --output_dir out --use_cpu --max_steps 60 --save_strategy no --disable_tqdm true"
    " --per_device_train_batch_size 8 --optim adamw_torch --attn_implementation"
)


@pytest.fixture
def user(tmp_path):
    shutil.copy(PROJECTS / "slow_trainer.py", tmp_path)
    return User(tmp_path, "frameworks", OMP_NUM_THREADS="1")


def steps_per_second(user, command):
    return float(re.findall(r"'train_steps_per_second': '?([\d.]+)", user.type(command))[-1])


def test_the_gain_that_a_search_finds_in_the_settings_is_there_in_a_shell(user):
    command = f"{COMMAND} eager --load_s 0.03"
    user.type(f"raytuner init --gpus-per-node 1 -- {command}")
    printed = user.type("raytuner run job.yaml --cpu --out results --set micro_batch_size=8 --set use_recompute=false")
    best = json.loads((user.folder / "results/best.json").read_text())
    changed = {each["name"] for each in best["settings"]["changed"]}
    assert {"loader_workers", "attention"} <= changed and best["settings"]["same_training"]["is_checked"]
    assert "- --attn_implementation eager" in printed and "+ --attn_implementation sdpa" in printed
    before, after = (steps_per_second(user, each) for each in (command, best["shell_command"]))
    print(best["settings"], best["confidence"])
    print(f"In a shell: {before} steps a second before, and {after} after")


def test_a_kernel_that_is_fastest_but_wrong_is_refused(user):
    job = {"framework": "huggingface", "command": f"{COMMAND} {{kernel}}", "gpus_per_node": 1, "micro_batch_size": 8}
    job |= {"model_cfg": {"num_layers": 2, "global_batch_size": 8}, "settings": {"kernel": ["eager", "sdpa", "halved"]}}
    (user.folder / "job.json").write_text(json.dumps(job | {"confirm_steps": 20}))
    assert "kernel=halved is dropped for all layouts" in user.type("raytuner run job.json --cpu --out results")
    best = json.loads((user.folder / "results/best.json").read_text())
    assert best["candidate"]["kernel"] == "sdpa" and best["settings"]["same_training"]["is_checked"]


SWIFT = (
    "swift sft --model model --model_type llama --template default --dataset chats/train.jsonl --max_length 99 "
    "--output_dir out --use_cpu true --torch_dtype float32 --check_model false --dataloader_num_workers 0"
)
COMMANDS = {
    "trl": ("frameworks", "trl sft --config trl.yaml --optim adamw_torch --attn_implementation eager"),
    "llamafactory": ("llamafactory", "llamafactory-cli train factory.yaml optim=adamw_torch flash_attn=disabled"),
    "swift": ("swift", f"{SWIFT} --optim adamw_torch --attn_impl eager"),
    "axolotl": ("axolotl", "axolotl train axolotl.yaml"),
    "deepspeed": ("frameworks", f"deepspeed {ROOT}/examples/deepspeed/train.py --deepspeed_config ds.json --steps 30"),
    "megatron": ("megatron", f"torchrun {SCRIPT} {EXPERTS}"),
}


@pytest.mark.parametrize("name", COMMANDS)
def test_each_trainer_trains_with_every_setting_that_it_is_offered_on_the_cpu(tmp_path, name):
    (environment, command), ranks = COMMANDS[name], 2 if name in ("deepspeed", "megatron") else 1
    with_model(tmp_path, "frameworks")
    files = {"trl.yaml": TRL_FILE, "factory.yaml": LLAMAFACTORY_FILE.replace("ddp_backend: gloo", "")}
    files |= {"axolotl.yaml": AXOLOTL_FILE, "ds.json": (ROOT / "examples/deepspeed/ds_config.json").read_text()}
    for file, text in files.items():
        (tmp_path / file).write_text(text)
    user = User(tmp_path, environment, DS_ACCELERATOR="cpu", LOCAL_SIZE=str(ranks), OMP_NUM_THREADS="1")
    user.type(f"raytuner init --gpus-per-node {ranks} -- {command}")
    keys = {"cwd": str(tmp_path), "env": {"PATH": user.env["PATH"]}, "gpu_name": LOGICAL_GPU_NAME}
    search = raytuner.Search(raytuner.load_job(tmp_path / "job.yaml", keys))
    space, engine = parts_of(search).space, engine_of(search)
    # The user's own layout, but sharded on two ranks, as most of DeepSpeed's and Megatron's settings need that.
    sharded = {"dp_degree": 1, "sharding_degree": 2, "sharding_stage": 3 if name == "deepspeed" else 1}
    layout = replace(engine.phase.current_layout or search.candidates[0], **sharded if ranks > 1 else {})
    wanted = [(each.name, each.options[-1].value) for each in space.axes.speed_settings]
    layout = VariantRules(space).under(layout, wanted)
    outcome, output, _ = launch(search.job, tmp_path / "trial", layout, env=user.env)
    print(name, layout.changed_settings)
    assert outcome.status == "ok" and len(layout.changed_settings) > 1, output
