"""The stages that a task's `stages_for` returns, and a program of them for one kind of call."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numba import from_dtype, types

from convfy._arrays.threads import Threads
from convfy._kernels.cpu import driver, entropies, label_step, ties
from convfy._kernels.cpu.request import Output
from convfy._kernels.cpu.runtime.compiling import Stage, stage_address
from convfy._kernels.cpu.runtime.fields import FieldsType
from convfy._kernels.cpu.runtime.simd import VECTOR_BYTES
from convfy._kernels.cpu.tile import PLAN, ROW_VECTORS, RowState, numba_types
from convfy._problem import Problem
from convfy.domains import Product, Simplex


class Effort(NamedTuple):
    """A kernel's precision and memory. The rows that it leaves open go to one with more."""

    dtype: np.dtype
    """The type of the tile's numbers."""
    room: int = 1
    """The active-set method's slots, as a multiple of the usual number."""
    is_retry: bool = False
    """Whether another kernel has left the rows open. A task may then bring a surer method."""


class TaskStages(NamedTuple):
    """Stages are functions of a `Tile`, and those after `solve` can read what it left there."""

    solve: Stage
    """Sets the mean and `row.conjugate`, for a strength above 0."""
    decide: Stage | None
    """Sets the heaviest decision as the result. None leaves that to the array code."""
    break_ties: Stage | None
    settings: Sequence[float] | np.ndarray = ()
    table: np.ndarray | None = None
    """Numbers of the tile's type."""
    scratch: int = 0
    """How many vectors the stages need, beside as many as the scores take."""
    write_logits: Stage | None = None
    """Solves, and sets the logits as the result, if that is quicker than through `break_ties`."""
    prepare: Stage | None = None
    """Changes the centred scores, for the label step too."""
    encode: Stage | None = None
    """For labels that are no class: sets the shares, `row.total` and `row.constant`."""
    label_width: int = 0
    labels_are_indices: bool = False
    decision_shape: tuple[int, ...] = ()
    decides_by_scores: bool = False
    """Whether `decide` needs no solve, and holds at strength 0."""
    wide_from: float = 512
    """From this many scores on a tile holds one row. Below, its sums over lanes take longer."""
    needs_float64: bool = False
    nanoseconds_per_score: float = 1.0
    """A rough figure, which decides how many threads pay."""
    slowest_nanoseconds: float = 0.0
    """What the hardest rows take, if that is far more."""
    report_mixture: Stage | None = None
    """Sets `mixture_width` numbers as the result, which describe the solved mixture."""
    mixture_width: int = 0
    read_mixture: Callable[[np.ndarray, np.dtype], list[np.ndarray]] | None = None
    """Turns those numbers into the fields of `Solver.found_type`, for scores of a float type."""
    # The rest is for the active-set method.
    oracle: Stage | None = None
    load_column: Stage | None = None
    slots: int = 0
    decisions_for: Callable[[np.ndarray], np.ndarray] | None = None
    """Turns codes, as (..., code length), into decisions."""
    cost_width: int = 0
    """How many costs each row brings."""


StagesFor: TypeAlias = Callable[[Problem, Effort], TaskStages | None]
"""None leaves a problem to the array code."""


class ProgramKey(NamedTuple):
    """What a program is compiled for."""

    output: Output
    scores: np.dtype
    """The type of the scores, where int16 stands for bfloat16."""
    result: np.dtype
    is_rows: bool
    labels: np.dtype | None = None
    """The type of rows of labels. None is for class indices, or no labels."""
    smooths: bool = False


RunOptions: TypeAlias = tuple[Any, Any, Any, float, float, float, float]
"""A call's costs, row weights and class weights, each contiguous and of the tile's type or None;
then the scales of the scores and of the result, the smoothing, and the label to ignore or NaN."""


class Program:
    """A plan, with the arrays that it points to."""

    def __init__(
        self, problem: Problem, stages: TaskStages, dtype: np.dtype, nudge: float, call: ProgramKey
    ) -> None:
        self._driver, self._dtype, self._result = driver.driver_for(dtype), dtype, call.result
        self._settings = np.array(stages.settings, np.float64)
        self._table = np.ascontiguousarray(() if stages.table is None else stages.table, dtype)
        self._plan = plan = np.zeros(1, PLAN)
        size, domain, lanes = problem.size, problem.domain, VECTOR_BYTES // dtype.itemsize
        wide = call.is_rows and size >= stages.wide_from
        blocks = (domain.count, domain.width) if isinstance(domain, Product) else (0, 0)
        plan[["simplices", "width"]] = (1, size) if isinstance(domain, Simplex) else blocks
        self.width = {
            "decision": int(np.prod(stages.decision_shape)),
            "mixture": stages.mixture_width,
        }.get(call.output, size)
        # A tile is transposed in whole squares.
        room = size // lanes + 1 if wide else max(size, self.width) + lanes
        plan[["size", "wide", "room", "result_width"]] = size, wide, room, self.width
        plan[["label_width", "cost_width"]] = stages.label_width or size, stages.cost_width
        plan["cost_room"] = cost_room = stages.cost_width and stages.cost_width + lanes
        plan[["settings", "table"]] = self._settings.ctypes.data, self._table.ctypes.data
        plan[["strength", "nudge", "least_normal"]] = problem.strength, nudge, np.finfo(dtype).tiny
        ends = problem.entropy.binary_term(np.array([0.0, 1.0]))
        plan["entropy_of_one"] = ends[1] - ends[0]
        plan["entropy"] = entropies.ENTROPY_NUMBERS[type(problem.entropy)]
        for name, address in _addresses(problem, stages, dtype, call).items():
            plan[name] = address
        self._room = ROW_VECTORS + 4 * room + cost_room + stages.scratch
        self._nanoseconds = 5 + size * (stages.nanoseconds_per_score if plan["solve"] else 0.3)
        self._slowest = stages.slowest_nanoseconds

    def run(
        self,
        scores: np.ndarray,
        labels: np.ndarray | None,
        options: RunOptions,
        with_result: bool,
        threads: Threads,
        in_place: bool = False,
    ) -> tuple[np.ndarray, Any, np.ndarray | None]:
        """Return a value for each row, the result, and each row's status unless all are solved."""
        shape = scores.shape
        inner = shape[2] if len(shape) == 3 else 1
        rows = shape[0] * inner
        values, status = np.empty(rows, self._dtype), np.zeros(rows, np.int8)
        result = scores if in_place else None
        if with_result and not in_place:
            result = np.empty((shape[0], self.width, *shape[2:]), self._result)
        arrays = scores, labels, result, values, status, self._plan
        arguments = *arrays, *options[:3], inner, *options[3:]
        unsolved = self._driver(
            arguments, rows, self._nanoseconds, self._room, threads, self._slowest
        )
        return values, result, status if unsolved else None


def _addresses(
    problem: Problem, stages: TaskStages, dtype: np.dtype, call: ProgramKey
) -> dict[str, int]:
    """Compile the stages that a call needs, and return their addresses by their names in a plan."""
    tile, vectors = numba_types(dtype)
    whole, vector, domain = types.int64, vectors.dtype, problem.domain

    def copying(stage: Stage, stored: np.dtype) -> tuple[Stage, tuple[object, ...]]:
        array = types.CPointer(from_dtype(stored))
        return stage, (array, vectors, *[whole] * 4, types.boolean, vector)

    is_linked = call.output == "decision" and stages.decides_by_scores
    is_plain = problem.strength == 0 and call.output != "decision"
    solve = entropies.solve_without_strength if is_plain else stages.solve
    mixes = call.labels is not None or call.smooths
    own_logits = stages.write_logits if call.output == "logits" else None
    of_a_tile = {
        "screen": None if call.labels is None else label_step.screen_label_rows,
        "prepare": stages.prepare,
        "solve": None if is_linked else own_logits or solve,
        "encode": (stages.encode or (mixes and label_step.mix_classes))
        if call.output == "loss"
        else None,
        "finish": {
            "loss": label_step.label_step,
            "mean": label_step.report_conjugate,
            "probabilities": stages.break_ties,
            "logits": None if own_logits else stages.break_ties,
            "decision": stages.decide,
            "mixture": stages.report_mixture,
        }[call.output],
        "convert": ties.take_logarithms if call.output == "logits" and not own_logits else None,
    }
    needed: dict[str, tuple[Stage, tuple[object, ...]]] = {
        name: (stage, (tile,)) for name, stage in of_a_tile.items() if stage
    }
    needed["read_scores"] = copying(driver.read, call.scores)
    needed["write"] = copying(driver.write, call.result)
    if call.labels is not None:
        needed["read_labels"] = copying(driver.read, call.labels)
    if stages.cost_width:
        needed["read_costs"] = copying(driver.read, dtype)
    if not is_linked and isinstance(domain, Simplex | Product):
        simplex = entropies.SIMPLEX_STAGES[entropies.ENTROPY_NUMBERS[type(problem.entropy)]]
        needed["simplex"] = (
            simplex,
            (vectors, vectors, whole, types.boolean, vector, FieldsType(RowState, vector)),
        )
    if not is_linked and isinstance(domain, Simplex):
        needed["normalize"] = entropies.normalize_simplex, (tile, vectors)
    elif not is_linked:
        needed["normalize"] = entropies.normalize_product, (tile, vectors)
        needed["cube"] = entropies.cube, (tile, vectors, vectors, whole)
    if stages.oracle and stages.load_column and not is_plain:
        needed["oracle"] = stages.oracle, (tile, whole)
        needed["load_column"] = stages.load_column, (tile, vectors, vectors, vector)
    return {name: stage_address(*entry) for name, entry in needed.items()}
