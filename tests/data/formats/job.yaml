command: [sh, -c, 'case $0$1 in 22) echo "RuntimeError: CUDA out of memory"; exit 1;; 11) exit 3;; esac; echo tps: $1$0', "{mp_degree}", "{micro_batch_size}"]
gpus_per_node: 2
model_cfg: {num_layers: 4, hidden_size: 256, seq_length: 128, global_batch_size: 4}
metric_cfg: {name: tps, OptimizationDirection: Maximize}
search_algo: grid
dp_degree: auto
mp_degree: auto
micro_batch_size: auto
cwd: /
