"""NDCG, by isotonic regression with the pool-adjacent-violators algorithm.

    min over mixtures of rankings of  base(scores - scale * E[discount of each item])

The expected discounts fill a permutahedron. Over that set, every symmetric and separable convex
function has the Euclidean minimiser. So for every entropy, the shifted scores in falling order are

    argmin over falling sequences z of  |z - (sorted scores - scale * discounts)|^2

The algorithm pools neighbours into blocks, and the mixture varies the order within each block.
"""

from typing import NamedTuple

from convfy._arrays import (
    argsort_descending,
    at_least,
    backend_of,
    cast,
    dot,
    namespace,
    positions,
    row_max,
    take,
    widen,
)
from convfy._arrays.scores import MASKED_BELOW
from convfy._arrays.types import Array
from convfy._problem import Problem
from convfy._solvers.base import Solver
from convfy._solvers.permutations import decompose, first_weight, items_at
from convfy._solvers.ties import nudge_for
from convfy.tasks import NDCG

_ROWS_AT_ONCE = 2**22  # a step needs no more memory than its rows, so any batch can go at once


class _Pooling(NamedTuple):
    values: Array
    starts: Array
    """Whether each place starts a block."""
    changed: Array


class Blocks(NamedTuple):
    order: Array
    """The items, best first."""
    starts: Array
    """Whether each place starts a block."""


class NDCGSolver(Solver):
    problem: Problem[NDCG]
    found_type = Blocks

    def discounts(self, like: Array) -> Array:
        return self.problem.task._discounts(positions(self.problem.size, like))

    def scale(self, scores: Array) -> Array:
        return self.problem.row_scale(widen(scores))[:, None]

    def search(self, scores: Array) -> Blocks:
        backend, order = backend_of(scores), argsort_descending(scores)
        values = widen(take(scores, order)) - self.scale(scores) * self.discounts(scores)
        starts = backend.xp.ones_like(order) > 0
        state = _Pooling(values, starts, starts[:, 0])
        return Blocks(
            order, backend.iterate(_pool, state, lambda it: it.changed, _ROWS_AT_ONCE).starts
        )

    def shift(self, scores: Array, found: Blocks) -> tuple[Array, Array | float]:
        order, starts = found
        values = widen(take(scores, order)) - self.scale(scores) * self.discounts(scores)
        return take(_block_means(values, starts), namespace(order).argsort(order, axis=-1)), 0.0

    def exposure(self, scores: Array, found: Blocks) -> Array:
        """Return each item's average discount under the mixture, best item first."""
        xp, (order, starts) = namespace(scores), found
        ranked, scale = widen(take(scores, order)), self.scale(scores)
        lead = xp.where(ranked == -xp.inf, 0.0, ranked - _block_means(ranked, starts))
        discounts = xp.broadcast_to(self.discounts(scores), ranked.shape)
        return _block_means(discounts, starts) + lead / xp.where(scale > 0, scale, 1.0)

    def link(self, scores: Array) -> Array:
        return argsort_descending(scores)

    def support(self, scores: Array, found: Blocks) -> tuple[Array, Array]:
        xp, order = namespace(scores), found.order
        places, weights = decompose(self.exposure(scores, found), self.discounts(scores))
        tail = order[:, None, places.shape[2] :]
        head = items_at(order, places)
        tail = xp.broadcast_to(tail, (*head.shape[:2], tail.shape[2]))
        return xp.concat([head, tail], axis=-1), weights

    def heaviest_weight(self, scores: Array, found: Blocks) -> Array:
        return first_weight(self.exposure(scores, found), self.discounts(scores))

    @property
    def draws_per_row(self) -> int:
        return 1 + self.problem.size

    def scores_for_draw(self, scores: Array, draws: Array) -> Array:
        # As the strength grows from 0, blocks only merge, and each item falls at the rate of its
        # block's average place. So an optimal mixture is: take the blocks at a uniform share of the
        # strength, and shuffle each. Dividing the scores by that share gives the same blocks.
        xp, scaled = namespace(scores), scores / (1 - draws[:, :1])
        # Nor does adding a constant change them, which keeps low scores from becoming masks.
        depth = row_max(xp.where(scaled == -xp.inf, -xp.inf, MASKED_BELOW / 2 - scaled))
        return scaled + at_least(depth, 0.0)

    def draw(self, scores: Array, found: Blocks, draws: Array) -> Array:
        xp = namespace(scores)
        blocks = xp.cumulative_sum(widen(found.starts), axis=1)
        return take(found.order, xp.argsort(blocks + draws[:, 1:] / 2, axis=-1, stable=False))

    def break_ties(self, scores: Array, found: Blocks, mean: Array) -> Array:
        xp = namespace(scores)
        places = cast(xp.argsort(found.order, axis=-1), mean.dtype)
        # Each place falls by a step that rounding keeps. In float32 a long list has too little
        # room for that, and its first places get what there is.
        nudge = nudge_for(scores)
        step = max(nudge / scores.shape[1], float(xp.finfo(scores.dtype).eps))
        room = nudge / at_least(xp.max(mean, axis=-1, keepdims=True), 0.01)
        return mean - xp.minimum(places * step, room) * mean

    def mixture_risk(self, scores: Array, found: Blocks, mean: Array) -> Array:
        return -dot(self.exposure(scores, found), take(mean, found.order))

    def face(self, scores: Array, found: Blocks, mean: Array) -> tuple[Array, ...]:
        return (*found, namespace(scores).argsort(found.order, axis=-1))

    def face_hvp(self, face: tuple[Array, ...], mean: Array, vector: Array) -> Array:
        order, starts, places = face
        pooled = take(_block_means(widen(take(vector, order)), starts), places)
        return self.problem.base_hvp(mean, cast(pooled, mean.dtype))


def _pool(state: _Pooling) -> _Pooling:
    """Join every two neighbouring blocks whose means rise."""
    xp = namespace(state.values)
    means = _block_means(state.values, state.starts)
    rises = xp.concat([xp.zeros_like(state.starts[:, :1]), means[:, 1:] > means[:, :-1]], axis=1)
    return _Pooling(state.values, state.starts & ~rises, xp.any(state.starts & rises, axis=1))


def _block_means(values: Array, starts: Array) -> Array:
    """Give each place the mean of its block. A block of one keeps its value, even -inf."""
    backend = backend_of(values)
    xp, places = backend.xp, positions(values.shape[1], values)
    ends = xp.concat([starts[:, 1:], xp.ones_like(starts[:, :1])], axis=1)
    first = backend.running_max(xp.where(starts, places, 0))
    from_the_end = backend.running_max(xp.where(xp.flip(ends, axis=1), places, 0))
    last = values.shape[1] - 1 - xp.flip(from_the_end, axis=1)
    alone = starts & ends
    pooled = xp.where(alone, 0.0, values)
    sums = xp.cumulative_sum(pooled, axis=1)
    total = take(sums, last) - take(sums - pooled, first)
    return xp.where(alone, values, total / cast(last - first + 1, values.dtype))
