"""The back-end interface, with NumPy's behaviour as its default."""

from collections.abc import Callable
from functools import reduce
from typing import Any, Literal, Protocol, TypeAlias, TypeVar, cast

import numpy as np

from convfy._arrays.threads import Threads
from convfy._arrays.types import Array, Namespace, SameArray

State = TypeVar("State", bound=tuple[Any, ...])
"""A named tuple of arrays that share their first axis, the rows."""

HessianProduct: TypeAlias = Callable[[Array, Array, Array, Array], Array]
"""(table, scores, mean, vector) -> the Hessian of the conjugate times the vector."""

PASSES_IN_A_SORT = 16
"""On a CPU, a sort of a row takes longer than finding this many of its top values one by one."""

Device: TypeAlias = Literal["array", "cpu", "cuda", "triton", "xla", "other"]
"""Where scores lie, which decides the kernel. With "array" the user has asked for the array code,
and with "triton" for a Triton kernel; that of "cuda" must first pass a probe. With "xla" the device
is known only when the program is compiled."""


class RowFunction(Protocol):
    """Hashable work on a scalar and on arrays of rows, the first of which are the scores."""

    def __call__(self, scalar: Array, /, *arrays: Array) -> tuple[Array, ...]:
        """Run the array code."""

    def result_rows(self, dtype: Any) -> list[tuple[tuple[int, ...], Any]]:
        """Return the shape and the type of one row of each result, for scores of this type."""

    def runs_on_host(self, dtype: Any) -> bool:
        """Tell whether `on_host` can be called, and is the faster version for this type."""

    def on_host(self, given: list[np.ndarray], results: list[np.ndarray]) -> None:
        """Fill in the results from NumPy's views of the arguments."""


class Backend:
    """Conversions, loops and derivative rules for one array library."""

    xp = cast(Namespace, np)
    threads = Threads()
    """Where the CPU kernels run."""
    static_shapes = False
    """Whether shapes must be known before values are."""
    compiles_slowly = False
    """Whether each further loop adds noticeably to the first call."""
    sorts_slowly = False
    """Whether a sort costs more than a loop of passes over the row."""

    def asarray(self, values: object, like: Array | None = None) -> SameArray:
        """Convert `values` to this library's array, on the device of `like`."""
        return np.asarray(values)

    def scalar(self, value: Array, like: Array) -> Array:
        """Return an array without axes in the type of `like`, ready to be combined with it."""
        return self.xp.astype(value, like.dtype)

    def constant(self, values: np.ndarray, like: Array) -> SameArray:
        """Return a float64 table that never changes on the device of `like`, in `widest`."""
        return values

    def widest(self, like: Array) -> Any:
        """Return the most precise float type that the device of `like` computes in."""
        return self.xp.float64

    def device(self, array: Array) -> Any:
        """Return the `device` argument that creates arrays beside `array`."""
        return None

    def detach(self, array: Array) -> Array:
        """Return `array` as a constant for automatic differentiation."""
        return array

    def readable(self, array: Array) -> bool:
        """Tell whether Python can look at the values without stalling a device."""
        return True

    def is_differentiated(self, *arrays: object) -> bool:
        """Tell whether automatic differentiation may be tracking any array. None is skipped."""
        return False

    def is_variable(self, array: Array) -> bool:
        """Tell whether this very array is traced or learned, so that its value would not do."""
        return self.is_differentiated(array)

    def kernel_device(self, array: Array) -> Device:
        """Return the kind of kernel that takes `array` by default."""
        return "cpu"

    def to_host(self, array: Array) -> np.ndarray:
        """Return NumPy's view of an array that is on the host."""
        return np.asarray(array)

    def from_host(self, array: np.ndarray) -> SameArray:
        """Return this library's view of a new NumPy array."""
        return array

    def bits_to_host(self, array: Array) -> np.ndarray:
        """Return the bits of a bfloat16 array, which NumPy has no type for, as int16."""
        raise NotImplementedError

    def bits_from_host(self, bits: np.ndarray) -> SameArray:
        """Return the bfloat16 array that has these bits."""
        raise NotImplementedError

    def uniform(self, rng: Any, shape: tuple[int, ...], like: Array) -> SameArray:
        """Draw numbers in [0, 1) beside `like` and of its type, from a NumPy generator or seed."""
        draws = np.random.default_rng(rng).random(shape, np.dtype(f"f{like.dtype.itemsize}"))
        return self.asarray(draws, like)

    def without_autodiff(self, function: Callable[..., tuple[Array, ...]], *arrays: Array) -> Any:
        """Call a row-wise `function` where automatic differentiation cannot see it.

        All arguments and results have the rows on their first axis.
        """
        return function(*arrays)

    def call_on_host(self, function: Callable[..., tuple[np.ndarray, ...]], array: Array) -> Any:
        """Like `without_autodiff`, for NumPy code: the array goes to the host, and results back."""
        return function(array)

    def call_by_rows(self, function: RowFunction, scalar: Array, *arrays: Array) -> Any:
        """Like `without_autodiff`, through whichever version of `function` suits the device."""
        return function(scalar, *arrays)

    def undifferentiated(self, array: Array, name: str) -> Array:
        """Return `array`, and raise if anything differentiates it: there is no rule for that."""
        return array

    def with_derivatives(
        self, hvp: HessianProduct, table: Array, scores: Array, conjugate: Array, mean: Array
    ) -> tuple[Array, Array]:
        """Make the results of an opaque solve differentiable in `scores`, to any order."""
        return conjugate, mean

    def matmul(self, left: Array, right: Array) -> Array:
        """Return `left @ right` at full precision, whatever the array library's global setting."""
        return left @ right

    def solve_positive(self, matrices: Array, sides: Array) -> Array:
        """Solve (rows, n, n) positive definite systems for (rows, n, count) right-hand sides."""
        return self.xp.linalg.solve(matrices, sides)

    def at_least(self, values: Array, floor: float) -> Array:
        """Raise `values` to `floor`. NaN stays NaN."""
        return self.xp.where(values < floor, floor, values)

    def at_most(self, values: Array, ceiling: float) -> Array:
        """Lower `values` to `ceiling`. NaN stays NaN."""
        return self.xp.where(values > ceiling, ceiling, values)

    def take(self, values: Array, indices: Array) -> Array:
        """Return `values[row, indices[row, j]]`. Further axes of `values` are kept."""
        rows = self.xp.arange(values.shape[0], device=self.device(values))
        return values[rows[:, None], indices]

    def scatter(self, indices: Array, values: Array, size: int) -> Array:
        """Return rows of `size` zeros that have `values` at `indices`."""
        result = np.zeros((*indices.shape[:-1], size), values.dtype)
        np.put_along_axis(result, np.asarray(indices), values, axis=-1)
        return result

    def row_max(self, values: Array) -> Array:
        """Return the largest value on a last axis of length 1. A row with NaN gives NaN."""
        return self.xp.max(values, axis=-1, keepdims=True)

    def top_k_values(self, values: Array, count: int) -> Array:
        """Return the `count` largest values along the last axis, in falling order."""
        return -self.xp.sort(-values, axis=-1, stable=False)[..., :count]

    def top_k_indices(self, values: Array, count: int) -> Array:
        """Return the first `count` indices of `argsort_descending`."""
        return self.argsort_descending(values)[..., :count]

    def argsort_descending(self, values: Array) -> Array:
        """Return the indices that sort the last axis downwards; a tie goes to the lower index."""
        return self.xp.argsort(-values, axis=-1, stable=True)

    def running_max(self, values: Array) -> Array:
        """Return the largest value so far along axis 1."""
        return np.maximum.accumulate(values, axis=1)

    def strided_maxima(self, values: Array, depth: int) -> Array:
        """Cut the last axis into `depth` equal parts and a remainder; return the parts' maximum."""
        width = values.shape[-1] // depth
        parts = (values[..., part * width : (part + 1) * width] for part in range(depth))
        return reduce(self.xp.maximum, parts)

    def group_sums(self, values: Array, groups: np.ndarray) -> Array:
        """Add up the columns of each group. `groups` counts up from 0, and skips no number."""
        return np.add.reduceat(values, np.flatnonzero(np.diff(groups, prepend=-1)), axis=1)

    def group_maxima(self, values: Array, groups: np.ndarray) -> Array:
        """Like `group_sums`, for the largest value."""
        return np.maximum.reduceat(values, np.flatnonzero(np.diff(groups, prepend=-1)), axis=1)

    def sharded_call(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Call `function`, whose results keep the sharding of the first array's leading axes."""
        return function(*arguments, **options)

    def repeat(self, count: int, step: Callable[[State], State], state: State) -> State:
        """Apply `step` to `state`, `count` times."""
        for _ in range(count):
            state = step(state)
        return state

    def can_stop_early(self, array: Array) -> bool:
        """Tell whether a loop can end on the values of `array` without stalling a device."""
        return self.readable(array)

    def repeat_while(
        self, goes_on: Callable[[State], Array], step: Callable[[State], State], state: State
    ) -> State:
        """Apply `step` to all of `state` while any of `goes_on` is true; see `can_stop_early`."""
        while self.xp.any(goes_on(state)):
            state = step(state)
        return state

    def rows_per_step(self, rows: int) -> int | None:
        """Return how many rows `iterate` should step at once if many finish early; None for all."""
        return None

    def iterate(
        self,
        step: Callable[[State], State],
        state: State,
        is_active: Callable[[State], Array],
        rows_at_once: int,
    ) -> State:
        """Apply `step` to each row of `state` until `is_active` is false for it."""
        xp = self.xp
        rebuild: Any = type(state)
        pending = xp.nonzero(is_active(state))[0]
        if pending.shape[0]:
            state = rebuild(*(xp.asarray(field, copy=True) for field in state))
        for start in range(0, pending.shape[0], rows_at_once):
            rows = pending[start : start + rows_at_once]
            while rows.shape[0]:
                part = step(rebuild(*(field[rows] for field in state)))
                for field, update in zip(state, part, strict=True):
                    field[rows] = update
                rows = rows[is_active(part)]
        return state
