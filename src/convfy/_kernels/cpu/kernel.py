"""The CPU kernel: compiled programs for plain arrays, and the array code for all else.

Rows that a program leaves open go to a kernel that tries harder: in float64, with more slots, and in
the end with the array code, which also names a bad label.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from convfy._core.arrays import cast, fill_rows, pad_slots
from convfy._core.backends import Array, Backend, backend_of
from convfy._kernels.array import ArrayKernel, centre
from convfy._kernels.compile_errors import unless_it_fails
from convfy._kernels.cpu.counting import count_rows
from convfy._kernels.cpu.entropies import ENTROPY_NUMBERS
from convfy._kernels.cpu.program import Call, Options, Output, Program
from convfy._kernels.cpu.task_stages import Effort, StagesFor, TaskStages
from convfy._kernels.cpu.tile import BAD_LABEL, CROWDED, SOLVED, TIED
from convfy._kernels.interface import Reduction, Target, laid_out_like, rows_of
from convfy._solvers.active_set.large_supports import LargeSupportSolver
from convfy._solvers.base import Solver
from convfy._solvers.ties import nudge_for
from convfy.domains import Product
from convfy.tasks import NO_DECISION, SingleLabelTask
from convfy.tasks.row_costs import RowCosts

_FLOAT32, _FLOAT64, _INT64, _BFLOAT16 = map(np.dtype, ("f4", "f8", "i8", "i2"))
# A float32 lane holds every index up to here.
_MOST_SCORES = 2**24
# Planes with fewer rows side by side would leave most lanes empty.
_LEAST_INNER = 8


@dataclass(frozen=True)
class CpuKernel(ArrayKernel):
    stages_for: StagesFor
    effort: Effort
    dtype: np.dtype
    """The type of the results."""
    reads_bfloat16: bool
    stages: TaskStages = field(compare=False)

    @classmethod
    def build(cls, solver: Solver, stages_for: StagesFor, dtype: str) -> Self | None:
        """Return the kernel for scores of the type named `dtype`, if it serves the problem."""
        problem, results = solver.problem, _FLOAT64 if dtype == "float64" else _FLOAT32
        if type(problem.entropy) not in ENTROPY_NUMBERS or problem.size > _MOST_SCORES:
            return None
        stages = stages_for(problem, effort := Effort(results))
        if stages and stages.needs_float64:
            stages = stages_for(problem, effort := Effort(_FLOAT64))
        if stages is None:
            return None
        reads_bfloat16 = dtype == "bfloat16" and effort.dtype == _FLOAT32 and not stages.offer
        return cls(solver, stages_for, effort, results, reads_bfloat16, stages)

    def forward(
        self, scores: Array, target: Target, reduction: Reduction, with_grad: bool
    ) -> tuple[Array, Array]:
        backend = backend_of(scores)
        if backend.is_differentiated(scores, target.labels, target.costs, target.class_weight):
            return super().forward(scores, target, reduction, with_grad)
        if scores.ndim == 3 and scores.shape[2] < _LEAST_INNER:
            target = target._replace(labels=rows_of(target.labels))
            loss, grads = self.forward(rows_of(scores), target, reduction, with_grad)
            return loss, laid_out_like(scores, grads) if with_grad else None
        found = self._losses(backend, scores, target, reduction, with_grad)
        return found or super().forward(scores, target, reduction, with_grad)

    def backward(
        self, scores: Array, target: Target, saved: Array, upstream: Array, may_overwrite: bool
    ) -> Array:
        if may_overwrite and not upstream.ndim and upstream.item() == 1:
            return cast(saved, scores.dtype)
        return super().backward(scores, target, saved, upstream, may_overwrite)

    def probabilities(self, scores: Array, costs: Array = None) -> Array:
        backend = backend_of(scores)
        if backend.is_differentiated(scores):
            return super().probabilities(scores, costs)
        output: Output = "probabilities" if self.problem.strength else "mean"
        found = self._results(output, backend, scores, costs)
        return backend.from_host(found[1]) if found else super().probabilities(scores, costs)

    def decide(self, scores: Array, costs: Array = None) -> Array:
        backend, stages = backend_of(scores), self.stages
        scores = backend.detach(scores)
        if backend.is_differentiated(scores):
            return super().decide(scores, costs)
        if not (self.problem.strength or stages.decides_by_scores or stages.offer):
            return self._bayes_decisions(scores)
        found = self._results("decision", backend, scores, costs)
        return backend.from_host(found[1]) if found else super().decide(scores, costs)

    def _bayes_decisions(self, scores: Array) -> Array:
        rows = self._rows(scores)
        conjugate, mean = self.mean(rows)
        decisions = self.problem.task.best_decision_by_scores(mean, rows)
        return fill_rows(conjugate != conjugate, NO_DECISION, decisions)

    def _exact_mean(self, scores: Array, table: Array) -> tuple[Array, ...]:
        def on_host(table: Array, scores: Array) -> tuple[Array, ...]:
            backend = backend_of(scores)
            if not (found := self._results("mean", backend, scores, self._costs_of(table))):
                return ArrayKernel._exact_mean(self, scores, table)
            conjugate = backend.from_host(found[0]) + self._left_out(table)
            return cast(conjugate, scores.dtype), backend.from_host(found[1])

        return tuple(backend_of(scores).opaque(on_host, table, scores))

    def _search(self, scores: Array, table: Array) -> tuple[Array, ...]:
        if not (self.stages.offer and self.problem.strength):
            return super()._search(scores, table)

        def on_host(table: Array, scores: Array) -> tuple[Array, ...]:
            backend, (scores, invalid) = backend_of(scores), centre(self.solver, scores)
            found = self._in_float64._mixtures(backend.to_host(scores), backend.to_host(table))
            return scores, invalid, *map(backend.from_host, found)

        return tuple(backend_of(scores).opaque(on_host, table, scores))

    def _losses(
        self, backend: Backend, scores: Array, target: Target, reduction: Reduction, with_grad: bool
    ) -> tuple[Array, Array] | None:
        """Do what `forward` does, or return None to leave it to the array code."""
        labels, costs, ignore_index, smoothing, weights, mixes_classes = target
        scores = self._on_host(backend, scores)
        labels = self._readable_labels(backend.to_host(labels), scores, mixes_classes)
        if labels is None:
            return None
        if weights is not None:
            weights = np.ascontiguousarray(backend.to_host(weights), self.effort.dtype)
        packed = (
            (None, None) if costs is None else self._packed(costs := _host_costs(backend, costs))
        )
        rows_type = labels.dtype if labels.ndim > 1 else None
        call = "loss", scores.dtype, scores.dtype, scores.ndim == 2, rows_type, smoothing > 0
        if not (packed and scores.size and (program := self._program(call))):
            return None
        scale = 1 / (count_rows(labels, ignore_index, weights) or 1) if reduction == "mean" else 1.0
        ignored = np.nan if ignore_index is None else float(ignore_index)
        options = Options(*packed, weights, scale, float(smoothing), ignored)
        values, grads, status = program.run(scores, labels, options, with_grad, backend.threads)
        if status is not None:
            if (status == BAD_LABEL).any():
                return None
            for kernel, rows in self._harder_kernels(status):
                part = Target(
                    _take(labels, rows),
                    _take_costs(costs, rows),
                    None,
                    smoothing,
                    weights,
                    mixes_classes,
                )
                values[rows], again = kernel.forward(_take(scores, rows), part, "none", with_grad)
                if with_grad:
                    _put(grads, rows, again * scale)
        if reduction != "none":
            values = np.array(np.add.reduce(values) * scale)
        loss = backend.from_host(values.astype(self.dtype, copy=False))
        if not with_grad:
            return loss, None
        if grads.dtype == _BFLOAT16:
            return loss, backend.bits_from_host(grads)
        return loss, backend.from_host(grads.astype(self.dtype, copy=False))

    def _results(
        self, output: Output, backend: Backend, scores: Array, costs: Array
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the conjugates, if asked for the mean, and the output; or None, as above."""
        if scores.ndim == 3 and scores.shape[2] < _LEAST_INNER:
            found = self._results(output, backend, rows_of(scores), costs)
            return found and (found[0], laid_out_like(scores, found[1]))
        scores, stages, decides = self._on_host(backend, scores), self.stages, output == "decision"
        packed = (
            (None, None) if costs is None else self._packed(costs := _host_costs(backend, costs))
        )
        call = output, scores.dtype, _INT64 if decides else self.effort.dtype, scores.ndim == 2
        if not (packed and scores.size and (program := self._program(call))):
            return None
        values, result, status = program.run(
            scores, None, Options(packed[0]), True, backend.threads
        )
        if decides and not stages.decision_shape:
            result = result.reshape(-1)
            if stages.decisions_for:
                result = np.where(result < 0, result, stages.decisions_for(result[:, None]))
        for kernel, rows in () if status is None else self._harder_kernels(status):
            part = _take(scores, rows), _take_costs(costs, rows)
            if output == "mean":
                conjugate, again = kernel.mean(*part)
                values[rows] = conjugate - self._left_out(self._inputs(*part)[1])
            elif kernel is self:
                again = super().probabilities(part[0].astype(self.dtype), part[1])
            else:
                again = (
                    kernel.decide(*part)
                    if decides
                    else kernel.probabilities(part[0].astype(self.dtype), part[1])
                )
            _put(result, rows, again)
        return values, result if decides else result.astype(self.dtype, copy=False)

    def _mixtures(self, scores: np.ndarray, table: np.ndarray) -> tuple[np.ndarray, ...]:
        """Do what `GeneralSolver.search` does."""
        stages, costs = self.stages, self._costs_of(table)
        packed = (None, None) if costs is None else self._packed(costs)
        program = self._program(("mixture", _FLOAT64, _FLOAT64, True))
        if not (packed and scores.size and program and stages.decisions_for):
            return tuple(self.solver.for_rows(table).search(scores))
        scores, threads = np.ascontiguousarray(scores, _FLOAT64), backend_of(scores).threads
        _, result, status = program.run(scores, None, Options(packed[0]), True, threads)
        used = int(np.flatnonzero(result[:, : stages.slots].any(axis=0))[-1]) + 1
        codes = result[:, stages.slots :].reshape(len(scores), stages.slots, stages.code_length)
        found = [stages.decisions_for(codes[:, :used].astype(_INT64)), result[:, :used]]
        for kernel, rows in () if status is None else self._harder_kernels(status):
            for place, again in enumerate(kernel._search(scores[rows], table[rows])[2:]):
                slots = max(found[place].shape[1], again.shape[1])
                found[place] = pad_slots(found[place], slots)
                found[place][rows] = pad_slots(again, slots)
        return tuple(found)

    def _harder_kernels(self, status: np.ndarray) -> Iterator[tuple[ArrayKernel, np.ndarray]]:
        """Yield the open rows with a kernel to take them. For tied ones that is this one."""
        for kind in set(status[status != SOLVED].tolist()):
            rows = np.flatnonzero(status == kind)
            if kind == TIED:
                yield self, rows
            elif kind == CROWDED:
                yield self._with_more_room, rows
            elif self.effort.dtype == _FLOAT32:
                yield self._in_float64, rows
            else:
                yield ArrayKernel(self.solver), rows

    @cached_property
    def _in_float64(self) -> "CpuKernel":
        return self._trying(Effort(_FLOAT64, self.effort.room))

    @cached_property
    def _with_more_room(self) -> ArrayKernel:
        if LargeSupportSolver.serves(self.problem, self.stages.slots):
            return ArrayKernel(LargeSupportSolver(self.problem))
        return self._trying(Effort(_FLOAT64, 4 * self.effort.room))

    def _trying(self, effort: Effort) -> "CpuKernel":
        stages = self.stages_for(self.problem, effort)
        assert stages is not None
        return CpuKernel(self.solver, self.stages_for, effort, self.dtype, False, stages)

    def _program(self, call: tuple[Any, ...]) -> Program | None:
        if call not in self._programs:
            nudge = nudge_for(np.empty(0, self.dtype))
            parts = self.problem, self.stages, self.effort.dtype, nudge, Call(*call)
            self._programs[call] = unless_it_fails(partial(Program, *parts))
        return self._programs[call]

    @cached_property
    def _programs(self) -> dict[tuple[Any, ...], Program | None]:
        return {}

    def _on_host(self, backend: Backend, scores: Array) -> np.ndarray:
        if self.reads_bfloat16 and scores.dtype.itemsize == 2:
            return np.ascontiguousarray(backend.bits_to_host(scores))
        return np.ascontiguousarray(backend.to_host(scores), self.effort.dtype)

    def _readable_labels(
        self, labels: np.ndarray, scores: np.ndarray, mixes_classes: bool
    ) -> np.ndarray | None:
        """Return the labels in a type that a stage reads, or None if the stages cannot take them."""
        stages, kind = self.stages, labels.dtype.kind
        if labels.ndim == 1 and not stages.encode:
            return np.ascontiguousarray(labels, _INT64) if kind in "iub" else None
        width = stages.label_width or (mixes_classes and scores.shape[1])
        if labels.shape != (scores.shape[0], width, *scores.shape[2:]):
            return None
        if kind not in ("iub" if stages.labels_are_indices else "iubf"):
            return None
        is_readable = labels.dtype in (_FLOAT32, _FLOAT64, _INT64)
        return np.ascontiguousarray(labels, None if is_readable else self.effort.dtype)

    def _packed(self, costs: Any) -> tuple[np.ndarray, np.ndarray] | None:
        """Return costs per row as a tile holds them, and the rows' weights."""
        assert self.stages.pack_costs is not None
        if not isinstance(costs, RowCosts):
            return self.stages.pack_costs(costs, self.effort.dtype)
        packed = self.stages.pack_costs(costs.table.transpose(0, 2, 1), self.effort.dtype)
        return packed and (packed[0], np.ascontiguousarray(costs.spread, self.effort.dtype))

    def _costs_of(self, table: Array) -> RowCosts | None:
        return RowCosts(table, table[:, 0, 0]) if self.stages.cost_width else None

    def _left_out(self, table: Array) -> Array:
        """Return the constant that the stages leave out of the conjugate."""
        problem = self.problem.for_rows(table)
        if isinstance(problem.task, SingleLabelTask):
            return -backend_of(table).xp.max(problem.class_entropies(table), axis=-1)
        # That is the entropy at a class of each simplex, and at 0 in the cube.
        domain, vertex = problem.domain, np.zeros(problem.size)
        if isinstance(domain, Product):
            vertex[: domain.count * domain.width : domain.width] = 1
        return -float(domain.entropy(problem.entropy, vertex))


def _host_costs(backend: Backend, costs: Any) -> Any:
    if isinstance(costs, RowCosts):
        return RowCosts(*map(backend.to_host, costs))
    return backend.to_host(costs)


def _take_costs(costs: Any, rows: np.ndarray) -> Any:
    if isinstance(costs, RowCosts):
        return RowCosts(*(part[rows] for part in costs))
    return None if costs is None else costs[rows]


def _places(array: np.ndarray, rows: np.ndarray) -> Any:
    if array.ndim < 3:
        return rows
    return rows // array.shape[2], slice(None), rows % array.shape[2]


def _take(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return some rows of an array of rows or planes."""
    return np.asarray(array[_places(array, rows)])


def _put(array: np.ndarray, rows: np.ndarray, values: np.ndarray) -> None:
    array[_places(array, rows)] = values
