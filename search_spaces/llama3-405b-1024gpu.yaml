# Llama 3.1 405B in FP8 on 128 nodes, under Megatron-LM:
#   raytuner run llama3-405b-1024gpu --address HEAD:6379 -- python pretrain_gpt.py YOUR_ARGUMENTS
framework: megatron
nodes: 128
gpus_per_node: 8
gpu_name: H100

model_cfg:
  num_layers: 126
  hidden_size: 16384
  num_attention_heads: 128
  num_key_value_heads: 8
  intermediate_size: 53248
  vocab_size: 128256
  seq_length: 8192
  global_batch_size: 512
  precision: fp8

dp_degree: 1
sharding_degree: auto
sharding_stage: 1
mp_degree: [4, 8]
pp_degree: [4, 8, 16, 32]
vpp_degree: auto
cp_degree: [1, 2, 4]
micro_batch_size: [1, 2]
use_recompute: auto
recompute_granularity: full
recompute_layers: auto
uneven_pipeline: true
