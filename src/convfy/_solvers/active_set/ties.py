"""Breaking the ties of any task's mean, from its mixture and its best decision. See `ties`."""

from functools import partial
from typing import Any, NamedTuple

from convfy._arrays import (
    argmax,
    at_least,
    backend_of,
    cast,
    dot,
    fill_rows,
    namespace,
    one_hot,
    pick,
    positions,
    row_max,
    solve_positive,
    take,
    top_k_indices,
)
from convfy._arrays.types import Array
from convfy._problem import Problem
from convfy._solvers.slots import capacities, combine, encode, gram, rows_per_step
from convfy._solvers.ties import (
    least_divergence_direction,
    margin_share,
    move_past_boundary,
    moved,
    nudge_for,
)

# Only a decision that is never the single best, such as an average of others, reaches this limit.
_MAX_CORRECTIONS = 64
# A short step past one boundary seldom crosses another. Steps shrink, to fit a narrow region too.
_FIRST_SHARE, _SHRINKAGE = 1 / 8, 0.9


class _Mixture(NamedTuple):
    table: Array
    mean: Array
    decisions: Array
    weights: Array
    precedence: Array
    rivals: Array
    """How many decisions of the mixture the first has yet to get ahead of."""


class _Correction(NamedTuple):
    table: Array
    exact: Array
    mean: Array
    decision: Array
    tries_left: Array


def break_ties(
    problem: Problem,
    scores: Array,
    mean: Array,
    decisions: Array,
    weights: Array,
    precedence: Array,
) -> Array:
    """Return means whose Bayes decision is that of the slot with the highest `precedence`.

    That still holds when they are rounded to the type of `scores`.
    """
    backend, table, nudge = backend_of(mean), problem.table(mean), nudge_for(scores)
    count = backend.xp.sum(weights > 0, axis=1)
    state = _Mixture(table, mean, decisions, weights, precedence, count - 1)
    for slots in capacities(problem, mean):
        slots = min(slots, weights.shape[1])
        step = partial(_lead_the_support, problem, nudge, slots)
        state = backend.iterate(
            step, state, partial(_has_rivals_within, slots), rows_per_step(problem, slots, mean)
        )
        if slots == weights.shape[1]:
            break
    chosen = pick(decisions, argmax(precedence))
    return backend.iterate(
        partial(_lead_the_best_rival, problem, nudge, scores.dtype),
        _Correction(table, mean, state.mean, chosen, 0 * count + _MAX_CORRECTIONS),
        lambda state: state.tries_left > 0,
        rows_per_step(problem, 1, mean),
    ).mean


def _has_rivals_within(slots: int, state: _Mixture) -> Array:
    return (state.rivals > 0) & (state.rivals < slots)


def _lead_the_support(problem: Problem, nudge: float, slots: int, state: _Mixture) -> _Mixture:
    """Do what `move_past_boundary` does, for all rivals in the mixture by one linear solve."""
    xp, mean, order = namespace(state.mean), state.mean, top_k_indices(state.precedence, slots)
    weights = take(state.weights, order)
    columns, offsets = encode(problem.for_rows(state.table), take(state.decisions, order), mean)
    is_rival = cast(weights[:, 1:] > 0, mean.dtype)
    edges = (columns[:, 1:] - columns[:, :1]) * is_rival[..., None]
    leads = (dot(edges, mean[:, None]) + offsets[:, 1:] - offsets[:, :1]) * is_rival
    directions = least_divergence_direction(problem.domain, mean[:, None], edges)
    # A free slot, or a rival that differs only where the mean is 0, must not make it singular.
    squares = dot(directions, edges)
    ridge = xp.where(squares > 0, 16 * float(xp.finfo(mean.dtype).eps) * squares, 1.0)
    identity = one_hot(positions(edges.shape[1], edges), edges.shape[1])
    is_rival = xp.where(squares > 0, is_rival, 0.0)
    shares = margin_share(weights[:, :1], weights[:, 1:]) * is_rival
    goals = xp.stack([leads, shares, is_rival], axis=-1)
    system = gram(directions, edges) + xp.where(identity, ridge[..., None], 0.0)
    steps = solve_positive(system, goals)
    lengths = xp.sqrt(
        at_least(dot(xp.matrix_transpose(steps), xp.matrix_transpose(goals))[:, 1:], 0.0)
    )
    # The step to equal leads sets the unit, so that the shares keep their order between rows.
    unit = row_max(lengths)
    forward = steps[..., 1] / xp.where(unit > 0, unit, 1.0)
    # The first step removes what the solver left of the gap, which in float32 is about the nudge.
    mean = moved(mean, _within(nudge, combine(nudge * forward - steps[..., 0], directions)))
    return state._replace(mean=mean, rivals=xp.zeros_like(state.rivals))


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
    share = _FIRST_SHARE * _SHRINKAGE ** cast(_MAX_CORRECTIONS - state.tries_left, mean.dtype)
    change = move_past_boundary(problem.domain, mean, edge, 2 * lead, share, nudge) - state.exact
    # With a fused multiply-add, the difference of two equal encodings need not be 0.
    is_behind = xp.any(rival != column, axis=1)
    return state._replace(
        mean=fill_rows(is_behind, state.exact + _within(nudge, change), state.mean),
        tries_left=xp.where(is_behind, state.tries_left - 1, 0),
    )


def _within(nudge: float, change: Array) -> Array:
    """Shorten each row of `change` until no entry is larger than `nudge`."""
    xp = namespace(change)
    return change * (nudge / at_least(row_max(xp.abs(change)), nudge))
