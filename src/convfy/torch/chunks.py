"""A linear layer and the loss, a chunk of rows at a time, which spares the full scores."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from convfy._core.backends.torch import working_dtype
from convfy._core.backends.torch_rules import without_autocast
from convfy._kernels.interface import Target
from convfy.tasks.single_label import read_indices
from convfy.torch.kernels import Settings, kernel_for, kernel_on_device

# Each chunk reads the weight and rewrites its gradient, which takes longer than the products for
# fewer rows. More rows than the most gain nothing, and a chunk of few scores is not worth cutting.
_LEAST_ROWS, _MOST_ROWS, _LEAST_SCORES = 128, 4096, 2**22
# On an H100, chunks of 512 rows take up to half as long again, and of 4,096 hardly less.
_LEAST_ROWS_ON_CUDA = 2048
_CHUNKS = 16
_CLASSES_TO_WIDEN = 4096


class Linear(NamedTuple):
    """A linear layer's tensors, or their gradients."""

    input: Tensor
    """(rows, features)."""
    weight: Tensor
    """(classes, features), or (classes, inner, features) where the scores are planes."""
    bias: Tensor | None

    def scores(self, out: Tensor | None = None) -> Tensor:
        """Return rows or planes of scores, in the memory of `out` if there is one."""
        weight, bias = self.weight.flatten(0, -2), self.bias
        if out is None:
            flat = F.linear(self.input, weight, None if bias is None else bias.flatten())
        elif bias is None:
            flat = torch.mm(self.input, weight.T, out=out)
        else:
            flat = torch.addmm(bias.flatten(), self.input, weight.T, out=out)
        return flat.unflatten(1, self.weight.shape[:-1])


def rows_in_a_chunk(rows: int, width: int, is_cuda: bool) -> int:
    """Return how many of these rows to take at once, if each has `width` scores."""
    least = _LEAST_ROWS_ON_CUDA if is_cuda else _LEAST_ROWS
    return max(least, _LEAST_SCORES // width, min(-(-rows // _CHUNKS), _MOST_ROWS))


def new_gradients(linear: Linear, needs: Sequence[bool]) -> list[Tensor]:
    """Return zeros for each needed gradient. Sums over chunks are never in half precision."""
    types = linear.input.dtype, *[working_dtype(linear.input)] * 2
    return [
        linear.input.new_zeros(tensor.shape if tensor is not None and is_needed else 0, dtype=dtype)
        for tensor, is_needed, dtype in zip(linear, needs, types, strict=True)
    ]


def losses_by_chunks(
    settings: Settings,
    linear: Linear,
    target: Target,
    chunk_rows: int | None,
    needs: Sequence[bool],
    upstream: Tensor | None,
) -> list[Tensor]:
    """Return each row's loss, and then `new_gradients` of their sum, weighted by any `upstream`."""
    rows, width = len(linear.input), math.prod(linear.weight.shape[:-1])
    chunk_rows = chunk_rows or rows_in_a_chunk(rows, width, linear.input.is_cuda)
    inner = width // len(linear.weight)
    _check_labels(target, len(linear.weight))
    values = linear.input.new_empty(rows * inner, dtype=working_dtype(linear.input))
    grads, buffer = (
        new_gradients(linear, needs),
        linear.input.new_empty(min(chunk_rows, rows), width),
    )
    with torch.no_grad(), without_autocast(buffer):
        for start in range(0, rows, chunk_rows):
            these = slice(start, start + chunk_rows)
            flat = slice(these.start * inner, these.stop * inner)
            chunk = linear._replace(input=linear.input[these])
            scores = chunk.scores(buffer[: len(chunk.input)])
            part = target._replace(
                labels=target.labels[flat if target.labels.ndim == 1 else these],
                costs=None if target.costs is None else target.costs[flat],
            )
            kernel = kernel_on_device(settings, scores, part)
            kernel = kernel or kernel_for(settings, scores, part.costs)
            if not any(needs):
                values[flat] = kernel.forward(scores, part, "none", False)[0]
                continue
            values[flat], slopes = kernel.losses_and_gradients(scores, part, True)
            if upstream is not None:
                slopes = kernel.backward(scores, part, slopes, upstream[flat], True)
            _add_gradients(
                chunk,
                slopes.to(scores.dtype).flatten(1),
                Linear(grads[0][these], *grads[1:]),
                needs,
            )
    return [values, *grads]


def _check_labels(target: Target, size: int) -> None:
    """Name a bad index by its place in the whole batch, where values can be read."""
    if target.labels.ndim == 1 and target.labels.is_cpu:
        read_indices("labels", target.labels.masked_fill(target.is_ignored(), 0), size)


def _add_gradients(chunk: Linear, slopes: Tensor, grads: Linear, needs: Sequence[bool]) -> None:
    if needs[0]:
        torch.mm(slopes, chunk.weight.flatten(0, -2), out=grads.input)
    if needs[1]:
        _add_product(grads.weight.flatten(0, -2), slopes.T, chunk.input)
    if needs[2] and grads.bias is not None:
        _add_product(grads.bias.view(-1, 1), slopes.T, slopes.new_ones(len(slopes), 1))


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
