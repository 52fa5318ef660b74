"""Dealing rows into folds."""

import numpy as np


def deal_folds(labels: np.ndarray, shuffled: np.ndarray, count: int) -> np.ndarray:
    """Return each row's fold, dealing out the rows `shuffled`. Classes are spread evenly."""
    if labels.ndim == 1:
        shuffled = shuffled[np.argsort(labels[shuffled], kind="stable")]
    return np.argsort(shuffled) % count
