"""A tiny PyTorch training on random numbers, in the ways that the observer has to tell apart."""

import argparse
import itertools
import multiprocessing
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser()
for flag, default in {"micro": 4, "accumulate": 3, "steps": 1000, "workers": 0, "sleep_s": 0.0, "load_s": 0.0}.items():
    parser.add_argument(f"--{flag}", type=type(default), default=default)
parser.add_argument("--ways", nargs="*", default=[])
options = parser.parse_args()
ways, graphs, device = options.ways, [], "cuda" if torch.cuda.is_available() else "cpu"


def collate(rows):
    time.sleep(options.load_s)
    return torch.cat(rows)[None] if "packed" in ways else torch.stack(rows)


def count_graph(graph, inputs):
    graphs.append(graph)
    return graph


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 8)).to(device)
    if "ddp" in ways or "fsdp2" in ways:
        dist.init_process_group("nccl" if device == "cuda" else "gloo")
    if "ddp" in ways:
        model = nn.parallel.DistributedDataParallel(model)
    if "fsdp2" in ways:
        from torch.distributed.fsdp import fully_shard

        fully_shard(model)
    weights = [*model.parameters()]
    groups = [weights[:2], weights[2:]] if "two_optimizers" in ways else [weights] * ("by_hand" not in ways)
    forward = torch.compile(model, backend=count_graph, fullgraph=True) if "compiled" in ways else model
    return forward, weights, [torch.optim.SGD(group, 0.01, momentum=0.9) for group in groups]


def train():
    model, weights, optimizers = build()
    torch.manual_seed(0 if "same_data" in ways else int(os.environ.get("RANK", 0)))
    data = torch.randn(20000, 2, 8)
    loader = DataLoader(data, options.micro, collate_fn=collate, num_workers=options.workers)
    batches, started = iter(data.split(options.micro) if "no_loader" in ways else loader), time.perf_counter()

    if "two_loaders" in ways:
        batches = map(next, itertools.cycle([batches, iter(DataLoader(data, options.micro))]))

    def update():
        for optimizer in optimizers:
            optimizer.step()

    update = torch.compile(update, backend=count_graph) if "compiled" in ways else update
    if "no_waiting" in ways and device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    for step in range(1, options.steps + 1):
        total = 0
        for _ in range(options.accumulate):
            batch = next(batches).to(device, non_blocking=True).requires_grad_("recomputed" in ways)
            output = checkpoint(model, batch, use_reentrant=True) if "recomputed" in ways else model(batch)
            loss = output.square().mean() / options.accumulate * (float("nan") if "nan" in ways and step > 2 else 1)
            loss.backward()
            total += loss.detach()
        norm = nn.utils.clip_grad_norm_(weights, 1.0)
        if "second_network" in ways and step % 4 == 0:
            torch.ones(1, requires_grad=True).backward()
            time.sleep(0.2)
        time.sleep(options.sleep_s)
        update()
        with torch.no_grad():
            for weight in weights:
                weight -= 0.01 * weight.grad * ("by_hand" in ways)
                weight.grad = None
        if "evaluated" in ways and step == 3:
            [*DataLoader(data[:64], 8)]
        if os.environ.get("RANK", "0") == "0" and "no_waiting" not in ways:
            norm = getattr(norm, "_local_tensor", norm)
            print(
                f"step {step} loss {total:.6f} norm {norm:.6f} step_time {time.perf_counter() - started:.5f}",
                flush=True,
            )
        started = time.perf_counter()
    print("graphs:", len(graphs), "compiler:", "torch._dynamo" in sys.modules)


try:
    if "forked" in ways:
        (child := multiprocessing.get_context("fork").Process(target=train)).start()
        child.join()
    else:
        train()
finally:
    if "saves" in ways:
        Path("saved").touch()
