"""Calibrating a tuned model's probabilities on held-out rows, without changing a decision.

A linear model cannot follow the jumps of this loss's best scores, so its probabilities are too flat
near a boundary and too sure far from it. The calibrated ones are

    softmax(by_mean * log(mean) + by_scores * scores)
"""

from typing import NamedTuple, Self

import numpy as np
from scipy import optimize, special

from convfy._arrays import at_least, backend_of, namespace, row_max
from convfy._arrays.types import SameArray
from convfy.domains import Simplex
from convfy.entropies import Shannon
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
        features, shares = np.stack(_features(scores, mean)), weights / weights.sum()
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

    def applied(self, task: Task, scores: SameArray, mean: SameArray) -> SameArray:
        """Move each mean towards its calibrated one, as far as its Bayes decision stays."""
        backend, (logs, below_top) = backend_of(mean), _features(scores, mean)
        xp, logits = backend.xp, self.by_mean * logs + self.by_scores * below_top
        change = Simplex().conjugate(Shannon(), logits)[1] - mean

        # The means with one decision are a convex set, so each path leaves it only once.
        def try_step(path: _Path) -> _Path:
            moved = task.decide(path.mean + (path.share + path.step)[:, None] * path.change)
            keeps = moved == path.decision
            keeps = keeps if keeps.ndim == 1 else xp.all(keeps, axis=1)
            return path._replace(share=path.share + path.step * keeps, step=path.step / 2)

        zeros = xp.zeros_like(mean[:, 0])
        end = backend.iterate(
            try_step,
            _Path(mean, change, task.decide(mean), share=zeros, step=zeros + 1),
            lambda path: (path.share < 1) & (path.step > 0.5**_HALVINGS),
            max(mean.shape[0], 1),
        )
        return mean + end.share[:, None] * change


class _Path(NamedTuple):
    mean: SameArray
    change: SameArray
    decision: SameArray
    share: SameArray
    """How much of the change is known to keep the decision."""
    step: SameArray


def _features(scores: SameArray, mean: SameArray) -> tuple[SameArray, SameArray]:
    logs = namespace(mean).log(at_least(mean, float(np.finfo(np.float64).tiny)))
    return logs, scores - row_max(scores)
