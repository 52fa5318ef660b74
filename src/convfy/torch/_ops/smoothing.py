"""Undoing label smoothing in predictions.

Trained with smoothing e over n classes and with class weights w, a model's mean is proportional to
w * ((1 - e) * p + e / n), for the true probabilities p. The weights state what the user measures,
so the predictions are made for w * p.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from convfy._arrays.scores import MASKED_BELOW

# A logit that is lower by this much has a probability of 0, for all purposes.
_NEGLIGIBLE = 200


class Smoothing(NamedTuple):
    """Its methods take the mean and the scores, with the classes on axis 1."""

    share: float
    class_weight: Tensor | None

    def probabilities(self, mean: Tensor, scores: Tensor) -> Tensor:
        scores = scores.detach().to(mean.dtype)
        weights = (scores - scores.amax(1, keepdim=True) >= MASKED_BELOW).to(mean.dtype)
        count = weights.sum(1, keepdim=True)
        if self.class_weight is not None:
            weights = weights * self.class_weight.to(mean).reshape(-1, *[1] * (mean.ndim - 2))
        unweighted = torch.where(weights > 0, mean / torch.where(weights > 0, weights, 1), 0)
        excess = unweighted / unweighted.sum(1, keepdim=True) - self.share / count
        excess = weights * excess.clamp(min=0)
        return excess / excess.sum(1, keepdim=True)

    def logits(self, mean: Tensor, scores: Tensor) -> Tensor:
        """Return log probabilities. Those of 0 keep an order, for the later guesses of top-k."""
        probabilities = self.probabilities(mean, scores)
        return torch.where(probabilities == 0, mean.log() - _NEGLIGIBLE, probabilities.log())
