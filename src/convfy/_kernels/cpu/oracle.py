"""The active-set method for a user's task, whose best decision is a Python function.

    min over weights of  base(scores + scale * sum(weights * loss encodings))

The compiled method calls back for more decisions in each step, with a tile's rows at a time.
The two sides share a buffer of vectors: the mean, the decision's loss encoding, the decision, and a
flag that stops the kernel once the task has raised.
"""

import ctypes
import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from convfy._arrays import backend_of, pad_slots
from convfy._arrays.threads import Threads
from convfy._arrays.types import Array, SameArray
from convfy._kernels.base import Kernel, centre
from convfy._kernels.cpu import open_rows
from convfy._kernels.cpu.active_set.newton_step import evaluate
from convfy._kernels.cpu.active_set.slots import TASK_SETTINGS, Slots, slots_of
from convfy._kernels.cpu.active_set.stages import active_set_stages
from convfy._kernels.cpu.compiled_task import CompiledTask
from convfy._kernels.cpu.program import Effort, TaskStages
from convfy._kernels.cpu.request import FLOAT64, Output, Request
from convfy._kernels.cpu.runtime.compiling import call, inlined
from convfy._kernels.cpu.runtime.memory import advance, load, store
from convfy._kernels.cpu.runtime.simd import VECTOR_BYTES, any_lane, full, lane, minimum, where
from convfy._kernels.cpu.runtime.types import Vector, Vectors
from convfy._kernels.cpu.tile import Tile
from convfy._kernels.target import Target
from convfy._problem import Problem
from convfy._solvers.active_set.solver import GeneralSolver
from convfy._solvers.slots import max_slots
from convfy.domains import Cube, Domain, Product, Simplex
from convfy.entropies import Shannon
from convfy.tasks import Task
from convfy.tasks._base import HostTask, whole_decisions

_CALLBACK = TASK_SETTINGS
# A step takes one candidate for this many slots in use, up to a limit. Both numbers gave the least
# time on rankings of 4 to 16 labels.
_MAX_CANDIDATES, _SLOTS_PER_CANDIDATE = 32, 6
_LANES = VECTOR_BYTES // FLOAT64.itemsize
# A stage without arguments, as Numba calls it: with places for a result and an exception.
_STAGE = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p)


class _OneThread(Threads):
    """A user's function holds the GIL, and need not be safe for threads."""

    def limit(self) -> int:
        return 1


@dataclass(frozen=True)
class OracleKernel(Kernel):
    """Solves on the host, for scores of any library and device."""

    @staticmethod
    def serves(problem: Problem) -> bool:
        """Tell whether the compiled method knows the curvature of this domain and entropy."""
        domain = problem.domain
        has_cube = not isinstance(domain, Product) or domain.count * domain.width < problem.size
        is_known = type(domain) in (Cube, Product) and (
            problem.entropy == Shannon() or not has_cube
        )
        return is_known or domain == Simplex()

    def _exact_mean(self, scores: Array, table: Array) -> tuple[Array, ...]:
        def on_host(scores: np.ndarray) -> tuple[np.ndarray, ...]:
            conjugate, mean = self._solve("mean", scores)
            return conjugate.astype(scores.dtype), mean[:, -scores.shape[1] :].astype(scores.dtype)

        return tuple(backend_of(scores).call_on_host(on_host, scores))

    def _search(self, scores: Array, table: Array) -> tuple[Array, ...]:
        backend = backend_of(scores)

        def on_host(scores: np.ndarray) -> tuple[SameArray, ...]:
            scores, invalid = centre(self.solver, scores)
            mixture = self._solve("mixture", scores)
            if backend.static_shapes:
                slots = max_slots(self._folded)
                mixture = [np.asarray(pad_slots(part, slots)) for part in mixture]
            return scores, invalid, *mixture

        return tuple(backend.call_on_host(on_host, scores))

    @cached_property
    def _folded(self) -> Problem:
        problem, task = self.problem, self.problem.task
        folded = _OffsetsFolded(task.task if isinstance(task, HostTask) else task, problem.size)
        return replace(problem, task=folded, size=problem.size + folded.added_scores)

    @np.errstate(all="ignore")
    def _solve(self, output: Output, scores: np.ndarray) -> list[np.ndarray]:
        solver, added = GeneralSolver(self._folded), self._folded.size - scores.shape[1]
        scores = np.pad(scores.astype(FLOAT64), ((0, 0), (added, 0)))
        request = Request(output, scores, Target(None), _OneThread())
        callback = _Callback(self._folded)
        try:
            compiled = CompiledTask.build(solver, callback.stages_for, FLOAT64)
            if compiled is None:
                return open_rows.by_array_code(solver, request)
            return open_rows.results_of(compiled, request)
        finally:
            if callback.error is not None:
                raise callback.error


@dataclass(frozen=True)
class _OffsetsFolded(Task):
    """`task` without decision offsets, which the compiled method does not have.

    Probabilities sum to 1, so an offset can be added to each coordinate of the first simplex. A
    cube is given a simplex of one score in front.
    """

    task: Task
    inner_size: int
    array_api = True

    @cached_property
    def added_scores(self) -> int:
        return int(self.task.domain(self.inner_size) == Cube())

    @cached_property
    def _product(self) -> Product:
        domain = self.task.domain(self.inner_size)
        if isinstance(domain, Product):
            return domain
        return Product(1, self.added_scores or self.inner_size)

    def domain(self, size: int) -> Domain:
        return self._product

    def spread(self, size: int) -> float:
        return self.task.spread(self.inner_size)

    def label_encoding(self, labels: Array, size: int) -> Array:
        raise NotImplementedError("the label step is given the task itself")

    def loss_encoding(self, decisions: Array, size: int) -> Array:
        encodings = self.task.loss_encoding(decisions, self.inner_size)
        if not self.added_scores and type(self.task).decision_offset is Task.decision_offset:
            return encodings
        folded = np.zeros((*encodings.shape[:-1], size))
        folded[..., self.added_scores :] = encodings
        offsets = self.task.decision_offset(decisions, self.inner_size)
        folded[..., : self._product.width] += np.expand_dims(offsets, -1)
        return folded

    def best_decision(self, mean: Array) -> Array:
        return whole_decisions(self.task.best_decision(mean[..., self.added_scores :]))


class _Callback:
    """The Python side of one call of the kernel."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.error: BaseException | None = None
        self.shape = problem.task.best_decision(
            problem.conjugate(np.zeros((1, problem.size)))[1]
        ).shape[1:]
        self.buffer = np.zeros((2 * problem.size + math.prod(self.shape) + 1, _LANES))
        parts = np.split(self.buffer.T, [problem.size, 2 * problem.size, -1], axis=1)
        self.means, self.columns, self.codes, self.has_raised = parts
        self.stage = _STAGE(self._answer)

    def _answer(self, *_: object) -> int:
        task, size = self.problem.task, self.problem.size
        try:
            decisions = task.best_decision(self.means.copy())
            self.columns[:] = task.loss_encoding(decisions, size)
            self.codes[:] = decisions.reshape(_LANES, -1)
        except BaseException as error:  # also Ctrl-C; none can pass through compiled code
            self.error, self.has_raised[:] = error, 1
        return 0

    def stages_for(self, problem: Problem, effort: Effort) -> TaskStages:
        address = ctypes.cast(self.stage, ctypes.c_void_p).value or 0
        return active_set_stages(
            problem,
            effort,
            n_decisions=problem.size + 1,
            candidates=_MAX_CANDIDATES,
            task_scratch=(_MAX_CANDIDATES * effort.room + 1) * problem.size,
            slots=512,  # a row that needs more starts again, with all its calls
            code_length=math.prod(self.shape),
            task_settings=[address, 1 / problem.spread],
            products_per_call=0,
            table=self.buffer,
            oracle=oracle,
            load_column=load_column,
            decisions_for=lambda codes: codes.reshape(*codes.shape[:-1], *self.shape),
        )


def oracle(tile: Tile, n_used: int) -> None:
    """Ask Python for the best decision, and keep its column in `Slots.task`.

    A Newton step takes the cube of the support's size. So a large support gets more candidates for
    each, from the means that Frank-Wolfe steps towards the earlier candidates would give.
    """
    work, size, zero = slots_of(tile), tile.size, full(tile.mean, 0.0)
    length, per_spread = int(work.settings.code_length), tile.settings[_CALLBACK + 1]
    count = min(max(1, n_used // _SLOTS_PER_CANDIDATE), int(work.settings.max_candidates))
    for j in range(size):
        work.shift[j] = zero
    for candidate in range(count):
        for j in range(size):
            store(advance(tile.table, j * _LANES), _LANES, tile.mean[j])
        call(int(tile.settings[_CALLBACK]), ())
        column = advance(work.task, candidate * size)
        for j in range(size):
            column[j] = load(advance(tile.table, (size + j) * _LANES), _LANES, zero) * per_spread
        for place in range(length):
            code = load(advance(tile.table, (2 * size + place) * _LANES), _LANES, zero)
            work.candidates[candidate * length + place] = code
        if count > 1:
            _step_towards(tile, work, column, candidate + 1 < count)
    tile.row.n_candidates = zero + count
    if tile.table[(2 * size + length) * _LANES]:
        tile.interrupted[0] = 1


@inlined
def _step_towards(tile: Tile, work: Slots, column: Vectors, goes_on: bool) -> None:
    """Move the mean by a Frank-Wolfe step towards `column`, or else back to that of the weights."""
    zero = slope = curvature = full(column, 0.0)
    direction = advance(work.task, int(work.settings.max_candidates) * tile.size)
    for j in range(tile.size):
        shift = work.shifted[j] - tile.scores[j] + work.shift[j]
        direction[j] = where(tile.mean[j] > 0.0, tile.plan.strength * column[j] - shift, 0.0)
        slope += tile.mean[j] * direction[j]
        curvature += tile.mean[j] * direction[j] * direction[j]
    length = where(slope < 0.0, minimum(-slope / curvature, 1.0), 0.0)
    for j in range(tile.size):
        work.shift[j] += length * direction[j]
    evaluate(tile, work, zero + (1.0 if goes_on else 0.0))


def load_column(tile: Tile, code: Vectors, column: Vectors, among: Vector) -> None:
    """Copy the column of the candidate that has this code."""
    work = slots_of(tile)
    length = int(work.settings.code_length)
    for candidate in range(int(lane(tile.row.n_candidates, 0))):
        takes = among > 0.0
        for place in range(length):
            takes = takes & (code[place] == work.candidates[candidate * length + place])
        for j in range(tile.size if any_lane(takes) else 0):
            column[j] = where(
                takes, work.task[candidate * tile.size + j] - work.first[j], column[j]
            )
