"""Trains a tiny Llama on random tokens with the Hugging Face Trainer. It downloads nothing."""

import os

import torch
from accelerate import PartialState
from transformers import HfArgumentParser, LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

SEQ_LENGTH = 64
MODEL = LlamaConfig(
    num_hidden_layers=2,
    hidden_size=64,
    intermediate_size=192,
    num_attention_heads=4,
    vocab_size=512,
    use_cache=False,
)


def main() -> None:
    if os.environ.get("DS_ACCELERATOR") == "cpu":
        # Without a GPU, accelerate picks no backend for DeepSpeed, and each process would count as the only one.
        os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
        PartialState(backend="gloo")
    (arguments,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
    torch.manual_seed(arguments.seed)
    samples = [{"input_ids": row, "labels": row} for row in torch.randint(MODEL.vocab_size, (1024, SEQ_LENGTH))]
    trainer = Trainer(model=LlamaForCausalLM(MODEL), args=arguments, train_dataset=samples)
    trainer.train(resume_from_checkpoint=arguments.resume_from_checkpoint)
    # Accelerate falls back to DDP without a word where it cannot shard.
    print(f"trained as {type(trainer.model_wrapped).__name__}")


if __name__ == "__main__":
    main()
