"""The sitecustomize of a trial or a rehearsal. It starts the module that its settings name, once torch is imported."""

from __future__ import annotations

import contextlib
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
            # The observer must never fail a training, but a rehearsal without its fakes would hang.
            with contextlib.suppress(*[Exception] * (SETTINGS["module"] == "observer")):
                import_module(f"raytuner_{SETTINGS['module']}").begin(SETTINGS)

        spec.loader.exec_module = load_and_patch
        return spec


def run_the_hidden_sitecustomize() -> None:
    elsewhere = [folder for folder in sys.path if folder != __file__.rpartition(os.sep)[0]]
    if (spec := PathFinder.find_spec("sitecustomize", elsewhere)) and spec.loader:
        spec.loader.exec_module(module_from_spec(spec))


# A program may have cleared the environment, and kept only PYTHONPATH.
if SETTINGS := json.loads(os.environ.get("RAYTUNER_INJECTED") or "{}"):
    if SETTINGS["module"] == "rehearsal" and os.environ.get("LOCAL_RANK", "0") != "0":
        # A launch script may start all of a node's ranks. One is enough.
        os._exit(0)
    os.environ.update(SETTINGS["variables"])
    for variable in SETTINGS["unset"]:
        os.environ.pop(variable, None)
    sys.meta_path.insert(0, AfterTorch())
run_the_hidden_sitecustomize()
