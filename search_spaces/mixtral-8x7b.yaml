# Mixtral 8x7B on eight nodes, under Megatron-LM, with expert parallelism:
#   raytuner run mixtral-8x7b --address HEAD:6379 -- python pretrain_gpt.py YOUR_ARGUMENTS
framework: megatron
nodes: 8
gpus_per_node: 8
gpu_name: H100

model_cfg:
  num_layers: 32
  hidden_size: 4096
  num_attention_heads: 32
  num_key_value_heads: 8
  intermediate_size: 14336
  num_experts: 8
  num_experts_per_tok: 2
  vocab_size: 32000
  seq_length: 4096
  global_batch_size: 256

ep_degree: auto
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
