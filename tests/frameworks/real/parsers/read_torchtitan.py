"""Gives each command on stdin to torchtitan's config loader and its pipeline split. Prints what they made of it."""

import json
import os
import sys
from dataclasses import asdict
from types import SimpleNamespace
from unittest.mock import patch

from torch.distributed import pipelining

# It imports these from a newer torch, and uses them only while training.
for name in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):
    vars(pipelining).setdefault(name, object)

from torchtitan.config.loader import ConfigLoader  # noqa: E402
from torchtitan.distributed.pipeline_parallel import _generate_llm_fqn_per_model_part, _get_pipeline_metadata  # noqa: E402
from torchtitan.models.common.linear import Linear  # noqa: E402


def read(case):
    sys.modules.pop("raytuner_recipe", None)
    with (
        patch.object(sys, "path", [*case["env"]["PYTHONPATH"].split(":"), *sys.path]),
        patch.dict(os.environ, case["env"]),
    ):
        config = ConfigLoader().load(case["argv"][3:])
    context = SimpleNamespace(pp=config.parallelism.pipeline_parallel_degree)
    parts = _generate_llm_fqn_per_model_part(*_get_pipeline_metadata(context, config.parallelism, config.model))
    return {
        **asdict(config.parallelism),
        **asdict(config.training),
        "stages": [sum(name.startswith("layers.") for name in part) for part in parts],
        "remat": type(config.activation_remat).__name__,
        "attention": type(config.model.first_full_attention.inner_attention).__qualname__,
        "has_async_linear": any("Async" in type(each[1]).__qualname__ for each in config.model.traverse(Linear.Config)),
        "backend": config.comm.backend,
        "dump_folder": config.dump_folder,
        "log_freq": config.metrics.log_freq,
    }


print(json.dumps([read(case) for case in json.load(sys.stdin)], default=str))
