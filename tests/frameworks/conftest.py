import pytest


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working directory, with the files that the example commands name."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ds_config.json").write_text('{"zero_optimization": {"stage": 2}, "steps_per_print": 100}')
    (tmp_path / "pretrain_argument.json").write_text('{"output_dir": "real", "max_steps": 999}')
    (tmp_path / "config.yaml").write_text("base_model: llama\nmicro_batch_size: 2\n")
    return tmp_path
