"""Megatron-LM's speed settings."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from raytuner.frameworks import Flags, Invocation, Option, Setting
from raytuner.frameworks.huggingface.settings import loader_workers
from raytuner.frameworks.megatron.layout import CUDA_GRAPH_FLAGS, has_cuda_graphs, release_of, with_scripts_flags

_ENGINE = "transformer-engine"
_FIRST_WITH_FAST_DEFAULTS, _FIRST_WITH_BACKENDS, _FIRST_WITH_GRAPH_MODULES = (0, 21), (0, 16), (0, 18)
_DISPATCHER, _BACKEND = "--moe-token-dispatcher-type", "--moe-flex-dispatcher-backend"
_NO_FULL_RECOMPUTE = "(not recompute or granularity == 'core_attn')"


def megatron_settings(call: Invocation) -> Iterator[Setting]:
    flags, job = with_scripts_flags(call), call.job
    is_local = flags.get("--transformer-impl") == "local"

    def engine(oldest: str = "", gpu: float = 0) -> str | None:
        own = "use --transformer-impl transformer_engine" if is_local else None
        return call.lacks(f"{_ENGINE}>={oldest}", gpu=gpu) or own

    workers = flags.get("--num-workers") or "2"
    if workers.isdecimal():
        yield loader_workers(int(workers), lambda call, count: call.set("--num-workers", count))
    overlaps = {"none": "", "gradients": "--overlap-grad-reduce", "all": "--overlap-grad-reduce --overlap-param-gather"}
    hidden = {"overlaps_gradients": True}
    options = [
        Option("none", physics={"overlaps_gradients": False}),
        Option("gradients", physics=hidden),
        Option("all", speed=1.01, physics=hidden, where="sharding > 1"),
    ]
    yield _one_of(
        "data_parallel_overlap", flags, overlaps, options, "dp * sharding * cp > 1 and (sharding == 1 or stage < 2)"
    )
    has_sp = "sp" if job.sequence_parallel else str(job.use_sequence_parallel)
    on = Option(True, physics={"overlaps_tensor_communication": True}, lacks=engine())
    yield _switch("tensor_parallel_overlap", flags, "--tp-comm-overlap", on, f"mp > 1 and {has_sp}")
    on = Option(True, speed=1.02, lacks=call.lacks(gpu=0))
    yield _switch("fused_loss", flags, "--cross-entropy-loss-fusion", on)
    if job.model_cfg.num_experts:
        yield from _expert_settings(call, flags, engine)
    if (release_of(call) or _FIRST_WITH_GRAPH_MODULES) >= _FIRST_WITH_GRAPH_MODULES:
        on = Option(True, physics={"has_cuda_graphs": True}, lacks=engine(), startup_s=30)
        # What a graph recomputes may draw no random numbers, and Megatron has dropout unless it is told otherwise.
        has_dropout = any((flags.get(f"--{kind}-dropout") or "1").strip("0.") for kind in ("attention", "hidden"))
        where = f"{'not recompute' if has_dropout else _NO_FULL_RECOMPUTE} and (sharding == 1 or stage < 2)"
        options = [Option(False, physics={"has_cuda_graphs": False}), on]
        yield Setting("cuda_graphs", has_cuda_graphs(flags), options, _write_graphs, where=where, doubt=0.06)
    on = Option(True, physics={"multiplies_in_fp8": True}, lacks=engine(gpu=8.9), changes_numerics=True)
    fp8 = {False: "", True: "--fp8-format hybrid"}
    yield _one_of("fp8", flags, fp8, [Option(False, physics={"multiplies_in_fp8": False}), on], doubt=0.12)
    if flags.has("--bf16") and not flags.has("--accumulate-allreduce-grads-in-fp32"):
        on = Option(True, speed=1.03, changes_numerics=True)
        yield _switch("bf16_gradients", flags, "--grad-reduce-in-bf16", on, "dp * sharding > 1")


def dispatcher_of(call: Invocation, flags: Flags) -> str:
    is_recent = (release_of(call) or _FIRST_WITH_FAST_DEFAULTS) >= _FIRST_WITH_FAST_DEFAULTS
    kind = flags.get(_DISPATCHER) or ("alltoall" if is_recent else "allgather")
    return flags.get(_BACKEND) or "deepep" if kind == "flex" else kind


def _expert_settings(call: Invocation, flags: Flags, engine: Callable[..., str | None]) -> Iterator[Setting]:
    release, own = release_of(call) or _FIRST_WITH_FAST_DEFAULTS, dispatcher_of(call, flags)
    plain, fast = ({"has_fused_dispatcher": is_fused} for is_fused in (False, True))
    options = [Option("allgather", speed=0.9, physics=plain), Option("alltoall", physics=plain)]
    options.append(Option("deepep", speed=1.02, physics=fast, lacks=call.lacks("deep-ep", gpu=8)))
    if release >= _FIRST_WITH_BACKENDS:
        options.append(Option("hybridep", speed=1.05, physics=fast, lacks=call.lacks("deep-ep", gpu=9)))
    yield Setting("dispatcher", own, options, _write_dispatcher, where="ep > 1", doubt=0.08)
    if release < _FIRST_WITH_FAST_DEFAULTS:
        yield _switch("grouped_gemm", flags, "--moe-grouped-gemm", Option(True, speed=1.3, lacks=engine()))
    yield _switch("permute_fusion", flags, "--moe-permute-fusion", Option(True, speed=1.05, lacks=engine("2.1")))
    yield _switch("router_fusion", flags, "--moe-router-fusion", Option(True, speed=1.02, lacks=engine("2.7")))
    modules = flags.values("--recompute-modules") + ["moe"] * flags.has("--moe-layer-recompute")
    lacks = "give the command --moe-token-dispatcher-type alltoall" if own == "allgather" else None
    overlaps = {"none": "", "shared": "--moe-shared-expert-overlap", "all": "--overlap-moe-expert-parallel-comm"}
    exposed, hidden = ({"overlaps_expert_communication": is_hidden} for is_hidden in (False, True))
    options = [Option("none", physics=exposed)]
    if call.job.model_cfg.shared_expert_intermediate_size and "shared_experts" not in modules:
        options.append(Option("shared", speed=1.03, physics=exposed, lacks=lacks))
    if "moe" not in modules:
        where = f"{_NO_FULL_RECOMPUTE} and (pp == 1 or vpp > 1) and (sharding == 1 or stage < 2)"
        options.append(Option("all", physics=hidden, where=where, lacks=engine() or lacks))
    yield _one_of("expert_overlap", flags, overlaps, options, "ep > 1", doubt=0.08)


def _switch(name: str, flags: Flags, flag: str, on: Option, where: str = "") -> Setting:
    off = Option(False, physics=dict.fromkeys(on.physics, False))
    return _one_of(name, flags, {False: "", True: flag}, [off, on], where)


def _one_of(
    name: str,
    flags: Flags,
    words: Mapping[Any, str],
    options: list[Option],
    where: str = "",
    doubt: float | None = None,
) -> Setting:
    """`words` has the flags of each value. The command's own value is the last whose flags it has."""
    names = {value: [word for word in text.split() if word.startswith("--")] for value, text in words.items()}

    def write(call: Invocation, value: Any) -> None:
        call.remove(*(flag for each in names.values() for flag in each))
        call.words += words[value].split()

    own = [value for value, needed in names.items() if all(map(flags.has, needed))][-1]
    return Setting(name, own, options, write, where=where, doubt=doubt)


def _write_dispatcher(call: Invocation, value: str) -> None:
    call.remove(_BACKEND, "--moe-enable-deepep")
    call.set(_DISPATCHER, value if value in ("allgather", "alltoall") else "flex")
    if value in ("deepep", "hybridep"):
        has_backends = (release_of(call) or _FIRST_WITH_BACKENDS) >= _FIRST_WITH_BACKENDS
        call.words += [_BACKEND, value] if has_backends else ["--moe-enable-deepep"]
        # Both take the router's probabilities only in fp32.
        call.set("--moe-router-dtype", "fp32")


def _write_graphs(call: Invocation, is_on: bool) -> None:
    call.remove(*CUDA_GRAPH_FLAGS)
    if is_on:
        call.set("--cuda-graph-impl", "transformer_engine")
        # The experts' own shapes change with the routing, so only what lies before them can be captured.
        modules = ["attn", "moe_router", "moe_preprocess"] if call.job.model_cfg.num_experts else ["attn", "mlp"]
        call.words += ["--cuda-graph-modules", *modules]
        call.env["NCCL_GRAPH_REGISTER"] = "0"
