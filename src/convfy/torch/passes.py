"""The forward and backward pass over (rows, size) scores, on plain tensors."""

from functools import lru_cache
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from convfy.arrays import fill_rows
from convfy.backends.torch import TORCH
from convfy.batch import read_scores
from convfy.entropies import Entropy, Shannon
from convfy.loss import ConvFY
from convfy.solvers import Solver
from convfy.tasks import Task, ZeroOne

KERNELS = ("auto", "array", "triton")
SUMMARY_ROWS = 4


class Target(NamedTuple):
    """What rows of scores are scored against."""

    labels: Tensor | None
    """With no labels, the value is the conjugate of the scores less their top."""
    ignore_index: int | None = None
    """Given for int64 class indices: the label of a row that counts for nothing."""
    costs: Tensor | None = None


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
        return self.loss.solver(int(scores.shape[-1]), working_dtype(scores).itemsize)

    def saves_summary(self, scores: Tensor, target: Target) -> bool:
        """Tell whether `forward` saves a summary for arguments like these."""
        solver = self.solver(scores)
        on_level_kernel = solver.kernel_module == "level" and solver.has_kernel_for(scores)
        return (self._on_triton or on_level_kernel) and target.costs is None

    def forward(self, scores: Tensor, target: Target, with_grad: bool) -> tuple[Tensor, Tensor]:
        """Return each row's value, and what `backward` needs."""
        if not self.saves_summary(scores, target):
            return self.differentiable(scores, target, with_grad)
        labels, ignored = target.labels, target.ignore_index or 0
        if self._on_triton:
            saved = scores.new_zeros((SUMMARY_ROWS, len(scores)), dtype=working_dtype(scores))
            return _triton().forward(scores, labels, ignored, self.loss.strength, saved), saved
        kernel, rows, classes = self._on_host(scores, labels)
        values, summary, bad_labels = kernel.summarize(rows, classes, ignored, TORCH.threads)
        if bad_labels:
            self.refuse_labels(scores, target)
        return torch.from_numpy(values), torch.from_numpy(summary)

    def backward(self, scores: Tensor, target: Target, saved: Tensor, weights: Tensor) -> Tensor:
        """Return the gradient of the sum of `weights` times the values."""
        if not self.saves_summary(scores, target):
            return weighted(saved, weights, target).to(scores.dtype)
        labels, ignored = target.labels, target.ignore_index or 0
        if self._on_triton:
            return _triton().backward(scores, labels, ignored, saved, weights)
        arrays = saved.numpy(force=True), weights.numpy(force=True)
        kernel, rows, classes = self._on_host(scores, labels)
        grads = kernel.expand(rows, classes, ignored, *arrays, TORCH.threads)
        return torch.from_numpy(grads).to(scores.dtype)

    def differentiable(
        self, scores: Tensor, target: Target, with_grad: bool
    ) -> tuple[Tensor, Tensor]:
        """Return values and gradients through the core, which any transform can follow."""
        scores, (labels, ignore_index, costs) = read_scores(scores), target
        if labels is None:
            return self.solver(scores).optimum(scores)
        ignored = None if ignore_index is None else labels == ignore_index
        if ignored is not None and TORCH.readable(ignored) and not ignored.any():
            ignored = None
        if ignored is not None:
            scores, labels = fill_rows(ignored, 0.0, scores), fill_rows(ignored, 0, labels)
            costs = None if costs is None else fill_rows(ignored, 0, costs)
        if with_grad:
            values, grads = self.loss.value_and_grad(scores, labels, costs=costs)
        else:
            values, grads = self.loss(scores, labels, costs=costs), scores.new_empty(0)
        return values if ignored is None else fill_rows(ignored, 0.0, values), grads

    def refuse_labels(self, scores: Tensor, target: Target) -> None:
        """Raise the core's error for labels that a kernel found out of range."""
        self.differentiable(scores, target, False)

    def _on_host(self, scores: Tensor, labels: Tensor | None) -> tuple[Any, np.ndarray, Any]:
        rows = TORCH.to_host(scores.to(working_dtype(scores)))
        kernel = self.loss.solver(rows.shape[1], rows.itemsize).kernel
        return kernel, rows, None if labels is None else labels.numpy(force=True)


passes_for = lru_cache(maxsize=32, typed=True)(Passes)


def weighted(grads: Tensor, weights: Tensor, target: Target) -> Tensor:
    """Scale each row of `grads`, which are finite in the rows that are ignored."""
    if target.ignore_index is not None:
        weights = fill_rows(target.labels == target.ignore_index, 0.0, weights)
    return grads * weights[:, None]


def working_dtype(scores: Tensor) -> torch.dtype:
    """Return the type in which floating-point scores are solved, and their loss is returned."""
    return torch.float64 if scores.dtype == torch.float64 else torch.float32


def _triton() -> Any:
    return import_module("convfy.kernels.triton_level")
