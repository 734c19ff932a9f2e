"""Holds the estimated MFU, with no trial, against published trainings on 768 to 16,384 GPUs.

    python benchmarks/large_runs.py

Where a source gives no micro batch or interleaving, the fastest by estimate stands in.
"""

import statistics
from typing import NamedTuple

import raytuner

LLAMA_405B = {"num_layers": 126, "hidden_size": 16384, "num_attention_heads": 128, "num_key_value_heads": 8}
LLAMA_405B |= {"intermediate_size": 53248, "vocab_size": 128256}
NEMOTRON_340B = {"num_layers": 96, "hidden_size": 18432, "num_attention_heads": 96, "num_key_value_heads": 8}
NEMOTRON_340B |= {"intermediate_size": 73728, "vocab_size": 256000, "seq_length": 4096, "has_dropout": False}


class Run(NamedTuple):
    source: str
    gpu: str
    gpus: int
    model: dict
    batch: int
    pp: int
    mfu: float
    cp: int = 1
    keys: dict | None = None


def gpt(layers: int, hidden: int, heads: int, tokens: int, vocabulary: int) -> dict:
    shape = {"num_layers": layers, "hidden_size": hidden, "num_attention_heads": heads}
    return shape | {"seq_length": tokens, "vocab_size": vocabulary}


def megatron_2021(gpus: int, layers: int, hidden: int, heads: int, batch: int, pp: int, utilisation: float) -> Run:
    """Its figures count full recompute as work, which is a fourth of it. It had none of today's overlaps."""
    model = gpt(layers, hidden, heads, 2048, 51200) | {"flash_attention": False, "precision": "fp16"}
    keys = {"use_recompute": True, "use_sequence_parallel": False, "command": "python pretrain_gpt.py"}
    keys |= {"sharding_degree": 1, "dp_degree": "auto"}
    return Run("Megatron-LM 2.5's README", "A100", gpus, model, batch, pp, 0.75 * utilisation, keys=keys)


RUNS = [
    Run("The Llama 3 paper", "H100", 8192, LLAMA_405B | {"seq_length": 8192}, 2048, 16, 0.43),
    Run("The Llama 3 paper", "H100", 16384, LLAMA_405B | {"seq_length": 8192}, 2048, 16, 0.41),
    Run("The Llama 3 paper", "H100", 16384, LLAMA_405B | {"seq_length": 131072}, 128, 16, 0.38, cp=16),
    Run("The Nemotron-4 report", "H100", 6144, NEMOTRON_340B, 2304, 12, 0.41),
    # The figure is that of its baseline, Megatron-LM. MegaScale's own kernels reach 55%.
    Run("The MegaScale paper", "A100", 12288, gpt(96, 12288, 128, 2048, 64000), 6144, 8, 0.412),
    *(
        Run("Megatron-LM 0.14's README", "H100", gpus, gpt(layers, hidden, heads, 4096, 131072), batch, pp, mfu)
        for gpus, layers, hidden, heads, batch, pp, mfu in (
            (768, 84, 8192, 64, 384, 2, 0.42),
            (1536, 92, 10240, 80, 768, 4, 0.43),
            (2304, 96, 12288, 96, 1152, 6, 0.44),
            (3072, 96, 16384, 128, 1536, 8, 0.48),
            (6144, 112, 18432, 144, 3072, 16, 0.47),
        )
    ),
    megatron_2021(1024, 60, 10240, 80, 1792, 4, 0.45),
    megatron_2021(1536, 80, 12288, 96, 2304, 8, 0.47),
    megatron_2021(1920, 96, 16384, 128, 2160, 16, 0.50),
    megatron_2021(2520, 105, 20480, 128, 2520, 35, 0.52),
    megatron_2021(3072, 128, 25600, 160, 3072, 64, 0.52),
]


def estimated_mfu(run: Run) -> float:
    job = {"framework": "megatron", "gpu_name": run.gpu, "gpus_per_node": 8, "nodes": run.gpus // 8}
    job |= {"mp_degree": 8, "pp_degree": run.pp, "cp_degree": run.cp, "sharding_degree": "auto", "sharding_stage": 1}
    job |= {"vpp_degree": "auto", "micro_batch_size": [1, 2], "uneven_pipeline": True, **(run.keys or {})}
    search = raytuner.Search(raytuner.load_job(job | {"model_cfg": run.model | {"global_batch_size": run.batch}}))
    return max(search.estimate(layout).mfu for layout in search.candidates)


def main() -> None:
    errors = []
    for run in RUNS:
        mfu = estimated_mfu(run)
        errors.append(abs(mfu / run.mfu - 1))
        print(f"{run.source:26} {run.gpus:6,} {run.gpu}  published {run.mfu:.0%}  estimated {mfu:.0%}")
    print(f"error: median {statistics.median(errors):.0%}, worst {max(errors):.0%}")


if __name__ == "__main__":
    main()
