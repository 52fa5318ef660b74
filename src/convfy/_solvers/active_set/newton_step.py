"""One step of the general solver: Newton's method on the support, and one decision more.

The rows advance together, each with a fixed number of slots for decisions; a slot is free while
its weight is 0. Loss encodings are divided by the spread. `kernels/dense_rows.py` follows this.
"""

from functools import partial
from typing import NamedTuple

from convfy._core.arrays import (
    at_least,
    at_most,
    cast,
    dot,
    fill_rows,
    matmul,
    one_hot,
    pick,
    positions,
    solve_positive,
)
from convfy._core.backends import Array, backend_of, namespace
from convfy._core.problem import Problem
from convfy._solvers.active_set import limits as newton_limits


class Iterate(NamedTuple):
    table: Array
    start: Array
    """The scores, shifted by `first`."""
    first: Array
    """The first decision's loss encoding. Steps from it keep what all share out of the sums."""
    decisions: Array
    weights: Array
    gap: Array
    """The worst risk in the support less the best of all, before the last step."""
    blocked: Array
    """Whether the last step, in a row that has stalled, ended by dropping a decision."""
    steps: Array


def encode(problem: Problem, decisions: Array, like: Array) -> tuple[Array, Array]:
    """Return the loss encodings and offsets of decisions, in spreads and in the type of `like`."""
    task, size = problem.task, problem.size
    columns = cast(task.loss_encoding(decisions, size), like.dtype) / problem.spread
    offsets = namespace(like).zeros_like(columns[..., 0]) + task.decision_offset(decisions, size)
    return columns, cast(offsets, like.dtype) / problem.spread


def combine(weights: Array, columns: Array) -> Array:
    """Return each row's weighted sum of its slots."""
    return matmul(weights[:, None, :], columns)[:, 0]


def tolerances(problem: Problem, like: Array) -> newton_limits.Tolerances:
    """Return the tolerances for the float type of `like`."""
    return newton_limits.tolerances(problem.strength, float(namespace(like).finfo(like.dtype).eps))


def newton_step(problem: Problem, state: Iterate) -> Iterate:
    """Measure each row's gap, and move its weights if the gap is open."""
    problem = problem.for_rows(state.table)
    scores, decisions, weights = state.start, state.decisions, state.weights
    xp = namespace(scores)
    limits = tolerances(problem, scores)
    tolerance, noise = limits.gap, limits.noise
    columns, offsets = encode(problem, decisions, scores)
    shifted = scores + problem.strength * combine(weights, columns - state.first[:, None])
    shifted = shifted - problem.domain.origin(shifted)
    value, mean = problem.conjugate(shifted)

    # The best decision takes a free slot, and everything is measured from the heaviest one.
    used = weights > 0
    newcomer = one_hot(xp.argmin(weights, axis=1), weights.shape[1]) & ~used
    best = problem.task.best_decision(mean)
    best_column, best_offset = encode(problem, best, scores)
    anchor = xp.argmax(weights, axis=1)
    anchor_column, anchor_offset = pick(columns, anchor), pick(offsets, anchor)
    edges = fill_rows(newcomer, best_column[:, None], columns) - anchor_column[:, None]
    edge_offsets = xp.where(newcomer, best_offset[:, None], offsets) - anchor_offset[:, None]
    risks = matmul(edges, mean[:, :, None])[..., 0] + edge_offsets
    best_risk = dot(best_column - anchor_column, mean) + best_offset - anchor_offset
    highest = xp.max(xp.where(used, risks, -xp.inf), axis=1)
    lowest = xp.min(xp.where(used, risks, xp.inf), axis=1)
    gap = highest - xp.minimum(best_risk, lowest)

    is_anchor = one_hot(anchor, weights.shape[1])
    support_solved = highest - lowest <= at_least(
        newton_limits.ENTER_LATE_RATIO * (lowest - best_risk), noise
    )
    stalled = state.steps >= newton_limits.PATIENCE
    blurred = fill_rows(
        stalled & (state.steps % 2 == 1), problem.conjugate(shifted / newton_limits.BLUR)[1], mean
    )
    direction = _direction(
        problem.strength
        * matmul(problem.base_hvp(blurred[:, None], edges), xp.matrix_transpose(edges)),
        risks,
        free=used & ~is_anchor,
        newcomer=newcomer & (lowest - best_risk > noise)[:, None],
        support_solved=support_solved,
        blocked=state.blocked,
        limits=limits,
    )
    direction = fill_rows(~(gap > tolerance), 0.0, direction)
    direction = xp.where(is_anchor, -xp.sum(direction, axis=1, keepdims=True), direction)

    room = xp.where(direction < 0, weights / xp.where(direction < 0, -direction, 1.0), xp.inf)
    limit = xp.min(room, axis=1)
    slope = dot(direction, risks)
    reduced_slope = xp.where(
        stalled, newton_limits.EXACT_SLOPE_REDUCTION * slope, newton_limits.SLOPE_REDUCTION * slope
    )
    length = _line_search(
        problem,
        Line(
            start=shifted,
            shift=combine(direction, edges),
            offset=dot(direction, edge_offsets),
            value=value,
            slope=slope,
            flat_slope=noise * xp.sum(at_least(direction, 0.0), axis=1) - reduced_slope,
            limit=limit,
            length=at_most(limit, 1.0),
            low=xp.zeros_like(limit),
            high=xp.full_like(limit, xp.inf),
            trials_left=xp.where(
                gap > tolerance, newton_limits.MAX_TRIALS, xp.zeros_like(state.steps)
            ),
        ),
    )[:, None]
    weights = xp.where(room <= length, 0.0, at_least(weights + length * direction, 0.0))
    return Iterate(
        state.table,
        state.start,
        state.first,
        fill_rows(newcomer, best[:, None], decisions),
        weights / xp.sum(weights, axis=1, keepdims=True),
        gap,
        (length[:, 0] >= limit) & stalled,
        state.steps + 1,
    )


def _direction(
    hessian: Array,
    risks: Array,
    *,
    free: Array,
    newcomer: Array,
    support_solved: Array,
    blocked: Array,
    limits: newton_limits.Tolerances,
) -> Array:
    """Return Newton's change of the `free` slots' weights, and of the newcomer's if it may join."""
    xp = namespace(risks)
    free, newcomer = cast(free, risks.dtype), cast(newcomer, risks.dtype)
    identity = cast(one_hot(positions(risks.shape[1], risks), risks.shape[1]), risks.dtype)
    system = hessian * free[:, :, None] * free[:, None, :]
    system = system + identity * (limits.gap * free + (1 - free))[:, :, None]
    coupling = combine(newcomer, hessian)
    solved = solve_positive(system, xp.stack([risks * free, coupling * free], axis=-1))
    without, response = -solved[..., 0], solved[..., 1]
    pivot = at_least(dot(coupling, newcomer - response), 0.0) + limits.gap
    joining = -(dot(risks, newcomer) + dot(coupling, without)) / pivot
    # Joining right after a drop lets two decisions push each other out in ever smaller steps.
    early = (pivot > limits.pivot) & ~blocked
    joining = xp.where(early | support_solved, at_least(joining, 0.0), 0.0)
    return without + joining[:, None] * (newcomer - response)


class Line(NamedTuple):
    """A search along `start + strength * length * shift`. Slopes leave out the strength."""

    start: Array
    shift: Array
    offset: Array
    value: Array
    slope: Array
    flat_slope: Array
    limit: Array
    length: Array
    low: Array
    high: Array
    trials_left: Array


def _line_search(problem: Problem, line: Line) -> Array:
    """Return a step length that meets the strong Wolfe conditions, or ends at the limit."""
    backend, rows = backend_of(line.start), max(line.start.shape[0], 1)
    return backend.iterate(partial(_try, problem), line, lambda it: it.trials_left > 0, rows).length


def _try(problem: Problem, line: Line) -> Line:
    xp = namespace(line.start)
    distance = problem.strength * line.length
    value, mean = problem.conjugate(line.start + distance[:, None] * line.shift)
    slope = dot(mean, line.shift) + line.offset
    rounding = tolerances(problem, mean).noise * (1 + xp.abs(line.value))
    change = value + distance * line.offset - line.value
    fell = change <= newton_limits.SUFFICIENT_DECREASE * distance * line.slope + rounding
    flat = xp.abs(slope) <= line.flat_slope
    short = fell & (slope < 0)
    accepted = (fell & flat) | (short & (line.length >= line.limit))
    low, high = xp.where(short, line.length, line.low), xp.where(short, line.high, line.length)
    longer = xp.minimum(newton_limits.GROWTH * line.length, line.limit)
    length = xp.where(high < xp.inf, (low + high) / 2, longer)
    return line._replace(
        length=xp.where(accepted, line.length, xp.where(line.trials_left > 1, length, low)),
        low=low,
        high=high,
        trials_left=xp.where(accepted, 0, line.trials_left - 1),
    )
