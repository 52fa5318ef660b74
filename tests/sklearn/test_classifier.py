"""The linear classifier and its scorer."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.datasets import load_iris, load_wine
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_validate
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


def test_intercepts_start_at_the_prior():
    model = ConvFYClassifier(CostMatrix(COSTS)).fit(np.ones((120, 1)), Y[:120])
    assert model.n_iter_[0] == 0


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
