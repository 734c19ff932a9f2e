# A full fine-tune of Llama 3.2 1B on four GPUs, under the Hugging Face Trainer:
#   raytuner run finetune-1b -- python finetune.py YOUR_ARGUMENTS
framework: huggingface
nodes: 1
gpus_per_node: 4
gpu_name: L40S

model_cfg:
  num_layers: 16
  hidden_size: 2048
  num_attention_heads: 32
  num_key_value_heads: 8
  intermediate_size: 8192
  gated_mlp: true
  tie_word_embeddings: true
  vocab_size: 128256
  seq_length: 2048
  global_batch_size: 64

dp_degree: auto
sharding_degree: auto
sharding_stage: [2, 3]
micro_batch_size: auto
use_recompute: auto
max_time_per_task: 600
