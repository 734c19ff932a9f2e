"""Models as lists of blocks: from a config.json, and from the keys of model_cfg."""

import json
import math

import pytest

import raytuner
from raytuner.cli import main
from raytuner.model import parameter_count
from raytuner.model.keys import ModelKeys, model_of
from raytuner.model.layer_pattern import layer_runs, shortest_pattern
from raytuner.model.parameter_count import CHECKED_TYPES, checked_shape
from tests.model.model_configs import BASE, CONFIGS, PARAMETERS
from tests.support import make_job

NOVEL = BASE | {"model_type": "novel", "memory_layer_slots": 4096, "memory_value_dim": 512}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(parameter_count, "count_on_meta_device", lambda config: None)
    return tmp_path


def shape_for(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return checked_shape(str(folder))


def model_for(folder, config):
    return model_of(ModelKeys.model_validate(shape_for(folder, config)))


def write_checkpoint(path, shapes):
    header = json.dumps(
        {"__metadata__": {"format": "pt"}} | {name: {"shape": s} for name, s in shapes.items()}
    ).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header)


@pytest.mark.parametrize("name", CONFIGS)
def test_the_blocks_add_up_to_the_real_model(folder, name, caplog):
    assert model_for(folder, CONFIGS[name]).parameters == pytest.approx(PARAMETERS[name], rel=0.003)
    assert not caplog.text


def test_every_type_that_is_taken_on_trust_is_tested():
    assert CONFIGS.keys() >= CHECKED_TYPES


def test_a_vision_tower_is_weight_on_the_first_stage_but_not_of_the_language_model(folder):
    tower = {"depth": 4, "hidden_size": 256, "intermediate_size": 1024}
    shapes = [shape_for(folder, {"text_config": CONFIGS["llama"], **more}) for more in ({}, {"vision_config": tower})]
    plain, seeing = (raytuner.Search(make_job(shape)).estimate({"dp_degree": 8}) for shape in shapes)
    assert plain.parameters == seeing.parameters
    extra_mib = seeing.memory_parts_mib["weights"] - plain.memory_parts_mib["weights"]
    assert extra_mib * 2**20 == pytest.approx(2 * 4 * 12 * 256**2)


def test_init_and_plan_print_the_published_size_of_a_mixture_of_experts(folder, capsys):
    config = CONFIGS["mixtral"] | {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336}
    config |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 32000}
    shape_for(folder, config)
    for words in (["init", "--model", ".", "--gpus-per-node", "8"], ["plan", "job.yaml"]):
        assert main(words) == 0
        assert "46.7B parameters, 12.9B of them active" in capsys.readouterr().out


def test_keys_that_nothing_accounts_for_are_named_and_rule_nothing_out(folder, caplog):
    shape = shape_for(folder, NOVEL)
    assert "cannot account for: memory_layer_slots, memory_value_dim" in caplog.text
    understood = {key: value for key, value in shape.items() if key != "unmodelled"}
    first_trials = [raytuner.Search(make_job(keys, gpu_memory_gib=0.001)).ask() for keys in (understood, shape)]
    assert first_trials[0] is None and first_trials[1] is not None


def test_a_command_may_train_in_a_way_that_the_job_does_not_show():
    assert raytuner.Search(make_job(gpu_memory_gib=0.001, command="python train.py {mp_degree}")).ask() is not None


def test_a_checkpoints_headers_give_the_real_size(folder, caplog):
    language = {"model.layers.0.a": [PARAMETERS["llama"]], "model.layers.7.memory": [4096, 8192]}
    others = {"model.layers.8.prediction": [10**8], "model.visual.a": [10**8]}
    write_checkpoint(folder / "model-00001-of-00002.safetensors", language)
    assert "counted_parameters" not in shape_for(folder, NOVEL), "half a download is no count"
    write_checkpoint(folder / "model-00002-of-00002.safetensors", others)
    count = sum(map(math.prod, language.values()))
    estimate = raytuner.Search(make_job(shape_for(folder, NOVEL))).estimate({"dp_degree": 8})
    assert estimate.parameters == count and f"has {count:,} parameters" in caplog.text
    assert estimate.memory_parts_mib["weights"] * 2**20 == pytest.approx(2 * count, rel=1e-3)
    assert "counted_parameters" not in shape_for(folder, NOVEL | {"quantization_config": {"bits": 4}})


def test_a_damaged_checkpoint_is_passed_over(folder):
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert shape_for(folder, NOVEL)["unmodelled"]


@pytest.mark.parametrize(
    "pattern", ["2 x attention+mlp, Sliding Attention + experts", ["2*attention + MLP", "sliding-attention+experts"]]
)
def test_a_pattern_repeats_to_fill_the_layers(pattern):
    keys = make_job({"layer_pattern": pattern, "num_layers": 4}).model_cfg
    dense, sparse = ("attention", "mlp"), ("sliding_attention", "experts")
    assert layer_runs(keys.layer_pattern, 4) == [(2, dense), (1, sparse), (1, dense)]
    assert shortest_pattern([dense, dense, sparse] * 3) == [*keys.layer_pattern]


def test_a_misspelt_block_is_named():
    with pytest.raises(raytuner.InputError, match=r"layer_pattern.*'mamab' is no block \(did you mean 'mamba'"):
        make_job({"layer_pattern": ["3 x mamab + mlp"]})


def test_a_window_or_a_recurrence_keeps_the_work_per_token_from_growing():
    def growth(block):
        keys = {"layer_pattern": [f"{block} + mlp"], "sliding_window": 256}
        short, long = (model_of(make_job(keys | {"seq_length": n}).model_cfg).training_flop for n in (8192, 65536))
        return long / short

    assert growth("attention") > 2
    assert [growth(block) for block in ("sliding_attention", "mamba", "linear_attention")] == pytest.approx(
        [1] * 3, rel=0.01
    )


def test_multi_token_prediction_repeats_the_last_layer_and_the_loss():
    keys = {"num_layers": 8, "vocab_size": 128000}
    plain, more = (raytuner.Search(make_job(keys | {"mtp_layers": n})).estimate({"dp_degree": 8}) for n in (0, 1))
    assert more.memory_parts_mib["logits"] == pytest.approx(2 * plain.memory_parts_mib["logits"])
    assert more.memory_parts_mib["activations"] == pytest.approx(9 / 8 * plain.memory_parts_mib["activations"])
    assert more.step_time_s > plain.step_time_s


@pytest.mark.parametrize(
    ("flags", "pattern"),
    [
        ("--num-layers 5 --moe-layer-freq ([0]*2+[1]*3)", ("2 x attention + mlp", "3 x attention + experts")),
        ("--num-layers 6 --moe-layer-freq ([0]+[1,1])*2", ("attention + mlp", "2 x attention + experts")),
        ("--num-layers 4 --moe-layer-freq 2", ("attention + experts", "attention + mlp")),
        ("--hybrid-layer-pattern M*|ME/*E", ("mamba", "attention", "mamba", "experts")),
    ],
)
def test_megatrons_flags_give_the_blocks(flags, pattern):
    command = (
        "python pretrain_gpt.py --hidden-size 512 --num-attention-heads 8 --num-experts 4 --bf16 --fp8-format hybrid"
    )
    command += f" --multi-latent-attention --kv-lora-rank 64 --mtp-num-layers 1 {flags}"
    assert main(["init", "--framework", "megatron", "--gpus-per-node", "2", "--", *command.split()]) == 0
    keys = raytuner.load_job("job.yaml").model_cfg
    assert (keys.layer_pattern, keys.precision, keys.head_dim, keys.mtp_layers) == (pattern, "fp8", 192, 1)
