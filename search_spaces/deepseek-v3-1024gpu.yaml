# DeepSeek-V3 in FP8 on 128 nodes, under Megatron-LM:
#   raytuner run deepseek-v3-1024gpu --address HEAD:6379 -- python pretrain_gpt.py YOUR_ARGUMENTS
framework: megatron
nodes: 128
gpus_per_node: 8
gpu_name: H100

model_cfg:
  num_layers: 61
  layer_pattern: [3 x attention + mlp, 58 x attention + experts]
  hidden_size: 7168
  num_attention_heads: 128
  head_dim: 192
  qk_rope_head_dim: 64
  v_head_dim: 128
  q_lora_rank: 1536
  kv_lora_rank: 512
  dense_intermediate_size: 18432
  intermediate_size: 2048
  shared_expert_intermediate_size: 2048
  num_experts: 256
  num_experts_per_tok: 8
  mtp_layers: 1
  vocab_size: 129280
  seq_length: 4096
  global_batch_size: 8192
  precision: fp8

dp_degree: 1
sharding_degree: auto
sharding_stage: 1
mp_degree: [1, 2, 4]
pp_degree: [4, 8, 16, 32]
vpp_degree: auto
ep_degree: {min: 8, max: 128}
micro_batch_size: [1, 2]
use_recompute: auto
recompute_granularity: full
recompute_layers: auto
uneven_pipeline: true
