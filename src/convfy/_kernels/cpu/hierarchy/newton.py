"""The mixture of a tree's classes, by damped Newton steps with the bounds built in.

    min over weights in the simplex of  logsumexp(scores + scale * weights @ distances)

The system is that of `_solvers.tree_newton_system`. But each branch divides its amount by
Michelot's algorithm, so that no child gets less than 0, and any number of leaves can join or leave
in a step. The damping adds curvature in proportion to how far a child's gain is behind its best
sibling's.

Most rows take fewer steps than with the interior-point method. But these can zigzag on a tree of
uneven depth, and the row is then left open.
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
from convfy._kernels.cpu.runtime.compiling import call, inlined
from convfy._kernels.cpu.runtime.simd import any_lane, fma, full, maximum, minimum, where
from convfy._kernels.cpu.runtime.types import Mask, Vector
from convfy._kernels.cpu.tile import SOLVED, UNSOLVED, Tile, uniform_mask
from convfy._solvers.limits import MIN_CURVATURE

# The damping rises after a step that raises the objective, and otherwise falls.
_FIRST_DAMPING, _MIN_DAMPING, _DAMPING_RISE, _DAMPING_FALL = 0.25, 1e-3, 4.0, 2.0
# The floor for a row that has all its probability in one class.
_MIN_RESPONSE = 1e-4
# By then the interior-point method would be about done.
_MAX_STEPS = 20


def solve(tile: Tile) -> None:
    """Each lane keeps its own record of steps, so no row depends on its neighbours."""
    for node in range(count_nodes(tile)):
        state_of(tile, node).amount = full(tile.row, 0.0)
    call(tile.plan.normalize, (tile, tile.scores))
    value = gap = full(tile.row, math.inf)
    damping, tolerance = full(gap, _FIRST_DAMPING), as_settings(tile.settings).gap
    is_on_trial = uniform_mask(gap, False)
    for step in range(_MAX_STEPS):
        new_gap = _eliminate(tile, damping)
        # Near the solution, rounding hides the fall of a long sum, but not that of the gap.
        is_better = (tile.row.conjugate <= value + 8 * tolerance) | (new_gap < 0.5 * gap)
        has_failed = is_on_trial & ~(is_better & (new_gap < math.inf))
        if step > 0:  # the first starts from no weight at all, which is no mixture
            value = where(has_failed, value, tile.row.conjugate)
            gap = where(has_failed, gap, new_gap)
        if not any_lane(~(gap <= tolerance)):
            return
        if any_lane(has_failed):
            _take_back(tile, ~has_failed)
        stays = has_failed | (gap <= tolerance)
        _fill_in(tile, stays, damping)
        evaluate(tile)
        lighter = where(is_on_trial, maximum(damping / _DAMPING_FALL, _MIN_DAMPING), damping)
        damping = where(has_failed, damping * _DAMPING_RISE, lighter)
        is_on_trial = ~stays & uniform_mask(gap, step > 0)
    tile.row.status = where(gap <= tolerance, SOLVED, full(gap, UNSOLVED))


@inlined
def _set_leaf(tile: Tile, node: int) -> None:
    own, at = node_at(tile, node), state_of(tile, node)
    at.mass = at.by_fall = mass = tile.mean[int(own.label)] * tile.row.factor
    at.coupling = coupling = mass * own.length
    at.curvature, at.gain = coupling * own.length, coupling - own.half_detour


@inlined
def _eliminate(tile: Tile, damping: Vector) -> Vector:
    """Set each branch's response from the upper end of its edge, and return the gap."""
    zero, factor = full(damping, 0.0), tile.row.factor
    for node in range(count_nodes(tile) - 1, -1, -1):
        first, end = children_of(tile, node)
        if first == end:
            continue
        at, own = state_of(tile, node), node_at(tile, node)
        best = top = zero - math.inf
        worst = zero + math.inf
        mass = by_fall = true_mass = coupling = curvature = zero
        has_weight = any_lane(at.amount > 0.0) != 0
        for child in range(first, end):
            its, below = node_at(tile, child), state_of(tile, child)
            if its.label >= 0:
                part = its_mass = its_fall = tile.mean[int(its.label)] * factor
                its_coupling = part * its.length
                its_curvature = its_coupling * its.length
                gain = its_best = its_worst = its_coupling - its.half_detour
            else:
                part, its_mass, its_fall = below.true_mass, below.mass, below.by_fall
                its_coupling, its_curvature, gain = below.coupling, below.curvature, below.gain
                its_best, its_worst = below.best, below.worst
            true_mass, mass, by_fall = true_mass + part, mass + its_mass, by_fall + its_fall
            # Without weight, a branch responds through its best child alone.
            coupling = where(gain > top, its_coupling, coupling)
            curvature = where(gain > top, its_curvature, curvature)
            top, best = maximum(gain, top), maximum(its_best, best)
            if has_weight:
                worst = where(below.amount > 0.0, minimum(its_worst, worst), worst)
        if has_weight:
            best_gain, level = _share(tile, first, end, zero, at.amount, damping)
            total = coupled = squares = lost = zero
            for child in range(first, end):
                below = state_of(tile, child)
                inverse = where(below.limit >= level, below.inverse, 0.0)
                total, coupled = total + inverse, fma(inverse, below.coupling, coupled)
                squares = fma(inverse * below.coupling, below.coupling, squares)
                lost += below.coupling * (inverse * (below.limit - level) - below.amount)
            shares = at.amount > 0.0
            top, mass = where(shares, best_gain + level, top), where(shares, mass - lost, mass)
            # A step that overflows leaves a branch's amount to none of its children: no mixture.
            worst = where(shares & ~(worst < math.inf), -math.inf, worst)
            curvature = where(shares, 1.0 / total, curvature)
            coupling = where(shares, coupled * curvature, coupling)
            by_fall = where(shares, by_fall + (coupled * coupling - squares), by_fall)
        length, step = own.length, fma(true_mass, own.length, -own.half_detour)
        at.true_mass, at.mass, at.by_fall = true_mass, mass, by_fall
        at.gain = fma(mass, length, top - own.half_detour)
        at.coupling = fma(by_fall, length, coupling)
        at.curvature = fma(coupling + at.coupling, length, curvature)
        at.best, at.worst = best + step, worst + step
    return 2.0 * (state_of(tile, 0).best - state_of(tile, 0).worst)


@inlined
def _share(
    tile: Tile, first: int, end: int, fall: Vector, amount: Vector, damping: Vector
) -> tuple[Vector, Vector]:
    """Set the children's limits and inverse. Return their best gain, and their level above that."""
    best = undamped = highest = level = full(fall, -math.inf)
    for child in range(first, end):
        below = state_of(tile, child)
        if node_at(tile, child).label >= 0:
            _set_leaf(tile, child)
        best = maximum(fma(-fall, below.coupling, below.gain), best)
        undamped = maximum(below.gain, undamped)
    for child in range(first, end):
        below = state_of(tile, child)
        curvature = fma(undamped - below.gain, damping, below.curvature) + MIN_CURVATURE
        limit = fma(curvature, below.amount, fma(-fall, below.coupling, below.gain) - best)
        below.limit, below.inverse = limit, 1.0 / curvature
        highest, level = maximum(limit, highest), maximum(fma(-amount, curvature, limit), level)
    while True:
        total = weighted = full(fall, 0.0)
        for child in range(first, end):
            below = state_of(tile, child)
            inverse = where(below.limit >= level, below.inverse, 0.0)
            total, weighted = total + inverse, fma(inverse, below.limit, weighted)
        raised = minimum((weighted - amount) / total, highest)
        if not any_lane(raised > level):
            return best, level
        level = maximum(raised, level)


@inlined
def _fill_in(tile: Tile, stays: Mask, damping: Vector) -> None:
    """Share the whole amount out from the root down. The rows that `stays` marks keep theirs."""
    root = state_of(tile, 0)
    root.fall = (root.mass - 1.0) / maximum(root.by_fall, _MIN_RESPONSE)
    root.old_amount, root.amount = root.amount, full(damping, 2 * as_settings(tile.settings).scale)
    for node in range(count_nodes(tile)):
        (first, end), at = children_of(tile, node), state_of(tile, node)
        if first == end:
            continue
        if not any_lane((at.amount > 0.0) | (at.old_amount > 0.0)):
            for child in range(first, end):
                if node_at(tile, child).label < 0:
                    state_of(tile, child).old_amount = at.amount
            continue
        level = _share(tile, first, end, at.fall, at.amount, damping)[1]
        total = full(damping, 0.0)
        count = full(damping, 0.0)
        for child in range(first, end):
            below = state_of(tile, child)
            total = fma(maximum(below.limit - level, 0.0), below.inverse, total)
            count += where(below.limit >= level, 1.0, 0.0)
        # Rounding can leave every share 0, or their sum a little off.
        factor = where(total > 0.0, at.amount / total, 0.0)
        equal = where(total > 0.0, 0.0, at.amount / count)
        for child in range(first, end):
            below, length = state_of(tile, child), node_at(tile, child).length
            old = below.amount
            share = fma((below.limit - level) * below.inverse, factor, equal)
            new = where(stays, old, where(below.limit >= level, share, 0.0))
            below.old_amount = old
            below.amount = new
            below.fall = fma(new - old, length, at.fall)


@inlined
def _take_back(tile: Tile, is_kept: Mask) -> None:
    for node in range(count_nodes(tile)):
        (first, end), has_weight = children_of(tile, node), state_of(tile, node).amount > 0.0
        for child in range(first, end):
            below = state_of(tile, child)
            below.amount = where(is_kept, below.amount, where(has_weight, below.old_amount, 0.0))
