"""A task's Triton programs on contiguous tensors. Nothing here waits for the device."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from convfy._arrays.torch import TORCH, working_dtype
from convfy._kernels.target import Reduction, Target
from convfy._kernels.triton import pairwise, programs
from convfy._kernels.triton.label_step import INDICES, LABEL_SETS, PROBABILITIES
from convfy._kernels.triton.launch import Shape, count_programs, launch, slots_shape, tile_shape
from convfy._kernels.triton.stages import Regrets, Stages
from convfy._kernels.triton.tile import FOUND, RECORD
from convfy._solvers import limits
from convfy._solvers.ties import nudge_for

NO_TARGET = Target(None)


class CompiledTask(NamedTuple):
    stages: Stages
    is_cube: bool
    strength: float
    schedule: Tensor | None = None
    """A strength on the device, which takes the place of the number."""
    score_scale: Tensor | np.ndarray | None = None
    """One number, or None for programs that leave the scores as they are."""

    def saved_shape(self, scores: Tensor) -> tuple[int, int]:
        """Return the shape of the records. One more row holds the factor of a mean."""
        size = scores.shape[1]
        return scores.numel() // size + 1, RECORD.value + (size if self.stages.regrets else 0)

    def forward_pass(
        self, scores: Tensor, target: Target, reduction: Reduction
    ) -> tuple[Tensor, Tensor]:
        """Return the loss, or without labels each row's conjugate, and the records."""
        stages, saved = self.stages, self._new_records(scores)
        if stages.regrets:
            _, table, row_weights = regrets = stages.regrets(scores, target.costs)
            self._solve(scores, target, regrets, saved)
        else:
            table, row_weights = self._table(scores), None
        shape = self._tile(scores)
        tiles, reduces = count_programs(scores, shape.height), int(reduction != "none")
        values = saved.new_empty(2 * tiles if reduces else len(saved) - 1)
        task = stages.search, stages.has_level, stages.constant
        own = values, row_weights, target.ignore_index, *task, reduces, *self._labels(target)
        self._run(programs.forward_pass, scores, own, table, saved, shape)
        if not reduces:
            return values, saved
        loss, scale_at = saved.new_empty(()), saved.numel() - saved.shape[1]
        averages = int(reduction == "mean")
        launch(programs.reduce_loss, 1, 8, values, loss, saved, scale_at, tiles, averages)
        return loss, saved

    def backward_pass(
        self, scores: Tensor, target: Target, saved: Tensor, upstream: Tensor | None, out: Tensor
    ) -> Tensor:
        """Write the gradient, or without labels the mean, to `out`."""
        step = upstream.stride(0) if upstream is not None and upstream.ndim else 0
        is_reduced = int(upstream is not None and not upstream.ndim)
        missing = target.ignore_index if self.is_cube else None
        own = out, upstream, step, is_reduced, missing, *self._labels(target)
        table = saved if self.stages.regrets else self._table(scores)
        shape = self._tile(scores)
        self._run(programs.backward_pass, scores, own, table, saved, shape)
        return out

    def decide(self, scores: Tensor) -> Tensor:
        """Return the decisions of a closed form: label sets like the scores, and others as rows."""
        rows = scores.numel() // scores.shape[1]
        shape = scores.shape if self.is_cube else (rows, *self.stages.decision_shape)
        decisions, table = scores.new_empty(shape, dtype=torch.int64), self._table(scores)
        own = decisions, self.stages.decide, (LABEL_SETS if self.is_cube else INDICES).value
        tile = self._tile(scores)
        self._run(programs.write_decisions, scores, own, table, self._new_records(scores), tile)
        return decisions

    def logits(self, scores: Tensor) -> Tensor:
        """Return the logits of a task that has `Stages.priority`."""
        stages, out = self.stages, torch.empty_like(scores, dtype=working_dtype(scores))
        own = out, nudge_for(out), stages.search, stages.has_level, stages.shifted, stages.priority
        table, records = self._table(scores), self._new_records(scores)
        self._run(programs.write_logits, scores, own, table, records, self._tile(scores))
        return out

    def found(self, scores: Tensor) -> tuple[Tensor, ...]:
        """Return the three numbers that a closed form finds, each as (rows, 1)."""
        saved = self.forward_pass(scores, NO_TARGET, "none")[1]
        return saved[:-1, FOUND.value : FOUND.value + 3, None].unbind(1)

    def weights(self, scores: Tensor, costs: Tensor | None) -> Tensor:
        """Return the weight of each listed decision."""
        assert self.stages.regrets
        regrets = self.stages.regrets(scores, costs)
        return self._solve(scores, NO_TARGET, regrets, self._new_records(scores))

    def _solve(self, scores: Tensor, target: Target, regrets: Regrets, saved: Tensor) -> Tensor:
        n_decisions, size = regrets.table.shape[-2:]
        slots, shape = slots_shape(size, n_decisions, saved.itemsize, saved.device)
        scratch = saved.new_empty((len(saved) - 1, 2 * n_decisions + size))
        has_indices = target.ignore_index is not None and target.labels.ndim == 1
        ignoring = (target.labels, target.ignore_index) if has_indices else (None, None)
        gaps = limits.tolerances(0.0, torch.finfo(saved.dtype).eps).gap, limits.WIDEST_GAP
        counts = n_decisions, 1 << (n_decisions - 1).bit_length(), slots
        own = *ignoring, regrets.table, scratch, *gaps, *counts, regrets.table.ndim == 3
        self._run(pairwise.solve, scores, own, regrets.least, saved, shape)
        return scratch[:, :n_decisions]

    def _tile(self, scores: Tensor) -> Shape:
        return tile_shape(scores.shape[1], scores.ndim == 3, self.stages.is_heavy)

    def _new_records(self, scores: Tensor) -> Tensor:
        return scores.new_empty(self.saved_shape(scores), dtype=working_dtype(scores))

    def _table(self, scores: Tensor) -> Tensor:
        table: Tensor = TORCH.constant(self.stages.table, scores, working_dtype(scores))
        return table

    def _labels(self, target: Target) -> tuple[Any, ...]:
        """Return the arguments from `labels` to `mixes`."""
        labels, _, _, smoothing, class_weight, _ = target
        if self.is_cube:
            form, mixes = LABEL_SETS, False
        elif labels is None or labels.ndim == 1:
            form, mixes = INDICES, smoothing > 0
        else:
            form, mixes = PROBABILITIES, True
        return labels, class_weight, float(smoothing), self.stages.shifted, form.value, mixes

    def _run(
        self,
        program: Any,
        scores: Tensor,
        own: tuple[Any, ...],
        table: Tensor,
        saved: Tensor,
        shape: Shape,
    ) -> None:
        """Launch a program whose last arguments are those of `tile.locate`."""
        (rows, record), (height, block, warps) = saved.shape, shape
        inner = scores.shape[2] if scores.ndim == 3 else None
        scale = self.score_scale
        if isinstance(scale, np.ndarray):
            scale = TORCH.constant(scale, scores, working_dtype(scores))
        place = rows - 1, inner, table, saved, self.strength, self.schedule, scale
        sizes = scores.shape[1], height, block, record
        launch(program, count_programs(scores, height), warps, scores, *own, *place, *sizes)
