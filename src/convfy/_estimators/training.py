"""A training set in the task's terms, and the scores that every model starts from."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_consistent_length

from convfy._arrays import namespace
from convfy._arrays.types import SameArray
from convfy._labels import Coding
from convfy.loss import ConvFY
from convfy.tasks import SingleLabelTask
from convfy.tasks._row_costs import RowCosts, read_row_costs

# A label without rows starts so unlikely that its gradient is below any sensible tolerance.
_PRIOR_OF_ABSENT_LABEL = 1e-12


@dataclass(frozen=True, eq=False)
class TrainingLabels:
    """Labels, weights and any costs per row, as the loss takes them."""

    coding: Coding
    labels: np.ndarray
    weights: np.ndarray
    costs: RowCosts | None = None
    """Their spreads are divided by the training mean, so that their unit does not matter."""
    label_costs: np.ndarray | None = None
    """With `costs`, what each decision costs for the row's label."""

    @classmethod
    def read(
        cls, coding: Coding, y: Any, sample_weight: Any, costs: Any, class_prior: Any = None
    ) -> Self:
        """Check and encode the arguments of a fit."""
        labels = coding.encode(y)
        weights = coding.weights(y, sample_weight, class_prior)
        if costs is None:
            return cls(coding, labels, weights)
        check_consistent_length(labels, costs)
        costs = coding.arrange(costs)
        table, spread = read_row_costs(costs)
        if not weights @ spread > 0:
            raise ValueError(
                "costs leave nothing to learn: in each row one decision is best for every class"
            )
        relative = RowCosts(table, spread / np.average(spread, weights=weights))
        return cls(coding, labels, weights, relative, costs[np.arange(len(labels)), labels])

    def __getitem__(self, rows: Any) -> Self:
        costs = self.costs and RowCosts(*(part[rows] for part in self.costs))
        label_costs = None if self.label_costs is None else self.label_costs[rows]
        return type(self)(self.coding, self.labels[rows], self.weights[rows], costs, label_costs)

    @property
    def n_outputs(self) -> int:
        """How many numbers a model gives for a row. Two classes share one."""
        is_binary = isinstance(self.coding.task, SingleLabelTask) and self.coding.size == 2
        return 1 if is_binary else self.coding.size

    def costs_for(self, loss: ConvFY) -> RowCosts | None:
        """Return the costs that shape `loss`, and weigh its rows.

        At strength 0 there are none. The model then estimates plain probabilities, and the stakes
        count once, in the decision.
        """
        return self.costs if loss.strength else None

    def weights_for(self, loss: ConvFY) -> np.ndarray:
        """Return the weights times any stakes that count under `loss`."""
        costs = self.costs_for(loss)
        return self.weights if costs is None else self.weights * costs.spread

    def prior(self, loss: ConvFY) -> np.ndarray:
        """Return the average label encoding, moved just inside the domain."""
        middle = ConvFY(self.coding.task, 0, kernels=False).predict_proba(
            np.zeros(self.coding.size)
        )
        prior = self.coding.mean_label(self.labels, self._weights_or_ones(loss))
        return np.asarray(prior + _PRIOR_OF_ABSENT_LABEL * (middle - prior))

    def _weights_or_ones(self, loss: ConvFY) -> np.ndarray:
        weights = self.weights_for(loss)
        return weights if weights.any() else np.ones_like(weights)

    def start(self, loss: ConvFY) -> np.ndarray:
        """Return the outputs of the constant model whose mean is `prior`."""
        size, weights, prior = self.coding.size, self._weights_or_ones(loss), self.prior(loss)
        if (costs := self.costs_for(loss)) is None:
            scores = loss.scores_for(prior)
        else:
            by_row = loss.scores_for(np.broadcast_to(prior, (len(weights), size)), costs=costs)
            scores = np.average(by_row, axis=0, weights=weights)
        if self.n_outputs < size:
            return np.asarray(np.diff(scores))
        return np.asarray(
            scores - scores.mean() if isinstance(loss.task, SingleLabelTask) else scores
        )

    def value_and_grad(self, loss: ConvFY, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's loss, and its gradient in the outputs, before `weights`."""
        scores = scores_from_outputs(outputs, self.coding.size)
        values, grads = loss.value_and_grad(scores, self.labels, costs=self.costs_for(loss))
        return values, grads[:, -outputs.shape[1] :]

    def task_loss(self, loss: ConvFY, outputs: np.ndarray) -> np.ndarray:
        """Return the discrete loss of each row."""
        decisions = loss.predict(scores_from_outputs(outputs, self.coding.size), costs=self.costs)
        if self.label_costs is not None:
            return np.asarray(self.label_costs[np.arange(len(decisions)), decisions])
        sizes = (self.coding.size,) if isinstance(loss.task, SingleLabelTask) else ()
        return np.asarray(loss.task.loss(decisions, self.labels, *sizes))

    def row_losses(self, loss: ConvFY, outputs: np.ndarray) -> np.ndarray:
        """Return the discrete loss and the surrogate loss, as (2, rows)."""
        return np.array([self.task_loss(loss, outputs), self.value_and_grad(loss, outputs)[0]])


def scores_from_outputs(outputs: SameArray, size: int) -> SameArray:
    """Give two classes the scores (-output / 2, output / 2); pass other outputs through."""
    if outputs.shape[-1] == size:
        return outputs
    return namespace(outputs).concat([-outputs / 2, outputs / 2], axis=-1)


def default_strength(strength: float | None, has_row_costs: bool, usual: float = 1.0) -> float:
    """Return `strength`, or the strength that is safe for this kind of costs if it is None.

    Scores trained at a strength above 0 hold the training costs. Costs per row can be replaced
    at prediction, where such scores would be read wrongly, so they default to 0. Fixed costs
    default to `usual`.
    """
    if strength is not None:
        return strength
    return 0.0 if has_row_costs else usual
