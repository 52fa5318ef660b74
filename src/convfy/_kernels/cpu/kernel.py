"""The CPU kernel: compiled code for plain arrays, and the array code around it for all else."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from convfy._arrays import backend_of, cast, fill_rows
from convfy._arrays.backend import Backend
from convfy._arrays.types import SameArray
from convfy._kernels.base import Kernel, centre
from convfy._kernels.cpu import open_rows
from convfy._kernels.cpu.compiled_task import CompiledTask
from convfy._kernels.cpu.program import StagesFor
from convfy._kernels.cpu.reductions import scaled_sum
from convfy._kernels.cpu.request import BFLOAT16, FLOAT32, FLOAT64, Output, Request
from convfy._kernels.target import Reduction, Target, laid_out_like, to_rows
from convfy._solvers.base import Solver, with_value
from convfy.tasks import NO_DECISION
from convfy.tasks._row_costs import RowCosts

# (N, C, L) scores with a shorter L would leave most lanes empty.
_MIN_INNER = 8


@dataclass(frozen=True)
class CpuKernel(Kernel):
    compiled: CompiledTask = field(compare=False)
    reads_bfloat16: bool

    @classmethod
    def build(cls, solver: Solver, stages_for: StagesFor, dtype: str) -> Self | None:
        """Return the kernel for scores of the type named `dtype`, if it serves the problem."""
        results = FLOAT64 if dtype == "float64" else FLOAT32
        compiled = CompiledTask.build(solver, stages_for, results)
        return None if compiled is None else cls(solver, compiled, dtype == "bfloat16")

    def forward(
        self,
        scores: SameArray,
        target: Target,
        reduction: Reduction,
        with_grad: bool,
        in_place: bool = False,
    ) -> tuple[SameArray, SameArray]:
        backend = backend_of(scores)
        labels, costs, ignore_index, smoothing, weights, mixes = target
        if backend.is_differentiated(scores, labels, costs, weights):
            return super().forward(scores, target, reduction, with_grad)
        if scores.ndim == 3 and scores.shape[2] < _MIN_INNER:
            target = target._replace(labels=to_rows(labels))
            loss, grads = self.forward(to_rows(scores), target, reduction, with_grad)
            return loss, laid_out_like(scores, grads) if with_grad else None
        if costs is not None or weights is not None:
            costs, weights = _on_host(backend, costs), _on_host(backend, weights)
        on_host = Target(backend.to_host(labels), costs, ignore_index, smoothing, weights, mixes)
        rows, averages = self._scores_on_host(backend, scores), reduction == "mean"
        options = self.score_scale, with_grad, averages, in_place
        request = Request("loss", rows, on_host, backend.threads, *options)
        solved = open_rows.solve(self.compiled, request)
        if solved is None:
            return super().forward(scores, target, reduction, with_grad)
        results, _, scale = solved
        loss = results[0] if reduction == "none" else scaled_sum(results[0], scale)
        if not with_grad:
            return backend.from_host(loss), None
        convert = backend.bits_from_host if results[1].dtype is BFLOAT16 else backend.from_host
        return backend.from_host(loss), convert(results[1])

    def backward(
        self,
        scores: SameArray,
        target: Target,
        saved: SameArray,
        upstream: SameArray,
        may_overwrite: bool,
    ) -> SameArray:
        if may_overwrite and not upstream.ndim and upstream.item() == 1:
            return cast(saved, scores.dtype)
        return super().backward(scores, target, saved, upstream, may_overwrite)

    def losses_and_gradients(
        self, scores: SameArray, target: Target, may_overwrite: bool
    ) -> tuple[SameArray, SameArray]:
        # A bad label leaves the whole call to the array code. For a class index that only raises,
        # but for a row of labels it may go on to read the scores.
        return self.forward(scores, target, "none", True, may_overwrite and target.labels.ndim == 1)

    def probabilities(self, scores: SameArray, costs: SameArray = None) -> SameArray:
        backend = backend_of(scores)
        output: Output = "probabilities" if self.problem.strength else "mean"
        needs_gradient = backend.is_differentiated(scores)
        plain = backend.detach(scores) if needs_gradient else scores
        found = not backend.is_differentiated(plain) and self._results(
            output, plain, costs, self.score_scale
        )
        if not found:
            return super().probabilities(scores, costs)
        if not needs_gradient:
            return found[-1]
        # The same ties are broken as in `decide`, and the derivatives are the exact mean's.
        return with_value(laid_out_like(scores, self.mean(scores, costs)[1]), found[-1])

    def logits(self, scores: SameArray, costs: SameArray = None) -> SameArray:
        is_plain = not backend_of(scores).is_differentiated(scores)
        found = is_plain and self._results("logits", scores, costs, self.score_scale)
        return found[-1] if found else super().logits(scores, costs)

    def decide(self, scores: SameArray, costs: SameArray = None) -> SameArray:
        backend, stages = backend_of(scores), self.compiled.stages
        scores = backend.detach(scores)
        if backend.is_differentiated(scores):
            return super().decide(scores, costs)
        if not (self.problem.strength or stages.decides_by_scores or stages.slots):
            rows = self._rows(scores)
            conjugate, mean = self._mean(rows, None)
            decisions = self.problem.task._best_decision_by_scores(mean, rows)
            return fill_rows(backend.xp.isnan(conjugate), NO_DECISION, decisions)
        found = self._results("decision", scores, costs, self.score_scale)
        return found[-1] if found else super().decide(scores, costs)

    def _exact_mean(self, scores: SameArray, table: SameArray) -> tuple[SameArray, ...]:
        def on_host(table: SameArray, scores: SameArray) -> tuple[SameArray, ...]:
            found = self._results("mean", scores, self._costs_in(table))
            return tuple(found or Kernel._exact_mean(self, scores, table))

        return tuple(backend_of(scores).without_autodiff(on_host, table, scores))

    def _search(self, scores: SameArray, table: SameArray) -> tuple[SameArray, ...]:
        def on_host(table: SameArray, scores: SameArray) -> tuple[SameArray, ...]:
            backend, (scores, invalid) = backend_of(scores), centre(self.solver, scores)
            request = self._request("mixture", scores, self._costs_in(table))
            found = open_rows.mixtures(self.compiled, request)
            return scores, invalid, *map(backend.asarray, found)

        if self.compiled.stages.report_mixture and self.problem.strength:
            return tuple(backend_of(scores).without_autodiff(on_host, table, scores))
        return super()._search(scores, table)

    def _results(
        self, output: Output, scores: SameArray, costs: SameArray, scale: float = 1.0
    ) -> list[SameArray] | None:
        if scores.ndim == 3 and scores.shape[2] < _MIN_INNER:
            found = self._results(output, to_rows(scores), costs, scale)
            return found and [laid_out_like(scores, result) for result in found]
        solved = open_rows.solve(self.compiled, self._request(output, scores, costs, scale))
        return None if solved is None else list(map(backend_of(scores).from_host, solved[0]))

    def _request(
        self, output: Output, scores: SameArray, costs: SameArray, scale: float = 1.0
    ) -> Request:
        backend = backend_of(scores)
        target = Target(None, _on_host(backend, costs))
        return Request(
            output, self._scores_on_host(backend, scores), target, backend.threads, scale
        )

    def _costs_in(self, table: SameArray) -> RowCosts | None:
        """Return the costs per row that have this table, each with the weight 1."""
        return RowCosts(table, table[:, 0, 0] * 0 + 1) if self.compiled.stages.cost_width else None

    def _scores_on_host(self, backend: Backend, scores: SameArray) -> np.ndarray:
        if self.reads_bfloat16 and scores.dtype.itemsize == 2:
            return backend.bits_to_host(scores)
        return backend.to_host(scores)


def _on_host(backend: Backend, array: SameArray) -> Any:
    if isinstance(array, RowCosts):
        return RowCosts(*map(backend.to_host, array))
    return None if array is None else backend.to_host(array)
