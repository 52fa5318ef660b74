"""The kernel that runs a solver's array code, on NumPy, torch or JAX arrays of any device.

A solve is never differentiated. It runs where automatic differentiation cannot see it, and its
results get two rules: the conjugate's gradient is the mean, and the mean's Jacobian is the Hessian.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from convfy._arrays import Array, at_least, backend_of, cast, fill_rows
from convfy._arrays.backend import HessianProduct
from convfy._arrays.scores import read_scores
from convfy._kernels.label_step import label_step
from convfy._kernels.target import Reduction, Target, laid_out_like, to_rows
from convfy._problem import Problem
from convfy._solvers.base import Found, Solver
from convfy.tasks import NO_DECISION
from convfy.tasks._row_costs import read_row_costs

Step: TypeAlias = Callable[..., tuple[Array, ...]]
"""A function of a solver and of arrays that have the rows on their first axis."""


@dataclass(frozen=True)
class Kernel:
    """Implements `Kernel`, and the methods that show more of the solution than that does."""

    solver: Solver

    @property
    def problem(self) -> Problem:
        return self.solver.problem

    def forward(
        self, scores: Array, target: Target, reduction: Reduction, with_grad: bool
    ) -> tuple[Array, Array]:
        if scores.ndim == 3:
            target = target._replace(labels=to_rows(target.labels))
        rows = self._rows(scores)
        loss, grads = label_step(self.problem, self.mean, rows, target, reduction, with_grad)
        return loss, None if grads is None else laid_out_like(scores, grads)

    def backward(
        self, scores: Array, target: Target, saved: Array, upstream: Array, may_overwrite: bool
    ) -> Array:
        if upstream.ndim and target.ignore_index is not None:
            upstream = fill_rows(target.is_ignored(), 0.0, upstream)
        if upstream.ndim:
            upstream = upstream.reshape((scores.shape[0], 1, *scores.shape[2:]))
        if not may_overwrite:
            return cast(saved * upstream, scores.dtype)
        saved *= upstream
        return cast(saved, scores.dtype)

    def saved_shape(self, scores: Array, target: Target) -> tuple[int, ...] | None:
        return None

    def losses_and_gradients(
        self, scores: Array, target: Target, may_overwrite: bool
    ) -> tuple[Array, Array]:
        return self.forward(scores, target, "none", True)

    def on_device(self, scores: Array, target: Target, strength: Array) -> "Kernel | None":
        return None

    def mean(self, scores: Array, costs: Array = None) -> tuple[Array, Array]:
        scores, table = self._inputs(scores, costs)
        return self._with_derivatives(scores, table, *self._exact_mean(scores, table))

    def probabilities(self, scores: Array, costs: Array = None) -> Array:
        if self.solver.problem.strength == 0:
            return laid_out_like(scores, self.mean(scores, costs)[1])
        rows, table = self._inputs(scores, costs)
        conjugate, exact, tie_broken = self._read(_probabilities, rows, table)
        mean = self._with_derivatives(rows, table, conjugate, exact)[1]
        return laid_out_like(scores, mean + (tie_broken - exact))

    def logits(self, scores: Array, costs: Array = None) -> Array:
        return laid_out_like(scores, self._read(_logits, *self._inputs(scores, costs))[0])

    def decide(self, scores: Array, costs: Array = None) -> Array:
        rows, table = self._inputs(scores, costs)
        decisions = self._run(_link, table, rows) or self._read(_heaviest, rows, table)
        return laid_out_like(scores, decisions[0])

    def weighted_decision(self, scores: Array, costs: Array = None) -> tuple[Array, ...]:
        """Return the heaviest decision, and its weight in the mixture."""
        return self._read(_weighted_decision, *self._inputs(scores, costs))

    def mixture(self, scores: Array, costs: Array = None) -> tuple[Array, ...]:
        """Return an optimal mixture as (decisions, weights), heaviest first along axis 1."""
        return self._read(_mixture, *self._inputs(scores, costs))

    def sample(self, scores: Array, draws: Array, costs: Array = None) -> Array:
        """Return a random decision of an optimal mixture; see `Solver.draw`."""
        return self._read(_draw, *self._inputs(scores, costs), draws)[0]

    def solution(self, scores: Array, costs: Array = None) -> tuple[Array, ...]:
        """Return the conjugate, the mean, the decision and the duality gap, from one search."""
        scores, table = self._inputs(scores, costs)
        conjugate, mean, decision, gap = self._read(_solution, scores, table)
        return *self._with_derivatives(scores, table, conjugate, mean), decision, gap

    def hvp(self, scores: Array, vector: Array, costs: Array = None) -> Array:
        mean = self.mean(scores, costs)[1]
        scores, table = self._inputs(scores, costs)
        return self._hvp(table, scores, mean, vector)

    def _rows(self, scores: Array) -> Array:
        return self.problem.task._read_masks(read_scores(to_rows(scores)))

    def _inputs(self, scores: Array, costs: Array) -> tuple[Array, Array]:
        """Return rows of scores, and their table; see `Problem.table`."""
        rows = self._rows(scores)
        return rows, self.problem.table(rows) if costs is None else read_row_costs(costs).table

    def _exact_mean(self, scores: Array, table: Array) -> tuple[Array, ...]:
        return self._read(_conjugate_and_mean, scores, table)

    def _search(self, scores: Array, table: Array) -> tuple[Array, ...]:
        """Return the centred scores, a mask of the rows without a solution, and what is found."""
        return self._run(_search, table, scores)

    def _read(self, reader: Step, scores: Array, table: Array, *more: Array) -> tuple[Array, ...]:
        # Two calls, so that JAX compiles the search once for all that read it.
        return self._run(_Reading(reader, len(more)), table, *more, *self._search(scores, table))

    def _run(self, step: Step, table: Array, *arrays: Array) -> tuple[Array, ...]:
        """Call `step` where automatic differentiation cannot see it."""
        return tuple(backend_of(table).without_autodiff(_Call(step, self.solver), table, *arrays))

    def _with_derivatives(
        self, scores: Array, table: Array, conjugate: Array, mean: Array
    ) -> tuple[Array, Array]:
        rule, given = self._hessian_product(table)
        return backend_of(scores).with_derivatives(rule, given, scores, conjugate, mean)

    def _hessian_product(self, table: Array) -> tuple[HessianProduct, Any]:
        """Return the rule for the mean's derivative, and its first argument."""
        return self._hvp, table

    def _hvp(self, table: Array, scores: Array, mean: Array, vector: Array) -> Array:
        """Multiply `vector` by the Hessian, in code that is differentiable in `mean`."""
        face = self._read(_face, scores, table)
        return cast(self._solver_for(table).face_hvp(face, mean, vector), mean.dtype)

    def _solver_for(self, table: Array) -> Solver:
        return self.solver.for_rows(table)


@dataclass(frozen=True)
class _Call:
    """A step as a hashable function, whose only arrays are its arguments."""

    step: Step
    solver: Solver

    def __call__(self, table: Array, *arrays: Array) -> Any:
        return self.step(self.solver.for_rows(table), *arrays)


@dataclass(frozen=True)
class _Reading:
    """A reader as a step, whose arrays are `own` arguments and then the results of `_search`."""

    reader: Step
    own: int

    def __call__(self, solver: Solver, *arrays: Array) -> tuple[Array, ...]:
        scores, invalid, *found = arrays[self.own :]
        return self.reader(solver, scores, invalid, solver.found_type(*found), *arrays[: self.own])


def centre(solver: Solver, scores: Array) -> tuple[Array, Array]:
    """Subtract the origin, and put zeros in the rows that have no solution, which it marks."""
    domain = solver.problem.domain
    origin = domain.origin(scores)
    invalid = ~domain.has_loss(scores, origin)
    return fill_rows(invalid, 0.0, scores - origin), invalid


def _search(solver: Solver, scores: Array) -> tuple[Array, ...]:
    scores, invalid = centre(solver, scores)
    return scores, invalid, *solver.search(scores)


def _link(solver: Solver, scores: Array) -> tuple[Array, ...]:
    scores, invalid = centre(solver, scores)
    decision = solver.link(scores)
    return () if decision is None else (fill_rows(invalid, NO_DECISION, decision),)


# The readers follow. They take what `_search` returns, and then any arguments of their own.


def _conjugate_and_mean(
    solver: Solver[Found], scores: Array, invalid: Array, found: Found
) -> tuple[Array, ...]:
    return _reported(scores, invalid, *solver.evaluate(scores, found))


def _probabilities(
    solver: Solver[Found], scores: Array, invalid: Array, found: Found
) -> tuple[Array, ...]:
    conjugate, mean = solver.evaluate(scores, found)
    return _reported(scores, invalid, conjugate, mean, solver.break_ties(scores, found, mean))


def _logits(
    solver: Solver[Found], scores: Array, invalid: Array, found: Found
) -> tuple[Array, ...]:
    return _reported(scores, invalid, solver.logits(scores, found))


def _heaviest(
    solver: Solver[Found], scores: Array, invalid: Array, found: Found
) -> tuple[Array, ...]:
    return (fill_rows(invalid, NO_DECISION, solver.heaviest(scores, found)),)


def _weighted_decision(
    solver: Solver[Found], scores: Array, invalid: Array, found: Found
) -> tuple[Array, ...]:
    weight = _reported(scores, invalid, solver.heaviest_weight(scores, found))
    return *_heaviest(solver, scores, invalid, found), *weight


def _draw(
    solver: Solver[Found], scores: Array, invalid: Array, found: Found, draws: Array
) -> tuple[Array, ...]:
    return (fill_rows(invalid, NO_DECISION, solver.draw(scores, found, draws)),)


def _mixture(
    solver: Solver[Found], scores: Array, invalid: Array, found: Found
) -> tuple[Array, ...]:
    decisions, weights = solver.support(scores, found)
    return fill_rows(invalid, NO_DECISION, decisions), *_reported(scores, invalid, weights)


def _solution(
    solver: Solver[Found], scores: Array, invalid: Array, found: Found
) -> tuple[Array, ...]:
    task, (conjugate, mean) = solver.problem.task, solver.evaluate(scores, found)
    gap = solver.mixture_risk(scores, found, mean) - task.risk(task.best_decision(mean), mean)
    conjugate, mean, gap = _reported(scores, invalid, conjugate, mean, at_least(gap, 0.0))
    return conjugate, mean, *_heaviest(solver, scores, invalid, found), gap


def _face(solver: Solver[Found], scores: Array, invalid: Array, found: Found) -> tuple[Array, ...]:
    return solver.face(scores, found, solver.evaluate(scores, found)[1])


def _reported(scores: Array, invalid: Array, *results: Array) -> tuple[Array, ...]:
    """Give results the scores' type, and NaN in the rows that have no solution."""
    return tuple(fill_rows(invalid, np.nan, cast(result, scores.dtype)) for result in results)
