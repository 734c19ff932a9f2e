"""The description of a model: its blocks, the keys of model_cfg, and the reading of a Hugging Face config."""
