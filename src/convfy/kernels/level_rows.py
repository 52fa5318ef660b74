"""The compiled part of the kernel for 0-1 loss and rejection. See `solvers/level.py`.

Scores are copied to a tile of vectors, in one of two layouts that share all the mathematics.
With few classes each lane is a row and each vector a class. With many (`wide`), the tile is one
row, padded with -inf, and sums over classes end with a sum over lanes.
"""

import math
from typing import Any

from convfy.kernels.compiling import inlined
from convfy.kernels.elementary import exp, log
from convfy.kernels.memory import load, skip, store, transpose, vectors
from convfy.kernels.simd import (
    bits,
    fma,
    full,
    lane_numbers,
    lanes,
    max_of_lanes,
    maximum,
    minimum,
    sum_of_lanes,
    where,
)

TOP, LEVEL, NORMALIZER, REJECTS = range(4)
"""The rows of `summary`, from which the means can be rebuilt. The level is relative to the top
score. The normaliser multiplies the odds (Shannon) or is subtracted from the scores (squared)."""

NO_LABEL = -(2**63)
"""The value of `ignored` that ignores nothing."""


@inlined
def _fill_tile(tile: Any, scores: Any, row: int, height: int, wide: bool) -> Any:
    """Copy `height` rows from `row` on, and return the number of vectors in use."""
    size, width = scores.shape[1], lanes(tile)
    if wide:
        length = (size + width - 1) // width
        for index in range(length):
            tile[index] = load(scores, row * size + index * width, size - index * width, -math.inf)
        return length
    for column in range(0, size, width):
        for lane in range(width):
            count = size - column if lane < height else 0
            tile[column + lane] = load(scores, (row + lane) * size + column, count, 0.0)
        transpose(skip(tile, column))
    return size


@inlined
def _centre(tile: Any, length: int, wide: bool) -> Any:
    """Subtract each row's top score and return it, or NaN for a row that has no solution."""
    top = other = tile[0]
    for index in range(1, length, 2):
        top = maximum(tile[index], top)
        other = maximum(tile[min(index + 1, length - 1)], other)
    top = maximum(top, other)
    if wide:
        top = max_of_lanes(top)
    total = full(tile, 0.0)
    for index in range(length):
        tile[index] -= top
        total += tile[index]
    if wide:
        total = sum_of_lanes(total)
    return where(total <= 0.0, top, math.nan)


@inlined
def sparsemax_threshold(
    tile: Any, length: int, wide: bool, mass: Any, top: Any, ceiling: Any
) -> Any:
    """Solve sum(max(score - threshold, 0)) = mass over the scores that are at most `ceiling`.

    `top` is the largest of them. This is Michelot's method: each pass averages the scores above
    the last threshold, which can only raise it.
    """
    threshold = top - mass
    while True:
        total = count = full(tile, 0.0)
        for index in range(length):
            score = tile[index]
            counts = (score >= threshold) & (score <= ceiling)
            total += where(counts, score, 0.0)
            count += where(counts, 1.0, 0.0)
        if wide:
            total, count = sum_of_lanes(total), sum_of_lanes(count)
        raised = minimum((total - mass) / count, top)
        if not bits(raised > threshold):
            return threshold
        threshold = maximum(raised, threshold)


@inlined
def _sum_of_odds(tile: Any, length: int, wide: bool, level: Any, ceiling: Any) -> Any:
    """Sum exp(min(score - level, 0)) over the scores that are at most `ceiling`."""
    total = full(tile, 0.0)
    for index in range(length):
        score = tile[index]
        total += where(score <= ceiling, exp(minimum(score - level, 0.0)), 0.0)
    return sum_of_lanes(total) if wide else total


@inlined
def _split(tile: Any, length: int, wide: bool, level: Any) -> Any:
    """Return the count of scores from `level` up, their excess over it, and the next score."""
    count = excess = full(tile, 0.0)
    runner_up = full(tile, -math.inf)
    for index in range(length):
        score = tile[index]
        count += where(score >= level, 1.0, 0.0)
        excess += maximum(score - level, 0.0)
        runner_up = maximum(where(score < level, score, -math.inf), runner_up)
    if wide:
        return sum_of_lanes(count), sum_of_lanes(excess), max_of_lanes(runner_up)
    return count, excess, runner_up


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
        count, excess, runner_up = _split(tile, length, wide, level)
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


def summarize(
    scores: Any,
    labels: Any,
    values: Any,
    summary: Any,
    scratch: Any,
    strength: float,
    cost: float,
    squared: bool,
    wide: bool,
    ignored: int,
    first: int,
    last: int,
) -> int:
    """Solve rows `first` to `last`, and return how many labels are out of range.

    `values` gets the losses, or with no labels the conjugates less the top scores. A row whose
    label is `ignored` has loss 0. A `cost` of 1 means no rejection.
    """
    rows, size = scores.shape
    tile = vectors(scratch)
    zero = full(tile, 0.0)
    height = 1 if wide else lanes(tile)
    bad_labels = 0
    for row in range(first, last, height):
        count = min(height, last - row)
        length = _fill_tile(tile, scores, row, count, wide)
        top = _centre(tile, length, wide)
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
    if labels.size:
        entropy_of_label = 0.5 if squared else 0.0
        for row in range(first, last):
            label = labels[row]
            if label == ignored != NO_LABEL:
                values[row] = 0.0
            elif 0 <= label < size:
                value = values[row] + entropy_of_label - (scores[row, label] - summary[TOP, row])
                values[row] = 0.0 if value < 0 else value
            else:
                bad_labels += 1
    return bad_labels


def expand(
    scores: Any,
    labels: Any,
    summary: Any,
    weights: Any,
    result: Any,
    scale: float,
    squared: bool,
    ignored: int,
    first: int,
    last: int,
) -> int:
    """Write the means less any labels, times `scale` and any `weights`, for checked labels."""
    size = scores.shape[1]
    width = lanes(vectors(result))
    for row in range(first, last):
        label = labels[row] if labels.size else -1
        start = row * size
        if labels.size and label == ignored:
            for column in range(0, size, width):
                store(result, start + column, size - column, full(vectors(result), 0.0))
            continue
        weight = scale * weights[row] if weights.size else scale
        top, level, normalizer = summary[TOP, row], summary[LEVEL, row], summary[NORMALIZER, row]
        for column in range(0, size, width):
            shifted = minimum(load(scores, start + column, size - column, top) - top - level, 0.0)
            mean = maximum(0.0, shifted - normalizer) if squared else exp(shifted) * normalizer
            is_label = lane_numbers(mean) == min(max(label - column, -1), width)
            store(result, start + column, size - column, where(is_label, mean - 1.0, mean) * weight)
    return 0
