"""The loss as a boosting objective, apart from either library's calling conventions."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

import numpy as np

from convfy._checks import mean_weight
from convfy._estimators.training import TrainingLabels, default_strength, scores_from_outputs
from convfy._labels.classes import ClassCoding
from convfy.entropies import Entropy, Shannon
from convfy.loss import ConvFY
from convfy.tasks import SingleLabelTask, Task
from convfy.tasks._single_label import read_indices

# XGBoost's own floor. A Hessian of exactly 0 gives an all-zero model with no error.
_MIN_CURVATURE = 1e-16
# The libraries keep labels as float32, which holds every whole number up to this.
_MAX_SHARED_ROWS = 2**24


class BaseObjective(ABC):
    """A loss and its starting outputs, which it adds to the booster's own.

    Labels are class indices. Two classes can share one output, the second score less the first.
    The default strength is 1, or 0 with costs per row.
    """

    # Older pickles lack these attributes.
    _has_default_strength = False
    _shared_targets: TrainingLabels | None = None
    weight_unit: float | None = None
    """The weight that counts as one row. With None, each data set's own weights decide."""

    def __init__(
        self,
        task: Task | None = None,
        *,
        strength: float | None = None,
        entropy: str | Entropy = "shannon",
    ) -> None:
        self.loss = ConvFY(task, default_strength(strength, False), entropy)
        self._has_default_strength = strength is None
        if not isinstance(self.loss.task, SingleLabelTask):
            raise TypeError(f"boosting needs a task with one class in each row, got {task}")
        self.start = np.zeros(1)
        self.has_row_costs = False

    @abstractmethod
    def params(self) -> dict[str, Any]:
        """Return the library's parameters for this objective, once it has been prepared."""

    @abstractmethod
    def _damping(self, size: int) -> float:
        """Return what the library's own multiclass objective multiplies its curvature by."""

    def prepare(
        self, y: Any, sample_weight: Any = None, costs: Any = None, n_classes: int | None = None
    ) -> dict[str, Any]:
        """Start at the scores for the prior of the class indices `y`; return `params()`."""
        size = n_classes or self.loss.task.size
        if size is None:
            size = int(read_indices("labels", np.asarray(y), None)[0].max()) + 1
        targets = TrainingLabels.read(self._coding(size, costs), y, sample_weight, costs)
        self._expect_row_costs(costs is not None)
        self.start = targets.start(self.loss)
        self.weight_unit = None if sample_weight is None else weight_unit(targets.weights)
        return self.params()

    def attach_costs(self, data: Any, costs: Any) -> None:
        """Give each row of a Dataset or DMatrix its own costs, as [row, true class, decision]."""
        coding, labels = self._coding(np.shape(costs)[1], costs), np.asarray(data.get_label())
        # LightGBM's get_weight raises on a Dataset that has not been built and has none.
        weights = data.weight if hasattr(data, "weight") else _read(data)[1]
        self.attach(data, TrainingLabels.read(coding, labels, weights, costs))

    def attach(self, data: Any, targets: TrainingLabels) -> None:
        """Like `attach_costs`, for targets that have been read."""
        if targets.costs is not None:
            data.convfy_targets = targets
            self._expect_row_costs(True)

    def share(self, targets: TrainingLabels) -> np.ndarray:
        """Return the labels to give to distributed workers, which get a copy of this objective.

        The libraries pass only labels and weights to a worker. So where training needs costs per
        row, each label is the number of its row, by which the objective looks both up.
        """
        if targets.costs_for(self.loss) is None:
            return targets.labels
        if len(targets.labels) > _MAX_SHARED_ROWS:
            raise ValueError(
                f"on Dask, costs per row at a strength above 0 take at most {_MAX_SHARED_ROWS:,} "
                f"rows, got {len(targets.labels):,}: train at strength 0"
            )
        self._shared_targets = targets
        return np.arange(len(targets.labels))

    def scores(self, outputs: Any) -> np.ndarray:
        """Return the loss's scores for a booster's raw outputs."""
        outputs = self._started(outputs)
        return np.asarray(scores_from_outputs(outputs, max(outputs.shape[1], 2)))

    def predict(self, outputs: Any, costs: Any = None) -> np.ndarray:
        """Return the decisions for a booster's raw outputs."""
        return np.asarray(self.loss.predict(self.scores(outputs), costs=self._checked(costs)))

    def predict_proba(self, outputs: Any, costs: Any = None) -> np.ndarray:
        """Return the class probabilities for a booster's raw outputs."""
        return np.asarray(self.loss.predict_proba(self.scores(outputs), costs=self._checked(costs)))

    def _curvature_bound(self, mean: np.ndarray, grads: np.ndarray, size: int) -> np.ndarray:
        """Return what stands for the Hessian's diagonal; the true one is often exactly 0."""
        bound: np.ndarray = 1 - mean
        bound *= mean
        bound *= self._damping(size) if mean.shape[1] > 1 else 1
        if isinstance(self.loss.entropy, Shannon):
            return bound
        # A sparse mean makes that bound 0 at 0 and 1, even where the gradient is largest.
        return np.asarray(np.maximum(2 * bound, np.abs(grads)))

    def _derivatives(self, outputs: Any, targets: TrainingLabels) -> tuple[np.ndarray, np.ndarray]:
        """Return the weighted gradient and curvature, in the shape of `outputs`."""
        weights, size = targets.weights_for(self.loss), targets.coding.size
        if targets.costs is not None:
            targets = replace(targets, costs=targets.costs._replace(spread=np.ones_like(weights)))
        _, grads = targets.value_and_grad(self.loss, self._started(outputs))
        mean = np.eye(size, dtype=grads.dtype)[:, -grads.shape[1] :].take(targets.labels, axis=0)
        mean += grads
        curvature = self._curvature_bound(mean, grads, size).clip(_MIN_CURVATURE, np.inf)
        if (weights != 1).any():  # neither library applies them to a custom objective
            grads, curvature = (
                part * weights[:, None].astype(part.dtype) for part in (grads, curvature)
            )
        grads = np.ascontiguousarray(grads)
        return grads.reshape(np.shape(outputs)), curvature.reshape(np.shape(outputs))

    def mean_task_loss(self, outputs: Any, data: Any) -> float:
        """Return the weighted mean of the task's loss on a Dataset or DMatrix."""
        targets = self._targets(outputs, *_read(data), data)
        losses = targets.task_loss(self.loss, self._started(outputs))
        return float(np.average(losses, weights=targets.weights))

    def _mean_losses(self, outputs: Any, data: Any) -> tuple[float, float]:
        """Return the weighted mean of the task's loss, and of this one, on a Dataset or DMatrix."""
        targets = self._targets(outputs, *_read(data), data)
        rows = targets.row_losses(self.loss, self._started(outputs))
        task_loss, surrogate = np.average(rows, axis=1, weights=targets.weights)
        return float(task_loss), float(surrogate)

    def _targets(self, outputs: Any, labels: Any, weights: Any, data: Any = None) -> TrainingLabels:
        """Return the targets for these labels and weights, with any costs attached to `data`."""
        weights = np.ones(len(labels)) if weights is None else weights
        if self._shared_targets is not None:
            return self._shared_targets[np.asarray(labels, np.int64)]
        if self.has_row_costs:
            attached = getattr(data, "convfy_targets", None)
            if isinstance(attached, TrainingLabels) and np.array_equal(attached.labels, labels):
                return replace(attached, weights=weights)
            raise ValueError(
                "this objective has costs per row, but a data set came without: call attach_costs "
                "on each. The folds of the libraries' cv functions do not inherit them."
            )
        size = 2 if np.ndim(outputs) == 1 else max(np.shape(outputs)[1], 2)
        coding = self._coding(size)
        return TrainingLabels(coding, coding.encode(labels), weights)

    def _on_data(
        self, outputs: Any, data: Any, has_all_rows: bool = True
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `derivatives` on a Dataset or DMatrix, which may be one worker's part."""
        targets = self._targets(outputs, *_read(data), data)
        return self._derivatives(outputs, self._counted(targets, has_all_rows))

    def _counted(self, targets: TrainingLabels, has_all_rows: bool) -> TrainingLabels:
        # Workers that each took a unit from their own rows would change each other's share.
        unit = self.weight_unit or (weight_unit(targets.weights) if has_all_rows else 1.0)
        return replace(targets, weights=targets.weights / unit)

    def _expect_row_costs(self, has_row_costs: bool) -> None:
        self.has_row_costs = has_row_costs
        if self._has_default_strength:
            strength = default_strength(None, has_row_costs)
            self.loss = ConvFY(self.loss.task, strength, self.loss.entropy)

    def _started(self, outputs: Any) -> np.ndarray:
        # The boosters keep float32 gradients, so float32 loses nothing.
        outputs = np.asarray(outputs)
        outputs = outputs[:, None] if outputs.ndim == 1 else outputs
        return np.asarray(
            np.add(outputs, self.start, order="C", dtype=np.float32, casting="same_kind")
        )

    def _checked(self, costs: Any) -> Any:
        if self.has_row_costs and costs is None:
            raise ValueError("this objective was trained with costs per row, so it needs costs=")
        return costs

    def _coding(self, size: int, costs: Any = None) -> ClassCoding:
        task, classes = self.loss.task, np.arange(size)
        assert isinstance(task, SingleLabelTask)
        task.check_size(size)
        decisions = classes if costs is None else np.arange(np.shape(costs)[-1])
        return IndexCoding(task, size, classes, decisions, classes)


class IndexCoding(ClassCoding):
    """Classes that are their own indices."""

    def encode(self, y: Any) -> np.ndarray:
        return np.asarray(read_indices("labels", np.asarray(y), self.size)[0])


def weight_unit(weights: np.ndarray) -> float:
    """Return the weight that counts as one row: 1, or the average weight if that is less.

    The libraries' penalties and least leaf weights are set for rows of weight 1. Weights that sum
    to 1 would stand for a single row, which no tree can split.
    """
    return min(1.0, mean_weight(weights)) if weights.any() else 1.0


def _read(data: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the labels and any weights of a Dataset or DMatrix."""
    labels, weights = np.asarray(data.get_label()), data.get_weight()
    return labels, np.asarray(weights) if weights is not None and len(weights) else None
