"""`task_scorer` in scikit-learn's tools, and the private names that this rests on."""

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import make_classification
from sklearn.ensemble import BaggingClassifier, HistGradientBoostingClassifier, VotingClassifier
from sklearn.feature_selection import RFE, RFECV, SequentialFeatureSelector
from sklearn.inspection import permutation_importance
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV, RidgeClassifierCV
from sklearn.metrics import make_scorer
from sklearn.model_selection import (
    GridSearchCV,
    KFold,
    TunedThresholdClassifierCV,
    cross_val_score,
    learning_curve,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from convfy.sklearn import ConvFYClassifier, task_scorer
from convfy.tasks import CostMatrix

X, Y = make_classification(240, 4, flip_y=0.2, random_state=0)
COSTS = np.array([[0, 1], [5, 0]])
ROW_COSTS = COSTS * np.random.default_rng(0).lognormal(size=(240, 2, 1))
NAMES = np.array(["good", "bad"])  # not in sorted order
FOLDS = KFold(2, shuffle=True, random_state=0)


def search(model, name="C"):
    return GridSearchCV(model, {name: [1e-4, 1]}, scoring=task_scorer(), cv=FOLDS)


@pytest.mark.parametrize(
    "model",
    [
        search(make_pipeline(StandardScaler(), ConvFYClassifier()), "convfyclassifier__C"),
        make_pipeline(StandardScaler(), search(ConvFYClassifier())),
        make_pipeline(StandardScaler(), RFE(ConvFYClassifier(), n_features_to_select=4)),
    ],
    ids=["pipeline in a search", "search in a pipeline", "selection in a pipeline"],
)
def test_routed_costs_reach_the_model_inside_a_search(model):
    expected = []
    for train, test in FOLDS.split(X):
        scaled = StandardScaler().fit(X[train]).transform(X)
        best = ConvFYClassifier(C=1).fit(scaled[train], Y[train], costs=ROW_COSTS[train])
        decisions = best.predict(scaled[test], ROW_COSTS[test])
        expected.append(-ROW_COSTS[test, Y[test], decisions].mean())
    with sklearn.config_context(enable_metadata_routing=True):
        scores = cross_val_score(
            model, X, Y, cv=FOLDS, scoring=task_scorer(), params={"costs": ROW_COSTS}
        )
    assert_allclose(scores, expected)


@pytest.mark.parametrize("model", [LogisticRegression(), ConvFYClassifier()], ids=repr)
def test_a_threshold_is_tuned_as_with_a_scorer_written_by_hand(model):
    by_hand = make_scorer(lambda y, said: -COSTS[1 * (y == "bad"), 1 * (said == "bad")].mean())
    ours, theirs = (
        TunedThresholdClassifierCV(model, scoring=scorer, cv=FOLDS).fit(X, NAMES[Y])
        for scorer in (task_scorer(CostMatrix(COSTS, NAMES)), by_hand)
    )
    assert ours.best_threshold_ == theirs.best_threshold_ > 0.6
    assert ours.best_score_ == pytest.approx(theirs.best_score_)
    assert (ours.predict(X) == theirs.predict(X)).all()


def test_a_threshold_is_tuned_for_routed_costs():
    with sklearn.config_context(enable_metadata_routing=True):
        by_hand = make_scorer(lambda y, said, costs: -costs[np.arange(len(y)), y, said].mean())
        ours, theirs = (
            TunedThresholdClassifierCV(LogisticRegression(), scoring=scorer, cv=FOLDS)
            .fit(X, Y, costs=ROW_COSTS)
            .best_threshold_
            for scorer in (task_scorer(), by_hand.set_score_request(costs=True))
        )
    assert ours == theirs < 0.4


MODEL = LogisticRegression()
TOOLS = {
    "LogisticRegressionCV": lambda scoring, *data: (
        LogisticRegressionCV(Cs=2, cv=2, scoring=scoring).fit(*data).coef_
    ),
    "RidgeClassifierCV": lambda scoring, *data: (
        RidgeClassifierCV(scoring=scoring).fit(*data).best_score_
    ),
    "HistGradientBoostingClassifier": lambda scoring, *data: (
        HistGradientBoostingClassifier(
            max_iter=3, early_stopping=True, scoring=scoring, random_state=0
        )
        .fit(*data)
        .validation_score_
    ),
    "RFECV": lambda scoring, *data: (
        RFECV(MODEL, cv=2, scoring=scoring).fit(*data).cv_results_["mean_test_score"]
    ),
    "SequentialFeatureSelector": lambda scoring, *data: (
        SequentialFeatureSelector(MODEL, cv=2, scoring=scoring).fit(*data).support_
    ),
    "permutation_importance": lambda scoring, *data: (
        permutation_importance(
            clone(MODEL).fit(*data), *data, scoring={"cost": scoring}, n_repeats=1, random_state=0
        )["cost"].importances
    ),
    "learning_curve": lambda scoring, *data: learning_curve(
        MODEL, *data, train_sizes=[0.5, 1], cv=2, scoring=scoring
    )[2],
}


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.filterwarnings("ignore::FutureWarning:sklearn")
def test_other_tools_take_it_as_they_take_a_scorer_written_by_hand(tool):
    y, costs = Y + (X[:, 0] > 0.5), np.array([[0, 1, 4], [9, 0, 1], [2, 6, 0]])
    by_hand = make_scorer(lambda y, said, sample_weight=None: -costs[y, said].mean())
    assert_allclose(TOOLS[tool](task_scorer(CostMatrix(costs)), X, y), TOOLS[tool](by_hand, X, y))


@pytest.mark.parametrize(
    "wrap",
    [
        CalibratedClassifierCV,
        lambda model: BaggingClassifier(model, random_state=0),
        lambda model: VotingClassifier([("only", model)], voting="soft"),
    ],
    ids=["calibration", "bagging", "soft voting"],
)
def test_some_wrappers_take_the_argmax_as_the_docs_warn(wrap):
    task = CostMatrix(COSTS)
    wrapper = wrap(ConvFYClassifier(task))
    probabilities = wrapper.fit(X, Y).predict_proba(X)
    assert (wrapper.predict(X) == probabilities.argmax(axis=1)).all()
    assert task_scorer(task)(wrapper, X, Y) < -COSTS[Y, task.decide(probabilities)].mean()


def test_many_classes_are_scored_without_a_warning():
    y = np.arange(240) % 30
    model = LogisticRegression().fit(X, y)
    assert task_scorer()(model, X, y) == pytest.approx(model.score(X, y) - 1)


@pytest.mark.parametrize("name", ["_sign", "_kwargs", "_score_func", "_accept_sample_weight"])
def test_scikit_learn_still_has_each_private_name_that_the_scorer_offers(name):
    theirs, ours = make_scorer(lambda y, said: 0.0, greater_is_better=False), task_scorer()
    expected, found = getattr(theirs, name), getattr(ours, name)
    assert callable(found) if callable(expected) else found == expected
