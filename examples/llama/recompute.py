"""Activation recomputation. torch.utils.checkpoint does the same but imports the compiler stack."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class _InjectGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, grad: Tensor) -> Tensor:
        ctx.save_for_backward(grad)
        return output.new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensors[0], None


def resume_backward(output: Tensor, grad: Tensor) -> None:
    """`output.backward(grad)`, without the shape check that imports sympy on first use."""
    with torch.enable_grad():
        _InjectGradient.apply(output, grad).backward()


class _Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        ctx.function = function
        ctx.save_for_backward(*inputs)
        return function(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs = [saved.detach().requires_grad_() for saved in ctx.saved_tensors]
        with torch.enable_grad():
            output = ctx.function(*inputs)
        resume_backward(output, grad)
        return None, *(tensor.grad for tensor in inputs)


def recompute_if(enabled: bool, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Call `function`; if enabled, keep only its inputs and call it again in the backward pass."""
    return _Recompute.apply(function, *inputs) if enabled else function(*inputs)
