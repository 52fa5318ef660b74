"""The Triton kernel for 0-1 loss with Shannon's entropy. See `solvers/level.py`.

One program handles one row, a block at a time, with no sort. The forward pass reads a row two or
three times and saves its top score, level and normaliser; the backward pass reads it once.
"""

from contextlib import nullcontext
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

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


def forward(
    scores: Tensor, labels: Tensor | None, ignore_index: int, strength: float, summary: Tensor
) -> Tensor:
    """Return each row's value, and fill `summary` for `backward`. A bad label gives NaN."""
    values = summary.new_empty(len(scores))
    # Triton would round a Python float to float32.
    outputs = values, summary, summary.new_full((1,), strength)
    _launch(_forward, False, scores, labels, outputs, ignore_index)
    return values


def backward(
    scores: Tensor, labels: Tensor | None, ignore_index: int, summary: Tensor, weights: Tensor
) -> Tensor:
    """Return the gradient of the sum of `weights` times the values."""
    grads = scores.new_empty(scores.shape)
    _launch(_backward, True, scores, labels, (summary, weights.contiguous(), grads), ignore_index)
    return grads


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
