"""Checking a Triton kernel against the array code, on the user's device, before its first use.

Triton compiles a program for each kind of call, so each kind is checked when it first comes.
The array code runs on the CPU in float64.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import torch
from torch import Tensor

from convfy._arrays.torch import run_outside_tracing
from convfy._kernels.base import Kernel
from convfy._kernels.compile_errors import unless_it_fails
from convfy._kernels.target import Target, laid_out_like
from convfy._kernels.triton.launch import ALIGNMENT
from convfy.tasks import SingleLabelTask
from convfy.tasks._row_costs import RowTables

Output: TypeAlias = Literal["loss", "mean", "search", "logits", "decision"]

PROBE_STRENGTH = 2.0
"""The programs take the strength as an argument, so one check holds for a whole schedule."""
_PROBE_SCALE = 1.1  # no power of 2, so that products are rounded

_verdicts: dict[tuple[Any, ...], bool] = {}


class ProbedCall(NamedTuple):
    """What a call is compiled for, beside its task and sizes."""

    output: Output
    device: torch.device
    dtype: torch.dtype
    inner: int | None
    """An L of (N, C, L) that compiles to the same binary as the call's, or None for (N, C)."""
    labels: torch.dtype | None
    costs: torch.dtype | None
    class_weight: torch.dtype | None
    schedule: torch.dtype | None
    has_indices: bool
    ignores: bool
    smooths: bool
    scales: bool

    @classmethod
    def of(
        cls,
        output: Output,
        scores: Tensor,
        inner: int | None,
        target: Target,
        schedule: Tensor | None,
        scales: bool,
    ) -> Self:
        labels, costs, ignore_index, smoothing, class_weight, _ = target
        types = [None if it is None else it.dtype for it in (labels, costs, class_weight, schedule)]
        options = labels is not None and labels.ndim == 1, ignore_index is not None, smoothing > 0
        if inner is not None:
            inner = ALIGNMENT if inner % ALIGNMENT == 0 else ALIGNMENT + 1
        return cls._make((output, scores.device, scores.dtype, inner, *types, *options, scales))


@dataclass(frozen=True)
class Probe:
    tried: Kernel
    """The Triton kernel at `PROBE_STRENGTH`, with no probe of its own."""

    def passes(self, call: ProbedCall) -> bool:
        """Tell whether the kernel gives what the array code gives for such a call."""
        task, size = self.tried.problem.task, self.tried.problem.size
        key: tuple[Any, ...] = type(task), size, task.count_decisions(size), call
        if key not in _verdicts:
            check = partial(unless_it_fails, key, partial(self._compare, call))
            _verdicts[key] = bool(run_outside_tracing(check, call.device))
        return _verdicts[key]

    def _compare(self, call: ProbedCall) -> bool:
        scores, target = self._example(call)
        kernel = replace(self.tried, score_scale=_PROBE_SCALE if call.scales else 1.0)
        reference = Kernel(kernel.solver, score_scale=kernel.score_scale)
        expected = _results(reference, call.output, scores.double(), target)
        scores = scores.to(call.device)
        target = Target._make(it.to(call.device) if isinstance(it, Tensor) else it for it in target)
        if call.schedule:
            strength = torch.tensor(PROBE_STRENGTH, dtype=call.schedule, device=call.device)
            kernel = kernel.on_device(scores, target, strength) or kernel
        found = _results(kernel, call.output, scores, target)
        for ours, theirs in zip(found, expected, strict=True):
            # Wide enough for the gap of a cost matrix in float32, and for a gradient's last bit.
            rtol = max(1e-3, 2 * torch.finfo(ours.dtype).eps) if ours.is_floating_point() else 0
            torch.testing.assert_close(ours.cpu().double(), theirs.double(), rtol=rtol, atol=2e-4)
        return True

    def _example(self, call: ProbedCall) -> tuple[Tensor, Target]:
        """Return a few rows, with a masked class and an ignored row, and on the CPU."""
        task, size = self.tried.problem.task, self.tried.problem.size
        generator, rows = torch.Generator().manual_seed(0), call.inner or 5
        uniform = partial(torch.rand, generator=generator, dtype=torch.float32, device="cpu")
        scores = 3 * torch.special.ndtri(uniform(rows, size).clamp(min=1e-6))
        scores[1, 0] = -1e4
        if call.has_indices:
            labels = 1 + (uniform(rows) * min(size - 1, 100)).floor()
        else:
            labels = uniform(rows, size) * (scores > -1e3)
            labels = labels / size if isinstance(task, SingleLabelTask) else labels.round()
        ignore_index = 0 if call.has_indices else -100
        if call.ignores and (call.has_indices or (call.labels and call.labels.is_signed)):
            labels[2] = ignore_index
            if not isinstance(task, SingleLabelTask):
                labels[3, 0] = ignore_index
        if call.inner:
            with_inner_axis = torch.empty(1, 0, rows, device="cpu")
            scores = laid_out_like(with_inner_axis, scores)
            labels = laid_out_like(with_inner_axis, labels)
        costs = 99 * uniform(rows, size, task.n_decisions) if isinstance(task, RowTables) else None
        return scores.to(call.dtype), Target(
            call.labels and labels.to(call.labels),
            None if costs is None else costs.to(call.costs),
            ignore_index if call.ignores else None,
            0.1 * call.smooths,
            call.class_weight and (1 + uniform(size)).to(call.class_weight),
            mixes_classes=True,
        )


def _results(kernel: Kernel, output: Output, scores: Tensor, target: Target) -> list[Tensor]:
    if output == "mean":
        return list(kernel.mean(scores, target.costs))
    if output != "loss":
        methods = {"decision": kernel.decide, "logits": kernel.logits}
        return [methods.get(output, kernel.probabilities)(scores, target.costs)]
    values = kernel.forward(scores, target, "none", False)[0]
    loss, saved = kernel.forward(scores, target, "mean", True)
    upstream = torch.full_like(loss, len(values))
    return [values, loss, kernel.backward(scores, target, saved, upstream, False)]
