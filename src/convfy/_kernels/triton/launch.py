"""The shapes of tiles, and starting a Triton program on the device of its tensors.

No shape has been tuned on a GPU. They give a thread 8 to 16 numbers of a block, which keeps every
program within its registers.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

LEAST_INNER = 16
"""Planes with fewer rows side by side are copied to rows."""

ALIGNMENT = 16
"""Triton compiles a variant for the addresses and integers that are multiples of this."""


class Shape(NamedTuple):
    height: int
    block: int
    warps: int


def rounded_up(count: int) -> int:
    """Return the first power of two that is at least `count`."""
    return 1 << (count - 1).bit_length()


@cache
def tile_shape(size: int, is_planes: bool, is_heavy: bool) -> Shape:
    """Return the tile of the shared programs."""
    if is_planes:
        block = min(rounded_up(size), 32)
        return Shape(min(1024 // block, 256), block, 4)
    # Rows that are not aligned are read one number at a time, which takes more registers. Wide
    # blocks leave so few rows in flight that a second pass finds them in the cache.
    widest, numbers_per_warp = (2048, 256) if is_heavy or size % 16 else (8192, 512)
    block = min(rounded_up(size), widest)
    return Shape(min(max(1, 1024 // block), 256), block, max(4, block // numbers_per_warp))


@cache
def slots_shape(size: int, n_decisions: int, itemsize: int) -> tuple[int, Shape]:
    """Return the number of slots and the tile for `pairwise`."""
    slots, block = (
        min(rounded_up(n_decisions), 32),
        min(rounded_up(size), 128 if itemsize == 4 else 32),
    )
    # A tile's rows wait for its slowest, so it stays low.
    height = min(max(1, 4096 // (slots * block * itemsize)), 32)
    is_small = slots * block * itemsize <= 4096 and n_decisions <= 1024
    return slots, Shape(height, block, 4 if is_small else 8)


def count_programs(scores: Tensor, height: int) -> int:
    """Return how many tiles cover rows or planes of scores."""
    if scores.ndim == 2:
        return -(-scores.shape[0] // height)
    return scores.shape[0] * -(-scores.shape[2] // height)


def launch(program: Any, programs: int, warps: int, first: Tensor, *arguments: Any) -> None:
    """Start a program. Triton takes the current device, wherever the tensors are."""
    if first.is_cuda and first.get_device() != torch.cuda.current_device():
        with torch.cuda.device(first.device):
            return launch(program, programs, warps, first, *arguments)
    program[(programs,)](first, *arguments, **_options(warps))
    return None


@cache
def _options(warps: int) -> dict[str, int]:
    # The blocks of a row are read once each, so staging them in shared memory gains nothing.
    options = {"num_warps": warps, "num_stages": 1, "enable_fp_fusion": True}
    # Unless it is told the true limit, NVIDIA's assembler spills to stay under a lower one. With
    # 16 warps its thrift is wanted, as it fits two programs on a multiprocessor.
    return options if torch.version.hip or warps == 16 else options | {"maxnreg": 255}
