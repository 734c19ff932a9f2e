command: sh trainer.sh {mp_degree} {pp_degree} {micro_batch_size} {use_recompute} {kernel} settings.json
run_cmd:
  gradient_accumulation_steps: [settings.json, accumulate]
gpus_per_node: 4
model_cfg: {num_layers: 8, hidden_size: 512, num_attention_heads: 8, seq_length: 256, global_batch_size: 16}
metric_cfg: {name: tokens/s, OptimizationDirection: Maximize}
dp_degree: auto
mp_degree: {min: 1, max: 4}
pp_degree: auto
micro_batch_size: [1, 2, 4]
use_recompute: auto
custom_search_dim: {kernel: [flash, plain]}
constraints: ["mp * pp <= 4"]
current_layout: {mp_degree: 4, use_recompute: true}
tuner_save_path: plan.json
