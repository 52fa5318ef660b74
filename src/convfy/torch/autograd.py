"""Connecting a kernel to eager autograd, `torch.func` and `torch.compile`.

Eager autograd gets a lean `Function`, and the compiler gets custom operators. Transforms and
higher derivatives follow the kernel's own differentiable code.
"""

from typing import Any

import torch
from torch import Tensor

from convfy._core.backends.torch_private import is_batched_gradient, is_transformed
from convfy._kernels.interface import Kernel, Reduction, Target
from convfy.torch.kernels import Settings, kernel_for, working_dtype
from convfy.torch.operator_keys import has_key, key_for, settings_for


def loss_of(settings: Settings, scores: Tensor, target: Target, reduction: Reduction) -> Tensor:
    """Return the loss of rows or planes of scores, connected to whatever is differentiating."""
    labels, costs, ignore_index, smoothing, weight, _ = target
    is_learned = (
        labels.requires_grad
        or (costs is not None and costs.requires_grad)
        or (weight is not None and weight.requires_grad)
    )
    if is_learned or is_transformed():
        return _differentiable(settings, scores, target, reduction)
    if torch.compiler.is_compiling():
        if not has_key(settings):
            return _uncompiled(settings, scores, target, reduction)
        strength = settings.strength
        if not isinstance(strength, Tensor):
            strength = torch.ones((), dtype=torch.float64, device="cpu") * strength
        options = ignore_index, smoothing, reduction, key_for(settings)
        return _forward(scores, labels, costs, weight, strength, *options)[0]
    kernel = kernel_for(settings, scores, costs)
    if scores.requires_grad and torch.is_grad_enabled():
        return _Loss.apply(scores, (kernel, target, reduction))
    return kernel.forward(scores, target, reduction, False)[0]


_uncompiled = torch.compiler.disable(loss_of)


# A custom operator would give zeros under `jvp`, so the compiler must step aside.
@torch.compiler.disable
def _differentiable(
    settings: Settings, scores: Tensor, target: Target, reduction: Reduction
) -> Tensor:
    return kernel_for(settings, scores, target.costs).forward(scores, target, reduction, False)[0]


def _is_followed(upstream: Tensor) -> bool:
    """Tell whether the backward pass is itself being differentiated or batched."""
    return torch.is_grad_enabled() or is_transformed() or is_batched_gradient(upstream)


def _solved_again(
    kernel: Kernel, scores: Tensor, target: Target, reduction: Reduction, upstream: Tensor
) -> Tensor:
    """Run the backward pass from the scores alone, in code that autograd can follow."""
    saved = kernel.forward(scores, target, reduction, True)[1]
    return kernel.backward(scores, target, saved, upstream, False)


class _Loss(torch.autograd.Function):
    """The first backward pass takes the saved gradient over, so any later one solves again."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, call: tuple[Kernel, Target, Reduction]) -> Tensor:
        kernel, target, reduction = ctx.call = call
        loss, saved = kernel.forward(scores, target, reduction, True)
        # Saving the target's tensors makes autograd notice if they change in place.
        ctx.save_for_backward(scores, saved, target.labels, target.costs, target.class_weight)
        ctx.is_spent = False
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        (kernel, target, reduction), (scores, saved, *_) = ctx.call, ctx.saved_tensors
        if ctx.is_spent or _is_followed(upstream):
            return _solved_again(kernel, scores, target, reduction, upstream), None
        ctx.is_spent = True
        # `data` has a version count of its own, so the saved tensor can still be unpacked.
        return kernel.backward(scores, target, saved.data, upstream, True), None


_ARGUMENTS = (
    "Tensor scores, Tensor labels, Tensor? costs, Tensor? weight, Tensor strength, "
    "int? ignore_index, float smoothing, str reduction, str key"
)


def _call(scores: Tensor, *arguments: Any) -> tuple[Kernel, Target, Reduction]:
    """Rebuild a call from an operator's arguments."""
    labels, costs, weight, strength, ignore_index, smoothing, reduction, key = arguments
    target = Target(labels, costs, ignore_index, smoothing, weight, mixes_classes=True)
    return kernel_for(settings_for(key, strength), scores, costs), target, reduction


def _saved_dtype(scores: Tensor, summary_shape: tuple[int, ...] | None) -> torch.dtype:
    # A gradient in float16 would underflow before a loss scaler has multiplied it.
    is_bfloat16 = scores.dtype == torch.bfloat16 and summary_shape is None
    return torch.bfloat16 if is_bfloat16 else working_dtype(scores)


@torch.library.custom_op(
    "convfy::forward", mutates_args=(), schema=f"({_ARGUMENTS}) -> (Tensor, Tensor)"
)
def _forward(scores: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    kernel, target, reduction = _call(scores, *arguments)
    with torch.no_grad():
        loss, saved = kernel.forward(scores, target, reduction, True)
    dtype = _saved_dtype(scores, kernel.saved_shape(scores, target))
    return loss.contiguous(), saved.to(dtype).contiguous()


@_forward.register_fake
def _(scores: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    # No shape depends on the strength, whose value a fake tensor does not have.
    kernel, target, reduction = _call(scores, *arguments[:3], 1.0, *arguments[4:])
    rows = (scores.numel() // scores.shape[1],) if reduction == "none" else ()
    shape = kernel.saved_shape(scores, target)
    saved = scores.new_empty(shape or scores.shape, dtype=_saved_dtype(scores, shape))
    return scores.new_empty(rows, dtype=working_dtype(scores)), saved


@torch.library.custom_op(
    "convfy::backward",
    mutates_args=(),
    schema=f"({_ARGUMENTS}, Tensor saved, Tensor upstream) -> Tensor",
)
def _backward(scores: Tensor, *arguments: Any) -> Tensor:
    kernel, target, _ = _call(scores, *arguments[:-2])
    with torch.no_grad():
        return kernel.backward(scores, target, arguments[-2], arguments[-1], False).contiguous()


@_backward.register_fake
def _(scores: Tensor, *_: Any) -> Tensor:
    return scores.new_empty(scores.shape)


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs[:5], output[1])
    ctx.options = inputs[5:]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, upstream: Tensor, _: None) -> Any:
    scores, *tensors, saved = ctx.saved_tensors
    if _is_followed(upstream):
        kernel, target, reduction = _call(scores, *tensors, *ctx.options)
        return _solved_again(kernel, scores, target, reduction, upstream), *[None] * 8
    return _backward(scores, *tensors, *ctx.options, saved, upstream), *[None] * 8


_forward.register_autograd(_differentiate, setup_context=_save)
