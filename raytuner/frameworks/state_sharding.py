"""What the trainers with ZeRO or FSDP have in common: the user's own choice, the rules, and the checkpoints."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from raytuner import Candidate, Job
from raytuner.frameworks import Constraint, Fact, Ranks

FSDP_STRATEGIES = ("full_shard", "shard_grad_op", "no_shard", "hybrid_shard", "hybrid_shard_zero2")
"""In accelerate's order, whose old config files number them from 1."""


@dataclass(frozen=True)
class StateSharding:
    engine: str = "DDP"
    """DDP, DeepSpeed or FSDP."""
    stage: int = 0
    offload: str = "none"
    is_hybrid: bool = False
    """FSDP shards within each node, and replicates between nodes."""

    def __str__(self) -> str:
        return f"ZeRO stage {self.stage}" if self.engine == "DeepSpeed" else self.engine

    def under(self, layout: Candidate) -> "StateSharding":
        """What becomes of the user's choice in a layout. An offload that is not searched stays."""
        offload, stage = layout.offload or self.offload, layout.sharding_stage
        if layout.num_gpus == 1:
            # One GPU has nothing to shard, but a stage is still what makes offload work.
            needs_stage_3 = offload == "all" and (self.engine == "DeepSpeed" or not self.stage)
            stage = 3 if needs_stage_3 else self.stage or 2 * (offload != "none")
        engine = "DeepSpeed" if self.engine == "DeepSpeed" else "FSDP" if stage else "DDP"
        return replace(
            self, engine=engine, stage=stage, offload=offload, is_hybrid=bool(stage) and layout.dp_degree > 1
        )

    def as_layout(self, ranks: Ranks, micro_batch: Fact | None) -> dict[str, Any]:
        shards = ranks.per_node if self.is_hybrid else ranks.total
        sharding = {"sharding_degree": shards, "sharding_stage": self.stage} if self.stage else {}
        return {**sharding, "micro_batch_size": micro_batch and micro_batch.value, "offload": self.offload}

    @property
    def checkpoint_form(self) -> tuple[str, int]:
        """DeepSpeed's stages 1 and 2 share a form, and so do FSDP's."""
        return self.engine, {2: 1}.get(self.stage, self.stage) if self.engine == "DeepSpeed" else 0


def sharding_rules(own: StateSharding, job: Job) -> Iterator[Constraint]:
    reason = "the state is sharded over all data-parallel ranks or none, so dp and sharding cannot both be above 1"
    node = job.gpus_per_node if own.is_hybrid else None
    yield Constraint(
        "zero_group",
        reason,
        lambda c: c.dp_degree == 1 or not c.is_sharded or c.sharding_degree == node,
        "sharding_stage",
    )
    if own.engine != "DeepSpeed":
        reason = "FSDP has only stages 2 and 3; DeepSpeed has stage 1"
        yield Constraint("fsdp_stage", reason, lambda c: not c.is_sharded or c.sharding_stage > 1, "sharding_stage")
    if own.offload == "none" and not job.offload:
        return
    way_out = "" if job.offload else ". Your command offloads; set `offload: auto` to try layouts without that"
    reason = f"offload needs sharding{way_out}"
    yield Constraint(
        "offload_sharding", reason, lambda c: (c.offload or own.offload) == "none" or c.is_sharded or c.num_gpus == 1
    )
    if own.engine == "DeepSpeed":
        reason = f"offloading the weights needs ZeRO stage 3{way_out}"
        yield Constraint(
            "offload_stage",
            reason,
            lambda c: (c.offload or own.offload) != "all" or c.sharding_stage == 3 or c.num_gpus == 1,
        )
    else:
        yield Constraint("fsdp_offload", "FSDP offloads all or nothing", lambda c: c.offload != "optimizer")


def sharding_cautions(own: StateSharding, layout: Candidate, resumed: object) -> Iterator[str]:
    """`resumed` is the checkpoint that the command goes on from, if any."""
    if (new := own.under(layout)).checkpoint_form == own.checkpoint_form:
        return
    keep = f"set sharding_stage to {own.stage} and dp_degree to 1" if own.stage else "set sharding_degree to 1"
    if resumed:
        convert = "convert it with DeepSpeed's ds_to_universal, " if own.engine == "DeepSpeed" and own.stage else ""
        yield (
            f"the winner uses {new} and your command uses {own}, so it cannot load the optimizer's state in the "
            f"checkpoint that it resumes from. Either {convert}start from its weights alone, or {keep} and run again"
        )
    else:
        merge = "; DeepSpeed's zero_to_fp32.py merges the shards" if new.engine == "DeepSpeed" and new.stage else ""
        yield (
            f"the winner uses {new} and your command uses {own}, so it saves checkpoints in another form, and cannot "
            f"resume from earlier ones{merge}. To keep the form, {keep} and run again"
        )


def fsdp_sharding(strategy: Any, offloads: bool) -> StateSharding:
    """`strategy` is its name or number, or the second version's `reshard_after_forward`."""
    name = str(strategy).lower()
    name = FSDP_STRATEGIES[int(name) - 1] if name in ("1", "2", "3", "4", "5") else name
    if name == "no_shard":
        return StateSharding("FSDP")
    stage = 2 if name in ("false", "shard_grad_op") or "zero2" in name else 3
    return StateSharding("FSDP", stage, "all" if offloads else "none", "hybrid" in name)


def fsdp_strategy(sharding: StateSharding) -> str:
    if sharding.is_hybrid:
        return "hybrid_shard" if sharding.stage == 3 else "hybrid_shard_zero2"
    return "full_shard" if sharding.stage == 3 else "shard_grad_op"
