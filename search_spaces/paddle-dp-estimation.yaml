# Paddle's dp_estimation, for Llama 2 7B under PaddleNLP: time one replica to predict 128 GPUs.
#   python -m raytuner.run --auto_tuner_json paddle-dp-estimation run_pretrain.py YOUR_ARGUMENTS
gpus_per_node: 8
gpu_name: A100
metric_cfg: {name: interval_samples_per_second, OptimizationDirection: Maximize}
max_time_per_task: 400
search_algo:
  name: dp_estimation
  estimated_num_gpus: 128
  conversion: {step_time: interval_runtime, comm_bw: [100, 25], model_size_b: 7, amp: true}
  sharding_overlap:
    sharding_mp: [--sharding_parallel_config, enable_stage1_overlap]
    sharding_pp: [--pipeline_parallel_config, enable_sharding_comm_overlap]
    sharding_mp_pp: [--pipeline_parallel_config, enable_sharding_comm_overlap]

model_cfg:
  num_layers: 32
  hidden_size: 4096
  num_attention_heads: 32
  intermediate_size: 11008
  vocab_size: 32000
  seq_length: 2048
  global_batch_size: 512

mp_degree: auto
pp_degree: auto
sharding_degree: auto
micro_batch_size: [1, 2]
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
