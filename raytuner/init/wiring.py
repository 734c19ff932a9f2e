"""Wires the axes into a trainer without an adapter, by the usual names of its arguments.

An axis is wired only where the global batch stays the same. A micro batch therefore needs an accumulation or a global
batch beside it.
"""

import math
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from raytuner.build import JobParts
from raytuner.core.errors import counted
from raytuner.core.values import parse_bool, parse_whole
from raytuner.frameworks.arguments import Fact, is_of_something_else
from raytuner.frameworks.training import Training
from raytuner.init.knobs import OF_THE_PARSER, Knob, TrainerSource, knobs_of

_PER_RANK = r"per_(?:device|gpu|rank|replica)"
_PARALLEL = r"(?:_model)?_parallel(?:ism)?(?:_(?:size|degree|dim))?"
_NAMES = {
    "micro_batch": (
        rf"(?:\w+_)?micro_?(?:train_)?(?:batch(?:_size)?|bsz?)(?:_{_PER_RANK})?|mbs|(?:train_)?(?:batch_size|samples)_{_PER_RANK}"
        rf"|(?:{_PER_RANK}|device|local)_(?:train_)?batch_size|train_{_PER_RANK}_batch_size|batch_size_training"
    ),
    "global_batch": r"(?:global|total|effective)_(?:train_)?(?:batch(?:_size)?|bsz?)|train_global_batch_size|gbs",
    "some_batch": r"(?:train(?:ing)?_)?(?:batch_?size|batch|bsz?)|b",
    "accumulation": (
        r"(?:num_)?(?:grad(?:ient)?_)?acc(?:um(?:ulat(?:e|ion))?)?_(?:steps?|iters?|freq)|grad(?:ient)?_acc(?:um(?:ulation)?)?"
        r"|accumulate(?:_grad_batches)?|accum(?:ulation)?|update_freq|gas|batch_accumulation_per_replica|accumulative_counts"
    ),
    "use_recompute": (
        r"(?:use_|enable_)?(?:grad(?:ient)?|activations?)_(?:checkpoint(?:ing)?|ckpt)|checkpoint_activations|use_checkpoint"
        r"|recompute(?:_layer)?"
    ),
    "sequence_parallel": r"(?:use_|enable_)?sequence_parallel(?:ism)?",
    "sharding_stage": r"(?:\w+_)?zero_stage|zero|zero_optimization\.stage",
    "mp_degree": rf"tensor{_PARALLEL}|tp(?:_(?:size|degree))?|model_parallel_size",
    "pp_degree": rf"pipe(?:line)?{_PARALLEL}|pp(?:_(?:size|degree))?",
    "vpp_degree": rf"virtual_pipeline{_PARALLEL}|vpp(?:_size)?",
    "cp_degree": rf"context{_PARALLEL}|cp(?:_(?:size|degree))?",
    "ep_degree": rf"expert{_PARALLEL}|ep(?:_(?:size|degree))?",
    "data_ranks": rf"data{_PARALLEL}|dp(?:_(?:size|degree))?",
    "loader_workers": r"(?:dataloader_|loader_|data_)?(?:num_|n_)?workers",
}
_SWITCHES = ("use_recompute", "sequence_parallel")
_SPLITTING = ("mp_degree", "pp_degree", "cp_degree")
_RANK_COUNT = r"world_size|num_processes|n(?:um)?_?gpus?|num_devices|num_replicas"
_SAYS_PER_RANK, _SAYS_ALL_RANKS = (
    r"(?i)\b(?:per|each|single|one)[ -](?:device|gpu|rank|process)",
    r"(?i)\b(?:total|global|all gpus)\b",
)
_MORE_WORKERS = (4, 8)
_PROGRAM_SUFFIXES = (".py", ".gin", ".jsonnet", ".cfg", ".ini", ".conf")


@dataclass
class Wiring:
    words: list[str]
    """The script's arguments, with placeholders."""
    config_edits: dict[str, dict[str, str]] = field(default_factory=dict)
    axes: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, list[Any]] = field(default_factory=dict)
    choices: list[tuple[str, str]] = field(default_factory=list)
    """Each argument that was wired, with what it gets."""
    advice: list[str] = field(default_factory=list)
    ambiguous_batch: str | None = None


class _Reading(NamedTuple):
    """One meaning that a batch size's name may have."""

    placeholder: str
    global_batch_size: int


def wire(parts: JobParts, training: Training, given_batch: int | None, layers: int | None) -> Wiring:
    """Also states the global batch and the current layout in `training`. `given_batch` settles an ambiguous name."""
    return _Wirer(parts, training).wiring(given_batch, layers)


class _Wirer:
    def __init__(self, parts: JobParts, training: Training) -> None:
        call, cwd = parts.call(), parts.sources.cwd
        self._source, self._training, self._parts = TrainerSource(call, cwd), training, parts
        self._knobs = [each for each in knobs_of(call, self._source, cwd) if not is_of_something_else(each.name)]
        self._result = Wiring([*call.words], axes={"dp_degree": "auto"})
        self._data_ranks = "dp_degree"

    def wiring(self, given_batch: int | None, layers: int | None) -> Wiring:
        split = math.prod(self._value(role) or 1 for role in _SPLITTING if self._is_stated(role))
        replicas = max(self._parts.stated_ranks.total // split, 1)
        self._wire_stage(max(self._parts.ranks.total // split, 1))
        self._wire_degrees(layers, keeps_batch=self._wire_batch(replicas, given_batch))
        for role in _SWITCHES:
            if self._is_stated(role) or (role == "use_recompute" and self._found(role)):
                self._wire_switch(role)
        if self._is_stated("loader_workers") and (own := self._value("loader_workers") or 0) < _MORE_WORKERS[-1]:
            self._result.settings["loader_workers"] = [own, *(count for count in _MORE_WORKERS if count > own)]
            self._set("loader_workers", "{loader_workers}")
        return self._result

    def _found(self, role: str) -> list[Knob]:
        """The knob of that role, with any others that have its name and its value, as one may mirror another."""
        matching = [
            each
            for each in self._knobs
            if re.search(rf"(?:^|\.)(?:{_NAMES[role]})$", each.name) and _parsed(role, each) is not None
        ]
        best = max(matching, key=lambda k: (k.word is not None, not k.is_default, "train" in k.name), default=None)
        return [
            each for each in matching if best and (each.leaf, _parsed(role, each)) == (best.leaf, _parsed(role, best))
        ]

    def _value(self, role: str) -> Any:
        return _parsed(role, found[0]) if (found := self._found(role)) else None

    def _fact(self, role: str) -> Fact | None:
        return Fact(self._value(role), found[0].origin) if (found := self._found(role)) else None

    def _is_stated(self, role: str) -> bool:
        """A degree that only the script's parser has may well do nothing in the way that the user trains."""
        return any(not each.is_default for each in self._found(role))

    def _is_divided_by_ranks(self, role: str) -> bool:
        name = re.escape(self._found(role)[0].leaf)
        return self._source.has(rf"\b{name}\b[\"'\])]*\s*//?=?\s*\(?[\w.]*(?:{_RANK_COUNT})")

    def _wire_batch(self, replicas: int, given_batch: int | None) -> bool:
        """Returns whether the trainer can be told how to keep its global batch."""
        accumulation, micro, total = (self._fact(role) for role in ("accumulation", "micro_batch", "global_batch"))
        passes, some, origins = accumulation.value if accumulation else 1, self._fact("some_batch"), [accumulation]
        if accumulation:
            is_shared = self._is_divided_by_ranks("accumulation")
            passes = max(passes // replicas, 1) if is_shared else passes
        roles, is_guess = {"micro_batch": "micro_batch_size", "global_batch": "global_batch_size"}, False
        if some and not micro and not total:
            reading, is_guess = self._reading_of(some.value, passes, replicas, given_batch)
            roles, batch = {"some_batch": reading.placeholder}, reading.global_batch_size
            self._result.ambiguous_batch = self._found("some_batch")[0].spelling if is_guess else None
        elif (
            some
            and not (micro and total)
            and (self._is_stated("some_batch") or total or some.value > (micro or some).value)
        ):
            # Beside a name that is clear, it can only be the other batch.
            roles["some_batch"] = "global_batch_size" if micro else "micro_batch_size"
            micro, total, some = micro or some, total or some, None
            batch = total.value
        elif micro or total:
            batch = total.value if total else (micro or Fact(1, "")).value * passes * replicas
        else:
            return self._no_batch("No batch size was found in the command, its files or its script")
        doubt = None if given_batch else self._unread_config()
        if micro and total and accumulation and micro.value * passes * replicas != total.value:
            if passes == 1 and (self._is_stated("global_batch") or "some_batch" in roles):
                # As in NeMo, whose accumulation has to stay 1 while the trainer works out its own.
                accumulation = None
            elif passes > 1 or given_batch != total.value:
                doubt = f"{total.origin} is not {micro.origin} times {accumulation.origin} times the ranks"
        is_guess = is_guess or bool(doubt)
        factors = [total] if total else [micro or some, *origins]
        origin = " x ".join(f"{fact.value} ({fact.origin})" for fact in factors if fact)
        is_per_rank = not total and batch == math.prod(fact.value for fact in factors if fact) * replicas
        origin += f" x {counted(replicas, 'data-parallel rank')}" * is_per_rank
        self._training.state(global_batch_size=Fact(batch, origin, is_guess))
        self._training.has_batch_per_rank = is_per_rank
        own_micro = micro.value if micro else max(batch // replicas // passes, 1)
        self._training.layout["micro_batch_size"] = own_micro
        # A trainer that is told both batches works the accumulation out.
        may_accumulate = not doubt and bool(accumulation or (micro and total))
        self._result.axes["micro_batch_size"] = "auto" if may_accumulate else own_micro
        if not may_accumulate:
            self._result.ambiguous_batch = None
            return self._no_batch(doubt or "No argument for gradient accumulation was found")
        for role, name in roles.items():
            self._set(role, f"{{{name}}}")
        if accumulation:
            self._set("accumulation", f"{{gradient_accumulation_steps{f' * {self._data_ranks}' * is_shared}}}")
        return True

    def _unread_config(self) -> str | None:
        """A file that we cannot read may well replace the defaults of the script's parser."""
        names = [word.rpartition("=")[2] for word in self._result.words if word.endswith(_PROGRAM_SUFFIXES)]
        unread = names if "-m" in self._result.words[:2] else names[1:]
        roles = ("micro_batch", "global_batch", "some_batch", "accumulation")
        defaults = [each for role in roles for each in self._found(role) if each.origin.startswith(OF_THE_PARSER)]
        return f"{unread[0]} cannot be read, and may replace {defaults[0].origin}" if unread and defaults else None

    def _no_batch(self, reason: str) -> bool:
        self._result.advice.append(
            f"{reason}, so the micro batch and the parallel degrees are not searched, as that would change the global "
            "batch. If the trainer has such arguments, give them {micro_batch_size} and {gradient_accumulation_steps}."
        )
        return False

    def _reading_of(self, value: int, passes: int, replicas: int, given_batch: int | None) -> tuple[_Reading, bool]:
        """For a name such as `batch_size`. Also says whether the reading is only a guess."""
        per_rank = _Reading("micro_batch_size", value * passes * replicas)
        of_all = _Reading(f"micro_batch_size * {self._data_ranks}", value * passes)
        readings = (
            per_rank,
            of_all,
            _Reading("global_batch_size", value),
            _Reading("local_batch_size", value * replicas),
        )
        if given := [each for each in readings if each.global_batch_size == given_batch]:
            return given[0], False
        text = self._found("some_batch")[0].help
        if self._is_divided_by_ranks("some_batch"):
            return of_all, False
        if re.search(_SAYS_PER_RANK, text):
            return per_rank, False
        return of_all if re.search(_SAYS_ALL_RANKS, text) else per_rank, True

    def _wire_stage(self, replicas: int) -> None:
        stage = self._value("sharding_stage")
        if stage is None or stage > 3 or self._parts.ranks.total == 1 or not self._is_stated("sharding_stage"):
            return
        self._data_ranks = "sharding_degree"
        self._result.axes = {"dp_degree": 1, "sharding_degree": "auto", "sharding_stage": [*range(min(stage, 1), 4)]}
        self._training.layout |= {"sharding_degree": replicas, "sharding_stage": stage}
        self._set("sharding_stage", "{sharding_stage}")

    def _wire_degrees(self, layers: int | None, keeps_batch: bool) -> None:
        """One that is not searched keeps its value, which the job then has too."""
        may_vary = {
            "pp_degree": bool(layers) and (self._value("vpp_degree") or 1) == 1,
            "ep_degree": "num_experts" in self._training.model_cfg,
        }
        for role in filter(self._is_stated, (*_SPLITTING, "ep_degree")):
            own = self._training.layout[role] = self._value(role) or 1
            if keeps_batch and may_vary.get(role, True):
                self._result.axes[role] = "auto"
                self._set(role, f"{{{role}}}")
            elif own > 1 and role in _SPLITTING:
                self._result.axes[role] = own
        if keeps_batch and self._is_stated("data_ranks"):
            self._set("data_ranks", f"{{{self._data_ranks}}}")

    def _wire_switch(self, role: str) -> None:
        knob = self._found(role)[0]
        if role == "sequence_parallel" and "mp_degree" not in self._result.axes:
            return
        self._result.axes[role], self._training.layout[role] = "auto", self._value(role)
        if knob.is_switch:
            self._set(role, f"{{{knob.spelling} if {role}}}")
        elif knob.spelling.startswith("-") and not knob.file and knob.is_default and not self._value(role):
            # argparse's `type=bool` takes any word for true.
            self._set(role, f"{{{knob.spelling}={1 if type(knob.value) is int else True} if {role}}}")
        else:
            self._set(role, f"{{1 * {role}}}" if str(knob.value) in ("0", "1") else f"{{{role}}}")

    def _set(self, role: str, text: str) -> None:
        words = self._result.words
        for knob in self._found(role):
            whole_word = text if " if " in text else f"{knob.spelling}={text}"
            if knob.file:
                self._result.config_edits.setdefault(knob.file, {})[knob.spelling] = text
            elif knob.word is None:
                words.append(whole_word)
            elif knob.is_switch or "=" in words[knob.word]:
                words[knob.word] = whole_word
            else:
                words[knob.word + 1] = text
            self._result.choices.append((knob.origin, text))


def _parsed(role: str, knob: Knob) -> Any:
    """None for a value that the role cannot have, such as `auto` or a reference to another key."""
    with suppress(ValueError):
        if role in _SWITCHES:
            return parse_bool(knob.value)
        if not isinstance(knob.value, bool):
            return parse_whole(knob.value, lowest=0 if role in ("sharding_stage", "loader_workers", "pp_degree") else 1)
    return None
