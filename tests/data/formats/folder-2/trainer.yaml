framework: huggingface
command: python stub.py arguments.yaml
model_cfg: {num_layers: 4, hidden_size: 256, num_attention_heads: 4, seq_length: 64, global_batch_size: 8}
gpus_per_node: 2
dp_degree: auto
micro_batch_size: auto
