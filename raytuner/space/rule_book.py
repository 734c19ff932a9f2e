"""All the rules of one job: the general ones, the trainer's and the user's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from raytuner.core.rule import WHOLE_CANDIDATE, Rule
from raytuner.job.settings import SpaceSettings
from raytuner.space.enumeration import OUTER_AXES
from raytuner.space.general_rules import general_rules
from raytuner.space.user_constraints import constraint_rules


@dataclass(frozen=True)
class TrainerRules:
    """What a framework hands to the space."""

    added: Sequence[Rule] = ()
    waived: Sequence[str] = ()
    """The names of the general rules that this trainer does not have."""
    lacking_axes: Sequence[str] = ()


class RuleBook:
    def __init__(self, settings: SpaceSettings, trainer: TrainerRules, forbidden: Sequence[Rule] = ()) -> None:
        """`forbidden` holds further rules of the user's."""
        self.trainer = trainer
        self.general = [rule for rule in general_rules(settings) if rule.name not in trainer.waived]
        # A CSV row is kept with a warning if it breaks a rule that has a level. The trainer's rules must bar the
        # row, so for a CSV they lose their levels.
        early_levels = () if settings.layouts_csv else [axis.name for axis in OUTER_AXES]
        added = [r if r.level in early_levels else replace(r, level=WHOLE_CANDIDATE) for r in trainer.added]
        self.all = [*self.general, *added, *forbidden, *constraint_rules(settings)]
