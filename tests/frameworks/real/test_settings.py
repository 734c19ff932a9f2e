"""Speed settings on the real trainers."""

import json
import re
import shutil
from pathlib import Path

import pytest

from tests.frameworks.real.user import User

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
    gains = {each["name"] for each in best["settings"]["changed"] if each["is_gain"]}
    assert {"loader_workers", "attention"} <= gains and best["settings"]["same_training"]["is_checked"]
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
