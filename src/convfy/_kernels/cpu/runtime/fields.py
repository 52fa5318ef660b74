"""Pointers whose elements have names, as the members of a C struct do.

A layout is a class whose annotations list the elements in order. `view_as(Layout)(pointer).name` is
`pointer[i]`, compiles to the same code, and can be assigned to.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from llvmlite import ir
from numba import types
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import (
    intrinsic,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    register_model,
)

Layout = TypeVar("Layout")


def same_as(name: str) -> Any:
    """Return the default of a field that reuses the memory of the earlier field `name`."""
    return name


def offsets_of(layout: type) -> dict[str, int]:
    """Return the index of each field."""
    offsets: dict[str, int] = {}
    for name in layout.__annotations__:
        default = vars(layout).get(name)
        offsets[name] = offsets[default] if type(default) is str else len({*offsets.values()})
    return offsets


def length_of(layout: type) -> int:
    """Return how many elements a layout takes."""
    return max(offsets_of(layout).values()) + 1


class FieldsType(types.CPointer):
    def __init__(self, layout: type, dtype: types.Type) -> None:
        super().__init__(dtype)
        self.layout, self.name = layout, f"{layout.__name__}({dtype})"

    @property
    def key(self) -> tuple[type, types.Type]:
        return self.layout, self.dtype


register_model(FieldsType)(models.PointerModel)


def view_as(layout: type[Layout]) -> Callable[[Any], Layout]:
    """Return an intrinsic that gives a pointer's elements the names of this layout."""

    def view(_: object, pointer: types.CPointer) -> Any:
        return FieldsType(layout, pointer.dtype)(pointer), lambda *given: given[3][0]

    return intrinsic(view)


@infer_getattr
class _FieldTypes(AttributeTemplate):
    key = FieldsType

    def generic_resolve(self, fields: FieldsType, name: str) -> types.Type | None:
        return fields.dtype if name in fields.layout.__annotations__ else None


def _element(builder: ir.IRBuilder, fields: FieldsType, pointer: ir.Value, name: str) -> ir.Value:
    return builder.gep(pointer, [ir.IntType(64)(offsets_of(fields.layout)[name])])


@lower_getattr_generic(FieldsType)
def _read(_: object, builder: ir.IRBuilder, fields: FieldsType, pointer: Any, name: str) -> Any:
    return builder.load(_element(builder, fields, pointer, name))


@lower_setattr_generic(FieldsType)
def _write(_: object, builder: ir.IRBuilder, signature: Any, values: Any, name: str) -> None:
    builder.store(values[1], _element(builder, signature.args[0], values[0], name))
