"""Moving vectors between arrays and scratch space.

An array holds float32, float64, int64, or bfloat16 as int16. Loads and stores convert to and from
the vector's type.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import NativeValue, intrinsic, models, register_model, unbox

from convfy._kernels.cpu.runtime.simd import VECTOR_BYTES, VectorType, broadcast, call_llvm, shuffle

_INT64, _INT32 = ir.IntType(64), ir.IntType(32)


@intrinsic
def vectors(_: Any, scratch: Any) -> Any:
    """A pointer to the aligned vectors in `scratch`, which needs one vector to spare."""
    pointer = types.CPointer(VectorType(scratch.dtype))

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = context.make_array(scratch)(context, builder, values[0]).data
        address = builder.add(builder.ptrtoint(data, _INT64), _INT64(VECTOR_BYTES - 1))
        address = builder.and_(address, _INT64(-VECTOR_BYTES))
        return builder.inttoptr(address, context.get_value_type(pointer))

    return pointer(scratch), emit


@intrinsic
def advance(_: Any, pointer: Any, count: Any) -> Any:
    """`pointer`, moved on by `count` of what it points to."""
    return pointer(pointer, types.intp), lambda _, builder, __, values: builder.gep(
        values[0], [values[1]]
    )


@intrinsic
def as_scalars(_: Any, pointer: Any) -> Any:
    """The same memory as numbers: lane j of vector i is at `i * lanes + j`."""
    result = types.CPointer(pointer.dtype.dtype)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(values[0], context.get_value_type(result))

    return result(pointer), emit


@intrinsic
def load(_: Any, pointer: Any, count: Any, fill: Any) -> Any:
    """A vector of the `count` numbers at `pointer`, and of the vector `fill` in any later lanes."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        stored = ir.VectorType(context.get_value_type(pointer.dtype), fill.lanes)
        address = builder.bitcast(values[0], stored.as_pointer())
        result = cgutils.alloca_once(builder, values[2].type)
        # Masked loads and stores are slow on some processors, so a whole vector goes without.
        with builder.if_else(_is_whole(builder, values[1], fill), likely=True) as (whole, part):
            with whole:
                raw = builder.load(address, align=1)
                builder.store(_as_floats(builder, raw, values[2].type), result)
            with part:
                mask = _first_lanes(builder, values[1], fill)
                name = f"llvm.masked.load.{_spelling(stored)}.p0"
                raw = call_llvm(builder, name, stored, address, _INT32(1), mask, stored(None))
                floats = _as_floats(builder, raw, values[2].type)
                builder.store(builder.select(mask, floats, values[2]), result)
        return builder.load(result)

    return fill(pointer, types.intp, fill), emit


@intrinsic
def store(_: Any, pointer: Any, count: Any, vector: Any) -> Any:
    """Write at most `count` lanes of `vector` at `pointer`. In int64, NaN becomes -1."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        stored = ir.VectorType(context.get_value_type(pointer.dtype), vector.lanes)
        address = builder.bitcast(values[0], stored.as_pointer())
        raw = _as_stored(builder, values[2], stored)
        with builder.if_else(_is_whole(builder, values[1], vector), likely=True) as (whole, part):
            with whole:
                builder.store(raw, address, align=1)
            with part:
                name, mask = _spelling(stored), _first_lanes(builder, values[1], vector)
                name = f"llvm.masked.store.{name}.p0"
                call_llvm(builder, name, ir.VoidType(), raw, address, _INT32(1), mask)
        return context.get_dummy_value()

    return types.none(pointer, types.intp, vector), emit


def _is_whole(builder: Any, count: Any, vector: Any) -> Any:
    return builder.icmp_signed(">=", count, _INT64(vector.lanes))


def _first_lanes(builder: Any, count: Any, vector: Any) -> Any:
    count = broadcast(builder, builder.trunc(count, _INT32), vector.lanes)
    return builder.icmp_signed("<", count.type(list(range(vector.lanes))), count)


def _spelling(stored: Any) -> str:
    return f"v{stored.count}{stored.element.intrinsic_name}"


def _as_floats(builder: Any, raw: Any, floats: Any) -> Any:
    words = ir.VectorType(_INT32, floats.count)
    if raw.type == floats:
        return raw
    if raw.type.element == ir.IntType(16):
        return builder.bitcast(builder.shl(builder.zext(raw, words), words(16)), floats)
    if raw.type.element == _INT64:
        # Only AVX-512 converts int64 at once. A number that does not fit int32 is no index.
        low = builder.trunc(raw, words)
        fits = builder.icmp_signed("==", builder.sext(low, raw.type), raw)
        return builder.select(fits, builder.sitofp(low, floats), floats(float("nan")))
    is_wider = raw.type.element == ir.DoubleType()
    return builder.fptrunc(raw, floats) if is_wider else builder.fpext(raw, floats)


def _as_stored(builder: Any, floats: Any, stored: Any) -> Any:
    words = ir.VectorType(_INT32, stored.count)
    if floats.type == stored:
        return floats
    if stored.element == _INT64:
        floats = builder.select(
            builder.fcmp_ordered("ord", floats, floats), floats, floats.type(-1.0)
        )
        return builder.sext(builder.fptosi(floats, words), stored)
    # bfloat16 is the upper half of float32, rounded to the nearest and at a tie to even.
    bits = builder.bitcast(floats, words)
    rounding = builder.add(builder.and_(builder.lshr(bits, words(16)), words(1)), words(0x7FFF))
    return builder.trunc(builder.lshr(builder.add(bits, rounding), words(16)), stored)


@intrinsic
def transpose(_: Any, pointer: Any) -> Any:
    """Transpose, in place, the square of as many vectors as a vector has lanes."""
    lanes = pointer.dtype.lanes
    in_16_bytes = 128 // pointer.dtype.dtype.bitwidth

    def interleaved(unit: int, within: int, is_high: bool) -> list[int]:
        """Interleave runs of `unit` lanes from one half of each group of `within` lanes."""
        return [
            group + is_high * within // 2 + run + lane + side * lanes
            for group in range(0, lanes, within)
            for run in range(0, within // 2, unit)
            for side in (0, 1)
            for lane in range(unit)
        ]

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        places = [builder.gep(values[0], [_INT64(index)]) for index in range(lanes)]
        rows = [builder.load(place) for place in places]
        # Interleaving the two halves log2(n) times transposes n by n. That is done inside each 16
        # bytes first and then between them, because AVX2 has one instruction for each such step.
        for unit, within in ((1, in_16_bytes), (in_16_bytes, lanes)):
            count = within // unit
            orders = [interleaved(unit, within, high) for high in (False, True)]
            for start in (first for first in range(lanes) if first % within < unit):
                part = rows[start : start + count * unit : unit]
                for _ in range(count.bit_length() - 1):
                    halves = zip(part, part[count // 2 :], strict=False)
                    part = [shuffle(builder, *pair, order) for pair in halves for order in orders]
                rows[start : start + count * unit : unit] = part
        for row, place in zip(rows, places, strict=True):
            builder.store(row, place)
        return context.get_dummy_value()

    return types.none(pointer), emit


class Address(types.Type):
    """The type of an argument that is a contiguous NumPy array, or None for the address 0.

    Numba would take longer to check each array's type than a small batch takes to solve.
    """

    def __init__(self) -> None:
        super().__init__("address")


@register_model(Address)
class _AddressModel(models.PrimitiveModel):
    def __init__(self, manager: Any, address: Address) -> None:
        super().__init__(manager, address, _INT64)


ADDRESS = Address()


@unbox(Address)
def _address_of_data(_: Any, value: Any, unboxing: Any) -> Any:
    builder, result = unboxing.builder, unboxing.builder.alloca(_INT64)
    builder.store(_INT64(0), result)
    with builder.if_then(builder.icmp_unsigned("!=", value, unboxing.pyapi.borrow_none())):
        # In NumPy's binary interface, this pointer follows the header that every object has.
        field = builder.add(builder.ptrtoint(value, _INT64), _INT64(object.__basicsize__))
        builder.store(builder.load(builder.inttoptr(field, _INT64.as_pointer())), result)
    return NativeValue(builder.load(result))


@intrinsic
def address_of(_: Any, array: Any) -> Any:
    """The address of the first element of an array that Numba knows."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.ptrtoint(context.make_array(array)(context, builder, values[0]).data, _INT64)

    return types.int64(array), emit


@intrinsic
def pointer_at(_: Any, address: Any, like: Any) -> Any:
    """A pointer to the numbers at `address`, of a type such as `np.int64`, or an array's."""
    result = types.CPointer(like.dtype)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(result))

    return result(address, like), emit
