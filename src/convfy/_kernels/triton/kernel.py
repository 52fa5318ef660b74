"""The GPU kernel: Triton programs for plain tensors, and the array code for all else."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from convfy._arrays.torch import TORCH
from convfy._arrays.torch_private import is_batched_gradient
from convfy._kernels.base import Kernel, centre
from convfy._kernels.target import Reduction, Target, laid_out_like, to_rows
from convfy._kernels.triton.compiled_task import NO_TARGET, CompiledTask
from convfy._kernels.triton.launch import ALIGNMENT, MIN_INNER
from convfy._kernels.triton.probe import Output, Probe, ProbedCall
from convfy._kernels.triton.stages import Stages
from convfy._problem import Problem
from convfy._solvers.base import Solver
from convfy.domains import Cube
from convfy.tasks._row_costs import RowCosts

_INDEX_TYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


@dataclass(frozen=True)
class TritonKernel(Kernel):
    compiled: CompiledTask = field(compare=False)
    probe: Probe | None = field(compare=False)
    """What each kind of call must pass first. None if the user asked for this kernel."""
    takes_any_mixture: bool = False
    """Whether a search may list decisions that are not affinely independent."""

    @classmethod
    def build(
        cls,
        solver: Solver,
        stages_for: Callable[[Problem], Stages | None],
        probe: Probe | None = None,
    ) -> Self | None:
        """Return the kernel, if the task's stages serve the problem."""
        problem = solver.problem
        if (stages := stages_for(problem)) is None:
            return None
        return cls(solver, CompiledTask(stages, problem.domain == Cube(), problem.strength), probe)

    def forward(
        self, scores: Tensor, target: Target, reduction: Reduction, with_grad: bool
    ) -> tuple[Tensor, Tensor]:
        if not self._trains_on(scores, target):
            return super().forward(scores, target, reduction, with_grad)
        rows, readable = _readable(scores), _readable_target(target)
        loss, saved = self._programs.forward_pass(rows, readable, reduction)
        return loss, saved

    def backward(
        self, scores: Tensor, target: Target, saved: Tensor, upstream: Tensor, may_overwrite: bool
    ) -> Tensor:
        if saved.shape != scores.shape:
            if not (TORCH.is_differentiated(upstream) or is_batched_gradient(upstream)):
                return self._gradient(scores, target, saved, upstream, scores.dtype)
            ones = saved.new_ones(upstream.shape)
            saved = self._gradient(scores, target, saved, ones, saved.dtype)
        grads: Tensor = super().backward(scores, target, saved, upstream, may_overwrite)
        return grads

    def saved_shape(self, scores: Tensor, target: Target) -> tuple[int, ...] | None:
        return self.compiled.saved_shape(scores) if self._serves("loss", scores, target) else None

    def losses_and_gradients(
        self, scores: Tensor, target: Target, may_overwrite: bool
    ) -> tuple[Tensor, Tensor]:
        if not self._trains_on(scores, target):
            return super().losses_and_gradients(scores, target, may_overwrite)
        rows, target = _readable(scores), _readable_target(target)
        values, saved = self._programs.forward_pass(rows, target, "none")
        ones = values.new_ones(1).expand(len(values))
        out = rows if may_overwrite else torch.empty_like(rows)
        return values, laid_out_like(
            scores, self._programs.backward_pass(rows, target, saved, ones, out)
        )

    def on_device(self, scores: Tensor, target: Target, strength: Tensor) -> Self | None:
        kernel = replace(self, compiled=self.compiled._replace(schedule=strength))
        return kernel if kernel._serves("loss", scores, target) else None

    def probabilities(self, scores: Tensor, costs: Tensor | None = None) -> Tensor:
        kernel = replace(self, takes_any_mixture=True)
        probabilities: Tensor = Kernel.probabilities(kernel, scores, costs)
        return probabilities

    def logits(self, scores: Tensor, costs: Tensor | None = None) -> Tensor:
        is_direct = self.compiled.stages.priority and not TORCH.is_differentiated(scores)
        if is_direct and self._serves("logits", scores):
            logits: Tensor = laid_out_like(scores, self._programs.logits(_readable(scores)))
        else:
            logits = Kernel.logits(replace(self, takes_any_mixture=True), scores, costs)
        return logits

    def decide(self, scores: Tensor, costs: Tensor | None = None) -> Tensor:
        scores = scores.detach()
        is_direct = self.compiled.stages.decide and self.problem.strength
        if is_direct and not TORCH.is_differentiated() and self._serves("decision", scores):
            decisions = laid_out_like(scores, self._programs.decide(_readable(scores)))
        else:
            decisions = Kernel.decide(replace(self, takes_any_mixture=True), scores, costs)
        return torch.as_tensor(decisions)

    def _exact_mean(self, scores: Tensor, table: Tensor) -> tuple[Tensor, ...]:
        def solve(table: Tensor, scores: Tensor) -> tuple[Tensor, ...]:
            if not self._serves("mean", scores, target := _costs_in(table)):
                return Kernel(self.solver)._exact_mean(scores, table)
            scores, compiled = _readable(scores), self.compiled
            conjugate, saved = compiled.forward_pass(scores, target, "none")
            mean = compiled.backward_pass(scores, target, saved, None, torch.empty_like(scores))
            if compiled.stages.regrets:  # they leave out the least cost of all
                conjugate -= self.problem.for_rows(table).class_entropies(scores).amax(-1)
            return conjugate, mean

        return tuple(TORCH.without_autodiff(solve, table, scores))

    def _search(self, scores: Tensor, table: Tensor) -> tuple[Tensor, ...]:
        stages = self.compiled.stages

        def search(table: Tensor, scores: Tensor) -> tuple[Tensor, ...]:
            if not self._serves("search", scores, target := _costs_in(table)):
                return Kernel(self.solver)._search(scores, table)
            scores, invalid = centre(self.solver, scores.contiguous())
            if stages.regrets:  # in float32 the weights are too rough to tell a tie
                found: tuple[Tensor, ...] = (self.compiled.weights(scores.double(), target.costs),)
            else:
                found = self.compiled.found(scores)
            return scores, invalid, *stages.solution(scores, *found)

        if self.problem.strength and (self.takes_any_mixture or not stages.regrets):
            return tuple(TORCH.without_autodiff(search, table, scores))
        return super()._search(scores, table)

    @cached_property
    def _programs(self) -> CompiledTask:
        """The programs for the caller's own scores, which they scale."""
        if not self.is_scaled:
            return self.compiled
        scale = self.score_scale
        scale = np.array([scale]) if isinstance(scale, float) else scale
        return self.compiled._replace(score_scale=scale)

    def _gradient(
        self, scores: Tensor, target: Target, saved: Tensor, upstream: Tensor, dtype: torch.dtype
    ) -> Tensor:
        rows = _readable(scores)
        out = torch.empty_like(rows, dtype=dtype)
        self._programs.backward_pass(rows, _readable_target(target), saved, upstream, out)
        grads: Tensor = laid_out_like(scores, out)
        return grads

    def _trains_on(self, scores: Tensor, target: Target) -> bool:
        is_plain = not TORCH.is_differentiated(scores, *target)
        return is_plain and self._serves("loss", scores, target)

    def _serves(self, output: Output, scores: Tensor, target: Target = NO_TARGET) -> bool:
        """Tell whether the programs take a call. The array code names what is wrong with one."""
        labels, costs, _, _, class_weight, mixes_classes = target
        if not scores.numel() or isinstance(costs, RowCosts):
            return False
        if any(it is not None and it.device != scores.device for it in (labels, class_weight)):
            return False
        if labels is not None and (labels.ndim > 1 or self.compiled.is_cube):
            if labels.shape != scores.shape or not (mixes_classes or self.compiled.is_cube):
                return False
        elif labels is not None and labels.dtype not in _INDEX_TYPES:
            return False
        if self.probe is None:
            return True
        inner = scores.shape[2] if _keeps_layout(scores) else None
        return self.probe.passes(
            ProbedCall.of(output, scores, inner, target, self.compiled.schedule, self.is_scaled)
        )


def _keeps_layout(array: Tensor) -> bool:
    """Tell whether an array is (N, C, L), and the programs read it without a copy."""
    return array.ndim == 3 and bool(array.shape[2] >= MIN_INNER)


def _readable(array: Tensor) -> Tensor:
    """Return a contiguous array at an aligned address, as the probe's are."""
    readable: Tensor = (
        array if array.ndim < 3 or _keeps_layout(array) else to_rows(array)
    ).contiguous()
    return readable.clone() if readable.data_ptr() % ALIGNMENT else readable


def _readable_target(target: Target) -> Target:
    weights = None if target.class_weight is None else target.class_weight.contiguous()
    return Target(_readable(target.labels), *target[1:4], weights, target.mixes_classes)


def _costs_in(table: Tensor) -> Target:
    """Return a target without labels, whose costs are the rows' own table if they have one."""
    return Target(None, table.mT) if table.ndim == 3 else NO_TARGET
