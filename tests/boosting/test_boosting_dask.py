"""The boosters on two Dask workers."""

import dask.array
import dask.dataframe
import distributed
import numpy as np
import pandas as pd
import pytest
from boosting_cases import TASK, X, Y, each_library, table
from lightgbm import DaskLGBMClassifier
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from xgboost.dask import DaskXGBClassifier

from convfy import lightgbm, xgboost
from convfy.metrics import Coverage
from convfy.sklearn import CostColumns, DecisionClassifier
from convfy.tasks import TopK

pytestmark = pytest.mark.filterwarnings(
    "ignore"
)  # Dask and the libraries talk of ports and threads

COARSE = X.round().clip(-1, 1)  # so that every worker finds the same bins
LOCAL, LABELS = np.r_[COARSE[::2], COARSE[1::2]], np.r_[Y[::2], Y[1::2]]


@pytest.fixture(scope="module")
def client():
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.Client(n_workers=2, **options) as client:
        yield client


def on_both_workers(client, convert=np.asarray):
    halves = [convert(half) for half in np.split(LOCAL, 2)]
    parts = [
        client.scatter([half], workers=[worker], hash=False)[0]
        for half, worker in zip(halves, client.nthreads(), strict=True)
    ]
    return dask.array.concatenate(
        [dask.array.from_delayed(part, (300, 6), meta=halves[0][:0]) for part in parts]
    )


def assert_same_model(model, features, weights=None):
    spread = clone(model).fit(features, LABELS, weights)
    single = model.fit(LOCAL, LABELS, weights)
    assert spread.n_iter_ == single.n_iter_
    assert_array_equal(spread.predict(features), spread.predict(LOCAL))
    assert_allclose(spread.predict_proba(LOCAL), single.predict_proba(LOCAL), atol=1e-4)


@each_library
def test_two_workers_give_the_model_of_one_process(module, client):
    # Shallow trees: near the least size of a leaf, workers count rows in their own way.
    model = module.BoostedClassifier(TASK, n_estimators=5, max_depth=2)
    assert_same_model(model, on_both_workers(client), 1.0 + LABELS)


@each_library
def test_workers_share_one_unit_of_weight(module, client):
    weights = np.repeat([0.25, 1.75], 300)
    model = module.BoostedClassifier(TASK, n_estimators=5, max_depth=1)
    spread = clone(model).fit(on_both_workers(client), LABELS, weights / 2**24)
    expected = model.fit(LOCAL, LABELS, weights).predict_proba(LOCAL)
    assert_allclose(spread.predict_proba(LOCAL), expected, atol=1e-4)


def test_aliases_reach_the_workers(client):
    aliases = {"num_round": 4, "eta": 0.5, "max_leaves": 3, "l2_regularization": 9}
    model = lightgbm.BoostedClassifier(TASK, **aliases).fit(on_both_workers(client), LABELS)
    trees = model.booster_.dump_model()["tree_info"]
    assert model.n_iter_ == 4
    assert [(tree["num_leaves"], tree["shrinkage"]) for tree in trees] == [(3, 0.5)] * 12
    assert model.booster_.params["lambda_l2"] == 9


def test_xgboost_reads_the_zeros_of_sparse_blocks(client):
    model = xgboost.BoostedClassifier(TASK, n_estimators=5, max_depth=2)
    assert_same_model(model, on_both_workers(client, sparse.csr_matrix))


@each_library
def test_a_frame_with_text_whose_parts_each_lack_a_class(module, client):
    frame, y = table()
    order = np.argsort(y, kind="stable")
    frame, y = frame.iloc[order, :2].reset_index(drop=True), y[order]
    rows = dask.dataframe.from_pandas(frame, npartitions=2)
    model = module.BoostedClassifier(n_estimators=40).fit(rows, dask.array.from_array(y, 350))
    assert model.score(frame, y) > 0.9
    assert_array_equal(model.predict(rows), model.predict(frame))
    booster = model.booster_
    assert (booster.feature_name() if module is lightgbm else booster.feature_names)[1] == "size"


FRAME = pd.DataFrame(LOCAL, columns=list("abcdef")).assign(amount=np.arange(600) % 3 * 40.0 + 5)
IS_FRAUD = np.where(LABELS == 2, "fraud", "ok")


def lazy_frame():
    """Return `FRAME` in three parts, of which the first is empty."""
    parts = [FRAME.iloc[:0], FRAME.iloc[:300], FRAME.iloc[300:]]
    return dask.dataframe.from_delayed(list(map(dask.delayed, parts)), meta=FRAME)


@each_library
@pytest.mark.parametrize("strength", [0, 2])
@pytest.mark.each_value
def test_cost_columns_give_the_model_of_one_process(module, strength, client):
    costs = CostColumns(10, "amount", pos_label="fraud", are_features=False)
    model = module.BoostedClassifier(costs, strength=strength, n_estimators=5, max_depth=1)
    rows = dask.dataframe.from_pandas(FRAME, npartitions=2)
    spread, single = clone(model).fit(rows, IS_FRAUD), model.fit(FRAME, IS_FRAUD)
    assert spread.n_features_in_ == 6
    assert_allclose(spread.predict_proba(lazy_frame()), single.predict_proba(FRAME), atol=1e-4)
    assert spread.score(rows, IS_FRAUD) == pytest.approx(single.score(FRAME, IS_FRAUD))


def test_an_array_of_costs_follows_its_rows(client, monkeypatch):
    costs = np.random.default_rng(0).random((600, 3, 3)) * (1 - np.eye(3))
    model = xgboost.BoostedClassifier(strength=1, n_estimators=3, max_depth=2)
    spread = clone(model).fit(on_both_workers(client), LABELS, costs=costs)
    decisions = spread.predict(on_both_workers(client), dask.array.from_array(costs, 250))
    assert_array_equal(decisions, model.fit(LOCAL, LABELS, costs=costs).predict(LOCAL, costs))
    monkeypatch.setattr("convfy._estimators.boosting.objective._MAX_SHARED_ROWS", 599)
    with pytest.raises(ValueError, match="at most 599 rows"):
        model.fit(on_both_workers(client), LABELS, costs=costs)


@pytest.mark.parametrize("is_frame", [False, True])
@pytest.mark.parametrize("goal", [TopK(2), Coverage(0.7)], ids=["task", "budget"])
@pytest.mark.parametrize(
    "inner", [DaskLGBMClassifier, DaskXGBClassifier, lightgbm.BoostedClassifier]
)
@pytest.mark.each_value
def test_a_decision_classifier_fits_and_predicts_on_the_cluster(inner, goal, is_frame, client):
    local = FRAME if is_frame else LOCAL
    rows = dask.dataframe.from_pandas(FRAME, npartitions=2) if is_frame else on_both_workers(client)
    model = DecisionClassifier(inner(n_estimators=5, learning_rate=0.5), goal, cv=2)
    model.fit(rows, dask.array.from_array(LABELS, 300), np.ones(600))
    decisions, probabilities = model.predict(rows), model.predict_proba(rows)
    assert isinstance(decisions, dask.array.Array)
    assert isinstance(probabilities, dask.array.Array)
    assert_array_equal(decisions, model.predict(local))
    assert_allclose(probabilities, model.predict_proba(local))
    assert model.score(rows, LABELS) == model.score(local, LABELS)
    assert (probabilities.compute().argmax(axis=1) == LABELS).mean() > 0.5
    if isinstance(goal, Coverage):
        assert np.mean(decisions.compute() >= 0) == pytest.approx(0.7, abs=0.08)


def test_a_decision_classifier_takes_text_labels(client):
    names = np.array(list("abcdefgh"), object)[LABELS]
    rows = dask.dataframe.from_pandas(FRAME.assign(y=names), npartitions=2)
    model = DecisionClassifier(lightgbm.BoostedClassifier(n_estimators=5, learning_rate=0.5), cv=2)
    model.fit(rows.drop(columns="y"), rows.y)
    assert (model.predict(FRAME) == names).mean() > 0.5
