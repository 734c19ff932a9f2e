"""Whether a layout can go on from the checkpoints of the user's Megatron-LM command."""

from collections.abc import Iterator

from raytuner import Candidate
from raytuner.frameworks import Invocation
from raytuner.frameworks.megatron.layout import has_distributed_optimizer, with_scripts_flags


def goes_on_from_checkpoint(call: Invocation) -> bool:
    """A new training loads from the folder that it saves to, and finds nothing there."""
    flags = with_scripts_flags(call)
    if not (folder := flags.get("--load", "--pretrained-checkpoint")):
        return False
    return folder != flags.get("--save") or call.text(f"{folder}/latest_checkpointed_iteration.txt") is not None


def checkpoint_cautions(call: Invocation, layout: Candidate) -> Iterator[str]:
    flags = with_scripts_flags(call)
    own_format = flags.get("--ckpt-format") or "torch_dist"
    is_fsdp_format = own_format in ("fsdp_dtensor", "torch_dcp")
    new_format = "fsdp_dtensor" if layout.sharding_stage > 1 else "torch_dist" if is_fsdp_format else own_format
    if new_format != own_format:
        keep = "[2, 3] and dp_degree to 1" if is_fsdp_format else "1"
        yield (
            f"the winner saves checkpoints as {new_format}, and cannot load your command's {own_format} ones. Convert "
            f"them with Megatron's checkpoint tools, or set sharding_stage to {keep} and run again"
        )
    if not flags.has("--load") or new_format != own_format or is_fsdp_format:
        return
    degrees = {"tensor": layout.mp_degree, "pipeline": layout.pp_degree}
    before = {name: flags.get(f"--{name}-model-parallel-size") or "1" for name in degrees}
    changes = [
        f"{name} parallelism from {before[name]} to {n}" for name, n in degrees.items() if before[name] != str(n)
    ]
    was_distributed = flags.has("--use-distributed-optimizer")
    loads_optimizer = not flags.has("--no-load-optim", "--finetune")
    is_tied_to_degrees = was_distributed and not flags.has("--dist-ckpt-optim-fully-reshardable")
    is_offloaded_by_script = flags.has("--optimizer-cpu-offload") and not call.has("--optimizer-cpu-offload")
    folder = f"a checkpoint in {flags.get('--load')}"
    if changes and own_format == "torch":
        yield (
            f"the winner changes {' and '.join(changes)}, so it cannot load {folder}. Save once with your own layout "
            "and --ckpt-format torch_dist, and train with that format"
        )
    elif changes and loads_optimizer and is_tied_to_degrees:
        yield (
            f"the winner changes {' and '.join(changes)}, so it cannot load the optimizer's state from {folder}. Save "
            "once with your own layout and --dist-ckpt-optim-fully-reshardable, or add --no-load-optim"
        )
    elif loads_optimizer and was_distributed != (has_distributed_optimizer(call, layout) or is_offloaded_by_script):
        yield (
            f"the winner {'drops' if was_distributed else 'adds'} the distributed optimizer, so it cannot load the "
            f"optimizer's state from {folder}. Add --no-load-optim, or fix sharding_degree and run again"
        )
