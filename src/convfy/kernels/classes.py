"""The CPU kernel for top-k and ordinal loss."""

from functools import cache

import numpy as np
from numba import boolean, float64, int64, types

from convfy.kernels import classes_rows
from convfy.kernels.classes_rows import PINBALL, SQUARED_ERROR, TOP_K
from convfy.kernels.compiling import reads, writes
from convfy.kernels.inputs import NO_LABELS, in_range, indexed_rows
from convfy.kernels.launch import RowKernel
from convfy.kernels.one_pass import OnePassKernel, outputs_for
from convfy.kernels.tiles import MOST_CLASSES_IN_LANES, tile_vectors
from convfy.problem import Problem
from convfy.tasks import Ordinal, TopK
from convfy.threads import Threads

# Ordinal loss multiplies two factors of up to exp(strength), and float32 ends near exp(88).
_MOST_STRENGTH_IN_FLOAT32 = 30


@cache
def _compiled(dtype: np.dtype) -> RowKernel:
    arrays = (
        reads(dtype, 2),
        reads(np.int64, 1),
        writes(dtype, 1),
        writes(dtype, 2),
        reads(dtype, 2),
    )
    return RowKernel(
        classes_rows.run, dtype, *arrays, types.Tuple((int64, boolean, float64, float64))
    )


class ClassesKernel(OnePassKernel):
    def __init__(self, problem: Problem) -> None:
        task, size, strength = problem.task, problem.size, problem.strength
        self._nanoseconds = 20 + 2 * size
        self._needs_float64 = isinstance(task, Ordinal) and strength > _MOST_STRENGTH_IN_FLOAT32
        if isinstance(task, TopK):
            wide = size > MOST_CLASSES_IN_LANES
            self._settings = (TOP_K, wide, strength, float(task.k))
            self._tables, self._room = np.zeros((1, 1)), tile_vectors(size, wide)
            return
        assert isinstance(task, Ordinal)
        values = task.values(np.arange(size))
        levels = (values - values[0]) / (values[-1] - values[0])
        low, high = (strength * slope / max(task.slopes) for slope in task.slopes)
        is_squared = task.error == "squared"
        self._settings = (SQUARED_ERROR if is_squared else PINBALL, False, low, high)
        self._tables = np.vstack([levels, np.exp(np.outer([low, -high, low + high], levels))])
        self._room = tile_vectors(size, False) + 2 + 2 * size

    def rows(self, scores: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        inputs = indexed_rows(scores, labels)
        return inputs if inputs and in_range(inputs[1], scores) else None

    def run(
        self, scores: np.ndarray, labels: np.ndarray | None, with_result: bool, threads: Threads
    ) -> tuple[np.ndarray, np.ndarray]:
        dtype = scores.dtype
        scores = scores.astype(np.float64, copy=False) if self._needs_float64 else scores
        values, result = outputs_for(scores, with_result)
        inputs = scores, NO_LABELS if labels is None else labels
        arguments = *inputs, values, result, self._tables.astype(scores.dtype), self._settings
        _compiled(scores.dtype)(arguments, len(scores), self._nanoseconds, self._room, threads)
        return values.astype(dtype, copy=False), result.astype(dtype, copy=False)


build = ClassesKernel
