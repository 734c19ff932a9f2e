import json

import pytest

import raytuner
from raytuner.cli import main

LLAMA = {"num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA |= {"intermediate_size": 14336, "vocab_size": 128256, "max_position_embeddings": 8192, "hidden_act": "silu"}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The working directory, with a model in ./llama."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    (tmp_path / "llama").mkdir()
    (tmp_path / "llama/config.json").write_text(json.dumps(LLAMA))
    return tmp_path


@pytest.fixture
def init(capsys):
    """Also checks that `plan` takes the job without finding it at odds with its command."""

    def run(*words):
        assert main(["init", *words]) == 0
        run.output = capsys.readouterr()
        assert main(["plan", "job.yaml"]) == 0
        run.plan_warnings = capsys.readouterr().err
        return raytuner.load_job("job.yaml")

    return run
