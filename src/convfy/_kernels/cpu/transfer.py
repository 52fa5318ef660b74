"""The stages that copy rows or planes into a tile, and back. Each is compiled for one array type.

Both take the array's `width`, and its `inner` length, which is 1 for rows.
"""

from typing import Any

from convfy._kernels.cpu.runtime.memory import load, skip, store, transpose
from convfy._kernels.cpu.runtime.simd import full, lanes


def read(
    array: Any, tile: Any, width: int, inner: int, row: int, count: int, wide: bool, fill: Any
) -> None:
    """Copy `count` rows from `row` on. A wide tile is padded with `fill`."""
    step, zero = lanes(tile), full(tile, 0.0)
    start = skip(array, row // inner * width * inner + row % inner if inner > 1 else row * width)
    if wide:
        for index in range((width + step - 1) // step):
            tile[index] = load(skip(start, index * step), width - index * step, fill)
    elif inner > 1:
        for column in range(width):
            tile[column] = load(skip(start, column * inner), count, zero)
    else:
        for column in range(0, width, step):
            for lane in range(step):
                # What is read past the end of a row lands past the end of the tile.
                offset = min(lane, count - 1) * width + column
                tile[column + lane] = load(skip(start, offset), count * width - offset, zero)
            transpose(skip(tile, column))


def write(
    array: Any, tile: Any, width: int, inner: int, row: int, count: int, wide: bool, factor: Any
) -> None:
    """Write `count` rows from `row` on, times `factor`. The tile is used up."""
    step = lanes(tile)
    start = skip(array, row // inner * width * inner + row % inner if inner > 1 else row * width)
    if wide:
        for index in range((width + step - 1) // step):
            store(skip(start, index * step), width - index * step, tile[index] * factor)
    elif inner > 1 or width == 1:
        for column in range(width):
            store(skip(start, column * inner), count, tile[column] * factor)
    else:
        # The last columns go first, so that what spills into the next row is written over.
        for column in range((width - 1) // step * step, -1, -step):
            for index in range(column, column + step):
                tile[index] *= factor
            transpose(skip(tile, column))
            for lane in range(count):
                offset = lane * width + column
                store(skip(start, offset), count * width - offset, tile[column + lane])
