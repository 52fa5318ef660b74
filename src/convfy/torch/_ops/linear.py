"""A linear layer and the loss, a chunk of rows at a time, so that no full scores are held.

A reduced loss computes its gradients in the forward pass, and the backward pass only scales them.
Losses by row have a weight each, which is not known until then, so they go through the rows again.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from convfy._arrays.torch import working_dtype
from convfy._arrays.torch_private import is_transformed
from convfy._arrays.torch_rules import without_autocast
from convfy._kernels.target import Reduction, Target
from convfy.tasks._single_label import read_indices
from convfy.torch._ops.loss import (
    ARGUMENTS,
    MAY_WAIT,
    as_tensor,
    backward_is_differentiated,
    is_learned,
    loss_of,
    read_arguments,
)
from convfy.torch._ops.settings import (
    Settings,
    has_key,
    kernel_for_tensor,
    kernel_on_device,
    key_for,
)

# Each chunk reads the weight and rewrites its gradient, which takes longer than the products for
# fewer rows. More rows than the most gain nothing, and a chunk of few scores is not worth cutting.
_MIN_ROWS, _MAX_ROWS, _MIN_SCORES = 128, 4096, 2**22
# On an H100, chunks of 512 rows take up to half as long again, and of 4,096 hardly less.
_MIN_ROWS_ON_CUDA = 2048
_CHUNKS = 16
_CLASSES_TO_WIDEN = 4096


class LinearInputs(NamedTuple):
    """A linear layer's tensors, or their gradients."""

    input: Tensor
    """(rows, features)."""
    weight: Tensor
    """(classes, features), or (classes, inner, features) for (N, C, L) scores."""
    bias: Tensor | None

    def scores(self, out: Tensor | None = None) -> Tensor:
        """Return (N, C) or (N, C, L) scores, in the memory of `out` if there is one."""
        weight, bias = self.weight.flatten(0, -2), self.bias
        if out is None:
            flat = F.linear(self.input, weight, None if bias is None else bias.flatten())
        elif bias is None:
            flat = torch.mm(self.input, weight.T, out=out)
        else:
            flat = torch.addmm(bias.flatten(), self.input, weight.T, out=out)
        return flat.unflatten(1, self.weight.shape[:-1])


class ScoreOptions(NamedTuple):
    """How the linear layer's scores are computed."""

    chunk_rows: int | None
    """How many rows to take at once, or None for `rows_in_a_chunk`."""
    softcap: float | None


def capped(scores: Tensor, softcap: float | None) -> Tensor:
    """Squash the scores to within `softcap` of 0, as Gemma does."""
    return scores if softcap is None else softcap * torch.tanh(scores / softcap)


def rows_in_a_chunk(rows: int, width: int, is_cuda: bool) -> int:
    """Return how many of these rows to take at once, if each has `width` scores."""
    least = _MIN_ROWS_ON_CUDA if is_cuda else _MIN_ROWS
    return max(least, _MIN_SCORES // width, min(-(-rows // _CHUNKS), _MAX_ROWS))


def new_gradients(linear: LinearInputs, needs: Sequence[bool]) -> list[Tensor]:
    """Return zeros for each needed gradient. Sums over chunks are never in half precision."""
    types = linear.input.dtype, *[working_dtype(linear.input)] * 2
    return [
        linear.input.new_zeros(tensor.shape if tensor is not None and is_needed else 0, dtype=dtype)
        for tensor, is_needed, dtype in zip(linear, needs, types, strict=True)
    ]


def losses_by_chunks(
    settings: Settings,
    linear: LinearInputs,
    target: Target,
    scoring: ScoreOptions,
    needs: Sequence[bool],
    upstream: Tensor | None,
) -> list[Tensor]:
    """Return each row's loss, and then `new_gradients` of their sum, weighted by any `upstream`."""
    rows, width = len(linear.input), math.prod(linear.weight.shape[:-1])
    chunk_rows = scoring.chunk_rows or rows_in_a_chunk(rows, width, linear.input.is_cuda)
    inner = width // len(linear.weight)
    _check_labels(target, len(linear.weight))
    values = linear.input.new_empty(rows * inner, dtype=working_dtype(linear.input))
    grads = new_gradients(linear, needs)
    buffer = linear.input.new_empty(min(chunk_rows, rows), width)
    with torch.no_grad(), without_autocast(buffer):
        for start in range(0, rows, chunk_rows):
            these = slice(start, start + chunk_rows)
            flat = slice(these.start * inner, these.stop * inner)
            chunk = linear._replace(input=linear.input[these])
            scores = chunk.scores(buffer[: len(chunk.input)])
            if scoring.softcap is not None:
                squashed = scores.div_(scoring.softcap).tanh_()
                scores = scoring.softcap * squashed
            part = target._replace(
                labels=target.labels[flat if target.labels.ndim == 1 else these],
                costs=None if target.costs is None else target.costs[flat],
            )
            kernel = kernel_on_device(settings, scores, part)
            kernel = kernel or kernel_for_tensor(settings, scores, part.costs)
            if not any(needs):
                values[flat] = kernel.forward(scores, part, "none", False)[0]
                continue
            values[flat], by_scores = kernel.losses_and_gradients(scores, part, True)
            if upstream is not None:
                by_scores = kernel.backward(scores, part, by_scores, upstream[flat], True)
            if scoring.softcap is not None:
                by_scores.mul_(squashed.square_().neg_().add_(1))
            _add_gradients(
                chunk,
                by_scores.to(scores.dtype).flatten(1),
                LinearInputs(grads[0][these], *grads[1:]),
                needs,
            )
    return [values, *grads]


def _check_labels(target: Target, size: int) -> None:
    """Name a bad index by its place in the whole batch, where values can be read."""
    if target.labels.ndim == 1 and target.labels.is_cpu:
        read_indices("labels", target.labels.masked_fill(target.is_ignored(), 0), size)


def _add_gradients(
    chunk: LinearInputs, by_scores: Tensor, grads: LinearInputs, needs: Sequence[bool]
) -> None:
    if needs[0]:
        torch.mm(by_scores, chunk.weight.flatten(0, -2), out=grads.input)
    if needs[1]:
        _add_product(grads.weight.flatten(0, -2), by_scores.T, chunk.input)
    if needs[2] and grads.bias is not None:
        _add_product(grads.bias.view(-1, 1), by_scores.T, by_scores.new_ones(len(by_scores), 1))


def _multiplies_into_float32(half: Tensor) -> bool:
    """Tell whether torch has such a product: on NVIDIA's GPUs, for bfloat16 from Ampere on."""
    if not half.is_cuda or torch.version.hip:
        return False
    least = 8 if half.dtype == torch.bfloat16 else 7
    return torch.cuda.get_device_capability(half.device)[0] >= least


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    elif _multiplies_into_float32(left):
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        right = right.float()
        for part, some in zip(*(it.split(_CLASSES_TO_WIDEN) for it in (total, left)), strict=True):
            part.addmm_(some.float(), right)


def linear_loss_of(
    settings: Settings,
    linear: LinearInputs,
    target: Target,
    reduction: Reduction,
    scoring: ScoreOptions,
) -> Tensor:
    """Do what `loss_of` does for the scores of `linear`."""
    if is_learned(target) or is_transformed():
        return loss_of(settings, capped(linear.scores(), scoring.softcap), target, reduction)
    if torch.compiler.is_compiling():
        if not has_key(settings):
            return _uncompiled(settings, linear, target, reduction, scoring)
        labels, costs, ignore_index, smoothing, weight, _ = target
        arguments = labels, costs, weight, settings.strength, ignore_index, smoothing, reduction
        return _traced(*linear, *scoring, *arguments, key_for(settings))
    if isinstance(settings.strength, Tensor):
        settings = settings._replace(strength=settings.strength.clone())
    run = partial(losses_by_chunks, settings, target=target, scoring=scoring)
    call = run, scoring.softcap, settings, target, reduction
    return _LinearLoss.apply(*linear, call, _needs(linear), True)


_uncompiled = torch.compiler.disable(linear_loss_of)


def _needs(linear: LinearInputs) -> list[bool]:
    return [torch.is_grad_enabled() and it is not None and it.requires_grad for it in linear]


class _LinearLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        call: tuple[Callable[..., list[Tensor]], float | None, Settings, Target, Reduction],
        needs: list[bool],
        scales_in_place: bool,
    ) -> Tensor:
        run, _, _, target, reduction = ctx.call = call
        now = [False] * 3 if reduction == "none" else needs
        values, *grads = run(linear=LinearInputs(input, weight, bias), needs=now, upstream=None)
        ctx.save_for_backward(input, weight, bias, target.labels, target.costs, target.class_weight)
        ctx.grads = grads if any(now) else None
        ctx.needs, ctx.scales_in_place = needs, scales_in_place
        ctx.divisor = 1.0
        if reduction == "mean":
            count = target.count(values)
            ctx.divisor = torch.where(count == 0, 1.0, count)
        return values if reduction == "none" else values.sum() / ctx.divisor

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        run, softcap, settings, target, reduction = ctx.call
        linear = LinearInputs(*ctx.saved_tensors[:3])
        if backward_is_differentiated(upstream):
            with torch.enable_grad():
                loss = loss_of(settings, capped(linear.scores(), softcap), target, reduction)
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
        needed = zip(grads, ctx.needs, strict=True)
        return *(it.to(linear.input.dtype) if need else None for it, need in needed), *[None] * 3


@torch.compiler.allow_in_graph
def _traced(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    chunk_rows: int | None,
    softcap: float | None,
    *arguments: Any,
) -> Tensor:
    strength = arguments[3] if isinstance(arguments[3], Tensor) else as_tensor(arguments[3], "cpu")
    arguments = *arguments[:3], strength, *arguments[4:]

    def run(linear: LinearInputs, needs: list[bool], upstream: Tensor | None) -> list[Tensor]:
        return _operator(*linear, upstream, chunk_rows, needs, *arguments, softcap)

    linear = LinearInputs(input, weight, bias)
    call = run, softcap, *read_arguments(*arguments)
    return _LinearLoss.apply(*linear, call, _needs(linear), False)


@torch.library.custom_op(
    "convfy::linear",
    mutates_args=(),
    tags=MAY_WAIT,
    schema="(Tensor input, Tensor linear_weight, Tensor? bias, Tensor? upstream, int? chunk_rows, "
    f"bool[] needs, {ARGUMENTS}, float? softcap=None) -> Tensor[]",
)
def _operator(input: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> list[Tensor]:
    # torch leaves out a last argument that has its default.
    upstream, chunk_rows, needs, *arguments = rest
    softcap = None if isinstance(arguments[-1], str) else arguments.pop()
    settings, target, _ = read_arguments(*arguments)
    linear, scoring = LinearInputs(input, weight, bias), ScoreOptions(chunk_rows, softcap)
    return losses_by_chunks(settings, linear, target, scoring, needs, upstream)


@_operator.register_fake
def _(input: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> list[Tensor]:
    rows = input.shape[0] * math.prod(weight.shape[1:-1])
    values = input.new_empty(rows, dtype=working_dtype(input))
    return [values, *new_gradients(LinearInputs(input, weight, bias), rest[2])]
