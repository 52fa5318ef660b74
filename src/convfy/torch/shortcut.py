"""The commonest call in one step: a sum or mean over class indices, on the CPU's level kernel.

On a small batch the loss takes a few microseconds, and every line of Python shows in the total.
"""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from convfy.backends.torch import TORCH
from convfy.backends.torch_private import is_transformed
from convfy.kernels import compiles
from convfy.masks import is_masked
from convfy.torch.autograd import gradient_through_core, is_followed
from convfy.torch.passes import Target, passes_for


def reduced_loss(
    settings: tuple[Any, ...],
    scores: Tensor,
    labels: Tensor,
    ignore_index: int,
    mean: bool,
    smoothing: float,
) -> Tensor | None:
    """Return the sum or mean of the losses of (rows, size) scores, or None to go the long way."""
    if torch.compiler.is_compiling() or is_transformed() or not isinstance(scores, Tensor):
        return None
    shape = scores.shape
    if (
        not scores.is_cpu
        or len(shape) != 2
        or labels.dtype is not torch.int64
        or labels.shape != shape[:1]
    ):
        return None
    plan = _plan(shape[1], scores.dtype, ignore_index, mean, *settings)
    if plan is None or not smoothing:
        return plan and _Reduced.apply(scores, labels, plan, 0.0)
    # With no masked class, smoothing only adds the label's lead over the average score.
    averages = scores.detach().mean(1)
    lowest, highest = scores.detach().aminmax(dim=1)
    if not averages.isfinite().all() or is_masked(lowest - highest).any():
        return None
    return _Reduced.apply(scores, labels, plan, smoothing, averages)


@lru_cache(maxsize=32, typed=True)
def _plan(size: int, dtype: torch.dtype, ignore_index: int, mean: bool, *settings: Any) -> Any:
    if dtype not in (torch.float32, torch.float64):
        return None
    passes = passes_for(*settings)
    solver = passes.loss.solver(size, dtype.itemsize)
    if solver.kernel_module != "level" or not compiles("level", dtype.itemsize):
        return None
    return solver.kernel, ignore_index, mean, passes


class _Reduced(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, scores: Tensor, labels: Tensor, plan: Any, smoothing: float, *averages: Tensor
    ) -> Tensor:
        kernel, ignore_index, mean, passes = plan
        classes = labels.numpy()
        values, summary, bad = kernel.summarize(
            scores.numpy(), classes, ignore_index, TORCH.threads
        )
        if bad:
            passes.refuse_labels(scores, Target(labels, ignore_index))
        count = (int(np.count_nonzero(classes != ignore_index)) or 1) if mean else 1
        ctx.save_for_backward(scores, labels)
        ctx.state = plan, summary, count, smoothing
        if smoothing:
            kept = np.flatnonzero(classes != ignore_index)
            values[kept] += smoothing * (
                scores.numpy()[kept, classes[kept]] - averages[0].numpy()[kept]
            )
        return torch.from_numpy(np.array(float(np.add.reduce(values)) / count, values.dtype))

    @staticmethod
    def backward(ctx: Any, weight: Tensor) -> Any:
        scores, labels = ctx.saved_tensors
        (kernel, ignore_index, _, passes), summary, count, smoothing = ctx.state
        if is_followed(weight):
            weights = (weight / count).expand(len(scores))
            grads = gradient_through_core(passes, scores, Target(labels, ignore_index), weights)
        else:
            scale = np.array([weight.item() / count], summary.dtype)
            arrays = scores.numpy(), labels.numpy(), ignore_index, summary, scale
            grads = torch.from_numpy(kernel.expand(*arrays, TORCH.threads))
        if not smoothing:
            return grads, None, None, None
        kept = (labels != ignore_index)[:, None]
        shares = kept * (smoothing * weight / count).expand(1)
        grads = grads.sub_(shares / scores.shape[1]).scatter_add_(1, labels[:, None] * kept, shares)
        return grads, None, None, None, None
