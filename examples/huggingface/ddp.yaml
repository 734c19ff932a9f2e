# Tunes the Trainer with DDP on two CPU processes:
#   python -m raytuner.run examples/huggingface/ddp.yaml --cpu
framework: huggingface
command: python train.py --output_dir output --max_steps 100 --use_cpu --ddp_backend gloo
cwd: .
isolation: auto
gpus_per_node: 2
model_cfg:
  num_layers: 2
  hidden_size: 64
  num_attention_heads: 4
  intermediate_size: 192
  vocab_size: 512
  seq_length: 64
  precision: fp32
  global_batch_size: 8

dp_degree: auto
micro_batch_size: [1, 4]
use_recompute: auto
