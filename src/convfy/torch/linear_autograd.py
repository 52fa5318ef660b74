"""Connecting the chunked linear loss to autograd and to `torch.compile`.

A reduced loss computes its gradients in the forward pass, and the backward pass only scales them.
Losses by row have a weight each, which is not known until then, so they go through the rows again.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from convfy._core.backends.torch import working_dtype
from convfy._core.backends.torch_private import is_transformed
from convfy._kernels.interface import Reduction, Target
from convfy.torch.autograd import is_learned, loss_of
from convfy.torch.chunks import Linear, losses_by_chunks, new_gradients
from convfy.torch.kernels import Settings
from convfy.torch.operator_keys import has_key, key_for
from convfy.torch.operators import ARGUMENTS, MAY_WAIT, as_tensor, is_followed, read_arguments


def linear_loss_of(
    settings: Settings, linear: Linear, target: Target, reduction: Reduction, chunk_rows: int | None
) -> Tensor:
    """Do what `loss_of` does for the scores of `linear`."""
    if is_learned(target) or is_transformed():
        return loss_of(settings, linear.scores(), target, reduction)
    if torch.compiler.is_compiling():
        if not has_key(settings):
            return _uncompiled(settings, linear, target, reduction, chunk_rows)
        labels, costs, ignore_index, smoothing, weight, _ = target
        arguments = labels, costs, weight, settings.strength, ignore_index, smoothing, reduction
        return _traced(*linear, chunk_rows, *arguments, key_for(settings))
    if isinstance(settings.strength, Tensor):
        settings = settings._replace(strength=settings.strength.clone())
    run = partial(losses_by_chunks, settings, target=target, chunk_rows=chunk_rows)
    return _LinearLoss.apply(*linear, (run, settings, target, reduction), _needs(linear), True)


_uncompiled = torch.compiler.disable(linear_loss_of)


def _needs(linear: Linear) -> list[bool]:
    return [torch.is_grad_enabled() and it is not None and it.requires_grad for it in linear]


class _LinearLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        call: tuple[Callable[..., list[Tensor]], Settings, Target, Reduction],
        needs: list[bool],
        scales_in_place: bool,
    ) -> Tensor:
        run, _, target, reduction = ctx.call = call
        now = [False] * 3 if reduction == "none" else needs
        values, *grads = run(linear=Linear(input, weight, bias), needs=now, upstream=None)
        ctx.save_for_backward(input, weight, bias, target.labels, target.costs, target.class_weight)
        ctx.grads, ctx.needs, ctx.scales_in_place = (
            grads if any(now) else None,
            needs,
            scales_in_place,
        )
        ctx.divisor = 1.0
        if reduction == "mean":
            count = target.count(values)
            ctx.divisor = torch.where(count == 0, 1.0, count)
        return values if reduction == "none" else values.sum() / ctx.divisor

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        (run, settings, target, reduction), linear = ctx.call, Linear(*ctx.saved_tensors[:3])
        if is_followed(upstream):
            with torch.enable_grad():
                loss = loss_of(settings, linear.scores(), target, reduction)
            wanted = [it for it, is_needed in zip(linear, ctx.needs, strict=True) if is_needed]
            found = list(torch.autograd.grad(loss, wanted, upstream, create_graph=True))  # type: ignore[arg-type]
            return *(found.pop(0) if is_needed else None for is_needed in ctx.needs), *[None] * 3
        by_row = upstream if upstream.ndim else None
        grads = ctx.grads or run(linear=linear, needs=ctx.needs, upstream=by_row)[1:]
        if by_row is None:
            # CUDA would round the scale to half precision, in which a loss scaler's is infinite.
            scale = upstream / ctx.divisor
            grads = [it.to(working_dtype(it)) for it in grads]
            grads = [it.mul_(scale) if ctx.scales_in_place else it * scale for it in grads]
        if ctx.scales_in_place:
            ctx.grads = None
        found = [it.to(linear.input.dtype) for it in grads]
        return *(it if need else None for it, need in zip(found, ctx.needs, strict=True)), *[
            None
        ] * 3


@torch.compiler.allow_in_graph
def _traced(
    input: Tensor, weight: Tensor, bias: Tensor | None, chunk_rows: int | None, *arguments: Any
) -> Tensor:
    strength = arguments[3] if isinstance(arguments[3], Tensor) else as_tensor(arguments[3], "cpu")
    arguments = *arguments[:3], strength, *arguments[4:]

    def run(linear: Linear, needs: list[bool], upstream: Tensor | None) -> list[Tensor]:
        return _operator(*linear, upstream, chunk_rows, needs, *arguments)

    linear = Linear(input, weight, bias)
    return _LinearLoss.apply(*linear, (run, *read_arguments(*arguments)), _needs(linear), False)


@torch.library.custom_op(
    "convfy::linear",
    mutates_args=(),
    tags=MAY_WAIT,
    schema="(Tensor input, Tensor linear_weight, Tensor? bias, Tensor? upstream, int? chunk_rows, "
    f"bool[] needs, {ARGUMENTS}) -> Tensor[]",
)
def _operator(input: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> list[Tensor]:
    (upstream, chunk_rows, needs), (settings, target, _) = rest[:3], read_arguments(*rest[3:])
    return losses_by_chunks(
        settings, Linear(input, weight, bias), target, chunk_rows, needs, upstream
    )


@_operator.register_fake
def _(input: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> list[Tensor]:
    rows = input.shape[0] * math.prod(weight.shape[1:-1])
    values = input.new_empty(rows, dtype=working_dtype(input))
    return [values, *new_gradients(Linear(input, weight, bias), rest[2])]
