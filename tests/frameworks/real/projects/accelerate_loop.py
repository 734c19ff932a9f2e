"""A training loop on Accelerate without the Trainer: 3 micro-batches of 4 samples on each rank."""

import time

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
model = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
optimizer, loader = torch.optim.AdamW(model.parameters()), DataLoader(torch.randn(1200, 64, 128), 4)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
step, started = 0, time.perf_counter()
for batch in loader:
    with accelerator.accumulate(model):
        accelerator.backward(model(batch).square().mean())
        optimizer.step()
        optimizer.zero_grad()
    if accelerator.sync_gradients:
        step, now = step + 1, time.perf_counter()
        accelerator.print(f"step {step} | step_time: {now - started:.5f}", flush=True)
        started = now
accelerator.end_training()
