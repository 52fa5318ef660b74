"""The Hessian of any task, from the optimal face: the decisions that can carry weight.

With S the base Hessian and D the differences between those decisions' loss encodings, the Hessian
is S - S D (D' S D)^+ D' S. One sparse mixture can miss some of the decisions, as at tied scores,
so the task's best decision is probed for more.
"""

from functools import partial
from typing import NamedTuple

from convfy._arrays import (
    backend_of,
    cast,
    dot,
    fill_rows,
    matmul,
    namespace,
    one_hot,
    pad_slots,
    pick,
    positions,
    solve_positive,
)
from convfy._arrays.types import Array
from convfy._problem import Problem
from convfy._solvers.slots import (
    capacities,
    combine,
    encode,
    gram,
    inner_products,
    rows_at_once,
    tolerances_for,
)


class _Basis(NamedTuple):
    table: Array
    mean: Array
    decisions: Array
    weights: Array
    """The mixture, heaviest first."""
    vectors: Array
    """The differences found so far, orthonormal under S; a free slot holds zeros."""
    tried: Array
    finished: Array


def face_basis(problem: Problem, decisions: Array, weights: Array, mean: Array) -> Array:
    """Return a basis of D that is orthonormal under S, as (rows, slots, size)."""
    backend = backend_of(mean)
    xp = backend.xp
    tried = xp.zeros_like(xp.argmax(weights, axis=1))
    blank = xp.zeros_like(mean[:, None])
    basis = _Basis(problem.table(mean), mean, decisions, weights, blank, tried, tried > 0)
    for slots in capacities(problem, mean):
        basis = backend.iterate(
            partial(_extend, problem),
            basis._replace(vectors=pad_slots(basis.vectors, slots)),
            lambda it: ~it.finished & (it.tried < it.vectors.shape[1]),
            rows_at_once(problem, slots),
        )
        if not backend.static_shapes and xp.all(basis.finished):
            break
    return basis.vectors


def face_hvp(problem: Problem, basis: Array, mean: Array, vector: Array) -> Array:
    """Multiply `vector` by the Hessian. This stays right when `mean` is differentiated."""
    xp = namespace(mean)
    curved = problem.base_hvp(mean[:, None], basis)
    identity = one_hot(positions(basis.shape[1], basis), basis.shape[1])
    free = xp.all(basis == 0, axis=-1, keepdims=True)
    system = gram(curved, basis) + cast(identity & free, basis.dtype)
    along = solve_positive(system, matmul(curved, vector[:, :, None]))[..., 0]
    return problem.base_hvp(mean, vector - combine(along, basis))


def _extend(problem: Problem, basis: _Basis) -> _Basis:
    """Add the mixture's next decision, or a probed one, to the basis by Gram-Schmidt."""
    xp, mean, problem = namespace(basis.mean), basis.mean, problem.for_rows(basis.table)
    anchor = encode(problem, basis.decisions[:, 0], mean)
    slot = basis.tried + 1
    in_mixture = slot < xp.sum(basis.weights > 0, axis=1)
    listed, _ = encode(problem, pick(basis.decisions, xp.where(in_mixture, slot, 0)), mean)
    probed, is_tied = _probe(problem, basis, *anchor)
    edge = fill_rows(in_mixture, listed, probed) - anchor[0]

    residual = _orthogonal(problem, basis, _orthogonal(problem, basis, edge))
    energy = dot(residual, problem.base_hvp(mean, residual))
    # What rounding leaves of a difference that is already in the span is far smaller than this.
    epsilon, full = float(xp.finfo(mean.dtype).eps), dot(edge, problem.base_hvp(mean, edge))
    is_new = (energy > 100 * epsilon * full) & (energy > epsilon**2) & (in_mixture | is_tied)
    unit = fill_rows(~is_new, 0.0, residual / xp.sqrt(xp.where(is_new, energy, 1.0))[:, None])
    vectors = fill_rows(one_hot(basis.tried, basis.vectors.shape[1]), unit[:, None], basis.vectors)
    return basis._replace(vectors=vectors, tried=slot, finished=~in_mixture & ~is_new)


def _orthogonal(problem: Problem, basis: _Basis, vector: Array) -> Array:
    along = inner_products(basis.vectors, problem.base_hvp(basis.mean, vector))
    return vector - combine(along, basis.vectors)


def _probe(problem: Problem, basis: _Basis, column: Array, offset: Array) -> tuple[Array, Array]:
    """Nudge the mean both ways without breaking the known ties, and see which decisions win.

    If the face has another direction, a tied decision wins on each side.
    """
    xp, mean = namespace(basis.mean), basis.mean
    tolerance = tolerances_for(problem, mean).gap
    # Any direction without a pattern will do, and a fixed one keeps the result repeatable.
    index = cast(positions(problem.size, mean) + 1, mean.dtype)
    generic = xp.sin(index * (index + cast(basis.tried[:, None], mean.dtype)))
    nudge = problem.base_hvp(mean, _orthogonal(problem, basis, generic))
    # The geometric mean of a tie's difference in risks, and of one that is clearly no tie.
    nudge = tolerance**0.5 * xp.clip(nudge, -1.0, 1.0)
    is_tied = ~basis.finished
    for signed in (nudge, -nudge):
        winner, winner_offset = encode(problem, problem.task.best_decision(mean + signed), mean)
        behind = dot(winner - column, mean) + winner_offset - offset
        is_tied = is_tied & (behind <= 2 * tolerance) & (dot(winner - column, signed) < -tolerance)
    return winner, is_tied
