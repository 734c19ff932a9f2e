"""Trains a tiny language model on random tokens with DeepSpeed. The JSON file sets the batch and the ZeRO stage."""

import argparse

import deepspeed
import torch
from torch import nn

LAYERS, HIDDEN_SIZE, HEADS, VOCAB_SIZE, SEQ_LENGTH = 2, 64, 4, 512, 64


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCAB_SIZE, HIDDEN_SIZE)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(HIDDEN_SIZE, HEADS, 4 * HIDDEN_SIZE, dropout=0, batch_first=True)
            for _ in range(LAYERS)
        )
        self.head = nn.Linear(HIDDEN_SIZE, VOCAB_SIZE)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(SEQ_LENGTH, device=tokens.device)
        hidden = self.embedding(tokens[:, :-1])
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), tokens[:, 1:].flatten())


def main() -> None:
    parser = deepspeed.add_config_arguments(argparse.ArgumentParser(description=__doc__))
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--local_rank", type=int, default=-1, help="given by the deepspeed launcher")
    arguments = parser.parse_args()
    deepspeed.init_distributed(None if torch.cuda.is_available() else "gloo")
    torch.manual_seed(0)
    model = LanguageModel()
    engine, *_ = deepspeed.initialize(arguments, model, model_parameters=model.parameters())
    torch.manual_seed(engine.global_rank)
    shape = (engine.train_micro_batch_size_per_gpu(), SEQ_LENGTH + 1)
    while engine.global_steps < arguments.steps:
        engine.backward(engine(torch.randint(VOCAB_SIZE, shape, device=engine.device)))
        engine.step()
    print(f"trained with ZeRO stage {engine.zero_optimization_stage()} and micro batch {shape[0]}")


if __name__ == "__main__":
    main()
