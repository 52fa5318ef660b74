"""The CPU kernel for 0-1 loss, for rejection, and for any class task at strength 0."""

from functools import cache
from typing import Any

import numpy as np
from numba import boolean, float64, int64

from convfy.entropies import Squared
from convfy.kernels import level_rows
from convfy.kernels.compiling import compiled, reads, writes
from convfy.kernels.inputs import NO_LABELS, indexed_rows, packed
from convfy.kernels.level_rows import LEVEL, NO_LABEL, REJECTS
from convfy.kernels.simd import VECTOR_BYTES
from convfy.problem import Problem
from convfy.tasks import Reject
from convfy.threads import over_rows

# Up to here a tile with a row in each lane fits a 32 KiB cache.
_MOST_CLASSES_IN_LANES = 400
# Rows are expanded while this many bytes of their scores are still in the second-level cache.
_BYTES_IN_BLOCK = 2**18


@cache
def _summarize(dtype: np.dtype) -> Any:
    arrays = (
        reads(dtype, 2),
        reads(np.int64, 1),
        writes(dtype, 1),
        writes(dtype, 2),
        writes(dtype, 1),
    )
    settings = float64, float64, boolean, boolean
    return compiled(level_rows.summarize, *arrays, *settings, int64, int64, int64)


@cache
def _expand(dtype: np.dtype) -> Any:
    arrays = reads(dtype, 2), reads(np.int64, 1), reads(dtype, 2), reads(dtype, 1), writes(dtype, 2)
    return compiled(level_rows.expand, *arrays, float64, boolean, int64, int64, int64)


class LevelKernel:
    """Implements `solvers.base.Kernel`."""

    def __init__(self, problem: Problem) -> None:
        task, size = problem.task, problem.size
        cost = task.cost if isinstance(task, Reject) and problem.strength > 0 else 1.0
        wide = size > _MOST_CLASSES_IN_LANES
        self._squared = isinstance(problem.entropy, Squared)
        self._settings = (problem.strength, cost, self._squared, wide)
        # In float32 numbers, with room to round up to a whole tile and to align it.
        self._scratch = size + 32 if wide else (size + 17) * (VECTOR_BYTES // 4)
        self._nanoseconds = 5 + 0.3 * size

    def search(self, scores: np.ndarray, threads: int) -> tuple[np.ndarray, ...]:
        _, summary, _, _ = self._run(packed(scores), NO_LABELS, False, threads)
        return summary[LEVEL, :, None], summary[REJECTS, :, None] > 0

    def optimum(self, scores: np.ndarray, threads: int) -> tuple[np.ndarray, np.ndarray]:
        conjugates, _, means, _ = self._run(packed(scores), NO_LABELS, True, threads)
        return conjugates, means

    def value_and_grad(
        self, scores: np.ndarray, labels: np.ndarray, with_grad: bool, threads: int
    ) -> tuple[np.ndarray, np.ndarray] | None:
        if (inputs := indexed_rows(scores, labels)) is None:
            return None
        values, _, grads, bad_labels = self._run(*inputs, with_grad, threads)
        return None if bad_labels else (values, grads)

    def _run(
        self, scores: np.ndarray, labels: np.ndarray, expanded: bool, threads: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
        rows, dtype = len(scores), scores.dtype
        summarize, expand = _summarize(dtype), _expand(dtype)
        values, summary = np.empty(rows, dtype), np.empty((4, rows), dtype)
        result = np.empty(scores.shape if expanded else (0, 0), dtype)
        block = max(_BYTES_IN_BLOCK // (scores.shape[1] * dtype.itemsize) // 16 * 16, 1)

        def work(first: int, last: int) -> int:
            scratch = np.empty(self._scratch, dtype)
            bad_labels = 0
            for start in range(first, last, block):
                span = NO_LABEL, start, min(start + block, last)
                bad_labels += summarize(
                    scores, labels, values, summary, scratch, *self._settings, *span
                )
                if expanded:
                    expand(scores, labels, summary, values[:0], result, 1.0, self._squared, *span)
            return bad_labels

        return values, summary, result, over_rows(work, rows, self._nanoseconds, threads)


build = LevelKernel
