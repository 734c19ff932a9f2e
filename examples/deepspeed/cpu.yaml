# Tunes a DeepSpeed script on two CPU processes:
#   python -m raytuner.run examples/deepspeed/cpu.yaml --cpu
# On GPUs, leave out --cpu and env. DeepSpeed's first start on CPU compiles an extension for some minutes.
framework: deepspeed
command: deepspeed train.py --deepspeed_config ds_config.json --steps 100
env: {DS_ACCELERATOR: cpu, LOCAL_SIZE: 2}  # its launcher takes LOCAL_SIZE for the number of CPU devices
cwd: .
isolation: auto
gpus_per_node: 2
model_cfg:
  num_layers: 2
  hidden_size: 64
  num_attention_heads: 4
  intermediate_size: 256
  vocab_size: 512
  seq_length: 64
  precision: fp32
  global_batch_size: 8

dp_degree: auto
sharding_degree: auto
sharding_stage: auto
micro_batch_size: [2, 4]
