"""The linear classifier and its scorer."""

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.datasets import load_iris, load_wine
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from convfy import ConvFY
from convfy.sklearn import ConvFYClassifier, task_scorer
from convfy.tasks import CostMatrix, Reject

X, Y = load_iris(return_X_y=True)
NAMES = np.array(["pine", "ash", "oak"])  # not in sorted order
COSTS = np.array([[0, 1, 4], [9, 0, 1], [2, 6, 0]])


@parametrize_with_checks([ConvFYClassifier()])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("C", [0.03, 10])
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("container", [np.asarray, sparse.csc_array, pd.DataFrame])
def test_strength_0_is_logistic_regression(classes, C, fit_intercept, container):
    y, weights = np.maximum(Y, 3 - classes), np.random.default_rng(0).uniform(0, 3, len(Y))
    shared = {"C": C, "fit_intercept": fit_intercept, "tol": 1e-9}
    ours = ConvFYClassifier(strength=0, **shared).fit(container(X), y, weights)
    theirs = LogisticRegression(solver="newton-cholesky", **shared).fit(X, y, weights)
    assert_allclose(ours.coef_, theirs.coef_, atol=1e-4)
    assert_allclose(ours.decision_function(X), theirs.decision_function(X), atol=1e-4)
    assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-5)


@pytest.mark.parametrize("task", [None, Reject(0.2), CostMatrix(COSTS)], ids=repr)
@pytest.mark.parametrize("entropy", ["shannon", "squared"])
def test_the_fit_is_a_stationary_point_of_the_stated_objective(task, entropy):
    big, y = np.tile(X, (200, 1)), np.tile(Y, 200)  # several blocks
    model = ConvFYClassifier(task, strength=2, entropy=entropy, C=0.01, tol=1e-7).fit(big, y)
    grads = 200 * ConvFY(task, 2, entropy, kernels=False).grad(model.decision_function(X), Y)
    assert_allclose(0.01 * grads.T @ X + model.coef_, 0, atol=2e-3)
    assert_allclose(0.01 * grads.sum(axis=0), 0, atol=2e-4)


def test_features_in_any_unit_converge():
    features, y = load_wine(return_X_y=True)
    model = ConvFYClassifier().fit(features * np.logspace(-3, 6, 13) + 1e7, y)
    assert model.n_iter_[0] < model.max_iter
    assert model.score(features * np.logspace(-3, 6, 13) + 1e7, y) > 0.98


def test_intercepts_start_at_the_prior_and_costs_are_not_transposed():
    y = np.arange(100) < 15
    model = ConvFYClassifier(CostMatrix([[0, 1], [10, 0]])).fit(np.ones((100, 1)), y)
    assert model.n_iter_[0] == 0
    assert_allclose(model.predict_proba([[1]]), [[0.85, 0.15]])
    assert model.predict([[1]]).tolist() == [True]


def test_string_classes_follow_sorted_order_or_their_names():
    by_index = ConvFYClassifier(CostMatrix(COSTS), tol=1e-8).fit(X, Y)
    order = np.argsort(NAMES)
    table = pd.DataFrame(COSTS, NAMES, NAMES)
    for task in (
        CostMatrix(COSTS[np.ix_(order, order)]),
        CostMatrix(COSTS, NAMES),
        CostMatrix(table[["oak", "pine", "ash"]]),
    ):
        model = ConvFYClassifier(task, tol=1e-8).fit(X, NAMES[Y])
        assert model.classes_.tolist() == ["ash", "oak", "pine"]
        assert "classes=['ash', 'oak', 'pine']" in repr(model.task_)
        assert_array_equal(model.predict(X), NAMES[by_index.predict(X)])
        assert_allclose(model.predict_proba(X), by_index.predict_proba(X)[:, order], atol=1e-5)
        assert model.score(X, NAMES[Y]) == -COSTS[Y, by_index.predict(X)].mean() < 0


def test_decisions_need_not_be_classes():
    costs = np.array([[0, 3], [1, 0], [8, 1]])
    named = ConvFYClassifier(CostMatrix(costs, NAMES, ["keep", "fell"])).fit(X, NAMES[Y])
    bare = ConvFYClassifier(CostMatrix(costs)).fit(X, Y)
    assert_array_equal(named.predict(X), np.array(["keep", "fell"])[bare.predict(X)])
    assert task_scorer(named.task)(named, X, NAMES[Y]) == -costs[Y, bare.predict(X)].mean()


def test_costs_in_cents_give_the_same_model():
    euros, cents = (ConvFYClassifier(CostMatrix(COSTS * unit)).fit(X, Y) for unit in (1, 100))
    assert_allclose(cents.coef_, euros.coef_, atol=1e-8)
    assert_array_equal(cents.predict(X), euros.predict(X))


@pytest.mark.parametrize("labels", [NAMES, np.arange(3)])
def test_a_class_that_training_lacks_keeps_its_place(labels):
    task = CostMatrix(COSTS, NAMES if labels is NAMES else None)
    model = ConvFYClassifier(task).fit(X[Y != 1], labels[Y[Y != 1]])
    assert_array_equal(model.classes_, np.sort(labels))
    assert model.predict_proba(X)[:, model.classes_ == labels[1]].max() < 1e-6
    decisions = (model.predict(X)[:, None] == labels).argmax(axis=1)
    assert model.score(X, labels[Y]) == pytest.approx(-COSTS[Y, decisions].mean())
    assert model.score(X[Y != 1], labels[Y[Y != 1]]) == 0


def test_a_held_out_class_counts_as_a_mistake():
    model = ConvFYClassifier().fit(X[Y != 1], NAMES[Y[Y != 1]])
    assert model.score(X, NAMES[Y]) == pytest.approx(2 / 3)


def test_the_most_probable_class_is_the_prediction_for_zero_one_loss():
    model = ConvFYClassifier(fit_intercept=False).fit(np.eye(3), [0, 1, 2])
    model.coef_ = np.eye(3)
    probabilities = model.predict_proba([[0, 0.4, -2]])
    assert_allclose(probabilities, [[0.458152, 0.458152, 0.083697]], atol=1e-6)
    assert probabilities.argmax() == model.predict([[0, 0.4, -2]])[0] == 1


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
def test_rejection_has_a_marker_that_is_no_class(labels, given, marker):
    y = np.array(labels)[Y]
    model = ConvFYClassifier(Reject(0.1), reject_label=given)
    pipeline = make_pipeline(StandardScaler(), model).fit(X, y)
    predicted = pipeline.predict(X)
    rejected = predicted == marker
    assert 0 < rejected.sum() < 100
    expected = -np.where(rejected, 0.1, predicted != y).mean()
    assert pipeline.score(X, y) == pytest.approx(expected)
    assert task_scorer(Reject(0.1))(pipeline, X, y) == pytest.approx(expected)


def test_the_scorer_takes_other_classifiers_and_routed_weights():
    scorer, weights = task_scorer(CostMatrix(COSTS, NAMES)), np.arange(150.0)
    model = LogisticRegression(C=0.01)
    split = [(np.arange(0, 150, 2), np.arange(1, 150, 2))]
    losses = COSTS[Y[1::2], model.fit(X[::2], Y[::2]).predict(X[1::2])]
    with sklearn.config_context(enable_metadata_routing=True):
        scores = cross_validate(
            model.set_fit_request(sample_weight=False),
            X,
            NAMES[Y],
            cv=split,
            scoring=scorer.set_score_request(sample_weight=True),
            params={"sample_weight": weights},
        )
    assert scores["test_score"][0] == pytest.approx(-np.average(losses, weights=weights[1::2]))


def test_warm_start_and_the_convergence_warning():
    model = ConvFYClassifier(max_iter=2, warm_start=True)
    with pytest.warns(ConvergenceWarning, match="max_iter=2"):
        model.fit(X, Y)
    converged = model.set_params(max_iter=1000).fit(X, Y).coef_.copy()
    assert model.fit(X, Y).n_iter_[0] == 0
    assert_allclose(model.coef_, converged)


def test_other_processes_give_the_same_predictions(tmp_path):
    task = CostMatrix(COSTS, NAMES)
    searches = [
        GridSearchCV(
            ConvFYClassifier(task), {"strength": [0, 2]}, scoring=task_scorer(task), n_jobs=jobs
        ).fit(X, NAMES[Y], sample_weight=1.0 + Y)
        for jobs in (1, 2)
    ]
    assert_array_equal(*(search.cv_results_["mean_test_score"] for search in searches))
    (tmp_path / "model").write_bytes(pickle.dumps((searches[1], X)))
    code = "import pickle; m, X = pickle.load(open('model', 'rb')); print(*m.predict(X))"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert printed.split() == searches[0].predict(X).tolist()


@pytest.mark.parametrize(
    ("settings", "y", "message"),
    [
        ({"task": CostMatrix(COSTS, NAMES)}, Y, "y has 0, which is not among the cost matrix's"),
        ({"task": CostMatrix(COSTS)}, NAMES[Y // 2], "the task has 3 classes, but y has 2"),
        ({"task": CostMatrix(COSTS)}, 1 + Y // 2, r"y has 2: \[1, 2\]"),
        ({"task": Reject(0.2), "reject_label": 2}, Y, "reject_label is 2, which is one of the"),
        ({}, 0 * Y, "only one class"),
        ({"C": 0}, Y, "'C' parameter"),
        ({"entropy": "gini"}, Y, "got 'gini'"),
    ],
)
def test_bad_input_is_named(settings, y, message):
    with pytest.raises(ValueError, match=message):
        ConvFYClassifier(**settings).fit(X, y)
