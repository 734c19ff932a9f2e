"""The training loop and what it prints."""

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack

import torch
from config import Config
from memory import measure_peak, memory_cap
from mesh import Mesh, process_group
from pipeline import Pipeline
from torch import Tensor


def synthetic_batches(config: Config, mesh: Mesh) -> Iterator[Tensor]:
    """Yield this replica's part of each global batch, shaped (micro-batch, sequence, position)."""
    generator = torch.Generator().manual_seed(config.seed)
    for _ in range(config.steps):
        uniform = torch.rand(config.global_batch_size, config.seq_length + 1, generator=generator)
        # Cubing makes low token ids common, which gives the model something to learn.
        tokens = (mesh.sharding.own_part(mesh.dp.own_part(uniform)) ** 3 * config.vocab_size).long()
        yield tokens.view(config.micro_batches, config.micro_batch_size, -1).to(mesh.device)


def train(config: Config, mesh: Mesh) -> Iterator[tuple[float, float]]:
    """Yield each step's mean loss over the global batch and its duration in seconds."""
    pipeline = Pipeline(config, mesh)
    for micro_batches in synthetic_batches(config, mesh):
        start_s = time.perf_counter()
        loss = pipeline.train_step(micro_batches)
        for axis in (mesh.pp, mesh.dp, mesh.sharding):
            axis.all_reduce(loss)
        mean_loss = loss.item()  # waits for the device, so it comes before the clock is read
        yield mean_loss, time.perf_counter() - start_s


def _print_line(line: str) -> None:
    # A single write, so that ranks sharing a stream cannot split each other's lines.
    sys.stdout.write(line + "\n")
    sys.stdout.flush()


def run(config: Config) -> None:
    with process_group() as device:
        mesh = Mesh(config, device)
        with ExitStack() as stack:
            peak = stack.enter_context(measure_peak(device)) if config.report_memory else None
            if config.memory_cap_mib is not None:
                stack.enter_context(memory_cap(config.memory_cap_mib, device))
            for step, (loss, step_time_s) in enumerate(train(config, mesh), start=1):
                if mesh.rank == 0:
                    tokens_per_second = config.global_batch_size * config.seq_length / step_time_s
                    _print_line(
                        f"step {step} | loss: {loss:.6f} | step_time_s: {step_time_s:.4f}"
                        f" | tokens_per_second: {tokens_per_second:.1f}"
                    )
        if peak is not None:
            _print_line(f"rank {mesh.rank} peak_tensor_mib: {peak.mib:.3f}")
