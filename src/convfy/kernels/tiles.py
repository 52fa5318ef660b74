"""The steps that kernels share.

Scores are copied to a tile of vectors, in one of two layouts that share all the mathematics.
With few classes each lane is a row and each vector a class. With many (`wide`), the tile is one
row, padded with -inf, and sums over classes end with a sum over lanes.
"""

import math
from typing import Any

from convfy.kernels.compiling import inlined
from convfy.kernels.memory import load, skip, store, transpose
from convfy.kernels.simd import (
    bits,
    full,
    lanes,
    max_of_lanes,
    maximum,
    minimum,
    sum_of_lanes,
    where,
)

MOST_CLASSES_IN_LANES = 400
"""Up to here a tile with a row in each lane fits a 32 KiB cache."""


def tile_vectors(size: int, wide: bool) -> int:
    """Return the room for a tile: whole squares, or whole vectors of at least 8 scores."""
    return size // 8 + 1 if wide else size + 16


@inlined
def fill_tile(tile: Any, scores: Any, row: int, height: int, wide: bool) -> Any:
    """Copy `height` rows from `row` on, and return the number of vectors in use."""
    size, width = scores.shape[1], lanes(tile)
    if wide:
        whole = size // width
        for index in range(whole):
            tile[index] = load(scores, row * size + index * width, width, 0.0)
        tile[whole] = load(scores, row * size + whole * width, size % width, -math.inf)
        return (size + width - 1) // width
    for column in range(0, size, width):
        for lane in range(width):
            start = (row + min(lane, height - 1)) * size + column
            tile[column + lane] = load(scores, start, size - column, 0.0)
        transpose(skip(tile, column))
    return size


@inlined
def empty_tile(tile: Any, result: Any, row: int, height: int, wide: bool) -> None:
    """Undo `fill_tile`: write the tile to `height` rows of `result`."""
    size, width = result.shape[1], lanes(tile)
    for column in range(0, size, width):
        if wide:
            store(result, row * size + column, size - column, tile[column // width])
            continue
        transpose(skip(tile, column))
        for lane in range(height):
            store(result, (row + lane) * size + column, size - column, tile[column + lane])


@inlined
def centre(tile: Any, length: int, wide: bool) -> Any:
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
            total = where(counts, total + score, total)
            count = where(counts, count + 1.0, count)
        if wide:
            total, count = sum_of_lanes(total), sum_of_lanes(count)
        raised = minimum((total - mass) / count, top)
        if not bits(raised > threshold):
            return threshold
        threshold = maximum(raised, threshold)


@inlined
def split(tile: Any, length: int, wide: bool, level: Any) -> Any:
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
def lower_top_k(tile: Any, length: int, wide: bool, k: float, strength: float) -> None:
    """Lower the scores as `solvers/capped.py` does.

    Each pass finds the level as if no share beyond the full ones were capped. That level is too
    high, so any score a whole strength above it is certain to have a full share.
    """
    level = full(tile, math.inf)
    while True:
        count, _, runner_up = split(tile, length, wide, level + strength)
        mass = (k - count) * strength
        lowered = sparsemax_threshold(tile, length, wide, mass, runner_up, runner_up)
        falls = (lowered < level) & (mass > 0.0) & (runner_up > -math.inf)
        if not bits(falls):
            break
        level = where(falls, lowered, level)
    for index in range(length):
        tile[index] = maximum(tile[index] - strength, minimum(level, tile[index]))
