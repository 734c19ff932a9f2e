"""The command line, and the rules a layout has to meet."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn


class ConfigError(ValueError):
    """The flags ask for something the trainer cannot do."""


@dataclass(frozen=True)
class Config:
    dp: int
    mp: int
    pp: int
    vpp: int
    sharding_degree: int
    sharding_stage: int
    micro_batch_size: int
    global_batch_size: int
    recompute: bool
    recompute_granularity: str
    layers: int
    hidden_size: int
    heads: int
    kv_heads: int
    intermediate_size: int
    vocab_size: int
    seq_length: int
    steps: int
    seed: int
    memory_cap_mib: int | None
    report_memory: bool

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.heads

    @property
    def replicas(self) -> int:
        """How many ways the global batch is split."""
        return self.dp * self.sharding_degree

    @property
    def micro_batches(self) -> int:
        return self.global_batch_size // (self.replicas * self.micro_batch_size)

    @property
    def zero_stage(self) -> int:
        """The sharding stage in effect; 0 when nothing is sharded."""
        return self.sharding_stage if self.sharding_degree > 1 else 0

    def recomputes(self, granularity: str) -> bool:
        return self.recompute and self.recompute_granularity == granularity


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(message)


def _positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def _build_parser() -> _Parser:
    parser = _Parser(description="Train a Llama-style model on synthetic tokens.", allow_abbrev=False)
    for flag, default, meaning in [
        ("--dp", 1, "data-parallel degree"),
        ("--mp", 1, "tensor-parallel degree"),
        ("--pp", 1, "pipeline-parallel degree"),
        ("--vpp", 1, "interleaved model chunks per pipeline rank"),
        ("--sharding-degree", 1, "data-parallel ranks that shard state, on top of --dp"),
        ("--micro-batch-size", 1, "sequences per forward pass"),
        ("--global-batch-size", 16, "sequences per step"),
        ("--layers", 4, "decoder layers"),
        ("--hidden-size", 128, "width of the residual stream"),
        ("--heads", 8, "query heads"),
        ("--kv-heads", None, "key/value heads (default: --heads)"),
        ("--intermediate-size", 352, "width of the feed-forward block"),
        ("--vocab-size", 512, "distinct tokens"),
        ("--seq-length", 128, "tokens per sequence"),
        ("--steps", 6, "optimizer steps"),
        ("--memory-cap-mib", None, "memory each rank may allocate after start-up"),
    ]:
        parser.add_argument(flag, type=_positive_int, default=default, metavar="N", help=meaning)
    parser.add_argument(
        "--sharding-stage",
        type=int,
        default=1,
        help="1 shards optimizer state, 2 gradients too, 3 weights too",
    )
    parser.add_argument("--recompute", type=str.lower, choices=["true", "false"], default="false")
    parser.add_argument(
        "--recompute-granularity",
        type=str.lower,
        choices=["full", "full_attn", "core_attn", "none"],
        default="full",
        help="recompute the layer, its attention block or the attention core; none means the default, full",
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--report-memory", action="store_true", help="print each rank's peak tensor memory")
    return parser


def parse_config(argv: Sequence[str], world_size: int) -> Config:
    flags = _build_parser().parse_args(argv)
    flags.recompute = flags.recompute == "true"
    flags.kv_heads = flags.kv_heads or flags.heads
    if flags.recompute_granularity == "none":
        flags.recompute_granularity = "full"
    config = Config(**vars(flags))
    _check(config, world_size)
    return config


def _check(config: Config, world_size: int) -> None:
    ranks = config.replicas * config.mp * config.pp
    if ranks != world_size:
        raise ConfigError(f"dp * sharding degree * mp * pp is {ranks} but the world size is {world_size}")
    if config.sharding_degree > 1 and config.sharding_stage not in (1, 2, 3):
        raise ConfigError(f"the sharding stage must be 1, 2 or 3, got {config.sharding_stage}")
    if config.zero_stage > 1 and config.pp > 1:
        raise ConfigError(f"sharding stage {config.zero_stage} cannot be combined with pp > 1")
    if config.vpp > 1 and config.pp == 1:
        raise ConfigError("vpp > 1 needs pp > 1")

    for name, value, divisor_name, divisor in [
        ("hidden size", config.hidden_size, "2 * heads", 2 * config.heads),  # RoPE rotates pairs
        ("heads", config.heads, "kv heads", config.kv_heads),
        ("kv heads", config.kv_heads, "mp", config.mp),
        ("intermediate size", config.intermediate_size, "mp", config.mp),
        ("vocab size", config.vocab_size, "mp", config.mp),
        ("layers", config.layers, "pp * vpp", config.pp * config.vpp),
        (
            "global batch size",
            config.global_batch_size,
            "dp * sharding degree * micro batch size",
            config.replicas * config.micro_batch_size,
        ),
    ]:
        if value % divisor:
            raise ConfigError(f"{name} ({value}) must be a multiple of {divisor_name} ({divisor})")

    if config.micro_batches < config.pp:
        raise ConfigError(f"fewer micro-batches ({config.micro_batches}) than pipeline stages ({config.pp})")
    if config.vpp > 1 and config.micro_batches % config.pp:
        raise ConfigError(
            f"with vpp > 1, micro-batches ({config.micro_batches}) must be a multiple of pp ({config.pp})"
        )
