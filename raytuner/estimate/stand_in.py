"""What the search goes by where nothing is known of the model, as for most image, speech and diffusion models."""

from dataclasses import replace

from raytuner.job.settings import SpaceSettings
from raytuner.model.blocks import Attention, Mlp
from raytuner.model.description import Layers, Model

_LAYERS, _HIDDEN, _TOKENS_PER_MICRO_BATCH, _USUAL_MICRO_BATCH = 24, 1024.0, 4_000, 4


def model_to_go_by(settings: SpaceSettings) -> Model:
    """The job's own, unless that has neither a width nor a depth.

    The stand-in is a plain encoder for which the user's micro batch is a usual amount of work. It gives only the shape
    of things: memory that rises with the micro batch, and a speed that levels off. No number of it is ever shown.
    """
    model = settings.model
    if not is_unknown(model):
        return model
    micro_batch = str(settings.current_layout.get("micro_batch_size"))
    tokens = _TOKENS_PER_MICRO_BATCH / (int(micro_batch) if micro_batch.isdecimal() else _USUAL_MICRO_BATCH)
    blocks = (Attention(16, 16, 64, window=512), Mlp(4 * _HIDDEN, is_gated=False))
    return replace(model, layers=(Layers(_LAYERS, blocks),), hidden=_HIDDEN, vocabulary=0, tokens=tokens)


def is_unknown(model: Model) -> bool:
    return "hidden_size" in model.missing and model.stated["num_layers"] == 1
