import json
import os

import jsonschema
import pytest

import raytuner
from raytuner.cli import main
from raytuner.core.documents import read_document
from raytuner.frameworks import BUILT_IN, find_framework
from raytuner.job.reader import ready_made_jobs
from raytuner.job.schema import SHIPPED_SCHEMA, job_json_schema
from tests.support import ROOT

LLAMA = {"num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA |= {"intermediate_size": 14336, "vocab_size": 128256, "max_position_embeddings": 8192, "hidden_act": "silu"}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "llama").mkdir()
    (tmp_path / "llama/config.json").write_text(json.dumps(LLAMA))
    (tmp_path / "mixtral.json").write_text(json.dumps({"text_config": LLAMA | {"num_local_experts": 8}}))


def init(model, *words):
    assert main(["init", "--model", model, "--nodes", "2", "--gpus-per-node", "8", *words]) == 0
    return raytuner.load_job("job.yaml")


@pytest.mark.parametrize("framework", BUILT_IN)
def test_the_job_searches_every_axis_of_its_framework(framework, capsys):
    job = init("mixtral.json", "--framework", framework)
    assert all(getattr(job, axis) for axis in find_framework(framework).axes if axis != "recompute_layers")
    assert main(["plan", "job.yaml"]) == 0
    assert "unknown and ignored" not in capsys.readouterr().err


def test_a_llama_config_gives_its_shape_and_no_pipeline_cap():
    command = ["python", "pretrain_gpt.py", "--name", "a b: #'c'"]
    job = init("llama", "--framework", "megatron", "--", *command)
    model = job.model_cfg
    assert (model.num_key_value_heads, model.gated_mlp, model.tie_word_embeddings, model.seq_length) == (
        8,
        True,
        False,
        4096,
    )
    assert list(job.command) == command and job.ep_degree is None
    assert max(c.pp_degree for c in raytuner.Search(job).candidates) == 16


@pytest.mark.parametrize(
    ("framework", "flags", "sizes"),
    [
        ("megatron", "--global-batch-size=512 --seq-length 2048", (512, 2048)),
        ("huggingface", "--per_device_train_batch_size 2 --gradient_accumulation_steps 3", (96, 4096)),
    ],
)
def test_the_commands_own_batch_size_is_kept(framework, flags, sizes):
    model = init("llama", "--framework", framework, "--", "python", "train.py", *flags.split()).model_cfg
    assert (model.global_batch_size, model.seq_length) == sizes


@pytest.mark.skipif(bool(os.environ.get("HF_HUB_OFFLINE")), reason="fetches one config.json from Hugging Face")
def test_gpt2_from_the_hub():
    model = init("openai-community/gpt2").model_cfg
    assert (model.num_layers, model.hidden_size, model.intermediate_size, model.seq_length) == (12, 768, 3072, 1024)
    assert model.tie_word_embeddings and not model.gated_mlp


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--model", "./nowhere"], "cannot be read"),
        (["--model", "llama", "--framework", "megatorn"], "did you mean 'megatron'"),
        (["--model", "llama", "--out", "mixtral.json"], "exists already"),
    ],
)
def test_bad_input(words, message, capsys):
    assert main(["init", "--gpus-per-node", "8", *words]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("name", ready_made_jobs())
def test_ready_made_jobs_plan_by_name_without_a_warning(name, capsys):
    assert main(["plan", name]) == 0
    assert capsys.readouterr().err == ""


def test_the_shipped_schema_is_current_and_fits_our_jobs():
    schema = json.loads(SHIPPED_SCHEMA.read_text())
    assert schema["properties"].keys() == job_json_schema()["properties"].keys(), "run `raytuner schema` to refresh it"
    assert schema["properties"]["task_limit"] == job_json_schema()["properties"]["task_limit"]
    assert "Most trials" in schema["properties"]["task_limit"]["description"]
    for name, section in job_json_schema()["$defs"].items():
        assert schema["$defs"][name]["properties"].keys() == section["properties"].keys()
    for path in (*ready_made_jobs().values(), ROOT / "examples/llama/cpu.yaml", ROOT / "examples/paddle/tuner.json"):
        jsonschema.validate(read_document(path), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"model_cfg": {"num_layers": 1}, "mp_degree": "all"}, schema)
