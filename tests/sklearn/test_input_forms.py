"""Every estimator gives one model for every form of the same data, or a clear refusal."""

from functools import cache, partial

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.datasets import make_classification

from convfy import lightgbm, xgboost
from convfy.sklearn import ConvFYClassifier, ConvFYClassifierCV
from convfy.tasks import CostMatrix

X, Y = make_classification(240, 4, n_informative=4, n_redundant=0, n_classes=3, random_state=0)
X = np.where(abs(X) < 0.7, 0, np.round(X * 16) / 16)  # many zeros, and exact in float32
LABELS = np.array(["ash", "oak", "pine"])[Y]
WEIGHTS = np.resize([0.5, 1.5, 0, 0.25, 1.75], 240)  # those that are not 0 average 1
COLUMNS = ["girth", "age", "height", "bark"]
TASK = CostMatrix([[0, 1, 4], [3, 0, 1], [2, 2, 0]])

TREES = {"n_estimators": 25, "n_jobs": 1}
TUNED_TREES = {"param_grid": {"max_depth": [2, 3], "learning_rate": [0.4]}, "cv": 2} | TREES
ESTIMATORS = {
    "linear": partial(ConvFYClassifier, TASK, tol=1e-9),
    "tuned linear": partial(ConvFYClassifierCV, TASK, Cs=3, cv=2, tol=1e-9),
    "lightgbm": partial(lightgbm.BoostedClassifier, TASK, **TREES),
    "xgboost": partial(xgboost.BoostedClassifier, TASK, **TREES),
    "tuned lightgbm": partial(lightgbm.BoostedClassifierCV, TASK, **TUNED_TREES),
    "tuned xgboost": partial(xgboost.BoostedClassifierCV, TASK, **TUNED_TREES),
}
# Each form has a way to hold the features, and a way to hold one column of labels or weights.
MATRICES = {
    "lists": (np.ndarray.tolist, np.ndarray.tolist),
    "Fortran order": (np.asfortranarray, np.asarray),
    "CSR matrix": (sparse.csr_matrix, np.asarray),
    "CSC array": (sparse.csc_array, np.asarray),
    "64-bit indices": (lambda it: sparse.csr_array((it[it != 0], it.nonzero())), np.asarray),
}
TABLES = {
    "pandas": (pd.DataFrame, pd.Series),
    "pandas with nullable types": (lambda it: pd.DataFrame(it).convert_dtypes(), pd.array),
    "Polars": (pl.DataFrame, pl.Series),
    "Arrow": (pa.table, pa.array),
}
each_estimator = pytest.mark.parametrize("name", ESTIMATORS)
tuners_take_two_forms = pytest.mark.full(
    when=lambda case: case.name.startswith("tuned ") and case.form not in ("CSR matrix", "Polars")
)


def features_as(form, order=COLUMNS):
    if form in MATRICES:
        return MATRICES[form][0](X)
    return TABLES[form][0]({column: X[:, COLUMNS.index(column)] for column in order})


@cache
def fitted(name, form=None):
    if form is None:
        return ESTIMATORS[name]().fit(X, LABELS, WEIGHTS)
    column = (MATRICES | TABLES)[form][1]
    return ESTIMATORS[name]().fit(features_as(form), column(LABELS), column(WEIGHTS))


def assert_same(model, features, expected):
    assert_allclose(model.predict_proba(features), expected.predict_proba(X), atol=1e-5)
    assert_array_equal(model.predict(features), expected.predict(X))


@each_estimator
def test_the_model_to_compare_with_has_learned(name):
    best_constant = (WEIGHTS @ TASK.costs[Y]).min() / WEIGHTS.sum()
    assert -fitted(name).score(X, LABELS, WEIGHTS) < 0.75 * best_constant


@each_estimator
@pytest.mark.parametrize("form", MATRICES)
@tuners_take_two_forms
def test_matrices(name, form):
    assert_same(fitted(name, form), X, fitted(name))
    assert_same(fitted(name), features_as(form), fitted(name))


@each_estimator
@pytest.mark.parametrize("form", TABLES)
@tuners_take_two_forms
def test_tables(name, form):
    assert fitted(name, form).feature_names_in_.tolist() == COLUMNS
    for given in TABLES:
        assert_same(fitted(name, form), features_as(given), fitted(name))


@each_estimator
@pytest.mark.parametrize("form", TABLES)
@tuners_take_two_forms
def test_columns_in_another_order_are_refused(name, form):
    for given in TABLES:
        with pytest.raises(ValueError, match="must be in the same order"):
            fitted(name, form).predict(features_as(given, COLUMNS[::-1]))


@each_estimator
@pytest.mark.parametrize("unit", [1 / WEIGHTS.sum(), 2.0**-40], ids=["sum of 1", "tiny"])
@pytest.mark.each_value
def test_weights_in_a_small_unit(name, unit):
    # As in LogisticRegression, the weights of one linear model multiply its C.
    model = ESTIMATORS[name](**{"C": 1 / unit} if name == "linear" else {})
    assert_same(model.fit(X, LABELS, WEIGHTS * unit), X, fitted(name))


@each_estimator
def test_weights_in_a_large_unit_count_rows(name):
    unit, model = 1024, ESTIMATORS[name]()
    # More rows outweigh a penalty, so the same model needs that penalty in the same unit.
    penalties = {"min_child_weight": 1e-3 * unit}
    if "xgboost" in name:
        penalties = {"min_child_weight": unit, "reg_lambda": unit}
    if name == "linear":
        model.set_params(C=1 / unit)
    elif name in ("lightgbm", "xgboost"):
        model.set_params(**penalties)
    elif name != "tuned linear":
        model.set_params(param_grid=model.param_grid | {k: [v] for k, v in penalties.items()})
    model.fit(X, LABELS, WEIGHTS * unit)
    if name.startswith("tuned"):  # more rows also tell the candidates apart, so the blend narrows
        assert_allclose(model.losses_, fitted(name).losses_, atol=1e-6)
    else:
        assert_same(model, X, fitted(name))
