"""The linear classifier that tunes itself."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import _fit_context
from sklearn.utils._param_validation import Interval
from sklearn.utils.parallel import Parallel, delayed

from convfy.entropies import Entropy
from convfy.errors import positive_number
from convfy.loss import ConvFY
from convfy.sklearn.classifier import ConvFYClassifier, LinearClassifier
from convfy.sklearn.folds import make_folds
from convfy.sklearn.linear import LinearFit
from convfy.sklearn.training import Targets
from convfy.tasks import Ordinal, Task


def default_strengths(task: Task, size: int) -> list[float]:
    """Return the strengths to try for a bound task."""
    if not isinstance(task, Ordinal):
        return [0.0, 1.0, 4.0]
    # At the spread a unit of error counts as a mistake does in 0-1 loss; for levels in any unit,
    # that is where the average step between two levels does.
    values = task.values(np.arange(size))
    step = float(task.penalty(np.array([-1, 1]) * np.ptp(values) / (size - 1)).max())
    reaches = {task.spread(size) / step, min(task.spread(size), float(size) ** 2)}
    return sorted({0.0, 1.0, 4.0, *(float(f"{reach:.12g}") for reach in reaches if reach > 1)})


class ConvFYClassifierCV(LinearClassifier):
    """`ConvFYClassifier`, with `C` and `strength` chosen by the task's cross-validated loss.

    In each fold, each strength follows a warm-started path from the smallest `C` up. A tie goes
    to the lower strength, and then to the lower held-out surrogate loss. Only the final fit warns
    if it does not converge.

    Args:
        task: the discrete loss; `ZeroOne()` by default.
        strengths: those to try; by default 0, 1 and 4, and for `Ordinal` also its spread.
        entropy: "shannon", "squared", "tsallis" or an `Entropy`.
        Cs: the values of `C` to try, or how many to space from 1e-4 to 1e4.
        cv: a splitter, or a number of shuffled folds: stratified, or by `groups` if `fit` gets any.
        random_state: the seed of those folds.
        n_jobs: how many paths to follow at once, in separate processes.
        verbose: print a line for each finished path.
        fit_intercept, tol, max_iter, reject_label: as for `ConvFYClassifier`.

    Attributes:
        C_, strength_: the chosen values. The other attributes of `ConvFYClassifier` describe the
            model fitted with them on all rows.
        Cs_, strengths_: the values tried, in rising order.
        losses_: the task's mean held-out loss, as (folds, strengths, Cs).
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **{
            name: ConvFYClassifier._parameter_constraints[name]
            for name in ("task", "entropy", "fit_intercept", "tol", "max_iter", "reject_label")
        },
        "strengths": ["array-like", None],
        "Cs": [Interval(Integral, 1, None, closed="left"), "array-like"],
        "cv": ["cv_object"],
        "random_state": ["random_state"],
        "n_jobs": [Integral, None],
        "verbose": ["verbose"],
    }
    __metadata_request__fit: ClassVar = {"groups": True}

    def __init__(
        self,
        task: Task | None = None,
        *,
        strengths: Sequence[float] | None = None,
        entropy: str | Entropy = "shannon",
        Cs: int | Sequence[float] = 10,
        cv: Any = 5,
        random_state: Any = 0,
        n_jobs: int | None = None,
        verbose: bool = False,
        fit_intercept: bool = True,
        tol: float = 1e-4,
        max_iter: int = 1000,
        reject_label: Any = None,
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

    @_fit_context(prefer_skip_nested_validation=True)
    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, costs: Any = None, groups: Any = None
    ) -> Self:
        """Choose `C` and `strength`, and fit the model with them on all rows."""
        X = self._read_features(X, reset=True)
        targets = self._read_targets(X, y, sample_weight, costs)
        task, size = targets.coding.task, targets.coding.size
        strengths = default_strengths(task, size) if self.strengths is None else self.strengths
        Cs: Any = np.logspace(-4, 4, self.Cs) if isinstance(self.Cs, Integral) else self.Cs
        if not len(strengths) or not len(Cs):
            raise ValueError(f"strengths and Cs must not be empty, got {strengths} and {Cs}")
        losses = [ConvFY(task, strength, self.entropy) for strength in np.unique(strengths)]
        self.strengths_ = np.array([loss.strength for loss in losses])
        self.Cs_ = np.unique([positive_number("each of Cs", C) for C in Cs])

        folds = make_folds(
            5 if self.cv is None else self.cv, X, y, targets.labels, groups, self.random_state
        )
        folds = [fold for fold in folds if all(targets.weights[rows].any() for rows in fold)]
        if not folds:
            raise ValueError("no fold has weight on both its training and its held-out rows")
        held_out = self._follow_paths(X, targets, folds, losses)
        self.losses_ = held_out[..., 0]
        fold_weights = [targets.weights[test].sum() for _, test in folds]
        task_loss, surrogate = np.moveaxis(np.average(held_out, 0, fold_weights), -1, 0)
        is_best = np.isclose(task_loss, task_loss.min(), rtol=1e-9, atol=0)
        strength = int(is_best.any(axis=1).argmax())
        self.strength_ = float(self.strengths_[strength])
        self.C_ = float(self.Cs_[np.where(is_best, surrogate, np.inf)[strength].argmin()])

        problem, loss = LinearFit(X, targets, self.fit_intercept), losses[strength]
        fitted = problem.run(loss, self.C_, problem.start(loss), self.tol, self.max_iter)
        self._set_model(targets, loss, *fitted)
        return self

    def _follow_paths(
        self, X: Any, targets: Targets, folds: list[Any], losses: list[ConvFY]
    ) -> np.ndarray:
        """Return held-out (task loss, surrogate loss), as (folds, strengths, Cs, 2)."""
        settings = self.Cs_, self.fit_intercept, self.tol, self.max_iter
        jobs = [
            delayed(_path)(X, targets, fold, loss, *settings) for fold in folds for loss in losses
        ]
        paths: list[np.ndarray] = []
        for path in Parallel(self.n_jobs, return_as="generator")(jobs):
            fold, strength = divmod(len(paths), len(losses))
            paths.append(path)
            if self.verbose:
                print(
                    f"fold {fold + 1}/{len(folds)}, strength {self.strengths_[strength]:g}: "
                    f"loss {path[:, 0].min():.4g} at C={self.Cs_[path[:, 0].argmin()]:.3g}",
                    flush=True,
                )
        return np.reshape(paths, (len(folds), len(losses), len(self.Cs_), 2))


def _path(
    X: Any,
    targets: Targets,
    fold: tuple[np.ndarray, np.ndarray],
    loss: ConvFY,
    Cs: np.ndarray,
    fit_intercept: bool,
    tol: float,
    max_iter: int,
) -> np.ndarray:
    """Return the held-out (task loss, surrogate loss) for each of the rising `Cs`."""
    train, test = fold
    problem, features, held_out = (
        LinearFit(X[train], targets[train], fit_intercept),
        X[test],
        targets[test],
    )
    model, results = problem.start(loss), []
    for C in Cs:
        model, _ = problem.run(loss, C, model, tol, max_iter, warn=False)
        outputs = features @ model.coef.T + model.intercept
        rows = held_out.task_loss(loss, outputs), held_out.value_and_grad(loss, outputs)[0]
        results.append(np.average(rows, axis=1, weights=held_out.weights))
    return np.array(results)
