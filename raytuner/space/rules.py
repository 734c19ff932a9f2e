"""The named rules that a valid layout satisfies."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from raytuner.config.schema import AXES, OPTIONAL_AXES, Job
from raytuner.config.settings import cluster_shape
from raytuner.frameworks.limits import framework_constraints
from raytuner.frameworks.registry import job_framework
from raytuner.space.axes import SHORT_NAMES
from raytuner.space.candidate import NEUTRAL_VALUES
from raytuner.space.expressions import Evaluator, compile_condition
from raytuner.space.patterns import compile_pattern

WHOLE_CANDIDATE = "candidate"
_LEVELS = {*AXES, *OPTIONAL_AXES} - {"use_recompute", "recompute_granularity"}


@dataclass(frozen=True)
class Rule:
    name: str
    reason: str
    level: str
    """The innermost axis that `holds` reads, so that enumeration can test it before the loops within."""
    holds: Callable[[Any], bool]


def job_rules(job: Job) -> list[Rule]:
    general = [*_cluster_rules(job), *_shape_rules(job), *_schedule_rules(job)]
    if (framework := job_framework(job)) is None:
        return [*general, *user_rules(job)]
    kept = [rule for rule in general if rule.name not in framework.waived_rules]
    return [*kept, *framework_rules(job), *user_rules(job)]


def framework_rules(job: Job) -> list[Rule]:
    framework = job_framework(job)
    return [
        # A listed row may break a rule of thumb, but a rule on the whole candidate bars it.
        Rule(
            each.name,
            each.reason,
            each.level if each.level in _LEVELS and not job.configs_csv else WHOLE_CANDIDATE,
            each.holds,
        )
        for each in (framework_constraints(job, framework) if framework else ())
    ]


def broken_rules(rules: list[Rule], candidate: Any) -> list[Rule]:
    return list({rule.name: rule for rule in rules if not rule.holds(candidate)}.values())


def _cluster_rules(job: Job) -> list[Rule]:
    nodes, gpus_per_node = cluster_shape(job)
    gpus = nodes * gpus_per_node
    product = "dp x sharding x mp x pp" + (" x cp" if job.cp_degree else "")
    count = f"{product} must equal the {gpus} GPUs"
    rules = [
        # The partial product only saves work: it cuts the loops short.
        Rule(
            "gpu_count",
            count,
            "pp_degree",
            lambda c: gpus % (c.mp_degree * c.sharding_degree * c.pp_degree) == 0,
        ),
        Rule(
            "gpu_count",
            count,
            "cp_degree" if job.cp_degree or job.configs_csv else "dp_degree",
            lambda c: c.dp_degree * c.sharding_degree * c.mp_degree * c.pp_degree * (c.cp_degree or 1) == gpus,
        ),
    ]
    if job.mp_degree == "auto" and job.enable_mp_prune:
        reason = f"an automatic mp must divide a node's {gpus_per_node} GPUs (enable_mp_prune)"
        rules.append(Rule("mp_cap", reason, "mp_degree", lambda c: gpus_per_node % c.mp_degree == 0))
    if job.pp_degree == "auto" and job.enable_pp_prune and nodes > 1:
        reason = f"an automatic pp is at most nodes + 1 = {nodes + 1} (enable_pp_prune)"
        rules.append(Rule("pp_cap", reason, "pp_degree", lambda c: c.pp_degree <= nodes + 1))
    return rules


def _mp_divides(name: str, key: str, size: int) -> Rule:
    return Rule(name, f"mp must divide {key} = {size}", "mp_degree", lambda c: size % c.mp_degree == 0)


def _layer_rules(layers: int, may_be_uneven: bool) -> list[Rule]:
    def chunks_are_even(c: Any) -> bool:
        return (may_be_uneven and c.vpp_degree == 1) or layers % (c.pp_degree * c.vpp_degree) == 0

    if may_be_uneven:
        reason = f"pp is at most num_layers = {layers}, and with vpp above 1, pp x vpp must divide it"
        stages = Rule("layers", reason, "pp_degree", lambda c: c.pp_degree <= layers)
    else:
        reason = f"pp x vpp must divide num_layers = {layers}"
        stages = Rule("layers", reason, "pp_degree", lambda c: layers % c.pp_degree == 0)
    return [stages, Rule("layers", reason, "vpp_degree", chunks_are_even)]


def _shape_rules(job: Job) -> list[Rule]:
    model = job.model_cfg
    layers, tokens, experts = model.num_layers, model.seq_length, model.num_experts
    sizes = {
        "attention_heads": "num_attention_heads",
        "kv_heads": "num_key_value_heads",
        "hidden_size": "hidden_size",
        "vocab_size": "vocab_size",
    }
    rules = [_mp_divides(name, key, getattr(model, key)) for name, key in sizes.items() if getattr(model, key)]
    rules += [
        *_layer_rules(layers, job.uneven_pipeline),
        Rule(
            "expert_ranks",
            "ep must divide dp x sharding x cp, whose ranks it reuses",
            "ep_degree",
            lambda c: c.dp_degree * c.sharding_degree * (c.cp_degree or 1) % (c.ep_degree or 1) == 0,
        ),
    ]
    if experts:
        reason = f"ep must divide num_experts = {experts}"
        rules.append(Rule("experts", reason, "ep_degree", lambda c: experts % (c.ep_degree or 1) == 0))
    if tokens:
        always = job.use_sequence_parallel and not job.sequence_parallel
        rules += [
            Rule(
                "context_length",
                f"2 x cp must divide seq_length = {tokens}",
                "cp_degree",
                lambda c: (c.cp_degree or 1) == 1 or tokens % (2 * c.cp_degree) == 0,
            ),
            Rule(
                "sequence_length",
                f"under sequence parallelism, mp x cp must divide seq_length = {tokens}",
                "sequence_parallel",
                lambda c: not (always or c.sequence_parallel) or tokens % (c.mp_degree * (c.cp_degree or 1)) == 0,
            ),
        ]
    return rules


def _schedule_rules(job: Job) -> list[Rule]:
    batch = job.model_cfg.global_batch_size or 1

    def micro_batches(c: Any) -> int:
        return batch // (c.dp_degree * c.sharding_degree * c.micro_batch_size)

    return [
        Rule(
            "pipeline_stage",
            "a pipeline with sharding needs ZeRO stage 1",
            "sharding_stage",
            lambda c: c.sharding_stage <= 1 or c.pp_degree == 1 or c.sharding_degree == 1,
        ),
        Rule(
            "batch",
            f"dp x sharding x micro batch must divide global_batch_size = {batch}",
            "micro_batch_size",
            lambda c: batch % (c.dp_degree * c.sharding_degree * c.micro_batch_size) == 0,
        ),
        Rule(
            "pipeline_fill",
            "a step needs at least as many micro-batches as pipeline stages",
            "micro_batch_size",
            lambda c: micro_batches(c) >= c.pp_degree,
        ),
        Rule(
            "interleaving_depth",
            "vpp above 1 needs pp of 3 or more",
            "vpp_degree",
            lambda c: c.vpp_degree == 1 or c.pp_degree >= 3,
        ),
        Rule(
            "interleaving_batches",
            "vpp above 1 needs pp to divide the number of micro-batches",
            "vpp_degree",
            lambda c: c.vpp_degree == 1 or micro_batches(c) % c.pp_degree == 0,
        ),
    ]


def user_rules(job: Job) -> list[Rule]:
    def forbid(pattern: str) -> Rule:
        matches = compile_pattern(pattern)
        reason = "matches your invalid_strategy"
        return Rule(f"invalid_strategy {pattern}", reason, WHOLE_CANDIDATE, lambda c: not matches(c))

    variables = expression_variables(job)
    return [forbid(pattern) for pattern in job.invalid_strategy] + [
        Rule(
            f"constraint {text}",
            "one of your constraints",
            WHOLE_CANDIDATE,
            compile_condition(text, variables),
        )
        for text in job.constraints
    ]


def expression_variables(job: Job) -> dict[str, Evaluator]:
    def constant(value: Any) -> Evaluator:
        return lambda _: value

    def extra_axis(name: str) -> Evaluator:
        return lambda c: dict(c.custom + c.refined)[name]

    def neutral_if_blank(name: str) -> Evaluator:
        return lambda c: getattr(c, name) or NEUTRAL_VALUES[name]

    sizes = {key: value for key, value in vars(job.model_cfg).items() if isinstance(value, int)}
    variables = {key: constant(value) for key, value in sizes.items()}
    variables["gpus_per_node"] = constant(job.gpus_per_node)
    derived = ("gradient_accumulation_steps", "global_batch_size", "num_gpus", "nodes")
    variables |= {name: attrgetter(name) for name in (*AXES, *OPTIONAL_AXES, *derived)}
    variables |= {name: neutral_if_blank(name) for name in NEUTRAL_VALUES}
    aliases = SHORT_NAMES | {"acc_steps": "gradient_accumulation_steps"}
    variables |= {alias: variables[name] for alias, name in aliases.items()}
    return variables | {name: extra_axis(name) for name in (*job.custom_search_dim, *job.refined_recompute)}
