"""Moving vectors between arrays and scratch space. Arrays are C-contiguous; offsets are flat."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from convfy._kernels.cpu.runtime.simd import (
    VECTOR_BYTES,
    Vector,
    broadcast,
    call_llvm,
    shuffle,
    suffix,
)

_INT64 = ir.IntType(64)


def _data(context: Any, builder: Any, kind: Any, array: Any) -> Any:
    return context.make_array(kind)(context, builder, array).data


def _first_lanes(builder: Any, count: Any, lanes: int) -> Any:
    """Emit a mask of the lanes below `count`, which may be any integer."""
    count = builder.select(builder.icmp_signed("<", count, _INT64(lanes)), count, _INT64(lanes))
    count = broadcast(builder, builder.trunc(count, ir.IntType(32)), lanes)
    return builder.icmp_signed("<", count.type(list(range(lanes))), count)


@intrinsic
def vectors(_: Any, scratch: Any) -> Any:
    """A pointer to the aligned vectors in `scratch`, which needs one vector to spare."""
    pointer = types.CPointer(Vector(scratch.dtype))

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = builder.ptrtoint(_data(context, builder, scratch, values[0]), _INT64)
        address = builder.and_(
            builder.add(address, _INT64(VECTOR_BYTES - 1)), _INT64(-VECTOR_BYTES)
        )
        return builder.inttoptr(address, context.get_value_type(pointer))

    return pointer(scratch), emit


@intrinsic
def skip(_: Any, pointer: Any, count: Any) -> Any:
    """`pointer`, moved on by `count` vectors."""
    return pointer(pointer, types.intp), lambda _, builder, __, values: builder.gep(
        values[0], [values[1]]
    )


@intrinsic
def numbers(_: Any, pointer: Any) -> Any:
    """The same memory as numbers: lane j of vector i is at `i * lanes + j`."""
    result = types.CPointer(pointer.dtype.dtype)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(values[0], context.get_value_type(result))

    return result(pointer), emit


@intrinsic
def load(_: Any, array: Any, offset: Any, count: Any, fill: Any) -> Any:
    """A vector of the `count` numbers from `offset` on, and `fill` in any lanes after them."""
    vector = Vector(array.dtype)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = context.get_value_type(vector)
        address = builder.gep(_data(context, builder, array, values[0]), [values[1]])
        return call_llvm(
            builder,
            f"llvm.masked.load.{suffix(kind)}.p0",
            kind,
            builder.bitcast(address, kind.as_pointer()),
            ir.IntType(32)(1),
            _first_lanes(builder, values[2], vector.lanes),
            broadcast(builder, values[3], vector.lanes),
        )

    return vector(array, types.intp, types.intp, array.dtype), emit


@intrinsic
def store(_: Any, array: Any, offset: Any, count: Any, vector: Any) -> Any:
    """Write at most `count` lanes of `vector` from `offset` on."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = values[3].type
        address = builder.gep(_data(context, builder, array, values[0]), [values[1]])
        call_llvm(
            builder,
            f"llvm.masked.store.{suffix(kind)}.p0",
            ir.VoidType(),
            values[3],
            builder.bitcast(address, kind.as_pointer()),
            ir.IntType(32)(1),
            _first_lanes(builder, values[2], vector.lanes),
        )
        return context.get_dummy_value()

    return types.none(array, types.intp, types.intp, vector), emit


@intrinsic
def transpose(_: Any, pointer: Any) -> Any:
    """Transpose, in place, the square of as many vectors as a vector has lanes."""
    lanes = pointer.dtype.lanes
    half = lanes // 2
    # Interleaving the two halves log2(lanes) times is a transposition.
    low = [index // 2 + index % 2 * lanes for index in range(lanes)]
    high = [index + half for index in low]

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        places = [builder.gep(values[0], [_INT64(index)]) for index in range(lanes)]
        rows = [builder.load(place) for place in places]
        for _ in range(lanes.bit_length() - 1):
            rows = [
                shuffle(builder, rows[index], rows[index + half], order)
                for index in range(half)
                for order in (low, high)
            ]
        for row, place in zip(rows, places, strict=True):
            builder.store(row, place)
        return context.get_dummy_value()

    return types.none(pointer), emit
