output_dir: real
per_device_train_batch_size: 2
gradient_accumulation_steps: 2
deepspeed: zero.json
