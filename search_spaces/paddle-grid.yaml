# Paddle's grid, for Llama 2 7B under PaddleNLP: find a layout that runs, then go for speed.
#   python -m raytuner.run --auto_tuner_json paddle-grid run_pretrain.py YOUR_ARGUMENTS
gpus_per_node: 8
gpu_name: A100
metric_cfg: {name: interval_samples_per_second, OptimizationDirection: Maximize}
max_time_per_task: 400
search_algo: {name: grid}
need_baseline: true

model_cfg:
  num_layers: 32
  hidden_size: 4096
  num_attention_heads: 32
  intermediate_size: 11008
  vocab_size: 32000
  seq_length: 2048
  global_batch_size: 32

dp_degree: auto
mp_degree: auto
pp_degree: auto
sharding_degree: auto
sharding_stage: auto
micro_batch_size: auto
use_recompute: auto

run_cmd:
  mp_degree: [--tensor_parallel_degree, ""]
  pp_degree: [--pipeline_parallel_degree, ""]
  sharding_degree: [--sharding_parallel_degree, ""]
  sharding_stage: [--sharding, stage]
  micro_batch_size: [--per_device_train_batch_size, ""]
  gradient_accumulation_steps: [--gradient_accumulation_steps, ""]
  use_recompute: [--recompute, ""]
  search_stage:
    steps: [--max_steps, "20"]
    logging: [--logging_steps, "1"]
