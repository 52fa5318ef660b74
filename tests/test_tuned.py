"""The linear classifier that tunes itself."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_iris
from sklearn.model_selection import GridSearchCV, LeaveOneGroupOut
from sklearn.utils.estimator_checks import parametrize_with_checks

from convfy.sklearn import ConvFYClassifier, ConvFYClassifierCV, task_scorer
from convfy.sklearn.folds import make_folds
from convfy.tasks import CostMatrix, Ordinal

X, Y = load_iris(return_X_y=True)  # sorted by class
TASK = CostMatrix([[0, 1, 4], [9, 0, 1], [2, 6, 0]])


@parametrize_with_checks([ConvFYClassifierCV(Cs=[0.1, 10], strengths=[0, 1], cv=3, tol=1e-10)])
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_it_finds_what_a_grid_search_finds(capsys):
    groups, Cs, strengths = np.arange(150) % 3, [0.01, 0.3, 10], [0, 1, 4]
    model = ConvFYClassifierCV(TASK, Cs=Cs, cv=LeaveOneGroupOut(), tol=1e-7, verbose=True)
    model.fit(X[:, :2], Y, groups=groups)
    assert capsys.readouterr().out.count("strength") == 9
    search = GridSearchCV(
        ConvFYClassifier(TASK, tol=1e-7),
        {"C": Cs, "strength": strengths},
        scoring=task_scorer(TASK),
        cv=LeaveOneGroupOut(),
    ).fit(X[:, :2], Y, groups=groups)
    assert_allclose(model.losses_.mean(axis=0).T.ravel(), -search.cv_results_["mean_test_score"])
    assert search.best_params_ == {"C": model.C_, "strength": model.strength_}
    assert_allclose(model.coef_, search.best_estimator_.coef_)


def test_default_folds_are_shuffled_seeded_and_take_rare_classes():
    y = np.r_[Y[:-3], 3, 4, 4]
    one, two = (ConvFYClassifierCV(Cs=3, n_jobs=jobs).fit(X, y) for jobs in (1, 2))
    assert_array_equal(one.losses_, two.losses_)
    assert one.losses_.mean(axis=0).min() < 0.1
    assert one.predict_proba(X).shape == (150, 5)


def test_default_folds_keep_groups_together():
    groups = np.arange(150) // 7
    for train, test in make_folds(5, X, Y, Y, groups, 0):
        assert not set(groups[train]) & set(groups[test])


@pytest.mark.parametrize(("task", "top"), [(Ordinal(), 8), (Ordinal("squared"), 64)])
def test_the_ordinal_grid_reaches_the_spread(task, top):
    model = ConvFYClassifierCV(task, Cs=[1], cv=2).fit(X, 3 * Y + np.arange(150) % 3)
    assert model.strengths_.tolist() == [0, 1, 4, top]
