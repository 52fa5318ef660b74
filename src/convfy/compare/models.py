"""The models that are compared, each tuned on its own training rows."""

from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from convfy.sklearn import ConvFYClassifierCV
from convfy.sklearn.folds import make_folds

MODELS = ("linear", "lightgbm", "xgboost")

_CS_FOR_EACH_STRENGTH = 5
_INNER_FOLDS = 3
_LEARNING_RATE = 0.1
_MOST_ROUNDS = 500
_PATIENCE = 30
# Keeps a column of identifiers from becoming a column for each row.
_MOST_CATEGORIES = 64


class Tuned(NamedTuple):
    model: Any
    settings: dict[str, Any]
    """The chosen arguments."""
    validation: np.ndarray
    """For each strength, its best loss on the inner held-out rows."""


def make_preprocessor() -> Any:
    """Return the transformer that `compare` puts before every model.

    It fills in, flags and standardises the numbers of a DataFrame, and one-hot encodes the rest.
    """
    numbers = make_pipeline(
        SimpleImputer(strategy="median", add_indicator=True, keep_empty_features=True),
        StandardScaler(),
    )
    categories = OneHotEncoder(
        handle_unknown="ignore", max_categories=_MOST_CATEGORIES, sparse_output=False
    )
    return make_column_transformer(
        (numbers, make_column_selector(dtype_include="number")),
        (categories, make_column_selector(dtype_exclude="number")),
    )


def tune(model: str, X: Any, y: Any, strengths: list[float], effort: int, **shared: Any) -> Tuned:
    """Fit the best of some candidates. `effort` stands for that many strengths.

    With fewer strengths, the rest of the effort goes to finer steps of `C`, or to more learning
    rates.
    """
    finer = effort // len(strengths)
    if model == "linear":
        Cs = np.logspace(-3, 3, finer * _CS_FOR_EACH_STRENGTH).tolist()
        fitted = ConvFYClassifierCV(strengths=strengths, Cs=Cs, cv=_INNER_FOLDS, **shared).fit(X, y)
        settings = {"strength": fitted.strength_, "C": float(f"{fitted.C_:.3g}")}
        return Tuned(fitted, settings, fitted.losses_.mean(axis=0).min(axis=1))

    booster = import_module(f"convfy.{model}").BoostedClassifier
    train, test = make_folds(_INNER_FOLDS + 1, X, y, y, None, shared["random_state"])[0]
    # The only row of a class stays in training.
    unseen = ~np.isin(y[test], y[train])
    train, test = np.r_[train, test[unseen]], test[~unseen]
    rates = _LEARNING_RATE * 2.0 ** (np.arange(finer) - finer // 2)
    candidates: list[dict[str, Any]] = [
        {"strength": strength, "learning_rate": float(rate)}
        for strength in strengths
        for rate in rates
    ]
    losses = []
    for settings in candidates:
        trial = booster(
            n_estimators=_MOST_ROUNDS, early_stopping_rounds=_PATIENCE, **settings, **shared
        )
        trial.fit(X[train], y[train], eval_set=[(X[test], y[test])])
        settings["n_estimators"] = max(trial.n_iter_, 1)
        losses.append(min(trial.evals_result_[0], default=0))
    settings = candidates[int(np.argmin(losses))]
    fitted = booster(**settings, **shared).fit(X, y)
    return Tuned(fitted, settings, np.reshape(losses, (len(strengths), -1)).min(axis=1))
