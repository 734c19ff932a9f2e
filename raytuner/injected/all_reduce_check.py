"""One rank of a short all-reduce. It prints the bus bandwidth, as NCCL's own tests define it."""

import os
import sys
import time

import torch
import torch.distributed as dist

ROUNDS = 3
on_gpu = sys.argv[1] == "gpu"
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
if on_gpu:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpu else "gloo")
ranks, values = dist.get_world_size(), torch.ones(2**26 if on_gpu else 2**20, device=device)
dist.all_reduce(values)
if values[-1].item() != ranks:
    raise RuntimeError(f"the sum over {ranks} ranks is {values[-1].item()}")
start = time.perf_counter()
for _ in range(ROUNDS):
    dist.all_reduce(values)
values[-1].item()
sent_gb = ROUNDS * values.numel() * 4 * 2 * (ranks - 1) / ranks / 1e9
print(f"bus GB/s: {sent_gb / (time.perf_counter() - start):.4f}", flush=True)
dist.destroy_process_group()
