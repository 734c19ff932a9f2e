"""The order in which pipeline ranks compute and communicate: 1F1B, interleaved when vpp > 1.

The model is cut into pp * vpp chunks, and chunk c lives on pipeline rank c % pp.
"""

from collections import defaultdict, deque
from typing import NamedTuple

FORWARD_TICKS = 1
BACKWARD_TICKS = 2


class Pass(NamedTuple):
    """One micro-batch going through one chunk in one direction."""

    forward: bool
    chunk: int
    micro_batch: int

    def consumer(self) -> "Pass":
        """The pass that takes this one's result. Its chunk is out of range at the ends of the model."""
        return self._replace(chunk=self.chunk + (1 if self.forward else -1))


class Exchange(NamedTuple):
    """Transfers to post together, each named by the pass that produced the tensor."""

    producers: list[Pass]


def pass_order(rank: int, pp: int, vpp: int, micro_batches: int) -> list[Pass]:
    """Warm-up forwards, then one forward and one backward in turn, then the remaining backwards."""

    def nth_pass(position: int, forward: bool) -> Pass:
        # Micro-batches travel in groups of pp; a group visits all of a rank's chunks before the next starts.
        group, within_group = divmod(position, pp * vpp)
        visit, member = divmod(within_group, pp)
        local_chunk = visit if forward else vpp - 1 - visit
        return Pass(forward, local_chunk * pp + rank, group * pp + member)

    count = micro_batches * vpp
    later_ranks = pp - 1 - rank
    warmup = min(count, later_ranks if vpp == 1 else 2 * later_ranks + (vpp - 1) * pp)
    order = [nth_pass(position, True) for position in range(warmup)]
    for position in range(count):
        if warmup + position < count:
            order.append(nth_pass(warmup + position, True))
        order.append(nth_pass(position, False))
    return order


def _finish_ticks(pp: int, vpp: int, micro_batches: int) -> dict[Pass, int]:
    """Play the step through on an ideal clock and return when each pass ends."""
    queues = [deque(pass_order(rank, pp, vpp, micro_batches)) for rank in range(pp)]
    last_chunk = pp * vpp - 1
    input_tick = {}
    for micro_batch in range(micro_batches):
        input_tick[Pass(True, 0, micro_batch)] = input_tick[Pass(False, last_chunk, micro_batch)] = 0
    idle_tick = [0] * pp
    finish_tick = {}
    while any(queues):
        for rank, queue in enumerate(queues):
            while queue and queue[0] in input_tick:
                current = queue.popleft()
                start_tick = max(idle_tick[rank], input_tick[current])
                idle_tick[rank] = start_tick + (FORWARD_TICKS if current.forward else BACKWARD_TICKS)
                finish_tick[current] = input_tick[current.consumer()] = idle_tick[rank]
    return finish_tick


def build_schedule(rank: int, pp: int, vpp: int, micro_batches: int) -> list[Pass | Exchange]:
    """This rank's passes with its transfers between them.

    Both ends place a transfer at the tick when its tensor is produced. All ranks thus post transfers in one
    global order, so none can deadlock, even on NCCL, where a send blocks whatever is queued behind it.
    """
    passes: dict[int, Pass] = {}
    transfers: dict[int, list[Pass]] = defaultdict(list)
    for current, tick in _finish_ticks(pp, vpp, micro_batches).items():
        if current.chunk % pp == rank:
            passes[tick] = current
        next_chunk = current.consumer().chunk
        if 0 <= next_chunk < pp * vpp and rank in (current.chunk % pp, next_chunk % pp):
            transfers[tick].append(current)

    schedule: list[Pass | Exchange] = []
    for tick in sorted(passes.keys() | transfers.keys()):
        if tick in passes:
            schedule.append(passes[tick])
        if tick in transfers:
            schedule.append(Exchange(transfers[tick]))
    return schedule
