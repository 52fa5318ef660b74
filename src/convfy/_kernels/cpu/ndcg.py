"""NDCG on the CPU, by a sorting network and pool-adjacent-violators. See `_solvers.ndcg`:

min over falling sequences z of  |z - (sorted scores - scale * discounts)|^2
"""

import math

import numpy as np

from convfy._arrays.scores import MASKED_BELOW
from convfy._kernels.cpu.entropies import binary_term
from convfy._kernels.cpu.program import Effort, TaskStages
from convfy._kernels.cpu.runtime.compiling import call, inlined
from convfy._kernels.cpu.runtime.memory import advance, as_scalars
from convfy._kernels.cpu.runtime.simd import (
    any_lane,
    fma,
    full,
    lane,
    lane_numbers,
    lanes,
    maximum,
    minimum,
    where,
)
from convfy._kernels.cpu.runtime.types import Vectors
from convfy._kernels.cpu.tile import BAD_LABEL, Tile, row_max, set_result, uniform_mask
from convfy._problem import Problem
from convfy._solvers.ties import nudge_for
from convfy.tasks import NDCG


def stages_for(problem: Problem[NDCG], effort: Effort) -> TaskStages:
    size = problem.size
    step = max(nudge_for(np.empty(0, effort.dtype)) / size, float(np.finfo(effort.dtype).eps))
    return TaskStages(
        solve,
        decide,
        break_ties,
        settings=np.append(problem.task._discounts(np.arange(size)), step),
        scratch=3 * size,
        prepare=prepare,
        encode=encode,
        label_width=size,
        decision_shape=(size,),
        decides_by_scores=True,
        wide_from=math.inf,
        nanoseconds_per_score=10,
        report_mixture=report_blocks,
        mixture_width=2 * size,
        read_mixture=lambda found, dtype: [found[:, :size].astype(np.int64), found[:, size:] > 0],
    )


def prepare(tile: Tile) -> None:
    """Read the masks, and leave each list's scale in `RowState.share`."""
    length, discounts = full(tile.row, 0.0), tile.settings
    for index in range(tile.size):
        is_masked = tile.scores[index] < MASKED_BELOW
        tile.scores[index] = where(is_masked, -math.inf, tile.scores[index])
        length = where(is_masked, length, length + 1.0)
    for row in range(lanes(tile.row)):
        last = int(lane(length, row)) - 1
        scale = tile.plan.strength / (1 - discounts[last]) if last > 0 else 0.0
        tile.row.share = where(lane_numbers(tile.row) == row, scale, tile.row.share)


@inlined
def _sort(keys: Vectors, items: Vectors, size: int, with_items: bool) -> None:
    """Sort each lane downwards, with equal keys in the order of their items.

    This is Batcher's merge exchange, whose comparisons do not depend on the keys.
    """
    half = 1
    while 2 * half < size:
        half *= 2
    run = half
    while run:
        distance, merged, offset = run, half, 0
        while distance:
            for start in range(offset, size - distance, 2 * run):
                for low in range(start, min(start + run, size - distance)):
                    high = low + distance
                    first, second = keys[low], keys[high]
                    keys[low], keys[high] = maximum(first, second), minimum(first, second)
                    if with_items:
                        one, other = items[low], items[high]
                        swaps = (first < second) | ((first == second) & (one > other))
                        items[low], items[high] = where(swaps, other, one), where(swaps, one, other)
            distance, merged, offset = merged - run, merged // 2, run
        run //= 2


@inlined
def _rank(tile: Tile, items: Vectors) -> None:
    """Write the items from the best one down, and their scores to `Tile.scratch`."""
    for index in range(tile.size):
        tile.scratch[index], items[index] = tile.scores[index], full(items, index)
    _sort(tile.scratch, items, tile.size, True)


def solve(tile: Tile) -> None:
    size, height, ranked = tile.size, lanes(tile.row), tile.scratch
    items, means, starts = (
        advance(ranked, size),
        advance(ranked, 2 * size),
        advance(ranked, 3 * size),
    )
    _rank(tile, items)
    for place in range(size):
        means[place] = ranked[place] = fma(tile.row.share, -tile.settings[place], ranked[place])
        starts[place] = full(ranked, 1.0)
    while _pool(ranked, means, starts, size):
        pass
    for place in range(size):
        for row in range(height):
            item = int(as_scalars(items)[place * height + row])
            as_scalars(tile.mean)[item * height + row] = as_scalars(means)[place * height + row]
    call(tile.plan.normalize, (tile, tile.mean))


@inlined
def _pool(values: Vectors, means: Vectors, starts: Vectors, size: int) -> bool:
    """Let each pool take in the next ones while their mean is higher. Tell whether any did."""
    total, count = values[0], full(values, 1.0)
    has_joined, means[0] = uniform_mask(values, False), total
    for place in range(1, size):
        rises = means[place] * count > total
        has_joined = has_joined | (rises & (starts[place] > 0.0))
        goes_on = rises | (starts[place] == 0.0)
        count = where(goes_on, count + 1.0, 1.0)
        total = where(goes_on, total, 0.0) + values[place]
        means[place], starts[place] = total / count, where(goes_on, 0.0, 1.0)
    for place in range(size - 2, -1, -1):
        means[place] = where(starts[place + 1] > 0.0, means[place], means[place + 1])
    return any_lane(has_joined) != 0


def encode(tile: Tile) -> None:
    gains, ranked, row = tile.labels, tile.scratch, tile.row
    ideal = constant = full(row, 0.0)
    for index in range(tile.size):
        gain = where(tile.scores[index] > -math.inf, gains[index], 0.0)
        row.status = where((gain >= 0.0) & (gain < math.inf), row.status, BAD_LABEL)
        gains[index] = ranked[index] = gain
    _sort(ranked, ranked, tile.size, False)
    for place in range(tile.size):
        ideal = fma(ranked[place], tile.settings[place], ideal)
    for index in range(tile.size):
        gains[index] /= where(ideal > 0.0, ideal, 1.0)
        constant += binary_term(tile.plan.entropy, gains[index])
    row.total, row.constant = full(row, 1.0), constant + where(ideal > 0.0, row.share, 0.0)


def decide(tile: Tile) -> None:
    _rank(tile, tile.mean)
    tile.row.factor = full(tile.row, 1.0)


def report_blocks(tile: Tile) -> None:
    items, starts = advance(tile.scratch, tile.size), advance(tile.scratch, 3 * tile.size)
    for place in range(tile.size):
        set_result(tile, place, items[place])
        set_result(tile, tile.size + place, starts[place])


def break_ties(tile: Tile) -> None:
    size, height, step = tile.size, lanes(tile.row), tile.settings[tile.size]
    items, mean = as_scalars(advance(tile.scratch, size)), as_scalars(tile.mean)
    room = tile.plan.nudge / maximum(row_max(tile.mean, size, False), 0.01)
    for row in range(height):
        most = lane(room, row)
        for place in range(size):
            mean[int(items[place * height + row]) * height + row] *= 1 - min(place * step, most)
