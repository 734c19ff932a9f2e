"""What Megatron expects of Python 3.12, of a GPU's compilers and of its own repository."""

import sys
import typing
import warnings
from importlib.machinery import PathFinder
from pathlib import Path
from unittest.mock import Mock

import torch
import typing_extensions


class KernelStubs:
    """Some kernel modules import Triton, a gigabyte that only a GPU can use. Their functions fail if called."""

    def find_spec(self, name, path, target=None):
        spec = PathFinder.find_spec(name, path) if name.startswith("megatron.core.") else None
        if spec and spec.origin and b"\nimport triton\n" in Path(spec.origin).read_bytes():
            spec.loader = self
        return spec

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        def stub(name):
            if name.startswith("__"):
                raise AttributeError(name)
            return Mock(side_effect=NotImplementedError(f"{module.__name__}.{name} needs a GPU"))

        module.__getattr__ = stub


def install():
    typing.override = typing_extensions.override
    sys.meta_path.insert(0, KernelStubs())
    # Compiling each fused function for the CPU would slow every launch.
    torch.compile = lambda function=None, **options: function or (lambda function: function)
    warnings.filterwarnings("ignore", ".*(not installed|transformer.engine|experimental)")

    from megatron.core.datasets import utils
    from megatron.training import initialize

    # The wheel has no Makefile; install.sh has compiled the index builder.
    utils.compile_helpers = lambda: None
    # This warm-up draws a micro batch of random numbers. From the one generator, that would change the first weights.
    initialize._warmup_jit_function = lambda *args, **kwargs: None
