"""The rules that a valid layout satisfies: the general ones, the trainer's and the user's."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from raytuner.core.axis_table import OUTER_AXES
from raytuner.core.candidate import Candidate
from raytuner.core.expressions import Evaluator, compile_expression, layout_variables
from raytuner.job.settings import SpaceSettings
from raytuner.model.description import rounded_layers

WHOLE_CANDIDATE = "candidate"

MUST_ADD_UP = {"gpu_count", "batch", "layers"}
"""A layout that breaks one of these is a mistake, even where the user lists it."""
CANNOT_RUN = {"attention_heads", "hidden_size", "experts", "expert_ranks"}
CAPS = {"mp_cap", "pp_cap", "vpp_cap"}
"""These only narrow what `auto` stands for."""

_DIVIDED_BY_MP = {
    "attention_heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "hidden_size": "hidden_size",
    "vocab_size": "vocab_size",
}


@dataclass(frozen=True)
class Rule:
    """Adapters know this class as `Constraint`. In the layout that `holds` gets, an unused axis may be None."""

    name: str
    reason: str
    holds: Callable[[Candidate], bool]
    level: str = WHOLE_CANDIDATE
    """Optional, for speed: the last axis in grid order that `holds` reads.

    Enumeration then tests the rule before it loops over the later axes, so `holds` cannot see those.
    """


def broken_rules(rules: Iterable[Rule], layout: Candidate) -> list[Rule]:
    """One rule for each name, as a rule may be split into parts that are tested at different levels."""
    return list({rule.name: rule for rule in rules if not rule.holds(layout)}.values())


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


def expression_variables(settings: SpaceSettings) -> dict[str, Evaluator]:
    constants = {**settings.model.stated, "gpus_per_node": settings.cluster.gpus_per_node}
    own_axes = (*settings.axes.custom, *settings.axes.refined_ops, *dict(settings.axes.reference_settings))
    return layout_variables(constants, own_axes)


def constraint_rules(settings: SpaceSettings) -> list[Rule]:
    variables = expression_variables(settings)
    return [
        Rule(f"constraint {text}", "one of your constraints", compile_expression(text, variables, "constraint"))
        for text in settings.constraints
    ]


def general_rules(settings: SpaceSettings) -> list[Rule]:
    return [*_cluster_rules(settings), *_model_rules(settings), *_schedule_rules(settings.global_batch_size or 1)]


def _cluster_rules(settings: SpaceSettings) -> list[Rule]:
    nodes, gpus_per_node, gpus = settings.cluster.nodes, settings.cluster.gpus_per_node, settings.cluster.gpus
    selectors = settings.axes.selectors
    count = f"dp x sharding x mp x pp{' x cp' if selectors['cp_degree'] else ''} must equal the {gpus} GPUs"
    rules = [
        # The partial product only saves work: it cuts the loops short.
        Rule("gpu_count", count, lambda c: gpus % (c.mp_degree * c.sharding_degree * c.pp_degree) == 0, "pp_degree"),
        Rule(
            "gpu_count",
            count,
            lambda c: c.dp_degree * c.sharding_degree * c.mp_degree * c.pp_degree * (c.cp_degree or 1) == gpus,
            "cp_degree" if selectors["cp_degree"] or settings.layouts_csv else "dp_degree",
        ),
    ]
    if selectors["cp_degree"]:
        rules.append(
            Rule(
                "gpu_count",
                count,
                lambda c: gpus % (c.dp_degree * c.sharding_degree * c.mp_degree * c.pp_degree) == 0,
                "dp_degree",
            )
        )
    if selectors["mp_degree"] == "auto" and settings.caps_mp:
        domain = max(settings.cluster.nvlink_domain or 0, gpus_per_node)
        reason = f"an automatic mp must divide a node's {gpus_per_node} GPUs (enable_mp_prune)"
        if domain > gpus_per_node:
            reason = f"an automatic mp stays within a node, or whole nodes of {domain} GPUs on NVLink (enable_mp_prune)"

        def is_on_nvlink(c: Candidate) -> bool:
            return gpus_per_node % c.mp_degree == 0 or (c.mp_degree % gpus_per_node == 0 and c.mp_degree <= domain)

        rules.append(Rule("mp_cap", reason, is_on_nvlink, "mp_degree"))
    if selectors["pp_degree"] == "auto" and settings.caps_pp and nodes > 1:
        reason = f"an automatic pp is at most nodes + 1 = {nodes + 1} (enable_pp_prune)"
        rules.append(Rule("pp_cap", reason, lambda c: c.pp_degree <= nodes + 1, "pp_degree"))
    return rules


def _mp_divides(name: str, key: str, size: int) -> Rule:
    return Rule(name, f"mp must divide {key} = {size}", lambda c: size % c.mp_degree == 0, "mp_degree")


def _layer_rules(settings: SpaceSettings) -> list[Rule]:
    layers, may_be_uneven = settings.model.layer_count, settings.allows_uneven_pipeline

    def chunks_are_even(c: Candidate) -> bool:
        return (may_be_uneven and c.vpp_degree == 1) or layers % (c.pp_degree * c.vpp_degree) == 0

    if settings.interleaves_unevenly:
        return _uneven_interleaving_rules(layers, settings.axes.selectors["vpp_degree"] == "auto")
    if may_be_uneven:
        reason = f"pp is at most num_layers = {layers}, and with vpp above 1, pp x vpp must divide it"
        stages = Rule("layers", reason, lambda c: c.pp_degree <= layers, "pp_degree")
    else:
        reason = f"pp x vpp must divide num_layers = {layers}"
        stages = Rule("layers", reason, lambda c: layers % c.pp_degree == 0, "pp_degree")
    return [stages, Rule("layers", reason, chunks_are_even, "vpp_degree")]


def _uneven_interleaving_rules(layers: int, is_auto: bool) -> list[Rule]:
    reason = f"pp is at most num_layers = {layers}, and pp x vpp at most 2 more, for the embedding and the loss"
    rules = [
        Rule("layers", reason, lambda c: c.pp_degree <= layers, "pp_degree"),
        Rule("layers", reason, lambda c: c.pp_degree * c.vpp_degree <= layers + 2, "vpp_degree"),
    ]
    totals = sorted({layers, rounded_layers(layers)})
    cap = Rule(
        "vpp_cap",
        f"with an automatic vpp above 1, pp x vpp divides {' or '.join(map(str, totals))}, so that chunks are alike",
        lambda c: c.vpp_degree == 1 or any(total % (c.pp_degree * c.vpp_degree) == 0 for total in totals),
        "vpp_degree",
    )
    return [*rules, cap] if is_auto else rules


def _model_rules(settings: SpaceSettings) -> list[Rule]:
    stated = settings.model.stated
    rules = [_mp_divides(name, key, stated[key]) for name, key in _DIVIDED_BY_MP.items() if key in stated]
    rules += [
        *_layer_rules(settings),
        Rule(
            "expert_ranks",
            "ep must divide dp x sharding x cp, whose ranks it reuses",
            lambda c: c.dp_degree * c.sharding_degree * (c.cp_degree or 1) % (c.ep_degree or 1) == 0,
            "ep_degree",
        ),
    ]
    if experts := stated.get("num_experts"):
        reason = f"ep must divide num_experts = {experts}"
        rules.append(Rule("experts", reason, lambda c: experts % (c.ep_degree or 1) == 0, "ep_degree"))
    if tokens := stated.get("seq_length"):
        always = settings.axes.unsearched.get("sequence_parallel") and not settings.axes.selectors["sequence_parallel"]
        rules += [
            Rule(
                "context_length",
                f"2 x cp must divide seq_length = {tokens}",
                lambda c: (c.cp_degree or 1) == 1 or tokens % (2 * (c.cp_degree or 1)) == 0,
                "cp_degree",
            ),
            Rule(
                "sequence_length",
                f"under sequence parallelism, mp x cp must divide seq_length = {tokens}",
                lambda c: not (always or c.sequence_parallel) or tokens % (c.mp_degree * (c.cp_degree or 1)) == 0,
                "sequence_parallel",
            ),
        ]
    return rules


def _schedule_rules(batch: int) -> list[Rule]:
    def micro_batches(c: Candidate) -> int:
        return batch // (c.dp_degree * c.sharding_degree * c.micro_batch_size)

    return [
        Rule(
            "pipeline_stage",
            "a pipeline with sharding needs ZeRO stage 1",
            lambda c: c.sharding_stage <= 1 or c.pp_degree == 1 or c.sharding_degree == 1,
            "sharding_stage",
        ),
        Rule(
            "batch",
            f"dp x sharding x micro batch must divide global_batch_size = {batch}",
            lambda c: batch % (c.dp_degree * c.sharding_degree * c.micro_batch_size) == 0,
            "micro_batch_size",
        ),
        Rule(
            "pipeline_fill",
            "a step needs at least as many micro-batches as pipeline stages",
            lambda c: micro_batches(c) >= c.pp_degree,
            "micro_batch_size",
        ),
        Rule(
            "interleaving_depth",
            "vpp above 1 needs pp of 3 or more",
            lambda c: c.vpp_degree == 1 or c.pp_degree >= 3,
            "vpp_degree",
        ),
        Rule(
            "interleaving_batches",
            "vpp above 1 needs pp to divide the number of micro-batches",
            lambda c: c.vpp_degree == 1 or micro_batches(c) % c.pp_degree == 0,
            "vpp_degree",
        ),
    ]
