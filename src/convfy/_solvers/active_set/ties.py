"""Breaking the ties of any task's mean, from its mixture and its best decision. See `ties`."""

from functools import partial
from typing import Any, NamedTuple

from convfy._core.arrays import (
    at_least,
    cast,
    dot,
    fill_rows,
    matmul,
    one_hot,
    positions,
    solve_positive,
)
from convfy._core.backends import Array, backend_of, namespace
from convfy._core.problem import Problem
from convfy._solvers.active_set.newton_step import combine, encode
from convfy._solvers.active_set.slots import rows_at_once
from convfy._solvers.ties import lead_share, moved, overtake, response

# Only a decision that is nowhere the single best one, such as an average of others, uses them all.
_MOST_CORRECTIONS = 64
# A short step past one boundary seldom crosses another. Steps shrink, to fit a narrow region too.
_FIRST_SHARE, _SHRINKAGE = 1 / 8, 0.9


class _Mixture(NamedTuple):
    table: Array
    mean: Array
    decisions: Array
    weights: Array
    is_tied: Array


class _Correction(NamedTuple):
    table: Array
    exact: Array
    mean: Array
    decision: Array
    tries_left: Array


def break_ties(
    problem: Problem, mean: Array, decisions: Array, weights: Array, nudge: float, dtype: Any
) -> Array:
    """Return means that, rounded to `dtype`, have `decisions[:, 0]` as their Bayes decision."""
    backend, table = backend_of(mean), problem.table(mean)
    count = backend.xp.sum(weights > 0, axis=1)
    ahead = backend.iterate(
        partial(_lead_the_support, problem, nudge),
        _Mixture(table, mean, decisions, weights, count > 1),
        lambda state: state.is_tied,
        rows_at_once(problem, weights.shape[1]),
    ).mean
    return backend.iterate(
        partial(_lead_the_best_rival, problem, nudge, dtype),
        _Correction(table, mean, ahead, decisions[:, 0], 0 * count + _MOST_CORRECTIONS),
        lambda state: state.tries_left > 0,
        rows_at_once(problem, 1),
    ).mean


def _lead_the_support(problem: Problem, nudge: float, state: _Mixture) -> _Mixture:
    """Do what `overtake` does for all rivals in the mixture at once, by one linear solve."""
    xp, mean, weights = namespace(state.mean), state.mean, state.weights
    columns, offsets = encode(problem.for_rows(state.table), state.decisions, mean)
    is_rival = cast(weights[:, 1:] > 0, mean.dtype)
    edges = (columns[:, 1:] - columns[:, :1]) * is_rival[..., None]
    leads = (dot(edges, mean[:, None]) + offsets[:, 1:] - offsets[:, :1]) * is_rival
    directions = response(problem.domain, mean[:, None], edges)
    gram = matmul(directions, xp.matrix_transpose(edges))
    # A free slot, or a rival that differs only where the mean is 0, must not make it singular.
    squares = dot(directions, edges)
    ridge = xp.where(squares > 0, 16 * float(xp.finfo(mean.dtype).eps) * squares, 1.0)
    identity = one_hot(positions(edges.shape[1], edges), edges.shape[1])
    is_rival = xp.where(squares > 0, is_rival, 0.0)
    shares = lead_share(weights[:, :1], weights[:, 1:]) * is_rival
    goals = xp.stack([leads, shares, is_rival], axis=-1)
    steps = solve_positive(gram + xp.where(identity, ridge[..., None], 0.0), goals)
    lengths = xp.sqrt(at_least(xp.sum(steps * goals, axis=1)[:, 1:], 0.0))
    # The step to equal leads sets the unit, so that the shares keep their order between rows.
    unit = xp.max(lengths, axis=1, keepdims=True)
    forward = steps[..., 1] / xp.where(unit > 0, unit, 1.0)
    # The first step removes what the solver left of the gap, which in float32 is about the nudge.
    mean = moved(mean, _within(nudge, combine(nudge * forward - steps[..., 0], directions)))
    return state._replace(mean=mean, is_tied=xp.zeros_like(state.is_tied))


def _lead_the_best_rival(
    problem: Problem, nudge: float, dtype: Any, state: _Correction
) -> _Correction:
    """Reflect the mean in its boundary with a tied decision that the mixture left out."""
    xp, problem = namespace(state.mean), problem.for_rows(state.table)
    mean = cast(cast(state.mean, dtype), state.mean.dtype)
    column, offset = encode(problem, state.decision, mean)
    rival, rival_offset = encode(problem, problem.task.best_decision(mean), mean)
    edge = rival - column
    lead = dot(edge, mean) + rival_offset - offset
    share = _FIRST_SHARE * _SHRINKAGE ** cast(_MOST_CORRECTIONS - state.tries_left, mean.dtype)
    change = overtake(problem.domain, mean, edge, 2 * lead, share, nudge) - state.exact
    is_behind = xp.any(edge != 0, axis=1)
    return state._replace(
        mean=fill_rows(is_behind, state.exact + _within(nudge, change), state.mean),
        tries_left=xp.where(is_behind, state.tries_left - 1, 0),
    )


def _within(nudge: float, change: Array) -> Array:
    """Shorten each row of `change` until no entry is larger than `nudge`."""
    xp = namespace(change)
    return change * (nudge / at_least(xp.max(xp.abs(change), axis=1, keepdims=True), nudge))
