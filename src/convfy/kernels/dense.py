"""The CPU kernel for cost matrices. It solves in float64, whatever the scores' type."""

from functools import cache, reduce
from typing import NamedTuple

import numpy as np
from numba import boolean, float64, int64, types

from convfy import newton_limits
from convfy.backends import backend_of
from convfy.entropies import Squared
from convfy.kernels import dense_rows
from convfy.kernels.compiling import reads, writes
from convfy.kernels.dense_lanes import scratch_vectors
from convfy.kernels.inputs import NO_LABELS, in_range, indexed_rows, packed
from convfy.kernels.launch import RowKernel
from convfy.problem import Problem
from convfy.tasks import CostMatrix
from convfy.tasks.row_costs import RowTables
from convfy.threads import Threads

# Nearly all rows fit; the others are solved again with four times the room.
_FIRST_SLOTS = 24


@cache
def _compiled(dtype: np.dtype) -> RowKernel:
    inputs = reads(dtype, 2), reads(np.int64, 1), reads(float, 3), reads(float, 2), float64
    mixture = writes(np.int64, 2), writes(float, 2)
    outputs = writes(dtype, 1), writes(dtype, 2), *mixture, writes(float, 1)
    settings = float64, boolean, types.NamedUniTuple(float64, 3, newton_limits.Tolerances), int64
    arguments = types.Tuple(inputs), types.Tuple(outputs), int64, types.Tuple(settings)
    return RowKernel(dense_rows.solve, float, *arguments)


class _Solved(NamedTuple):
    values: np.ndarray
    means: np.ndarray
    decisions: np.ndarray
    weights: np.ndarray


class DenseKernel:
    """Implements `solvers.base.Kernel`."""

    def __init__(self, problem: Problem) -> None:
        task, strength = problem.task, problem.strength
        if isinstance(task, RowTables):
            tables = backend_of(task.table).to_host(task.table)
            least = reduce(np.minimum, tables.transpose(1, 0, 2))  # min is slow on a short axis
            self._useful, self._tables = (
                np.arange(task.n_decisions),
                packed(tables - least[:, None]),
            )
        else:
            assert isinstance(task, CostMatrix)
            least = task.least_losses()[None] / problem.spread
            self._useful, self._tables = task.useful, task.useful_regrets[None]
        # Each class's lowest cost shifts its score, whatever the mixture is.
        self._common_shift = strength * float(least.min()) if len(least) == 1 else 0.0
        self._head_starts = packed(strength * least - self._common_shift)
        self._label_entropy = float(problem.entropy.term(np.float64(1.0)))
        self._most_slots = min(len(self._useful), problem.size + 1) + 1
        self._settings = (
            strength,
            isinstance(problem.entropy, Squared),
            newton_limits.tolerances(strength, float(np.finfo(np.float64).eps)),
            newton_limits.max_steps(self._most_slots),
        )
        self._nanoseconds = 30 * problem.size + problem.size * len(self._useful) / 5

    def search(self, scores: np.ndarray, threads: Threads) -> tuple[np.ndarray, ...]:
        solved = self._solve(scores, NO_LABELS, threads, with_means=False, with_mixture=True)
        used = max(int(np.count_nonzero(solved.weights.any(axis=0))), 1)
        return self._useful[solved.decisions[:, :used]], solved.weights[:, :used]

    def optimum(self, scores: np.ndarray, threads: Threads) -> tuple[np.ndarray, np.ndarray]:
        return self._solve(scores, NO_LABELS, threads, with_means=True)[:2]

    def value_and_grad(
        self, scores: np.ndarray, labels: np.ndarray, with_grad: bool, threads: Threads
    ) -> tuple[np.ndarray, np.ndarray] | None:
        if (inputs := indexed_rows(scores, labels)) is None or not in_range(inputs[1], scores):
            return None
        return self._solve(*inputs, threads, with_means=with_grad)[:2]

    def _solve(
        self,
        scores: np.ndarray,
        labels: np.ndarray,
        threads: Threads,
        with_means: bool,
        with_mixture: bool = False,
        slots: int = _FIRST_SLOTS,
        own: tuple[np.ndarray, ...] = (),
    ) -> _Solved:
        (rows, size), slots = scores.shape, min(slots, self._most_slots)
        mixture = (rows * with_mixture, slots)
        solved = _Solved(
            np.empty(rows, scores.dtype),
            np.empty((rows, size * with_means), scores.dtype),
            np.zeros(mixture, np.int64),
            np.zeros(mixture),
        )
        own = own or (self._tables, self._head_starts)
        outcomes = np.full(rows, dense_rows.SOLVED)
        constant = self._label_entropy if labels.size else self._common_shift
        inputs = packed(scores), labels, *own, constant
        arguments = inputs, (*solved, outcomes), slots, self._settings
        room = scratch_vectors(size, slots, len(self._useful))
        # A support that fills its slots takes about two steps for each.
        slowest = slots * size * (len(self._useful) + slots**2) / 4
        if not _compiled(scores.dtype)(arguments, rows, self._nanoseconds, room, threads, slowest):
            return solved

        crowded = outcomes == dense_rows.OUT_OF_SLOTS
        if (failed := ~crowded & (outcomes != dense_rows.SOLVED)).any():
            raise newton_limits.not_converged(
                int(failed.sum()), outcomes[failed].max(), self._settings[0]
            )
        labels = labels[crowded] if labels.size else labels
        own = tuple(part[crowded] if len(part) > 1 else part for part in own)
        again = self._solve(
            scores[crowded], labels, threads, with_means, with_mixture, 4 * slots, own
        )
        more = ((0, 0), (0, again.weights.shape[1] - slots))
        solved = _Solved(*solved[:2], np.pad(solved.decisions, more), np.pad(solved.weights, more))
        for whole, part in zip(solved, again, strict=True):
            if len(whole):
                whole[crowded] = part
        return solved


build = DenseKernel
