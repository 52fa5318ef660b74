"""The compiled part of the kernel for Hamming loss, precision at k and NDCG (Shannon's entropy).

Each task turns a tile with one row of scores into the shifted scores; the rest is a sigmoid.
"""

import math
from typing import Any

from convfy.kernels.compiling import inlined, merged
from convfy.kernels.elementary import exp, log
from convfy.kernels.memory import load, numbers, skip, store, vectors
from convfy.kernels.simd import bits, full, lane, lanes, maximum, minimum, sum_of_lanes, where
from convfy.kernels.tiles import fill_tile, lower_top_k

HAMMING, PRECISION, RANKING = range(3)


@inlined
def _total(vector: Any) -> float:
    return float(lane(sum_of_lanes(vector), 0))


@merged
def _shift_hamming(tile: Any, length: int, strength: float, threshold: float) -> float:
    """Shift as `solvers/hamming.py` does, and return what to add to the conjugate."""
    centre, moves = math.log(threshold / (1 - threshold)), full(tile, 0.0)
    down, up = strength * threshold, strength * (1 - threshold)
    for index in range(length):
        raised = tile[index] + up
        moves += minimum(maximum(raised - centre, 0.0), strength)
        tile[index] = maximum(tile[index] - down, minimum(centre, raised))
    return threshold * _total(moves)


@merged
def _shift_ranking(tile: Any, spare: Any, order: Any, discounts: Any, strength: float) -> float:
    """Shift as `solvers/ranking.py` does, pooling neighbours on a stack; return the row's scale."""
    scores, size = numbers(tile), len(order)
    sums, counts = numbers(spare), numbers(skip(spare, size // lanes(tile) + 1))
    while size and scores[order[size - 1]] == -math.inf:
        size -= 1
    scale, blocks = strength / (1 - discounts[size - 1]) if size > 1 else 0.0, 0
    for place in range(size):
        total, count = scores[order[place]] - scale * discounts[place], 1.0
        while blocks and total * counts[blocks - 1] > sums[blocks - 1] * count:
            blocks -= 1
            total, count = total + sums[blocks], count + counts[blocks]
        sums[blocks], counts[blocks] = total, count
        blocks += 1
    place = 0
    for block in range(blocks):
        for _ in range(int(counts[block])):
            scores[order[place]] = sums[block] / counts[block]
            place += 1
    return scale


@inlined
def _entropy_term(probability: Any) -> Any:
    return where(probability > 0.0, probability * log(probability), 0.0)


def run(
    scores: Any,
    labels: Any,
    values: Any,
    result: Any,
    ranking: Any,
    settings: tuple[int, float, float],
    scratch: Any,
    thread: int,
    first: int,
    last: int,
) -> int:
    """Write conjugates and any means, or with labels losses and gradients.

    `settings` is (kind, strength, the threshold or k). `ranking` is (each row's items best first,
    the discounts, each row's ideal gain). Returns how many rows have labels that are not 0 or 1;
    gains have been checked.
    """
    kind, strength, other = settings
    orders, discounts, ideals = ranking
    tile, size, bad_rows = vectors(scratch[thread]), scores.shape[1], 0
    zero, width = full(tile, 0.0), lanes(tile)
    for row in range(first, last):
        length = fill_tile(tile, scores, row, 1, True)
        valid = zero == 0.0
        for index in range(length):
            valid = valid & (tile[index] < math.inf)
        poison = math.nan if bits(~valid) else 0.0
        offset, unit = 0.0, 1.0
        if kind == HAMMING:
            offset = _shift_hamming(tile, length, strength, other)
        elif kind == PRECISION:
            lower_top_k(tile, length, True, other, strength)
        else:
            scale = _shift_ranking(tile, skip(tile, length + 1), orders[row], discounts, strength)
            if labels.size and ideals[row] > 0:
                offset, unit = scale, ideals[row]
        total = ones = zero
        binary = zero == 0.0
        for index in range(length):
            start, count = row * size + index * width, size - index * width
            shifted = tile[index]
            odds = exp(minimum(shifted, -shifted))
            value = maximum(shifted, 0.0) + log(1.0 + odds)
            mean = where(shifted < 0.0, odds, 1.0) / (1.0 + odds)
            if labels.size:
                target = load(labels, start, count, 0.0)
                if kind == RANKING:
                    target = target / unit
                    value += _entropy_term(target) + _entropy_term(1.0 - target)
                value -= where(target > 0.0, target * load(scores, start, count, 0.0), 0.0)
                mean, ones = mean - target, ones + target
                binary = binary & ((target == 0.0) | (target == 1.0))
            total += value
            if result.size:
                store(result, start, count, mean + poison)
        if kind == PRECISION:
            offset = strength * min(_total(ones), other)
        loss = _total(total) + offset + poison
        values[row] = 0.0 if labels.size and loss < 0 else loss
        bad_rows += kind != RANKING and bits(~binary) != 0
    return bad_rows
