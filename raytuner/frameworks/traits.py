"""What is known of how each built-in framework holds memory and overlaps traffic, under the user's own flags."""

from collections.abc import Callable
from dataclasses import replace

from raytuner.core.errors import InputError
from raytuner.frameworks.huggingface import trainer_engine
from raytuner.frameworks.invocation import Invocation
from raytuner.frameworks.megatron_checkpoints import with_scripts_flags
from raytuner.frameworks.megatron_layout import splits_optimizer_over_context
from raytuner.frameworks.trainer_arguments import TrainerArguments
from raytuner.job.schema import Job
from raytuner.model.traits import TrainerTraits

_PLAIN_PYTORCH = TrainerTraits(
    is_known=True, has_fused_kernels=False, has_fastest_attention=False, frees_gradients=True, overlaps_gradients=True
)


def trainer_traits(job: Job) -> TrainerTraits:
    # Without a command, the job's keys are all that there is to go by.
    general = TrainerTraits(follows_the_job=not job.command, context_stage=int(job.sharding_stage != (0,)))
    read = _BY_FRAMEWORK.get(job.framework or "")
    return read(Invocation(job, job.command or ()), general) if read else general


def _megatron(call: Invocation, general: TrainerTraits) -> TrainerTraits:
    flags = with_scripts_flags(call)

    def has(flag: str) -> bool:
        """A job with no command yet is taken to be for a well-configured one."""
        return flags.has(flag) or not call.job.command

    return TrainerTraits(
        is_known=True,
        has_fastest_attention=True,
        offloads_gradients=False,
        context_stage=int(splits_optimizer_over_context(call)),
        experts_ignore_tensor_ranks=flags.get("--expert-tensor-parallel-size") == "1",
        weighs_experts_early=True,
        lightens_end_stages=True,
        overlaps_gradients=has("--overlap-grad-reduce"),
        overlaps_tensor_traffic=has("--tp-comm-overlap"),
        overlaps_handovers=not flags.has("--no-overlap-p2p-communication"),
        overlaps_context_traffic=True,
        overlaps_expert_traffic=flags.has("--overlap-moe-expert-parallel-comm"),
    )


def _torchtitan(call: Invocation, general: TrainerTraits) -> TrainerTraits:
    return replace(
        _PLAIN_PYTORCH,
        keeps_gathered_inputs=True,
        context_stage=3,
        experts_ignore_tensor_ranks=True,
        lightens_end_stages=True,
        overlaps_handovers=True,
    )


def _huggingface(call: Invocation, general: TrainerTraits) -> TrainerTraits:
    try:
        arguments = TrainerArguments(call)
        is_deepspeed, optimizer = trainer_engine(call, arguments).own.engine == "DeepSpeed", arguments.get("optim")
        syncs_each_batch = "sync_each_batch" in str(arguments.get("accelerator_config"))
    except InputError:
        # A bad file is reported when the command is built.
        return general
    return replace(
        _PLAIN_PYTORCH,
        follows_the_job=general.follows_the_job,
        frees_gradients=not is_deepspeed,
        has_gradient_buckets=not is_deepspeed,
        # The Trainer runs all but the last micro-batch under no_sync.
        accumulates_whole_gradients=not (is_deepspeed or syncs_each_batch),
        optimizer_copies_state=not is_deepspeed and optimizer in (None, "adamw_torch"),
    )


def _lightning(call: Invocation, general: TrainerTraits) -> TrainerTraits:
    return replace(general, frees_gradients=True, has_gradient_buckets=True, overlaps_gradients=True)


_BY_FRAMEWORK: dict[str, Callable[[Invocation, TrainerTraits], TrainerTraits]] = {
    "megatron": _megatron,
    "torchtitan": _torchtitan,
    "huggingface": _huggingface,
    "lightning": _lightning,
    "paddlenlp": lambda call, general: replace(general, context_stage=0),
}
