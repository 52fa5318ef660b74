"""The number that a mean divides by, which is needed before any gradient is written."""

from functools import cache
from typing import Any

import numpy as np
from numba import int64

from convfy._kernels.cpu.runtime.compiling import compiled, reads


def count_rows(labels: np.ndarray, ignore_index: int | None, weights: np.ndarray | None) -> float:
    """Return how many rows are not ignored, or for class indices the sum of their class weights."""
    if weights is not None and labels.ndim == 1:
        ignored = -1 if ignore_index is None else ignore_index
        return float(_compiled_sum(weights.dtype)(labels, ignored, weights))
    # A row of probabilities that is ignored in part is refused later.
    firsts = labels if labels.ndim == 1 else labels[:, 0]
    return firsts.size if ignore_index is None else int(np.count_nonzero(firsts != ignore_index))


@cache
def _compiled_sum(dtype: np.dtype) -> Any:
    return compiled(_sum_of_weights, (reads(np.int64, 1), int64, reads(dtype, 1)), _sum_of_weights)


def _sum_of_weights(labels: Any, ignored: int, weights: Any) -> float:
    total = 0.0
    for label in labels:
        total += weights[label] if label != ignored and 0 <= label < len(weights) else 0.0
    return total
