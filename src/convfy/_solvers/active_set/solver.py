"""Any task, by an active-set method: fully corrective Frank-Wolfe with Newton steps.

    min over weights of  base(scores + scale * sum(weights * loss encodings))
                         + scale * sum(weights * decision offsets)

The task's best decision is the linear minimisation oracle. Each step asks it for one candidate, and
takes a Newton step on the weights of the support and that candidate. The duality gap is at most the
highest risk in the support less the least of all, which certifies the result.
"""

from functools import partial
from typing import NamedTuple

from convfy._arrays import (
    argmax,
    argsort_descending,
    backend_of,
    cast,
    dot,
    fill_rows,
    namespace,
    pad_slots,
    pick,
    row_max,
    widen,
)
from convfy._arrays.types import Array, SameArray
from convfy._problem import Problem
from convfy._solvers import limits
from convfy._solvers.active_set.newton_step import Iterate, first_iterate, newton_step
from convfy._solvers.active_set.ties import break_ties
from convfy._solvers.base import Solver, heaviest_first
from convfy._solvers.slots import (
    capacities,
    combine,
    encode,
    max_slots,
    rows_at_once,
    rows_per_step,
    tolerances_for,
)
from convfy.tasks import NO_DECISION


class Mixture(NamedTuple):
    """Decisions in slots along axis 1, in no order. A free slot has the weight 0."""

    decisions: Array
    weights: Array


def ties_with_heaviest(problem: Problem, weights: Array) -> Array:
    """Return a mask of the weights that a search cannot tell from each row's largest."""
    return (weights >= row_max(weights) * (1 - tolerances_for(problem, weights).tie)) & (
        weights > 0
    )


class GeneralSolver(Solver):
    """Works in the most precise float type that the device has.

    It stops when every decision of the support is within the tolerance of the best, which
    bounds the duality gap. A row that gets no further raises, or is NaN under JAX.
    """

    found_type = Mixture

    def search(self, scores: Array) -> Mixture:
        problem, backend = self.problem, backend_of(scores)
        xp, scores = backend.xp, widen(scores)
        tolerance = tolerances_for(problem, scores).gap
        most = max_slots(problem)
        step_limit = limits.max_steps(most)

        def is_active(state: Iterate) -> Array:
            has_room = xp.any(state.weights == 0, axis=1) | (state.weights.shape[1] == most)
            return (state.gap > tolerance) & (state.steps < step_limit) & has_room

        state = first_iterate(problem, scores)
        first = state.decisions
        for slots in capacities(problem, scores):
            state = state._replace(
                decisions=pad_slots(state.decisions, slots, first),
                weights=pad_slots(state.weights, slots),
            )
            step = partial(newton_step, problem)
            state = backend.iterate(step, state, is_active, rows_per_step(problem, slots, scores))
            if not backend.static_shapes and xp.all(state.gap <= tolerance):
                break
        failed = ~(state.gap <= tolerance)
        if not backend.static_shapes and xp.any(failed):
            worst = float(xp.max(state.gap[failed]))
            raise limits.not_converged(int(xp.sum(failed)), worst, problem.strength)
        return Mixture(state.decisions, fill_rows(failed, xp.nan, state.weights))

    def shift(self, scores: Array, found: Mixture) -> tuple[Array, Array | float]:
        decisions, weights = found
        columns, offsets = self._average(decisions, weights)
        strength = self.problem.strength
        return widen(scores) + strength * columns, strength * offsets

    def mixture_risk(self, scores: Array, found: Mixture, mean: Array) -> Array:
        columns, offsets = self._average(*found)
        return self.problem.spread * (dot(columns, mean) + offsets)

    def _average(self, decisions: Array, weights: Array) -> tuple[Array, Array]:
        """Return the mixture's average loss encoding and offset."""
        # A few slots at a time: one row with a large support must not cost every row its memory.
        static = backend_of(weights).static_shapes
        rows, slots = weights.shape
        block = slots if static else rows_at_once(self.problem, max(rows, 1))
        column: SameArray = 0.0
        offset: SameArray = 0.0
        for start in range(0, slots, block):
            part = weights[:, start : start + block]
            columns, offsets = encode(self.problem, decisions[:, start : start + block], weights)
            column, offset = column + combine(part, columns), offset + dot(part, offsets)
        return column, offset

    def _precedence(self, found: Mixture) -> Array:
        """Return a number for each slot that is larger the earlier the slot is listed."""
        decisions, weights = found
        xp = namespace(weights)
        # Weights that differ by less than the solver can resolve tie, and the lower index wins.
        ties = ties_with_heaviest(self.problem, weights)
        rank = cast(decisions, weights.dtype) if decisions.ndim == 2 else xp.zeros_like(weights)
        return xp.where(ties, 2 + 1 / (1 + rank), weights)

    def heaviest(self, scores: Array, found: Mixture) -> Array:
        decision = pick(found.decisions, argmax(self._precedence(found)))
        return fill_rows(namespace(scores).isnan(found.weights[:, 0]), NO_DECISION, decision)

    def support(self, scores: Array, found: Mixture) -> tuple[Array, Array]:
        decisions, weights = heaviest_first(*found, argsort_descending(self._precedence(found)))
        return fill_rows(namespace(weights).isnan(weights), NO_DECISION, decisions), weights

    def break_ties(self, scores: Array, found: Mixture, mean: Array) -> Array:
        return break_ties(self.problem, scores, mean, *found, self._precedence(found))
