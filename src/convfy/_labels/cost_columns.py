"""Costs per row, as a function of the features."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any, TypeAlias

import narwhals as nw
import numpy as np
from narwhals.dependencies import is_into_dataframe

from convfy._checks import check_takes_one, raise_if_any
from convfy._labels.names import shown
from convfy._serialization import register
from convfy.tasks import Task

TaskOrCosts: TypeAlias = Task | Callable[[Any], Any] | None


@register
@dataclass(frozen=True)
class CostColumns:
    """The costs of a two-class problem, read from a table. Give it to an estimator as its task.

    Each cost is the name of a column, or a number for all rows. Called on a table, it returns
    the costs as [row, true class, decision], with the positive class second or, if it is also
    given the labels, with the classes in sorted order.

    Args:
        false_positive: of deciding for the positive class wrongly.
        false_negative: of missing it.
        true_positive: of deciding for it rightly.
        true_negative: of leaving it rightly.
        pos_label: the positive class. By default it is the second in sorted order.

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
        order = self.true_negative, self.false_positive, self.false_negative, self.true_positive
        costs = np.column_stack([_column(X, cost) for cost in order]).reshape(-1, 2, 2)
        if y is None:
            return costs
        if len(classes := np.unique(y)) != 2 or self.pos_label not in (None, *classes.tolist()):
            raise ValueError(
                f"cost columns need two classes, with pos_label={self.pos_label!r} among them, "
                f"but the classes are {shown(classes)}. Some of scikit-learn's tools number the "
                "classes first: give those the labels 0 and 1"
            )
        return costs[:, ::-1, ::-1] if self.pos_label == classes.tolist()[0] else costs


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


def is_cost_function(task: Any) -> bool:
    """Tell whether an estimator's `task` is a function from X to costs per row."""
    return callable(task) and not isinstance(task, Task | type) and not hasattr(task, "fit_task")


def costs_from(function: Any, X: Any, classes: np.ndarray) -> np.ndarray:
    """Return the function's costs, with the classes in sorted order."""
    check_takes_one(function, "X")
    costs = np.asarray(
        function(X, classes) if isinstance(function, CostColumns) else function(X), np.float64
    )
    if costs.ndim != 3:
        raise ValueError(
            f"{function!r:.100} must return costs as [row, true class, decision], got shape "
            f"{costs.shape}"
        )
    return costs
