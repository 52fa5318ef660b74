"""The steps of `_solvers.ties`, on tiles."""

from typing import Any

from convfy._kernels.cpu.runtime.compiling import inlined
from convfy._kernels.cpu.runtime.simd import fma, full, maximum, minimum
from convfy._kernels.cpu.tile import FACTOR, Tile, row_sum


@inlined
def lead_share(heaviest: Any, rival: Any) -> Any:
    return 0.5 * (1.0 + heaviest - rival)


@inlined
def moved(mean: Any, change: Any) -> Any:
    return mean + minimum(maximum(change, -0.5 * mean), 0.5 * maximum(1.0 - mean, 0.0))


@inlined
def tilt(tile: Tile, favour: Any, length: int, nudge: float) -> None:
    """Scale the first `length` vectors of the mean, a simplex, and set `FACTOR` to normalise it."""
    total = full(favour, 0.0)
    for index in range(length):
        tile.mean[index] = fma(tile.mean[index], nudge * favour[index], tile.mean[index])
        total += tile.mean[index]
    tile.row[FACTOR] = 1.0 / row_sum(total, tile.wide)
