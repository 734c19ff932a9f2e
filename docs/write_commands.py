"""Writes commands.md from the parser: `python docs/write_commands.py`."""

import argparse
from collections.abc import Iterator
from pathlib import Path

from raytuner.cli import build_parser

OPENING = """\
# Command reference

Look up a subcommand's flags here, or with `--help`. Everything after `--` is your own training command:

```text
raytuner run --out tuning --set max_gpu_hours=2 -- torchrun --nproc_per_node 8 train.py
```

This page is generated from the parser by [write_commands.py](write_commands.py)."""


def lines() -> Iterator[str]:
    yield OPENING
    (subcommands,) = (each for each in build_parser()._actions if isinstance(each, argparse._SubParsersAction))
    for name, parser in subcommands.choices.items():
        yield f"\n## {name}\n\n`{parser.usage.strip()}`\n\n{parser.description}"
        if parser.epilog:
            yield f"Its {parser.epilog}."
        shown = [each for each in parser._actions if each.help != argparse.SUPPRESS and each.dest != "help"]
        if shown:
            yield "\n| Argument | Meaning |\n|---|---|"
        for action in shown:
            value = "" if action.nargs == 0 else action.metavar or action.dest.upper()
            spelled = f"{', '.join(action.option_strings)} {value}".strip()
            yield f"| `{spelled}` | {action.help.replace('<', '&lt;')} |"


def page() -> str:
    return "\n".join(lines()) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("commands.md").write_text(page())
