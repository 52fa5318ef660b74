"""The ONNX back end. Like JAX's it cannot read values, so a row that fails becomes NaN."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, cast

import numpy as np

from convfy._arrays.backend import Backend, Device, State
from convfy._arrays.elimination import eliminate
from convfy._arrays.onnx import functions as xp
from convfy._arrays.onnx import graph
from convfy._arrays.onnx.array import Symbolic, constant, record
from convfy._arrays.types import Namespace, SameArray

_NO_LIMIT = np.iinfo(np.int64).max


class OnnxBackend(Backend):
    xp = cast(Namespace, xp)
    static_shapes = True

    def asarray(self, values: object, like: SameArray | None = None) -> SameArray:
        return constant(values)

    def constant(self, values: np.ndarray, like: SameArray) -> SameArray:
        return constant(values, np.float64)

    def readable(self, array: SameArray) -> bool:
        return False

    def kernel_device(self, array: SameArray) -> Device:
        return "array"

    def without_autodiff(
        self, function: Callable[..., tuple[SameArray, ...]], *arrays: SameArray
    ) -> Any:
        # The decisions and the probabilities then share one search.
        cache, key = graph.current().cache, (function, *(it.value for it in arrays))
        if key not in cache:
            cache[key] = function(*arrays)
        return cache[key]

    def call_on_host(self, function: Any, array: SameArray) -> NoReturn:
        raise NotImplementedError("a task that is written for NumPy cannot be exported to ONNX")

    def solve_positive(self, matrices: SameArray, sides: SameArray) -> SameArray:
        return eliminate(matrices, sides, _for_each)

    def take(self, values: SameArray, indices: SameArray) -> SameArray:
        indices = indices[(..., *[None] * (values.ndim - 2))]
        if values.ndim > 2:
            indices = xp.broadcast_to(indices, (*indices.shape[:2], *values.shape[2:]))
        example = indices.value.example.astype(values.dtype)
        return record("GatherElements", [values, indices], example, axis=1)

    def scatter(self, indices: SameArray, values: SameArray, size: int) -> SameArray:
        return _scatter(indices, xp.broadcast_to(values, indices.shape), size, 0, "none")

    def group_sums(self, values: SameArray, groups: np.ndarray) -> SameArray:
        places = xp.broadcast_to(constant(groups, np.int64), values.shape)
        return _scatter(places, values, groups[-1] + 1, 0, "add")

    def group_maxima(self, values: SameArray, groups: np.ndarray) -> SameArray:
        places = xp.broadcast_to(constant(groups, np.int64), values.shape)
        return _scatter(places, values, groups[-1] + 1, -np.inf, "max")

    def top_k_values(self, values: SameArray, count: int) -> SameArray:
        return _top_k(values, count)[0]

    def top_k_indices(self, values: SameArray, count: int) -> SameArray:
        return _top_k(values, count)[1]

    def argsort_descending(self, values: SameArray) -> SameArray:
        return self.top_k_indices(values, values.shape[-1])

    def can_stop_early(self, array: SameArray) -> bool:
        return True

    def repeat_while(
        self, goes_on: Callable[[State], SameArray], step: Callable[[State], State], state: State
    ) -> State:
        def body(_: Symbolic, fields: list[Symbolic]) -> tuple[Symbolic, Sequence[Symbolic]]:
            changed = step(rebuild(*fields))
            return xp.any(goes_on(changed)), changed

        rebuild: Any = type(state)
        result: State = rebuild(*_loop(_NO_LIMIT, xp.any(goes_on(state)), state, body))
        return result

    def iterate(
        self,
        step: Callable[[State], State],
        state: State,
        is_active: Callable[[State], SameArray],
        rows_at_once: int,
    ) -> State:
        def step_active_rows(old: State) -> Any:
            found = record("NonZero", [is_active(old)], np.zeros((1, 0), np.int64))
            rows = record("Squeeze", [found, [0]], np.zeros(0, np.int64))
            part = [record("Gather", [it, rows], it.value.example) for it in old]
            return rebuild(
                *(
                    whole
                    if new.value is given.value
                    else record("ScatterND", [whole, rows[:, None], new], whole.value.example)
                    for whole, given, new in zip(old, part, step(rebuild(*part)), strict=True)
                )
            )

        rebuild: Any = type(state)
        return self.repeat_while(is_active, step_active_rows, state)


ONNX = OnnxBackend()


def in_blocks(
    function: Callable[..., list[Symbolic]], arrays: Sequence[Symbolic], rows: int
) -> list[Symbolic]:
    """Apply a row-wise function to this many rows at a time, which bounds its memory."""

    def add_block(number: Symbolic, done: list[Symbolic]) -> tuple[bool, list[Symbolic]]:
        start = record("Unsqueeze", [number * rows, [0]], np.zeros(1, np.int64))
        block = [record("Slice", [it, start, start + rows, [0]], it.value.example) for it in arrays]
        return True, [xp.concat(pair, axis=0) for pair in zip(done, function(*block), strict=True)]

    nothing = [constant(it.value.example) for it in function(*arrays)]
    count = (xp.sum(xp.row_count(arrays[0])) + (rows - 1)) // rows
    return _loop(count, True, nothing, add_block)


def _loop(
    most: Any,
    goes_on: Any,
    state: Sequence[Symbolic],
    body: Callable[[Symbolic, list[Symbolic]], tuple[Any, Sequence[Symbolic]]],
) -> list[Symbolic]:
    """Record `Recording.loop` for symbolic arrays."""

    def on_values(number: graph.Value, values: list[graph.Value]) -> Any:
        condition, changed = body(Symbolic(number), [Symbolic(it) for it in values])
        return constant(condition).value, [it.value for it in changed]

    start = constant(most).value, constant(goes_on).value, [it.value for it in state]
    return [Symbolic(it) for it in graph.current().loop(*start, on_values)]


def _for_each(count: Any, step: Callable[[Any, Symbolic], Symbolic], state: Symbolic) -> Symbolic:
    return _loop(count, True, [state], lambda place, it: (True, [step(place, it[0])]))[0]


def _scatter(
    indices: Symbolic, values: Symbolic, size: int, start: float, reduction: str
) -> Symbolic:
    blank = xp.broadcast_to(constant(start, values.dtype), (indices.shape[0], size))
    inputs = [blank, indices, values]
    return record("ScatterElements", inputs, blank.value.example, axis=1, reduction=reduction)


def _top_k(values: Symbolic, count: int) -> list[Symbolic]:
    """Return the largest values and their indices. ONNX gives a tie to the lower index."""
    example = values.value.example[..., :count]
    inputs = values.value, constant([count]).value
    found = graph.current().operator("TopK", inputs, [example, example.astype(np.int64)])
    return [Symbolic(it) for it in found]
