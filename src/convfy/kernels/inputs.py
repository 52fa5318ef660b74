"""Putting arrays in the form that kernels take."""

import numpy as np

NO_LABELS = np.empty(0, np.int64)


def packed(array: np.ndarray) -> np.ndarray:
    """Return `array`, or a copy of it that is C-contiguous and aligned."""
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else array.copy()


def indexed_rows(scores: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Return rows of scores and their int64 labels; None unless labels are class indices."""
    if labels.dtype.kind not in "iub" or labels.shape != scores.shape[:-1]:
        return None
    rows = scores if scores.ndim == 2 else scores.reshape(-1, scores.shape[-1])
    return packed(rows), packed(labels.astype(np.int64, copy=False).reshape(-1))


def in_range(labels: np.ndarray, scores: np.ndarray) -> bool:
    """Tell whether each int64 label is the index of a score."""
    return bool(labels.view(np.uint64).max(initial=0) < scores.shape[-1])
