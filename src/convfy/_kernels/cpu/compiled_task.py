"""One attempt at a request: a task's programs at one effort, on NumPy arrays."""

from functools import partial
from typing import Any, Self, TypeAlias

import numpy as np

from convfy._kernels.compile_errors import unless_it_fails
from convfy._kernels.cpu.entropies import ENTROPY_NUMBERS, conjugate_left_out
from convfy._kernels.cpu.program import Effort, Program, ProgramKey, StagesFor, TaskStages
from convfy._kernels.cpu.reductions import count_rows
from convfy._kernels.cpu.request import BFLOAT16, FLOAT32, FLOAT64, INT64, Request, as_floats
from convfy._solvers.base import Solver
from convfy._solvers.ties import nudge_for
from convfy.tasks._row_costs import RowCosts, read_row_costs

# A float32 lane holds every index up to here.
_MAX_SCORES = 2**24


Attempt: TypeAlias = tuple[list[np.ndarray], np.ndarray | None, float]
"""The results (see `Output`), which mean nothing for an open row; each row's status, or None if all
are solved; and the factor that turns the sum of the losses into their mean, which the gradient has.
It is a plain tuple, since a named one takes a microsecond longer to make."""


class CompiledTask:
    """`dtype` is that of the results, and `effort` has that of the tiles."""

    def __init__(
        self,
        solver: Solver,
        stages_for: StagesFor,
        dtype: np.dtype,
        effort: Effort,
        stages: TaskStages,
    ) -> None:
        self.solver, self.dtype, self.effort, self.stages = solver, dtype, effort, stages
        self._stages_for = stages_for
        self._programs: dict[tuple[Any, ...], Program | None] = {}
        self._others: dict[Effort, CompiledTask] = {}

    @classmethod
    def build(cls, solver: Solver, stages_for: StagesFor, dtype: np.dtype) -> Self | None:
        """Return the task's usual effort, if its stages serve the problem."""
        problem = solver.problem
        if type(problem.entropy) not in ENTROPY_NUMBERS or problem.size > _MAX_SCORES:
            return None
        stages = stages_for(problem, effort := Effort(dtype))
        if stages and stages.needs_float64:
            stages = stages_for(problem, effort := Effort(FLOAT64))
        return cls(solver, stages_for, dtype, effort, stages) if stages else None

    def in_float64(self, more_room: int = 1, is_retry: bool = False) -> "CompiledTask":
        """Return the same task with float64 tiles, and this many times the slots."""
        effort = Effort(FLOAT64, more_room * self.effort.room, is_retry or self.effort.is_retry)
        if effort == self.effort:
            return self
        if effort not in self._others:
            stages = self._stages_for(self.solver.problem, effort)
            assert stages is not None
            parts = self.solver, self._stages_for, self.dtype
            self._others[effort] = CompiledTask(*parts, effort, stages)
        return self._others[effort]

    def attempt(self, request: Request) -> Attempt | None:
        """Run the program for a request, or return None if there is none that takes it."""
        scores, tiles = request.scores, self.effort.dtype
        if not scores.size:
            return None
        if scores.dtype is tiles or (scores.dtype is BFLOAT16 and tiles is FLOAT32):
            scores = np.ascontiguousarray(scores)
        else:
            scores = as_floats(scores, tiles)
        if request.output == "loss":
            return self._losses(request, scores)
        return self._without_labels(request, scores)

    def _losses(self, request: Request, scores: np.ndarray) -> Attempt | None:
        labels, costs, ignore_index, smoothing, weights, mixes_classes = request.target
        if (labels := self._readable_labels(labels, scores, mixes_classes)) is None:
            return None
        rows_type = labels.dtype if labels.ndim > 1 else None
        call = "loss", scores.dtype, scores.dtype, scores.ndim == 2, rows_type, smoothing > 0
        if not (program := self._programs.get(call) or self._compile(call)):
            return None
        if weights is not None:
            weights = np.require(weights, self.effort.dtype, ("C", "W"))
        scale = 1 / (count_rows(labels, ignore_index, weights) or 1) if request.averages else 1.0
        tables, row_weights = (None, None) if costs is None else self._readable_costs(costs)
        ignored = np.nan if ignore_index is None else ignore_index
        score_scale = request.score_scale
        options = tables, row_weights, weights, score_scale, scale * score_scale, smoothing, ignored
        values, gradient, status = program.run(
            scores, labels, options, request.with_gradient, request.threads, request.in_place
        )
        results = [values, gradient] if request.with_gradient else [values]
        if self.effort.dtype is not self.dtype:
            results = [result.astype(self.dtype) for result in results]
        return results, status, scale

    def _without_labels(self, request: Request, scores: np.ndarray) -> Attempt | None:
        output, costs, stages = request.output, request.target.costs, self.stages
        if output != "mean" and not (stages.decide and stages.break_ties):
            return None
        result_type = INT64 if output == "decision" else self.effort.dtype
        call = output, scores.dtype, result_type, scores.ndim == 2
        if not (program := self._programs.get(call) or self._compile(call)):
            return None
        tables = None if costs is None else self._readable_costs(costs)[0]
        options = tables, None, None, request.score_scale, 1.0, 0.0, np.nan
        values, result, status = program.run(scores, None, options, True, request.threads)
        if output == "decision":
            return [self._decisions(result)], status, 1.0
        if output == "mixture":
            assert stages.read_mixture is not None
            return stages.read_mixture(result, self.dtype), status, 1.0
        results = [result]
        if output == "mean":
            row_costs = None if costs is None else read_row_costs(costs)
            results = [values + conjugate_left_out(self.solver.problem, row_costs), result]
        return [result.astype(self.dtype, copy=False) for result in results], status, 1.0

    def _decisions(self, codes: np.ndarray) -> np.ndarray:
        if self.stages.decision_shape:
            return codes
        codes, decisions_for = codes.reshape(-1), self.stages.decisions_for
        return np.where(codes < 0, codes, decisions_for(codes[:, None])) if decisions_for else codes

    def _compile(self, call: tuple[Any, ...]) -> Program | None:
        problem, tiles = self.solver.problem, self.effort.dtype
        nudge = nudge_for(np.empty(0, self.dtype))
        build = partial(Program, problem, self.stages, tiles, nudge, ProgramKey(*call))
        kernel = self._stages_for, self.stages.solve, type(problem.entropy), tiles, call
        self._programs[call] = unless_it_fails(kernel, build)
        return self._programs[call]

    def _readable_labels(
        self, labels: np.ndarray, scores: np.ndarray, mixes_classes: bool
    ) -> np.ndarray | None:
        """Return the labels in a type that a stage reads, or None if no stage takes them."""
        stages, kind = self.stages, labels.dtype.kind
        if labels.ndim == 1 and not stages.encode:
            is_index = kind in "iub" and len(labels) * scores.shape[1] == scores.size
            return np.ascontiguousarray(labels, INT64) if is_index else None
        width = stages.label_width or (mixes_classes and scores.shape[1])
        if labels.shape != (scores.shape[0], width, *scores.shape[2:]):
            return None
        if kind not in ("iub" if stages.labels_are_indices else "iubf"):
            return None
        is_readable = labels.dtype in (FLOAT32, FLOAT64, INT64)
        return np.ascontiguousarray(labels, None if is_readable else self.effort.dtype)

    def _readable_costs(self, costs: Any) -> tuple[np.ndarray, np.ndarray | None]:
        """Return costs as (rows, classes, decisions), and any weights that come with them."""
        tiles = self.effort.dtype
        if not isinstance(costs, RowCosts):
            return np.ascontiguousarray(costs, tiles), None
        tables = np.ascontiguousarray(costs.table.transpose(0, 2, 1), tiles)
        return tables, np.ascontiguousarray(costs.spread, tiles)
