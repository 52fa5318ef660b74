"""The Triton kernel for 0-1 loss with Shannon's entropy. See `_solvers/zero_one.py`.

One program handles one row, a block at a time, with no sort. The forward pass reads a row two or
three times and saves its top score, level and normaliser; the backward pass reads it once.
"""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from convfy._core.backends.torch import TORCH
from convfy._kernels.array import ArrayKernel
from convfy._kernels.interface import Reduction, Target
from convfy._solvers.base import Solver
from convfy.entropies import Shannon

# The summary has the top score, the level and the normaliser of each row, and then its weight.
_WEIGHT = 3

# At 16 warps each thread holds 16 numbers of a block, which stays well within its registers.
_LARGEST_BLOCK = 8192
_NUMBERS_PER_WARP = 512


@triton.jit
def _read(row: tl.tensor, columns: tl.tensor, size: tl.tensor, like: tl.tensor) -> tl.tensor:
    return tl.load(row + columns, columns < size, float("-inf")).to(like.dtype.element_ty)


@triton.jit
def _forward(
    scores: tl.tensor,
    labels: tl.tensor,
    values: tl.tensor,
    summary: tl.tensor,
    strengths: tl.tensor,
    rows: tl.tensor,
    size: tl.constexpr,
    row_stride: tl.tensor,
    ignore_index: tl.tensor,
    has_labels: tl.constexpr,
    block: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row, lanes, strength = scores + index * row_stride, tl.arange(0, block), tl.load(strengths)
    peaks = _read(row, lanes, size, values)
    for start in range(block, size, block):
        peaks = tl.maximum(peaks, _read(row, start + lanes, size, values))
    top = tl.max(peaks)

    # Any set of scores bounds the level from below. The lanes' peaks, which are already in
    # registers, nearly always give the level itself.
    peaks -= top
    raised = -strength
    level = raised - 1 - strength
    while raised > level:
        level = raised
        above = peaks >= level
        raised = (tl.sum(tl.where(above, peaks, 0.0)) - strength) / tl.sum(above.to(peaks.dtype))
        raised = tl.minimum(raised, 0.0)

    # Each pass over the row checks the level, and sums the odds in case it holds.
    odds = tl.sum(tl.zeros_like(peaks))
    raised = level
    level = raised - 1 - strength
    while raised > level:
        level = raised
        sums, counts, terms = tl.zeros_like(peaks), tl.zeros_like(peaks), tl.zeros_like(peaks)
        for start in range(0, size, block):
            score = _read(row, start + lanes, size, values) - top
            above = score >= level
            sums += tl.where(above, score, 0.0)
            counts += above.to(peaks.dtype)
            terms += tl.exp(tl.where(above, 0.0, score - level))  # NaN stays NaN
        odds = tl.sum(terms)
        raised = tl.minimum((tl.sum(sums) - strength) / tl.sum(counts), 0.0)
        raised = tl.where(odds > 0, raised, level)

    value = tl.log(odds) + (level + strength)
    if has_labels:
        label = tl.load(labels + index)
        valid = (label >= 0) & (label < size)
        value -= tl.load(row + label, valid, float("nan")).to(peaks.dtype) - top
        value = tl.where(label == ignore_index, 0.0, tl.where(value < 0, 0.0, value))
        odds = tl.where(valid, odds, float("nan"))
    tl.store(values + index, value)
    tl.store(summary + index, top)
    tl.store(summary + index + rows, level)
    tl.store(summary + index + rows + rows, 1 / odds)


@triton.jit
def _backward(
    scores: tl.tensor,
    labels: tl.tensor,
    summary: tl.tensor,
    weights: tl.tensor,
    grads: tl.tensor,
    rows: tl.tensor,
    size: tl.constexpr,
    row_stride: tl.tensor,
    ignore_index: tl.tensor,
    has_labels: tl.constexpr,
    block: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * block + tl.arange(0, block)
    score = _read(scores + index * row_stride, columns, size, summary)
    shifted = score - tl.load(summary + index) - tl.load(summary + index + rows)
    grad = tl.exp(tl.minimum(shifted, 0.0)) * tl.load(summary + index + rows + rows)
    weight = tl.load(weights + index)
    if has_labels:
        label = tl.load(labels + index)
        grad = tl.where(columns == label, grad - 1, grad) * weight
        grad = tl.where(label == ignore_index, 0.0, grad)
    else:
        grad *= weight
    tl.store(grads + index * size + columns, grad.to(grads.dtype.element_ty), columns < size)


@dataclass(frozen=True)
class TritonKernel(ArrayKernel):
    """Takes rows with class indices in two launches, and gives the array code its means."""

    def forward(
        self, scores: Tensor, target: Target, reduction: Reduction, with_grad: bool
    ) -> tuple[Tensor, Tensor]:
        if self.saved_shape(scores, target) is None:
            return super().forward(scores, target, reduction, with_grad)
        values, summary = self._summarize(scores, target.labels, target.ignore_index or 0)
        if reduction == "mean":
            summary[_WEIGHT] /= (~target.is_ignored()).sum().clamp(min=1)
        return values if reduction == "none" else (values * summary[_WEIGHT]).sum(), summary

    def backward(
        self, scores: Tensor, target: Target, saved: Tensor, upstream: Tensor, may_overwrite: bool
    ) -> Tensor:
        if self.saved_shape(scores, target) is None:
            grads: Tensor = super().backward(scores, target, saved, upstream, may_overwrite)
            return grads
        grads = scores.new_empty(scores.shape)
        outputs = saved, saved[_WEIGHT] * upstream, grads
        _launch(_backward, True, scores, target.labels, outputs, target.ignore_index or 0)
        return grads

    def saved_shape(self, scores: Tensor, target: Target) -> tuple[int, ...] | None:
        is_plain = scores.ndim == 2 and target.labels.ndim == 1 and not target.smoothing
        if not is_plain or target.class_weight is not None or TORCH.is_differentiated(scores):
            return None
        return _WEIGHT + 1, scores.shape[0]

    def _exact_mean(self, scores: Tensor, table: Tensor) -> tuple[Tensor, ...]:
        def conjugate_and_mean(rows: Tensor) -> tuple[Tensor, Tensor]:
            (values, summary), means = self._summarize(rows, None, 0), rows.new_empty(rows.shape)
            _launch(_backward, True, rows, None, (summary, summary[_WEIGHT], means), 0)
            return values, means

        return tuple(TORCH.opaque(conjugate_and_mean, scores))

    def _summarize(
        self, scores: Tensor, labels: Tensor | None, ignore_index: int
    ) -> tuple[Tensor, Tensor]:
        """Return each row's loss, or without labels its conjugate, and the summary."""
        dtype = torch.promote_types(scores.dtype, torch.float32)
        summary = scores.new_ones((_WEIGHT + 1, len(scores)), dtype=dtype)
        values = summary.new_empty(len(scores))
        # Triton would round a Python float to float32.
        outputs = values, summary, summary.new_full((1,), self.problem.strength)
        _launch(_forward, False, scores, labels, outputs, ignore_index)
        return values, summary


def kernel_for(solver: Solver) -> TritonKernel | None:
    """Return the kernel, if it serves the solver's entropy."""
    return TritonKernel(solver) if solver.problem.entropy == Shannon() else None


def _launch(
    kernel: Any,
    by_block: bool,
    scores: Tensor,
    labels: Tensor | None,
    tensors: tuple[Tensor, ...],
    ignore_index: int,
) -> None:
    rows, size = scores.shape
    scores = scores if scores.stride(1) == 1 else scores.contiguous()
    block = min(triton.next_power_of_2(size), _LARGEST_BLOCK)
    grid = (rows, triton.cdiv(size, block) if by_block else 1)
    with torch.cuda.device(scores.device) if scores.is_cuda else nullcontext():
        kernel[grid](
            scores,
            scores if labels is None else labels.contiguous(),
            *tensors,
            rows,
            size,
            scores.stride(0),
            ignore_index,
            has_labels=labels is not None,
            block=block,
            num_warps=max(1, block // _NUMBERS_PER_WARP),
        )
