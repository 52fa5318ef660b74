"""The CPU kernel for Hamming loss, precision at k and NDCG."""

from functools import cache

import numpy as np
from numba import float64, int64, types

from convfy.kernels import cube_rows
from convfy.kernels.compiling import reads, writes
from convfy.kernels.cube_rows import HAMMING, PRECISION, RANKING
from convfy.kernels.inputs import packed
from convfy.kernels.launch import RowKernel
from convfy.kernels.one_pass import OnePassKernel, outputs_for
from convfy.kernels.tiles import tile_vectors
from convfy.problem import Problem
from convfy.tasks import NDCG, Hamming, PrecisionAtK
from convfy.threads import Threads


@cache
def _compiled(dtype: np.dtype) -> RowKernel:
    arrays = reads(dtype, 2), reads(dtype, 2), writes(dtype, 1), writes(dtype, 2)
    ranking = types.Tuple((reads(np.int64, 2), reads(float, 1), reads(float, 1)))
    return RowKernel(cube_rows.run, dtype, *arrays, ranking, types.Tuple((int64, float64, float64)))


class CubeKernel(OnePassKernel):
    def __init__(self, problem: Problem) -> None:
        task, self._discounts = problem.task, np.empty(0)
        if isinstance(task, Hamming):
            self._settings = (HAMMING, problem.strength, task.threshold)
        elif isinstance(task, PrecisionAtK):
            self._settings = (PRECISION, problem.strength, float(task.k))
        else:
            assert isinstance(task, NDCG)
            self._settings = (RANKING, problem.strength, 0.0)
            self._discounts = task.discounts(np.arange(problem.size))
        self._room = 3 * tile_vectors(problem.size, True) + 2
        self._nanoseconds = 30 + problem.size * (10 if isinstance(task, NDCG) else 1.5)

    def rows(self, scores: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        if labels.shape != scores.shape or labels.dtype.kind not in "biuf":
            return None
        labels = labels.astype(scores.dtype, copy=False)
        if self._settings[0] == RANKING:
            labels = np.where(scores == -np.inf, 0, labels)
            if not 0 <= labels.min(initial=0) <= labels.max(initial=0) < np.inf:
                return None
        size = scores.shape[-1]
        return packed(scores.reshape(-1, size)), packed(labels.reshape(-1, size))

    def run(
        self, scores: np.ndarray, labels: np.ndarray | None, with_result: bool, threads: Threads
    ) -> tuple[np.ndarray, np.ndarray] | None:
        orders, ideals = np.empty((0, 0), np.int64), np.empty(0)
        if self._settings[0] == RANKING:
            # NumPy's sorts use vector instructions. The order of ties changes no shifted score.
            orders = np.argsort(-scores)
            if labels is not None:
                ideals = np.einsum("ij,j->i", np.sort(labels), self._discounts[::-1])
        outputs = outputs_for(scores, with_result)
        inputs = scores, np.empty((0, 0), scores.dtype) if labels is None else labels
        arguments = *inputs, *outputs, (orders, self._discounts, ideals), self._settings
        bad = _compiled(scores.dtype)(
            arguments, len(scores), self._nanoseconds, self._room, threads
        )
        return None if bad else outputs


build = CubeKernel
