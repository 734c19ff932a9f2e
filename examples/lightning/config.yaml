model: {num_layers: 2, hidden_size: 64, num_heads: 4}
data: {batch_size: 1, seq_length: 64}
trainer:
  accelerator: cpu
  devices: 2
  accumulate_grad_batches: 8
  max_steps: 100
  default_root_dir: output
  callbacks:
    - class_path: ModelCheckpoint
      init_args: {dirpath: output/checkpoints, every_n_train_steps: 10}
    - class_path: LearningRateMonitor
