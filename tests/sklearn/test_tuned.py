"""The linear classifier that tunes itself."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, KFold, LeaveOneGroupOut, cross_val_predict
from sklearn.utils.estimator_checks import parametrize_with_checks

from convfy._estimators.tuning import make_folds
from convfy.blending import blend_weights
from convfy.sklearn import ConvFYClassifier, ConvFYClassifierCV, task_scorer
from convfy.tasks import CostMatrix, Ordinal, Reject, TopK

X, Y = load_iris(return_X_y=True)  # sorted by class
TASK = CostMatrix([[0, 1, 4], [9, 0, 1], [2, 6, 0]])


@parametrize_with_checks([ConvFYClassifierCV(Cs=[0.1, 10], strengths=[0, 1], cv=3, tol=1e-10)])
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.full(when=lambda case: "check_estimator_sparse_matrix" in repr(case.check))
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_it_finds_what_a_grid_search_finds(capsys):
    groups, Cs, strengths = np.arange(150) % 3, [0.01, 0.3, 10], [0, 1, 4]
    model = ConvFYClassifierCV(TASK, Cs=Cs, cv=LeaveOneGroupOut(), tol=1e-7, verbose=True)
    model.fit(X[:, :2], Y, groups=groups)
    assert "9/9" in capsys.readouterr().err
    search = GridSearchCV(
        ConvFYClassifier(TASK, tol=1e-7),
        {"C": Cs, "strength": strengths},
        scoring=task_scorer(TASK),
        cv=LeaveOneGroupOut(),
    ).fit(X[:, :2], Y, groups=groups)
    assert_allclose(model.losses_.mean(axis=0).T.ravel(), -search.cv_results_["mean_test_score"])
    assert search.best_params_ == {"C": model.C_, "strength": model.strength_}


def test_the_model_is_the_weighted_average_of_separate_fits():
    weights, Cs, strengths = 1.0 + np.arange(150) % 2, [1], [0, 4]
    folds = KFold(3, shuffle=True, random_state=0)
    model = ConvFYClassifierCV(TASK, strengths=strengths, Cs=Cs, cv=folds, tol=1e-8)
    model.fit(X[:, :2], Y, weights)
    members = [ConvFYClassifier(TASK, strength=s, C=C, tol=1e-8) for s in strengths for C in Cs]
    predicted = [
        cross_val_predict(member, X[:, :2], Y, cv=folds, params={"sample_weight": weights})
        for member in members
    ]
    shares = blend_weights([TASK.loss(decisions, Y) for decisions in predicted], weights)
    assert_allclose(model.weights_.ravel(), shares)
    assert 0 < model.loss_.strength < 4
    assert model.loss_.strength == pytest.approx(shares @ [0, 4])
    scores = [member.fit(X[:, :2], Y, weights).decision_function(X[:, :2]) for member in members]
    assert_allclose(model.decision_function(X[:, :2]), np.tensordot(shares, scores, 1), atol=1e-4)


def test_a_grid_that_reaches_further_down_changes_nothing():
    task, rows = Reject(0.2), np.random.default_rng(0).permutation(150)[:60]
    short, long = (
        ConvFYClassifierCV(task, Cs=np.logspace(least, 2, 3 - least), tol=1e-7).fit(
            X[rows, :2], Y[rows]
        )
        for least in (-3, -12)
    )
    assert_allclose(short.predict_proba(X[:, :2]), long.predict_proba(X[:, :2]), atol=1e-5)
    assert (long.predict(X[:, :2]) != -1).mean() > 0.3


def test_a_path_ends_once_it_overfits_but_not_before_a_small_feature_counts():
    rng = np.random.default_rng(0)
    noise, signal = rng.normal(size=(120, 20)), rng.normal(size=120)
    y = signal + rng.normal(size=120) / 4 > 0
    plain = ConvFYClassifierCV().fit(np.c_[noise, signal + rng.normal(size=120)], y)
    assert np.isnan(plain.losses_[..., -1]).all()
    assert not plain.weights_[np.isnan(plain.losses_[0])].any()
    hidden = ConvFYClassifierCV(Cs=np.logspace(-4, 8, 13)).fit(np.c_[noise, signal / 1000], y)
    assert np.nanmin(hidden.losses_.mean(axis=0)) < 0.25


def test_default_folds_are_shuffled_seeded_and_take_rare_classes():
    y = np.r_[Y[:-3], 3, 4, 4]
    one, two = (ConvFYClassifierCV(Cs=3, n_jobs=jobs).fit(X, y) for jobs in (1, 2))
    assert_array_equal(one.losses_, two.losses_)
    assert np.nanmin(one.losses_.mean(axis=0)) < 0.1
    assert one.predict_proba(X).shape == (150, 5)


def test_default_folds_keep_groups_together():
    groups = np.arange(150) // 7
    for train, test in make_folds(5, X, Y, Y, groups, 0):
        assert not set(groups[train]) & set(groups[test])


@pytest.mark.parametrize(("task", "top"), [(Ordinal(), 8), (Ordinal("squared"), 64)])
def test_the_ordinal_grid_reaches_the_spread(task, top):
    model = ConvFYClassifierCV(task, Cs=[1], cv=2).fit(X, 3 * Y + np.arange(150) % 3)
    assert model.strengths_.tolist() == [0, 1, 4, top]


def blobs_with_wrong_labels(rows, seed):
    """Return features, true labels, and labels of which 35% went to the next class."""
    rng = np.random.default_rng(seed)
    centres, labels = np.random.default_rng(0).normal(size=(6, 40)) / 2, rng.integers(6, size=rows)
    wrong = np.where(rng.random(rows) < 0.35, (labels + 1) % 6, labels)
    return centres[labels] + rng.normal(size=(rows, 40)), labels, wrong


def test_the_default_climbs_where_labels_are_wrong_and_given_strengths_stay():
    (features, _, wrong), (new, labels, _) = (blobs_with_wrong_labels(1500, it) for it in (1, 2))
    ours, plain = (
        ConvFYClassifierCV(cv=3, strengths=it).fit(features, wrong) for it in (None, [0])
    )
    assert ours.strengths_[:4].tolist() == [0, 1, 4, 16]
    assert plain.strengths_.tolist() == [0]
    assert 1 - ours.score(new, labels) < 0.8 * (1 - plain.score(new, labels))
    # Beside the even steps, only the neighbours of the best one are tried.
    tried = np.flatnonzero(np.isfinite(plain.losses_[0, 0]))
    assert np.diff(tried[tried % 2 == 1]).tolist() == [2]


@pytest.mark.parametrize("task", [None, Reject(0.3), TopK(2), Ordinal()], ids=str)
def test_calibration_lowers_the_log_loss_and_changes_no_decision(task):
    (features, labels, _), (new, truth, _) = (blobs_with_wrong_labels(900, it) for it in (1, 2))
    model = ConvFYClassifierCV(task, strengths=[16], Cs=[0.003], cv=3).fit(features[:, :6], labels)
    calibrated, decisions = model.predict_proba(new[:, :6]), model.predict(new[:, :6])
    assert_array_equal(model.decisions_[model.task_.decide(calibrated)], decisions)
    model.calibration_ = None
    assert_array_equal(model.predict(new[:, :6]), decisions)
    assert log_loss(truth, calibrated) < log_loss(truth, model.predict_proba(new[:, :6]))


def test_nearly_separable_classes_converge_in_few_iterations():
    rng = np.random.default_rng(0)
    features = rng.standard_t(2, size=(3000, 6)) @ rng.normal(size=(6, 6))
    labels = (features @ rng.normal(size=(6, 5)) + rng.gumbel(size=(3000, 5)) / 20).argmax(1)
    model = ConvFYClassifier(strength=0, C=100, tol=1e-8).fit(features, labels)
    exact = LogisticRegression(C=100, solver="newton-cholesky", tol=1e-10).fit(features, labels)
    assert_allclose(model.predict_proba(features), exact.predict_proba(features), atol=1e-4)
    assert model.n_iter_[0] < 150
