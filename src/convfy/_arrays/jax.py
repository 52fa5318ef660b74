"""The JAX back end."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from convfy._arrays import jax_host
from convfy._arrays import jax_sharding as sharding
from convfy._arrays.backend import (
    PASSES_IN_A_SORT,
    Backend,
    Device,
    HessianProduct,
    RowFunction,
    State,
)
from convfy._arrays.elimination import eliminate
from convfy._arrays.types import Namespace, SameArray


class JaxBackend(Backend):
    xp = cast(Namespace, jnp)
    static_shapes = True
    compiles_slowly = True
    sorts_slowly = True

    def asarray(self, values: object, like: SameArray | None = None) -> SameArray:
        return jnp.asarray(values)

    def scalar(self, value: SameArray, like: SameArray) -> SameArray:
        return sharding.in_current_mesh(value).astype(like.dtype)

    def constant(self, values: np.ndarray, like: SameArray) -> SameArray:
        return jnp.asarray(values, self.widest(like))

    def widest(self, like: SameArray) -> Any:
        return jax.dtypes.canonicalize_dtype(jnp.float64)

    def detach(self, array: SameArray) -> SameArray:
        return jax.lax.stop_gradient(array)

    def readable(self, array: SameArray) -> bool:
        return not isinstance(array, jax.core.Tracer) and all(
            device.platform == "cpu" for device in array.devices()
        )

    def is_differentiated(self, *arrays: SameArray) -> bool:
        return any(isinstance(array, jax.core.Tracer) for array in arrays)

    def kernel_device(self, array: SameArray) -> Device:
        return "xla"

    def uniform(self, rng: Any, shape: tuple[int, ...], like: SameArray) -> SameArray:
        if isinstance(rng, jax.Array):
            return jax.random.uniform(rng, shape, like.dtype)
        if isinstance(like, jax.core.Tracer):
            raise TypeError(f"rng must be a JAX key in a traced function, got {rng!r}")
        return super().uniform(rng, shape, like)

    def without_autodiff(
        self, function: Callable[..., tuple[SameArray, ...]], *arrays: SameArray
    ) -> Any:
        return _compiled(function, *map(self.detach, arrays))

    def call_on_host(
        self, function: Callable[..., tuple[np.ndarray, ...]], array: SameArray
    ) -> Any:
        array, function = self.detach(array), np.errstate(all="ignore")(function)
        if not self.is_differentiated(array):
            return tuple(jnp.asarray(_narrowed(it)) for it in function(np.asarray(array)))
        # A callback declares its results in advance, so one row of zeros goes first.
        rows, *row_shape = array.shape
        declared = [
            jax.ShapeDtypeStruct((rows, *it.shape[1:]), jax.dtypes.canonicalize_dtype(it.dtype))
            for it in function(np.zeros((1, *row_shape), array.dtype))
        ]

        def compute(given: Any) -> list[np.ndarray]:
            values = np.asarray(given).copy()
            batch = values.shape[: values.ndim - len(row_shape)]  # vmap adds axes to the rows
            results = function(values.reshape(math.prod(batch), *row_shape))
            return [
                _narrowed(result).astype(kind.dtype).reshape(*batch, *kind.shape[1:])
                for result, kind in zip(results, declared, strict=True)
            ]

        def fill(context: object, outputs: Any, given: Any) -> None:
            for output, result in zip(outputs, compute(given), strict=True):
                np.asarray(output)[...] = result

        # On a CPU, `pure_callback` copies its argument on a thread pool, and hangs if that is busy.
        if jax.default_backend() == "cpu":
            return tuple(buffer_callback(fill, declared, vmap_method="expand_dims")(array))
        return tuple(jax.pure_callback(compute, declared, array, vmap_method="expand_dims"))

    def call_by_rows(self, function: RowFunction, scalar: SameArray, *arrays: SameArray) -> Any:
        return jax_host.call_by_rows(function, *map(self.detach, (scalar, *arrays)))

    def undifferentiated(self, array: SameArray, name: str) -> SameArray:
        return _undifferentiated(name, array)

    def with_derivatives(
        self,
        hvp: HessianProduct,
        table: SameArray,
        scores: SameArray,
        conjugate: SameArray,
        mean: SameArray,
    ) -> tuple[SameArray, SameArray]:
        return _conjugate(hvp, table, scores, mean, conjugate), _mean(hvp, table, scores, mean)

    def matmul(self, left: SameArray, right: SameArray) -> SameArray:
        return jnp.matmul(left, right, precision="highest")

    def solve_positive(self, matrices: SameArray, sides: SameArray) -> SameArray:
        # JAX's LAPACK calls wait on its thread pool, and hang when CPU devices have filled that.
        product = partial(self.matmul, matrices)
        solve = partial(eliminate, self.detach(matrices), for_each=partial(jax.lax.fori_loop, 0))
        return jax.lax.custom_linear_solve(product, sides, lambda _, it: solve(it), symmetric=True)

    def take(self, values: SameArray, indices: SameArray) -> SameArray:
        # With the rows as a batch axis, and not as an index, sharded rows stay where they are.
        return jax.vmap(lambda row, places: row[places])(values, indices)

    def scatter(self, indices: SameArray, values: SameArray, size: int) -> SameArray:
        def in_a_row(places: SameArray, own: SameArray) -> SameArray:
            return jnp.zeros(size, own.dtype).at[places].set(own)

        values = jnp.broadcast_to(values, indices.shape)
        return jnp.vectorize(in_a_row, signature="(k),(k)->(n)")(indices, values)

    def top_k_values(self, values: SameArray, count: int) -> SameArray:
        return self.take(values, self.top_k_indices(values, count))

    def top_k_indices(self, values: SameArray, count: int) -> SameArray:
        # `lax.top_k` would gather a sharded batch on every device.
        if count > PASSES_IN_A_SORT:
            return super().top_k_indices(values, count)
        rest, found = jnp.fmax(values, jnp.finfo(values.dtype).min), []
        places = jnp.arange(values.shape[-1])
        for _ in range(min(count, len(places))):
            # These two reductions are several times faster than XLA's argmax.
            is_top = rest == jnp.max(rest, axis=-1, keepdims=True)
            found.append(jnp.min(jnp.where(is_top, places, len(places)), axis=-1, keepdims=True))
            rest = jnp.where(found[-1] == places, -jnp.inf, rest)
        return jnp.concat(found, axis=-1)

    def running_max(self, values: SameArray) -> SameArray:
        return jax.lax.cummax(values, axis=1)

    def group_sums(self, values: SameArray, groups: np.ndarray) -> SameArray:
        return jax.ops.segment_sum(values.T, groups, groups[-1] + 1, indices_are_sorted=True).T

    def group_maxima(self, values: SameArray, groups: np.ndarray) -> SameArray:
        return jax.ops.segment_max(values.T, groups, groups[-1] + 1, indices_are_sorted=True).T

    def sharded_call(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        with _broadcasting():
            return sharding.call_with_automatic_axes(function, arguments, options)

    def repeat(self, count: int, step: Callable[[State], State], state: State) -> State:
        result: State = jax.lax.fori_loop(
            0, count, lambda _, old: step(old), sharding.unify_varying_axes(state)
        )
        return result

    def can_stop_early(self, array: SameArray) -> bool:
        return True

    def repeat_while(
        self, goes_on: Callable[[State], SameArray], step: Callable[[State], State], state: State
    ) -> State:
        return jax.lax.while_loop(
            lambda old: jnp.any(goes_on(old)), step, sharding.unify_varying_axes(state)
        )

    def rows_per_step(self, rows: int) -> int | None:
        # A step costs the same however few of its rows are active. An accelerator takes a whole
        # batch about as fast as a part, but a CPU is best with parts that stay in its cache.
        if jax.default_backend() != "cpu" or jax.export.is_symbolic_dim(rows) or rows <= 128:
            return None
        return min(max(rows // 16, 64), 256)

    def iterate(
        self,
        step: Callable[[State], State],
        state: State,
        is_active: Callable[[State], SameArray],
        rows_at_once: int,
    ) -> State:
        count = state[0].shape[0]
        if not jax.export.is_symbolic_dim(count) and count > rows_at_once:
            return sharding.iterate_in_parts(step, state, is_active, rows_at_once)

        def masked_step(old: State) -> Any:
            active = is_active(old)

            def update(new: SameArray, kept: SameArray) -> SameArray:
                mask = jnp.expand_dims(active, range(1, kept.ndim))
                return kept if new is kept else jnp.where(mask, new, kept)

            return jax.tree.map(update, step(old), old)

        return self.repeat_while(is_active, masked_step, state)


JAX = JaxBackend()

# The array code broadcasts as NumPy does, whatever a program has chosen for its own code.
_broadcasting = partial(jax.numpy_rank_promotion, "allow")


@partial(jax.jit, static_argnums=0)
def _compiled(function: Callable[..., tuple[SameArray, ...]], *arrays: SameArray) -> Any:
    # A user's task may have products too, which accelerators round to 10 bits by default.
    with jax.default_matmul_precision("highest"), _broadcasting():
        return tuple(function(*arrays))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _undifferentiated(name: str, array: SameArray) -> SameArray:
    return array


@_undifferentiated.defjvp
def _refuse_jvp(name: str, primals: Any, tangents: Any) -> tuple[SameArray, SameArray]:
    raise NotImplementedError(f"the loss has no derivative in {name}: use jax.lax.stop_gradient")


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _mean(hvp: HessianProduct, table: SameArray, scores: SameArray, mean: SameArray) -> SameArray:
    return mean


@_mean.defjvp
def _mean_jvp(hvp: HessianProduct, primals: Any, tangents: Any) -> tuple[SameArray, SameArray]:
    # The Jacobian is written in terms of this same function, which makes every order right.
    mean = _mean(hvp, *primals)
    tangent: SameArray = jnp.asarray(tangents[1])
    with _broadcasting():
        return mean, hvp(primals[0], primals[1], mean, tangent)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _conjugate(
    hvp: HessianProduct, table: SameArray, scores: SameArray, mean: SameArray, value: SameArray
) -> SameArray:
    return value


@_conjugate.defjvp
def _conjugate_jvp(hvp: HessianProduct, primals: Any, tangents: Any) -> tuple[SameArray, SameArray]:
    return _conjugate(hvp, *primals), jnp.sum(_mean(hvp, *primals[:3]) * tangents[1], axis=-1)


def _narrowed(values: np.ndarray) -> np.ndarray:
    """Return `values` in the type that JAX gives them, where it would let integers wrap."""
    narrow = np.asarray(values, jax.dtypes.canonicalize_dtype(values.dtype))
    if values.dtype.kind in "iu" and (narrow != values).any():
        raise ValueError("a decision needs over 32 bits: make it a vector, or set jax_enable_x64")
    return narrow
