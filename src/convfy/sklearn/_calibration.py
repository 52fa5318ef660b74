"""Calibrating a tuned model's probabilities on held-out rows, without changing a decision.

A linear model cannot follow the jumps of this loss's best scores, so its probabilities are too flat
near a boundary and too sure far from it. The calibrated ones are

    softmax(by_mean * log(mean) + by_scores * scores)
"""

from typing import NamedTuple, Self

import numpy as np
from scipy import optimize, special

from convfy.tasks import Task

_MAX_FACTOR, _HALVINGS = 20.0, 12
# The log likelihood that two free numbers gain by chance, one time in twenty.
_CLEAR_GAIN = 3.0


class Calibration(NamedTuple):
    by_mean: float
    by_scores: float

    @classmethod
    def fit(
        cls, scores: np.ndarray, mean: np.ndarray, labels: np.ndarray, weights: np.ndarray
    ) -> Self | None:
        """Minimise the held-out log loss; None if no gain is clear. A weight counts rows."""
        features, shares = _features(scores, mean), weights / weights.sum()
        # Platt's smoothing of the labels, by one row, keeps separable classes from certainty.
        smoothing = 1 / (weights.sum() + 2)
        likely = (1 - smoothing) * features[:, np.arange(len(labels)), labels]
        observed = (likely + smoothing * features.mean(axis=2)) @ shares

        def log_loss(factors: np.ndarray) -> tuple[float, np.ndarray]:
            logits = np.tensordot(factors, features, 1)
            totals = special.logsumexp(logits, axis=1, keepdims=True)
            expected = (np.exp(logits - totals) * features).sum(axis=2) @ shares
            return totals[:, 0] @ shares - factors @ observed, expected - observed

        bounds = [(0, _MAX_FACTOR)] * 2
        found = optimize.minimize(log_loss, [1, 0], jac=True, bounds=bounds, tol=1e-12)
        gain = (log_loss(np.array([1.0, 0.0]))[0] - found.fun) * weights.sum()
        return cls(*found.x.tolist()) if gain > _CLEAR_GAIN else None

    def applied(self, task: Task, scores: np.ndarray, mean: np.ndarray) -> np.ndarray:
        """Move each mean towards its calibrated one, as far as its Bayes decision stays."""
        change = special.softmax(np.tensordot(self, _features(scores, mean), 1), axis=1) - mean
        decisions = task.decide(mean).reshape(len(mean), -1)

        def keeps(rows: np.ndarray, share: np.ndarray) -> np.ndarray:
            moved = task.decide(mean[rows] + share[:, None] * change[rows])
            return np.asarray((moved.reshape(decisions[rows].shape) == decisions[rows]).all(axis=1))

        # The means with one decision are a convex set, so each path leaves it only once.
        shares = np.ones(len(mean))
        rows = np.flatnonzero(~keeps(np.arange(len(mean)), shares))
        shares[rows] = 0
        for step in 0.5 ** np.arange(1, _HALVINGS if len(rows) else 0):
            shares[rows] += step * keeps(rows, shares[rows] + step)
        return np.asarray(mean + shares[:, None] * change)


def _features(scores: np.ndarray, mean: np.ndarray) -> np.ndarray:
    logs = np.log(np.maximum(mean, np.finfo(np.float64).tiny))
    return np.stack([logs, scores - scores.max(axis=1, keepdims=True)])
