"""Describes what raytuner offers to programs. Run it at a release, and keep its output in tests/data/surface/."""

import argparse
import inspect
import json
import sys
from dataclasses import fields, is_dataclass
from importlib import import_module

import raytuner
from raytuner.cli import build_parser

PACKAGES = ("raytuner", "raytuner.tune", "raytuner.frameworks")
SMALL_JOB = {"gpus_per_node": 1, "model_cfg": {"num_layers": 1, "global_batch_size": 1}}


def parameters(function):
    return [
        [p.name, p.kind.name, "required" if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def members(cls):
    """With those of raytuner's own base classes. Ray's and pydantic's are their makers' to keep."""
    own = [base for base in cls.__mro__ if base.__module__.startswith("raytuner")]
    names = {name for base in own for name in vars(base) if not name.startswith("_") or name == "__init__"}
    return sorted(names - {"model_config"})


def callables():
    found = {"raytuner.cli:main": parameters(import_module("raytuner.cli").main)}
    for package in map(import_module, PACKAGES):
        for name in package.__all__:
            value, path = getattr(package, name), f"{package.__name__}:{name}"
            found[path] = parameters(value) if inspect.isfunction(value) else []
            for member in members(value) if inspect.isclass(value) else ():
                attribute = getattr(value, member)
                found[f"{path}.{member}"] = parameters(attribute) if inspect.isfunction(attribute) else []
    return found


def result_fields():
    search = raytuner.Search(raytuner.load_job(SMALL_JOB))
    results = {"estimate": search.estimate(search.candidates[0]), "read_log": raytuner.read_log(__file__, "tps")}
    return {name: [field.name for field in fields(value)] for name, value in results.items() if is_dataclass(value)}


def flags():
    (subcommands,) = (a for a in build_parser()._actions if isinstance(a, argparse._SubParsersAction))
    return {
        name: {
            flag: "switch" if action.nargs == 0 else "value" for action in p._actions for flag in action.option_strings
        }
        for name, p in subcommands.choices.items()
    }


def job_keys(section=None, prefix=""):
    section, keys = section or raytuner.load_job(SMALL_JOB), {}
    for name, value in section:
        is_section = hasattr(type(value), "model_fields")
        keys |= job_keys(value, f"{prefix}{name}.") if is_section else {prefix + name: repr(value)}
    return keys


def describe():
    return {"callables": callables(), "result_fields": result_fields(), "flags": flags(), "job_keys": job_keys()}


if __name__ == "__main__":
    lines = [
        f" {json.dumps(part)}: {{\n"
        + ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in entries.items())
        + "\n }"
        for part, entries in describe().items()
    ]
    sys.stdout.write("{\n" + ",\n".join(lines) + "\n}\n")
