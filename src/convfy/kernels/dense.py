"""The CPU kernel for cost matrices. It solves in float64, whatever the scores' type."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba import boolean, float64, int64, types

from convfy import tuning
from convfy.entropies import Squared
from convfy.kernels import dense_rows
from convfy.kernels.compiling import compiled, reads, writes
from convfy.kernels.inputs import indexed_rows
from convfy.problem import Problem
from convfy.tasks import CostMatrix
from convfy.threads import over_rows

# Nearly all rows fit; the others are solved again with four times the room.
_FIRST_SLOTS = 24
# Bounds the float64 copies of the scores.
_ELEMENTS_IN_BLOCK = 2**17


@cache
def _solve() -> Any:
    inputs = reads(float, 2), reads(float, 2), reads(float, 1)
    outputs = writes(float, 1), writes(float, 2), writes(np.int64, 2), writes(float, 2)
    limits = types.NamedUniTuple(float64, 3, tuning.Tolerances)
    settings = types.Tuple((float64, boolean, limits, int64))
    room = writes(float, 1), writes(float, 1), int64
    return compiled(dense_rows.solve, *inputs, *outputs, *room, settings)


class _Solved(NamedTuple):
    conjugates: np.ndarray
    means: np.ndarray
    decisions: np.ndarray
    weights: np.ndarray


class DenseKernel:
    """Implements `solvers.base.Kernel`."""

    def __init__(self, problem: Problem) -> None:
        task, strength = problem.task, problem.strength
        assert isinstance(task, CostMatrix)
        self._useful = task.useful
        self._table = task.useful_regrets / problem.spread
        # Each class's lowest cost shifts its score, whatever the mixture is.
        self._common_shift = problem.scale * task.least_costs.min()
        self._head_start = problem.scale * (task.least_costs - task.least_costs.min())
        self._label_entropy = float(problem.entropy.term(np.float64(1.0)))
        self._most_slots = min(len(task.useful), problem.size + 1) + 1
        self._settings = (
            strength,
            isinstance(problem.entropy, Squared),
            tuning.tolerances(strength, float(np.finfo(np.float64).eps)),
            tuning.max_steps(self._most_slots),
        )
        self._nanoseconds = 30 * problem.size + self._table.size / 5

    def search(self, scores: np.ndarray, threads: int) -> tuple[np.ndarray, ...]:
        parts: dict[int, _Solved] = {}

        def keep(start: int, block: np.ndarray) -> None:
            parts[start] = self._solve(block, False, True, _FIRST_SLOTS)

        self._over_blocks(keep, scores, threads)
        slots = max((_used(part.weights) for part in parts.values()), default=1)
        decisions, weights = (
            np.zeros((len(scores), slots), np.int64),
            np.zeros((len(scores), slots)),
        )
        for start, part in parts.items():
            place = np.s_[start : start + len(part.weights), : part.weights.shape[1]]
            decisions[place], weights[place] = part.decisions[:, :slots], part.weights[:, :slots]
        return self._useful[decisions], weights

    def optimum(self, scores: np.ndarray, threads: int) -> tuple[np.ndarray, np.ndarray]:
        conjugates, means = (
            np.empty(len(scores), scores.dtype),
            np.empty(scores.shape, scores.dtype),
        )

        def write(start: int, block: np.ndarray) -> None:
            solved, rows = self._solve(block, True, False), slice(start, start + len(block))
            conjugates[rows], means[rows] = solved.conjugates + self._common_shift, solved.means

        self._over_blocks(write, scores, threads)
        return conjugates, means

    def value_and_grad(
        self, scores: np.ndarray, labels: np.ndarray, with_grad: bool, threads: int
    ) -> tuple[np.ndarray, np.ndarray] | None:
        if (inputs := indexed_rows(scores, labels)) is None:
            return None
        scores, labels = inputs
        if len(labels) and not 0 <= labels.min() <= labels.max() < scores.shape[1]:
            return None
        values = np.empty(len(scores), scores.dtype)
        grads = np.empty(scores.shape if with_grad else (0, 0), scores.dtype)

        def write(start: int, block: np.ndarray) -> None:
            solved, rows = self._solve(block, with_grad, False), slice(start, start + len(block))
            at_label = np.arange(len(block)), labels[rows]
            score = block[at_label] - block.max(axis=1) + self._head_start[labels[rows]]
            values[rows] = np.maximum(solved.conjugates + self._label_entropy - score, 0)
            if with_grad:
                solved.means[at_label] -= 1
                grads[rows] = solved.means

        self._over_blocks(write, scores, threads)
        return values, grads

    def _over_blocks(self, handle: Any, scores: np.ndarray, threads: int) -> None:
        block = max(_ELEMENTS_IN_BLOCK // scores.shape[1], 64)

        @np.errstate(all="ignore")
        def work(first: int, last: int) -> int:
            for start in range(first, last, block):
                handle(start, np.require(scores[start : min(start + block, last)], float, ["C", "A"]))
            return 0

        over_rows(work, len(scores), self._nanoseconds, threads)

    def _solve(
        self, scores: np.ndarray, with_means: bool, with_mixture: bool, slots: int = _FIRST_SLOTS
    ) -> _Solved:
        (rows, size), slots = scores.shape, min(slots, self._most_slots)
        mixture = (rows * with_mixture, slots)
        means = np.empty((rows * with_means, size))
        solved = _Solved(np.empty(rows), means, np.zeros(mixture, np.int64), np.zeros(mixture))
        outcomes = np.empty(rows)
        scratch = np.zeros(dense_rows.LANES * dense_rows.scratch_vectors(size, slots))
        inputs = scores, self._table, self._head_start
        _solve()(*inputs, *solved, outcomes, scratch, slots, self._settings)
        if with_means and (invalid := np.isnan(solved.conjugates)).any():
            means[invalid] = np.nan
        if not outcomes.any():
            return solved
        crowded = outcomes == dense_rows.OUT_OF_SLOTS
        if (failed := ~crowded & (outcomes != dense_rows.SOLVED)).any():
            raise tuning.not_converged(int(failed.sum()), outcomes[failed].max(), self._settings[0])
        again = self._solve(scores[crowded], with_means, with_mixture, 4 * slots)
        more = ((0, 0), (0, again.weights.shape[1] - slots))
        solved = _Solved(*solved[:2], np.pad(solved.decisions, more), np.pad(solved.weights, more))
        for whole, part in zip(solved, again, strict=True):
            if len(whole):
                whole[crowded] = part
        return solved


def _used(weights: np.ndarray) -> int:
    return int(np.count_nonzero(weights.any(axis=0)))


build = DenseKernel
