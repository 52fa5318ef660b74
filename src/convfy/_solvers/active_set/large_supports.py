"""Cost matrices whose mixtures hold hundreds of decisions, as tied costs give at scores near 0.

    min over weights in the simplex of  base(scores + strength * weights @ regrets)

Each step of the active-set method would take the cube of that number. But such a mean is nearly
uniform, so all rows have about the same Hessian, which is diagonal in one basis. ADMM, the
alternating direction method of multipliers, takes turns between an unconstrained Newton step in
that basis and a projection on the simplex. A step is five matrix products, for all rows at once.
"""

from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from convfy._arrays import row_max
from convfy._arrays.types import Array, SameArray
from convfy._problem import Problem
from convfy._solvers import limits
from convfy._solvers.active_set.solver import GeneralSolver, Mixture
from convfy.entropies import Shannon, Squared
from convfy.tasks import CostMatrix

# With fewer slots than this, solving again with more slots is faster.
_FEWEST_SLOTS = 64
_STEPS_BETWEEN_GAPS, _MAX_GAPS = 20, 1000
# The gap at which probabilities are exact to float32, also between decisions that differ little.
_FLOAT32_GAP = 1e-7
# The penalty, as a share of the mean eigenvalue, and the over-relaxation. On trees of 1,000 classes
# these take 150 steps with three levels, and several times that with ten.
_PENALTY, _RELAXATION = 0.4, 1.6
# The Hessian changes with the exponential of the scores, so a step may spread them by only this.
_MAX_REACH = 0.5


class _Basis(NamedTuple):
    """The eigenvalues and eigenvectors of the Hessian in the weights, for a mean of all ones."""

    curvatures: np.ndarray
    vectors: np.ndarray
    """[decision, eigenvector]."""
    encodings: np.ndarray
    """[eigenvector, class]: the regrets, less their mean over decisions, in that basis."""


_bases: WeakKeyDictionary[CostMatrix, _Basis] = WeakKeyDictionary()


def _basis_of(task: CostMatrix) -> _Basis:
    if task not in _bases:
        table = task._useful_regrets - task._useful_regrets.mean(axis=0)
        centred = table - table.mean(axis=1, keepdims=True)
        curvatures, vectors = np.linalg.eigh(centred @ centred.T)
        _bases[task] = _Basis(curvatures, vectors, vectors.T @ table)
    return _bases[task]


@dataclass(frozen=True)
class LargeSupportSolver(GeneralSolver):
    """For NumPy arrays. With `to_float32`, a mixture is only exact enough for a float32 mean."""

    problem: Problem[CostMatrix]
    to_float32: bool = False

    @staticmethod
    def serves(problem: Problem, outgrown_slots: int) -> bool:
        """Tell whether to take the rows that have outgrown this many slots."""
        task = problem.task
        if not isinstance(task, CostMatrix) or problem.entropy != Shannon():
            return False
        if outgrown_slots < _FEWEST_SLOTS or len(task.useful) > problem.size:
            return False
        # The method does not keep its support independent, so all decisions must be. Then only
        # the eigenvalue of equal weights is 0.
        curvatures = _basis_of(task).curvatures
        return bool(curvatures[1] > 1e-10 * curvatures[-1])

    def search(self, scores: Array) -> Mixture:
        problem, task = self.problem, self.problem.task
        table, least = task._useful_regrets, task._least_losses()
        scores = scores + problem.scale * (least - least.min())
        tolerance = limits.tolerances(problem.strength, float(np.finfo(float).eps)).gap
        tolerance = max(tolerance, _FLOAT32_GAP * self.to_float32)
        weights, rows = np.full((len(scores), len(table)), 1 / len(table)), np.arange(len(scores))
        free, multipliers = weights @ _basis_of(task).vectors, np.zeros_like(weights)
        for _ in range(_MAX_GAPS):
            mean = problem.conjugate(scores[rows] + problem.strength * (weights[rows] @ table))[1]
            risks = np.asarray(mean) @ table.T
            gaps = np.where(weights[rows] > 0, risks, 0).max(axis=1) - risks.min(axis=1)
            if not len(rows := rows[gaps > tolerance]):
                order = np.argsort(-weights, axis=1)[:, : (weights > 0).sum(axis=1).max()]
                return Mixture(task.useful[order], np.take_along_axis(weights, order, axis=1))
            state = free[rows], weights[rows], multipliers[rows]
            start = scores[rows] + problem.strength * table.mean(axis=0)
            for _ in range(_STEPS_BETWEEN_GAPS):
                state = self._step(_basis_of(task), start, *state)
            free[rows], weights[rows], multipliers[rows] = state
        return super().search(scores - problem.scale * (least - least.min()))

    def _step(
        self, basis: _Basis, start: Array, free: Array, weights: Array, multipliers: Array
    ) -> tuple[SameArray, SameArray, SameArray]:
        """Move the weights without bounds, which are in the basis, and then those with them."""
        strength = self.problem.strength
        mean = self.problem.conjugate(start + strength * (free @ basis.encodings))[1]
        # The largest probability times the basis's Hessian bounds the row's own.
        scale = strength * row_max(mean)
        penalty = _PENALTY * basis.curvatures.mean() * scale
        slopes = mean @ basis.encodings.T + (multipliers - penalty * weights) @ basis.vectors
        change = (slopes + penalty * free) / (scale * basis.curvatures + penalty)
        reach = strength * np.ptp(change @ basis.encodings, axis=1, keepdims=True)
        free = free - change / np.maximum(reach / _MAX_REACH, 1)
        target = weights + _RELAXATION * (free @ basis.vectors.T - weights) + multipliers / penalty
        below_top = target - row_max(target)
        weights = np.maximum(below_top - Squared().threshold(below_top, 1.0), 0)
        return free, weights, penalty * (target - weights)
