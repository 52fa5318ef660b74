"""The mixture of a tree's classes, by a primal-dual interior-point method, in float64.

    min over amounts with a fixed sum, and over an offset, of
        offset + sum(exp(shifted scores - offset)) - barrier * sum(log(amounts))

The system is that of `_solvers.tree_newton_system`. Each leaf has an amount and a slack, which
both stay above 0 while their product falls. The exponential is continued as a straight line above
1, where no solution lies, so a step that overshoots needs no line search. Rows take 10 to 30 steps
at any strength.
"""

import math

from convfy._kernels.cpu.hierarchy.nodes import (
    as_settings,
    children_of,
    count_nodes,
    evaluate,
    node_at,
    state_of,
)
from convfy._kernels.cpu.runtime.compiling import inlined
from convfy._kernels.cpu.runtime.elementary import exp
from convfy._kernels.cpu.runtime.simd import absolute, any_lane, fma, full, maximum, minimum, where
from convfy._kernels.cpu.runtime.types import Mask, Vector
from convfy._kernels.cpu.tile import SOLVED, UNSOLVED, Tile, uniform_mask

# A step goes this share of the way to the boundary. The barrier falls by at most the second factor.
_TO_BOUNDARY, _CENTRING = 0.999, 0.001
_MAX_STEPS = 100


def solve(tile: Tile) -> None:
    """A row that is solved takes steps of length 0, so no row depends on its neighbours."""
    settings, zero = as_settings(tile.settings), full(tile.row, 0.0)
    offset = _start(tile)
    is_open, gap = uniform_mask(zero, True), zero + math.inf
    length = slack_length = zero
    for _ in range(_MAX_STEPS):
        product = _move(tile, is_open, length, slack_length, offset)
        # After a short step the iterate is near the boundary, and needs a barrier to leave it.
        shortfall = 1.0 - minimum(length, slack_length)
        barrier = product * maximum(0.5 * shortfall * shortfall, _CENTRING)
        gap = _eliminate(tile, barrier)
        is_open = gap > settings.gap
        if not any_lane(is_open):
            break
        length, slack_length = _substitute(tile, barrier)
        offset = where(is_open, fma(length, state_of(tile, 0).fall, offset), offset)
    for node in range(count_nodes(tile)):
        at = state_of(tile, node)
        at.amount = where(at.amount > settings.least_amount, at.amount, 0.0)
    evaluate(tile)
    tile.row.status = where(gap <= settings.gap, SOLVED, zero + UNSOLVED)


@inlined
def _start(tile: Tile) -> Vector:
    """Give all leaves the same amount and slack, and return the offset that normalises the mean."""
    settings, zero = as_settings(tile.settings), full(tile.row, 0.0)
    from_root = zero
    for node in range(count_nodes(tile) - 1, -1, -1):
        (first, end), at = children_of(tile, node), state_of(tile, node)
        at.amount = zero + (2 * settings.scale / settings.n_leaves if first == end else 0.0)
        for child in range(first, end):
            at.amount += state_of(tile, child).amount
        at.slack, at.change, at.slack_change = zero + 1.0, zero, zero
        from_root = fma(at.amount, node_at(tile, node).length, from_root)
    evaluate(tile)
    return tile.row.conjugate - 0.5 * from_root


@inlined
def _move(tile: Tile, moves: Mask, length: Vector, slack_length: Vector, offset: Vector) -> Vector:
    """Take a step, set each leaf's mass, and return the average of amount times slack."""
    settings, total = as_settings(tile.settings), full(offset, 0.0)
    state_of(tile, 0).shift = -offset
    for node in range(count_nodes(tile)):
        (first, end), above = children_of(tile, node), state_of(tile, node).shift
        for child in range(first, end):
            own, at = node_at(tile, child), state_of(tile, child)
            at.amount = amount = where(moves, fma(length, at.change, at.amount), at.amount)
            at.shift = shift = fma(settings.scale - amount, own.length, above)
            if own.label >= 0:
                at.slack = where(moves, fma(slack_length, at.slack_change, at.slack), at.slack)
                power = tile.scores[int(own.label)] + shift
                at.true_mass = exp(minimum(power, 0.0))
                at.mass = at.true_mass + maximum(power, 0.0)
                total = fma(amount, at.slack, total)
    return total / settings.n_leaves


@inlined
def _eliminate(tile: Tile, barrier: Vector) -> Vector:
    """Set each node's response from the upper end of its edge, and return a bound on the gap."""
    settings, zero = as_settings(tile.settings), full(barrier, 0.0)
    # Rounding must not move the leaves that have almost no probability.
    ridge = 0.1 * settings.gap / (1 + settings.scale)
    for node in range(count_nodes(tile) - 1, -1, -1):
        (first, end), at = children_of(tile, node), state_of(tile, node)
        if first == end:
            mass, true_mass, by_fall, coupling = at.mass, at.true_mass, at.true_mass, zero
            inverse = 1.0 / at.amount
            gain, curvature = barrier * inverse, fma(at.slack, inverse, ridge)
            best, worst = zero, where(at.amount > settings.least_amount, zero, math.inf)
        else:
            total = gain = coupling = mass = true_mass = by_fall = zero
            best, worst = zero - math.inf, zero + math.inf
            for child in range(first, end):
                below = state_of(tile, child)
                total, true_mass = total + below.inverse_curvature, true_mass + below.true_mass
                gain = fma(below.inverse_curvature, below.gain, gain)
                coupling = fma(below.inverse_curvature, below.coupling, coupling)
                best, worst = maximum(below.best, best), minimum(below.worst, worst)
            curvature = 1.0 / total
            gain, coupling = gain * curvature, coupling * curvature
            for child in range(first, end):
                below = state_of(tile, child)
                pull = below.coupling * below.inverse_curvature
                mass += fma(pull, gain - below.gain, below.mass)
                by_fall += fma(pull, coupling - below.coupling, below.by_fall)
        own = node_at(tile, node)
        step = fma(true_mass, own.length, -own.half_detour)
        at.true_mass, at.mass, at.by_fall = true_mass, mass, by_fall
        at.gain = fma(mass, own.length, gain - own.half_detour)
        at.coupling = fma(by_fall, own.length, coupling)
        at.inverse_curvature = 1.0 / fma(coupling + at.coupling, own.length, curvature)
        at.best, at.worst = best + step, worst + step
    root = state_of(tile, 0)
    gap = 2.0 * (root.best - root.worst) + settings.spread * absolute(root.true_mass - 1.0)
    return where(root.worst < math.inf, gap, math.nan)


@inlined
def _substitute(tile: Tile, barrier: Vector) -> tuple[Vector, Vector]:
    """Set Newton's changes, and return how far the amounts and the slacks may follow them."""
    root, zero = state_of(tile, 0), full(barrier, 0.0)
    root.fall, root.change = (root.mass - 1.0) / root.by_fall, zero
    steepest = steepest_slack = zero + _TO_BOUNDARY
    for node in range(count_nodes(tile)):
        (first, end), at = children_of(tile, node), state_of(tile, node)
        if first == end:
            # The two relative changes add up to that of the product, which aims at the barrier.
            inverse = 1.0 / (at.amount * at.slack)
            rate = at.change * at.slack * inverse
            slack_rate = fma(barrier, inverse, -1.0) - rate
            at.slack_change = slack_rate * at.slack
            steepest, steepest_slack = (
                maximum(-rate, steepest),
                maximum(-slack_rate, steepest_slack),
            )
            continue
        total, excess = zero, -at.change
        for child in range(first, end):
            below = state_of(tile, child)
            below.gain = fma(-at.fall, below.coupling, below.gain)
            total += below.inverse_curvature
            excess = fma(below.inverse_curvature, below.gain, excess)
        # A tiny curvature magnifies the rounding of the common level, so that is found twice.
        level, excess = excess / total, -at.change
        for child in range(first, end):
            below = state_of(tile, child)
            below.change = (below.gain - level) * below.inverse_curvature
            excess += below.change
        level = excess / total
        for child in range(first, end):
            below = state_of(tile, child)
            below.change = fma(-level, below.inverse_curvature, below.change)
            below.fall = fma(below.change, node_at(tile, child).length, at.fall)
    return _TO_BOUNDARY / steepest, _TO_BOUNDARY / steepest_slack
