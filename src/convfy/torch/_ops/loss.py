"""Connecting the loss to eager autograd, `torch.func` and `torch.compile`.

Eager autograd gets a lean `Function`. Transforms and higher derivatives follow the kernel's own
differentiable code. The compiler gets two pairs of custom operators: one stays on the device, and
can be part of a CUDA graph; the other may wait for the host, and is marked to stay out of one.
"""

from typing import Any

import torch
from torch import Tensor

from convfy._arrays.torch import working_dtype
from convfy._arrays.torch_private import is_batched_gradient, is_transformed
from convfy._kernels.base import Kernel
from convfy._kernels.target import Reduction, Target
from convfy.torch._ops.settings import (
    Settings,
    has_key,
    kernel_for_tensor,
    kernel_on_device,
    key_for,
    settings_for,
)


def loss_of(settings: Settings, scores: Tensor, target: Target, reduction: Reduction) -> Tensor:
    """Return the loss of (N, C) or (N, C, L) scores, connected to whatever is differentiating."""
    if is_learned(target) or is_transformed():
        return _differentiable(settings, scores, target, reduction)
    if torch.compiler.is_compiling():
        if not has_key(settings):
            return _uncompiled(settings, scores, target, reduction)
        labels, costs, ignore_index, smoothing, weight, _ = target
        options = ignore_index, smoothing, reduction, key_for(settings)
        return traced_loss(scores, labels, costs, weight, settings.strength, *options)
    kernel = None
    if type(settings.strength) is not float and isinstance(settings.strength, Tensor):
        # A copy, since the schedule may move on before the backward pass.
        settings = settings._replace(strength=settings.strength.clone())
        kernel = kernel_on_device(settings, scores, target)
    kernel = kernel or kernel_for_tensor(settings, scores, target.costs)
    if scores.requires_grad and torch.is_grad_enabled():
        return _Loss.apply(scores, (kernel, settings, target, reduction))
    return kernel.forward(scores, target, reduction, False)[0]


def is_learned(target: Target) -> bool:
    """Tell whether a gradient is wanted for the labels, the costs or the class weights."""
    labels, costs, _, _, weight, _ = target
    return bool(
        labels.requires_grad
        or (costs is not None and costs.requires_grad)
        or (weight is not None and weight.requires_grad)
    )


_uncompiled = torch.compiler.disable(loss_of)


# A custom operator would give zeros under `jvp`, so the compiler must step aside.
@torch.compiler.disable
def _differentiable(
    settings: Settings, scores: Tensor, target: Target, reduction: Reduction
) -> Tensor:
    return kernel_for_tensor(settings, scores, target.costs).forward(
        scores, target, reduction, False
    )[0]


class _Loss(torch.autograd.Function):
    """The first backward pass takes the saved gradient over, so any later one solves again."""

    @staticmethod
    def forward(
        ctx: Any, scores: Tensor, call: tuple[Kernel, Settings, Target, Reduction]
    ) -> Tensor:
        kernel, _, target, reduction = ctx.call = call
        loss, saved = kernel.forward(scores, target, reduction, True)
        # Saving the target's tensors makes autograd notice if they change in place.
        ctx.save_for_backward(scores, saved, target.labels, target.costs, target.class_weight)
        ctx.is_spent = False
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        (kernel, settings, target, reduction), (scores, saved, *_) = ctx.call, ctx.saved_tensors
        if ctx.is_spent or backward_is_differentiated(upstream):
            return solved_again(settings, scores, target, reduction, upstream), None
        ctx.is_spent = True
        # `data` has a version count of its own, so the saved tensor can still be unpacked.
        return kernel.backward(scores, target, saved.data, upstream, True), None


ARGUMENTS = (
    "Tensor labels, Tensor? costs, Tensor? weight, Tensor strength, "
    "int? ignore_index, float smoothing, str reduction, str key"
)
MAY_WAIT = (torch.Tag.cudagraph_unsafe,)


def backward_is_differentiated(upstream: Tensor) -> bool:
    """Tell whether the backward pass is itself being differentiated or batched."""
    return torch.is_grad_enabled() or is_transformed() or is_batched_gradient(upstream)


def solved_again(
    settings: Settings, scores: Tensor, target: Target, reduction: Reduction, upstream: Tensor
) -> Tensor:
    """Run the backward pass from the scores alone, in code that autograd can follow."""
    kernel = kernel_for_tensor(settings, scores, target.costs)
    saved = kernel.forward(scores, target, reduction, True)[1]
    return kernel.backward(scores, target, saved, upstream, False)


def read_arguments(*arguments: Any) -> tuple[Settings, Target, Reduction]:
    """Rebuild a call from an operator's `ARGUMENTS`."""
    labels, costs, weight, strength, ignore_index, smoothing, reduction, key = arguments
    target = Target(labels, costs, ignore_index, smoothing, weight, mixes_classes=True)
    return settings_for(key, strength), target, reduction


def as_tensor(strength: float | Tensor, device: torch.device | str) -> Tensor:
    """Return the strength as an operator takes it. A product keeps a number symbolic."""
    if isinstance(strength, Tensor):
        return strength.to(device, non_blocking=True)
    return torch.ones((), dtype=torch.float64, device=device) * strength


@torch.compiler.allow_in_graph
def traced_loss(
    scores: Tensor, labels: Tensor, costs: Any, weight: Any, strength: Any, *options: Any
) -> Tensor:
    """Call the right operator. The compiler runs this on fake tensors, and so makes any probe."""
    tensors = labels, costs, weight, as_tensor(strength, scores.device)
    settings, target, _ = read_arguments(*tensors, *options)
    if kernel_on_device(settings, scores, target):
        return _forward_on_device(scores, *tensors, *options)[0]
    strength = strength if isinstance(strength, Tensor) else as_tensor(strength, "cpu")
    return _forward(scores, *tensors[:3], strength, *options)[0]


def _define(suffix: str, stays_on_device: bool) -> Any:
    """Register a forward and a backward operator, and return the first."""

    def call(scores: Tensor, *arguments: Any) -> tuple[Kernel, Target, Reduction]:
        settings, target, reduction = read_arguments(*arguments)
        kernel = kernel_on_device(settings, scores, target) if stays_on_device else None
        return kernel or kernel_for_tensor(settings, scores, target.costs), target, reduction

    def operator(name: str, schema: str) -> Any:
        options: Any = {"mutates_args": (), "tags": () if stays_on_device else MAY_WAIT}
        return torch.library.custom_op(f"convfy::{name}{suffix}", schema=schema, **options)

    @operator("forward", f"(Tensor scores, {ARGUMENTS}) -> (Tensor, Tensor)")
    def forward(scores: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
        kernel, target, reduction = call(scores, *arguments)
        with torch.no_grad():
            loss, saved = kernel.forward(scores, target, reduction, True)
        dtype = _saved_dtype(scores, kernel.saved_shape(scores, target))
        return loss.contiguous(), saved.to(dtype).contiguous()

    @forward.register_fake
    def _(scores: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
        # No shape depends on the strength, whose value a fake tensor does not have.
        strength = arguments[3] if stays_on_device else 1.0
        kernel, target, reduction = call(scores, *arguments[:3], strength, *arguments[4:])
        rows = (scores.numel() // scores.shape[1],) if reduction == "none" else ()
        shape = kernel.saved_shape(scores, target)
        saved = scores.new_empty(shape or scores.shape, dtype=_saved_dtype(scores, shape))
        return scores.new_empty(rows, dtype=working_dtype(scores)), saved

    @operator("backward", f"(Tensor scores, {ARGUMENTS}, Tensor saved, Tensor upstream) -> Tensor")
    def backward(scores: Tensor, *arguments: Any) -> Tensor:
        kernel, target, _ = call(scores, *arguments[:-2])
        with torch.no_grad():
            return kernel.backward(scores, target, arguments[-2], arguments[-1], False).contiguous()

    backward.register_fake(lambda scores, *_: scores.new_empty(scores.shape))

    def differentiate(ctx: Any, upstream: Tensor, _: None) -> Any:
        scores, *tensors, saved = ctx.saved_tensors
        if backward_is_differentiated(upstream):
            settings, target, reduction = read_arguments(*tensors, *ctx.options)
            return solved_again(settings, scores, target, reduction, upstream), *[None] * 8
        return backward(scores, *tensors, *ctx.options, saved, upstream), *[None] * 8

    forward.register_autograd(differentiate, setup_context=_save)
    return forward


def _saved_dtype(scores: Tensor, summary_shape: tuple[int, ...] | None) -> torch.dtype:
    # A gradient in float16 would underflow before a loss scaler has multiplied it.
    is_bfloat16 = scores.dtype == torch.bfloat16 and summary_shape is None
    return torch.bfloat16 if is_bfloat16 else working_dtype(scores)


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs[:5], output[1])
    ctx.options = inputs[5:]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


_forward, _forward_on_device = _define("", False), _define("_on_device", True)
