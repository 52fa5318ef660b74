"""Decisions, probabilities and logits: eager, as a custom operator, or in an exported program.

An exported program holds one operator, whose key spells out the settings. torch runs its
Python code again whenever it lowers the program. For ONNX that gives an operator which
`_ops.onnx` translates, and for anything else a call of the kernels.
"""

import sys
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from convfy._arrays.torch import working_dtype
from convfy._arrays.torch_private import add_onnx_translation, is_transformed
from convfy._kernels.target import laid_out_like, to_rows
from convfy._problem import decision_shape, scale_at
from convfy.tasks import SingleLabelTask
from convfy.torch._ops.layout import Layout, RowShards, is_sharded
from convfy.torch._ops.loss import MAY_WAIT, as_tensor, backward_is_differentiated
from convfy.torch._ops.settings import (
    Settings,
    has_key,
    kernel_for_tensor,
    key_for,
    portable_key,
    settings_for,
    settings_in,
)
from convfy.torch._ops.smoothing import Smoothing
from convfy.torch._ops.straight_through import connected_logits, passed_through

Output: TypeAlias = Literal["decide", "probabilities", "logits"]

_ARGUMENTS = "str key, Tensor strength, Tensor scores, Tensor? costs"


def eager(output: Output, settings: Settings, scores: Tensor, costs: Tensor | None) -> Tensor:
    """Return the output for (N, C) or (N, C, L) scores, with its derivatives."""
    kernel = kernel_for_tensor(settings, scores, costs)
    if output == "logits":
        return connected_logits(kernel, scores, costs)
    return (kernel.decide if output == "decide" else kernel.probabilities)(scores, costs)


def traced(
    output: Output, key: str, strength: float | Tensor, scores: Tensor, costs: Tensor | None
) -> Tensor:
    """Do the same through the operator, for the settings that have this key."""
    strength = strength if isinstance(strength, Tensor) else as_tensor(strength, "cpu")
    return _infer(output, key, strength, scores, costs)


def _operator(name: str, schema: str) -> Any:
    return torch.library.custom_op(f"convfy::{name}", schema=schema, mutates_args=(), tags=MAY_WAIT)


@_operator("infer", f"(str output, {_ARGUMENTS}) -> Tensor")
def _infer(output: Output, key: str, strength: Tensor, scores: Tensor, costs: Any) -> Tensor:
    with torch.no_grad():
        return eager(output, settings_for(key, strength), scores, costs).contiguous()


@_infer.register_fake
def _result_like(output: Output, key: str, strength: Any, scores: Tensor, costs: Any) -> Tensor:
    if output != "decide":
        return scores.new_empty(scores.shape, dtype=working_dtype(scores))
    task = settings_for(key, 1.0).loss().task
    shape = decision_shape(task, scores.shape[1])
    if scores.ndim == 3 and len(shape) == 1:
        return scores.new_empty((scores.shape[0], *shape, scores.shape[2]), dtype=torch.int64)
    return scores.new_empty((scores.numel() // scores.shape[1], *shape), dtype=torch.int64)


@_operator("hessian_product", f"({_ARGUMENTS}, Tensor vector) -> Tensor")
def _hessian_product(key: str, strength: Tensor, scores: Tensor, *rest: Any) -> Tensor:
    with torch.no_grad():
        return _multiplied(key, strength, scores, *rest).contiguous()


_hessian_product.register_fake(lambda key, strength, scores, *_: scores.new_empty(scores.shape))


def _multiplied(key: str, strength: Tensor, scores: Tensor, costs: Any, vector: Tensor) -> Tensor:
    kernel = kernel_for_tensor(settings_for(key, strength), scores, costs)
    product = kernel.hvp(to_rows(scores), to_rows(vector), costs)
    return laid_out_like(scores, product).to(scores.dtype)


def _save(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.output, ctx.key = inputs[:2]
    ctx.save_for_backward(*(inputs[2:] if ctx.output == "probabilities" else inputs[2:3]))


def _differentiate(ctx: Any, upstream: Tensor) -> Any:
    if ctx.output == "logits":
        scale = scale_at(ctx.saved_tensors[0], settings_for(ctx.key, 1.0).score_scale)
        return None, None, None, passed_through(upstream) * scale, None
    multiply = _multiplied if backward_is_differentiated(upstream) else _hessian_product
    strength, scores, costs = ctx.saved_tensors
    return None, None, None, multiply(ctx.key, strength, scores, costs, upstream), None


_infer.register_autograd(_differentiate, setup_context=_save)


def _is_exporting_to_onnx() -> bool:
    """Tell whether either ONNX exporter is at work, without importing them."""
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def is_exporting() -> bool:
    """Tell whether a graph is being recorded that will run without this call's Python code."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


def exported(output: Output, settings: Settings, scores: Tensor, costs: Tensor | None) -> Tensor:
    """Record the output for (N, C) or (N, C, L) scores."""
    if isinstance(settings.strength, Tensor):
        raise TypeError(
            "an exported program holds its strength as a number: first set the module's strength "
            "to float(module.strength)"
        )
    if _is_exporting_to_onnx() and torch.jit.is_tracing():
        raise NotImplementedError("convfy needs torch.onnx.export(..., dynamo=True)")
    if _is_exporting_to_onnx():
        return _for_onnx(output, settings, scores, costs)
    return torch.ops.convfy.exported(output, _constant_key(*settings), scores, costs)


@torch.compiler.assume_constant_result
def _constant_key(*settings: object) -> str:
    return portable_key(Settings._make(settings))


torch.library.define(
    "convfy::exported", "(str output, str key, Tensor scores, Tensor? costs) -> Tensor"
)


@torch.library.impl("convfy::exported", "CompositeImplicitAutograd")
def _lowered(output: Output, key: str, scores: Tensor, costs: Tensor | None) -> Tensor:
    settings = settings_in(key)
    if not _is_exporting_to_onnx():
        return traced(output, key_for(settings), settings.strength, scores, costs)
    return _for_onnx(output, settings, scores, costs)


@_operator("onnx", "(str output, str key, float strength, Tensor scores, Tensor? costs) -> Tensor")
def _onnx(output: Output, key: str, strength: float, scores: Tensor, costs: Any) -> Tensor:
    return traced(output, key, strength, scores, costs)


_onnx.register_fake(_result_like)


def _for_onnx(output: Output, settings: Settings, scores: Tensor, costs: Tensor | None) -> Tensor:
    from convfy.torch._ops.onnx import check_exportable, translate

    check_exportable(settings.loss().task)
    rows = to_rows(scores.detach().to(working_dtype(scores)))
    if output == "logits" and not settings.strength:
        return laid_out_like(scores, eager(output, settings, rows, None))
    add_onnx_translation(torch.ops.convfy.onnx.default, translate)
    return laid_out_like(scores, _onnx(output, key_for(settings), settings.strength, rows, costs))


_uncompiled = torch.compiler.disable(eager)


def infer(
    output: Output,
    settings: Settings,
    input: Tensor,
    dim: int,
    costs: Tensor | None,
    smoothing: Smoothing | None = None,
) -> Tensor:
    """Return the output for scores with their classes on the axis `dim`, undoing any smoothing."""
    layout = Layout.of(input, dim)
    # The guesses of top-k are no classes, so they do not take the classes' place.
    is_along_axis = output != "decide" or not isinstance(settings.task, SingleLabelTask)
    if is_sharded(input):
        shards = RowShards.of(input, layout.axis)
        input, _, _, costs = shards.to_local(input, None, None, costs)
        result = infer(output, settings, input, dim, costs, smoothing)
        return shards.from_rows(result, is_along_axis and result.ndim == input.ndim)
    scores, costs = layout.to_kernel(input), layout.costs_to_kernel(costs, input)
    result = _routed("probabilities" if smoothing else output, settings, scores, costs)
    if smoothing:
        result = smoothing.undone(result, scores)
    if smoothing and output == "decide":
        # At strength 0 the decision is the Bayes decision of the softmax.
        plain = Settings(settings.task, 0.0, "shannon", settings.kernel, 1.0)
        result = _routed(output, plain, result.detach().log(), costs)
    result = layout.from_kernel(result)
    if not is_along_axis and result.ndim == input.ndim:
        return result.movedim(layout.axis, -1)
    return result


def _routed(output: Output, settings: Settings, scores: Tensor, costs: Tensor | None) -> Tensor:
    if is_exporting():
        return exported(output, settings, scores, costs)
    if not torch.compiler.is_compiling():
        return eager(output, settings, scores, costs)
    if is_transformed() or not has_key(settings):
        return _uncompiled(output, settings, scores, costs)
    return traced(output, key_for(settings), settings.strength, scores, costs)
