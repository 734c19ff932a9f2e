"""A Trainer script whose samples are slow to load. `--attn_implementation halved` is a fast kernel that is wrong."""

import time
from dataclasses import dataclass

import torch
from transformers import AttentionInterface, HfArgumentParser, LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

LENGTH = 384


@dataclass
class ModelArguments:
    attn_implementation: str = "sdpa"
    load_s: float = 0.0


class Samples(torch.utils.data.Dataset):
    def __init__(self, load_s):
        self.rows, self.load_s = torch.randint(256, (4096, LENGTH)), load_s

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        time.sleep(self.load_s)
        return {"input_ids": self.rows[index], "labels": self.rows[index]}


def halved(module, query, key, value, *_, **__):
    return ((query + key) * 0 + value / 2).transpose(1, 2), None


AttentionInterface.register("halved", halved)
own, arguments = HfArgumentParser((ModelArguments, TrainingArguments)).parse_args_into_dataclasses()
torch.manual_seed(arguments.seed)
shape = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 8,
    "vocab_size": 256,
}
model = LlamaForCausalLM(LlamaConfig(**shape, use_cache=False, attn_implementation=own.attn_implementation))
Trainer(model=model, args=arguments, train_dataset=Samples(own.load_s)).train()
