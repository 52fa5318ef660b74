"""What a task gives the shared Triton programs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from convfy._kernels.triton.tile import Rows

_NO_NUMBERS = np.zeros(1)


@triton.jit
def no_constant(rows: Rows, shares: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Serve a task in which each class has a decision of loss 0."""
    return tl.zeros_like(shares)


class Regrets(NamedTuple):
    """Listed decisions, in units of the spread. The first axes are missing if all rows agree."""

    table: Tensor
    """Each cost above its class's lowest, as [row, decision, class]."""
    least: Tensor
    """Each class's lowest cost above the lowest of all, as [row, class]."""
    row_weights: Tensor | None = None
    """The weight of each row."""


class Stages(NamedTuple):
    """A task's Triton functions and numbers. `found` is three numbers for each row."""

    search: Any
    """`(tile) -> found, offset`. The conjugate is that of the shifted scores plus the offset."""
    shifted: Any
    """`(rows, scores, columns, found) -> block`. On the simplex a row's largest is 0."""
    solution: Callable[..., Any]
    """Returns what the task's solver would have found. It takes the scores, and the three numbers
    or the weights of listed decisions."""
    decide: Any = None
    """`(tile, decisions)` writes the heaviest decision of a closed form."""
    table: np.ndarray = _NO_NUMBERS
    """What `Rows.table` points to. It does not depend on the strength."""
    constant: Any = no_constant
    """`(rows, shares, columns) -> block`, each label's part of the convolved entropy."""
    priority: Any = None
    """`(rows, scores, found, top probability) -> block`, for logits in one launch: each class's
    priority in `_solvers.ties.tilt`, less the mean priority."""
    decision_shape: tuple[int, ...] = ()
    has_level: bool = False
    """Whether the first number found is a level, below which all scores are shifted alike. The
    sums of `Tile` then spare a second pass over a wide row."""
    is_heavy: bool = False
    """Whether the stages need too many registers for the widest block."""
    regrets: Callable[..., Regrets] | None = None
    """For listed decisions, which `pairwise` solves first. It takes the scores and any costs."""
