"""What raytuner knows of each trainer. Subclass `Framework` to add one."""

from raytuner.frameworks.base import Framework
from raytuner.frameworks.invocation import Invocation
from raytuner.frameworks.registry import BUILT_IN, find_framework
from raytuner.logs.formats import LogStyle
from raytuner.space.rules import Rule as Constraint

__all__ = ["BUILT_IN", "Constraint", "Framework", "Invocation", "LogStyle", "find_framework"]
