"""A trainer's speed setting, such as compilation or the attention kernel: one row that its adapter supplies."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Change = tuple[str, Any]
"""A setting's name, with another value than its reference."""

LOADER_WORKERS = "loader_workers"
"""Every trainer's setting has this name, so that a user's own placeholder is treated alike."""

_LEAST_DOUBT, _DOUBT_PER_GAIN = 0.04, 0.7


@dataclass(frozen=True)
class Option:
    """One value of a setting. Its factors are first guesses against the plainest option, which trials correct."""

    value: Any
    speed: float = field(default=1.0, kw_only=True)
    """How many times as fast it should be, beyond what follows from `physics`."""
    activations: float = field(default=1.0, kw_only=True)
    """The share of the activation memory that it leaves."""
    physics: Mapping[str, Any] = field(default_factory=dict, kw_only=True)
    """Fields of `TrainerTraits`, or `has_fused_loss` or `multiplies_in_fp8`, as they are under this value."""
    where: str = field(default="", kw_only=True)
    """What it needs of the layout and of the other settings, written like one of the job's constraints."""
    lacks: str | None = field(default=None, kw_only=True)
    """What the user has to do before it can be tried here, such as `install liger-kernel`."""
    changes_numerics: bool = field(default=False, kw_only=True)
    """It is then searched only if the job names its setting under allow_numerics."""
    repacks_samples: bool = field(default=False, kw_only=True)
    """A step then holds another number of real tokens, so those are what its speed counts."""
    startup_s: float = field(default=0.0, kw_only=True)
    """What it adds to each launch, as for compiling."""


@dataclass(frozen=True)
class Setting:
    name: str
    own: Any
    """The value that the user's command has, or gets by default."""
    options: Sequence[Option]
    """From the plainest to the fastest. `auto` tries those after `own`. In a job's space, the reference is first."""
    write: Callable[[Any, Any], object] | None = None
    """Puts a value other than `own` into an `Invocation`, before `configure` is called."""
    where: str = field(default="", kw_only=True)
    """The layouts in which it has any effect, written like one of the job's constraints."""
    doubt: float | None = field(default=None, kw_only=True)
    """How far off the options' `speed` may be, as a share. By default that follows from their size."""
    hides_data_wait: bool = field(default=False, kw_only=True)
    """It is tried first if the steps wait for data, and not at all if they do not."""

    @property
    def reference(self) -> Option:
        return self.options[0]

    def option(self, value: Any) -> Option:
        return next((each for each in self.options if each.value == value), Option(value))

    def doubt_of(self, option: Option) -> float:
        """One standard deviation of the option's effect on the log step time."""
        return self.doubt or max(_DOUBT_PER_GAIN * abs(math.log(option.speed / self.reference.speed)), _LEAST_DOUBT)


def value_text(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def changes_text(changes: Sequence[Change] | frozenset[Change]) -> str:
    return " with ".join(sorted(f"{name}={value_text(value)}" for name, value in changes))
