"""The compiled part of the kernel for 0-1 loss and rejection. See `solvers/level.py`."""

import math
from typing import Any

from convfy.kernels.compiling import inlined, merged
from convfy.kernels.elementary import exp, log
from convfy.kernels.memory import load, store, vectors
from convfy.kernels.simd import (
    bits,
    fma,
    full,
    lanes,
    maximum,
    minimum,
    sum_of_lanes,
    where,
)
from convfy.kernels.tiles import centre, fill_tile, sparsemax_threshold, split

TOP, LEVEL, NORMALIZER, REJECTS = range(4)
"""The rows of `summary`, from which the means can be rebuilt. The level is relative to the top
score. The normaliser multiplies the odds (Shannon) or is subtracted from the scores (squared)."""

NO_LABEL = -(2**63)
"""The value of `ignored` that ignores nothing."""

# Rows are expanded while their scores are still in the second-level cache.
_SCORES_IN_BLOCK = 2**14


@inlined
def _sum_of_odds(tile: Any, length: int, wide: bool, level: Any, ceiling: Any) -> Any:
    """Sum exp(min(score - level, 0)) over the scores that are at most `ceiling`."""
    total = full(tile, 0.0)
    for index in range(length):
        score = tile[index]
        total += where(score <= ceiling, exp(minimum(score - level, 0.0)), 0.0)
    return sum_of_lanes(total) if wide else total


@inlined
def _rejection_level(
    tile: Any, length: int, wide: bool, squared: bool, cap: float, floor: Any
) -> Any:
    """Lower the level from the top score until the top probability is `cap`, or to `floor`.

    Each pass gives `cap` to the scores that the level has reached and shares out the remainder.
    Returns the level and the scores' excess over it.
    """
    level = full(tile, 0.0)
    while True:
        count, excess, runner_up = split(tile, length, wide, level)
        mass = 1.0 - cap * count
        if squared:
            lowered = sparsemax_threshold(tile, length, wide, mass, runner_up, runner_up) + cap
        else:
            odds = _sum_of_odds(tile, length, wide, runner_up, runner_up)
            lowered = runner_up + log(odds * cap / mass)
        lowered = maximum(where(runner_up > -math.inf, lowered, floor), floor)
        falls = (lowered < level) & (mass > 0.0)
        if not bits(falls):
            return level, excess
        level = where(falls, lowered, level)


@inlined
def _normalize(tile: Any, length: int, wide: bool, squared: bool, level: Any) -> Any:
    """Return the base conjugate of min(scores - level, 0), and its normaliser."""
    zero = full(tile, 0.0)
    if not squared:
        total = _sum_of_odds(tile, length, wide, level, zero)
        return log(total), 1.0 / total
    for index in range(length):
        tile[index] = minimum(tile[index] - level, 0.0)
    threshold = sparsemax_threshold(tile, length, wide, zero + 1.0, zero, zero)
    squares = zero
    for index in range(length):
        mean = maximum(tile[index] - threshold, 0.0)
        squares = fma(mean, mean, squares)
    return threshold + 0.5 * (sum_of_lanes(squares) if wide else squares), threshold


@merged
def _summarize(
    scores: Any, values: Any, summary: Any, tile: Any, settings: Any, first: int, last: int
) -> None:
    """Fill `summary`, and `values` with the conjugates of the scores less their top."""
    strength, cost, squared, wide = settings
    rows = scores.shape[0]
    zero = full(tile, 0.0)
    height = 1 if wide else lanes(tile)
    for row in range(first, last, height):
        count = min(height, last - row)
        length = fill_tile(tile, scores, row, count, wide)
        top = centre(tile, length, wide)
        level = floor = zero
        if strength > 0:
            level = floor = sparsemax_threshold(tile, length, wide, zero + strength, zero, zero)
        offset = level + strength
        if cost < 1:
            level, excess = _rejection_level(tile, length, wide, squared, 1 - cost, floor)
            offset = where(level > floor, level + cost * strength + (1 - cost) * excess, offset)
        conjugate, normalizer = _normalize(tile, length, wide, squared, level)
        store(values, row, count, conjugate + offset + (top - top))
        store(summary, TOP * rows + row, count, top)
        store(summary, LEVEL * rows + row, count, level)
        store(summary, NORMALIZER * rows + row, count, normalizer + (top - top))
        store(summary, REJECTS * rows + row, count, where(level > floor, 1.0, 0.0))


@merged
def _subtract_labels(
    scores: Any, labels: Any, values: Any, summary: Any, squared: bool, ignored: int, rows: Any
) -> int:
    """Turn conjugates into losses, and return how many labels are out of range."""
    bad_labels, entropy_of_label = 0, 0.5 if squared else 0.0
    for row in rows:
        label = labels[row]
        if label == ignored != NO_LABEL:
            values[row] = 0.0
        elif 0 <= label < scores.shape[1]:
            value = values[row] + entropy_of_label - (scores[row, label] - summary[TOP, row])
            values[row] = 0.0 if value < 0 else value
        else:
            bad_labels += 1
    return bad_labels


@inlined
def _mean(scores: Any, top: Any, level: Any, normalizer: Any, squared: bool) -> Any:
    shifted = minimum(scores - top - level, 0.0)
    return maximum(0.0, shifted - normalizer) if squared else exp(shifted) * normalizer


@merged
def _expand(
    scores: Any,
    labels: Any,
    summary: Any,
    weights: Any,
    result: Any,
    squared: bool,
    ignored: int,
    rows: Any,
) -> None:
    """Write the means less any labels, times `weights`: one for each row, or one for all."""
    size, zero = scores.shape[1], full(vectors(result), 0.0)
    width = lanes(vectors(result))
    whole = size - size % width
    for row in rows:
        start = row * size
        if labels.size and labels[row] == ignored:
            for column in range(0, size, width):
                store(result, start + column, size - column, zero)
            continue
        weight = weights[min(row, weights.size - 1)]
        top, level, normalizer = summary[TOP, row], summary[LEVEL, row], summary[NORMALIZER, row]
        for index in range(start, start + whole, width):
            mean = _mean(load(scores, index, width, top), top, level, normalizer, squared)
            store(result, index, width, mean * weight)
        if whole < size:
            last_scores = load(scores, start + whole, size - whole, top)
            mean = _mean(last_scores, top, level, normalizer, squared)
            store(result, start + whole, size - whole, mean * weight)
    # A loop of its own: reading a number just after a partial store of it stalls the processor.
    for row in rows:
        if labels.size and 0 <= labels[row] < size and labels[row] != ignored:
            result[row, labels[row]] -= weights[min(row, weights.size - 1)]


def run(
    scores: Any,
    labels: Any,
    ignored: int,
    values: Any,
    summary: Any,
    weights: Any,
    result: Any,
    settings: tuple[float, float, bool, bool],
    scratch: Any,
    thread: int,
    first: int,
    last: int,
) -> int:
    """Fill `values` and `summary` if `values` has room, then `result` if that has room.

    With labels these are losses and gradients, both 0 where the label is `ignored`; without,
    conjugates and means. `settings` is (strength, cost, squared, wide), and a cost of 1 means no
    rejection. Returns the number of labels out of range.
    """
    tile, squared, bad_labels = vectors(scratch[thread]), settings[2], 0
    block = max(_SCORES_IN_BLOCK // scores.shape[1] // 16 * 16, 1)
    for start in range(first, last, block):
        stop = min(start + block, last)
        rows = range(start, stop)
        if values.size:
            _summarize(scores, values, summary, tile, settings, start, stop)
            if labels.size:
                bad_labels += _subtract_labels(
                    scores, labels, values, summary, squared, ignored, rows
                )
        if result.size:
            _expand(scores, labels, summary, weights, result, squared, ignored, rows)
    return bad_labels
