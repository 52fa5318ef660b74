"""Reading the weights of rows."""

from typing import Any

import numpy as np

from convfy.errors import refuse


def read_weights(sample_weight: Any, rows: int) -> np.ndarray:
    """Return a checked weight for each row. None gives 1, and one number goes to every row."""
    weights = np.asarray(1 if sample_weight is None else sample_weight, np.float64, order="C")
    if weights.ndim == 0:
        weights = np.full(rows, weights)
    if weights.shape != (rows,):
        raise ValueError(f"sample_weight must have shape ({rows},), got {weights.shape}")
    bad = ~np.isfinite(weights) | (weights < 0)
    refuse(bad, "sample_weight", weights, "weights must be finite and not negative")
    if not weights.any():
        raise ValueError("sample_weight is zero for every row")
    return weights


def mean_weight(weights: np.ndarray) -> float:
    """Return the average weight of the rows that have any."""
    return float(weights[weights > 0].mean())
