"""Scoring cross-entropy and convfy on the same folds."""

import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pandas as pd
from sklearn.exceptions import ConvergenceWarning

from convfy._checks import whole_number
from convfy._estimators.tuning import progress_bar
from convfy._labels import Coding, bind
from convfy._labels.cost_columns import CostColumns
from convfy._labels.names import places
from convfy.compare import _judging as judging
from convfy.compare._models import TUNERS, Goal, Recipe, losses_by_strength, make_preprocessor
from convfy.compare._report import ARGMAX, BAYES, CONVFY, Comparison, Method
from convfy.compare._splitting import Splitting, in_time_order
from convfy.compare._tidying import tidy
from convfy.metrics import Coverage, Metric
from convfy.metrics._flags import FlagBudget
from convfy.tasks import Ordinal, SingleLabelTask, Task, ZeroOne

# Each inner fit must still see two classes.
_MIN_ROWS_IN_SECOND_CLASS = 5
# A class that a fold's training rows lack has probability 0; this is scikit-learn's clip.
_MIN_PROBABILITY = float(np.finfo(float).eps)


def compare(
    table: pd.DataFrame,
    label: Any,
    task: Goal | None = None,
    *,
    model: str = "linear",
    drop: Iterable[Any] = (),
    keep: Iterable[Any] = (),
    missing: Iterable[str] = (),
    folds: int = 5,
    groups: Any = None,
    time: Any = None,
    random_state: int = 0,
    progress: Callable[[str], object] = lambda line: None,
) -> Comparison:
    """Score cross-entropy with argmax, cross-entropy with the Bayes decision, and convfy.

    All three see the same folds. Inside each, cross-entropy and convfy get the same tuner; the two
    cross-entropy methods share one model. On a terminal, long work shows a progress bar.

    Args:
        table: the features and the labels.
        label: the column of the labels.
        task: a task with one class in each row, a `Metric` or `CostColumns`; `ZeroOne()` by
            default. Columns of costs are no features unless they are in `keep`.
        model: "linear", "lightgbm" or "xgboost".
        drop: columns to leave out, such as identifiers.
        keep: columns to take as they are, though they look like identifiers, dates or free
            text. If the label is one, "NA" and "Total" are classes like any other.
        missing: further words that stand for an empty cell.
        folds: the number of outer folds.
        groups: a column whose rows of one value stay in one fold.
        time: a column of numbers or dates. Each fold then trains on earlier rows than it tests.
        random_state: the seed of the folds.
        progress: a function, such as `print`, that gets a line for each fold.
    """
    splitting, keep = Splitting(groups, time), [keep] if isinstance(keep, str) else list(keep)
    table = tidy(table, label, drop, [*keep, *splitting.columns, *_cost_columns(task)], missing)
    return compare_tidy(table, label, task, model, splitting, keep, progress, folds, random_state)


def compare_tidy(
    table: pd.DataFrame,
    label: Any,
    goal: Goal | None,
    model: str,
    splitting: Splitting,
    keep: list[Any],
    progress: Callable[[str], object] = lambda line: None,
    folds: int = 5,
    random_state: int = 0,
) -> Comparison:
    """Like `compare`, for a table that `tidy` or `read_table` returned."""
    if model not in TUNERS:
        raise ValueError(f"model must be one of {tuple(TUNERS)}, got {model!r}")
    if not isinstance(goal, SingleLabelTask | Metric | CostColumns | None):
        raise TypeError(f"compare needs a task with one class in each row, got {goal!r}")
    if isinstance(goal, FlagBudget):
        raise TypeError(f"compare does not judge {goal}: use cross_val_score with task_scorer")
    notes = list(table.attrs["notes"])
    table = table if splitting.time is None else in_time_order(table, splitting.time)
    if label in (*splitting.columns, *_cost_columns(goal)):
        raise ValueError(f"column {label!r} is the label, so it cannot give folds or costs")
    only_costs = [name for name in _cost_columns(goal) if name not in keep]
    others = list(dict.fromkeys([label, *splitting.columns, *only_costs]))
    X, y = table.drop(columns=others), np.asarray(table[label])
    if not X.shape[1]:
        raise ValueError(f"the table has no feature beside the columns {others}")
    _check_classes(label, y)
    coding = bind(_task_to_train(goal), table[label])
    costs = goal(table, y) if isinstance(goal, CostColumns) else None
    goal = goal if isinstance(goal, Metric | CostColumns) else coding.task
    recipe = Recipe(model, coding.task, goal, splitting, others)
    settings, units = recipe.settings(coding), splitting.units(table)

    predicted: list[list[np.ndarray]] = [[], [], []]
    log_losses, seconds, validation = np.zeros(2), np.zeros(2), []
    splits = splitting.folds(table, y, whole_number("folds", folds, 2), random_state)
    with progress_bar("comparing", 2 * len(splits), None) as bar:
        for number, (train, test) in enumerate(splits, 1):
            progress(f"fold {number} of {len(splits)}")
            preprocessor = make_preprocessor()
            features = preprocessor.fit_transform(X.iloc[train])
            held_out = preprocessor.transform(X.iloc[test])
            options = {"groups": units[train]} if splitting.groups is not None else {}
            known, new = ({} if costs is None else {"costs": costs[it]} for it in (train, test))
            by_strength: dict[float, float] = {}
            for side, arguments in enumerate(settings):
                start, fit = time.perf_counter(), recipe.build(arguments, coding, random_state)
                with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                    fit.fit(features, table[label].iloc[train], **options, **known)
                seconds[side] += (time.perf_counter() - start) / len(splits)
                mean = coding.mean_of(fit, held_out, **new)
                truth = mean[np.arange(len(test)), coding.encode(y[test])]
                log_losses[side] -= np.log(np.maximum(truth, _MIN_PROBABILITY)).sum()
                if isinstance(goal, Coverage):
                    predicted[1 + side].append(_at_coverage(goal.share, mean, fit))
                else:
                    predicted[1 + side].append(fit.predict(held_out, **new))
                if side == 0:
                    predicted[0].append(coding.decode(argmax_decision(coding.task, mean)))
                by_strength |= losses_by_strength(getattr(fit, "estimator_", fit))
                bar.update()
            validation.append(by_strength)

    rows = np.concatenate([test for _, test in splits])
    tested = y[rows], None if costs is None else costs[rows], units[rows]
    losses, errors, budgets = _judged(goal, coding, map(np.concatenate, predicted), *tested)
    methods = [
        Method(
            name,
            loss=float(losses[place]),
            difference=float(losses[place] - losses[1]),
            standard_error=float(errors[place]),
            log_loss=float(log_losses[side] / len(rows)),
            fit_seconds=float(seconds[side]),
            settings=settings[side],
            budget=budgets[place],
        )
        for place, (name, side) in enumerate([(ARGMAX, 0), (BAYES, 0), (CONVFY, 1)])
    ]
    if isinstance(goal, CostColumns) and goal.pos_label is None:
        notes.append(f"took {coding.classes.tolist()[1]!r} for the positive class")
    notes.append(f"rows in each class: {dict(Counter(y.tolist()).most_common(30))}")
    # Folds can climb to different strengths.
    tried = pd.DataFrame(validation).dropna(axis=1).sort_index(axis=1)
    return Comparison(
        recipe, len(y), methods, tried.columns.tolist(), tried.to_numpy(), notes, table
    )


def _cost_columns(goal: Goal | None) -> list[str]:
    return goal.columns if isinstance(goal, CostColumns) else []


def _task_to_train(goal: Goal | None) -> Task | None:
    if isinstance(goal, Metric):
        return Ordinal("squared") if goal.is_ordered else ZeroOne()
    return None if isinstance(goal, CostColumns) else goal


def _at_coverage(share: float, mean: np.ndarray, model: Any) -> np.ndarray:
    """Answer exactly that share of the rows, since a method that answers fewer errs less."""
    decisions = mean.argmax(axis=1)
    surest_first = np.argsort(-mean.max(axis=1), kind="stable")
    decisions[surest_first[round(share * len(mean)) :]] = mean.shape[1]
    return np.asarray(model.decisions_[decisions])


def _judged(
    goal: Goal,
    coding: Coding,
    predicted: Iterable[np.ndarray],
    y: np.ndarray,
    costs: np.ndarray | None,
    units: np.ndarray,
) -> judging.Judgement:
    if not isinstance(goal, Metric):
        return judging.by_losses(np.array([coding.loss(it, y, costs) for it in predicted]), units)
    decisions = np.array([places(it, coding.decisions) for it in predicted])
    decisions[decisions < 0] = coding.size  # rejected
    return judging.by_metric(goal, coding.encode(y), decisions, coding.size, units)


def _check_classes(label: Any, y: np.ndarray) -> None:
    counts = Counter(y.tolist()).most_common(2)
    if len(counts) < 2:
        found = f"only one class, {counts[0][0]!r}" if counts else "no labelled rows"
        raise ValueError(f"column {label!r} has {found}")
    if counts[1][1] < _MIN_ROWS_IN_SECOND_CLASS:
        raise ValueError(
            f"column {label!r} needs two classes of at least {_MIN_ROWS_IN_SECOND_CLASS} rows, "
            f"but the commonest have {counts[0][1]} and {counts[1][1]}"
        )


def argmax_decision(task: Task, mean: np.ndarray) -> np.ndarray:
    """Return the decision of someone who takes the most probable class for certain."""
    if isinstance(task, SingleLabelTask) and not task.decision_shape:
        mean = np.arange(mean.shape[1]) == mean.argmax(axis=1, keepdims=True)
    return np.asarray(task.decide(mean))
