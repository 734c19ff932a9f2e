"""What raytuner knows of each trainer. Subclass `Framework` to add one."""

from raytuner.frameworks.base import Constraint, Framework, LogStyle
from raytuner.frameworks.invocation import Invocation
from raytuner.frameworks.registry import BUILT_IN, find_framework

__all__ = ["BUILT_IN", "Constraint", "Framework", "Invocation", "LogStyle", "find_framework"]
