"""Writes a tiny Llama with random weights to ./model, and some samples of different lengths to ./data."""

import json
import random
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

words = ["<unk>", "<s>", "</s>", "<pad>", *(f"w{number}" for number in range(252))]
tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, unk_token="<unk>"))
tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained("model")
shape = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 192, "num_attention_heads": 4}
LlamaForCausalLM(LlamaConfig(**shape, vocab_size=len(words), pad_token_id=3)).save_pretrained("model")

draw = random.Random(0)
texts = [" ".join(draw.choices(words[4:], k=draw.randint(10, 60))) for _ in range(400)]
Path("data").mkdir()
Path("data/train.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
Path("chats").mkdir()
chats = [{"instruction": text[:30], "output": text[30:]} for text in texts]
Path("chats/train.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))
columns = {"prompt": "instruction", "response": "output"}
Path("chats/dataset_info.json").write_text(json.dumps({"chats": {"file_name": "train.jsonl", "columns": columns}}))
