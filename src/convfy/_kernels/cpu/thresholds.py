"""Thresholds of projections on the simplex, by Michelot's algorithm, which needs no sort."""

import math

from convfy._kernels.cpu.runtime.compiling import inlined
from convfy._kernels.cpu.runtime.memory import advance
from convfy._kernels.cpu.runtime.simd import (
    any_lane,
    full,
    lanes,
    max_of_lanes,
    maximum,
    minimum,
    where,
)
from convfy._kernels.cpu.runtime.types import Vector, Vectors
from convfy._kernels.cpu.tile import compensated_add, row_sum

PEAKS, PEAKS_IN_LANES = 64, 16
"""How many group maxima stand for a long row. Few rows have more scores near their top."""

# A plain sum of more equal scores drifts, and a threshold that is too high never comes back.
_MAX_PLAIN_TERMS = 512


@inlined
def sparsemax_threshold(
    scores: Vectors,
    length: int,
    wide: bool,
    mass: Vector,
    top: Vector,
    threshold: Vector,
    has_ceiling: bool,
) -> Vector:
    """Solve sum(max(score - threshold, 0)) = mass over the scores up to `top`, their largest.

    Without `has_ceiling`, no score is above `top`.
    This is Michelot's method: from a `threshold` that is too low, each pass averages the scores
    above the last one, which can only raise it.
    """
    zero = full(scores, 0.0)
    while True:
        total = count = other_total = other_count = zero
        # Two sums in turn, so that no addition waits for the one before.
        for index in range(0, length - 1, 2):
            score, other = scores[index], scores[index + 1]
            counts, other_counts = score >= threshold, other >= threshold
            if has_ceiling:
                counts, other_counts = counts & (score <= top), other_counts & (other <= top)
            total, count = total + where(counts, score, 0.0), count + where(counts, 1.0, 0.0)
            other_total += where(other_counts, other, 0.0)
            other_count += where(other_counts, 1.0, 0.0)
        if length % 2:
            score = scores[length - 1]
            counts = (score >= threshold) & (score <= top)
            total, count = total + where(counts, score, 0.0), count + where(counts, 1.0, 0.0)
        total, count = row_sum(total + other_total, wide), row_sum(count + other_count, wide)
        is_many = count > _MAX_PLAIN_TERMS
        if any_lane(is_many):
            total = where(is_many, _sum_between(scores, length, wide, threshold, top), total)
        raised = minimum((total - mass) / count, top)
        if not any_lane(raised > threshold):
            return threshold
        threshold = maximum(raised, threshold)


@inlined
def _sum_between(scores: Vectors, length: int, wide: bool, low: Vector, high: Vector) -> Vector:
    total = error = full(scores, 0.0)
    for index in range(length):
        counts = (scores[index] >= low) & (scores[index] <= high)
        total, error = compensated_add(total, error, where(counts, scores[index], 0.0))
    return row_sum(total, wide)


@inlined
def split(scores: Vectors, length: int, wide: bool, level: Vector) -> tuple[Vector, Vector, Vector]:
    """Return the count of scores from `level` up, their excess over it, and the next score."""
    count = excess = full(scores, 0.0)
    runner_up = full(scores, -math.inf)
    for index in range(length):
        score = scores[index]
        count += where(score >= level, 1.0, 0.0)
        excess += maximum(score - level, 0.0)
        runner_up = maximum(where(score < level, score, -math.inf), runner_up)
    return (
        row_sum(count, wide),
        row_sum(excess, wide),
        max_of_lanes(runner_up) if wide else runner_up,
    )


@inlined
def is_long(scores: Vectors, length: int, wide: bool) -> bool:
    """Tell whether a level is quicker found on the peaks first."""
    return wide and length * lanes(scores) >= 3 * PEAKS


@inlined
def set_peaks(peaks: Vectors, count: int, scores: Vectors, length: int) -> None:
    """Write the largest score of each group, as `count` vectors, which is a multiple of 4.

    A level that is found on some of the scores is at most the true one.
    """
    for group in range(0, count, 4):
        a = b = c = d = full(scores, -math.inf)
        for start in range(group, length - 3, count):
            part = advance(scores, start)
            a, b = maximum(part[0], a), maximum(part[1], b)
            c, d = maximum(part[2], c), maximum(part[3], d)
        peaks[group], peaks[group + 1], peaks[group + 2], peaks[group + 3] = a, b, c, d
    for index in range(length - length % 4, length):
        peaks[0] = maximum(scores[index], peaks[0])


@inlined
def set_shortlist(shortlist: Vectors, scores: Vectors, length: int, floor: Vector) -> int:
    """Copy the vectors that have a score from `floor` up, and return their number."""
    count = 0
    for index in range(length):
        shortlist[count] = scores[index]
        count += any_lane(scores[index] >= floor) != 0
    return count


@inlined
def top_level(scores: Vectors, length: int, wide: bool, mass: float, scratch: Vectors) -> Vector:
    """Return `sparsemax_threshold` for centred scores. A wide tile needs `length` spare vectors."""
    top, level = full(scores, 0.0), full(scores, -mass)
    has_peaks = is_long(scores, length, wide) if wide else length >= 3 * PEAKS_IN_LANES
    part, count = scores, length
    if has_peaks:
        part, count = scratch, PEAKS // lanes(scores) if wide else PEAKS_IN_LANES
        set_peaks(scratch, count, scores, length)
    while True:
        level = sparsemax_threshold(part, count, wide, top + mass, top, level, False)
        if not has_peaks:
            return level
        has_peaks = False
        part, count = (
            (scratch, set_shortlist(scratch, scores, length, level)) if wide else (scores, length)
        )
