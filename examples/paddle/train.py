"""A small data-parallel PaddlePaddle training. As with PaddleNLP, its settings come from a JSON file."""

import argparse
import json
import time
from pathlib import Path

import paddle
import paddle.distributed as dist

WIDTH = 256


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", type=Path)
    parser.add_argument("--max_steps", type=int, default=100)
    arguments = parser.parse_args()
    settings = json.loads(arguments.settings.read_text())
    micro_batch, accumulation = settings["per_device_train_batch_size"], settings["gradient_accumulation_steps"]

    dist.init_parallel_env()
    ranks = dist.get_world_size()
    paddle.seed(0)
    blocks = [
        layer for _ in range(settings["num_layers"]) for layer in (paddle.nn.Linear(WIDTH, WIDTH), paddle.nn.GELU())
    ]
    model = paddle.DataParallel(paddle.nn.Sequential(*blocks))
    optimizer = paddle.optimizer.AdamW(1e-3, parameters=model.parameters())
    paddle.seed(1 + dist.get_rank())

    for step in range(1, arguments.max_steps + 1):
        started = time.perf_counter()
        for _ in range(accumulation):
            inputs = paddle.randn([micro_batch, 32, WIDTH])
            loss = paddle.nn.functional.mse_loss(model(inputs), inputs)
            (loss / accumulation).backward()
        optimizer.step()
        optimizer.clear_grad()
        samples_per_second = ranks * micro_batch * accumulation / (time.perf_counter() - started)
        progress = f"global_step: {step}, ranks: {ranks}, loss: {float(loss):.5f}"
        print(f"{progress}, interval_samples_per_second: {samples_per_second:.2f}")


if __name__ == "__main__":
    main()
