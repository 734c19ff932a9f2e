"""Modules that run in the trainer's Python. They import nothing of raytuner, which only copies their text."""

from pathlib import Path


def source_of(module: str) -> str:
    return Path(__file__).with_name(f"{module}.py").read_text(encoding="utf-8")
