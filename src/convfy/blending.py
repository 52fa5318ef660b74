"""Averaging the models that held-out rows cannot tell from the best one.

The best scores for a mean are linear in the strength. So a weighted average of several models'
scores is read with the same average of their strengths, and they need not share one.
"""

import math
from typing import Any

import numpy as np

from convfy._checks import mean_weight, raise_if_any, read_weights

__all__ = ["blend_weights"]

# Keeping the models beyond this distance gains next to nothing, and each one costs a fit.
_MAX_STANDARD_ERRORS = 2


def losses_tie(one: float, other: float) -> bool:
    """Tell whether two mean losses differ only by the order in which they were summed."""
    return math.isclose(one, other, rel_tol=1e-9)


def blend_weights(losses: Any, sample_weight: Any = None) -> np.ndarray:
    """Return a weight for each model, from the task's losses on the same held-out rows.

    A model whose mean loss is z paired standard errors above the best one's gets a weight in
    proportion to exp(-z² / 2), and none beyond two standard errors. The weights sum to 1.

    Args:
        losses: the task's loss, as (models, rows).
        sample_weight: how many rows each row stands for. If their average is under 1, they are
            scaled up to that.

    >>> blend_weights([[0, 0, 1, 1], [0, 1, 0, 1], [2, 2, 2, 2]])
    array([0.5, 0.5, 0. ])
    """
    losses = np.asarray(losses, np.float64)
    if losses.ndim != 2 or not losses.size:
        raise ValueError(f"losses must have shape (models, rows), got {losses.shape}")
    raise_if_any(~np.isfinite(losses), "losses", losses, "must be finite")
    counts = read_weights(sample_weight, losses.shape[1])
    # Weights that sum to 1 would stand for a single row, which can tell no two models apart.
    counts = counts / min(1, mean_weight(counts))
    sums = losses @ counts
    # The first of several best models, whatever rounding does to their sums.
    excess = losses - losses[np.isclose(sums, sums.min(), rtol=1e-12, atol=0).argmax()]
    totals = excess @ counts
    errors = np.sqrt((excess - totals[:, None] / counts.sum()) ** 2 @ counts)
    # A model that is worse by the same amount on every row has no error, and is infinitely far.
    with np.errstate(divide="ignore"):
        distances = np.divide(totals, errors, out=np.zeros_like(totals), where=totals > 0)
    # Counts of mistakes can land exactly on the limit, where rounding must not decide.
    is_close = distances <= _MAX_STANDARD_ERRORS + 1e-9
    weights = np.where(is_close, np.exp(-(distances**2) / 2), 0.0)
    return np.asarray(weights / weights.sum())
