"""The linear models with other costs, other units of weight, other tables and bad settings."""

from functools import partial

import dask.dataframe
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression

from convfy import lightgbm, xgboost
from convfy._labels import bind
from convfy.sklearn import ConvFYClassifier, ConvFYClassifierCV, task_scorer
from convfy.tasks import Defer, Ordinal, Reject

FRAME, Y = load_iris(return_X_y=True, as_frame=True)
LEVELS = ["low", "mid", "high"]  # not in sorted order
NAMES = np.array(LEVELS)[Y]
TUNED = partial(ConvFYClassifierCV, Cs=[1], cv=2)
each_model = pytest.mark.parametrize("make", [ConvFYClassifier, TUNED], ids=["plain", "tuned"])
each_library = pytest.mark.parametrize(
    "convert", [pl.from_pandas, pa.Table.from_pandas], ids=["polars", "arrow"]
)


def calls(price, rows=2000):
    """Return who buys, and costs by which a call has a price and a missed sale costs 5 more."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, 2))
    y = 1 * (rng.random(rows) < 1 / (1 + np.exp(1 - 2 * X[:, 0])))
    return X, y, np.tile([[0, price], [5 + price, price]], (rows, 1, 1))


@each_model
def test_other_costs_at_prediction_give_their_bayes_decision(make):
    (X, y, costs), (*_, dearer) = calls(1), calls(10)
    model = make(tol=1e-8).fit(X, y, costs=costs)
    probabilities = LogisticRegression(tol=1e-8).fit(X, y).predict_proba(X)
    assert_array_equal(model.predict(X, dearer), (probabilities @ dearer[0]).argmin(axis=1))


def test_only_a_default_strength_depends_on_the_costs():
    X, y, costs = calls(1, 100)
    assert ConvFYClassifier().fit(X, y).loss_.strength == 1
    assert ConvFYClassifier(strength=2).fit(X, y, costs=costs).loss_.strength == 2
    assert TUNED().fit(X, y, costs=costs).strengths_.tolist() == [0]
    assert TUNED(strengths=[0, 2]).fit(X, y, costs=costs).strengths_.tolist() == [0, 2]


def test_the_default_tuner_takes_weights_in_any_unit():
    X, weights = FRAME.to_numpy()[:, :2], np.random.default_rng(0).uniform(0.2, 3, 150)
    shares, millions = (
        ConvFYClassifierCV(Reject(0.2)).fit(X, Y, weights * unit)
        for unit in (1 / weights.sum(), 1e6)
    )
    assert_array_equal(shares.predict(X), millions.predict(X))
    assert_allclose(shares.weights_, millions.weights_, atol=1e-4)
    # C_ is in the unit of the given weights, so that a plain fit repeats the best pair.
    assert_allclose(shares.C_ / millions.C_, 1e6 * weights.sum())


@each_model
@each_library
def test_polars_and_arrow_tables_are_read_as_pandas_is(make, convert):
    model = make().fit(convert(FRAME), NAMES)
    assert_allclose(model.predict_proba(FRAME), make().fit(FRAME, NAMES).predict_proba(FRAME))
    with pytest.raises(ValueError, match="same order"):
        model.predict(convert(FRAME.iloc[:, ::-1]))
    with pytest.raises(ValueError, match="could not convert string to float: 'low'"):
        make().fit(convert(FRAME.assign(text=NAMES)), Y)
    days = pd.date_range("2020", periods=150)
    for times in (days, days.date, days - days[0]):
        with pytest.raises(TypeError, match=r"column 'day' has type (date|duration)"):
            make().fit(convert(FRAME.assign(day=times)), Y)


@each_model
@pytest.mark.parametrize(
    "y",
    [pl.Series(NAMES, dtype=pl.Enum(LEVELS)), pa.array(pd.Categorical(NAMES, LEVELS, True))],
    ids=["polars", "arrow"],
)
def test_ordered_labels_of_any_library_give_the_levels(make, y):
    model, expected = make(Ordinal()).fit(FRAME, y), make(Ordinal(levels=LEVELS)).fit(FRAME, NAMES)
    assert_array_equal(model.predict_proba(FRAME), expected.predict_proba(FRAME))
    rival = LogisticRegression(C=1e-3).fit(FRAME, NAMES)
    errors = [LEVELS.index(name) for name in rival.predict(FRAME)] - Y
    assert task_scorer(Ordinal())(rival, FRAME, y) == pytest.approx(-errors.abs().mean())


@each_library
def test_labels_may_be_a_series_or_a_table_of_one_column(convert):
    table = convert(pd.DataFrame({"y": NAMES}))
    expected = ConvFYClassifier().fit(FRAME, NAMES).predict(FRAME)
    assert_array_equal(ConvFYClassifier().fit(FRAME, table["y"]).predict(FRAME), expected)
    with pytest.warns(UserWarning, match="column-vector"):
        assert_array_equal(ConvFYClassifier().fit(FRAME, table).predict(FRAME), expected)


@each_model
def test_a_lazy_frame_is_refused(make):
    X, y = (dask.dataframe.from_pandas(part, 2) for part in (FRAME, Y))
    for arguments in ((X, y), (pl.from_pandas(FRAME).lazy(), Y)):
        with pytest.raises(TypeError, match="X is a Dask or other lazy frame"):
            make().fit(*arguments)


@pytest.mark.parametrize(
    "make",
    [ConvFYClassifier, ConvFYClassifierCV, lightgbm.BoostedClassifier, xgboost.BoostedClassifier],
    ids=["plain", "tuned", "lightgbm", "xgboost"],
)
def test_a_label_of_identifiers_is_refused(make):
    with pytest.raises(ValueError, match="40,000 distinct values in 40,000 rows, as an identifier"):
        make().fit(np.ones((40_000, 1)), np.arange(40_000))


@pytest.mark.parametrize(("task", "columns"), [(None, ()), (Ordinal(), ()), (Defer([0]), (2,))])
def test_many_classes_are_refused_only_when_their_scores_are_too_large(task, columns):
    def labels(classes):
        return np.broadcast_to(np.arange(3 * classes) // 3, (*columns, 3 * classes)).T

    assert len(bind(task, labels(10_000)).classes) == 10_000
    with pytest.raises(ValueError, match=r"40,000 distinct values in 120,000 rows.* 36 GiB"):
        bind(task, labels(40_000))


@pytest.mark.parametrize(
    ("make", "name", "value"),
    [
        (ConvFYClassifier, "C", 0),
        (ConvFYClassifier, "C", np.nan),
        (ConvFYClassifier, "strength", -1),
        (ConvFYClassifier, "tol", -1),
        (ConvFYClassifier, "max_iter", 0.5),
        (ConvFYClassifier, "fit_intercept", "no"),
        (ConvFYClassifier, "warm_start", "no"),
        (ConvFYClassifier, "reject_label", [1]),
        (ConvFYClassifier, "entropy", 2),
        (ConvFYClassifierCV, "Cs", 0),
        (ConvFYClassifierCV, "Cs", 0.5),
        (ConvFYClassifierCV, "strengths", 1),
        (ConvFYClassifierCV, "strengths", []),
        (ConvFYClassifierCV, "cv", "five"),
        (ConvFYClassifierCV, "n_jobs", "two"),
    ],
)
def test_a_bad_setting_is_named(make, name, value):
    with pytest.raises((TypeError, ValueError), match=rf"\b{name}\b"):
        make(**{name: value}).fit(FRAME, Y)
