"""The model that is trained, as a list of layers that are each made of blocks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from raytuner.model.blocks import Block, Matrix
from raytuner.model.traits import TrainerTraits

_MOST_MISSING_LAYERS = 4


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
    sequences_per_sample: int = 1
    has_reference_model: bool = False
    generator_memory_share: float = 0
    missing: tuple[str, ...] = ()
    """The keys of model_cfg without which the estimates can only order the layouts, and give no numbers."""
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
        blocks = ((run.count, block) for run in self.layers for block in run.blocks)
        return sum(count * amount(matrix) for count, block in blocks for matrix in block.matrices(self.hidden))

    def _in_layers(self, copies: Callable[[Matrix], float]) -> float:
        return self.sum_over_matrices(lambda matrix: matrix.rows * matrix.columns * copies(matrix))


def with_physics(model: Model, physics: Mapping[str, Any]) -> Model:
    """As an option of a speed setting changes it. Each key is a field of the model or of its trainer's traits."""
    if not physics:
        return model
    traits = {key: value for key, value in physics.items() if hasattr(model.trainer, key)}
    own = {key: value for key, value in physics.items() if key not in traits}
    if (is_flash := physics.get("has_flash_attention")) is not None:

        def changed(block: Any) -> Any:
            return replace(block, keeps_scores=not is_flash) if hasattr(block, "keeps_scores") else block

        own["layers"] = tuple(replace(run, blocks=tuple(map(changed, run.blocks))) for run in model.layers)
    return replace(model, trainer=replace(model.trainer, **traits), **own)


def model_size(model: Model) -> str:
    """Such as `671B parameters, 37.6B of them active`."""
    total, active = rounded_count(model.parameters), rounded_count(model.active_parameters)
    tower = f", and about {rounded_count(model.vision_parameters)} in its vision tower" * bool(model.vision_parameters)
    return f"{total} parameters, {'all' if active == total else active} of them active{tower}"


def rounded_count(count: float) -> str:
    unit, suffix = next(each for each in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "K"), (0, "")) if count >= each[0])
    scaled = count / (unit or 1)
    return f"{scaled:,.0f}{suffix}" if scaled >= 100 else f"{scaled:.3g}{suffix}"


def chunk_layers(layers: int, chunks: int) -> list[int]:
    """In the model's order; chunk i is on stage i modulo pp.

    The last chunk has the loss and the first has the embedding, so those are the first to get a layer less.
    """
    most = -(-layers // chunks)
    shorter = {*[chunks - 1, 0, *range(chunks - 2, 0, -1)][: most * chunks - layers]}
    return [most - (chunk in shorter) for chunk in range(chunks)]


def rounded_layers(layers: int) -> int:
    """The nearby count that interleaves best, such as 64 for 61 layers, 96 for 94 and 128 for 126."""
    slack = min(max(layers // 12, 2), _MOST_MISSING_LAYERS)
    return max(range(layers, layers + slack + 1), key=lambda count: (count & -count, -count))
