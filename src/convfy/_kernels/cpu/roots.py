"""Regula falsi with the Anderson-Bjorck rule, for a falling function in each lane."""

from typing import NamedTuple

from convfy._kernels.cpu.runtime.compiling import inlined
from convfy._kernels.cpu.runtime.simd import fma, full, maximum, minimum, where
from convfy._kernels.cpu.runtime.types import Mask, Vector

MAX_STEPS = 140
"""After the first steps every other one bisects, so this many reach the last bit of a float64."""
_STEPS_WITHOUT_BISECTION = 10


class Bracket(NamedTuple):
    low: Vector
    high: Vector
    over: Vector
    under: Vector
    """The function's values at the ends, or a share of them."""
    last: Vector


@inlined
def narrowed(
    bracket: Bracket, position: Vector, value: Vector, moves_low: Mask, moves_high: Mask
) -> Bracket:
    """Move either end to `position`, or both where its value is close enough to 0."""
    low, high, over, under, last = bracket
    # The Anderson-Bjorck rule: an end that stays again counts less, so that the steps do not creep.
    share = 1.0 - value / last
    share = where(value * last > 0.0, where(share > 0.0, share, 0.5), 1.0)
    return Bracket(
        where(moves_low, position, low),
        where(moves_high, position, high),
        where(moves_low, value, share * over),
        where(moves_high, value, share * under),
        value,
    )


@inlined
def next_position(bracket: Bracket, step: int) -> Vector:
    """Return where the straight line between the ends crosses 0, or their middle."""
    share = minimum(maximum(bracket.over / (bracket.over - bracket.under), 0.0), 1.0)
    share = full(share, 0.5) if step >= _STEPS_WITHOUT_BISECTION and step % 2 else share
    return fma(share, bracket.high - bracket.low, bracket.low)
