"""The main loop of the active-set method: ask the oracle, measure the gap, and take a Newton step.

    min over weights in the simplex of  base(shifted + strength * weights @ columns)

Unlike the array code it takes several candidates in a step, and can run in float32.
"""

import math

from convfy._kernels.cpu.active_set.hessian import set_products
from convfy._kernels.cpu.active_set.newton_step import evaluate, line_search, set_direction
from convfy._kernels.cpu.active_set.slots import Slots, slots_of
from convfy._kernels.cpu.runtime.compiling import call, inlined
from convfy._kernels.cpu.runtime.memory import advance
from convfy._kernels.cpu.runtime.simd import absolute, any_lane, full, maximum, minimum, sqrt, where
from convfy._kernels.cpu.runtime.types import Mask
from convfy._kernels.cpu.tile import OUT_OF_SLOTS, SOLVED, UNSOLVED, Tile, uniform_mask
from convfy._solvers import limits


def solve(tile: Tile) -> None:
    """Close each row's gap, or give it a `row.status` that says why not."""
    work, zero = slots_of(tile), full(tile.row, 0.0)
    settings = work.settings
    for j in range(tile.size):
        work.shifted[j], work.shift[j], work.first[j] = tile.scores[j], zero, zero
    for slot in range(work.room):
        work.weights[slot] = zero
    evaluate(tile, work, zero)
    is_open, blocked = tile.row.nan_if_invalid == 0.0, uniform_mask(zero, False)
    n_used, min_pivot, status, error = 0, zero + math.inf, zero + SOLVED, zero
    for step in range(int(settings.max_steps)):
        call(tile.plan.oracle, (tile, n_used))
        if step == 0:
            _start_at_the_best(tile, work)
        n_used = add_candidates(tile, work, max(n_used, 1), is_open, 1 if step == 0 else 0)
        set_products(work.risks, work, tile.mean, 0, tile.size, tile.size, n_used)
        highest, lowest, outside, count = zero - math.inf, zero + math.inf, zero + math.inf, zero
        for slot in range(n_used):
            risk, is_used = work.risks[slot], work.weights[slot] > 0.0
            highest = where(is_used, maximum(risk, highest), highest)
            lowest = where(is_used, minimum(risk, lowest), lowest)
            count = where(is_used, count + 1.0, count)
            outside = where(~is_used & (work.present[slot] > 0.0), minimum(risk, outside), outside)
        best = minimum(outside, lowest)
        gap, tolerance = highest - best, zero + settings.gap

        # Float32 must also bound the error of the mean, which is the gap over the root of the least
        # curvature. It cannot where that is small, or where another decision is nearly tied.
        is_uncertain = uniform_mask(zero, False)
        if settings.accuracy:
            knows_curvature = (count > 1.0) & (outside > highest)
            tolerance = minimum(settings.accuracy * sqrt(min_pivot), tolerance)
            tolerance = where(knows_curvature, tolerance, 0.0)
            is_uncertain = (absolute(outside - lowest) <= 2 * settings.noise) & (
                gap <= settings.gap
            )
            is_uncertain = is_uncertain | ((count > 1.0) & (min_pivot <= settings.pivot))
        # A step that overflows leaves no weights, whose gap is -inf, or no finite conjugate.
        has_overflowed = (count == 0.0) | ~(absolute(tile.row.conjugate) < math.inf)
        is_uncertain = is_uncertain | has_overflowed
        # The first candidates were found before the first shift, so they do not show the gap.
        is_closed = is_open & (gap <= tolerance) & uniform_mask(zero, step > 0)
        is_out_of_slots = is_open & (count * settings.may_grow >= settings.slots)
        status = where(
            is_out_of_slots, OUT_OF_SLOTS, where(is_open & is_uncertain, UNSOLVED, status)
        )
        error = where(is_closed, (gap + settings.noise) / min_pivot, error)
        is_open = is_open & ~is_closed & (status == SOLVED)
        if not any_lane(is_open) or tile.interrupted[0]:
            break
        moves = is_open & (gap > tolerance)
        if any_lane(moves):
            pivot = set_direction(tile, work, n_used, step, moves, (highest, lowest, best), blocked)
            has_stalled = step >= limits.PATIENCE
            blocked = line_search(tile, work, n_used, has_stalled) & uniform_mask(zero, has_stalled)
            min_pivot = where(moves, pivot, min_pivot)
        while not any_lane(work.weights[n_used - 1] > 0.0):
            n_used -= 1
    tile.row.status = where(is_open, UNSOLVED, status)
    tile.row.n_used, tile.row.weight_error = zero + n_used, error


@inlined
def _start_at_the_best(tile: Tile, work: Slots) -> None:
    zero = full(tile.row, 0.0)
    call(tile.plan.load_column, (tile, work.candidates, work.shift, zero + 1.0))
    for place in range(int(work.settings.code_length)):
        work.codes[place] = work.candidates[place]
    evaluate(tile, work, zero + tile.plan.strength)
    for j in range(tile.size):
        work.first[j], work.columns[j] = work.shift[j], zero
        work.shifted[j] += tile.plan.strength * work.shift[j]
    work.weights[0] = zero + 1.0


@inlined
def add_candidates(tile: Tile, work: Slots, n_used: int, among: Mask, skipped: int) -> int:
    """Put the candidates from `skipped` on in the free slots. Return the slots then in use."""
    length = int(work.settings.code_length)
    n_candidates = where(among, tile.row.n_candidates, 0.0)
    turn, most = full(n_candidates, skipped), skipped
    for slot in range(int(work.settings.slots)):
        if slot >= n_used and not any_lane(turn < n_candidates):
            return slot
        takes = (work.weights[slot] == 0.0) & (turn < n_candidates)
        work.present[slot] = where(takes | (work.weights[slot] > 0.0), 1.0, 0.0)
        if not any_lane(takes):
            continue
        code, most = advance(work.codes, slot * length), most + 1
        for candidate in range(skipped, min(most, int(work.settings.max_candidates))):
            for place in range(length):
                code[place] = where(
                    takes & (turn == candidate),
                    work.candidates[candidate * length + place],
                    code[place],
                )
        call(
            tile.plan.load_column,
            (tile, code, advance(work.columns, slot * tile.size), where(takes, 1.0, 0.0)),
        )
        turn = where(takes, turn + 1.0, turn)
    return int(work.settings.slots)
