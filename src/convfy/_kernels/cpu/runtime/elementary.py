"""VectorType `exp` and `log`, accurate to about one unit in the last place."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from convfy._kernels.cpu.runtime.simd import call_llvm, suffix

# log(2) in two parts. The first has 9 bits, so that its product with any exponent is exact.
_LOG2_HEAD = 0.693359375
_LOG2_TAIL = -2.1219444005469058e-4


class _Emitter:
    """Constants and multiply-adds for one vector type."""

    def __init__(self, context: Any, builder: Any, vector: Any) -> None:
        self.builder = builder
        self.limits = np.finfo(str(vector.dtype))
        self.floats = context.get_value_type(vector)
        self.integers = ir.VectorType(ir.IntType(self.limits.bits), vector.lanes)

    def real(self, value: float) -> Any:
        return self.floats([float(self.limits.dtype.type(value))] * self.floats.count)

    def whole(self, value: int) -> Any:
        return self.integers([value] * self.floats.count)

    def fma(self, *operands: Any) -> Any:
        return call_llvm(
            self.builder, f"llvm.fmuladd.{suffix(self.floats)}", self.floats, *operands
        )

    def polynomial(self, variable: Any, coefficients: list[float]) -> Any:
        value = self.real(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            value = self.fma(value, variable, self.real(coefficient))
        return value


def _exp_coefficients(bits: int) -> list[float]:
    """Return a polynomial within half a unit of exp from -log(2) / 2 to log(2) / 2, and 1 at 0."""
    if bits == 64:
        return [1 / math.factorial(n) for n in range(14)]
    # Interpolating at Chebyshev's points takes one degree less than Taylor's series.
    ends = -math.log(2) / 2, math.log(2) / 2
    slope = np.polynomial.Chebyshev.interpolate(lambda x: np.expm1(x) / x, 5, ends)
    return [1.0, *map(float, slope.convert(kind=np.polynomial.Polynomial).coef)]


@intrinsic
def exp(_: Any, vector: Any) -> Any:
    """The exponential of lanes that are at most 0. Results too small to be normal are 0."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        code, power = _Emitter(context, builder, vector), values[0]
        limits = code.limits
        # Adding this rounds to a whole number, and leaves the biased exponent in the low bits.
        rounder = code.real(1.5 * 2.0**limits.nmant + limits.maxexp - 1)
        rounded = code.fma(power, code.real(1 / math.log(2)), rounder)
        exponent = builder.fsub(rounded, rounder)
        rest = code.fma(exponent, code.real(-_LOG2_HEAD), power)
        rest = code.fma(exponent, code.real(-_LOG2_TAIL), rest)
        series = code.polynomial(rest, _exp_coefficients(limits.bits))
        scale = builder.shl(builder.bitcast(rounded, code.integers), code.whole(limits.nmant))
        result = builder.fmul(series, builder.bitcast(scale, code.floats))
        vanishes = builder.fcmp_ordered("<", power, code.real(math.log(limits.tiny) + 1))
        return builder.select(vanishes, code.real(0.0), result)

    return vector(vector), emit


@intrinsic
def log(_: Any, vector: Any) -> Any:
    """The logarithm of lanes that are positive, finite and normal."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        code = _Emitter(context, builder, vector)
        limits = code.limits
        # Split the value into 2**exponent and a fraction between sqrt(1/2) and sqrt(2).
        pattern = builder.bitcast(values[0], code.integers)
        edge = builder.bitcast(code.real(math.sqrt(0.5)), code.integers)
        exponent = builder.ashr(builder.sub(pattern, edge), code.whole(limits.nmant))
        fraction = builder.sub(pattern, builder.shl(exponent, code.whole(limits.nmant)))
        fraction, one = builder.bitcast(fraction, code.floats), code.real(1.0)
        # log(fraction) = 2 atanh(ratio), and |ratio| < 0.172 makes the series short.
        ratio = builder.fdiv(builder.fsub(fraction, one), builder.fadd(fraction, one))
        terms = 5 if limits.bits == 32 else 11
        series = code.polynomial(
            builder.fmul(ratio, ratio), [2 / (2 * n + 1) for n in range(terms)]
        )
        exponent = builder.sitofp(exponent, code.floats)
        return code.fma(exponent, code.real(math.log(2)), builder.fmul(ratio, series))

    return vector(vector), emit
