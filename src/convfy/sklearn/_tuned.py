"""The linear classifier that tunes itself."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.utils.parallel import Parallel

from convfy._checks import mean_weight, positive_number, whole_number
from convfy._estimators.base import lazy_on_dask
from convfy._estimators.training import TrainingLabels, default_strength, scores_from_outputs
from convfy._estimators.tuning import Fold, progress_bar, weighted_folds
from convfy._labels.cost_columns import TaskOrCosts
from convfy.blending import losses_tie
from convfy.entropies import Entropy, Shannon
from convfy.loss import ConvFY
from convfy.sklearn._calibration import Calibration
from convfy.sklearn._classifier import LinearClassifier
from convfy.sklearn._linear import Coefficients, LinearFit
from convfy.sklearn._paths import Candidate, Paths, path_weights
from convfy.tasks import SingleLabelTask, Task

_RUNGS = 4, 16
"""The ladder above the default strengths, as multiples of the highest."""


def default_strengths(task: Task, size: int) -> list[float]:
    """Return the strengths to try for a task with `size` scores."""
    return sorted({0.0, 1.0, 4.0, *task._natural_strengths(size)})


def _rising(name: str, values: Any) -> np.ndarray:
    if np.ndim(values) != 1 or not len(values):
        raise ValueError(f"{name} must be a list of at least one number, got {values!r}")
    return np.unique(values)


class ConvFYClassifierCV(LinearClassifier):
    """A linear classifier that tunes `C` and `strength` by the task's cross-validated loss.

    Each strength follows a warm-started path from the smallest `C` up, until its models clearly
    overfit. The pairs that the folds cannot tell from the best one are fitted on all rows, and
    averaged into one linear model. Only the heaviest pair's fit warns if it does not converge.

    Args:
        task: the discrete loss; `ZeroOne()` by default.
        strengths: those to try. By default they are 0, 1 and 4, and for `Ordinal` also its spread;
            then, with one class in each row, 4 and 16 times the highest, for as long as the highest
            is the best. With costs per row the default is 0 alone, so that other costs can be given
            at prediction.
        entropy: "shannon", "squared", "tsallis" or an `Entropy`.
        Cs: the values of `C` to try, or how many to space from 1e-4 to 1e4 over the mean sample
            weight. By default every other one of 19 is tried, and then those beside the best.
            Given values, a weight counts rows, as in LogisticRegression; otherwise its unit does
            not matter.
        cv: a splitter, or a number of shuffled folds: stratified, or by `groups` if `fit` gets any.
        random_state: the seed of those folds.
        n_jobs: how many fits to run at once, in separate processes.
        verbose: whether to show a progress bar. By default, on a terminal when the work is long.
        fit_intercept: as for `ConvFYClassifier`.
        tol: likewise.
        max_iter: likewise.
        reject_label: likewise.
        class_prior: likewise.

    Attributes:
        C_, strength_: the best pair. A tie goes to the lower strength, and then to the lower
            held-out surrogate loss.
        Cs_, strengths_: the grid, in rising order.
        losses_: the task's mean held-out loss, as (folds, strengths, Cs); NaN where not tried.
        weights_: the weight of each pair in the average, as (strengths, Cs).
        calibration_: the factors of the log mean and of the scores in `predict_proba`. It is None
            without a clear gain, and with label sets, costs per row or a sparse entropy.
        coef_, intercept_, loss_: the average, whose strength is the average strength. The other
            attributes are those of `ConvFYClassifier`.

    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> ConvFYClassifierCV(strengths=[0, 1, 4], Cs=[0.1, 10]).fit(X, y).weights_.shape
    (3, 2)
    """

    __metadata_request__fit: ClassVar = {"groups": True}
    calibration_: Calibration | None = None  # older pickles lack it

    def __init__(
        self,
        task: TaskOrCosts = None,
        *,
        strengths: Sequence[float] | None = None,
        entropy: str | Entropy = "shannon",
        Cs: int | Sequence[float] | None = None,
        cv: Any = 5,
        random_state: Any = 0,
        n_jobs: int | None = None,
        verbose: bool | None = None,
        fit_intercept: bool = True,
        tol: float = 1e-4,
        max_iter: int = 1000,
        reject_label: Any = None,
        class_prior: Any = None,
    ) -> None:
        self.task = task
        self.strengths = strengths
        self.entropy = entropy
        self.Cs = Cs
        self.cv = cv
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.verbose = verbose
        self.fit_intercept = fit_intercept
        self.tol = tol
        self.max_iter = max_iter
        self.reject_label = reject_label
        self.class_prior = class_prior

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, costs: Any = None, groups: Any = None
    ) -> Self:
        """Cross-validate the grid, and fit its best pairs on all rows."""
        costs = self._training_costs(X, y, costs)
        X = self._read_features(X, reset=True)
        targets = self._read_targets(X, y, sample_weight, costs)
        losses, Cs = self._losses(targets), self._grid()
        # A default grid has no unit of its own, so it is laid out for weights that average 1.
        unit = mean_weight(targets.weights) if isinstance(self.Cs, Integral | None) else 1.0
        targets = replace(targets, weights=targets.weights / unit)
        folds = weighted_folds(self.cv, X, y, targets, groups, self.random_state)
        problem = LinearFit(X, targets, self._options())
        paths = self._search(X, targets, folds, losses, Cs, problem.free_from(Cs[-1]))
        self.strengths_, self.Cs_ = np.array([it.strength for it in paths.losses]), Cs / unit
        self._weigh(paths.candidates, targets, folds)
        self._fit_average(problem, targets, paths.losses, Cs)
        self.calibration_ = self._calibration(paths, targets)
        return self

    @lazy_on_dask
    def predict_proba(self, X: Any, costs: Any = None) -> np.ndarray:
        """Return the calibrated probability of each class, or label, in `classes_`."""
        if self.calibration_ is None:
            return np.asarray(super().predict_proba(X, costs))
        scores = self._scores(X)
        mean = self.loss_.predict_proba(scores, costs=self._arranged(X, costs))
        return self._coding.probabilities(self.calibration_.applied(self.task_, scores, mean))

    def _search(
        self,
        X: Any,
        targets: TrainingLabels,
        folds: list[Fold],
        losses: list[ConvFY],
        Cs: np.ndarray,
        free_from: float,
    ) -> Paths:
        stride = 2 if self.Cs is None else 1
        bar = progress_bar("tuning", len(losses) * len(Cs[::stride]), self.verbose)
        with bar, Parallel(self.n_jobs) as parallel:

            def run(steps: Iterable[Any]) -> list[Any]:
                results: list[Any] = parallel(steps)
                bar.total = max(bar.total, bar.n + 1)
                bar.update()
                return results

            paths = Paths(X, targets, folds, Cs, self._options(), free_from, run)
            paths.follow(losses, stride)
            for loss in self._ladder(losses):
                if not paths.climb(loss, stride):
                    break
            bar.total = bar.n
        return paths

    def _ladder(self, losses: list[ConvFY]) -> list[ConvFY]:
        """Return the stronger losses to try in turn."""
        top = losses[-1]
        # Only class probabilities are calibrated, and those of a strong loss need it.
        climbs = self.strengths is None and top.strength and isinstance(top.task, SingleLabelTask)
        factors = _RUNGS if climbs else ()
        return [ConvFY(top.task, top.strength * it, top.entropy) for it in factors]

    def _calibration(self, paths: Paths, targets: TrainingLabels) -> Calibration | None:
        is_dense = self.loss_.entropy == Shannon() and isinstance(self.task_, SingleLabelTask)
        rows = targets[paths.sample]
        if not is_dense or targets.costs is not None or not rows.weights.any():
            return None
        outputs = sum(self.weights_[it.place] * it.outputs for it in paths.candidates)
        scores = scores_from_outputs(np.asarray(outputs), targets.coding.size)
        return Calibration.fit(scores, self.loss_.predict_proba(scores), rows.labels, rows.weights)

    def _losses(self, targets: TrainingLabels) -> list[ConvFY]:
        task, strengths = targets.coding.task, self.strengths
        if strengths is None:
            usual = default_strengths(task, targets.coding.size)
            strengths = [default_strength(None, targets.costs is not None, it) for it in usual]
        return [ConvFY(task, it, self.entropy) for it in _rising("strengths", strengths)]

    def _grid(self) -> np.ndarray:
        if self.Cs is None:
            return np.logspace(-4, 4, 19)
        if isinstance(self.Cs, Integral):
            return np.logspace(-4, 4, whole_number("Cs", self.Cs, 1))
        return np.array([positive_number("each of Cs", C) for C in _rising("Cs", self.Cs)])

    def _weigh(
        self, candidates: list[Candidate], targets: TrainingLabels, folds: list[Fold]
    ) -> None:
        row_weights = [targets.weights[test] for _, test in folds]
        self.weights_ = np.zeros((len(self.strengths_), len(self.Cs_)))
        self.losses_ = np.full((len(folds), *self.weights_.shape), np.nan)
        weights = path_weights(candidates, np.concatenate(row_weights))
        for (place, fold_losses, *_), weight in zip(candidates, weights, strict=True):
            self.weights_[place] = weight
            for fold, rows in enumerate(fold_losses):
                self.losses_[fold][place] = np.average(rows, weights=row_weights[fold])
        least = min(it.task_loss for it in candidates)
        tied = (it for it in candidates if losses_tie(it.task_loss, least))
        strength, C = min(tied, key=lambda it: (it.place[0], it.surrogate)).place
        self.strength_, self.C_ = float(self.strengths_[strength]), float(self.Cs_[C])

    def _fit_average(
        self, problem: LinearFit, targets: TrainingLabels, losses: list[ConvFY], Cs: np.ndarray
    ) -> None:
        outputs, most_iterations = targets.n_outputs, 0
        total = Coefficients(np.zeros((outputs, self.n_features_in_)), np.zeros(outputs))
        for loss, weights in zip(losses, self.weights_, strict=True):
            model = None
            for C, weight in zip(Cs[weights > 0], weights[weights > 0], strict=True):
                model, iterations = problem.run(loss, C, model, warn=weight == self.weights_.max())
                most_iterations = max(most_iterations, iterations)
                for part, addition in zip(total, model, strict=True):
                    part += weight * addition
        strength = float(self.strengths_ @ self.weights_.sum(axis=1))
        loss = ConvFY(targets.coding.task, strength, self.entropy)
        self._set_model(targets, loss, total, most_iterations)
