"""Probabilities agree with decisions, keep the scores' order, and meet classes by name."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from cases import BACKENDS, Runner, rng_for
from numpy.testing import assert_allclose, assert_array_equal

from convfy import ConvFY, tasks


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_most_probable_class_is_the_decision(backend, dtype):
    scores = np.vstack([[0, 0.4, -2], rng_for().normal(size=(2000, 3))]).astype(dtype)
    assert_array_equal(Runner(backend).predict_proba(scores).argmax(axis=1), scores.argmax(axis=1))


WIDE = [
    (tasks.ZeroOne(), 1000),
    (tasks.Reject(0.002), 5),
    (tasks.Reject(0.7), 50),
    (tasks.TopK(5), 300),
    (tasks.Ordinal(), 100),
    (tasks.Ordinal("squared"), 100),
    (tasks.Ordinal("quantile", quantile=0.02), 100),
    (tasks.Hamming(500, 1), 50),
    (tasks.PrecisionAtK(5), 100),
    (tasks.NDCG(5), 60),
    (tasks.FBeta(), 43),
    (tasks.Defer([0, 0.1, 0.1]), 50),
    (tasks.CostMatrix(rng_for().random((100, 100))), 100),
]


@pytest.mark.parametrize(("task", "size"), WIDE, ids=lambda value: repr(value)[:30])
@pytest.mark.parametrize(("dtype", "distance"), [(np.float64, 1e-8), (np.float32, 1e-5)])
def test_decisions_agree_on_wide_rows(task, size, dtype, distance):
    rng, loss = rng_for(size), ConvFY(task, 8)
    scores = (rng.normal(size=(300, size)) * rng.choice([0.1, 1, 3], (300, 1))).astype(dtype)
    probabilities = loss.predict_proba(scores)
    assert_array_equal(task.decide(probabilities), loss.predict(scores))
    assert np.abs(probabilities - loss.solve(scores).mean).max() <= distance


def test_decisions_agree_under_costs_per_row():
    rng, loss = rng_for("rows"), ConvFY(None, 4)
    scores, costs = rng.normal(size=(500, 3)), rng.random((500, 3, 4)) + 1 - np.eye(3, 4)
    risks = np.einsum("rc,rcd->rd", loss.predict_proba(scores, costs=costs), costs)
    assert_array_equal(risks.argmin(axis=1), loss.predict(scores, costs=costs))


BINARY = [
    tasks.ZeroOne(),
    tasks.CostMatrix([[0, 1], [5, 0]]),
    tasks.Reject(0.2),
    tasks.Ordinal("quantile", quantile=0.3),
    tasks.TopK(1),
    tasks.Hamming(1, 3),
]


@pytest.mark.parametrize("task", BINARY, ids=repr)
@pytest.mark.parametrize("backend", ["numpy-kernel", "numpy", "jax"])
@pytest.mark.full(when=lambda case: case.backend == "jax" and case.task != tasks.Reject(0.2))
def test_rows_on_the_linear_stretch_keep_the_order_of_their_scores(task, backend):
    leads, loss = np.linspace(-8, 8, 4000), Runner(backend, task, 4)
    scores = np.c_[0 * leads, leads]
    assert (np.abs(np.diff(loss.solve(scores).mean[:, 1])) < 1e-11).sum() > 500
    assert (np.diff(loss.predict_proba(scores)[:, 1]) > 0).all()


def test_sparse_probabilities_keep_their_zeros():
    probabilities = ConvFY(entropy="squared").predict_proba([0, 0.4, -3])
    assert probabilities[1] > probabilities[0] > probabilities[2] == 0


CREDIT = tasks.CostMatrix([[0, 1], [5, 0]], classes=["good", "bad"])
COLUMNS = {"bad": [0.1, 0.3], "good": [0.9, 0.7]}
IN_ORDER = np.array([[0.9, 0.1], [0.7, 0.3]])
each_table = pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame, pa.table])


@each_table
def test_columns_are_matched_by_name(table):
    loss, named = ConvFY(CREDIT), table(COLUMNS)
    assert CREDIT.decide(named).tolist() == [0, 1]
    assert_allclose(CREDIT.loss([0, 1], named), [0.5, 0.7])
    assert_array_equal(loss.predict_proba(named), loss.predict_proba(IN_ORDER))
    assert_array_equal(loss(IN_ORDER, named), loss(IN_ORDER, IN_ORDER))
    assert_array_equal(loss.regret(IN_ORDER, named), loss.regret(IN_ORDER, IN_ORDER))
    assert_array_equal(loss.scores_for(named), loss.scores_for(IN_ORDER))
    levels = tasks.Ordinal(levels=[1, 2, 10])
    assert levels.decide(table({"1": [0.1], "10": [0.8], "2": [0.1]})).tolist() == [2]


@each_table
def test_unknown_columns_are_refused(table):
    with pytest.raises(ValueError, match=r"columns \['bad', 'fine'\], but .* \['good', 'bad'\]"):
        CREDIT.decide(table({"bad": [0.1], "fine": [0.9]}))


def test_one_named_row_and_a_table_without_names():
    assert CREDIT.decide(pd.Series({"bad": 0.1, "good": 0.9})) == 0
    assert CREDIT.decide(pd.DataFrame(IN_ORDER)).tolist() == [0, 1]
    assert CREDIT.loss([0, 0], pd.Series([0, 1], index=["a", "b"])).tolist() == [0, 5]
