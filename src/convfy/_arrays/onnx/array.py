"""The symbolic array, with NumPy's operators, indexing and rules for types."""

from collections.abc import Callable, Iterator
from functools import partialmethod
from typing import Any, NoReturn

import numpy as np

from convfy._arrays.onnx import graph


class RowCount(int):
    """The length of an array's first axis, which only the running graph knows."""

    array: "Symbolic"


class Symbolic:
    """An array of an ONNX graph that is being recorded."""

    __array_ufunc__ = None  # so that NumPy's operators defer to these

    def __init__(self, value: graph.Value, reshaped_from: "Symbolic | None" = None) -> None:
        self.value, self._reshaped_from = value, reshaped_from
        self.dtype, self.ndim = value.example.dtype, value.example.ndim

    @property
    def shape(self) -> tuple[int, ...]:
        if self.value.is_constant or not self.ndim:
            return self.value.example.shape
        rows = RowCount()
        rows.array = self
        return rows, *self.value.example.shape[1:]

    @property
    def T(self) -> "Symbolic":
        return record("Transpose", [self], self.value.example.T)

    def __array__(self, *arguments: Any, **options: Any) -> NoReturn:
        raise NotImplementedError("code that needs NumPy's arrays cannot be exported to ONNX")

    def __bool__(self) -> NoReturn:
        raise NotImplementedError("code that branches on values cannot be exported to ONNX")

    def __iter__(self) -> Iterator["Symbolic"]:
        return map(constant, self.value.example if self.value.is_constant else np.asarray(self))

    def reshape(self, shape: tuple[int, ...]) -> "Symbolic":
        """Return it in another shape, with the same first axis."""
        source = self if self._reshaped_from is None else self._reshaped_from
        example = source.value.example.reshape(shape)
        if example.shape == source.value.example.shape:
            return source
        # ONNX reads a length of 0 as that of the input.
        return Symbolic(record("Reshape", [source, example.shape], example).value, source)

    def __getitem__(self, key: Any) -> "Symbolic":
        keys = list(key) if isinstance(key, tuple) else [key]
        example = self.value.example[tuple(map(example_of, keys))]
        skipped = self.ndim - sum(it is not None and it is not ... for it in keys)
        result, axis = self, 0
        for index in keys:
            if index is ...:
                axis += skipped
            elif index is not None:
                before, result = result.ndim, _index_axis(result, axis, index)
                axis += 1 + result.ndim - before
        return result.reshape(np.shape(example))

    def __ne__(self, other: Any) -> "Symbolic":  # type: ignore[override]
        return ~elementwise("Equal", np.equal, self, other)

    def __rshift__(self, bits: int) -> "Symbolic":
        return self // 2**bits

    def __invert__(self) -> "Symbolic":
        return elementwise("Not", np.logical_not, self)

    def __neg__(self) -> "Symbolic":
        return elementwise("Neg", np.negative, self)

    def _operate(self, operator: str, function: Any, other: Any) -> "Symbolic":
        return elementwise(operator, function, self, other)

    def _operate_reflected(self, operator: str, function: Any, other: Any) -> "Symbolic":
        return elementwise(operator, function, other, self)

    __add__ = __radd__ = partialmethod(_operate, "Add", np.add)
    __mul__ = __rmul__ = partialmethod(_operate, "Mul", np.multiply)
    __and__ = __rand__ = partialmethod(_operate, "And", np.logical_and)
    __or__ = __ror__ = partialmethod(_operate, "Or", np.logical_or)
    __sub__ = partialmethod(_operate, "Sub", np.subtract)
    __rsub__ = partialmethod(_operate_reflected, "Sub", np.subtract)
    __truediv__ = partialmethod(_operate, "Div", np.divide)
    __rtruediv__ = partialmethod(_operate_reflected, "Div", np.divide)
    __floordiv__ = partialmethod(_operate, "Div", np.floor_divide)  # of counts
    __pow__ = partialmethod(_operate, "Pow", np.power)
    __rpow__ = partialmethod(_operate_reflected, "Pow", np.power)
    __mod__ = partialmethod(_operate, "Mod", np.remainder)
    __matmul__ = partialmethod(_operate, "MatMul", np.matmul)
    __lt__ = partialmethod(_operate, "Less", np.less)
    __le__ = partialmethod(_operate, "LessOrEqual", np.less_equal)
    __gt__ = partialmethod(_operate, "Greater", np.greater)
    __ge__ = partialmethod(_operate, "GreaterOrEqual", np.greater_equal)
    __eq__ = partialmethod(_operate, "Equal", np.equal)


def constant(values: Any, dtype: Any = None) -> Symbolic:
    """Return numbers or text as a symbolic array. One that is symbolic already is only cast."""
    if isinstance(values, Symbolic):
        return values if dtype is None else astype(values, dtype)
    return Symbolic(graph.current().constant(np.asarray(values, dtype)))


def record(operator: str, inputs: list[Any], example: Any, **attributes: Any) -> Symbolic:
    """Record an operator. `example` is what NumPy gives for the inputs' examples."""
    values = [constant(it).value for it in inputs]
    if all(value.is_constant for value in values):
        return constant(example)
    return Symbolic(graph.current().operator(operator, values, [example], **attributes)[0])


def example_of(array: Any) -> Any:
    """Return what stands for a symbolic array in NumPy, and anything else as it is."""
    return array.value.example if isinstance(array, Symbolic) else array


def astype(array: Symbolic, dtype: Any) -> Symbolic:
    if array.dtype == dtype:
        return array
    return record("Cast", [array], array.value.example.astype(dtype), to=graph.type_of(dtype))


def elementwise(operator: str, function: Callable[..., Any], *operands: Any) -> Symbolic:
    """Record an operator whose inputs have one type: the one that NumPy would give them."""
    examples = [example_of(it) for it in operands]
    example = function(*examples)
    dtype = np.result_type(*examples) if example.dtype == bool else example.dtype
    is_identity = isinstance(operands[-1], float) and _IDENTITIES.get(operator) == operands[-1]
    if is_identity:
        return constant(operands[0], dtype)
    return record(operator, [constant(it, dtype) for it in operands], example)


_IDENTITIES = {"Add": 0.0, "Sub": 0.0, "Mul": 1.0, "Div": 1.0}


def _index_axis(array: Symbolic, axis: int, index: Any) -> Symbolic:
    """Index one axis. If that only drops an axis of length 1, the caller's reshape does it."""
    length = array.value.example.shape[axis]
    if isinstance(index, slice):
        if index.step not in (None, 1):
            return _index_axis(array, axis, np.arange(length)[index])
        if index.indices(length) == (0, length, 1):
            return array
        start, stop, _ = index.indices(length)
        example = array.value.example[(*[slice(None)] * axis, index)]
        return record("Slice", [array, [start], [stop], [axis]], example)
    if isinstance(index, int) and length == 1:
        return array
    index = constant(index, np.int64)
    example = np.take(array.value.example, index.value.example, axis)
    return record("Gather", [array, index], example, axis=axis)
