"""A stub trainer that prints the logs of three frameworks. Only a rehearsal makes it train a little."""

import os
import re
import sys
from pathlib import Path

text = " ".join(Path(word).read_text() if word.endswith(".yaml") else word for word in sys.argv[1:])
batch = int(re.search(r"batch.size\W+(\d+)", text)[1])
if "RAYTUNER_REHEARSAL" in os.environ:
    import torch

    torch.distributed.init_process_group("gloo")
    model = torch.nn.Linear(256, 256)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(9):
        model(torch.ones(batch * 512, 256)).sum().backward()
        optimizer.step()
if batch == 4:
    sys.exit("RuntimeError: CUDA out of memory")
step_ms = 100 + 60 / batch + 25 * ("tensor-model-parallel-size 2" in text)
for step in range(1, 61):
    print(f"iteration {step}/ 60 | elapsed time per iteration (ms): {step_ms} | tokens/s: {1e5 / step_ms:.1f}")
    print({"loss": 1.0, "num_input_tokens_seen": 512 * step, "train_runtime": step * step_ms / 1000})
