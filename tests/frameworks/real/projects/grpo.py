"""GRPO on the tiny model, with a reward for short answers."""

from datasets import load_dataset
from trl import GRPOConfig, GRPOTrainer, TrlParser

(config,) = TrlParser(GRPOConfig).parse_args_and_config()
prompts = load_dataset("json", data_files="data/train.jsonl", split="train").rename_column("text", "prompt")


def brevity(completions, **_):
    print(f"generated {len(completions)} samples")
    return [-float(len(text)) for text in completions]


GRPOTrainer("model", brevity, config, prompts).train()
