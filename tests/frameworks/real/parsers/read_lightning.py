"""Gives each command on stdin to the example's LightningCLI, which only prints its config. Prints each strategy."""

import contextlib
import io
import json
import runpy
import sys
from pathlib import Path

import yaml

EXAMPLE = Path(__file__).parents[4] / "examples/lightning/main.py"


def read(case):
    sys.path[:0] = case["env"].get("PYTHONPATH", "").split(":")
    sys.argv = [*case["argv"][1:], "--print_config"]
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    return yaml.safe_load(printed.getvalue().rpartition("seed_everything: 0")[2])["trainer"]["strategy"]


print(json.dumps([read(case) for case in json.load(sys.stdin)]))
