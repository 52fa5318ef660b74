"""The loss of each method's decisions, and how sure the differences are."""

from typing import NamedTuple

import numpy as np

from convfy.metrics import Metric
from convfy.metrics._cutoffs import Budget
from convfy.metrics._search import confusion_of

_RESAMPLES = 200


class Judgement(NamedTuple):
    """Each field has a number for each method. Errors are of the difference from method 1."""

    losses: np.ndarray
    standard_errors: np.ndarray
    budgets: list[float | None]


def by_losses(losses: np.ndarray, units: np.ndarray) -> Judgement:
    """Judge (methods, rows) losses. The rows of one unit count as one draw."""
    changes, (_, units) = losses - losses[1], np.unique(units, return_inverse=True)
    sums = np.array([np.bincount(units, it - it.mean()) for it in changes])
    errors = np.sqrt(sums.var(axis=1, ddof=1) * sums.shape[1]) / len(units)
    return Judgement(losses.mean(axis=1), errors, [None] * len(losses))


def by_metric(
    metric: Metric, labels: np.ndarray, decisions: np.ndarray, size: int, units: np.ndarray
) -> Judgement:
    """Judge (methods, rows) decisions by 1 minus the metric, or by the metric if lower is better.

    A metric is no mean over rows, so its error comes from resampling the units.
    """
    shape = size, size + isinstance(metric, Budget)
    distinct, units = np.unique(units, return_inverse=True)

    def losses(weights: np.ndarray | None) -> np.ndarray:
        values = np.array([metric(confusion_of(labels, it, shape, weights)) for it in decisions])
        return 1 - values if metric.greater_is_better else values

    rng, chances = np.random.default_rng(0), np.full(len(distinct), 1 / len(distinct))
    draws = np.array(
        [losses(rng.multinomial(len(distinct), chances)[units]) for _ in range(_RESAMPLES)]
    )
    budgets = [
        metric.spent(confusion_of(labels, it, shape)) if isinstance(metric, Budget) else None
        for it in decisions
    ]
    return Judgement(losses(None), np.nanstd(draws - draws[:, [1]], axis=0, ddof=1), budgets)
