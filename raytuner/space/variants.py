"""Which speed settings may be changed on which layout. A layout with changed settings is a variant of that layout."""

from collections.abc import Iterable
from dataclasses import replace

from raytuner.core.candidate import Candidate
from raytuner.core.expressions import compile_expression
from raytuner.core.speed_setting import Change
from raytuner.job.settings import SpaceSettings
from raytuner.space.rules import constraint_rules, expression_variables


class VariantRules:
    """It holds closures, so nothing that is pickled keeps one."""

    def __init__(self, settings: SpaceSettings) -> None:
        self._variables, self._constraints = expression_variables(settings), constraint_rules(settings)
        self._conditions = {
            (setting.name, option.value): compile_expression(text, self._variables, "condition")
            for setting in settings.axes.speed_settings
            for option in setting.options
            if (text := " and ".join(f"({each})" for each in (setting.where, option.where) if each))
        }

    def allows(self, variant: Candidate) -> bool:
        return not self._unmet(variant) and all(rule.holds(variant) for rule in self._constraints)

    def under(self, layout: Candidate, changes: Iterable[Change]) -> Candidate:
        """The layout with those of the changes that it can have."""
        variant = with_changes(layout, changes)
        while unmet := self._unmet(variant):
            variant = with_changes(layout, [each for each in variant.changed_settings if each not in unmet])
        return variant if self.allows(variant) else with_changes(layout, ())

    def _unmet(self, variant: Candidate) -> list[Change]:
        conditions = self._conditions
        return [each for each in variant.changed_settings if each in conditions and not conditions[each](variant)]


def with_changes(layout: Candidate, changes: Iterable[Change]) -> Candidate:
    """In place of the changes that it has. Of two values for one setting, the later counts."""
    values = dict(changes)
    changed = tuple((name, values[name]) for name, own in layout.reference_settings if values.get(name, own) != own)
    return replace(layout, changed_settings=changed)
