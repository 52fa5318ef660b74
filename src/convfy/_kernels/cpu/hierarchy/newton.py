"""The mixture of a tree's classes, by damped Newton steps with the bounds built in.

The system is that of `_solvers.tree_step`. But each branch divides its amount by Michelot's
algorithm, so that no child gets less than 0, and any number of leaves can join or leave in a step.
The damping adds curvature in proportion to how far a child's gain is behind its best sibling's.

Most rows take fewer steps than with the interior-point method. But these can zigzag on a tree of
uneven depth, and the row is then left open.
"""

import math
from typing import Any

from convfy._kernels.cpu.hierarchy.nodes import (
    AMOUNT,
    BY_FALL,
    CLASS,
    COUPLING,
    CURVATURE,
    FIRST,
    GAIN,
    GAP,
    HALF_DETOUR,
    LENGTH,
    MASS,
    MAX_STEPS,
    N_NODES,
    OLD_AMOUNT,
    SCALE,
    SECOND,
    TRUE_MASS,
    children_of,
    evaluate,
    numbers_of,
    start_without_weight,
    vectors_of,
)
from convfy._kernels.cpu.runtime.compiling import call, inlined
from convfy._kernels.cpu.runtime.simd import any_lane, fma, full, maximum, minimum, where
from convfy._kernels.cpu.tile import CONJUGATE, FACTOR, SOLVED, STATUS, UNSOLVED, Tile, uniform_mask
from convfy._solvers.limits import MIN_CURVATURE

# The damping rises after a step that raises the objective, and otherwise falls.
_FIRST_DAMPING, _MIN_DAMPING, _DAMPING_RISE, _DAMPING_FALL = 0.25, 1e-3, 4.0, 2.0
# The floor for a row that has all its probability in one class.
_MIN_RESPONSE = 1e-4

_BEST, _WORST = FIRST, SECOND
"""On the way up: the gain of the best leaf below a branch, and of the worst that has weight."""
_LIMIT, _INVERSE = FIRST, SECOND
"""While a parent shares out: the level at which a child gets nothing, and 1 over its curvature."""
_FALL = MASS
"""On the way down, for a branch."""


def solve(tile: Tile) -> None:
    """Each lane keeps its own record of steps, so no row depends on its neighbours."""
    start_without_weight(tile)
    call(tile.plan.normalize, (tile, tile.scores))
    value = gap = full(tile.row, math.inf)
    damping, tolerance = full(gap, _FIRST_DAMPING), tile.settings[GAP]
    is_on_trial = uniform_mask(gap, False)
    for step in range(int(tile.settings[MAX_STEPS])):
        new_gap = _eliminate(tile, damping)
        # Near the solution, rounding hides the fall of a long sum, but not that of the gap.
        is_better = (tile.row[CONJUGATE] <= value + 8 * tolerance) | (new_gap < 0.5 * gap)
        has_failed = is_on_trial & ~(is_better & (new_gap < math.inf))
        if step > 0:  # the first starts from no weight at all, which is no mixture
            value = where(has_failed, value, tile.row[CONJUGATE])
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
    tile.row[STATUS] = where(gap <= tolerance, SOLVED, full(gap, UNSOLVED))


@inlined
def _set_leaf(tile: Tile, node: int) -> None:
    own, at = numbers_of(tile, node), vectors_of(tile, node)
    at[MASS] = at[BY_FALL] = mass = tile.mean[int(own[CLASS])] * tile.row[FACTOR]
    at[COUPLING] = coupling = mass * own[LENGTH]
    at[CURVATURE], at[GAIN] = coupling * own[LENGTH], coupling - own[HALF_DETOUR]


@inlined
def _eliminate(tile: Tile, damping: Any) -> Any:
    """Set each branch's response from the upper end of its edge, and return the gap."""
    zero, factor = full(damping, 0.0), tile.row[FACTOR]
    for node in range(int(tile.settings[N_NODES]) - 1, -1, -1):
        first, end = children_of(tile, node)
        if first == end:
            continue
        at, own = vectors_of(tile, node), numbers_of(tile, node)
        best = top = zero - math.inf
        worst, mass, by_fall, true_mass, coupling, curvature = (
            zero + math.inf,
            zero,
            zero,
            zero,
            zero,
            zero,
        )
        has_weight = any_lane(at[AMOUNT] > 0.0) != 0
        for child in range(first, end):
            its, below = numbers_of(tile, child), vectors_of(tile, child)
            if its[CLASS] >= 0:
                part = its_mass = its_fall = tile.mean[int(its[CLASS])] * factor
                its_coupling = part * its[LENGTH]
                its_curvature = its_coupling * its[LENGTH]
                gain = its_best = its_worst = its_coupling - its[HALF_DETOUR]
            else:
                part, its_mass, its_fall = below[TRUE_MASS], below[MASS], below[BY_FALL]
                its_coupling, its_curvature, gain = below[COUPLING], below[CURVATURE], below[GAIN]
                its_best, its_worst = below[_BEST], below[_WORST]
            true_mass, mass, by_fall = true_mass + part, mass + its_mass, by_fall + its_fall
            # Without weight, a branch responds through its best child alone.
            coupling = where(gain > top, its_coupling, coupling)
            curvature = where(gain > top, its_curvature, curvature)
            top, best = maximum(gain, top), maximum(its_best, best)
            if has_weight:
                worst = where(below[AMOUNT] > 0.0, minimum(its_worst, worst), worst)
        if has_weight:
            best_gain, level = _share(tile, first, end, zero, at[AMOUNT], damping)
            total = coupled = squares = lost = zero
            for child in range(first, end):
                below = vectors_of(tile, child)
                inverse = where(below[_LIMIT] >= level, below[_INVERSE], 0.0)
                total, coupled = total + inverse, fma(inverse, below[COUPLING], coupled)
                squares = fma(inverse * below[COUPLING], below[COUPLING], squares)
                lost += below[COUPLING] * (inverse * (below[_LIMIT] - level) - below[AMOUNT])
            shares = at[AMOUNT] > 0.0
            top, mass = where(shares, best_gain + level, top), where(shares, mass - lost, mass)
            # A step that overflows leaves a branch's amount to none of its children: no mixture.
            worst = where(shares & ~(worst < math.inf), -math.inf, worst)
            curvature = where(shares, 1.0 / total, curvature)
            coupling = where(shares, coupled * curvature, coupling)
            by_fall = where(shares, by_fall + (coupled * coupling - squares), by_fall)
        length, step = own[LENGTH], fma(true_mass, own[LENGTH], -own[HALF_DETOUR])
        at[TRUE_MASS], at[MASS], at[BY_FALL] = true_mass, mass, by_fall
        at[GAIN], at[COUPLING] = (
            fma(mass, length, top - own[HALF_DETOUR]),
            fma(by_fall, length, coupling),
        )
        at[CURVATURE] = fma(coupling + at[COUPLING], length, curvature)
        at[_BEST], at[_WORST] = best + step, worst + step
    return 2.0 * (vectors_of(tile, 0)[_BEST] - vectors_of(tile, 0)[_WORST])


@inlined
def _share(tile: Tile, first: int, end: int, fall: Any, amount: Any, damping: Any) -> Any:
    """Set the children's limits and inverse. Return their best gain, and their level above that."""
    best = undamped = highest = level = full(fall, -math.inf)
    for child in range(first, end):
        below = vectors_of(tile, child)
        if numbers_of(tile, child)[CLASS] >= 0:
            _set_leaf(tile, child)
        best = maximum(fma(-fall, below[COUPLING], below[GAIN]), best)
        undamped = maximum(below[GAIN], undamped)
    for child in range(first, end):
        below = vectors_of(tile, child)
        curvature = fma(undamped - below[GAIN], damping, below[CURVATURE]) + MIN_CURVATURE
        limit = fma(curvature, below[AMOUNT], fma(-fall, below[COUPLING], below[GAIN]) - best)
        below[_LIMIT], below[_INVERSE] = limit, 1.0 / curvature
        highest, level = maximum(limit, highest), maximum(fma(-amount, curvature, limit), level)
    while True:
        total = weighted = full(fall, 0.0)
        for child in range(first, end):
            below = vectors_of(tile, child)
            inverse = where(below[_LIMIT] >= level, below[_INVERSE], 0.0)
            total, weighted = total + inverse, fma(inverse, below[_LIMIT], weighted)
        raised = minimum((weighted - amount) / total, highest)
        if not any_lane(raised > level):
            return best, level
        level = maximum(raised, level)


@inlined
def _fill_in(tile: Tile, stays: Any, damping: Any) -> None:
    """Share the whole amount out from the root down. The rows that `stays` marks keep theirs."""
    root = vectors_of(tile, 0)
    root[_FALL] = (root[MASS] - 1.0) / maximum(root[BY_FALL], _MIN_RESPONSE)
    root[OLD_AMOUNT], root[AMOUNT] = root[AMOUNT], full(damping, 2 * tile.settings[SCALE])
    for node in range(int(tile.settings[N_NODES])):
        (first, end), at = children_of(tile, node), vectors_of(tile, node)
        if first == end:
            continue
        if not any_lane((at[AMOUNT] > 0.0) | (at[OLD_AMOUNT] > 0.0)):
            for child in range(first, end):
                if numbers_of(tile, child)[CLASS] < 0:
                    vectors_of(tile, child)[OLD_AMOUNT] = at[AMOUNT]
            continue
        level, total, count = (
            _share(tile, first, end, at[_FALL], at[AMOUNT], damping)[1],
            full(damping, 0.0),
            full(damping, 0.0),
        )
        for child in range(first, end):
            below = vectors_of(tile, child)
            total = fma(maximum(below[_LIMIT] - level, 0.0), below[_INVERSE], total)
            count += where(below[_LIMIT] >= level, 1.0, 0.0)
        # Rounding can leave every share 0, or their sum a little off.
        factor = where(total > 0.0, at[AMOUNT] / total, 0.0)
        equal = where(total > 0.0, 0.0, at[AMOUNT] / count)
        for child in range(first, end):
            below, length = vectors_of(tile, child), numbers_of(tile, child)[LENGTH]
            old, share = (
                below[AMOUNT],
                fma((below[_LIMIT] - level) * below[_INVERSE], factor, equal),
            )
            new = where(stays, old, where(below[_LIMIT] >= level, share, 0.0))
            below[OLD_AMOUNT], below[AMOUNT], below[_FALL] = (
                old,
                new,
                fma(new - old, length, at[_FALL]),
            )


@inlined
def _take_back(tile: Tile, is_kept: Any) -> None:
    for node in range(int(tile.settings[N_NODES])):
        (first, end), has_weight = children_of(tile, node), vectors_of(tile, node)[AMOUNT] > 0.0
        for child in range(first, end):
            below = vectors_of(tile, child)
            below[AMOUNT] = where(is_kept, below[AMOUNT], where(has_weight, below[OLD_AMOUNT], 0.0))
