"""One step of the active-set method: Newton's direction, a ratio test and a line search.

    gradient  risks of the support's decisions, less that of the heaviest (the anchor)
    Hessian   strength * D' S D

S is the Hessian of `base`, and the columns of D, the edges, are the loss encodings less the
anchor's, in units of the spread. The rows advance together, each with a fixed number of slots for
decisions. A slot is free while its weight is 0.
"""

from functools import partial
from typing import NamedTuple

from convfy._arrays import (
    argmax,
    as_integers,
    at_least,
    at_most,
    backend_of,
    cast,
    dot,
    fill_rows,
    namespace,
    one_hot,
    pick,
    positions,
    row_max,
    row_sum,
    solve_positive,
)
from convfy._arrays.types import Array
from convfy._problem import Problem
from convfy._solvers import limits
from convfy._solvers.slots import combine, encode, gram, inner_products, tolerances_for


class Iterate(NamedTuple):
    table: Array
    """The rows' own costs; see `Problem.table`."""
    start: Array
    """The scores, shifted by `first`."""
    first: Array
    """The first decision's loss encoding. Subtracting it from the others keeps sums small."""
    decisions: Array
    weights: Array
    value: Array
    mean: Array
    """The base conjugate and its gradient, at the scores that `weights` shift."""
    best: Array
    """A Bayes decision for the mean."""
    gap: Array
    """The worst risk in the support less the best of all."""
    blocked: Array
    """Whether the last step, in a row that has stalled, ended by dropping a decision."""
    steps: Array


def first_iterate(problem: Problem, scores: Array) -> Iterate:
    """Put all the weight on the Bayes decision for the scores without any shift."""
    xp = namespace(scores)
    decision = problem.task.best_decision(problem.conjugate(scores)[1])
    column, offset = encode(problem, decision, scores)
    start = scores + problem.strength * column
    start = start - problem.domain.origin(start)
    weights = xp.ones_like(scores[:, :1])
    steps = as_integers(xp.zeros_like(offset))
    measured = _measure(problem, start, column[:, None], offset[:, None], weights)
    table = problem.table(scores)
    return Iterate(table, start, column, decision[:, None], weights, *measured, steps > 0, steps)


def _shifted(problem: Problem, state: Iterate, columns: Array, weights: Array) -> Array:
    shifted = state.start + problem.strength * combine(weights, columns - state.first[:, None])
    return shifted - problem.domain.origin(shifted)


def _measure(
    problem: Problem, shifted: Array, columns: Array, offsets: Array, weights: Array
) -> tuple[Array, Array, Array, Array]:
    """Return the fields of `Iterate` from `value` to `gap`."""
    xp, (value, mean) = namespace(shifted), problem.conjugate(shifted)
    best = problem.task.best_decision(mean)
    best_column, best_offset = encode(problem, best, shifted)
    behind = inner_products(columns - best_column[:, None], mean) + (offsets - best_offset[:, None])
    # Rounding can put a decision of the support ahead of the best.
    behind = xp.where(weights > 0, behind, 0.0)
    gap = at_least(row_max(behind), 0.0) + at_least(row_max(-behind), 0.0)
    return value, mean, best, gap[:, 0]


def newton_step(problem: Problem, state: Iterate) -> Iterate:
    """Move the weights of rows whose gap is open, and measure the gap again."""
    problem, xp = problem.for_rows(state.table), namespace(state.start)
    weights, mean, tolerance = state.weights, state.mean, tolerances_for(problem, state.start)

    # The best decision takes a free slot, and everything is measured from the heaviest one.
    used, anchor = weights > 0, argmax(weights)
    newcomer = one_hot(argmax(-weights), weights.shape[1]) & ~used
    decisions = fill_rows(newcomer, state.best[:, None], state.decisions)
    columns, offsets = encode(problem, decisions, mean)
    shifted = _shifted(problem, state, columns, weights)
    edges = columns - pick(columns, anchor)[:, None]
    edge_offsets = offsets - pick(offsets, anchor)[:, None]
    risks = inner_products(edges, mean) + edge_offsets
    highest = row_max(xp.where(used, risks, -xp.inf))[:, 0]
    lowest = -row_max(xp.where(used, -risks, -xp.inf))[:, 0]
    # How much less risk the newcomer has than the best decision of the support.
    advantage = lowest + row_max(xp.where(newcomer, -risks, -xp.inf))[:, 0]

    is_anchor = one_hot(anchor, weights.shape[1])
    stalled = state.steps >= limits.PATIENCE
    blurred = fill_rows(
        stalled & (state.steps % 2 == 1), problem.conjugate(shifted / limits.BLUR)[1], mean
    )
    direction = _direction(
        problem.strength * gram(problem.base_hvp(blurred[:, None], edges), edges),
        risks,
        free=used & ~is_anchor,
        newcomer=newcomer & (advantage > tolerance.noise)[:, None],
        support_solved=highest - lowest
        <= at_least(limits.ENTER_LATE_RATIO * advantage, tolerance.noise),
        blocked=state.blocked,
        tolerance=tolerance,
    )
    is_open = state.gap > tolerance.gap
    direction = fill_rows(~is_open, 0.0, direction)
    direction = xp.where(is_anchor, -row_sum(direction), direction)

    room = xp.where(direction < 0, weights / xp.where(direction < 0, -direction, 1.0), xp.inf)
    limit = -row_max(-room)[:, 0]
    slope = dot(direction, risks)
    reduced_slope = xp.where(
        stalled, limits.EXACT_SLOPE_REDUCTION * slope, limits.SLOPE_REDUCTION * slope
    )
    length = _line_search(
        problem,
        Line(
            start=shifted,
            shift=combine(direction, edges),
            offset=dot(direction, edge_offsets),
            value=state.value,
            slope=slope,
            flat_slope=tolerance.noise * row_sum(at_least(direction, 0.0))[:, 0] - reduced_slope,
            limit=limit,
            length=at_most(limit, 1.0),
            low=xp.zeros_like(limit),
            high=xp.full_like(limit, xp.inf),
            trials_left=xp.where(is_open, limits.MAX_TRIALS, xp.zeros_like(state.steps)),
        ),
    )[:, None]
    weights = xp.where(room <= length, 0.0, at_least(weights + length * direction, 0.0))
    weights = weights / row_sum(weights)
    return Iterate(
        state.table,
        state.start,
        state.first,
        decisions,
        weights,
        *_measure(problem, _shifted(problem, state, columns, weights), columns, offsets, weights),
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
    tolerance: limits.Tolerances,
) -> Array:
    """Return Newton's change of the `free` slots' weights, and of the newcomer's if it may join."""
    xp = namespace(risks)
    free, newcomer = cast(free, risks.dtype), cast(newcomer, risks.dtype)
    identity = cast(one_hot(positions(risks.shape[1], risks), risks.shape[1]), risks.dtype)
    system = hessian * free[:, :, None] * free[:, None, :]
    system = system + identity * (tolerance.gap * free + (1 - free))[:, :, None]
    # Block elimination: `without` is the step of the support alone, `response` is how the support
    # gives way to a unit of the newcomer's weight, and `pivot` is the newcomer's Schur complement.
    coupling = combine(newcomer, hessian)
    solved = solve_positive(system, xp.stack([risks * free, coupling * free], axis=-1))
    without, response = -solved[..., 0], solved[..., 1]
    pivot = at_least(dot(coupling, newcomer - response), 0.0) + tolerance.gap
    joining = -(dot(risks, newcomer) + dot(coupling, without)) / pivot
    # If a decision could join right after another has left, the two could cycle.
    early = (pivot > tolerance.pivot) & ~blocked
    joining = xp.where(early | support_solved, at_least(joining, 0.0), 0.0)
    return without + joining[:, None] * (newcomer - response)


class Line(NamedTuple):
    """A line search on `start + strength * length * shift`. Slopes are divided by the strength."""

    start: Array
    shift: Array
    offset: Array
    value: Array
    slope: Array
    flat_slope: Array
    """The largest absolute slope that the curvature condition accepts."""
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
    rounding = tolerances_for(problem, mean).noise * (1 + xp.abs(line.value))
    change = value + distance * line.offset - line.value
    fell = change <= limits.SUFFICIENT_DECREASE * distance * line.slope + rounding
    flat = xp.abs(slope) <= line.flat_slope
    short = fell & (slope < 0)
    accepted = (fell & flat) | (short & (line.length >= line.limit))
    low, high = xp.where(short, line.length, line.low), xp.where(short, line.high, line.length)
    longer = xp.minimum(limits.GROWTH * line.length, line.limit)
    length = xp.where(high < xp.inf, (low + high) / 2, longer)
    return line._replace(
        length=xp.where(accepted, line.length, xp.where(line.trials_left > 1, length, low)),
        low=low,
        high=high,
        trials_left=xp.where(accepted, 0, line.trials_left - 1),
    )
