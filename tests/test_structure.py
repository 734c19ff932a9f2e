"""What docs/architecture.md promises, and import-linter cannot check."""

import ast
import re
from collections import Counter

import pytest

import raytuner
from raytuner import build, frameworks
from raytuner.cli import main
from tests.support import ROOT

PACKAGE = ROOT / "raytuner"
TRAINERS = re.compile("|".join([*frameworks.BUILT_IN, "trl", "swift", "llamafactory", "accelerate", "axolotl"]))


def nodes_in(path):
    return ast.walk(ast.parse(path.read_text()))


@pytest.mark.parametrize("name", frameworks.BUILT_IN)
def test_a_built_in_adapter_imports_only_public_names_and_other_adapters(name):
    public = {"raytuner": raytuner.__all__, "raytuner.frameworks": frameworks.__all__}
    adapters = tuple(f"raytuner.frameworks.{each}" for each in (*frameworks.BUILT_IN, "state_sharding"))
    paths = [*(PACKAGE / "frameworks" / name).glob("*.py"), PACKAGE / "frameworks/state_sharding.py"]
    imports = [node for path in paths for node in nodes_in(path) if isinstance(node, ast.ImportFrom)]
    ours = [node for node in imports if node.module.startswith("raytuner") and not node.module.startswith(adapters)]
    assert ours and not [
        each.name for node in ours for each in node.names if each.name not in public.get(node.module, ())
    ]


def test_no_other_package_holds_a_trainers_name_as_a_value():
    paths = [path for path in PACKAGE.rglob("*.py") if not {"frameworks", "paddle"} & {*path.relative_to(ROOT).parts}]
    found = [
        f"{path.name}: {node.value}"
        for path in paths
        for node in nodes_in(path)
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and TRAINERS.fullmatch(node.value.lower())
    ]
    assert len(paths) > 100 and not found


def test_a_plan_builds_each_part_of_its_job_once(monkeypatch):
    calls = Counter()

    def counting(name, function):
        return lambda *args, **keys: calls.update([name]) or function(*args, **keys)

    names = ("job_framework", "command_settings", "space_settings", "trainer_rules", "FrameworkEditor", "build_space")
    for name in names:
        monkeypatch.setattr(build, name, counting(name, getattr(build, name)))
    keys = ["--set", "framework=megatron", "--set", "command=python pretrain_gpt.py"]
    assert main(["plan", "llama3-405b-1024gpu", *keys]) == 0
    assert calls == dict.fromkeys(names, 1)
