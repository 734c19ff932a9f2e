"""The counts that the quick tests rely on, against the models that transformers builds."""

import json

import pytest

from raytuner.model.parameter_count import checked_shape, count_on_meta_device
from tests.model.model_configs import BASE, CONFIGS, PARAMETERS


@pytest.mark.parametrize("name", CONFIGS)
def test_the_recorded_counts_are_those_of_transformers(tmp_path, name):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[name]))
    assert count_on_meta_device(tmp_path / "config.json") == PARAMETERS[name]


def test_weights_that_no_block_has_are_counted_on_the_meta_device(tmp_path, caplog):
    config = BASE | {
        "model_type": "gemma4_text",
        "hidden_size_per_layer_input": 256,
        "vocab_size_per_layer_input": 4000,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    shape = checked_shape(str(tmp_path))
    assert shape["counted_parameters"] > PARAMETERS["llama"] + 8 * 256 * 4000
    assert shape["unmodelled"] == ["hidden_size_per_layer_input"] and "hidden_size_per_layer_input" in caplog.text


def test_code_that_comes_with_a_model_is_never_run(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (tmp_path / "config.json").write_text(json.dumps(BASE | {"model_type": "own", "auto_map": classes}))
    assert count_on_meta_device(tmp_path / "config.json") is None and not (tmp_path / "ran").exists()
