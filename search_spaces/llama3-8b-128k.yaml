# Llama 3 8B with a context of 128k tokens on four nodes, under Megatron-LM, with context parallelism:
#   raytuner run llama3-8b-128k --address HEAD:6379 -- python pretrain_gpt.py YOUR_ARGUMENTS
framework: megatron
nodes: 4
gpus_per_node: 8
gpu_name: H100

model_cfg:
  num_layers: 32
  hidden_size: 4096
  num_attention_heads: 32
  num_key_value_heads: 8
  intermediate_size: 14336
  vocab_size: 128256
  seq_length: 131072
  global_batch_size: 16

cp_degree: auto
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
