"""What the tuners share: cross-validation folds, and a progress bar."""

from numbers import Integral
from typing import Any

import numpy as np
from sklearn.model_selection import GroupKFold, check_cv
from sklearn.utils import check_random_state
from tqdm import tqdm

from convfy._checks import whole_number
from convfy._estimators.training import TrainingLabels
from convfy._labels.folds import deal_folds

Fold = tuple[np.ndarray, np.ndarray]
"""The indices of the training rows and of the held-out rows."""


def make_folds(
    cv: Any, X: Any, y: Any, labels: np.ndarray, groups: Any, random_state: Any
) -> list[Fold]:
    """Return the (train, test) rows of a splitter, or of `cv` shuffled folds.

    Shuffled folds keep groups together. Without groups they are stratified by `labels`, and a
    class with fewer rows than folds is simply absent from some.
    """
    cv = 5 if cv is None else cv
    if not isinstance(cv, Integral):
        return list(check_cv(cv).split(X, y, groups))
    whole_number("cv", cv, 2)
    if groups is not None:
        return list(GroupKFold(cv, shuffle=True, random_state=random_state).split(X, y, groups))
    shuffled = check_random_state(random_state).permutation(len(labels))
    fold = deal_folds(labels, shuffled, int(cv))
    return [(np.flatnonzero(fold != k), np.flatnonzero(fold == k)) for k in np.unique(fold)]


def weighted_folds(
    cv: Any, X: Any, y: Any, targets: TrainingLabels, groups: Any, random_state: Any
) -> list[Fold]:
    """Return those of `make_folds` that have weight on both sides."""
    folds = make_folds(cv, X, y, targets.labels, groups, random_state)
    if not (folds := [it for it in folds if all(targets.weights[rows].any() for rows in it)]):
        raise ValueError("no fold has weight on both its training and its held-out rows")
    return folds


_QUIET_SECONDS = 2


def progress_bar(description: str, total: int, verbose: bool | None) -> Any:
    """Return a bar on standard error. With None it shows on a terminal, once the work is long."""
    if verbose is None:
        return tqdm(desc=description, total=total, disable=None, delay=_QUIET_SECONDS, leave=False)
    return tqdm(desc=description, total=total, disable=not verbose)
