"""Keeping LightGBM's trees growing on the loss's linear stretch.

LightGBM does not count the rows of a leaf: it takes the leaf's share of the curvature for its
share of the rows. When only rows on the linear stretch have any curvature left, all other rows
count as none, so no split may part the two kinds. The rows on the stretch have equal gradients, so
no split among them gains anything. LightGBM drops a tree without a split, and the next round is
then the same again.
"""

import numpy as np

# An output with less curvature than this, in all, has converged. LightGBM wants 1e-3 in a leaf.
_CONVERGED = 1e-2


class Stalls:
    """The outputs of one fit for which a round has grown no tree before they converged."""

    def __init__(self, outputs: np.ndarray) -> None:
        self._outputs = outputs.copy()  # LightGBM writes each round into the same array
        self._has_stalled = np.zeros(outputs.shape[1:], bool)

    def watch(self, outputs: np.ndarray, curvature: np.ndarray) -> None:
        """Take the outputs after the next round, and the curvature there."""
        if (is_unchanged := (outputs == self._outputs).all(axis=0)).any():
            self._has_stalled |= is_unchanged & (curvature.sum(axis=0) > _CONVERGED)
        self._outputs[...] = outputs

    def shared(self, curvature: np.ndarray) -> np.ndarray:
        """Return the curvature, with half of each stalled output's spread evenly over its rows."""
        if not self._has_stalled.any():
            return curvature
        has_weight = curvature > 0
        even = has_weight * curvature.mean(axis=0, where=has_weight)
        return np.where(self._has_stalled, (curvature + even) / 2, curvature)
