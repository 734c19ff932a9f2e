"""The kinds of block that a layer is made of. Each knows its weight matrices, and so its parameters."""

from dataclasses import dataclass
from typing import NamedTuple


class Matrix(NamedTuple):
    rows: float
    columns: float
    copies: float = 1
    active_copies: float = 1
    """How many of the copies one token passes through."""


@dataclass(frozen=True)
class Attention:
    heads: float
    kv_heads: float
    head_dim: float
    keeps_scores: bool = False
    """True without flash attention, when the score matrices are kept for the backward pass."""
    window: int | None = None
    """How many earlier tokens each token sees, if not all."""
    is_causal: bool = True
    has_output_gate: bool = False

    def matrices(self, hidden: float) -> list[Matrix]:
        query, key_value = Matrix(hidden, self.heads * self.head_dim), Matrix(hidden, self.kv_heads * self.head_dim)
        return [*[query] * (2 + self.has_output_gate), key_value, key_value]

    def mixing_flop(self, tokens: float) -> float:
        """Per token, of the forward work that involves no weights."""
        # Only a flash kernel skips what the mask hides.
        seen = tokens if self.keeps_scores or not self.is_causal else _mean_tokens_seen(tokens, self.window)
        return 4 * seen * self.heads * self.head_dim


@dataclass(frozen=True)
class LatentAttention:
    """DeepSeek's attention, whose queries, keys and values pass through narrow matrices."""

    heads: float
    head_dim: float
    """Of a query or a key, with its rotary part."""
    rotary_dim: float
    value_dim: float
    query_rank: float
    """0 if the queries are projected directly."""
    key_value_rank: float
    keeps_scores: bool = False

    def matrices(self, hidden: float) -> list[Matrix]:
        return [
            Matrix(hidden, self.query_rank + self.key_value_rank + self.rotary_dim),
            Matrix(self.query_rank or hidden, self.heads * self.head_dim),
            Matrix(self.key_value_rank, self.heads * (self.head_dim - self.rotary_dim + self.value_dim)),
            Matrix(self.heads * self.value_dim, hidden),
        ]

    def mixing_flop(self, tokens: float) -> float:
        return (2 if self.keeps_scores else 1) * tokens * self.heads * (self.head_dim + self.value_dim)


@dataclass(frozen=True)
class Recurrence:
    """Mamba or linear attention, whose work per token does not grow with the sequence."""

    projected: float
    """The width of the input projection, with its gates."""
    inner: float
    state: float
    """Values of state for each inner channel."""

    def matrices(self, hidden: float) -> list[Matrix]:
        return [Matrix(hidden, self.projected), Matrix(self.inner, hidden)]

    def mixing_flop(self, tokens: float) -> float:
        """Each token decays the state, adds to it and reads it."""
        return 6 * self.inner * self.state


@dataclass(frozen=True)
class Mlp:
    """A dense MLP, or a mixture of experts that are each this wide."""

    width: float
    is_gated: bool
    experts: int = 1
    active_experts: int = 1
    shared_width: float = 0
    """Of the shared experts together, through which every token passes."""
    latent: float = 0
    """The width to which tokens are narrowed on their way to the experts, if they are."""

    def matrices(self, hidden: float) -> list[Matrix]:
        own = Matrix(self.latent or hidden, self.width, self.experts, self.active_experts)
        return [*[own] * (2 + self.is_gated), *self.matrices_beside_experts(hidden)]

    def matrices_beside_experts(self, hidden: float) -> list[Matrix]:
        shared = [Matrix(hidden, self.shared_width)] * (2 + self.is_gated) if self.shared_width else []
        narrowing = [Matrix(hidden, self.latent)] * 2 if self.latent else []
        return [*shared, *narrowing, Matrix(hidden, self.experts)] if self.experts > 1 else []

    def mixing_flop(self, tokens: float) -> float:
        return 0


Block = Attention | LatentAttention | Recurrence | Mlp


def _mean_tokens_seen(tokens: float, window: int | None) -> float:
    reach = min(window or tokens, tokens)
    return reach * (1 - reach / (2 * tokens))
