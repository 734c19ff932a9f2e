# Llama 3 8B on one node, under Megatron-LM:
#   raytuner run llama3-8b-1node -- python pretrain_gpt.py YOUR_ARGUMENTS
framework: megatron
nodes: 1
gpus_per_node: 8
gpu_name: H100

model_cfg:
  num_layers: 32
  hidden_size: 4096
  num_attention_heads: 32
  num_key_value_heads: 8
  intermediate_size: 14336
  vocab_size: 128256
  seq_length: 8192
  global_batch_size: 128

dp_degree: auto
mp_degree: auto
pp_degree: auto
vpp_degree: auto
sharding_degree: auto
sharding_stage: 1
micro_batch_size: auto
use_recompute: auto
recompute_granularity: [full, core_attn]
enable_pp_prune: false
max_time_per_task: 900
