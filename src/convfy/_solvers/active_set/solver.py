"""The solver for any task: it needs only the task's encodings and its best decision."""

from functools import partial
from typing import Any

from convfy._core.arrays import cast, dot, fill_rows, pad_slots, widen
from convfy._core.backends import Array, backend_of, namespace
from convfy._solvers.active_set import limits as newton_limits
from convfy._solvers.active_set.newton_step import Iterate, combine, encode, newton_step, tolerances
from convfy._solvers.active_set.slots import capacities, most_slots, rows_at_once
from convfy._solvers.base import Solver, heaviest_first
from convfy.tasks import NO_DECISION


class GeneralSolver(Solver):
    """`search` finds (decisions, weights), in the most precise type that the device has.

    It stops when every decision of the support is within the tolerance of the best, which
    bounds the duality gap. A row that gets no further raises, or is NaN under JAX.
    """

    def search(self, scores: Array) -> tuple[Array, ...]:
        problem, backend = self.problem, backend_of(scores)
        xp, scores = backend.xp, widen(scores)
        tolerance = tolerances(problem, scores).gap
        most = most_slots(problem)
        step_limit = newton_limits.max_steps(most)

        def is_active(state: Iterate) -> Array:
            has_room = xp.any(state.weights == 0, axis=1) | (state.weights.shape[1] == most)
            return (state.gap > tolerance) & (state.steps < step_limit) & has_room

        first = problem.task.best_decision(problem.conjugate(scores)[1])
        ones = xp.ones_like(scores[:, 0])
        steps = xp.zeros_like(xp.argmax(scores, axis=1))
        column, _ = encode(problem, first, scores)
        start = scores + problem.strength * column
        start = start - problem.domain.origin(start)
        gap = ones * xp.inf
        table = problem.table(scores)
        state = Iterate(table, start, column, first[:, None], ones[:, None], gap, steps > 0, steps)
        for slots in capacities(problem, scores):
            state = state._replace(
                decisions=pad_slots(state.decisions, slots, first[:, None]),
                weights=pad_slots(state.weights, slots),
            )
            step = partial(newton_step, problem)
            state = backend.iterate(step, state, is_active, rows_at_once(problem, slots))
            if not backend.static_shapes and xp.all(state.gap <= tolerance):
                break
        failed = ~(state.gap <= tolerance)
        if not backend.static_shapes and xp.any(failed):
            worst = float(xp.max(state.gap[failed]))
            raise newton_limits.not_converged(int(xp.sum(failed)), worst, problem.strength)
        return state.decisions, fill_rows(failed, xp.nan, state.weights)

    def shift(self, scores: Array, found: Any) -> tuple[Array, Array]:
        decisions, weights = found
        columns, offsets = self._average(decisions, weights)
        strength = self.problem.strength
        return widen(scores) + strength * columns, strength * offsets

    def mixture_risk(self, scores: Array, found: Any, mean: Array) -> Array:
        columns, offsets = self._average(*found)
        return self.problem.spread * (dot(columns, mean) + offsets)

    def _average(self, decisions: Array, weights: Array) -> tuple[Array, Array]:
        """Return the mixture's average loss encoding and offset."""
        # A few slots at a time: one row with a large support must not cost every row its memory.
        static = backend_of(weights).static_shapes
        rows, slots = weights.shape
        block = slots if static else rows_at_once(self.problem, max(rows, 1))
        column: Array = 0.0
        offset: Array = 0.0
        for start in range(0, slots, block):
            part = weights[:, start : start + block]
            columns, offsets = encode(self.problem, decisions[:, start : start + block], weights)
            column, offset = column + combine(part, columns), offset + dot(part, offsets)
        return column, offset

    def support(self, scores: Array, found: Any) -> tuple[Array, Array]:
        decisions, weights = found
        xp = namespace(weights)
        # Weights that differ by less than the solver can resolve tie, and the lower index wins.
        resolution = 1024 * tolerances(self.problem, weights).gap
        heaviest = xp.max(weights, axis=1, keepdims=True)
        ties = (weights >= heaviest * (1 - min(resolution, 1e-4))) & (weights > 0)
        rank = cast(decisions, weights.dtype) if decisions.ndim == 2 else xp.zeros_like(weights)
        order = xp.argsort(xp.where(ties, -2 - 1 / (1 + rank), -weights), axis=1, stable=True)
        decisions, weights = heaviest_first(decisions, weights, order)
        return fill_rows(xp.isnan(weights), NO_DECISION, decisions), weights
