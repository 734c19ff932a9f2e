"""torchtitan. It has no flag for a layout, so each one gets a recipe that wraps the user's."""

import contextlib
import json
import logging
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from pprint import pformat
from typing import Any, ClassVar

from raytuner import Candidate, InputError
from raytuner.frameworks import (
    Constraint,
    Evidence,
    Fact,
    Framework,
    Invocation,
    LogStyle,
    Ranks,
    Setting,
    TrainerTraits,
    Training,
)
from raytuner.frameworks.torchtitan.settings import AS_IT_IS, titan_settings

logger = logging.getLogger("raytuner")
_MODULE = "raytuner_recipe"


class TorchTitan(Framework):
    axes: ClassVar[dict[str, Any]] = {
        **dict.fromkeys(("dp_degree", "mp_degree", "pp_degree", "vpp_degree", "cp_degree", "ep_degree"), "auto"),
        "sharding_degree": "auto",
        "sharding_stage": [2, 3],
        "sequence_parallel": "auto",
        "micro_batch_size": "auto",
        "use_recompute": "auto",
        "recompute_granularity": ["full", "core_attn"],
        "offload": ["none", "all"],
    }
    example_command = "python -m torchtitan.train --module torchtitan_recipes.models.llama3 --config llama3_8b"
    log_style = LogStyle(
        "tps",
        step_pattern=r"step: *(\d+)",
        memory_pattern=r"memory: *([\d.]+)GiB\(",
        memory_unit_mib=1024,
        unit="tokens/s/gpu",
    )
    defaults: ClassVar[dict[str, Any]] = {"use_sequence_parallel": True, "sharding_stage": "auto"}
    waived_rules = ("pipeline_stage", "interleaving_depth", "expert_ranks")
    has_uneven_pipeline = True

    def recognize_command(self, call: Invocation) -> Fact | None:
        is_ours = "torchtitan.train" in " ".join(call.words[:3]).replace("/", ".")
        return Fact(Evidence.MODULE, "the module torchtitan.train") if is_ours else None

    def load_training(self, call: Invocation, ranks: Ranks) -> Training | None:
        """A recipe is Python, so it has to be loaded, and by the trainer's own interpreter."""
        module, function = call.get("--module") or "", call.get("--config") or ""
        try:
            printed = call.run_python(_source_of("recipe_reader"), module, function, str(ranks.total))
        except InputError as error:
            logger.warning("the recipe %s.%s cannot be loaded here (%s)", module, function, error)
            return None
        model_cfg, layout = json.loads(printed.splitlines()[-1])
        training = Training(layout=layout)
        training.state(**{key: Fact(value, f"the recipe {function}") for key, value in model_cfg.items()})
        if unread := model_cfg["unmodelled"]:
            logger.warning(
                "the estimates leave out the recipe's %s; pass --model with its Hugging Face config", ", ".join(unread)
            )
        return training

    def trainer_traits(self, call: Invocation) -> TrainerTraits:
        return TrainerTraits(
            is_known=True,
            has_fused_kernels=False,
            has_fastest_attention=False,
            # Its default policy keeps the outputs of the matrices and of the attention.
            selectively_recomputed=frozenset({"norms", "mlp_activation", "expert_activation"}),
            keeps_gathered_inputs=True,
            frees_gradients=True,
            context_stage=3,
            experts_ignore_tensor_ranks=True,
            lightens_end_stages=True,
            overlaps_gradients=True,
            overlaps_pipeline_sends=True,
        )

    def oldest_releases(self, call: Invocation) -> dict[str, str]:
        return {"torchtitan": "0.4"}

    def constraints(self, call: Invocation) -> Iterator[Constraint]:
        model = call.job.model_cfg
        reason = "vpp above 1 needs pp of 2 or more"
        yield Constraint("interleaving_depth", reason, lambda c: c.vpp_degree == 1 or c.pp_degree > 1, "vpp_degree")
        yield Constraint(
            "expert_ranks",
            "ep must divide sharding x cp x mp, whose ranks it reuses",
            lambda c: (
                (c.sharding_degree if c.is_sharded else 1) * (c.cp_degree or 1) * c.mp_degree % (c.ep_degree or 1) == 0
            ),
            "sharding_stage",
        )
        yield Constraint(
            "interleaving_chunks",
            "torchtitan takes a number of layers per chunk, and none gives exactly pp x vpp chunks",
            lambda c: c.vpp_degree == 1 or _interleaved_split(model.num_layers, c.pp_degree * c.vpp_degree) is not None,
            "vpp_degree",
        )
        if call.job.offload:
            yield Constraint("offload_sharding", "offload needs sharding", lambda c: c.offload != "all" or c.is_sharded)
        if model.num_experts:
            reason = "a mixture of experts needs ep of at least mp"
            yield Constraint("expert_width", reason, lambda c: (c.ep_degree or 1) >= c.mp_degree, "ep_degree")
        if model.tie_word_embeddings:
            reason = "tied embeddings rule out a pipeline"
            yield Constraint("tied_embeddings", reason, lambda c: c.pp_degree == 1, "pp_degree")
        if heads := model.num_key_value_heads or model.num_attention_heads:
            yield Constraint(
                "context_heads",
                f"cp splits the heads of the default attention, so mp x cp must divide the {heads} key-value heads",
                lambda c: heads % (c.mp_degree * (c.cp_degree or 1)) == 0,
                "cp_degree",
            )

    def settings(self, call: Invocation) -> Iterator[Setting]:
        return titan_settings(call)

    def configure(self, call: Invocation, layout: Candidate) -> None:
        if not (call.get("--module") and call.get("--config")):
            raise call.error("the command needs --module and --config, as torchtitan 0.4 takes them")
        call.write_module(_MODULE, _recipe(call, layout))
        call.set("--module", _MODULE)
        call.set("--config", "tuned")

    def shorten(self, call: Invocation, layout: Candidate) -> None:
        call.set("--config", "trial")
        call.set("--output-dir", f"{call.trial_dir}/output")
        call.remove("--resume-step")

    def fake_peers(self, call: Invocation, layout: Candidate) -> None:
        call.set("--config", "rehearsal")
        call.env["NGPU"] = str(layout.num_gpus)

    def cautions(self, call: Invocation, layout: Candidate) -> list[str]:
        # Where the recipe cannot be loaded, the real training prints the same line as it starts.
        with contextlib.suppress(InputError):
            if layout.pp_degree > 1:
                return re.findall(r"(?m)^raytuner: (.*)", call.run_python(f"{_recipe(call, layout)}\ntuned()"))
        return []


@cache
def _source_of(module: str) -> str:
    return Path(__file__).with_name(f"{module}.py").read_text(encoding="utf-8")


def _recipe(call: Invocation, layout: Candidate) -> str:
    granularity = {"full": "full", "core_attn": "selective"}.get(layout.recompute_granularity or "", "none")
    values = {
        "module": call.get("--module"),
        "function": call.get("--config"),
        "parallelism": _parallelism(layout, call.job.model_cfg.num_layers),
        **{name: getattr(layout, name) for name in ("vpp_degree", "micro_batch_size", "global_batch_size", "offload")},
        "recompute": None if layout.use_recompute is None else granularity,
        "trial_steps": call.trial_steps,
        "settings": {name: value for name, value in layout.settings.items() if value != AS_IT_IS},
    }
    return _source_of("recipe").replace("Any] = {}", f"Any] = \\\n{pformat(values, sort_dicts=False)}", 1)


def _interleaved_split(layers: int, chunks: int) -> tuple[int, int] | None:
    """The layers per chunk, and as how many layers the embedding and the loss count together."""
    per_chunk = -(-layers // chunks)
    ends = min(per_chunk * chunks - layers, 2)
    return (per_chunk, ends) if -(-(layers + ends) // per_chunk) == chunks else None


def _parallelism(c: Candidate, layers: int) -> dict[str, Any]:
    has_pipeline, interleaves = c.pp_degree > 1, c.vpp_degree > 1
    per_chunk, ends = (interleaves and _interleaved_split(layers, c.pp_degree * c.vpp_degree)) or (None, 0)
    # By default torchtitan reshards after the forward pass, except in a pipeline.
    reshard = "never" if c.sharding_stage == 2 else "always" if c.sharding_stage == 3 and has_pipeline else "default"
    return {
        "data_parallel_replicate_degree": c.dp_degree,
        "data_parallel_shard_degree": c.sharding_degree,
        "fsdp_reshard_after_forward": reshard,
        "tensor_parallel_degree": c.mp_degree,
        "enable_sequence_parallel": bool(c.sequence_parallel),
        "context_parallel_degree": c.cp_degree,
        "expert_parallel_degree": c.ep_degree,
        "pipeline_parallel_degree": c.pp_degree,
        "num_pp_microbatches": c.gradient_accumulation_steps if has_pipeline else 1,
        "pipeline_parallel_layers_per_stage": per_chunk,
        "pipeline_parallel_module_fqns_per_model_part": None,
        "pipeline_parallel_first_stage_less_layers": int(ends == 2),
        "pipeline_parallel_last_stage_less_layers": int(ends > 0),
    }
