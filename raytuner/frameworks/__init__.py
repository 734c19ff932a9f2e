"""What raytuner knows of each trainer, in one folder for each. Subclass `Framework` to add one."""

from raytuner.command.flags import Flags
from raytuner.core.speed_setting import Option, Setting
from raytuner.frameworks.arguments import Arguments, Fact
from raytuner.frameworks.base import Evidence, Framework
from raytuner.frameworks.invocation import Invocation
from raytuner.frameworks.launcher import Launcher, Ranks
from raytuner.frameworks.objectives import generation_batch
from raytuner.frameworks.registry import BUILT_IN, find_framework
from raytuner.frameworks.training import Training
from raytuner.logs.formats import LogStyle
from raytuner.model.description import chunk_layers
from raytuner.model.traits import TrainerTraits
from raytuner.space.rules import Rule as Constraint

__all__ = [
    "BUILT_IN",
    "Arguments",
    "Constraint",
    "Evidence",
    "Fact",
    "Flags",
    "Framework",
    "Invocation",
    "Launcher",
    "LogStyle",
    "Option",
    "Ranks",
    "Setting",
    "TrainerTraits",
    "Training",
    "chunk_layers",
    "find_framework",
    "generation_batch",
]
