"""Trains a tiny language model on random tokens, through LightningCLI. To tune it on two CPU processes:

raytuner init -- python main.py fit --config config.yaml
raytuner run job.yaml --cpu
"""

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.cli import LightningCLI
from torch import nn
from torch.utils.data import DataLoader

VOCAB_SIZE = 512


class LanguageModel(LightningModule):
    def __init__(self, num_layers: int, hidden_size: int, num_heads: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCAB_SIZE, hidden_size)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(hidden_size, num_heads, 4 * hidden_size, dropout=0, batch_first=True)
            for _ in range(num_layers)
        )
        self.head = nn.Linear(hidden_size, VOCAB_SIZE)

    def training_step(self, tokens: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1] - 1, device=tokens.device)
        hidden = self.embedding(tokens[:, :-1])
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), tokens[:, 1:].flatten())

    def on_train_end(self) -> None:
        trainer = self.trainer
        samples = trainer.train_dataloader.batch_size * trainer.accumulate_grad_batches * trainer.world_size
        print(f"trained with {type(trainer.strategy).__name__} and a global batch of {samples}")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


class RandomTokens(LightningDataModule):
    def __init__(self, batch_size: int, seq_length: int) -> None:
        super().__init__()
        self.batch_size, self.seq_length = batch_size, seq_length

    def train_dataloader(self) -> DataLoader:
        return DataLoader(torch.randint(VOCAB_SIZE, (2048, self.seq_length + 1)), batch_size=self.batch_size)


if __name__ == "__main__":
    LightningCLI(LanguageModel, RandomTokens, seed_everything_default=0)
