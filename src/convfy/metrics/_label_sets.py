"""Thresholds for label sets that maximise macro or micro F1."""

import numpy as np

from convfy.metrics._held_out import HeldOut
from convfy.metrics._ranking import find_cuts
from convfy.metrics._search import soft_labels
from convfy.tasks import Hamming

# Both costs of a label must stay above 0.
_MARGIN = 1e-15


def thresholds_task(rows: HeldOut, is_shared: bool) -> Hamming:
    """Return the task with each label's best threshold for its own F1, or one for all together."""
    truths = soft_labels(rows)
    weights = rows.weights[:, None] * (rows.labels >= 0)
    parts = rows.probabilities, truths, weights
    if is_shared:
        found = [_best_threshold(*(part.ravel() for part in parts))] * rows.size
    else:
        found = [_best_threshold(*(part[:, label] for part in parts)) for label in range(rows.size)]
    thresholds = np.clip(found, _MARGIN, 1 - _MARGIN)
    return Hamming(false_positive=thresholds, false_negative=1 - thresholds)


def _best_threshold(probabilities: np.ndarray, truths: np.ndarray, weights: np.ndarray) -> float:
    order, ends, thresholds = find_cuts(probabilities)
    hits, chosen = (weights * truths)[order].cumsum()[ends], weights[order].cumsum()[ends]
    if not hits[-1]:
        return 0.5
    return float(thresholds[np.argmax(hits / (chosen + hits[-1]))])
