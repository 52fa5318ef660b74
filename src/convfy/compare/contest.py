"""Scoring cross-entropy and convfy on the same folds."""

import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from importlib import import_module
from typing import Any

import numpy as np
import pandas as pd
from sklearn.exceptions import ConvergenceWarning

from convfy.compare.models import TUNERS, losses_by_strength, make_preprocessor, settings_for
from convfy.compare.report import ARGMAX, BAYES, CONVFY, Comparison, Method
from convfy.compare.tidying import tidy
from convfy.errors import whole_number
from convfy.labels import Coding, bind
from convfy.labels.names import places
from convfy.sklearn.folds import make_folds
from convfy.tasks import Reject, SingleLabelTask, Task, TopK

# Each inner fit must still see two classes.
_LEAST_ROWS_IN_SECOND_CLASS = 5
# A class that a fold's training rows lack has probability 0; this is scikit-learn's clip.
_LEAST_PROBABILITY = float(np.finfo(float).eps)


def compare(
    table: pd.DataFrame,
    label: Any,
    task: Task | None = None,
    *,
    model: str = "linear",
    drop: Iterable[Any] = (),
    keep: Iterable[Any] = (),
    folds: int = 5,
    random_state: int = 0,
    progress: Callable[[str], object] = lambda line: None,
) -> Comparison:
    """Score cross-entropy with argmax, cross-entropy with the Bayes decision, and convfy.

    All three see the same shuffled folds. Inside each, cross-entropy and convfy get the same tuner
    and equally many candidates; the two cross-entropy methods share one model.

    Args:
        table: the features and the labels.
        label: the column of the labels.
        task: a task with one class in each row; `ZeroOne()` by default.
        model: "linear", "lightgbm" or "xgboost".
        drop: columns to leave out, such as identifiers.
        keep: columns to take as they are, where they would be left out as identifiers, dates or
            free text. If the label is one, "NA" and "Total" are classes like any other.
        folds: the number of outer folds.
        random_state: the seed of the folds.
        progress: a function, such as `print`, that gets a line for each fold.
    """
    table = tidy(table, label, drop, keep)
    return compare_tidy(table, label, task, model, progress, folds, random_state)


def compare_tidy(
    table: pd.DataFrame,
    label: Any,
    task: Task | None,
    model: str,
    progress: Callable[[str], object],
    folds: int = 5,
    random_state: int = 0,
) -> Comparison:
    """Like `compare`, for a table that `tidy` or `read_table` returned."""
    if model not in TUNERS:
        raise ValueError(f"model must be one of {tuple(TUNERS)}, got {model!r}")
    if not isinstance(task, SingleLabelTask | None):
        raise TypeError(f"compare needs a task with one class in each row, got {task!r}")
    X, y = table.drop(columns=label), np.asarray(table[label])
    _check_classes(label, y)
    coding = bind(task, table[label])
    (module, name), settings = TUNERS[model], settings_for(model, coding)
    tuner = getattr(import_module(module), name)
    shared: dict[str, Any] = {"task": coding.task, "random_state": random_state}
    if isinstance(task, Reject):
        shared["reject_label"] = coding.decisions.tolist()[-1]

    losses, log_losses = np.empty((3, len(y))), np.empty((2, len(y)))
    seconds, validation = np.zeros(2), []
    splits = make_folds(whole_number("folds", folds, 2), X, y, y, None, random_state)
    for number, (train, test) in enumerate(splits, 1):
        progress(f"fold {number} of {len(splits)}")
        preprocessor = make_preprocessor()
        features = preprocessor.fit_transform(X.iloc[train])
        held_out = preprocessor.transform(X.iloc[test])
        by_strength: dict[float, float] = {}
        for side, arguments in enumerate(settings):
            start = time.perf_counter()
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                fit = tuner(**arguments, **shared).fit(features, y[train])
            seconds[side] += (time.perf_counter() - start) / len(splits)
            mean = _probabilities(fit, coding, held_out)
            truth = mean[np.arange(len(test)), coding.encode(y[test])]
            log_losses[side, test] = -np.log(np.maximum(truth, _LEAST_PROBABILITY))
            losses[1 + side, test] = coding.loss(fit.predict(held_out), y[test])
            if side == 0:
                losses[0, test] = coding.loss(
                    coding.decode(argmax_decision(coding.task, mean)), y[test]
                )
            by_strength |= losses_by_strength(fit)
        validation.append(list(by_strength.values()))

    methods = []
    for name, rows, side in zip((ARGMAX, BAYES, CONVFY), losses, (0, 0, 1), strict=True):
        change = rows - losses[1]
        methods.append(
            Method(
                name,
                loss=float(rows.mean()),
                difference=float(change.mean()),
                standard_error=float(change.std(ddof=1) / np.sqrt(len(y))),
                log_loss=float(log_losses[side].mean()),
                fit_seconds=float(seconds[side]),
                settings=settings[side],
            )
        )
    notes = [
        *table.attrs["notes"],
        f"rows in each class: {dict(Counter(y.tolist()).most_common(30))}",
    ]
    return Comparison(
        coding.task, model, label, len(y), methods, list(by_strength), np.array(validation), notes
    )


def _check_classes(label: Any, y: np.ndarray) -> None:
    counts = Counter(y.tolist()).most_common(2)
    if len(counts) < 2:
        found = f"only one class, {counts[0][0]!r}" if counts else "no labelled rows"
        raise ValueError(f"column {label!r} has {found}")
    if counts[1][1] < _LEAST_ROWS_IN_SECOND_CLASS:
        raise ValueError(
            f"column {label!r} needs two classes of at least {_LEAST_ROWS_IN_SECOND_CLASS} rows, "
            f"but the commonest have {counts[0][1]} and {counts[1][1]}"
        )


def _probabilities(fit: Any, coding: Coding, X: np.ndarray) -> np.ndarray:
    """Return a probability for every class of the whole table, in the order of the scores."""
    mean = np.zeros((len(X), coding.size))
    mean[:, places(fit.classes_, coding.classes)] = fit.predict_proba(X)
    return coding.by_score(mean)


def argmax_decision(task: Task, mean: np.ndarray) -> np.ndarray:
    """Return the decision of someone who takes the most probable class for certain."""
    if not isinstance(task, TopK):
        mean = np.arange(mean.shape[1]) == mean.argmax(axis=1, keepdims=True)
    return np.asarray(task.decide(mean))
