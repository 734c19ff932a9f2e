"""Gives each command on stdin to Megatron's parser, its checks and its model config. Prints what they made of it."""

import json
import os
import sys
import typing
from unittest.mock import Mock, patch

import typing_extensions

# All that it needs of Python 3.12.
typing.override = typing_extensions.override

from megatron.core import parallel_state  # noqa: E402
from megatron.core.transformer.moe import moe_utils  # noqa: E402
from megatron.core.transformer.transformer_block import get_num_layers_to_build  # noqa: E402
from megatron.training import arguments  # noqa: E402
from megatron.training.argument_utils import core_transformer_config_from_args  # noqa: E402


def read(case):
    argv = case["argv"][1:]
    with patch.dict(os.environ, case["env"] | {"WORLD_SIZE": str(case["gpus"])}), patch.object(sys, "argv", argv):
        args = arguments.validate_args(arguments.parse_args())
    # Transformer Engine needs a GPU, so it is taken to be there.
    kernels = {name: Mock() for name in vars(moe_utils) if name.startswith("fused_")}
    has_engine = patch("megatron.core.transformer.transformer_config.is_te_min_version", return_value=True)
    with has_engine, patch.multiple(moe_utils, **kernels):
        config = core_transformer_config_from_args(args)
    if args.hybrid_layer_pattern:
        return vars(args)
    chunks = range(args.virtual_pipeline_model_parallel_size) if args.virtual_pipeline_model_parallel_size else [None]
    parallel_state.set_virtual_pipeline_model_parallel_world_size(args.virtual_pipeline_model_parallel_size)
    stages = []
    for rank in range(args.pipeline_model_parallel_size):
        parallel_state.set_pipeline_model_parallel_rank(rank)
        stages.append([get_num_layers_to_build(config, chunk) for chunk in chunks])
    return vars(args) | {"stages": stages}


# It asks the GPU for its generation; 9 is Hopper.
with (
    patch.object(arguments, "get_device_arch_version", lambda: 9),
    patch("torch.cuda.get_device_capability", lambda: (9, 0)),
):
    print(json.dumps([read(case) for case in json.load(sys.stdin)], default=str))
