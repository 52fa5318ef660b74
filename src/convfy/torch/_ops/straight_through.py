"""The layer's gradient rule: the identity in the scaled scores, and no derivative beyond it.

Cross-entropy's Hessian at the logits is not the loss's Hessian, so a second derivative would be
wrong. Forward mode is refused with it, since a derivative taken around it could not be seen.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor

from convfy._arrays.torch import working_dtype
from convfy._arrays.torch_private import is_transformed
from convfy._kernels.base import Kernel


def logits_of(kernel: Kernel, scores: Tensor, costs: Tensor | None) -> Tensor:
    """Return the layer's result, as a constant."""
    if kernel.problem.strength:
        return kernel.logits(scores, costs)
    logits: Tensor = kernel.scaled(scores.to(working_dtype(scores), copy=not kernel.is_scaled))
    return logits


def connected_logits(kernel: Kernel, scores: Tensor, costs: Tensor | None) -> Tensor:
    """Return the layer's result, connected to whatever is differentiating."""
    if is_transformed():
        logits = logits_of(kernel, scores.detach(), costs)
        return _TransformedLayer.apply(kernel.scaled(scores), logits)
    if scores.requires_grad and torch.is_grad_enabled():
        return _ConvFYLayer.apply(scores, (kernel, costs))
    return logits_of(kernel, scores, costs)


def passed_through(upstream: Tensor) -> Tensor:
    """Return the gradient of the scaled scores, given that of the logits."""
    return _Last.apply(upstream) if torch.is_grad_enabled() else upstream


def _refuse(ctx: Any, *_: Any) -> NoReturn:
    raise RuntimeError(
        "ConvFYLayer has a first derivative in reverse mode only. For a second derivative or "
        "forward mode, train with ConvFYLoss"
    )


class _ConvFYLayer(torch.autograd.Function):
    """For eager autograd, where a function with `setup_context` takes twice as long to call."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, call: tuple[Kernel, Tensor | None]) -> Tensor:
        ctx.kernel, costs = call
        return logits_of(ctx.kernel, scores, costs)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        return ctx.kernel.scaled(passed_through(upstream)), None


class _Stateless(torch.autograd.Function):
    generate_vmap_rule = True
    jvp = staticmethod(_refuse)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        pass


class _TransformedLayer(_Stateless):
    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        return passed_through(upstream), None

    @staticmethod
    def forward(scores: Tensor, logits: Tensor) -> Tensor:
        return logits.clone()


class _Last(_Stateless):
    backward = staticmethod(_refuse)

    @staticmethod
    def forward(gradient: Tensor) -> Tensor:
        return gradient.clone()
