"""The sitecustomize of a rehearsal. It makes this process one rank of a large job, once it imports torch."""

from __future__ import annotations

import json
import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from typing import Any


class AfterTorch:
    """An import hook, as a launcher that never needs torch should not pay for it."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "torch":
            return None
        # Packages look for torch without importing it, so the hook stays until it has really been loaded.
        sys.meta_path.remove(self)
        try:
            spec: Any = find_spec(name)
        finally:
            sys.meta_path.insert(0, self)
        if spec is None:
            return None
        load = spec.loader.exec_module

        def load_and_patch(module: Any) -> None:
            sys.meta_path.remove(self)
            load(module)
            import_module("raytuner_rehearsal_steps").begin(PLACE)

        spec.loader.exec_module = load_and_patch
        return spec


def run_the_hidden_sitecustomize() -> None:
    elsewhere = [folder for folder in sys.path if folder != __file__.rpartition(os.sep)[0]]
    if (spec := PathFinder.find_spec("sitecustomize", elsewhere)) and spec.loader:
        spec.loader.exec_module(module_from_spec(spec))


PLACE = json.loads(os.environ["RAYTUNER_REHEARSAL"])
if os.environ.get("LOCAL_RANK", "0") != "0":
    # A launch script may start all of a node's ranks. One is enough.
    os._exit(0)
os.environ.update(PLACE["variables"])
sys.meta_path.insert(0, AfterTorch())
run_the_hidden_sitecustomize()
