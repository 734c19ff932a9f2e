"""How a trainer holds memory and overlaps communication. The defaults describe one of which nothing is known."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class TrainerTraits:
    is_known: bool = False
    """The model's code is the framework's own, so the traits below describe it."""
    follows_the_job: bool = True
    """False for a program that may train in a way that the job does not show, as with frozen or quantised weights."""
    has_fused_kernels: bool = True
    """Otherwise each norm keeps an fp32 copy of its input, a gated MLP its gate, and the loss several of the logits."""
    has_fastest_attention: bool | None = None
    """It uses cuDNN or FlashAttention 3 where the GPU can, and not FlashAttention 2. None if that is not known."""
    has_flash_attention: bool = True
    """False if its attention keeps the score matrices. This is asked only of the user's own command."""
    selectively_recomputed: frozenset[str] = frozenset({"attention_core"})
    """What the granularity core_attn runs again. The other parts are norms, latent_projections, mlp, mlp_activation,
    experts, expert_activation and shared_experts.
    """
    keeps_gathered_inputs: bool = False
    """Under sequence parallelism it keeps a block's gathered input, where Megatron gathers that again."""
    frees_gradients: bool = False
    """Gradients exist only from the backward pass to the optimizer's step, as is PyTorch's default."""
    has_gradient_buckets: bool = False
    """Without sharding, it keeps a second copy of the gradients to send, as DDP does."""
    accumulates_whole_gradients: bool = False
    """Under FSDP, it reduces only after the last micro-batch, and holds unsharded gradients until then."""
    optimizer_copies_state: bool = False
    """The optimizer's step makes a passing copy of one moment, as PyTorch's does unless it is fused."""
    offloads_gradients: bool = True
    """Offload takes the gradients to the host too, except at ZeRO stage 1."""
    context_stage: int = 1
    """The ZeRO stage over the context-parallel ranks, in a layout that has no other data parallelism."""
    experts_ignore_tensor_ranks: bool = False
    """Experts are never split by tensor parallelism. Otherwise that holds only where ep spans those ranks."""
    weighs_experts_early: bool = False
    """The router's weights are applied before an expert's last matrix, so that its output need not be kept."""
    lightens_end_stages: bool = False
    """It can give the first and last pipeline stages fewer layers, with interleaving too."""
    overlaps_gradients: bool = False
    """At stages 0 and 1, data-parallel communication runs beside the computation. At stages 2 and 3 it always does."""
    overlaps_tensor_communication: bool = False
    overlaps_pipeline_sends: bool = False
    """With interleaving, a stage computes one chunk while it sends the last one's output."""
    overlaps_context_communication: bool = False
    overlaps_expert_communication: bool = False
    has_cuda_graphs: bool = False
    """It replays its layers as CUDA graphs, so the host hardly limits small micro batches."""
    has_fused_dispatcher: bool = False
    """It sends a token once to each rank or node that has any of its experts, as DeepEP does, not once per expert."""
