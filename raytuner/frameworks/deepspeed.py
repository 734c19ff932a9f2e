"""A script that calls `deepspeed.initialize` with a JSON file."""

from collections.abc import Iterator, MutableMapping
from typing import Any, ClassVar

from raytuner.core.candidate import Candidate
from raytuner.core.rule import Rule
from raytuner.frameworks.base import TRIAL_LOSS_SCALE, Framework
from raytuner.frameworks.invocation import Invocation
from raytuner.frameworks.trainer_rules import is_sharded
from raytuner.logs.formats import LogStyle

_CONFIG_FLAGS = ("--deepspeed_config", "--ds_config", "--deepspeed")
_STEP_FLAGS = ("--steps", "--max_steps", "--train_steps", "--max_train_steps", "--train_iters")
_OUTPUT_FLAGS = ("--output_dir", "--save_dir", "--checkpoint_dir", "--save")
_RESUME_FLAGS = ("--resume", "--resume_from_checkpoint", "--load_dir", "--load")

ZERO_SPANS_ALL = Rule(
    "zero_group",
    "the state is sharded over all data-parallel ranks or none, so dp and sharding cannot both be above 1",
    lambda c: c.dp_degree == 1 or not is_sharded(c),
    "sharding_stage",
)


class DeepSpeed(Framework):
    axes: ClassVar[dict[str, Any]] = {
        "dp_degree": "auto",
        "sharding_degree": "auto",
        "sharding_stage": [1, 2, 3],
        "ep_degree": "auto",
        "micro_batch_size": "auto",
    }
    example_command = "deepspeed train.py --deepspeed_config ds_config.json"
    log_style = LogStyle(
        "CurrSamplesPerSec",
        # A pipeline prints a line of its own.
        metric_pattern=r"(?:CurrSamplesPerSec=|iter time \(s\): \S+ samples/sec: )([\d.]+(?:e[-+]?\d+)?)",
        step_pattern=r"(?:global_step=|steps: )(\d+)",
        memory_pattern=r"MaxMemAllocated=([\d.]+)GB",
        memory_unit_mib=1024,
    )
    # Only the script knows how to limit its steps, so a trial may have to be cut off.
    defaults: ClassVar[dict[str, Any]] = {"max_time_per_task": 600}

    def constraints(self, call: Invocation) -> Iterator[Rule]:
        yield ZERO_SPANS_ALL

    def configure(self, call: Invocation, layout: Candidate) -> None:
        config = _config(call)
        set_batch_and_stage(config, layout)
        if config.get("tensor_parallel"):
            config["tensor_parallel"]["autotp_size"] = layout.mp_degree if layout.mp_degree > 1 else 0
        if layout.ep_degree != 1:
            config["expert_parallel"] = {**(config.get("expert_parallel") or {}), "enabled": True}
        if config.get("expert_parallel"):
            config["expert_parallel"]["autoep_size"] = layout.ep_degree

    def shorten(self, call: Invocation, layout: Candidate) -> None:
        config = _config(call)
        # Without any one of these, the speed is not printed.
        config.update(steps_per_print=1, log_level="info")
        config.pop("timers", None)
        shorten_config(config)
        for flag in filter(call.has, _STEP_FLAGS):
            # The first two steps are not timed.
            _set_as_spelled(call, flag, call.trial_steps + 2)
        for flag in filter(call.get, _OUTPUT_FLAGS):
            _set_as_spelled(call, flag, f"{call.trial_dir}/output")
        call.remove(*_RESUME_FLAGS)


def set_batch_and_stage(config: MutableMapping[str, Any], layout: Candidate) -> None:
    config["train_batch_size"] = layout.global_batch_size
    config["train_micro_batch_size_per_gpu"] = layout.micro_batch_size
    config["gradient_accumulation_steps"] = layout.gradient_accumulation_steps
    given = config.get("zero_optimization")
    zero = config["zero_optimization"] = dict(given) if isinstance(given, MutableMapping) else {}
    zero["stage"] = layout.sharding_stage
    if layout.sharding_stage < 3:
        for key in ("offload_param", "zero_hpz_partition_size", "zero_quantized_weights", "zero_quantized_gradients"):
            zero.pop(key, None)
    if layout.sharding_stage == 0:
        zero.pop("offload_optimizer", None)


def shorten_config(config: MutableMapping[str, Any]) -> None:
    """A trial reports to no monitor, and starts at a loss scale at which its first steps are not skipped."""
    if isinstance(config.get("fp16"), MutableMapping):
        config["fp16"] = {**config["fp16"], "initial_scale_power": TRIAL_LOSS_SCALE.bit_length() - 1}
    for key in ("tensorboard", "wandb", "comet", "csv_monitor"):
        config.pop(key, None)


def _config(call: Invocation) -> MutableMapping[str, Any]:
    for flag in _CONFIG_FLAGS:
        if (path := call.get(flag)) and (flag != "--deepspeed" or path.endswith(".json")):
            return call.edit(path)[1]
    config: dict[str, Any] = {}
    call.set("--deepspeed_config", call.write("ds_config.json", config))
    return config


def _set_as_spelled(call: Invocation, flag: str, value: object) -> None:
    """The script's parser may know only the user's spelling."""
    spellings = (flag, flag.replace("_", "-"))
    call.set(next(name for word in call.words if (name := word.partition("=")[0]) in spellings), value)
