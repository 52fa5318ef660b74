"""Thresholds by Michelot's algorithm, and ranks of a row's scores, with no sort."""

import triton
import triton.language as tl

from convfy._kernels.triton.tile import INF, Tile, any_row, read, row_max, row_min, row_sum


@triton.jit
def _between(scores: tl.tensor, level: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    is_in = (scores >= level) & (scores <= 0)
    return row_sum(tl.where(is_in, scores, 0.0)), row_sum(is_in.to(scores.dtype))


@triton.jit
def sum_and_count(tile: Tile, anchor: tl.tensor, level: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Add up the scores from `level` up to `anchor`. Both they and the level are relative to it."""
    total, count = tl.zeros_like(level), tl.zeros_like(level)
    if hidden_reaches(tile, anchor, level):
        for start in range(0, tile.rows.size, tile.peaks.shape[1]):
            more, others = _between(read(tile, start) - anchor, level)
            total, count = total + more, count + others
    else:
        total, count = _between(tile.peaks - anchor, level)
    return total, count


@triton.jit
def hidden_reaches(tile: Tile, anchor: tl.tensor, level: tl.tensor) -> tl.tensor:
    """Tell whether a score that is not among the peaks may reach the level."""
    return (tile.rows.size > tile.peaks.shape[1]) & any_row(tile.hidden - anchor >= level)


@triton.jit
def projection_threshold(
    tile: Tile, anchor: tl.tensor, excess: tl.tensor, floor: tl.tensor
) -> tl.tensor:
    """Return the level that the scores up to `anchor` pass by `excess` in all, or a higher floor.

    The anchor is one of the scores, and the level and the floor are relative to it.
    """
    level = tl.maximum(floor, -excess)
    # The peaks are in registers, and nearly always give the level with no pass over the row.
    goes_on = any_row(level < 0)
    while goes_on:
        total, count = _between(tile.peaks - anchor, level)
        level, goes_on = _raised(level, total, count, excess)
    goes_on = hidden_reaches(tile, anchor, level)
    while goes_on:
        total, count = sum_and_count(tile, anchor, level)
        level, goes_on = _raised(level, total, count, excess)
    return level


@triton.jit
def _raised(
    level: tl.tensor, total: tl.tensor, count: tl.tensor, excess: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    bound = tl.minimum((total - excess) / tl.maximum(count, 1.0), 0.0)
    return tl.where(bound > level, bound, level), any_row(bound > level)


@triton.jit
def next_best(tile: Tile, score: tl.tensor, column: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the score and the column that follow these, from the best down.

    Of equal scores the lower column comes first. The column is -1 for a row that has no loss.
    """
    size = tile.rows.size
    best, first = tl.full(score.shape, -INF, score.dtype), tl.zeros_like(column) + size
    for start in range(0, tile.rows.size, tile.peaks.shape[1]):
        scores, columns = read(tile, start), start + tile.rows.lanes
        follows = (scores < score) | ((scores == score) & (columns > column))
        peak = row_max(tl.where(follows, scores, -INF))
        place = row_min(tl.where(follows & (scores == peak), columns, size))
        is_better = (place < size) & ((peak > best) | (first == size))
        best, first = tl.where(is_better, peak, best), tl.where(is_better, place, first)
    return best, tl.where(first < size, first, -1)


@triton.jit
def best_class(tile: Tile) -> tl.tensor:
    """Return the first column with the top score; see `next_best`."""
    return next_best(tile, tl.zeros_like(tile.top), tl.full(tile.top.shape, -1, tl.int32))[1]
