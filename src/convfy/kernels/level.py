"""The CPU kernel for 0-1 loss, for rejection, and for any class task at strength 0."""

from functools import cache

import numpy as np
from numba import boolean, float64, int64, types

from convfy.entropies import Squared
from convfy.kernels import level_rows
from convfy.kernels.compiling import reads, writes
from convfy.kernels.inputs import NO_LABELS, indexed_rows, packed
from convfy.kernels.launch import RowKernel
from convfy.kernels.level_rows import LEVEL, NO_LABEL, REJECTS
from convfy.kernels.tiles import MOST_CLASSES_IN_LANES, tile_vectors
from convfy.problem import Problem
from convfy.tasks import Reject
from convfy.threads import Threads


class _Compiled:
    """The kernel for one float type, and the arguments that switch its parts off."""

    def __init__(self, dtype: np.dtype) -> None:
        inputs = reads(dtype, 2), reads(np.int64, 1), int64
        outputs = writes(dtype, 1), writes(dtype, 2), reads(dtype, 1), writes(dtype, 2)
        settings = types.Tuple((float64, float64, boolean, boolean))
        self.run = RowKernel(level_rows.run, dtype, *inputs, *outputs, settings)
        self.no_values, self.no_result = np.empty(0, dtype), np.empty((0, 0), dtype)
        self.no_weights = np.ones(1, dtype)


_compiled = cache(_Compiled)


class LevelKernel:
    """Implements `solvers.base.Kernel`."""

    def __init__(self, problem: Problem) -> None:
        task, size = problem.task, problem.size
        cost = task.cost if isinstance(task, Reject) and problem.strength > 0 else 1.0
        wide = size > MOST_CLASSES_IN_LANES
        self._settings = (problem.strength, cost, isinstance(problem.entropy, Squared), wide)
        self._room = tile_vectors(size, wide)
        self._nanoseconds = 10 + 0.8 * size

    def search(self, scores: np.ndarray, threads: Threads) -> tuple[np.ndarray, ...]:
        _, summary, _ = self.summarize(scores, None, NO_LABEL, threads)
        return summary[LEVEL, :, None], summary[REJECTS, :, None] > 0

    def optimum(self, scores: np.ndarray, threads: Threads) -> tuple[np.ndarray, np.ndarray]:
        means = np.empty(scores.shape, scores.dtype)
        return self.summarize(scores, None, NO_LABEL, threads, means)[0], means

    def value_and_grad(
        self, scores: np.ndarray, labels: np.ndarray, with_grad: bool, threads: Threads
    ) -> tuple[np.ndarray, np.ndarray] | None:
        if (inputs := indexed_rows(scores, labels)) is None:
            return None
        grads = np.empty(inputs[0].shape if with_grad else (0, 0), scores.dtype)
        values, _, bad_labels = self.summarize(*inputs, NO_LABEL, threads, grads)
        return None if bad_labels else (values, grads)

    def summarize(
        self,
        scores: np.ndarray,
        labels: np.ndarray | None,
        ignored: int,
        threads: Threads,
        result: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray, int]:
        """Return the rows' values, their summary and the number of labels out of range.

        If `result` has room, the gradients are written there in the same pass.
        """
        kernel, rows = _compiled(scores.dtype), len(scores)
        values, summary = np.empty(rows, scores.dtype), np.empty((4, rows), scores.dtype)
        inputs = packed(scores), NO_LABELS if labels is None else packed(labels), ignored
        result = kernel.no_result if result is None else result
        arguments = *inputs, values, summary, kernel.no_weights, result, self._settings
        return values, summary, kernel.run(arguments, rows, self._nanoseconds, self._room, threads)

    def expand(
        self,
        scores: np.ndarray,
        labels: np.ndarray | None,
        ignored: int,
        summary: np.ndarray,
        weights: np.ndarray,
        threads: Threads,
    ) -> np.ndarray:
        """Return the gradients of the rows that `summarize` solved, times their weights."""
        # NumPy asks for huge pages, which halves the time to fill a large array.
        kernel, result = _compiled(scores.dtype), np.empty(scores.shape, scores.dtype)
        inputs = packed(scores), NO_LABELS if labels is None else packed(labels), ignored
        outputs = kernel.no_values, packed(summary), packed(weights), result
        kernel.run(
            (*inputs, *outputs, self._settings), len(scores), self._nanoseconds / 3, 0, threads
        )
        return result


build = LevelKernel
