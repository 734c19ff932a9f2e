"""torchtitan's speed settings. They are fields of the recipe, which only the trainer's own Python can read.

So the reference of each is `recipe`, which leaves the field alone. recipe.py applies the other values.
"""

from collections.abc import Iterator

from raytuner.frameworks import Invocation, Option, Setting

AS_IT_IS = "recipe"


def titan_settings(call: Invocation) -> Iterator[Setting]:
    def row(name: str, *options: Option, where: str) -> Setting:
        return Setting(name, AS_IT_IS, [Option(AS_IT_IS), *options], where=where)

    has_sp = "sp" if call.job.sequence_parallel else str(call.job.use_sequence_parallel)
    overlapped = Option(True, physics={"overlaps_tensor_communication": True}, lacks=call.lacks(gpu=8))
    yield row("async_tensor_parallel", overlapped, where=f"mp > 1 and {has_sp}")
    deferred = Option(True, physics={"accumulates_whole_gradients": True})
    yield row("defer_gradient_reduction", deferred, where="sharding > 1 and pp == 1 and acc_steps > 1")
    schedules = [
        Option("zero_bubble", speed=1.05, activations=1.1),
        Option("zero_bubble_v", speed=1.05, activations=1.2, where="vpp == 2 and acc_steps >= 2 * pp"),
    ]
    yield row("pipeline_schedule", *schedules, where="vpp > 1")
    # They are on unless the recipe says otherwise. Without them a layout may fit that otherwise would not.
    yield row("cuda_graphs", Option(False, speed=0.97, activations=0.9, lacks=call.lacks(gpu=0)), where="ep == 1")
