"""Costs per row, as a function of the features."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Any, TypeAlias

import narwhals as nw
import numpy as np
from narwhals.dependencies import is_dask_dataframe, is_into_dataframe

from convfy._checks import check_takes_one, raise_if_any
from convfy._dask import gathered, is_dask
from convfy._labels.names import positive_place
from convfy._serialization import register
from convfy.tasks import Task

TaskOrCosts: TypeAlias = Task | Callable[[Any], Any] | None

# Fewer distinct costs, such as 0 and 1, say nothing of a scaler.
_VALUES_TO_JUDGE = 5


@register
@dataclass(frozen=True)
class CostColumns:
    """The costs of a two-class problem, read from a table. Give it to an estimator as its task.

    Each cost is the name of a column, or a number for all rows. Called on a table and the
    labels, it returns the costs as [row, true class, decision], with the classes in sorted order.
    The labels 0 and 1 can be left out.

    Args:
        false_positive: of deciding for the positive class wrongly.
        false_negative: of missing it.
        true_positive: of deciding for it rightly.
        true_negative: of leaving it rightly.
        pos_label: the positive class. Text labels need it; of two numbers it is the larger.
        are_features: False keeps these columns from the model.

    >>> import pandas as pd
    >>> CostColumns(5, "amount")(pd.DataFrame({"amount": [120]}))
    array([[[  0.,   5.],
            [120.,   0.]]])
    """

    false_positive: str | float
    false_negative: str | float
    true_positive: str | float = 0.0
    true_negative: str | float = 0.0
    pos_label: Any = None
    are_features: bool = True

    def __post_init__(self) -> None:
        for field in fields(self)[:4]:
            if not isinstance(cost := getattr(self, field.name), str | Real):
                raise TypeError(
                    f"{field.name} must be a column's name or a number, got {type(cost)}"
                )

    @property
    def columns(self) -> list[str]:
        """The names that it reads."""
        costs = (getattr(self, field.name) for field in fields(self)[:4])
        return list(dict.fromkeys(cost for cost in costs if isinstance(cost, str)))

    def __call__(self, X: Any, y: Any = None) -> np.ndarray:
        if y is None and self.pos_label not in (None, 1):
            raise ValueError(
                f"the place of {self.pos_label!r} among the sorted classes is unknown: call "
                "costs(X, y), with the labels or the two classes"
            )
        order = self.true_negative, self.false_positive, self.false_negative, self.true_positive
        costs = np.column_stack([_column(X, cost) for cost in order]).reshape(-1, 2, 2)
        if y is None or positive_place(np.unique(y), self.pos_label) == 1:
            return costs
        return costs[:, ::-1, ::-1]

    def dropped_from(self, X: Any) -> Any:
        """Return the table without the columns that this reads."""
        if not (is_into_dataframe(X) or is_dask_dataframe(X)):
            return X
        return nw.from_native(X).drop(self.columns, strict=False).to_native()


def _column(X: Any, cost: str | float) -> np.ndarray:
    if not isinstance(cost, str):
        return np.full(np.shape(X)[0], cost, np.float64)
    if not is_into_dataframe(X) or cost not in (table := nw.from_native(X)).columns:
        raise ValueError(
            f"the costs need the column {cost!r}, which X lacks. If a pipeline drops or renames "
            "it, put the pipeline inside: DecisionClassifier(pipeline, costs)"
        )
    if not table.schema[cost].is_numeric():
        raise ValueError(f"column {cost!r} holds costs, so it must be numbers, with no unit")
    values = table[cost].cast(nw.Float64).to_numpy()
    raise_if_any(~np.isfinite(values), cost, values, "costs must be finite")
    return np.asarray(values)


def _refuse_scaled(name: str, values: np.ndarray) -> None:
    """Raise for a column that has plainly been through one of scikit-learn's scalers."""
    if len(np.unique(values)) < _VALUES_TO_JUDGE:
        return
    low, middle, high = np.quantile(values, [0.25, 0.5, 0.75])
    # The margins allow for a scaler that was fitted on other rows.
    is_standard = abs(values.mean()) < 0.25 and 0.5 < values.std() < 2
    is_robust = abs(middle) < 0.25 and 0.5 < high - low < 2
    has_unit_size = min(abs(abs(values).max() - 1), abs(values.std() - 1)) < 1e-6
    if ((is_standard or is_robust) and low < 0) or has_unit_size:
        raise ValueError(
            f"column {name!r} holds costs, but seems to have been scaled: it runs from "
            f"{values.min():.3g} to {values.max():.3g}. Put the scaler inside, as in "
            "DecisionClassifier(make_pipeline(scaler, model), costs). If these are the real "
            "costs, give a function of X in place of CostColumns"
        )


def is_cost_function(task: Any) -> bool:
    """Tell whether an estimator's `task` is a function from X to costs per row."""
    return callable(task) and not isinstance(task, Task | type) and not hasattr(task, "fit_task")


def cost_function_of(task: Any) -> Any:
    """Return the function that gives a task's or a metric's costs per row, or None."""
    if hasattr(task, "fit_task"):
        return getattr(task, "costs", None) if task._takes_costs else None
    return task if is_cost_function(task) else None


def costs_from(function: Any, X: Any, classes: np.ndarray, is_fitted: bool = False) -> np.ndarray:
    """Return the function's costs, with the classes in sorted order.

    The rows that a fitted model predicts may be few or unusual, so their costs are not judged.
    """
    check_takes_one(function, "X")
    if is_dask(X):
        return np.asarray(
            gathered(lambda block: costs_from(function, block, classes, is_fitted), X)
        )
    if isinstance(function, CostColumns) and not is_fitted:
        for name in function.columns:
            _refuse_scaled(name, _column(X, name))
    elif isinstance(function, CostColumns) and function.pos_label is None:
        # Stored models may have text labels and no pos_label.
        function = replace(function, pos_label=classes.tolist()[-1])
    costs = np.asarray(
        function(X, classes) if isinstance(function, CostColumns) else function(X), np.float64
    )
    if costs.ndim != 3:
        raise ValueError(
            f"{function!r:.100} must return costs as [row, true class, decision], got shape "
            f"{costs.shape}"
        )
    return costs
