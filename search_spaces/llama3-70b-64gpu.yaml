# Llama 3 70B on eight nodes, under Megatron-LM:
#   raytuner run llama3-70b-64gpu --address HEAD:6379 -- python pretrain_gpt.py YOUR_ARGUMENTS
framework: megatron
nodes: 8
gpus_per_node: 8
gpu_name: H100

model_cfg:
  num_layers: 80
  hidden_size: 8192
  num_attention_heads: 64
  num_key_value_heads: 8
  intermediate_size: 28672
  vocab_size: 128256
  seq_length: 8192
  global_batch_size: 256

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
