"""A Llama-style decoder as a chain of blocks: the embedding, the layers and the output head."""

import zlib

import torch
from config import Config
from mesh import Mesh
from recompute import recompute_if
from tensor_parallel import (
    enter_split_region,
    leave_split_region,
    vocab_parallel_cross_entropy,
    vocab_parallel_embedding,
)
from torch import Tensor, nn
from torch.nn import functional

INIT_STD = 0.02
NORM_EPSILON = 1e-5
ROPE_BASE = 10_000.0


class Block(nn.Module):
    """The unit that pipeline stages are made of and that ZeRO shards."""

    def __init__(self, name: str, config: Config, mesh: Mesh) -> None:
        super().__init__()
        self.name = name
        self.config = config
        self.mp = mesh.mp
        self.device = mesh.device

    def split_weight(self, name: str, rows: int, columns: int, split_dim: int) -> nn.Parameter:
        # Drawn whole and seeded by name, so that every layout starts from the same model.
        seed = zlib.crc32(f"{self.config.seed}/{self.name}/{name}".encode())
        generator = torch.Generator(self.device).manual_seed(seed)
        whole = torch.empty(rows, columns, device=self.device).normal_(std=INIT_STD, generator=generator)
        return nn.Parameter(self.mp.own_part(whole, split_dim).clone())

    def norm_weight(self) -> nn.Parameter:
        return nn.Parameter(torch.ones(self.config.hidden_size, device=self.device))

    def normalize_and_split(self, hidden: Tensor, weight: Tensor) -> Tensor:
        return enter_split_region(functional.rms_norm(hidden, weight.shape, weight, NORM_EPSILON), self.mp)


class Rotary:
    """Rotary position embedding for tensors shaped (batch, position, head, feature)."""

    def __init__(self, config: Config, device: torch.device) -> None:
        frequencies = ROPE_BASE ** -(torch.arange(0, config.head_size, 2, device=device) / config.head_size)
        angles = torch.outer(torch.arange(config.seq_length, device=device), frequencies).unsqueeze(1)
        self.rotations = torch.polar(torch.ones_like(angles), angles)

    def __call__(self, heads: Tensor) -> Tensor:
        pairs = torch.view_as_complex(heads.unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * self.rotations).flatten(-2)


class Embedding(Block):
    def __init__(self, config: Config, mesh: Mesh) -> None:
        super().__init__("embedding", config, mesh)
        self.table = self.split_weight("table", config.vocab_size, config.hidden_size, split_dim=0)

    def forward(self, tokens: Tensor) -> Tensor:
        return vocab_parallel_embedding(tokens, self.table, self.mp)


def attention_core(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    if query.is_cuda:
        # In fp32, grouped heads would fall back to the CUDA kernel that stores every attention score.
        group_size = query.size(2) // key.size(2)
        key, value = key.repeat_interleave(group_size, 2), value.repeat_interleave(group_size, 2)
    query, key, value = (heads.transpose(1, 2) for heads in (query, key, value))
    mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=not query.is_cuda)
    return mixed.transpose(1, 2).flatten(2)


class DecoderLayer(Block):
    def __init__(self, index: int, rotary: Rotary, config: Config, mesh: Mesh) -> None:
        super().__init__(f"layer{index}", config, mesh)
        width, kv_width = config.hidden_size, config.kv_heads * config.head_size
        self.rotary = rotary
        self.attention_norm = self.norm_weight()
        self.query = self.split_weight("query", width, width, split_dim=0)
        self.key = self.split_weight("key", kv_width, width, split_dim=0)
        self.value = self.split_weight("value", kv_width, width, split_dim=0)
        self.output = self.split_weight("output", width, width, split_dim=1)
        self.feed_forward_norm = self.norm_weight()
        self.gate = self.split_weight("gate", config.intermediate_size, width, split_dim=0)
        self.up = self.split_weight("up", config.intermediate_size, width, split_dim=0)
        self.down = self.split_weight("down", width, config.intermediate_size, split_dim=1)

    def forward(self, hidden: Tensor) -> Tensor:
        return recompute_if(self.config.recomputes("full"), self._layer, hidden)

    def _layer(self, hidden: Tensor) -> Tensor:
        hidden = hidden + recompute_if(self.config.recomputes("full_attn"), self._attention, hidden)
        return hidden + self._feed_forward(hidden)

    def _attention(self, hidden: Tensor) -> Tensor:
        hidden = self.normalize_and_split(hidden, self.attention_norm)
        query = self.rotary(self._project_to_heads(hidden, self.query))
        key = self.rotary(self._project_to_heads(hidden, self.key))
        value = self._project_to_heads(hidden, self.value)
        mixed = recompute_if(self.config.recomputes("core_attn"), attention_core, query, key, value)
        return leave_split_region(functional.linear(mixed, self.output), self.mp)

    def _project_to_heads(self, hidden: Tensor, weight: Tensor) -> Tensor:
        return functional.linear(hidden, weight).unflatten(-1, (-1, self.config.head_size))

    def _feed_forward(self, hidden: Tensor) -> Tensor:
        hidden = self.normalize_and_split(hidden, self.feed_forward_norm)
        gated = functional.silu(functional.linear(hidden, self.gate)) * functional.linear(hidden, self.up)
        return leave_split_region(functional.linear(gated, self.down), self.mp)


class Head(Block):
    def __init__(self, config: Config, mesh: Mesh) -> None:
        super().__init__("head", config, mesh)
        self.norm = self.norm_weight()
        self.output = self.split_weight("output", config.vocab_size, config.hidden_size, split_dim=0)

    def forward(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """This micro-batch's share of the mean loss, so that losses and gradients only need summing."""
        logits = functional.linear(self.normalize_and_split(hidden, self.norm), self.output)
        global_tokens = self.config.global_batch_size * self.config.seq_length
        return vocab_parallel_cross_entropy(logits, targets, self.mp) / global_tokens
