"""The linear classifier on label sets, rankings, deferral and a user's own task."""

import numpy as np
import pytest
from cases import LabelRanking
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import metrics
from sklearn.datasets import load_iris, make_multilabel_classification
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier

from convfy import ConvFY
from convfy.sklearn import ConvFYClassifier, task_scorer
from convfy.tasks import NDCG, Defer, FBeta, Hamming, PrecisionAtK

X, SETS = make_multilabel_classification(120, 8, n_classes=4, random_state=0)


def test_hamming_at_strength_0_is_one_logistic_regression_for_each_label():
    ours = ConvFYClassifier(Hamming(), strength=0, tol=1e-9).fit(X, sparse.csr_array(SETS))
    theirs = OneVsRestClassifier(LogisticRegression(solver="newton-cholesky", tol=1e-9)).fit(
        X, SETS
    )
    assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-5)
    assert_array_equal(ours.predict(X), theirs.predict(X))
    assert task_scorer(Hamming())(theirs, X, SETS) == -metrics.hamming_loss(SETS, ours.predict(X))


@pytest.mark.parametrize(
    ("task", "y"),
    [
        (Hamming(1, 3), SETS[:, :2]),
        (PrecisionAtK(2), SETS),
        (FBeta(), SETS),
        (NDCG(3), SETS * np.arange(1, 5)),
        (LabelRanking(), np.argsort(np.argsort(X[:, :3]))),
    ],
    ids=lambda value: type(value).__name__,
)
def test_the_fit_is_stationary_and_beats_the_constant_model(task, y):
    model = ConvFYClassifier(task, C=0.1, tol=1e-7).fit(X, y)
    grads = ConvFY(model.task_, kernels=False).grad(model.decision_function(X), y)
    assert_allclose(0.1 * grads.T @ X + model.coef_, 0, atol=1e-3)
    assert model.score(X, y) == pytest.approx(-task.loss(model.predict(X), y).mean())
    assert model.score(X, y) == task_scorer(task)(model, X, y)
    constant = ConvFYClassifier(task).fit(0 * X, y)
    assert constant.n_iter_[0] == 0
    assert model.score(X, y) > constant.score(X, y)


def test_f_beta_takes_its_cap_from_training_and_gives_label_probabilities():
    few = SETS.sum(axis=1) <= 2
    model = ConvFYClassifier(FBeta(zero_division=0)).fit(0 * X[few], SETS[few])
    assert model.task_.max_labels == 2
    assert_allclose(model.predict_proba(0 * X[:1])[0], SETS[few].mean(axis=0))
    f1 = metrics.f1_score(SETS, model.predict(X), average="samples", zero_division=0)
    assert model.score(X, SETS) == pytest.approx(f1 - 1)


def test_deferral_goes_to_the_expert_where_the_model_is_unsure():
    iris = load_iris()
    features, names = iris.data[:, :2], iris.target_names[iris.target]
    y = np.c_[names, np.full(150, "setosa"), names]
    task = Defer([0, 0.15])
    model = ConvFYClassifier(task, C=100).fit(features, y)
    predicted = model.predict(features)
    assert (predicted == "expert 1")[50:].mean() > 0.5 > (predicted == "expert 1")[:50].mean()
    answers = np.select([predicted == "expert 0", predicted == "expert 1"], y[:, 1:].T, predicted)
    expected = np.mean((answers != names) + 0.15 * (predicted == "expert 1"))
    assert (
        model.score(features, y)
        == task_scorer(task)(model, features, y)
        == pytest.approx(-expected)
    )
    assert_allclose(model.predict_proba(features).mean(axis=0), [1 / 3] * 4 + [1], atol=1e-3)
