"""CPU time and memory of the readers at a large usual size and at ten times that, and time to refuse past a limit.

python benchmarks/input_sizes.py
"""

import json
import tempfile
import time
import tracemalloc
from pathlib import Path

import raytuner

BASE = {"gpus_per_node": 8, "mp_degree": 8, "model_cfg": {"num_layers": 8, "global_batch_size": 8}}


def job_with_values(folder: Path, size: int, name: str):
    (folder / name).write_text(json.dumps(BASE | {"custom_search_dim": {"n": list(range(size))}}))
    return lambda: raytuner.load_job(folder / name)


def csv_rows(folder: Path, size: int):
    (folder / "rows.csv").write_text("mp_degree,n\n" + "".join(f"8,{n}\n" for n in range(size)))
    job = raytuner.load_job(
        BASE | {"custom_search_dim": {"n": list(range(size))}, "configs_csv": str(folder / "rows.csv")}
    )
    return lambda: raytuner.Search(job)


def space(folder: Path, size: int):
    job = raytuner.load_job(BASE | {"custom_search_dim": {"a": list(range(1000)), "b": list(range(size // 1000))}})
    return lambda: raytuner.Search(job)


def log_lines(folder: Path, size: int):
    (folder / "log").write_text("step 1 | loss: 2.5 | tps: 1,234.5\n" * size)
    return lambda: raytuner.read_log(folder / "log", "tps")


READERS = {
    "JSON job, values": (lambda folder, size: job_with_values(folder, size, "job.json"), 10_000),
    "YAML job, values": (lambda folder, size: job_with_values(folder, size, "job.yaml"), 1_000),
    "CSV, rows": (csv_rows, 2_000),
    "space, candidates": (space, 76_000),
    "log, lines": (log_lines, 10_000),
}
PAST_THE_LIMITS = {
    "size.json": " " * 2**26,
    "depth.yaml": "[" * 100_000,
    "aliases.yaml": "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 30)),
    "space.json": json.dumps(BASE | {"custom_search_dim": {name: list(range(100)) for name in "abcdef"}}),
}

with tempfile.TemporaryDirectory() as temporary:
    for label, (prepare, usual) in READERS.items():
        figures = []
        for size in (usual, 10 * usual):
            read = prepare(Path(temporary), size)
            tracemalloc.start()
            read()
            peak_mb = tracemalloc.get_traced_memory()[1] / 1e6
            tracemalloc.stop()
            started = time.process_time()
            read()
            figures.append(f"{size:,}: {time.process_time() - started:.2f} s, {peak_mb:.1f} MB")
        print(f"{label:18} {' | '.join(figures)}")
    for name, text in PAST_THE_LIMITS.items():
        Path(temporary, name).write_text(text)
        started = time.process_time()
        try:
            raytuner.Search(raytuner.load_job(Path(temporary, name)))
        except raytuner.InputError as error:
            print(f"refused in {time.process_time() - started:.2f} s: {str(error).removeprefix(temporary)}")
