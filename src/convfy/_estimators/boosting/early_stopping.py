"""Early stopping on the held-out losses."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from convfy._estimators.boosting.objective import BaseObjective
from convfy.blending import losses_tie


class BestRound:
    """The round with the least task loss so far; the surrogate loss breaks a tie.

    The task's loss stays flat until the scores have crossed the loss's linear stretch, and again
    once the held-out rows are all right. The first such round would be far too early.
    """

    def __init__(self, curve: Iterable[Sequence[float]] = ()) -> None:
        self.number = self.rounds_seen = 0
        self._task_loss = self._surrogate = math.inf
        for task_loss, surrogate in curve:
            self.add(task_loss, surrogate)

    def add(self, task_loss: float, surrogate: float) -> None:
        """Take the losses of the next round. Rounds are numbered from 1."""
        self.rounds_seen += 1
        is_tie = losses_tie(task_loss, self._task_loss)
        if surrogate < self._surrogate if is_tie else task_loss < self._task_loss:
            self.number, self._task_loss, self._surrogate = self.rounds_seen, task_loss, surrogate


class EarlyStopping:
    """Records the task loss and surrogate loss on a library's data sets, and watches the last."""

    def __init__(self, objective: BaseObjective, sets: list[Any], patience: int | None) -> None:
        self._objective, self._sets, self._patience = objective, sets, patience
        self._best = BestRound()
        self.curves: list[list[tuple[float, float]]] = [[] for _ in sets]

    def record(self, outputs: np.ndarray, data: Any) -> float:
        """Add a round to the curve of one data set, and return its task loss."""
        losses = self._objective._mean_losses(outputs, data)
        self.curves[self._sets.index(data)].append(losses)
        if data is self._sets[-1]:
            self._best.add(*losses)
        return losses[0]

    def kept_rounds(self) -> int | None:
        """Return how many rounds early stopping keeps, or None without it."""
        return self._best.number if self._patience else None

    def has_stalled(self) -> bool:
        """Tell whether early stopping ends the fit now."""
        return self._best.rounds_seen - self._best.number == self._patience
