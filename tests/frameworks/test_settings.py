"""Which speed settings a job gets, and how they reach each trainer."""

import json
import sys
from pathlib import Path

import pytest

import raytuner
from raytuner.build import JobParts
from raytuner.cli import main
from raytuner.command.difference import command_changes
from raytuner.report.answer import diff_lines
from raytuner.space.variants import VariantRules, with_changes
from tests.frameworks.support import job_for, keys_of, line, render

TRAINER = f"{sys.executable} train.py --optim adamw_torch --attn_implementation eager --bf16"


def searched(job):
    return {each.name: [option.value for option in each.options] for each in JobParts(job).speed_settings.searched}


def test_a_job_without_the_key_searches_none_and_auto_starts_from_the_users_own_values():
    assert searched(job_for("huggingface", TRAINER)) == {}
    assert searched(job_for("huggingface", f"{TRAINER} --dataloader_num_workers 4", settings="auto")) == {
        "loader_workers": [4, 8],
        "attention": ["eager", "sdpa"],
        "fused_optimizer": [False, True],
    }


@pytest.mark.parametrize("given", [["attention"], "attention", {"attention": "auto"}, {"attention": ["eager", "SDPA"]}])
def test_settings_may_be_named(given):
    assert searched(job_for("huggingface", TRAINER, settings=given)) == {"attention": ["eager", "sdpa"]}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["compyle"], "did you mean 'compile'"),
        ({"kernel": ["a", "b"]}, r"and \{kernel\} in the command"),
        ({"attention": ["flash"]}, "attention takes eager, sdpa"),
        ({"mp_degree": [1, 2]}, "is an axis of the layout"),
        ({"compile": []}, "lists no value"),
    ],
)
def test_bad_settings_are_refused_with_the_fix(settings, message):
    with pytest.raises(raytuner.InputError, match=message):
        raytuner.Search(job_for("huggingface", TRAINER, settings=settings))


def test_what_changes_the_numerics_needs_allow_numerics(caplog):
    keys = {"model": {"precision": "fp32"}, "settings": ["tf32"], "dp_degree": 8}
    raytuner.Search(job := job_for("huggingface", **keys))
    assert searched(job) == {} and "add tf32 to allow_numerics" in caplog.text
    assert searched(job_for("huggingface", **keys, allow_numerics="tf32")) == {"tf32": [False, True]}


def test_a_setting_that_the_command_varies_itself_is_left_to_it():
    command = "python train.py --dataloader_num_workers {readers}"
    found = searched(job_for("huggingface", command, settings="auto", custom_search_dim={"readers": [0, 2]}))
    assert "loader_workers" not in found


def test_compiling_leaves_tf32_as_it_was():
    keys, on = {"settings": {"compile": [False, True]}}, {"changed_settings": (("compile", True),)}
    assert " --torch_compile true --tf32 false " in line(render(job_for("huggingface", **keys), **on))
    assert "false" not in line(render(job_for("huggingface", "python t.py --tf32 true", **keys), True, **on))
    assert "compile" not in line(render(job_for("huggingface", **keys)))


@pytest.mark.parametrize(
    ("command", "flag"),
    [
        ("trl sft", "--attn_implementation flash_attention_2"),
        ("swift sft", "--attn_impl flash_attention_2"),
        ("llamafactory-cli train", "--flash_attn fa2"),
    ],
)
def test_each_front_end_gets_its_own_spelling(command, flag):
    job = job_for("huggingface", command, settings={"attention": ["sdpa", "flash_attention_2"]})
    assert flag in line(render(job, changed_settings=(("attention", "flash_attention_2"),)))


@pytest.mark.parametrize(("framework", "flag"), [("deepspeed", "--deepspeed_config"), ("huggingface", "--deepspeed")])
def test_deepspeeds_settings_go_into_the_copy_of_its_file(tmp_path, framework, flag):
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": 2}}))
    job = job_for(framework, f"python t.py {flag} ds.json", cwd=str(tmp_path), settings=["overlap_comm"])
    command = render(job, sharding_degree=8, sharding_stage=2, changed_settings=(("overlap_comm", True),))
    assert keys_of(command, "ds.json")["zero_optimization"] == {"stage": 2, "overlap_comm": True}


def megatron_search(**keys):
    model = {"num_experts": 8, "hidden_size": 4096}
    axes = dict.fromkeys(("dp_degree", "mp_degree", "ep_degree", "use_recompute"), "auto")
    return raytuner.Search(job_for("megatron", "bash missing.sh", model, gpu_name="H100", **axes | keys))


def test_a_setting_is_offered_only_in_the_layouts_that_allow_it():
    search = megatron_search(settings="auto")
    rules = VariantRules(JobParts(search.job).space)
    for layout in search.candidates:
        kept = rules.under(layout, [("tensor_parallel_overlap", True), ("expert_overlap", "all")]).settings
        assert kept["tensor_parallel_overlap"] == (layout.mp_degree > 1)
        assert (kept["expert_overlap"] == "all") == (layout.ep_degree > 1 and not layout.use_recompute)


def test_the_estimates_know_what_a_setting_does_in_each_layout():
    search = megatron_search(settings="auto", ep_degree=1, use_recompute=False)
    gains = {
        layout.mp_degree: search.estimate(layout).step_time_s
        / search.estimate(with_changes(layout, [("tensor_parallel_overlap", True)])).step_time_s
        for layout in search.candidates
        if layout.mp_degree > 1
    }
    assert 1 < gains[2] < gains[8]


def test_plan_says_what_is_left_out_and_what_would_unlock_it(tmp_path, capsys):
    model = {"num_layers": 32, "hidden_size": 4096, "vocab_size": 128_000, "seq_length": 8192, "global_batch_size": 8}
    job = {"framework": "huggingface", "command": TRAINER, "gpus_per_node": 1, "gpu_name": "H100", "model_cfg": model}
    (tmp_path / "job.json").write_text(json.dumps(job | {"settings": "auto"}))
    assert main(["plan", str(tmp_path / "job.json")]) == 0
    lines = capsys.readouterr().out.splitlines()
    (liger,) = (each for each in lines if each.startswith("  liger=true: install liger-kernel: about "))
    assert liger.endswith("GiB less") and any(each.startswith("  attention=sdpa: about") for each in lines)


def test_the_changes_to_a_command_are_only_those_that_matter(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("ds.json").write_text(json.dumps({"train_batch_size": "auto", "zero_optimization": {"stage": 2}}))
    command = "torchrun --nproc_per_node 8 t.py --deepspeed ds.json --per_device_train_batch_size 4 --optim adamw_torch"
    builder = JobParts(job_for("huggingface", command, settings=["fused_optimizer"])).builder
    current = raytuner.Candidate(sharding_degree=8, sharding_stage=2, micro_batch_size=4, global_batch_size=32)
    winner = raytuner.Candidate(
        sharding_degree=8, micro_batch_size=4, global_batch_size=32, changed_settings=(("fused_optimizer", True),)
    )
    assert [*diff_lines(command_changes(builder, current, current, tmp_path / "best"))] == []
    assert [*diff_lines(command_changes(builder, winner, current, tmp_path / "best"))] == [
        "- --optim adamw_torch",
        "+ --optim adamw_torch_fused",
        "  in ds.json:",
        "-   zero_optimization.stage: 2",
        "+   zero_optimization.stage: 1",
    ]
