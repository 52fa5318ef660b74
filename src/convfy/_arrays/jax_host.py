"""A JAX primitive for row-wise work that has both array code and a faster version in NumPy.

The choice is made when a program is lowered. One that runs on a single CPU device calls the NumPy
version. One that is exported, sharded or for an accelerator gets the array code.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from convfy._arrays.backend import RowFunction
from convfy._arrays.types import SameArray

_row_call = Primitive("convfy_rows")
_row_call.multiple_results = True


def call_by_rows(function: RowFunction, scalar: SameArray, *arrays: SameArray) -> Any:
    """Implement `Backend.call_by_rows`, for arrays without tangents."""
    mesh = jax.typeof(arrays[0]).sharding.mesh
    if jax.default_backend() != "cpu" or mesh.size > 1 or mesh.manual_axes:
        return function(scalar, *arrays)
    return _bound(function, scalar, *arrays)


@partial(jax.jit, static_argnums=0)
def _bound(function: RowFunction, *operands: SameArray) -> Any:
    return tuple(_row_call.bind(*operands, function=function))


@_row_call.def_impl
def _without_jit(*operands: SameArray, function: RowFunction) -> Any:
    with jax.disable_jit(False):
        return _bound(function, *operands)


@_row_call.def_abstract_eval
def _result_types(scalar: Any, scores: Any, *others: Any, function: RowFunction) -> list[Any]:
    return [
        jax.core.ShapedArray((scores.shape[0], *shape), jax.dtypes.canonicalize_dtype(dtype))
        for shape, dtype in function.result_rows(scores.dtype)
    ]


def _batched(operands: Any, axes: Any, *, function: RowFunction) -> tuple[Any, list[int]]:
    """Fold the new axis into the rows, unless the scalar differs along it."""
    count = next(
        it.shape[axis] for it, axis in zip(operands, axes, strict=True) if axis is not None
    )
    scalars, *arrays = (
        jnp.broadcast_to(it, (count, *it.shape)) if axis is None else jnp.moveaxis(it, axis, 0)
        for it, axis in zip(operands, axes, strict=True)
    )
    if axes[0] is not None:
        results = jax.lax.map(lambda it: call_by_rows(function, *it), (scalars, *arrays))
    else:
        rows = arrays[0].shape[1]
        folded = (it.reshape(count * rows, *it.shape[2:]) for it in arrays)
        found = call_by_rows(function, operands[0], *folded)
        results = [it.reshape(count, rows, *it.shape[1:]) for it in found]
    return results, [0] * len(results)


def _lower_array_code(context: Any, *operands: Any, function: RowFunction) -> Any:
    return mlir.lower_fun(function)(context, *operands)


def _lower_for_cpu(context: Any, *operands: Any, function: RowFunction) -> Any:
    module = context.module_context
    is_local = getattr(module.axis_context, "num_devices", None) == 1
    is_exported = module.lowering_parameters.for_export
    if is_exported or not is_local or not function.runs_on_host(context.avals_in[1].dtype):
        return _lower_array_code(context, *operands, function=function)
    from convfy._arrays.xla_ffi import key_of, registered_target

    results = [jax.ShapeDtypeStruct(it.shape, it.dtype) for it in context.avals_out]
    call = jax.ffi.ffi_call(registered_target()[0], results)
    return mlir.lower_fun(partial(call, np.int32(key_of(function))))(context, *operands)


batching.primitive_batchers[_row_call] = _batched
mlir.register_lowering(_row_call, _lower_array_code)
mlir.register_lowering(_row_call, _lower_for_cpu, platform="cpu")
