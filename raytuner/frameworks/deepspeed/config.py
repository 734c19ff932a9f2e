"""DeepSpeed's JSON file, whichever trainer passes it on."""

from collections.abc import Mapping, MutableMapping
from typing import Any

from raytuner import Candidate
from raytuner.frameworks import Fact, Training
from raytuner.frameworks.state_sharding import StateSharding


def zero_sharding(stage: Any, offloads_optimizer: bool, offloads_weights: bool) -> StateSharding:
    number = fact.value if (fact := Fact(stage, "").whole()) and fact.value <= 3 else 0
    offload = "all" if offloads_weights and number == 3 else "optimizer" if offloads_optimizer and number else "none"
    return StateSharding("DeepSpeed", number, offload)


def is_offload_device(device: Any) -> bool:
    return str(device).strip().lower() not in ("", "none", "null")


def sharding_in(config: Mapping[str, Any]) -> StateSharding:
    zero = section_of(config, "zero_optimization")
    optimizer, weights = (
        is_offload_device(section_of(zero, key).get("device")) for key in ("offload_optimizer", "offload_param")
    )
    optimizer, weights = optimizer or zero.get("cpu_offload") is True, weights or zero.get("cpu_offload_params") is True
    return zero_sharding(zero.get("stage"), optimizer, weights)


def set_batch_and_stage(config: MutableMapping[str, Any], layout: Candidate) -> None:
    config["train_batch_size"] = layout.global_batch_size
    config["train_micro_batch_size_per_gpu"] = layout.micro_batch_size
    config["gradient_accumulation_steps"] = layout.gradient_accumulation_steps
    own = sharding_in(config)
    new = own.under(layout)
    zero = config["zero_optimization"] = dict(section_of(config, "zero_optimization"))
    zero["stage"] = new.stage
    if new.stage == 3 and own.stage != 3:
        # Without this, saving the model would write shards and no model.
        zero["stage3_gather_16bit_weights_on_model_save"] = True
    if new.stage < 3:
        for key in ("zero_hpz_partition_size", "zero_quantized_weights", "zero_quantized_gradients"):
            zero.pop(key, None)
    offloads = {"offload_optimizer": new.offload != "none", "offload_param": new.offload == "all"}
    for (key, is_wanted), old_key in zip(offloads.items(), ("cpu_offload", "cpu_offload_params")):
        if not is_wanted:
            zero.pop(key, None)
            zero.pop(old_key, None)
        elif new.offload != own.offload and not is_offload_device(section_of(zero, key).get("device")):
            zero[key] = {"device": "cpu", "pin_memory": True}


def shorten_config(config: MutableMapping[str, Any], loss_scale: int) -> None:
    """A trial reports to no monitor, and starts at a loss scale at which its first steps are not skipped."""
    if isinstance(config.get("fp16"), MutableMapping):
        config["fp16"] = {**config["fp16"], "initial_scale_power": loss_scale.bit_length() - 1}
    for key in ("tensorboard", "wandb", "comet", "csv_monitor"):
        config.pop(key, None)


def section_of(config: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    return config[key] if isinstance(config.get(key), Mapping) else {}


def assume_numerics(training: Training, config: Mapping[str, Any], file_name: str) -> None:
    """Takes the precision and the optimizer from the file, unless the command's arguments give them."""
    enabled = [key for key in ("bf16", "bfloat16", "fp16") if section_of(config, key).get("enabled") is True]
    training.assume(
        precision=Fact(enabled[0], f"{enabled[0]} in {file_name}") if enabled else None,
        optimizer=Fact(section_of(config, "optimizer").get("type"), f"optimizer in {file_name}"),
    )
