"""Gives each command on stdin to PaddleNLP's parser and TrainingArguments. Prints what they made of it."""

import json
import os
import sys
from dataclasses import dataclass
from unittest.mock import patch

import paddle
from paddlenlp.trainer import PdArgumentParser, TrainingArguments
from paddlenlp.transformers.configuration_utils import llmmetaclass


@dataclass
@llmmetaclass
class Arguments(TrainingArguments):
    """As its pre-training script declares them."""


def read(case):
    argv = case["argv"][1:]
    parser = PdArgumentParser(Arguments)
    parse = parser.parse_json_file_and_cmd_lines if argv[1].endswith(".json") else parser.parse_args_into_dataclasses
    # One process stands for all, so no group is set up.
    with (
        patch.object(sys, "argv", argv),
        patch.dict(os.environ, {"PADDLE_RANK_IN_NODE": "0"}),
        patch.object(paddle.distributed, "get_world_size", lambda: case["gpus"]),
        patch.object(paddle.distributed.parallel.parallel_helper, "_is_parallel_ctx_initialized", lambda: True),
    ):
        (arguments,) = parse()
    return vars(arguments) | {"sharding": [option.value for option in arguments.sharding]}


print(json.dumps([read(case) for case in json.load(sys.stdin)], default=str))
