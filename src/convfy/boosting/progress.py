"""Following the held-out losses from round to round."""

from typing import Any

import numpy as np

from convfy.boosting.objective import BaseObjective


class Progress:
    """The mean task loss and surrogate loss on each of a library's data sets, after each round."""

    def __init__(self, objective: BaseObjective, sets: list[Any], patience: int | None) -> None:
        self._objective, self._sets, self._patience = objective, sets, patience
        self.curves: list[list[tuple[float, float]]] = [[] for _ in sets]

    def record(self, outputs: np.ndarray, data: Any) -> float:
        """Add a round to the curve of one data set, and return its task loss."""
        curve = self.curves[self._sets.index(data)]
        curve.append(self._objective.mean_losses(outputs, data))
        return curve[-1][0]

    def kept_rounds(self) -> int | None:
        """Return how many rounds early stopping keeps, or None without it."""
        return best_rounds(self.curves[-1]) if self._patience else None

    def has_stalled(self) -> bool:
        """Tell whether early stopping ends the fit now."""
        kept = self.kept_rounds()
        return kept is not None and len(self.curves[-1]) - kept == self._patience


def best_rounds(curve: Any) -> int:
    """Return the number of rounds with the least task loss; the surrogate loss breaks a tie.

    The task's loss stays flat until the scores have crossed the loss's linear stretch, and again
    once the held-out rows are all right. The first such round would be far too early.
    """
    task_losses, surrogates = np.transpose(curve)
    is_least = np.isclose(task_losses, task_losses.min(), rtol=1e-9, atol=0)
    return int(np.where(is_least, surrogates, np.inf).argmin()) + 1
