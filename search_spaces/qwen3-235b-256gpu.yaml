# Qwen3 235B-A22B, a mixture of experts, on 32 nodes, under Megatron-LM:
#   raytuner run qwen3-235b-256gpu --address HEAD:6379 -- python pretrain_gpt.py YOUR_ARGUMENTS
framework: megatron
nodes: 32
gpus_per_node: 8
gpu_name: H100

model_cfg:
  num_layers: 94
  hidden_size: 4096
  num_attention_heads: 64
  num_key_value_heads: 4
  head_dim: 128
  intermediate_size: 1536
  num_experts: 128
  num_experts_per_tok: 8
  vocab_size: 151936
  seq_length: 4096
  global_batch_size: 2048

dp_degree: 1
sharding_degree: auto
sharding_stage: 1
mp_degree: [1, 2, 4]
pp_degree: [2, 4, 8, 16]
vpp_degree: auto
ep_degree: {min: 4, max: 64}
micro_batch_size: [1, 2]
use_recompute: auto
recompute_granularity: full
recompute_layers: auto
uneven_pipeline: true
