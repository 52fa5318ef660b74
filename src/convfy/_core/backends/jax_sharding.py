"""Keeping each row of a JAX batch on the device that it came on."""

import math
from collections.abc import Callable
from itertools import takewhile
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from convfy._core.backends.base import State


def call_with_automatic_axes(function: Callable[..., Any], arguments: Any, options: Any) -> Any:
    """Call `function` with any explicit mesh axes left to the compiler.

    With explicit axes each gather and loop would have to state its own sharding. Results get
    that of the first array, on the leading axes that they share with it.
    """
    leaves, structure = jax.tree.flatten((arguments, options))
    kinds = [jax.typeof(leaf) for leaf in leaves if isinstance(leaf, jax.Array)]
    mesh = next((it.sharding.mesh for it in kinds if it.sharding.mesh.explicit_axes), None)
    if mesh is None:
        return function(*arguments, **options)

    def like_the_first(result: Any) -> Any:
        axes = zip(kinds[0].sharding.spec, kinds[0].shape, result.shape, strict=False)
        shared = (names for names, *_ in takewhile(lambda axis: axis[1] == axis[2], axes))
        return jax.reshard(result, NamedSharding(mesh, PartitionSpec(*shared)))

    automatic = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
    with jax.sharding.use_abstract_mesh(automatic):
        arguments, options = jax.tree.unflatten(
            structure,
            [
                jax.reshard(it, PartitionSpec()) if isinstance(it, jax.Array) else it
                for it in leaves
            ],
        )
        results = function(*arguments, **options)
    return jax.tree.map(like_the_first, results)


def alike(state: State) -> State:
    """Make all of a loop's state vary over the axes of a `shard_map` on which any of it does."""
    varying = [jax.typeof(field).manual_axis_type.varying for field in state]
    axes = frozenset().union(*varying)
    fields = [
        jax.lax.pcast(field, tuple(axes - own), to="varying")
        for field, own in zip(state, varying, strict=True)
    ]
    rebuilt: State = jax.tree.unflatten(jax.tree.structure(state), fields)
    return rebuilt


def map_in_parts(function: Callable[[State], State], state: State, rows_at_once: int) -> State:
    """Apply a row-wise `function` to about `rows_at_once` rows at a time.

    A part is every n-th row and not a block, so that it has rows on each device.
    """
    rows = state[0].shape[0]
    if rows <= rows_at_once:
        return function(state)
    least = -(-rows // rows_at_once)
    # Padding would move rows between devices, and so would a height that they cannot share.
    even = [count for count in range(least, 2 * least) if rows % count == 0]
    count = max(even, key=lambda count: math.gcd(rows // count, 2**10), default=least)
    height = -(-rows // count)

    def split(field: Any) -> Any:
        padding = [(0, height * count - rows), *[(0, 0)] * (field.ndim - 1)]
        padded = jnp.pad(field, padding, mode="edge") if height * count > rows else field
        return padded.reshape(height, count, *field.shape[1:]).swapaxes(0, 1)

    def join(field: Any) -> Any:
        return field.swapaxes(0, 1).reshape(height * count, *field.shape[2:])[:rows]

    joined: State = jax.tree.map(join, jax.lax.map(function, jax.tree.map(split, state)))
    return joined
