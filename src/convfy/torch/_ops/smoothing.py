"""Undoing label smoothing in predictions.

Trained with smoothing e over n classes and with class weights w, a model's mean is proportional to
w * ((1 - e) * p + e / n), for the true probabilities p. The weights state what the user measures,
so the predictions are made for w * p.
"""

from typing import NamedTuple

import torch

from convfy._arrays import fill_rows
from convfy._arrays.scores import is_masked
from convfy._arrays.types import SameArray
from convfy.tasks import Task
from convfy.tasks._base import NO_DECISION
from convfy.tasks._row_costs import RowTables, read_row_costs


class Smoothing(NamedTuple):
    """Its methods take (rows, classes) tensors."""

    share: float
    class_weight: SameArray | None

    def probabilities(self, mean: SameArray, scores: SameArray) -> SameArray:
        return _clipped(self._excess(mean, scores))

    def decisions(
        self, task: Task, mean: SameArray, scores: SameArray, costs: SameArray | None
    ) -> SameArray:
        excess = self._excess(mean.detach(), scores)
        if costs is not None:
            table, spread = read_row_costs(costs)
            task, excess = (
                RowTables(costs.shape[-1], table),
                fill_rows(spread.isnan(), torch.nan, excess),
            )
        missing = excess.isnan().any(-1)
        # Classes that are clipped to 0 keep their order, for the later guesses of top-k.
        order = torch.where(mean > 0, excess, -torch.inf)
        task = task._for_solvers(mean.shape[-1])
        decisions = task._best_decision_by_scores(fill_rows(missing, 0.0, _clipped(excess)), order)
        return fill_rows(missing, NO_DECISION, decisions)

    def _excess(self, mean: SameArray, scores: SameArray) -> SameArray:
        """Return the mean less the part that smoothing put there, which may leave less than 0."""
        scores = scores.detach().to(mean.dtype)
        weights = (~is_masked(scores - scores.amax(-1, keepdim=True))).to(mean.dtype)
        count = weights.sum(-1, keepdim=True)
        if self.class_weight is not None:
            weights = weights * self.class_weight.to(mean)
        unweighted = torch.where(weights > 0, mean / torch.where(weights > 0, weights, 1), 0)
        return weights * (unweighted / unweighted.sum(-1, keepdim=True) - self.share / count)


def _clipped(excess: SameArray) -> SameArray:
    excess = excess.clamp(min=0)
    return excess / excess.sum(-1, keepdim=True)
