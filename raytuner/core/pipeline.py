"""How the layers are shared among the pp x vpp chunks of a pipeline."""

_MOST_MISSING_LAYERS = 4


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
