"""The models that are compared, each tuned on its own training rows."""

from typing import Any

import numpy as np
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from convfy.labels import Coding
from convfy.sklearn.tuned import default_strengths

TUNERS = {
    "linear": ("convfy.sklearn", "ConvFYClassifierCV"),
    "lightgbm": ("convfy.lightgbm", "BoostedClassifierCV"),
    "xgboost": ("convfy.xgboost", "BoostedClassifierCV"),
}
"""The module and class of each model."""

# Half the default grid and three folds, since every outer fold tunes twice.
_CS_FOR_EACH_STRENGTH = 5
_INNER_FOLDS = 3
MOST_CATEGORIES = 64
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
        handle_unknown="ignore", max_categories=MOST_CATEGORIES, sparse_output=False
    )
    return make_column_transformer(
        (numbers, make_column_selector(dtype_include="number")),
        (categories, make_column_selector(dtype_exclude="number")),
    )


def settings_for(model: str, coding: Coding) -> list[dict[str, Any]]:
    """Return the tuner's arguments for cross-entropy, and for convfy, with as many candidates."""
    if model != "linear":
        return [{"strength": 0.0}, {}]

    def grid(strengths: int) -> dict[str, Any]:
        Cs = np.logspace(-3, 3, strengths * _CS_FOR_EACH_STRENGTH)
        return {"Cs": [float(f"{C:.2g}") for C in Cs], "cv": _INNER_FOLDS}

    return [{"strengths": [0.0]} | grid(len(default_strengths(coding.task, coding.size))), grid(1)]


def losses_by_strength(tuner: Any) -> dict[float, float]:
    """Return a fitted tuner's least held-out loss at each strength that it tried."""
    if not hasattr(tuner, "strengths_"):
        return {tuner.best_params_["strength"]: tuner.losses_.min()}
    least = np.nanmin(tuner.losses_.mean(axis=0), axis=1)
    return dict(zip(tuner.strengths_.tolist(), least, strict=True))
