"""Trials on this machine through the node's own launcher, without Ray."""

import os
from typing import NamedTuple

from raytuner import Candidate
from raytuner.build import JobParts
from raytuner.command.rendered import Purpose
from raytuner.node.gpus import visible_devices
from raytuner.node.node_run import NodeRun, free_ports
from raytuner.node.ranks import Rendezvous
from raytuner.node.trial_state import TrialState
from raytuner.results.measurement import Outcome, StopReason
from tests.support import wait_until


class Launched(NamedTuple):
    outcome: Outcome
    output: str
    records: list[list[dict]]
    """The observer's, for each rank that made steps."""


def launch(
    job, folder, layout=None, steps=None, purpose=Purpose.TRIAL, on_cpu=True, env=None, until=lambda text: False
):
    """Runs until the trainer ends, fails, is held by the observer, or has printed what `until` waits for."""
    layout, parts = layout or Candidate(global_batch_size=job.model_cfg.global_batch_size), JobParts(job, True)
    assert not parts.builder.obstacles
    folder.mkdir(parents=True, exist_ok=True)
    orders = parts.order_writer(on_cpu, os.environ | (env or {})).orders(layout, folder, purpose, steps)
    devices = ((not on_cpu and visible_devices()) or [*map(str, range(8))])[: layout.num_gpus]
    port, *ports = free_ports(1 + len(devices))
    state, run = TrialState(orders), NodeRun(orders, devices, Rendezvous(["127.0.0.1"], port, [ports]), 0)
    output, records = bytearray(), {}

    def absorb(report):
        output.extend(b"".join(state.absorb([report]).values()))
        for process, new in report.records.items():
            records.setdefault(process, []).extend(each for each in new if "step" in each)

    def is_over():
        absorb(run.report(0.05))
        last_step = orders.command.injected.get("last_step")
        is_held = last_step and any(records.values()) and all(len(each) in (0, last_step) for each in records.values())
        return state.has_exited or state.has_failed_rank or is_held or until(output.decode(errors="replace"))

    try:
        wait_until(is_over, 600)
    finally:
        absorb(run.stop())
    outcome = state.outcome(None if state.has_exited or state.has_failed_rank else StopReason.ENOUGH)
    return Launched(
        outcome, output.decode(errors="replace"), [records[name] for name in sorted(records) if records[name]]
    )
