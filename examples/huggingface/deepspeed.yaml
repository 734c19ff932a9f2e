# Tunes the Trainer with DeepSpeed's ZeRO stages on two CPU processes:
#   python -m raytuner.run examples/huggingface/deepspeed.yaml --cpu
# On GPUs, leave out --cpu, env and --accelerator_config. On CPU, the first start compiles for some minutes.
framework: huggingface
command: >-
  torchrun train.py --output_dir output --max_steps 100 --deepspeed ds_config.json
  --accelerator_config '{"use_configured_state": true}'
env: {DS_ACCELERATOR: cpu}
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
sharding_stage: auto
micro_batch_size: 4
