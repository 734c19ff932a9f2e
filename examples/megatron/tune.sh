#!/usr/bin/env bash
# Tunes real Megatron-LM on two CPU processes, and trains with the winner. `make demo-megatron` runs this.
set -euo pipefail
example=$(cd "$(dirname "$0")" && pwd)
read -d '' -ra model <"$example/tiny.args" || true

raytuner init -- torchrun --nproc_per_node 2 "$example/pretrain_gpt.py" "${model[@]}"
# Context parallelism needs Transformer Engine, which needs a GPU.
raytuner run job.yaml --cpu --out results --set cp_degree=1 --set max_search_time=240 "$@"
bash -c "$(python -c 'import json; print(json.load(open("results/best.json"))["shell_command"])')"
