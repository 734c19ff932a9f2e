"""The model that is trained, as a list of layers that are each made of blocks."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Attention:
    heads: float
    kv_heads: float
    head_dim: float
    keeps_scores: bool = False
    """True without flash attention, when the score matrices are kept for the backward pass."""


@dataclass(frozen=True)
class Mlp:
    """A dense MLP, or a mixture of experts that are each this wide."""

    width: float
    is_gated: bool
    experts: int = 1
    active_experts: int = 1


Block = Attention | Mlp


@dataclass(frozen=True)
class Layers:
    """A run of identical layers."""

    count: int
    blocks: tuple[Block, ...]


@dataclass(frozen=True)
class Model:
    """A size that the job leaves out is filled in here by convention, so that layouts can still be compared."""

    layers: tuple[Layers, ...]
    hidden: float
    vocabulary: float
    tokens: float
    """In one sequence."""
    has_tied_embeddings: bool
    has_dropout: bool
    value_bytes: int
    """Of one weight or activation."""
    gradient_bytes: float
    """Per parameter, averaged over the trained and the frozen ones."""
    optimizer_bytes: float
    """Per parameter, averaged in the same way."""
    stated: Mapping[str, int] = field(default_factory=dict, hash=False)
    """The whole numbers that model_cfg itself gives, by key. Rules use only these, as a guess must bar no layout."""
    layer_weight_bytes: float | None = None
    """Of one stored weight of a layer, if those are quantised. The embeddings never are."""
    has_fused_loss: bool = False
    missing: tuple[str, ...] = ()
    """The keys of model_cfg without which the estimates can only order the layouts, and give no figures."""

    @property
    def layer_count(self) -> int:
        return sum(layers.count for layers in self.layers)
