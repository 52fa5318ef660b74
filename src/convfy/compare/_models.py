"""The models that are compared, each tuned on its own training rows."""

import warnings
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.exceptions import ConvergenceWarning
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from convfy._labels import Coding, bind
from convfy._labels.cost_columns import CostColumns
from convfy._serialization import is_built_in, source_code
from convfy.compare._reading import reading_of
from convfy.compare._splitting import Splitting
from convfy.compare._table_model import TableModel
from convfy.metrics import Metric
from convfy.sklearn import DecisionClassifier
from convfy.sklearn._tuned import default_strengths
from convfy.tasks import Task, ZeroOne

TUNERS = {
    "linear": ("convfy.sklearn", "ConvFYClassifierCV"),
    "lightgbm": ("convfy.lightgbm", "BoostedClassifierCV"),
    "xgboost": ("convfy.xgboost", "BoostedClassifierCV"),
}
"""The module and class of each model."""

Goal: TypeAlias = Task | Metric | CostColumns

# Half the default grid, since every outer fold tunes twice.
_CS_FOR_EACH_STRENGTH = 5
MAX_CATEGORIES = 64
"""The most columns that one column of text becomes."""


def make_preprocessor() -> Any:
    """Return the transformer that `compare` puts before every model.

    It fills in, flags and standardises the numbers of a DataFrame, and one-hot encodes the rest.
    """
    numbers = make_pipeline(
        SimpleImputer(strategy="median", add_indicator=True, keep_empty_features=True),
        StandardScaler(),
    )
    categories = OneHotEncoder(
        handle_unknown="ignore", max_categories=MAX_CATEGORIES, sparse_output=False
    )
    return make_column_transformer(
        (numbers, make_column_selector(dtype_include="number")),
        (categories, make_column_selector(dtype_exclude="number")),
    )


@dataclass(frozen=True)
class Recipe:
    """How to build either side's model, as an estimator and as code."""

    model: str
    task: Task
    """What the tuner trains for."""
    goal: Goal
    """What the methods are judged by."""
    splitting: Splitting
    other_columns: list[Any]
    """The label, and then any other column that is no feature."""

    def settings(self, coding: Coding) -> list[dict[str, Any]]:
        """Return the tuner's arguments for cross-entropy, and for convfy."""
        shared = {"cv": self.splitting.inner_cv}
        # With costs per row the default strength is 0, which would leave nothing to compare.
        has_row_costs = isinstance(self.goal, CostColumns)
        if self.model != "linear":
            return [
                shared | {"strength": 0.0},
                shared | ({"strength": 4.0} if has_row_costs else {}),
            ]
        strengths = default_strengths(coding.task, coding.size)

        def grid(count: int) -> dict[str, Any]:
            Cs = np.logspace(-3, 3, count * _CS_FOR_EACH_STRENGTH)
            return shared | {"Cs": [float(f"{C:.2g}") for C in Cs]}

        ours = grid(1) | ({"strengths": strengths} if has_row_costs else {})
        return [{"strengths": [0.0]} | grid(len(strengths)), ours]

    def build(self, settings: dict[str, Any], coding: Coding, random_state: int) -> Any:
        """Return the estimator that goes after `make_preprocessor`."""
        module, name = TUNERS[self.model]
        shared: dict[str, Any] = {"random_state": random_state, "verbose": False}
        if self.task._extra_decisions():
            shared["reject_label"] = coding.decisions.tolist()[-1]
        tuner = getattr(import_module(module), name)(self.task, **settings, **shared)
        if not isinstance(self.goal, Metric):
            return tuner
        return DecisionClassifier(tuner, self.goal, cv=self.splitting.inner_cv, **shared)

    def for_argmax(self) -> "Recipe":
        """Return the recipe of a model that takes the likeliest class."""
        return replace(self, task=ZeroOne(), goal=ZeroOne())

    def fit(self, settings: dict[str, Any], table: pd.DataFrame) -> TableModel:
        """Fit that model on all rows of a tidy table."""
        X, y = table.drop(columns=self.other_columns), table[self.other_columns[0]]
        costs = self.goal if isinstance(self.goal, CostColumns) else None
        options = {} if costs is None else {"costs": costs(table, y)}
        if self.splitting.groups is not None:
            options["groups"] = self.splitting.units(table)
        preprocessor, estimator = make_preprocessor(), self.build(settings, bind(self.task, y), 0)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            estimator.fit(preprocessor.fit_transform(X), y, **options)
        reading = reading_of(table.drop(columns=self._unread_columns))
        return TableModel(make_pipeline(preprocessor, estimator), reading, costs)

    @property
    def _unread_columns(self) -> list[Any]:
        """The columns that a new file need not have."""
        needed = self.goal.columns if isinstance(self.goal, CostColumns) else []
        return [name for name in self.other_columns if name not in needed]

    def code(self, settings: dict[str, Any], source: str) -> str:
        """Return lines that fit that model on a table, and that score a new file."""
        (module, name), (groups, time) = TUNERS[self.model], self.splitting
        label, task = self.other_columns[0], self.task
        home = "convfy.tasks" if is_built_in(type(task)) else type(task).__module__
        imports = [
            "from sklearn.pipeline import make_pipeline",
            "from convfy import compare",
            f"from {module} import {name}",
            f"from {home} import {type(task).__name__}",
        ]
        lines = [source, f"task = {source_code(task)}"]
        estimator = f"{name}(task{''.join(f', {key}={it!r}' for key, it in settings.items())})"
        options, new_costs = {}, ""
        if groups is not None:
            options["groups"] = f"table.groupby({groups!r}, dropna=False).ngroup()"
        if time is not None:
            imports.insert(0, "from sklearn.model_selection import TimeSeriesSplit")
            lines.append(f"table = compare.in_time_order(table, {time!r})")
        if isinstance(self.goal, Metric):
            imports += [
                "from convfy import metrics",
                "from convfy.sklearn import DecisionClassifier",
            ]
            name, cv = "DecisionClassifier", self.splitting.inner_cv
            estimator = f"{name}({estimator}, metrics.{self.goal!r}, cv={cv!r})"
        if isinstance(self.goal, CostColumns):
            imports.append("from convfy.sklearn import CostColumns")
            lines.append(f"costs = {self.goal!r}")
            options["costs"] = f"costs(table, table[{label!r}])"
            new_costs = ", costs=costs(new, model.classes_)"
        given = "".join(f", {name.lower()}__{key}={it}" for key, it in options.items())
        lines += [
            f"model = make_pipeline(compare.make_preprocessor(), {estimator})",
            f"model.fit(table.drop(columns={self.other_columns!r}), table[{label!r}]{given})",
            "",
            "def predict(path):",
            f"    new = compare.read_like(path, table.drop(columns={self._unread_columns!r}))",
            f"    return model.predict(new{new_costs})",
        ]
        return "\n".join([*imports, "", *lines])


def losses_by_strength(tuner: Any) -> dict[float, float]:
    """Return a fitted tuner's least held-out loss at each strength that it tried."""
    if not hasattr(tuner, "strengths_"):
        return {tuner.best_params_["strength"]: tuner.losses_.min()}
    least = np.nanmin(tuner.losses_.mean(axis=0), axis=1)
    return dict(zip(tuner.strengths_.tolist(), least, strict=True))
