"""The CPU kernel for the F-measure. It solves in float64, whatever the scores' type."""

from functools import cache

import numpy as np
from numba import float64, types

from convfy import newton_limits
from convfy.domains import Product
from convfy.kernels import f_beta_rows
from convfy.kernels.compiling import reads, writes
from convfy.kernels.inputs import packed
from convfy.kernels.launch import RowKernel
from convfy.kernels.one_pass import OnePassKernel, outputs_for
from convfy.problem import Problem
from convfy.tasks import FBeta
from convfy.threads import Threads


@cache
def _compiled(dtype: np.dtype) -> RowKernel:
    arrays = reads(dtype, 2), reads(bool, 2), writes(dtype, 1), writes(dtype, 2), reads(float, 2)
    limits = types.NamedUniTuple(float64, 3, newton_limits.Tolerances)
    return RowKernel(f_beta_rows.run, float, *arrays, types.Tuple((float64, float64, limits)))


class FBetaKernel(OnePassKernel):
    def __init__(self, problem: Problem) -> None:
        task, domain, strength = problem.task, problem.domain, problem.strength
        assert isinstance(task, FBeta)
        assert isinstance(domain, Product)
        self._credit = packed(
            task.credit(np.arange(1.0, domain.count + 1)[:, None], domain.width).T
        )
        limits = newton_limits.tolerances(strength, float(np.finfo(np.float64).eps))
        self._settings = strength, float(task.zero_division), limits
        self._room = f_beta_rows.scratch_numbers(domain.count, problem.size) // 8 + 1
        self._nanoseconds = problem.size * (10 + (40 + domain.count) * (strength > 0))

    def rows(self, scores: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        width, count = self._credit.shape
        if labels.shape != (*scores.shape[:-1], count) or labels.dtype.kind not in "biuf":
            return None
        sets = labels == 1
        if (labels != sets).any() or (sets.sum(axis=-1) >= width).any():
            return None
        return packed(scores.reshape(-1, scores.shape[-1])), packed(sets.reshape(-1, count))

    def run(
        self, scores: np.ndarray, labels: np.ndarray | None, with_result: bool, threads: Threads
    ) -> tuple[np.ndarray, np.ndarray] | None:
        outputs = outputs_for(scores, with_result)
        labels = np.empty((0, 0), bool) if labels is None else labels
        arguments = scores, labels, *outputs, self._credit, self._settings
        # A row that fills its slots takes about this many times as long as one of a fitted model.
        work = len(scores), self._nanoseconds, self._room, threads, 100 * self._nanoseconds
        return None if _compiled(scores.dtype)(arguments, *work) else outputs


build = FBetaKernel
