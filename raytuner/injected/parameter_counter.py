"""Prints the parameters of a config.json's language model: `CONFIG OTHER_PARTS_PATTERN`. It allocates no weights."""

import re
import sys

import torch
import transformers

config = transformers.AutoConfig.from_pretrained(sys.argv[1], trust_remote_code=False)
for builder in ("AutoModelForCausalLM", "AutoModelForSeq2SeqLM", "AutoModelForImageTextToText", "AutoModel"):
    try:
        with torch.device("meta"):
            model = getattr(transformers, builder).from_config(config, trust_remote_code=False)
    except (ValueError, AttributeError):
        continue
    print(sum(weight.numel() for name, weight in model.named_parameters() if not re.search(sys.argv[2], name)))
    break
