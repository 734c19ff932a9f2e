# Tunes the example trainer on two CPU processes:
#   python -m raytuner.run examples/llama/cpu.yaml --cpu
# The memory cap stands in for the size of a GPU: the largest layouts really fail to allocate.
# The job names no metric and no step flag, as the observer times the steps and ends each trial.
command: >-
  python train.py --layers 4 --hidden-size 192 --heads 8 --kv-heads 4 --intermediate-size 512
  --vocab-size 512 --seq-length 128 --steps 200 --memory-cap-mib 42
  --dp {dp_degree} --mp {mp_degree} --pp {pp_degree} --vpp {vpp_degree}
  --sharding-degree {sharding_degree} --sharding-stage {sharding_stage}
  --micro-batch-size {micro_batch_size} --global-batch-size {global_batch_size}
  --recompute {use_recompute} --recompute-granularity {recompute_granularity}
cwd: .
isolation: auto
gpus_per_node: 2

model_cfg:
  num_layers: 4
  hidden_size: 192
  num_attention_heads: 8
  num_key_value_heads: 4
  intermediate_size: 512
  vocab_size: 512
  seq_length: 128
  global_batch_size: 8
  precision: fp32

dp_degree: auto
mp_degree: auto
pp_degree: auto
vpp_degree: auto
sharding_degree: auto
sharding_stage: auto
micro_batch_size: auto
use_recompute: auto
recompute_granularity: full

current_layout: {micro_batch_size: 1, use_recompute: true}
warmup_steps: 2
confirm_steps: 20
max_time_per_task: 60
