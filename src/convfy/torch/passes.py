"""The forward and backward pass over (rows, size) scores, on plain tensors.

The labels are int64 class indices, and a row whose label is `ignore_index` counts for nothing.
With no labels, the value is the conjugate of the scores less their top.
"""

from functools import lru_cache
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

from convfy.arrays import fill_rows
from convfy.backends import backend_of
from convfy.backends.torch import TORCH
from convfy.entropies import Entropy, Shannon
from convfy.loss import ConvFY, read_scores
from convfy.solvers import Solver
from convfy.tasks import Task, ZeroOne

KERNELS = ("auto", "array", "triton")
SUMMARY_ROWS = 4


class Passes:
    """A loss, and the way its passes run.

    The level kernels save a summary of (4, rows) and write the gradient once, going backward.
    Everything else saves the gradient.
    """

    def __init__(self, task: Task | None, strength: float, entropy: str | Entropy, kernel: str):
        if isinstance(task, Tensor):
            raise TypeError("task must be a Task, got a tensor: pass class weights as weight=...")
        if kernel not in KERNELS:
            raise ValueError(f"kernel must be one of {KERNELS}, got {kernel!r}")
        self.loss = loss = ConvFY(task, strength, entropy, kernels=kernel == "auto")
        self._on_triton = kernel == "triton"
        if self._on_triton and (type(loss.task), loss.entropy) != (ZeroOne, Shannon()):
            raise ValueError(f"kernel='triton' serves 0-1 loss with Shannon's entropy, got {loss}")

    def solver(self, scores: Tensor) -> Solver:
        """Return the solver for scores of this width and type."""
        return self.loss.solver_by_width(int(scores.shape[-1]), working_dtype(scores).itemsize)

    def saves_summary(self, scores: Tensor) -> bool:
        """Tell whether `forward` saves a summary for scores of this width, type and device."""
        solver = self.solver(scores)
        return self._on_triton or (solver.kernel_module == "level" and scores.is_cpu)

    def forward(
        self, scores: Tensor, labels: Tensor | None, ignore_index: int, with_grad: bool
    ) -> tuple[Tensor, Tensor]:
        """Return each row's value, and what `backward` needs."""
        if not self.saves_summary(scores):
            return self.differentiable(scores, labels, ignore_index, with_grad)
        if self._on_triton:
            saved = scores.new_zeros((SUMMARY_ROWS, len(scores)), dtype=working_dtype(scores))
            return _triton().forward(scores, labels, ignore_index, self.loss.strength, saved), saved
        kernel, rows, classes = self._on_host(scores, labels)
        values, summary, bad_labels = kernel.summarize(rows, classes, ignore_index, TORCH.threads)
        if bad_labels:
            self.differentiable(scores, labels, ignore_index, False)  # raises, naming the label
        return torch.from_numpy(values), torch.from_numpy(summary)

    def backward(
        self,
        scores: Tensor,
        labels: Tensor | None,
        ignore_index: int,
        saved: Tensor,
        weights: Tensor,
    ) -> Tensor:
        """Return the gradient of the sum of `weights` times the values."""
        if not self.saves_summary(scores):
            return weighted(saved, weights, labels, ignore_index).to(scores.dtype)
        if self._on_triton:
            return _triton().backward(scores, labels, ignore_index, saved, weights)
        arrays = saved.numpy(force=True), weights.numpy(force=True)
        kernel, rows, classes = self._on_host(scores, labels)
        grads = kernel.expand(rows, classes, ignore_index, *arrays, TORCH.threads)
        return torch.from_numpy(grads).to(scores.dtype)

    def differentiable(
        self, scores: Tensor, labels: Tensor | None, ignore_index: int, with_grad: bool
    ) -> tuple[Tensor, Tensor]:
        """Return values and gradients through the core, which any transform can follow."""
        scores = read_scores(scores)
        if labels is None:
            return self.loss.solver(scores).optimum(scores)
        ignored = labels == ignore_index
        if not backend_of(ignored).readable(ignored) or ignored.any():
            scores, labels = fill_rows(ignored, 0.0, scores), fill_rows(ignored, 0, labels)
        if not with_grad:
            return fill_rows(ignored, 0.0, self.loss(scores, labels)), scores.new_empty(0)
        values, grads = self.loss.value_and_grad(scores, labels)
        return fill_rows(ignored, 0.0, values), grads

    def _on_host(self, scores: Tensor, labels: Tensor | None) -> tuple[Any, np.ndarray, Any]:
        rows = (scores.float() if scores.dtype.itemsize < 4 else scores).numpy(force=True)
        kernel = self.loss.solver_by_width(rows.shape[1], rows.itemsize).kernel
        return kernel, rows, None if labels is None else labels.numpy(force=True)


passes_for = lru_cache(maxsize=32, typed=True)(Passes)


def weighted(grads: Tensor, weights: Tensor, labels: Tensor | None, ignore_index: int) -> Tensor:
    """Scale each row of `grads`, which are finite in the rows that are ignored."""
    if labels is not None:
        weights = fill_rows(labels == ignore_index, 0.0, weights)
    return grads * weights[:, None]


def working_dtype(scores: Tensor) -> torch.dtype:
    """Return the type in which floating-point scores are solved, and their loss is returned."""
    return torch.float64 if scores.dtype == torch.float64 else torch.float32


def _triton() -> Any:
    return import_module("convfy.kernels.triton_level")
