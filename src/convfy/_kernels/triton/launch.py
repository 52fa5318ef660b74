"""The shapes of tiles, and starting a Triton program on the device of its tensors.

The shapes for long rows and for listed decisions were chosen by timings on an H100. The
others give a thread 8 numbers of a block, which keeps every program within its registers.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

MIN_INNER = 16
"""(N, C, L) scores with a shorter L are copied to (N * L, C)."""

ALIGNMENT = 16
"""Triton compiles a variant for the addresses and integers that are multiples of this."""

_binaries: dict[tuple[Any, ...], Any] = {}


class Shape(NamedTuple):
    height: int
    block: int
    warps: int


def rounded_up(count: int) -> int:
    """Return the first power of two that is at least `count`."""
    return 1 << (count - 1).bit_length()


@cache
def tile_shape(size: int, has_inner_axis: bool, is_heavy: bool) -> Shape:
    """Return the tile of the shared programs."""
    if has_inner_axis:
        block = min(rounded_up(size), 32)
        return Shape(min(1024 // block, 256), block, 4)
    if is_heavy or size <= 256:
        block = min(rounded_up(size), 2048)
        return Shape(min(max(1, 1024 // block), 256), block, max(4, block // 256))
    # A search works on one block's worth of peaks, so a small block makes it cheap, and lets other
    # programs load meanwhile. Too small a block hides more of the top scores behind the peaks.
    block = min(max(rounded_up(size) // 8, 256), 2048)
    return Shape(1, block, max(1, block // 512))


@cache
def slots_shape(
    size: int, n_decisions: int, itemsize: int, device: torch.device
) -> tuple[int, Shape]:
    """Return the number of slots and the tile for `pairwise`."""
    slots = min(rounded_up(n_decisions), 32)
    block = min(rounded_up(size), 256 if itemsize == 4 else 32)
    # A tile's rows wait for its slowest, so it stays low.
    height = min(max(1, 4096 // (slots * block * itemsize)), 32)
    # Four warps are faster where they do not spill registers, which depends on the GPU's age.
    fits = slots * block * itemsize <= 4096 or (itemsize == 4 and _capability(device) >= 9)
    return slots, Shape(height, block, 4 if fits and n_decisions <= 1024 else 8)


def _capability(device: torch.device) -> int:
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0


def count_programs(scores: Tensor, height: int) -> int:
    """Return how many tiles cover (N, C) or (N, C, L) scores."""
    if scores.ndim == 2:
        return -(-scores.shape[0] // height)
    return scores.shape[0] * -(-scores.shape[2] // height)


def launch(program: Any, programs: int, warps: int, *arguments: Any) -> None:
    """Start a program on the device of its first argument.

    Triton's own dispatch takes longer than most of these programs run. So a call that is like an
    earlier one starts that call's binary directly.
    """
    device = arguments[0].get_device()
    if device < 0 or torch.version.hip:  # the interpreter has no binaries, and AMD more variants
        with torch.cuda.device(device):
            program[(programs,)](*arguments, **_options(warps))
    elif device != torch.cuda.current_device():
        with torch.cuda.device(device):
            launch(program, programs, warps, *arguments)
    elif binary := _binaries.get(key := (program, warps, device, *_variant(program, arguments))):
        binary[programs, 1, 1](*arguments)
    else:
        _binaries[key] = program[(programs,)](*arguments, **_options(warps))


def _variant(program: Any, arguments: tuple[Any, ...]) -> list[Any]:
    """Return all that Triton's choice of a binary can depend on."""
    variant = list(arguments)
    for place in _run_time_arguments(program):
        argument = arguments[place]
        if type(argument) is int:
            variant[place] = argument == 1, argument % ALIGNMENT == 0, -(2**31) <= argument < 2**31
        elif isinstance(argument, Tensor):
            variant[place] = argument.dtype, argument.data_ptr() % ALIGNMENT == 0
        else:
            variant[place] = type(argument)
    return variant


@cache
def _run_time_arguments(program: Any) -> list[int]:
    return [it.num for it in program.params if not it.is_constexpr]


@cache
def _options(warps: int) -> dict[str, int]:
    # The blocks of a row are read once each, so staging them in shared memory gains nothing.
    options = {"num_warps": warps, "num_stages": 1, "enable_fp_fusion": True}
    # Unless it is told the true limit, NVIDIA's assembler spills to stay under a lower one.
    return options if torch.version.hip else options | {"maxnreg": 255}
