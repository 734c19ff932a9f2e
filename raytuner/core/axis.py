"""What one axis of the search space consists of. The axes themselves are the rows of axis_table.py."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, Flag, auto
from typing import Any, Literal, NamedTuple

from raytuner.core.values import parse_bool, parse_choice, parse_whole


@dataclass(frozen=True)
class ValueKind:
    """How an axis's values are read from a job file, a CSV cell or a flag."""

    parse: Callable[[Any], Any]
    json_schema: Mapping[str, Any]
    choices: tuple[Any, ...] = ()
    """All values, with the one that saves the most memory first. Empty for a whole number."""


WHOLE_NUMBER = ValueKind(parse_whole, {"type": "integer", "minimum": 1})
SWITCH = ValueKind(parse_bool, {"type": "boolean"}, (True, False))


def whole_numbers(lowest: int, highest: int) -> ValueKind:
    schema = {"type": "integer", "minimum": lowest, "maximum": highest}
    return ValueKind(lambda value: parse_whole(value, lowest, highest), schema)


def one_of(*words: str) -> ValueKind:
    return ValueKind(lambda value: parse_choice(value, words), {"enum": [*words]}, words)


class Sizes(NamedTuple):
    """The numbers of a job from which `auto` takes an axis's values."""

    gpus: int
    layers: int
    rounded_layers: int
    """Where pipelines may be uneven and interleaved, the nearby count that divides best. Otherwise `layers`."""
    experts: int
    global_batch_size: int


class Memory(Enum):
    """What happens to peak memory as the axis's number rises. Pruning after an out-of-memory result relies on it."""

    GROWS = auto()
    SHRINKS = auto()
    LEAST_WHEN_NEUTRAL = auto()
    """Any use of the axis costs memory, but its other values have no order."""
    SPLITS_LAYERS = auto()
    """The axis divides the layers' weights among GPUs, so it can be traded for another axis that does."""
    UNKNOWN = auto()
    """Layouts that differ on the axis say nothing about each other."""


class GridOrder(Enum):
    """The order of the axis's values in the grid. `schedule_mode: performance` reverses the first two."""

    LARGEST_FIRST = auto()
    SMALLEST_FIRST = auto()
    ALWAYS_LARGEST_FIRST = auto()


class Blame(Flag):
    """What the search may suspect when layouts keep crashing."""

    NOTHING = 0
    VALUE = auto()
    """One value of the axis may be broken in the trainer."""
    USE = auto()
    """The trainer may be unable to use the axis at all."""


@dataclass(frozen=True, kw_only=True)
class Axis:
    name: str
    """The key in job files, the placeholder in commands, and the column in CSVs."""
    short_names: tuple[str, ...]
    """For constraints and `plan --why`. The first one also names the axis in labels and in `Columns`."""
    description: str
    kind: ValueKind = WHOLE_NUMBER
    automatic: Callable[[Sizes], Iterable[int]] = lambda sizes: ()
    """The whole numbers that `auto` stands for. For any other kind, `auto` stands for all its choices."""
    neutral: Any = 1
    """The value at which the axis does nothing, or does what trainers do when they are not told."""
    is_optional: bool = True
    """An optional axis is None in a layout, and is shown nowhere, unless the job names it."""
    yields_its_name: bool = False
    """For an axis that a later release added: in a job that does not name it, a custom axis may have its name."""
    needs: str | None = None
    """The name of an earlier axis. While that one is at its neutral value, this one is inert: it has no effect."""
    inert_reason: str = ""
    """What `plan` says of the combinations that it drops because the axis is inert in them."""
    inert_value: Callable[[tuple[Any, ...]], Any] | None = None
    """Picks, from the searched values, the one to write while the axis is inert. By default it is the neutral one."""
    fitted_values: Callable[[tuple[Any, ...], bool, Any, int], tuple[Any, ...]] | None = None
    """For an inner axis whose values depend on the pipeline: (values, is auto, layout, layers) to those that fit it."""
    fitting_reason: str = ""
    """What `plan` says of the combinations that this drops."""
    grid_order: GridOrder = GridOrder.LARGEST_FIRST
    memory: Memory = Memory.UNKNOWN
    blame: Blame = Blame.VALUE
    feature: Callable[[Any], Any] | None
    """From `Columns` to the axis's entry in the feature vector.

    Scale it so that two layouts whose entries differ by about 1 still run somewhat alike. A doubled degree is 0.8.
    """
    label: Callable[[Any], str] | None = None
    """From a layout to the axis's part of its label. The default is `mp4`, `sp` or `name=word`, unless neutral."""
    label_place: int = 100

    @property
    def short_name(self) -> str:
        return self.short_names[0]

    @property
    def is_number(self) -> bool:
        return not self.kind.choices

    @property
    def left_out_value(self) -> Any:
        """The axis's value in the layouts of a job that does not name it."""
        return 1 if self.is_number and not self.is_optional else None

    @property
    def is_off_when_blank(self) -> bool:
        return self.is_optional or self.kind is SWITCH

    def number(self, value: Any) -> int:
        """The value as the estimates and the pruning see it. Words count upwards from 1 towards the first choice."""
        value = self.neutral if value is None else value
        if self.is_number or self.kind is SWITCH:
            return int(value)
        return len(self.kind.choices) - self.kind.choices.index(value)

    def is_in_use(self, value: Any) -> bool:
        return value is not None and value != self.neutral


@dataclass(frozen=True)
class Range:
    """Its repr goes into the fingerprint of saved plans, so its name and its fields must stay as they are."""

    min: int
    max: int


Selector = Literal["auto"] | Range | tuple[Any, ...] | None
"""What a job says of one axis. None means that it leaves the axis out."""
