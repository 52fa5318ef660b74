"""Undoing label smoothing in predictions.

Trained with smoothing e over n classes and with class weights w, a model's mean is proportional to
w * ((1 - e) * p + e / n), for the true probabilities p. The weights state what the user measures,
so the predictions are made for w * p.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from convfy._arrays.scores import MASKED_BELOW

# A class keeps at least this part of its mean. So its log loss is finite, and the later guesses of
# top-k keep their order.
_LEAST_PART = 1e-7


class Smoothing(NamedTuple):
    """A criterion's `label_smoothing` and `weight`."""

    share: float
    class_weight: Tensor | None

    def undone(self, mean: Tensor, scores: Tensor) -> Tensor:
        """Return the probabilities for a mean and its scores, with the classes on axis 1."""
        scores = scores.detach().to(mean.dtype)
        weights = (scores - scores.amax(1, keepdim=True) >= MASKED_BELOW).to(mean.dtype)
        count = weights.sum(1, keepdim=True)
        if self.class_weight is not None:
            weights = weights * self.class_weight.to(mean).reshape(-1, *[1] * (mean.ndim - 2))
        unweighted = torch.where(weights > 0, mean / torch.where(weights > 0, weights, 1), 0)
        unweighted = unweighted / unweighted.sum(1, keepdim=True)
        excess = weights * (unweighted - self.share / count).maximum(_LEAST_PART * unweighted)
        return excess / excess.sum(1, keepdim=True)
