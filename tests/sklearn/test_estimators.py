"""What the linear model and both boosters do alike with labels, costs and weights."""

import pickle
import subprocess
import sys
from functools import partial

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_iris
from sklearn.model_selection import GridSearchCV, KFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from convfy import lightgbm, xgboost
from convfy.sklearn import ConvFYClassifier, ConvFYClassifierCV, task_scorer
from convfy.tasks import CostMatrix, Ordinal, Reject, TopK

X, Y = load_iris(return_X_y=True)
NAMES = np.array(["pine", "ash", "oak"])  # not in sorted order
COSTS = np.array([[0, 1, 4], [9, 0, 1], [2, 6, 0]])
FEW_TREES = {"n_estimators": 15, "max_depth": 2, "learning_rate": 0.2, "n_jobs": 1, "strength": 1}
MODELS = {
    "linear": partial(ConvFYClassifier, strength=1, tol=1e-8),
    "tuned": partial(ConvFYClassifierCV, Cs=[1], strengths=[1], cv=2, tol=1e-8),
    "lightgbm": partial(lightgbm.BoostedClassifier, **FEW_TREES),
    "xgboost": partial(xgboost.BoostedClassifier, **FEW_TREES),
    "tuned-trees": partial(
        lightgbm.BoostedClassifierCV,
        strength=1,
        param_grid={"max_depth": [2, 3], "learning_rate": [0.2]},
        n_estimators=15,
        n_jobs=1,
    ),
}


@pytest.fixture(params=MODELS)
def make(request):
    return MODELS[request.param]


def test_without_a_usable_feature_the_model_is_the_prior_and_costs_are_not_transposed(make):
    model = make(CostMatrix([[0, 1], [10, 0]])).fit(np.ones((100, 1)), np.arange(100) < 15)
    assert_allclose(model.predict_proba([[1]]), [[0.85, 0.15]], atol=1e-6)
    assert model.predict([[1]]).tolist() == [True]


def test_a_column_of_dates_is_named(make):
    with pytest.raises(TypeError, match="column 'day' has type datetime"):
        make().fit(pd.DataFrame({"size": X[:, 0], "day": pd.date_range("2020", periods=150)}), Y)


def test_weights_count(make):
    weights = np.array([1, 2, 5])[Y]
    model = make().fit(np.c_[np.arange(150) % 2], Y, weights)
    assert_allclose(model.predict_proba([[0], [1]]), [[1 / 8, 2 / 8, 5 / 8]] * 2, atol=1e-5)


def test_string_classes_follow_sorted_order_or_their_names(make):
    by_index, order = make(CostMatrix(COSTS)).fit(X, Y), np.argsort(NAMES)
    for task in (
        CostMatrix(COSTS[np.ix_(order, order)]),
        CostMatrix(COSTS, NAMES),
        CostMatrix(pd.DataFrame(COSTS, NAMES, NAMES)[["oak", "pine", "ash"]]),
    ):
        model = make(task).fit(X, NAMES[Y])
        assert model.classes_.tolist() == ["ash", "oak", "pine"]
        assert "classes=['ash', 'oak', 'pine']" in repr(model.task_)
        assert_array_equal(model.predict(X), NAMES[by_index.predict(X)])
        assert_allclose(model.predict_proba(X), by_index.predict_proba(X)[:, order], atol=1e-5)
        assert model.score(X, NAMES[Y]) == -COSTS[Y, by_index.predict(X)].mean() < 0


def test_decisions_need_not_be_classes(make):
    costs = np.array([[0, 3], [1, 0], [8, 1]])
    named = make(CostMatrix(costs, NAMES, ["keep", "fell"])).fit(X, NAMES[Y])
    bare = make(CostMatrix(costs)).fit(X, Y)
    assert_array_equal(named.predict(X), np.array(["keep", "fell"])[bare.predict(X)])
    assert task_scorer(named.task)(named, X, NAMES[Y]) == -costs[Y, bare.predict(X)].mean()


def test_costs_in_cents_give_the_same_model(make):
    euros, cents = (make(CostMatrix(COSTS * unit)).fit(X, Y) for unit in (1, 100))
    assert_allclose(cents.decision_function(X), euros.decision_function(X), atol=1e-5)
    assert_array_equal(cents.predict(X), euros.predict(X))


@pytest.mark.parametrize("labels", [NAMES, np.arange(3)])
def test_a_class_that_training_lacks_keeps_its_place(make, labels):
    task = CostMatrix(COSTS, NAMES if labels is NAMES else None)
    model = make(task).fit(X[Y != 1], labels[Y[Y != 1]])
    assert_array_equal(model.classes_, np.sort(labels))
    assert model.predict_proba(X)[:, model.classes_ == labels[1]].max() < 1e-6
    decisions = (model.predict(X)[:, None] == labels).argmax(axis=1)
    assert model.score(X, labels[Y]) == pytest.approx(-COSTS[Y, decisions].mean())
    assert model.score(X[Y != 1], labels[Y[Y != 1]]) == 0


def test_nullable_labels_come_back_as_they_were(make):
    assert make().fit(X, pd.Series(Y, dtype="Int64")).predict(X).dtype == np.int64


def test_a_held_out_class_counts_as_a_mistake(make):
    model = make().fit(X[Y != 1], NAMES[Y[Y != 1]])
    assert model.score(X, NAMES[Y]) == pytest.approx(2 / 3)


@pytest.mark.parametrize("levels", [["low", "medium", "high"], ["low", "high"]])
def test_ordinal_levels_keep_their_order_and_columns_stay_sorted(make, levels):
    ranks = np.minimum(Y, len(levels) - 1)
    y, by_index = np.array(levels)[ranks], make(Ordinal()).fit(X, ranks)
    for task, target in (
        (Ordinal(levels=levels), y),
        (Ordinal(), pd.Series(pd.Categorical(y, levels, ordered=True))),
    ):
        model = make(task).fit(X, target)
        assert model.classes_.tolist() == sorted(levels)
        assert_array_equal(model.predict(X), np.array(levels)[by_index.predict(X)])
        assert_allclose(model.predict_proba(X), by_index.predict_proba(X)[:, np.argsort(levels)])
        assert task_scorer(task)(model, X, target) == model.score(X, y) == by_index.score(X, ranks)
        scores = by_index.decision_function(X)
        assert_allclose(
            model.decision_function(X),
            -scores if scores.ndim == 1 else scores[:, np.argsort(levels)],
        )
    with pytest.raises(ValueError, match=r"the order of .* is unknown"):
        make(Ordinal()).fit(X, y)


def test_numeric_levels_keep_their_distances(make):
    y = np.array([0.5, 1, 10])[Y]
    model = make(Ordinal("squared")).fit(X, y)
    assert model.task_.levels == (0.5, 1, 10)
    assert model.score(X, y + 1) == pytest.approx(-np.mean((model.predict(X) - y - 1) ** 2))
    assert make(Ordinal(levels=[0.5, 1, 2, 10])).fit(X, y).predict_proba(X)[:, 2].max() < 1e-6


def test_top_k_predicts_names_best_first(make):
    model = make(TopK(2)).fit(X, NAMES[Y])
    assert_array_equal(
        model.predict(X), model.classes_[np.argsort(-model.decision_function(X))[:, :2]]
    )
    assert model.score(X, NAMES[Y]) == -(model.predict(X) != NAMES[Y, None]).all(axis=1).mean()


def test_the_most_probable_class_is_the_prediction_for_zero_one_loss(make, monkeypatch):
    model = make().fit(X, Y)
    monkeypatch.setattr(model, "_outputs", np.array)
    model.calibration_ = None  # the tuner's is tested on its own
    probabilities = model.predict_proba([[0, 0.4, -2], [2, 0, 0]])
    expected = [[0.458152, 0.458152, 0.083697], [0.576117, 0.211942, 0.211942]]
    assert_allclose(probabilities, expected, atol=1e-6)
    assert probabilities[0].argmax() == model.predict([[0, 0.4, -2]])[0] == 1


@pytest.mark.parametrize(
    ("labels", "given", "marker"),
    [
        (NAMES, None, "reject"),
        (["accept", "reject", "maybe"], None, "<reject>"),
        (np.array([0, 1, 2], np.uint8), None, -1),
        ([-1, 0, 1], None, -2),
        ([0, 1, 2], "unsure", "unsure"),
    ],
)
def test_rejection_has_a_marker_that_is_no_class(make, labels, given, marker):
    y = np.array(labels)[Y]
    pipeline = make_pipeline(StandardScaler(), make(Reject(0.15), reject_label=given)).fit(X, y)
    predicted = pipeline.predict(X)
    rejected = predicted == marker
    assert 0 < rejected.sum() < 150
    expected = -np.where(rejected, 0.15, predicted != y).mean()
    assert pipeline.score(X, y) == pytest.approx(expected)
    assert task_scorer(Reject(0.15))(pipeline, X, y) == pytest.approx(expected)


def test_the_same_costs_in_every_row_are_a_cost_matrix(make):
    costs, task = np.tile(100 * COSTS, (150, 1, 1)), CostMatrix(1 - np.eye(3), NAMES)
    by_row, once = (
        make(task).fit(X, NAMES[Y], costs=costs),
        make(CostMatrix(COSTS, NAMES)).fit(X, NAMES[Y]),
    )
    once.calibration_ = None  # the tuner has none with costs per row
    assert_allclose(by_row.predict_proba(X, costs), once.predict_proba(X), atol=1e-5)
    assert by_row.score(X, NAMES[Y], costs=costs) == pytest.approx(100 * once.score(X, NAMES[Y]))
    with pytest.raises(ValueError, match="needs costs="):
        by_row.predict(X)
    with pytest.raises(ValueError, match="takes no costs="):
        once.predict(X, costs)


def test_costs_follow_their_rows_through_shuffled_folds(make):
    costs = COSTS * np.random.default_rng(0).lognormal(size=(150, 3, 1))
    folds = KFold(2, shuffle=True, random_state=0)
    expected = []
    for train, test in folds.split(X):
        model = make().fit(X[train, :2], Y[train], costs=costs[train])
        expected.append(-costs[test, Y[test], model.predict(X[test, :2], costs[test])].mean())
    with sklearn.config_context(enable_metadata_routing=True):
        for scoring in (None, task_scorer()):
            pipeline = make_pipeline("passthrough", make())
            scores = cross_validate(
                pipeline, X[:, :2], Y, cv=folds, scoring=scoring, params={"costs": costs}
            )
            assert_allclose(scores["test_score"], expected)


def test_other_processes_give_the_same_predictions(tmp_path):
    task, searches = CostMatrix(COSTS, NAMES), []
    for name in ("linear", "lightgbm", "xgboost"):
        one, two = (
            GridSearchCV(
                MODELS[name](task), {"strength": [0, 2]}, scoring=task_scorer(task), n_jobs=jobs
            ).fit(X, NAMES[Y], sample_weight=1.0 + Y)
            for jobs in (1, 2)
        )
        assert_array_equal(one.cv_results_["mean_test_score"], two.cv_results_["mean_test_score"])
        searches.append(two)
    (tmp_path / "ms").write_bytes(pickle.dumps((searches, X)))
    code = "import pickle\nms, X = pickle.load(open('ms', 'rb'))\nfor m in ms: print(*m.predict(X))"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert printed.split() == [name for search in searches for name in search.predict(X)]


@pytest.mark.parametrize(
    ("settings", "y", "message"),
    [
        ({"task": CostMatrix(COSTS, NAMES)}, Y, "y has 0, which is not among the task's classes"),
        ({"task": CostMatrix(COSTS)}, NAMES[Y // 2], "the task has 3 classes, but y has 2"),
        ({"task": CostMatrix(COSTS)}, 1 + Y // 2, r"y has 2: \[1, 2\]"),
        (
            {"task": Ordinal(levels=["ash", "oak"])},
            NAMES[Y],
            "y has 'pine', which is not among the levels",
        ),
        ({"task": Reject(0.2), "reject_label": 2}, Y, "reject_label is 2, which is one of the"),
        ({}, 0 * Y, "only one class"),
        ({}, np.array(["a", None, "b"])[Y], "y has a missing value in row 50"),
        ({"entropy": "gini"}, Y, "got 'gini'"),
    ],
)
def test_bad_input_is_named(make, settings, y, message):
    with pytest.raises(ValueError, match=message):
        make(**settings).fit(X, y)
