"""The model's sizes, with what the job leaves out filled in by convention."""

from dataclasses import dataclass

import numpy as np

from raytuner.config.schema import Job
from raytuner.space.columns import Columns

_USUAL_TOKENS = 2048
_USUAL_VOCABULARY = 32_000
_USUAL_HEAD_DIM = 128
_USUAL_WIDTH_PER_LAYER = 128


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: float
    heads: float
    kv_heads: float
    head_dim: float
    intermediate: float
    gated: bool
    vocabulary: float
    tokens: float
    experts: int
    active_experts: int
    tied: bool
    flash: bool
    value_bytes: int
    gradient_bytes: float
    """Per parameter, averaged over trained and frozen ones; so is the next."""
    optimizer_bytes: float
    refined_ops: tuple[str, ...]
    missing: tuple[str, ...]
    """The keys without which the figures are only a ranking, not an estimate."""

    @property
    def query_width(self) -> float:
        return self.heads * self.head_dim

    @property
    def mlp_parameters(self) -> float:
        """Of one expert."""
        return (3 if self.gated else 2) * self.hidden * self.intermediate

    def kv_width(self, c: Columns) -> np.ndarray:
        """On one GPU. With more ranks than KV heads, each still holds a whole head."""
        return np.maximum(self.kv_heads / c.mp, 1) * self.head_dim

    def attention_parameters(self, c: Columns) -> np.ndarray:
        return 2 * self.hidden * (self.query_width / c.mp + self.kv_width(c))

    def expert_parameters(self, c: Columns) -> np.ndarray:
        return self.mlp_parameters * self.experts / (c.mp * c.ep)

    def embedding_parameters(self, c: Columns) -> np.ndarray:
        return self.vocabulary * self.hidden / c.mp

    def stage_layers(self, c: Columns) -> np.ndarray:
        return np.ceil(self.layers / c.pp)

    def local_tokens(self, c: Columns) -> np.ndarray:
        """In one micro-batch on one GPU."""
        return c.mbs * self.tokens / c.cp


def shape_of(job: Job) -> Shape:
    model = job.model_cfg
    heads, head_dim = model.num_attention_heads, model.head_dim or _USUAL_HEAD_DIM
    hidden = model.hidden_size or (heads * head_dim if heads else _USUAL_WIDTH_PER_LAYER * model.num_layers)
    heads = heads or max(hidden // head_dim, 1)
    gated = model.intermediate_size not in (None, 4 * hidden) if model.gated_mlp is None else model.gated_mlp
    is_half = model.precision != "fp32"
    needed = {"hidden_size": model.hidden_size, "seq_length": model.tokens_per_sample}
    return Shape(
        layers=model.num_layers,
        hidden=float(hidden),
        heads=float(heads),
        kv_heads=float(model.num_key_value_heads or heads),
        head_dim=model.head_dim or hidden / heads,
        intermediate=model.intermediate_size or hidden * (8 / 3 if gated else 4.0),
        gated=gated,
        vocabulary=float(model.vocab_size or _USUAL_VOCABULARY),
        tokens=float(model.tokens_per_sample or _USUAL_TOKENS),
        experts=model.num_experts or 1,
        active_experts=min(model.num_experts_per_tok, model.num_experts or 1),
        tied=model.tie_word_embeddings,
        flash=model.flash_attention,
        value_bytes=2 if is_half else 4,
        gradient_bytes=(4 if model.fp32_gradients or not is_half else 2) * model.trainable_share,
        # Adam's two moments, and a master copy of half-precision weights.
        optimizer_bytes=(12 if is_half else 8) * model.trainable_share,
        refined_ops=job.refined_recompute,
        missing=tuple(key for key, value in needed.items() if value is None),
    )
