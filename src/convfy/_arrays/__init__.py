"""Array operations for NumPy, torch and JAX alike, beyond those of the array API standard.

Each library has a `Backend`, which `backend_of` finds from an array's type.
"""

import sys
import typing
from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from convfy._arrays.backend import Backend
from convfy._arrays.types import Array, Namespace, SameArray

Method = TypeVar("Method", bound=Callable[..., Any])

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

NUMPY = Backend()
_BY_TYPE: dict[type, Backend] = {}


def backend_of(array: object) -> Backend:
    """Return the back end of `array`. Lists, scalars and tables count as NumPy."""
    if (backend := _BY_TYPE.get(type(array))) is None:
        backend = _BY_TYPE[type(array)] = _find_backend(array)
    return backend


def _find_backend(array: object) -> Backend:
    # A framework that was never imported cannot have made the array.
    if (torch := sys.modules.get("torch")) is not None and isinstance(array, torch.Tensor):
        from convfy._arrays.torch import TORCH

        return TORCH
    if (jax := sys.modules.get("jax")) is not None and isinstance(array, jax.Array):
        from convfy._arrays.jax import JAX

        return JAX
    if (onnx := sys.modules.get("convfy._arrays.onnx.backend")) and type(array) is onnx.Symbolic:
        return typing.cast(Backend, onnx.ONNX)
    return NUMPY


def keeps_sharding(method: Method) -> Method:
    """Let a method whose first argument is a batch of rows take one that is spread over devices."""
    first = method.__code__.co_varnames[1]

    @wraps(method)
    def call(self: object, *arguments: Any, **options: Any) -> Any:
        backend = backend_of(arguments[0] if arguments else options.get(first))
        return backend.sharded_call(method, self, *arguments, **options)

    return typing.cast(Method, call)


def namespace(array: object) -> Namespace:
    """Return the array API namespace of `array`."""
    return backend_of(array).xp


def _dispatched(
    method: Callable[Concatenate[Backend, Arguments], Result],
) -> Callable[Arguments, Result]:
    """Return a method of `Backend` as a function, which asks the back end of its first argument."""

    def call(array: Array, *others: object) -> Any:
        return getattr(backend_of(array), method.__name__)(array, *others)

    return typing.cast(Callable[Arguments, Result], call)


at_least = _dispatched(Backend.at_least)
at_most = _dispatched(Backend.at_most)
take = _dispatched(Backend.take)
argsort_descending = _dispatched(Backend.argsort_descending)
top_k_indices = _dispatched(Backend.top_k_indices)
top_k_values = _dispatched(Backend.top_k_values)
row_max = _dispatched(Backend.row_max)
scatter = _dispatched(Backend.scatter)
matmul = _dispatched(Backend.matmul)
solve_positive = _dispatched(Backend.solve_positive)


def positions(count: int, like: Array) -> Array:
    """Return 0, 1, ..., count - 1 on the device of `like`."""
    backend = backend_of(like)
    return backend.xp.arange(count, device=backend.device(like))


def one_hot(indices: Array, size: int) -> Array:
    """Return a boolean array with a new last axis that is true at each index."""
    return indices[..., None] == positions(size, indices)


def pick(values: Array, indices: Array) -> Array:
    """Return `values[row, indices[row]]` for each row. Further axes of `values` are kept."""
    return take(values, indices[:, None])[:, 0]


def multi_hot(indices: Array, size: int) -> Array:
    """Return a boolean array whose last axis, of length `size`, is true at each of `indices`."""
    return scatter(indices, positions(1, indices) == 0, size)


def as_integers(values: Array) -> Array:
    """Convert `values` to the type of an index."""
    return cast(values, positions(0, values).dtype)


def argmax(values: Array) -> Array:
    """Return the first index of `argsort_descending`."""
    return namespace(values).argmax(values, axis=-1)


def row_sum(values: Array) -> Array:
    """Add up the last axis, and keep it with length 1."""
    return namespace(values).sum(values, axis=-1, keepdims=True)


def dot(left: Array, right: Array) -> Array:
    """Return the inner product along the last axis."""
    return row_sum(left * right)[..., 0]


def sum_and_count(values: Array, among: Array) -> tuple[Array, Array]:
    """Like `row_sum`, over a mask: return their sum, and their count as a float."""
    return row_sum(namespace(values).where(among, values, 0.0)), row_sum(cast(among, values.dtype))


def average(values: Array, among: Array) -> Array:
    """Return each row's average over a mask, or 0 over none, on a last axis of length 1."""
    chosen = cast(among, values.dtype)
    return row_sum(chosen * values) / at_least(row_sum(chosen), 1.0)


def dot_with_scores(scores: Array, weights: Array) -> Array:
    """Return the inner product in which a masked score counts for nothing at weight 0."""
    xp = namespace(scores)
    return dot(xp.where((scores == -xp.inf) & (weights == 0), 0.0, scores), weights)


def cast(values: Array, dtype: Any) -> Array:
    """Convert `values` to `dtype`, with no copy if it has that type."""
    return values if values.dtype == dtype else namespace(values).astype(values, dtype)


def widen(values: Array) -> Array:
    """Convert `values` to the most precise float type of its device."""
    return cast(values, backend_of(values).widest(values))


def fill_rows(rows: Array, fill: Array | float, values: SameArray) -> Array:
    """Return `values` with `fill` wherever `rows`, a mask over its leading axes, is set."""
    mask = rows[(..., *[None] * (values.ndim - rows.ndim))]
    return namespace(values).where(mask, fill, values)


def fill_rare_rows(rows: Array, fill: float, values: Array) -> Array:
    """Like `fill_rows`, but `values` itself comes back if the mask is known to be empty."""
    backend = backend_of(rows)
    is_empty = not backend.static_shapes and backend.readable(rows) and not backend.xp.any(rows)
    return values if is_empty else fill_rows(rows, fill, values)


def pad_slots(values: Array, slots: int, fill: Array | None = None) -> Array:
    """Lengthen axis 1 to `slots`, with zeros or with copies of the single slot `fill`."""
    xp = namespace(values)
    fill = xp.zeros_like(values[:, :1]) if fill is None else fill
    shape = (values.shape[0], slots - values.shape[1], *values.shape[2:])
    return xp.concat([values, xp.broadcast_to(fill, shape)], axis=1)
