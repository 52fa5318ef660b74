"""Passing NumPy arrays of any type and shape to compiled code, as the address of their data.

Numba would take longer to check each array than a small batch takes to solve.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import NativeValue, intrinsic, models, register_model, unbox

_INT64 = ir.IntType(64)


class Address(types.Type):
    """The type of an argument that is a contiguous NumPy array, or None for the address 0."""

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
