"""The compiled part of the kernel for top-k and ordinal loss, with Shannon's entropy.

Each task turns a tile of centred scores into the shifted scores; the rest is a softmax. For
ordinal loss the tile has a row in each lane, and `levels` run from 0 to 1.
"""

import math
from typing import Any

from convfy.kernels.compiling import inlined, merged
from convfy.kernels.elementary import exp, log
from convfy.kernels.memory import numbers, skip, store, vectors
from convfy.kernels.simd import bits, fma, full, lane, lanes, maximum, minimum, sum_of_lanes, where
from convfy.kernels.tiles import centre, empty_tile, fill_tile, lower_top_k

TOP_K, PINBALL, SQUARED_ERROR = range(3)

# Bisection alone would be down to the last bit of a float64 by then.
_MOST_STEPS = 64


@inlined
def _cell(levels: Any, lower: Any, spare: Any) -> tuple[Any, Any]:
    """Return the levels at each lane's index `lower`, and the next ones."""
    for index in range(lanes(spare)):
        place = int(lane(lower, index))
        numbers(spare)[index] = levels[place]
        numbers(spare)[lanes(spare) + index] = levels[place + 1]
    return spare[0], spare[1]


@merged
def _shift_pinball(
    tile: Any, spare: Any, levels: Any, factors: Any, low: float, high: float
) -> None:
    """Shift for a loss of `low` for each unit too low and `high` for each unit too high.

    With the mixture's mean level x in a cell, the classes up to it have the odds exp(high * x)
    times a sum that x does not change, and those above exp(-low * x) times another. The mixture
    is optimal where these, times `high` and `low`, balance.
    """
    size, zero = len(levels), full(tile, 0.0)
    odds, above = skip(spare, 2), skip(spare, 2 + size)
    total = zero
    for j in range(size - 1, -1, -1):
        odds[j], above[j] = exp(tile[j]), total
        total = fma(odds[j], factors[0, j], total)  # exp(low * level)
    below = lower = pull_down = pull_up = zero
    reached = zero == 0.0
    for j in range(size - 1):
        below = fma(odds[j], factors[1, j], below)  # exp(-high * level)
        lower = where(reached, j, lower)
        pull_down, pull_up = where(reached, below, pull_down), where(reached, above[j], pull_up)
        reached = reached & (low * above[j] > high * factors[2, j + 1] * below)
    start, end = _cell(levels, lower, spare)
    balance = (log(pull_up) - log(pull_down) + math.log(low / high)) / (low + high)
    balance = where(pull_up > 0.0, where(pull_down > 0.0, balance, end), start)
    mean_level = minimum(maximum(balance, start), end)
    for j in range(size):
        tile[j] += where(
            lower >= j, high * (mean_level - levels[j]), low * (levels[j] - mean_level)
        )


@inlined
def _match_mean(
    tile: Any, levels: Any, strength: float, ends: Any, follows: float, target: Any
) -> Any:
    """Find the mixture's mean level x, between `ends`, at which that of the classes is on target.

    The target is `follows * x + target`. This is Newton's method, kept inside a bracket.
    """
    low, high = ends
    x, done = 0.5 * (low + high), low > high
    # The error after a step is about the strength times the step's square.
    small = (3e-5 if lanes(tile) == 16 else 1e-9) / (1 + strength)
    for _ in range(_MOST_STEPS):
        tilt, top = -2 * strength * x, full(tile, -math.inf)
        for j in range(len(levels)):
            top = maximum(fma(tilt, levels[j], tile[j]), top)
        total = first = second = full(tile, 0.0)
        for j in range(len(levels)):
            odds = exp(fma(tilt, levels[j], tile[j]) - top)
            total, first = total + odds, fma(odds, levels[j], first)
            second = fma(odds, levels[j] * levels[j], second)
        mean = first / total
        excess = mean - fma(x, follows, target)
        step = excess / (2 * strength * maximum(second / total - mean * mean, 1e-30) + follows)
        # A step may land on an end that has not been tried, where the solution often is.
        moved = minimum(maximum(x + step, ends[0]), ends[1])
        low, high = where(excess > 0.0, x, low), where(excess > 0.0, high, x)
        inside = ((moved > low) | (low == ends[0])) & ((moved < high) | (high == ends[1]))
        settled = maximum(moved - x, x - moved) <= small
        moved = where(settled | (inside & ~_bounces(x, moved, ends)), moved, 0.5 * (low + high))
        x, done = where(done, x, moved), done | settled
        if not bits(~done & (excess == excess)):
            break
    return x


@inlined
def _bounces(x: Any, moved: Any, ends: Any) -> Any:
    """Tell whether a step goes from one end to the other."""
    return maximum(moved - x, x - moved) >= ends[1] - ends[0]


@merged
def _shift_squared(tile: Any, spare: Any, levels: Any, strength: float) -> None:
    """Shift for squared error.

    Inside a cell the classes' mean level must be the cell's middle. The solution lies in the same
    cell as the point where the two mean levels are equal, which is smooth and quick to find.
    """
    size, zero = len(levels), full(tile, 0.0)
    for j in range(size):
        tile[j] += strength * levels[j] * levels[j]
    x, lower = _match_mean(tile, levels, strength, (zero, zero + 1.0), 1.0, zero), zero
    for j in range(1, size - 1):
        lower = where(x >= levels[j], j, lower)
    start, end = _cell(levels, lower, spare)
    x = _match_mean(tile, levels, strength, (start, end), 0.0, 0.5 * (start + end))
    mean_square = x * (start + end) - start * end
    for j in range(size):
        tile[j] += strength * (mean_square - 2 * levels[j] * x)


def run(
    scores: Any,
    labels: Any,
    values: Any,
    result: Any,
    tables: Any,
    settings: tuple[int, bool, float, float],
    scratch: Any,
    thread: int,
    first: int,
    last: int,
) -> int:
    """Write conjugates and any means, or with labels, which are in range, losses and gradients.

    `settings` is (kind, wide, strength, k), or for `PINBALL` (kind, wide, low, high). `tables` has
    the levels, then the factors that `_shift_pinball` needs.
    """
    kind, wide, strength, other = settings
    tile, size = vectors(scratch[thread]), scores.shape[1]
    spare, height = skip(tile, size + 16), 1 if wide else lanes(tile)
    for row in range(first, last, height):
        count = min(height, last - row)
        length = fill_tile(tile, scores, row, count, wide)
        top, offset = centre(tile, length, wide), 0.0
        if kind == TOP_K:
            lower_top_k(tile, length, wide, other, strength)
            offset = strength
        elif kind == PINBALL:
            _shift_pinball(tile, spare, tables[0], tables[1:], strength, other)
        else:
            _shift_squared(tile, spare, tables[0], strength)
        peak, total = centre(tile, length, wide), full(tile, 0.0)
        for index in range(length):
            tile[index] = exp(tile[index])
            total += tile[index]
        total = (sum_of_lanes(total) if wide else total) + (top - top)
        store(values, row, count, (peak + offset) + log(total) + (top - top))
        for index in range(count if labels.size else 0):
            value = values[row + index] - (
                scores[row + index, labels[row + index]] - lane(top, index)
            )
            values[row + index] = 0.0 if value < 0 else value
        if result.size:
            inverse = 1.0 / total
            for index in range(length):
                tile[index] *= inverse
            empty_tile(tile, result, row, count, wide)
    for row in range(first, last if labels.size and result.size else first):
        result[row, labels[row]] -= 1
    return 0
