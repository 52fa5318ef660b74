"""The kernel that runs a solver's array code, on NumPy, torch or JAX arrays of any device.

It is the reference, and the base class of the compiled kernels, which override its hot calls.

A solve is never differentiated. It runs where automatic differentiation cannot see it, and its
results get two rules: the conjugate's gradient is the mean, and the mean's Jacobian is the Hessian.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from convfy._arrays import at_least, backend_of, cast, fill_rare_rows, fill_rows, namespace
from convfy._arrays.backend import HessianProduct
from convfy._arrays.scores import read_scores
from convfy._arrays.types import Array, SameArray
from convfy._kernels.label_step import label_step
from convfy._kernels.target import Reduction, Target, laid_out_like, to_rows
from convfy._problem import Problem
from convfy._solvers.base import Found, Solver
from convfy.tasks import NO_DECISION
from convfy.tasks._row_costs import read_row_costs

Step: TypeAlias = Callable[..., tuple[Array, ...]]
"""A function of a solver and of arrays that have the rows on their first axis."""
Reader: TypeAlias = Step
"""The same, with a `Solved` in place of the solver."""


@dataclass(frozen=True)
class Kernel:
    """One task's loss for rows of one size. Its results can be differentiated to any order."""

    solver: Solver
    score_scale: float | SameArray = field(default=1.0, kw_only=True)
    """What the public methods multiply the scores by. The private ones get the product."""

    @property
    def is_scaled(self) -> bool:
        return not isinstance(self.score_scale, float) or self.score_scale != 1

    def scaled(self, array: SameArray) -> SameArray:
        """Multiply scores, or a derivative in the scaled scores, by `score_scale`."""
        return array * self.score_scale if self.is_scaled else array

    @property
    def problem(self) -> Problem:
        return self.solver.problem

    def forward(
        self, scores: SameArray, target: Target, reduction: Reduction, with_grad: bool
    ) -> tuple[SameArray, SameArray]:
        """Return the loss, and with `with_grad` what `backward` needs.

        That is the gradient of the loss's sum, unless `saved_shape` says otherwise. A bad label
        raises where values can be read, and gives NaN elsewhere.
        """
        if scores.ndim == 3:
            target = target._replace(labels=to_rows(target.labels))
        rows = self._rows(scores)
        loss, grads = label_step(self.problem, self._mean, rows, target, reduction, with_grad)
        return loss, None if grads is None else laid_out_like(scores, self.scaled(grads))

    def backward(
        self,
        scores: SameArray,
        target: Target,
        saved: SameArray,
        upstream: SameArray,
        may_overwrite: bool,
    ) -> SameArray:
        """Return the gradient of the sum of `upstream` times the loss. It may reuse `saved`."""
        if upstream.ndim and target.ignore_index is not None:
            upstream = fill_rows(target.is_ignored(), 0.0, upstream)
        if upstream.ndim:
            upstream = upstream.reshape((scores.shape[0], 1, *scores.shape[2:]))
        if not may_overwrite:
            return cast(saved * upstream, scores.dtype)
        saved *= upstream
        return cast(saved, scores.dtype)

    def saved_shape(self, scores: SameArray, target: Target) -> tuple[int, ...] | None:
        """Return the shape of what `forward` saves in place of the gradient, or None."""
        return None

    def losses_and_gradients(
        self, scores: SameArray, target: Target, may_overwrite: bool
    ) -> tuple[SameArray, SameArray]:
        """Return each row's loss, and the gradient of their sum. It may reuse the scores."""
        return self.forward(scores, target, "none", True)

    def on_device(self, scores: SameArray, target: Target, strength: SameArray) -> "Kernel | None":
        """Return a kernel that trains on such a call without waiting for the device, or None.

        It reads `strength`, an array without axes, on that device.
        """
        return None

    def mean(self, scores: SameArray, costs: SameArray = None) -> tuple[SameArray, SameArray]:
        """Return the conjugate of (rows, size) scores less their origin, and the exact mean."""
        rows, table = self._inputs(scores, costs)
        return self._with_derivatives(rows, table, *self._exact_mean(rows, table))

    def probabilities(self, scores: SameArray, costs: SameArray = None) -> SameArray:
        """Return the mean with its ties broken; see `_solvers.ties`."""
        if self.solver.problem.strength == 0:
            return laid_out_like(scores, self.mean(scores, costs)[1])
        rows, table = self._inputs(scores, costs)
        conjugate, exact, tie_broken = self._read(Solved.probabilities, rows, table)
        mean = self._with_derivatives(rows, table, conjugate, exact)[1]
        return laid_out_like(scores, mean + (tie_broken - exact))

    def logits(self, scores: SameArray, costs: SameArray = None) -> SameArray:
        """Return the logarithms of `probabilities`, or on the cube their log odds, as constants.

        This is for Shannon's entropy and a strength above 0.
        """
        return laid_out_like(scores, self._read(Solved.logits, *self._inputs(scores, costs))[0])

    def decide(self, scores: SameArray, costs: SameArray = None) -> SameArray:
        """Return the heaviest decision of each row's mixture."""
        rows, table = self._inputs(scores, costs)
        decisions = self._run(_link, table, rows) or self._read(Solved.heaviest, rows, table)
        return laid_out_like(scores, decisions[0])

    def weighted_decision(self, scores: Array, costs: SameArray = None) -> tuple[Array, ...]:
        """Return the heaviest decision, and its weight in the mixture."""
        return self._read(Solved.weighted_decision, *self._inputs(scores, costs))

    def mixture(self, scores: Array, costs: SameArray = None) -> tuple[Array, ...]:
        """Return an optimal mixture as (decisions, weights), heaviest first along axis 1."""
        return self._read(Solved.mixture, *self._inputs(scores, costs))

    def sample(self, scores: Array, draws: Array, costs: SameArray = None) -> Array:
        """Return a random decision of an optimal mixture; see `Solver.draw`."""
        rows, table = self._inputs(scores, costs)
        return self._read(Solved.draw, self.solver.scores_for_draw(rows, draws), table, draws)[0]

    def solution(self, scores: Array, costs: SameArray = None) -> tuple[Array, ...]:
        """Return the conjugate, the mean, the decision and the duality gap, from one search."""
        scores, table = self._inputs(scores, costs)
        conjugate, mean, decision, gap = self._read(Solved.solution, scores, table)
        return *self._with_derivatives(scores, table, conjugate, mean), decision, gap

    def hvp(self, scores: SameArray, vector: SameArray, costs: SameArray = None) -> SameArray:
        """Multiply each of (rows, size) vectors by the mean's Jacobian."""
        rows, table = self._inputs(scores, costs)
        return self.scaled(self._hvp(table, rows, self._mean(rows, costs)[1], vector))

    def _rows(self, scores: Array) -> Array:
        return self.problem.task._read_masks(self.scaled(read_scores(to_rows(scores))))

    def _inputs(self, scores: Array, costs: SameArray) -> tuple[Array, Array]:
        """Return rows of scores, and their table; see `Problem.table`."""
        rows = self._rows(scores)
        if costs is None:
            return rows, self.problem.table(rows)
        # Where bad costs could not raise, their spread is NaN.
        table, spread = read_row_costs(costs)
        return fill_rare_rows(namespace(rows).isnan(spread), np.nan, rows), table

    def _mean(self, rows: Array, costs: SameArray) -> tuple[Array, Array]:
        table = self.problem.table(rows) if costs is None else read_row_costs(costs).table
        return self._with_derivatives(rows, table, *self._exact_mean(rows, table))

    def _exact_mean(self, scores: SameArray, table: SameArray) -> tuple[SameArray, ...]:
        return self._read(Solved.conjugate_and_mean, scores, table)

    def _search(self, scores: SameArray, table: SameArray) -> tuple[SameArray, ...]:
        """Return the centred scores, a mask of the rows without a solution, and what is found."""
        return self._run(_search, table, scores)

    def _read(self, reader: Reader, scores: Array, table: Array, *more: Array) -> tuple[Array, ...]:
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
        face = self._read(Solved.face, scores, table)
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


def centre(solver: Solver, scores: SameArray) -> tuple[SameArray, SameArray]:
    """Subtract the origin, and put zeros in the rows that have no solution, which it marks."""
    domain = solver.problem.domain
    origin = domain.origin(scores)
    invalid = ~domain.has_loss(scores, origin)
    if backend_of(scores).static_shapes:
        # XLA would fuse a product that made the scores with this subtraction. The top score would
        # then not come out as exactly 0, which solvers rely on.
        scores = namespace(scores).where(scores == origin, origin, scores)
    return fill_rare_rows(invalid, 0.0, scores - origin), invalid


def _search(solver: Solver, scores: SameArray) -> tuple[SameArray, ...]:
    scores, invalid = centre(solver, scores)
    return scores, invalid, *solver.search(scores)


def _link(solver: Solver, scores: Array) -> tuple[Array, ...]:
    scores, invalid = centre(solver, scores)
    decision = solver.link(scores)
    return () if decision is None else (fill_rare_rows(invalid, NO_DECISION, decision),)


class Solved(NamedTuple):
    """The result of a search. Each method without an underscore is a `Reader`."""

    solver: Solver
    scores: Array
    invalid: Array
    found: Found

    def conjugate_and_mean(self) -> tuple[Array, ...]:
        return self._floats(*self.solver.evaluate(self.scores, self.found))

    def probabilities(self) -> tuple[SameArray, ...]:
        solver, scores, _, found = self
        conjugate, mean = solver.evaluate(scores, found)
        return self._floats(conjugate, mean, solver.break_ties(scores, found, mean))

    def logits(self) -> tuple[SameArray, ...]:
        return self._floats(self.solver.logits(self.scores, self.found))

    def heaviest(self) -> tuple[Array, ...]:
        return self._decisions(self.solver.heaviest(self.scores, self.found))

    def weighted_decision(self) -> tuple[Array, ...]:
        return self.heaviest() + self._floats(self.solver.heaviest_weight(self.scores, self.found))

    def draw(self, draws: Array) -> tuple[Array, ...]:
        return self._decisions(self.solver.draw(self.scores, self.found, draws))

    def mixture(self) -> tuple[Array, ...]:
        decisions, weights = self.solver.support(self.scores, self.found)
        return self._decisions(decisions) + self._floats(weights)

    def solution(self) -> tuple[Array, ...]:
        solver, scores, _, found = self
        task, (conjugate, mean) = solver.problem.task, solver.evaluate(scores, found)
        gap = solver.mixture_risk(scores, found, mean) - task.risk(task.best_decision(mean), mean)
        return self._floats(conjugate, mean) + self.heaviest() + self._floats(at_least(gap, 0.0))

    def face(self) -> tuple[Array, ...]:
        solver, scores, _, found = self
        return solver.face(scores, found, solver.evaluate(scores, found)[1])

    def _floats(self, *results: Array) -> tuple[Array, ...]:
        """Give results the scores' type, and NaN in the rows that have no solution."""
        return tuple(
            fill_rare_rows(self.invalid, np.nan, cast(it, self.scores.dtype)) for it in results
        )

    def _decisions(self, decisions: Array) -> tuple[Array, ...]:
        return (fill_rare_rows(self.invalid, NO_DECISION, decisions),)


@dataclass(frozen=True)
class _Reading:
    """A reader as a step, whose arrays are its `own` arguments and then those of `_search`."""

    reader: Reader
    own: int

    def __call__(self, solver: Solver, *arrays: Array) -> tuple[Array, ...]:
        scores, invalid, *found = arrays[self.own :]
        solved = Solved(solver, scores, invalid, solver.found_type(*found))
        return self.reader(solved, *arrays[: self.own])
