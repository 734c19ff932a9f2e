# QLoRA of Llama 3 70B on two GPUs, under TRL. The frozen weights have 4 bits:
#   raytuner run qlora-70b -- trl sft --use_peft --load_in_4bit YOUR_ARGUMENTS
framework: huggingface
nodes: 1
gpus_per_node: 2
gpu_name: H100

model_cfg:
  num_layers: 80
  hidden_size: 8192
  num_attention_heads: 64
  num_key_value_heads: 8
  intermediate_size: 28672
  vocab_size: 128256
  seq_length: 2048
  global_batch_size: 16
  lora_rank: 16
  weight_bits: 4

dp_degree: auto
sharding_degree: auto
sharding_stage: 3
micro_batch_size: auto
use_recompute: auto
