"""A vector type for Numba, so that kernels state their vector instructions.

A vector is one register of float32 or float64. Arithmetic and comparisons work lane by lane,
numbers are broadcast, and no fast-math flag is ever set, so NaN and infinity behave. Each function
here is a Numba intrinsic: it takes types and emits LLVM code.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable


def _has_wide_registers() -> bool:
    features = config.CPU_FEATURES
    features = binding.get_host_cpu_features().flatten() if features is None else features
    return "+avx512f" in features


VECTOR_BYTES = 64 if _has_wide_registers() else 32
"""LLVM splits a vector where registers are narrower still, as on Arm."""

_INT32 = ir.IntType(32)


class VectorType(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        self.lanes = 8 * VECTOR_BYTES // dtype.bitwidth
        super().__init__(f"Vector({dtype}, {self.lanes})")


class MaskType(types.Type):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"Mask({lanes})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


@register_model(MaskType)
class _MaskModel(models.PrimitiveModel):
    def __init__(self, manager: Any, mask: MaskType) -> None:
        super().__init__(manager, mask, ir.VectorType(ir.IntType(1), mask.lanes))


def shuffle(builder: Any, left: Any, right: Any, order: list[int]) -> Any:
    """Emit a vector whose lanes are taken from `left` followed by `right`."""
    return builder.shuffle_vector(left, right, ir.VectorType(_INT32, len(order))(order))


def broadcast(builder: Any, value: Any, lanes: int) -> Any:
    """Emit a vector with `value` in each lane."""
    single = builder.insert_element(ir.VectorType(value.type, 1)(ir.Undefined), value, _INT32(0))
    return shuffle(builder, single, single, [0] * lanes)


def call_llvm(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Emit a call to the LLVM intrinsic `name`."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def suffix(vector: Any) -> str:
    """Return how the names of LLVM's intrinsics spell this vector type."""
    return f"v{vector.count}{vector.element.intrinsic_name}"


def _vector_among(*kinds: Any) -> VectorType | None:
    vectors = {kind for kind in kinds if isinstance(kind, VectorType)}
    fits = len(vectors) == 1 and all(isinstance(kind, VectorType | types.Number) for kind in kinds)
    return vectors.pop() if fits else None


def _as_vectors(context: Any, builder: Any, kinds: Any, values: Any) -> list[Any]:
    vector = _vector_among(*kinds)
    assert vector is not None
    return [
        value
        if kind == vector
        else broadcast(builder, context.cast(builder, value, kind, vector.dtype), vector.lanes)
        for kind, value in zip(kinds, values, strict=True)
    ]


def _define(function: Any, emit: Callable[[Any, Any, Any], Any], compares: bool = False) -> None:
    """Teach Numba a function of two vectors, or of a vector and a number."""

    @type_callable(function)
    def _(context: Any) -> Any:
        def result(left: Any, right: Any) -> Any:
            vector = _vector_among(left, right)
            return MaskType(vector.lanes) if vector is not None and compares else vector

        return result

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(builder, *_as_vectors(context, builder, signature.args, values))

    for kinds in ((VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)):
        lower_builtin(function, *kinds)(lower)


def _larger(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def _smaller(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", left, right), left, right)


def _add(builder: Any, left: Any, right: Any) -> Any:
    return builder.fadd(left, right)


def maximum(left: Any, right: Any) -> Any:
    """The larger of each pair of lanes; `right` if either is NaN, as the processor has it."""


def minimum(left: Any, right: Any) -> Any:
    """The smaller of each pair of lanes; `right` if either is NaN."""


def _define_operators() -> None:
    _define(maximum, _larger)
    _define(minimum, _smaller)
    for name, method in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
        for function in (getattr(operator, name), getattr(operator, f"i{name}")):
            _define(function, getattr(ir.IRBuilder, method))
    for name, sign in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "=="}.items():
        _define(getattr(operator, name), _comparison(sign), compares=True)
    for name in ("and_", "or_"):
        _define_on(MaskType, getattr(operator, name), 2, getattr(ir.IRBuilder, name))
    _define_on(MaskType, operator.invert, 1, ir.IRBuilder.not_)
    _define_on(VectorType, operator.neg, 1, ir.IRBuilder.fneg)


def _comparison(sign: str) -> Callable[[Any, Any, Any], Any]:
    return lambda builder, left, right: builder.fcmp_ordered(sign, left, right)


def _define_on(kind: type, function: Any, arity: int, emit: Callable[..., Any]) -> None:
    """Teach Numba a function whose arguments and result all have one type."""

    def unary(value: Any) -> Any:
        return value if isinstance(value, kind) else None

    def binary(left: Any, right: Any) -> Any:
        return unary(left) if left == right else None

    type_callable(function)(lambda context: unary if arity == 1 else binary)
    lower_builtin(function, *[kind] * arity)(lambda _, builder, __, values: emit(builder, *values))


_define_operators()


@intrinsic
def full(_: Any, like: Any, value: Any) -> Any:
    """A vector with `value` in each lane, of the type of `like`: a vector or a pointer to some."""
    vector = like if isinstance(like, VectorType) else like.dtype

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _as_vectors(context, builder, (vector, value), values)[1]

    return vector(like, value), emit


@intrinsic
def lanes(_: Any, pointer: Any) -> Any:
    """The number of lanes in the vectors at `pointer`."""
    return types.intp(pointer), lambda context, *_: context.get_constant(
        types.intp, pointer.dtype.lanes
    )


@intrinsic
def fma(_: Any, left: Any, right: Any, addend: Any) -> Any:
    """`left * right + addend`, in one instruction where the processor has it."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        values = _as_vectors(context, builder, signature.args, values)
        kind = values[0].type
        return call_llvm(builder, f"llvm.fmuladd.{suffix(kind)}", kind, *values)

    vector = _vector_among(left, right, addend)
    return vector and (vector(left, right, addend), emit)


def _lane_by_lane(name: str) -> Any:
    def function(_: Any, vector: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            kind = values[0].type
            return call_llvm(builder, f"llvm.{name}.{suffix(kind)}", kind, *values)

        return vector(vector), emit

    return intrinsic(function)


sqrt = _lane_by_lane("sqrt")
absolute = _lane_by_lane("fabs")
floor = _lane_by_lane("floor")


@intrinsic
def lane_numbers(_: Any, pointer: Any) -> Any:
    """A vector of 0, 1, 2, ..., of the type at `pointer`."""
    vector = pointer.dtype

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return context.get_value_type(vector)([float(lane) for lane in range(vector.lanes)])

    return vector(pointer), emit


@intrinsic
def where(_: Any, mask: Any, chosen: Any, other: Any) -> Any:
    """`chosen` in the lanes where `mask` is set, and `other` elsewhere."""
    vector = VectorType(types.float32 if mask.lanes * 4 == VECTOR_BYTES else types.float64)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.select(
            values[0], *_as_vectors(context, builder, (vector, chosen, other), values)[1:]
        )

    return vector(mask, chosen, other), emit


@intrinsic
def any_lane(_: Any, mask: Any) -> Any:
    """True if any lane of `mask` is set: an integer whose bit i is lane i."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.zext(builder.bitcast(values[0], ir.IntType(mask.lanes)), ir.IntType(64))

    return types.int64(mask), emit


@intrinsic
def lane(_: Any, vector: Any, index: Any) -> Any:
    """One lane of a vector, as a number."""
    return vector.dtype(vector, index), lambda _, builder, __, values: builder.extract_element(
        *values
    )


def _reduction(combine: Callable[[Any, Any, Any], Any]) -> Any:
    def reduce(_: Any, vector: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            value, distance = values[0], vector.lanes // 2
            while distance:
                partners = [index ^ distance for index in range(vector.lanes)]
                value = combine(builder, value, shuffle(builder, value, value, partners))
                distance //= 2
            return value

        return vector(vector), emit

    return intrinsic(reduce)


sum_of_lanes = _reduction(_add)
"""The sum of all lanes, in each lane."""

max_of_lanes = _reduction(_larger)
"""The largest lane, in each lane."""
