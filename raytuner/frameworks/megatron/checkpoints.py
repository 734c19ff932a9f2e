"""Whether a layout can go on from the checkpoints of the user's Megatron-LM command."""

from collections.abc import Iterator

from raytuner.frameworks import Flags, Invocation
from raytuner.frameworks.megatron.layout import PIPELINE_SPLITS, with_scripts_flags

_FSDP_FORMATS = ("fsdp_dtensor", "torch_dcp")
_RESHARDABLE = "--dist-ckpt-optim-fully-reshardable"
_DISTRIBUTED = "--use-distributed-optimizer"
_AS_THE_REST = "that of the other weights"
_AFRESH = "add --no-load-optim, which starts the optimizer's state and the learning rate's schedule afresh"


def goes_on_from_checkpoint(call: Invocation) -> bool:
    """A new training loads from the folder that it saves to, and finds nothing there."""
    flags = with_scripts_flags(call)
    if not (folder := flags.get("--load", "--pretrained-checkpoint")):
        return False
    return folder != flags.get("--save") or call.text(f"{folder}/latest_checkpointed_iteration.txt") is not None


def checkpoint_cautions(own: Flags, winner: Flags, chunks: tuple[int, int]) -> Iterator[str]:
    """`chunks` has the virtual pipeline stages of the user's command and of the winner's."""
    own_format, new_format = (flags.get("--ckpt-format") or "torch_dist" for flags in (own, winner))
    if new_format != own_format:
        keep = "[2, 3] and dp_degree to 1" if own_format in _FSDP_FORMATS else "1"
        # No layout has PyTorch's own FSDP, whose format is torch_dcp.
        advice = f". To keep the format, set sharding_stage to {keep} and run again" * (own_format != "torch_dcp")
        yield f"the winner saves checkpoints as {new_format}, and cannot load your command's {own_format} ones{advice}"
    if not own.has("--load") or new_format != own_format or own_format in _FSDP_FORMATS:
        return
    before, after = _degrees(own, chunks[0]), _degrees(winner, chunks[1])
    changes = [f"{name} from {before[name]} to {after[name]}" for name in before if before[name] != after[name]]
    if _uneven_split(own) != _uneven_split(winner) and not changes:
        changes.append("how the layers are split")
    loads_optimizer, changed = not own.has("--no-load-optim", "--finetune"), f"changes {' and '.join(changes)}"
    lost_because = None
    if loads_optimizer and own.has(_DISTRIBUTED) != winner.has(_DISTRIBUTED):
        lost_because = f"{'drops' if own.has(_DISTRIBUTED) else 'adds'} the distributed optimizer"
    elif loads_optimizer and _has_expert_group(before) != _has_expert_group(after):
        lost_because = changed
    needs_flag = loads_optimizer and not lost_because and own.has(_DISTRIBUTED) and not own.has(_RESHARDABLE)
    folder, save = f"a checkpoint in {own.get('--load')}", "Save once with your own layout and"
    if changes and own_format == "torch":
        flags = f"--ckpt-format torch_dist{f' {_RESHARDABLE}' * needs_flag}"
        yield f"the winner {changed}, so it cannot load {folder}. {save} {flags}, and train with that format"
    elif changes and needs_flag:
        problem = f"the winner {changed}, so it cannot load the optimizer's state from {folder}"
        yield f"{problem}. {save} {_RESHARDABLE}, or {_AFRESH}"
    if lost_because:
        yield f"the winner {lost_because}, so it cannot load the optimizer's state from {folder}. To go on, {_AFRESH}"


def _degrees(flags: Flags, chunks: int) -> dict[str, str]:
    names = ("tensor", "pipeline", "expert")
    degrees = {f"{name} parallelism": flags.get(f"--{name}-model-parallel-size") or "1" for name in names}
    split = flags.get("--expert-tensor-parallel-size") if flags.has("--num-experts") else None
    degrees["expert tensor parallelism"] = split if split and split != degrees["tensor parallelism"] else _AS_THE_REST
    return degrees | {"virtual pipeline stages": str(chunks)}


def _has_expert_group(degrees: dict[str, str]) -> bool:
    """Experts that are split otherwise than the rest get a parameter group of their own, which no format converts."""
    return (degrees["expert parallelism"], degrees["expert tensor parallelism"]) != ("1", _AS_THE_REST)


def _uneven_split(flags: Flags) -> list[tuple[str, str | None]]:
    return [(flag, flags.get(flag)) for flag in PIPELINE_SPLITS if "virtual" not in flag and flags.has(flag)]
