"""The model that is trained, as a list of layers that are each made of blocks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from raytuner.core.blocks import Block, Matrix
from raytuner.core.trainer_traits import TrainerTraits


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
    master_bytes: float = 0
    """The part of `optimizer_bytes` that is an fp32 copy of the weights."""
    trained_share: float = 1
    stated: Mapping[str, int] = field(default_factory=dict, hash=False)
    """The whole numbers that model_cfg itself gives, by key. Rules use only these, as a guess must bar no layout."""
    layer_weight_bytes: float | None = None
    """Of one stored weight of a layer, if those are quantised. The embeddings never are."""
    has_fused_loss: bool = False
    has_adapters: bool = False
    multiplies_in_fp8: bool = False
    prediction_layers: int = 0
    """For multi-token prediction. Each repeats the last layer and the loss."""
    vision_parameters: float = 0
    counted_parameters: float | None = None
    """From the real model, where it has weights that its blocks do not account for."""
    missing: tuple[str, ...] = ()
    """The keys of model_cfg without which the estimates can only order the layouts, and give no figures."""
    unmodelled: tuple[str, ...] = ()
    """The keys of the model's config that no block accounts for."""
    trainer: TrainerTraits = field(default_factory=TrainerTraits)

    @property
    def layer_count(self) -> int:
        return sum(layers.count for layers in self.layers)

    @property
    def parameters(self) -> float:
        """Of the language model, as publishers count it: without a vision tower or multi-token prediction."""
        return self.counted_parameters or self._embedding_parameters + self._in_layers(lambda each: each.copies)

    @property
    def active_parameters(self) -> float:
        """Those that one token passes through."""
        return self._embedding_parameters + self.weight_scale * self._in_layers(lambda each: each.active_copies)

    @property
    def weight_scale(self) -> float:
        """The layers' real parameters over those of their blocks."""
        return max((self.parameters - self._embedding_parameters) / self._in_layers(lambda each: each.copies), 0.01)

    @property
    def training_flop(self) -> float:
        """Per token, without recompute. This is the work that MFU counts. Frozen weights need no gradient."""
        multiplied = self.active_parameters - self.vocabulary * self.hidden * (not self.has_tied_embeddings)
        mixing = sum(run.count * block.mixing_flop(self.tokens) for run in self.layers for block in run.blocks)
        return 2 * multiplied * (2 + self.trained_share) + 3 * mixing

    @property
    def _embedding_parameters(self) -> float:
        return self.vocabulary * self.hidden * (1 if self.has_tied_embeddings else 2)

    def sum_over_matrices(self, amount: Callable[[Matrix], float]) -> float:
        """Over those of all layers."""
        return sum(
            run.count * amount(matrix)
            for run in self.layers
            for block in run.blocks
            for matrix in block.matrices(self.hidden)
        )

    def _in_layers(self, copies: Callable[[Matrix], float]) -> float:
        return self.sum_over_matrices(lambda matrix: matrix.rows * matrix.columns * copies(matrix))
