"""Keeping each row of a JAX batch on the device that it came on."""

import math
from collections.abc import Callable
from itertools import takewhile
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from convfy._arrays.backend import State
from convfy._arrays.types import SameArray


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


def in_current_mesh(scalar: SameArray) -> SameArray:
    """Return a scalar that `call_with_automatic_axes` did not see, as its function needs it."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty or mesh.explicit_axes or not jax.typeof(scalar).sharding.mesh.explicit_axes:
        return scalar
    return jax.reshard(scalar, PartitionSpec())


def unify_varying_axes(state: State) -> State:
    """Make all of a loop's state vary over the axes of a `shard_map` on which any of it does."""
    varying = [jax.typeof(field).manual_axis_type.varying for field in state]
    axes = frozenset().union(*varying)
    fields = [
        jax.lax.pcast(field, tuple(axes - own), to="varying")
        for field, own in zip(state, varying, strict=True)
    ]
    rebuilt: State = jax.tree.unflatten(jax.tree.structure(state), fields)
    return rebuilt


def iterate_in_parts(
    step: Callable[[State], State],
    state: State,
    is_active: Callable[[State], SameArray],
    rows_at_once: int,
) -> State:
    """Implement `Backend.iterate`: each pass steps about `rows_at_once` active rows.

    A row that finishes gives its place to the next in a queue. The batch is cut into a block for
    each device, and each block has its own queue and its own share of the places.
    """
    rows = state[0].shape[0]
    blocks = math.gcd(rows, jax.device_count())
    height, share = rows // blocks, -(-rows_at_once // blocks)

    def split(field: SameArray) -> SameArray:
        return field.reshape(blocks, field.shape[0] // blocks, *field.shape[1:])

    def join(field: SameArray) -> SameArray:
        return field.reshape(blocks * field.shape[1], *field.shape[2:])

    # A place past the end of a block stands for no row, and what is written there is dropped.
    gather = jax.vmap(lambda block, places: block[jnp.minimum(places, len(block) - 1)])
    scatter = jax.vmap(lambda block, places, part: block.at[places].set(part, mode="drop"))
    state = unify_varying_axes(state)
    active = split(is_active(state))
    every_row = jnp.broadcast_to(jnp.arange(height), active.shape)
    turns = jnp.where(active, jnp.cumsum(active, axis=1) - 1, height + 1)
    queue = scatter(jnp.full((blocks, height + 1), height), turns, every_row)

    def one_pass(carried: tuple[SameArray, State]) -> tuple[SameArray, State]:
        turns, state = carried
        places = gather(queue, turns)
        # A spare place repeats an active row, since a finished one might keep an inner loop going.
        sources = jnp.where(places < height, places, places.min(axis=1, keepdims=True))
        old = jax.tree.map(lambda field: join(gather(field, sources)), state)
        new = step(old)

        def update(field: SameArray, before: SameArray, after: SameArray) -> SameArray:
            return field if after is before else scatter(field, places, split(after))

        is_free = ~split(is_active(new)) & (places < height)
        next_turns = turns.max(axis=1, keepdims=True) + jnp.cumsum(is_free, axis=1)
        return jnp.where(is_free, next_turns, turns), jax.tree.map(update, state, old, new)

    start = jnp.zeros_like(queue[:, :1]) + jnp.arange(share), jax.tree.map(split, state)
    _, state = jax.lax.while_loop(lambda it: (gather(queue, it[0]) < height).any(), one_pass, start)
    joined: State = jax.tree.map(join, state)
    return joined
