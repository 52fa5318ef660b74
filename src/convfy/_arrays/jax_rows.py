"""The methods of `Backend` along the last axis, in the forms that XLA runs fastest on a CPU."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, reduce
from itertools import accumulate, pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from convfy._arrays.types import SameArray

_SHORT_ROW = 32
"""XLA gives a plain reduction to a library, which is slow on rows up to about this long."""

_FEW = 8
"""Up to this many items, passes over the row are faster than a sort or a scatter."""


_is_solving = ContextVar("is_solving", default=False)


@contextmanager
def solving() -> Iterator[None]:
    """Mark code that is never differentiated, whose sums JAX therefore need not transpose."""
    token = _is_solving.set(True)
    try:
        yield
    finally:
        _is_solving.reset(token)


def row_sum(values: SameArray) -> SameArray:
    is_float = jnp.issubdtype(values.dtype, jnp.floating)
    if _is_solving.get() and is_float and values.shape[-1] <= _SHORT_ROW:
        return _reduce_twice(jnp.add, 0, values)
    return jnp.sum(values, axis=-1, keepdims=True)


@jax.custom_jvp
def row_max(values: SameArray) -> SameArray:
    return _reduce_twice(jnp.maximum, -jnp.inf, values)


@row_max.defjvp
def _row_max_jvp(primals: Any, tangents: Any) -> tuple[SameArray, SameArray]:
    # JAX's rule for a general reduction is far slower than its rule for the maximum.
    plain = partial(jnp.max, axis=-1, keepdims=True)
    return row_max(*primals), jax.jvp(plain, primals, tangents)[1]


@jax.jit
def sum_and_count(values: SameArray, among: SameArray) -> tuple[SameArray, ...]:
    chosen = jnp.where(among, values, 0.0)
    if values.shape[-1] <= 2 * _SHORT_ROW:
        return _reduce(jnp.add, 0, chosen, among.astype(values.dtype))
    # XLA's own loop is fast on long rows too if it adds integers, which it may reorder.
    count = _reduce_twice(jnp.add, 0, among.astype(jnp.int32))
    return row_sum(chosen), count.astype(values.dtype)


def _reduce(
    join: Callable[..., SameArray], start: float, *arrays: SameArray
) -> tuple[SameArray, ...]:
    """Reduce several arrays at once. XLA writes its own loop for that, fused with its inputs."""
    starts = tuple(np.array(start, array.dtype) for array in arrays)
    axes = (arrays[0].ndim - 1,)
    results = jax.lax.reduce(arrays, starts, lambda a, b: tuple(map(join, a, b)), axes)
    return tuple(result[..., None] for result in results)


@partial(jax.jit, static_argnums=(0, 1))
def _reduce_twice(join: Callable[..., SameArray], start: float, values: SameArray) -> SameArray:
    """Get XLA's own loop for one array. It would drop a copy whose result was not used."""
    return jnp.maximum(*_reduce(join, start, values, values))


@partial(jax.jit, static_argnums=1)
def top_k_values(values: SameArray, count: int) -> SameArray:
    if count > _FEW:
        return -jnp.sort(-values, axis=-1)[..., :count]
    if (depth := min(math.isqrt(values.shape[-1] // count), 16)) >= 4:
        # They lie in the groups with the largest maxima, or among the values that fill no group.
        width = values.shape[-1] // depth
        groups = top_k_indices(
            reduce(jnp.maximum, jnp.split(values[..., : depth * width], depth, -1)), count
        )
        members = jnp.concat([groups + layer * width for layer in range(depth)], axis=-1)
        chosen = jnp.take_along_axis(values, members, axis=-1, mode="promise_in_bounds")
        values = jnp.concat([chosen, values[..., depth * width :]], axis=-1)
    # Each value starts as a ranked list of its own, and one reduction merges the lists.
    lists = (values, *[jnp.full_like(values, -jnp.inf)] * (count - 1))
    starts = (np.array(-np.inf, values.dtype),) * count
    return jnp.stack(jax.lax.reduce(lists, starts, _merge, (values.ndim - 1,)), axis=-1)


def _merge(left: tuple[SameArray, ...], right: tuple[SameArray, ...]) -> tuple[SameArray, ...]:
    """Return the top half of two falling lists of scalars."""

    # Unlike `maximum`, these ignore NaN, so the compiler can fold the lists' constant entries.
    def higher(a: SameArray, b: SameArray) -> SameArray:
        return jax.lax.select(jax.lax.gt(a, b), a, b)

    def lower(a: SameArray, b: SameArray) -> SameArray:
        return jax.lax.select(jax.lax.lt(a, b), a, b)

    return tuple(
        reduce(higher, map(lower, left[:place], right[:place][::-1]), higher(*pair))
        for place, pair in enumerate(zip(left, right, strict=True))
    )


def running_sum(values: SameArray) -> SameArray:
    if values.shape[1] > _FEW:
        return jnp.cumsum(values, axis=1)
    return jnp.stack(list(accumulate(jnp.unstack(values, axis=1))), axis=1)


@jax.jit
def argmax(values: SameArray) -> SameArray:
    """On long rows XLA's own argmax takes ten times as long."""
    if values.shape[-1] <= _SHORT_ROW:
        return jnp.argmax(values, axis=-1)
    return _first(~(values < row_max(values)))[..., 0]


@partial(jax.jit, static_argnums=1)
def top_k_indices(values: SameArray, count: int) -> SameArray:
    if count > _FEW:
        return jnp.argsort(-values, axis=-1, stable=True)[..., :count]
    leaders = jnp.split(top_k_values(values, count), count, -1)
    places = jnp.arange(values.shape[-1])
    found = [_first(values == leaders[0])]
    for ahead, leader in pairwise(leaders):
        after = jnp.where(ahead == leader, found[-1], -1)
        found.append(_first((values == leader) & (places > after)))
    return jnp.concat(found, axis=-1)


def _first(mask: SameArray) -> SameArray:
    """Return the first place where `mask` is set, or the last place, on an axis of length 1."""
    last = mask.shape[-1] - 1
    places = jnp.where(mask, jnp.arange(last + 1, dtype=jnp.int32), last)
    return _reduce_twice(jnp.minimum, np.iinfo(np.int32).max, places).astype(int)


def scatter(indices: SameArray, values: SameArray, size: int) -> SameArray:
    result = jnp.zeros((*indices.shape[:-1], size), values.dtype)
    values = jnp.broadcast_to(values, indices.shape)
    if indices.shape[-1] > _FEW:
        return jnp.put_along_axis(result, indices, values, axis=-1, inplace=False)
    for slot in range(indices.shape[-1]):
        is_there = indices[..., slot, None] == jnp.arange(size)
        result = jnp.where(is_there, values[..., slot, None], result)
    return result
