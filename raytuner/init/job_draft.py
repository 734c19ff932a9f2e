"""The job that `raytuner init` puts together, with the origin of each fact, and its text."""

import json
import re
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from raytuner.api import load_job
from raytuner.build import JobParts
from raytuner.core.axis_table import AXIS_BY_NAME
from raytuner.core.documents import parse_yaml
from raytuner.frameworks.arguments import Fact
from raytuner.job.schema import SHIPPED_SCHEMA
from raytuner.logs.follower import printable

_REMARKS = {
    "isolation": "trials cannot change your files; list the folders that they may under `writable`",
    "settings": "the trainer's speed settings are searched too; `raytuner plan` lists them",
    "srun_options": "raytuner and the real training both run in this container",
    "ambiguous_batch": "its meaning is a guess, which the first trial checks",
    "enable_pp_prune": "pipelines of any depth",
    "uneven_pipeline": "also pipelines that do not divide the layers",
    "narrow_auto": "leaves out kinds of layout that seldom win; `raytuner plan --rules` lists them",
}
_WIDEST_FINDING_CHARS = 50
_OFFLOADS = AXIS_BY_NAME["offload"].kind.choices
_KEPT_OFFLOAD = "as in your command; auto also tries the others"


@dataclass
class JobDraft:
    trainer: dict[str, Any]
    """The command, and the keys that go with it."""
    framework: Fact | None = None
    cluster: dict[str, Fact] = field(default_factory=dict)
    model_cfg: dict[str, Fact] = field(default_factory=dict)
    axes: dict[str, Any] = field(default_factory=dict)
    space_keys: dict[str, bool] = field(default_factory=dict)
    """The switches that shape the space."""
    current_layout: dict[str, Any] = field(default_factory=dict)
    wired: list[tuple[str, str]] = field(default_factory=list)
    """For a trainer without an adapter: each of its arguments that an axis now reaches, with its placeholder."""
    does_a_trial_check_the_batch: bool = False
    """Only the meaning of a name was guessed, which the observer's count settles."""
    current_label: str = ""
    layouts: int = 0
    model_size: str = ""
    advice: list[str] = field(default_factory=list)

    def parts(self) -> JobParts:
        """As far as it is known yet."""
        cluster, model_cfg = (
            {key: fact.value for key, fact in facts.items()} for facts in (self.cluster, self.model_cfg)
        )
        keys = {**self.trainer, **cluster, "model_cfg": model_cfg or {"num_layers": 1}}
        return JobParts(load_job({**keys, **self.axes, **self.space_keys}))


def job_text(job: JobDraft) -> str:
    remark = "# raytuner sets the framework's layout flags." if job.framework else "# Each {axis} is filled in."
    gpu_hint = "# gpu_name: H100  # lets `raytuner plan` say what fits; a run detects it"
    current = f"current_layout: {_flow(job.current_layout or {'micro_batch_size': 1})}"
    lines = [
        f"# yaml-language-server: $schema={SHIPPED_SCHEMA}",
        remark,
        *(line for key, value in job.trainer.items() for line in _entry(key, value)),
        "",
        *_facts(job.cluster),
        *([] if "gpu_name" in job.cluster else [gpu_hint]),
        "",
        "model_cfg:",
        *(f"  {line}" for line in _facts(job.model_cfg)),
        "",
        "# An axis is auto, a value, a [list] or {min: a, max: b}.",
        *(
            f"{key}: {_flow(value)}" + f"  # {_KEPT_OFFLOAD}" * (key == "offload" and value in _OFFLOADS)
            for key, value in job.axes.items()
        ),
        *(f"{key}: {_flow(value)}  # {_REMARKS[key]}" for key, value in job.space_keys.items()),
        "",
        f"{'' if job.current_layout else '# '}{current}  # tried first, to show what the winner gains",
        "max_time_per_task: 900  # seconds",
    ]
    return "\n".join(lines) + "\n"


def findings_text(job: JobDraft) -> str:
    """One line for each finding. Neighbours with the same origin share one, as a model's sizes do."""
    facts = ({"framework": job.framework} if job.framework else {}) | job.cluster | job.model_cfg
    rows = []
    for origin, group in groupby(facts.items(), key=lambda item: _origin(item[1])):
        rows.append((", ".join(f"{key} {_flow(fact.value)}" for key, fact in group), origin))
    if job.current_label:
        rows.append((f"current_layout {job.current_label}", "from the command"))
    lines = ["Found:", *_in_columns(rows)]
    if job.wired:
        lines.append("\nNo adapter knows this trainer, so the axes go into these arguments. Check each:")
        lines += _in_columns([(printable(name), printable(text)) for name, text in job.wired])
    return "\n".join([*lines, *([f"\nThe model has {job.model_size}."] if job.model_size else [])])


def _in_columns(rows: list[tuple[str, str]]) -> Iterator[str]:
    """A left cell that is too wide is wrapped."""
    width = min(max(len(left) for left, _ in rows), _WIDEST_FINDING_CHARS)
    for left, right in rows:
        # A key stays on the line of its value.
        first, *rest = textwrap.wrap(re.sub("(?<!,) ", "\0", left), width, break_long_words=False) or [""]
        yield from (f"  {line}".replace("\0", " ") for line in (f"{first:{width}}  {right}", *rest))


def _origin(fact: Fact) -> str:
    return printable(f"GUESS: {fact.origin}" if fact.is_guess else f"from {fact.origin}")


def _facts(facts: Mapping[str, Fact]) -> list[str]:
    return [f"{key}: {_flow(fact.value)}" + f"  # {_origin(fact)}" * fact.is_guess for key, fact in facts.items()]


def _entry(key: str, value: Any) -> list[str]:
    if key == "env":
        return ["env:", *(f"  {_flow(name)}: {_flow(text)}" for name, text in value.items())]
    if key == "config_edits":
        files = (
            (f"  {_flow(name)}:", *(f"    {_flow(k)}: {_flow(v)}" for k, v in keys.items()))
            for name, keys in value.items()
        )
        return ["config_edits:  # made in each trial's own copy", *(line for lines in files for line in lines)]
    if key == "command" and len(value) > 100 and value.isprintable():
        return ["command: >-", *(f"  {line}" for line in _wrapped(value))]
    return [f"{key}: {_flow(value)}" + f"  # {_REMARKS.get(key)}" * (key in _REMARKS)]


def _wrapped(command: str) -> list[str]:
    """Lines break only in front of a flag."""
    lines: list[str] = []
    for piece in re.split(r" (?=--)", command):
        if lines and len(lines[-1]) + len(piece) < 110:
            lines[-1] += f" {piece}"
        else:
            lines.append(piece)
    return lines


def _flow(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {_flow(item)}" for key, item in value.items()) + "}"
    is_word = isinstance(value, str) and re.fullmatch(r"[A-Za-z][\w.-]*", value) and parse_yaml(value, "") == value
    return str(value) if is_word else json.dumps(value, ensure_ascii=False)
