"""Gives each command on stdin to the Trainer's parser. Prints what it made of it."""

import json
import os
import sys
from unittest.mock import patch

from transformers import HfArgumentParser, TrainingArguments


def read(case):
    parser, words = HfArgumentParser(TrainingArguments), case["argv"][2:]
    with patch.dict(os.environ):
        is_file = words[0].endswith(".yaml")
        (arguments,) = parser.parse_yaml_file(words[0]) if is_file else parser.parse_args_into_dataclasses(words)
        # Up to release 4, accelerate is told through the environment.
        told = {name.removeprefix("FSDP_").lower(): value for name, value in os.environ.items() if "FSDP_" in name}
    told |= getattr(arguments, "fsdp_plugin_args", None) or {}
    strategy = str(told.get("reshard_after_forward", told.get("sharding_strategy"))).lower()
    in_fsdp = bool(arguments.fsdp) and bool(arguments.fsdp_config.get("activation_checkpointing"))
    return vars(arguments) | {
        "stage": {"1": 3, "full_shard": 3, "true": 3, "2": 2, "shard_grad_op": 2, "false": 2, "none": 0}[strategy],
        "offloads": bool(told.get("cpu_offload") or told.get("offload_params")),
        "wraps": told.get("auto_wrap_policy") == "TRANSFORMER_BASED_WRAP",
        "fsdp_recomputes": in_fsdp,
        "recomputes": in_fsdp + bool(arguments.gradient_checkpointing),
    }


print(json.dumps([read(case) for case in json.load(sys.stdin)], default=str))
