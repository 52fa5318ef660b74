"""What the kernels that write a row's loss and gradient in one pass have in common."""

from abc import ABC, abstractmethod

import numpy as np

from convfy.kernels.inputs import packed
from convfy.threads import Threads


class OnePassKernel(ABC):
    """Implements `solvers.base.Kernel`, and leaves `search` to the array code."""

    @abstractmethod
    def rows(self, scores: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """Return rows of scores and labels as `run` takes them, or None if it cannot."""

    @abstractmethod
    def run(
        self, scores: np.ndarray, labels: np.ndarray | None, with_result: bool, threads: Threads
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """Return conjugates and means, or with labels losses and gradients.

        None leaves the rows to the array code, as for a bad label.
        """

    def search(self, scores: np.ndarray, threads: Threads) -> tuple[np.ndarray, ...]:
        return ()

    def optimum(self, scores: np.ndarray, threads: Threads) -> tuple[np.ndarray, ...]:
        return self.run(packed(scores), None, True, threads) or ()

    def value_and_grad(
        self, scores: np.ndarray, labels: np.ndarray, with_grad: bool, threads: Threads
    ) -> tuple[np.ndarray, np.ndarray] | None:
        inputs = self.rows(scores, labels)
        return inputs and self.run(*inputs, with_grad, threads)


def outputs_for(scores: np.ndarray, with_result: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return room for a value for each row, and for the means or gradients if they are wanted."""
    shape = scores.shape if with_result else (0, 0)
    return np.empty(len(scores), scores.dtype), np.empty(shape, scores.dtype)
