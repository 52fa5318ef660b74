"""The main loop of the active-set method: offer decisions, measure the gap, and take a step."""

import math
from typing import Any

from convfy._kernels.cpu.active_set.hessian import set_products
from convfy._kernels.cpu.active_set.newton_step import evaluate, line_search, set_direction
from convfy._kernels.cpu.active_set.slots import (
    ACCURACY,
    CODE_LENGTH,
    GAP,
    HEIGHT,
    MAY_GROW,
    MOST_OFFERS,
    MOST_STEPS,
    NOISE,
    OFFERED,
    PIVOT,
    SLOTS,
    WEIGHT_ERROR,
    Slots,
    lay_out,
)
from convfy._kernels.cpu.runtime.compiling import inlined
from convfy._kernels.cpu.runtime.memory import skip
from convfy._kernels.cpu.runtime.simd import absolute, bits, full, maximum, minimum, sqrt, where
from convfy._kernels.cpu.runtime.stages import call
from convfy._kernels.cpu.tile import (
    CONJUGATE,
    CROWDED,
    POISON,
    SOLVED,
    STATUS,
    UNSOLVED,
    Tile,
    in_all_lanes,
)
from convfy._solvers.active_set import limits


def solve(tile: Tile) -> None:
    """Close each row's gap, or give it a `STATUS` that says why not."""
    at, settings = lay_out(tile), tile.settings
    zero = full(tile.row, 0.0)
    for j in range(tile.size):
        at.shifted[j], at.shift[j], at.first[j] = tile.scores[j], zero, zero
    for slot in range(at.room):
        at.weights[slot] = zero
    evaluate(tile, at, zero)
    is_open, blocked = tile.row[POISON] == 0.0, in_all_lanes(zero, False)
    height, softest, status, error = 0, zero + math.inf, zero + SOLVED, zero
    for step in range(int(settings[MOST_STEPS])):
        call(tile.plan.offer, (tile, height))
        if step == 0:
            _start_at_the_best(tile, at)
        height = take_offers(tile, at, max(height, 1), is_open, 1 if step == 0 else 0)
        set_products(at.risks, at, tile.mean, 0, tile.size, tile.size, height)
        highest, lowest, outside, count = zero - math.inf, zero + math.inf, zero + math.inf, zero
        for slot in range(height):
            risk, is_used = at.risks[slot], at.weights[slot] > 0.0
            highest = where(is_used, maximum(risk, highest), highest)
            lowest = where(is_used, minimum(risk, lowest), lowest)
            count = where(is_used, count + 1.0, count)
            outside = where(~is_used & (at.present[slot] > 0.0), minimum(risk, outside), outside)
        best = minimum(outside, lowest)
        gap, tolerance = highest - best, zero + settings[GAP]

        # Float32 must also bound the error of the mean, which is the gap over the root of the least
        # curvature. It cannot where that is small, or where another decision is all but tied.
        is_doubtful = in_all_lanes(zero, False)
        if settings[ACCURACY]:
            knows_curvature = (count > 1.0) & (outside > highest)
            tolerance = minimum(settings[ACCURACY] * sqrt(softest), tolerance)
            tolerance = where(knows_curvature, tolerance, 0.0)
            is_doubtful = (absolute(outside - lowest) <= 2 * settings[NOISE]) & (
                gap <= settings[GAP]
            )
            is_doubtful = is_doubtful | ((count > 1.0) & (softest <= settings[PIVOT]))
        # A step that overflows leaves no weights, whose gap is -inf, or no finite conjugate.
        is_lost = (count == 0.0) | ~(absolute(tile.row[CONJUGATE]) < math.inf)
        is_doubtful = is_doubtful | is_lost
        # The first offers were made before the first shift, so they do not show the gap.
        is_closed = is_open & (gap <= tolerance) & in_all_lanes(zero, step > 0)
        is_crowded = is_open & (count * settings[MAY_GROW] >= settings[SLOTS])
        status = where(is_crowded, CROWDED, where(is_open & is_doubtful, UNSOLVED, status))
        error = where(is_closed, (gap + settings[NOISE]) / softest, error)
        is_open = is_open & ~is_closed & (status == SOLVED)
        if not bits(is_open) or tile.interrupted[0]:
            break
        moves = is_open & (gap > tolerance)
        if bits(moves):
            pivot = set_direction(tile, at, height, step, moves, (highest, lowest, best), blocked)
            has_stalled = step >= limits.PATIENCE
            blocked = line_search(tile, at, height, has_stalled) & in_all_lanes(zero, has_stalled)
            softest = where(moves, pivot, softest)
        while not bits(at.weights[height - 1] > 0.0):
            height -= 1
    tile.row[STATUS] = where(is_open, UNSOLVED, status)
    tile.row[HEIGHT], tile.row[WEIGHT_ERROR] = zero + height, error


@inlined
def _start_at_the_best(tile: Tile, at: Slots) -> None:
    zero = full(tile.row, 0.0)
    call(tile.plan.fetch, (tile, at.offers, at.shift, zero + 1.0))
    for place in range(int(tile.settings[CODE_LENGTH])):
        at.codes[place] = at.offers[place]
    evaluate(tile, at, zero + tile.plan.strength)
    for j in range(tile.size):
        at.first[j], at.columns[j] = at.shift[j], zero
        at.shifted[j] += tile.plan.strength * at.shift[j]
    at.weights[0] = zero + 1.0


@inlined
def take_offers(tile: Tile, at: Slots, height: int, among: Any, skipped: int) -> int:
    """Put the offers, but the first `skipped`, in the free slots. Return the slots then in use."""
    length, offered = int(tile.settings[CODE_LENGTH]), where(among, tile.row[OFFERED], 0.0)
    turn, most = full(offered, skipped), skipped
    for slot in range(int(tile.settings[SLOTS])):
        if slot >= height and not bits(turn < offered):
            return slot
        takes = (at.weights[slot] == 0.0) & (turn < offered)
        at.present[slot] = where(takes | (at.weights[slot] > 0.0), 1.0, 0.0)
        if not bits(takes):
            continue
        code, most = skip(at.codes, slot * length), most + 1
        for offer in range(skipped, min(most, int(tile.settings[MOST_OFFERS]))):
            for place in range(length):
                code[place] = where(
                    takes & (turn == offer), at.offers[offer * length + place], code[place]
                )
        call(
            tile.plan.fetch,
            (tile, code, skip(at.columns, slot * tile.size), where(takes, 1.0, 0.0)),
        )
        turn = where(takes, turn + 1.0, turn)
    return int(tile.settings[SLOTS])
