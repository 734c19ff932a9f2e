# Tunes DDP against FSDP on two GPUs. On CPU the Trainer ignores FSDP, so --cpu proves nothing here.
#   python -m raytuner.run examples/huggingface/fsdp.yaml
framework: huggingface
command: python train.py --output_dir output --max_steps 100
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
sharding_degree: auto
sharding_stage: [2, 3]
micro_batch_size: auto
use_recompute: auto
