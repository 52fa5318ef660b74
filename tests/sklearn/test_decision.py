"""`DecisionClassifier`, and costs per row as a function of X."""

import itertools
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.inspection import partial_dependence, permutation_importance
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import cohen_kappa_score, f1_score
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_predict
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import LinearSVC
from sklearn.utils.estimator_checks import parametrize_with_checks
from xgboost import XGBClassifier

from convfy import lightgbm, xgboost
from convfy._labels import bind
from convfy.metrics import Coverage, MacroF1, QuadraticKappa
from convfy.sklearn import (
    ConvFYClassifier,
    ConvFYClassifierCV,
    CostColumns,
    DecisionClassifier,
    task_scorer,
)
from convfy.tasks import CostMatrix, Hamming, Ordinal, Reject, TopK

X, Y = make_classification(
    900, 5, n_informative=3, n_classes=3, weights=[0.75, 0.2], random_state=0
)
NAMES = np.array(["pine", "ash", "oak"])  # not in sorted order
COSTS = pd.DataFrame([[0, 1, 4], [9, 0, 1], [20, 6, 0]], NAMES, NAMES)
LOANS = pd.DataFrame({"x": X[:, 0], "z": X[:, 1], "amount": np.geomspace(1, 100, 900)})
RISK = np.where(Y > 0, "bad", "good")
LOSSES = CostColumns(5, "amount", pos_label="bad")


def _expected_failures(model):
    if model.task is None:
        return {}
    return dict.fromkeys(["check_classifiers_train"], "the decision is not the likeliest class") | {
        f"check_sample_weight_equivalence_on_{kind}_data": "repeated rows fall in other folds"
        for kind in ("dense", "sparse")
    }


@parametrize_with_checks(
    [
        DecisionClassifier(LogisticRegression(tol=1e-10, max_iter=999), it, cv=2)
        for it in (None, MacroF1())
    ],
    expected_failed_checks=_expected_failures,
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.full(
    when=lambda case: case.estimator.task is not None and "sparse" in repr(case.check)
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_classes_are_matched_by_name_whatever_their_order():
    forest = RandomForestClassifier(10, random_state=0).fit(X[::2], NAMES[Y[::2]])
    risks = forest.predict_proba(X) @ COSTS.loc[forest.classes_, forest.classes_].to_numpy()
    found = []
    for rows, columns in itertools.product([[0, 1, 2], [2, 0, 1]], [[0, 1, 2], [1, 0, 2]]):
        task = CostMatrix(COSTS.iloc[rows, columns])
        # These rows lack a class, which a frozen model still knows.
        model = DecisionClassifier(FrozenEstimator(forest), task, calibrate=False)
        model.fit(X[Y < 2], NAMES[Y[Y < 2]])
        found.append(model.predict(X))
        assert_array_equal(found[-1], found[0])
    chosen = risks[np.arange(900), np.searchsorted(forest.classes_, found[0])]
    assert_allclose(chosen, risks.min(axis=1))
    assert_array_equal(model.predict_proba(X), forest.predict_proba(X))


@pytest.mark.parametrize(
    "task", [CostMatrix(COSTS), Reject(0.2), TopK(2), Ordinal(levels=NAMES)], ids=type
)
def test_it_is_our_own_model_at_strength_0(task):
    ours = ConvFYClassifier(task, strength=0, tol=1e-9).fit(X, NAMES[Y])
    wrapped = DecisionClassifier(LogisticRegression(tol=1e-10), task).fit(X, NAMES[Y])
    assert_array_equal(wrapped.predict(X), ours.predict(X))
    assert wrapped.score(X, NAMES[Y]) == pytest.approx(task_scorer(task)(ours, X, NAMES[Y]))


def test_calibrating_keeps_the_costs():
    calibrated = CalibratedClassifierCV(LinearSVC())
    model = DecisionClassifier(calibrated, CostMatrix(COSTS)).fit(X, NAMES[Y])
    assert model.score(X, NAMES[Y]) > task_scorer(model.task)(model.estimator_, X, NAMES[Y]) + 0.1


def test_a_metrics_task_comes_from_held_out_probabilities():
    forest, folds = RandomForestClassifier(20, random_state=0), GroupKFold(3)
    groups, weights = np.arange(900) % 7, 1.0 + np.arange(900) % 2
    pipeline = make_pipeline(FunctionTransformer(), forest)
    model = DecisionClassifier(pipeline, MacroF1(), cv=folds).fit(
        X, NAMES[Y], weights, groups=groups
    )
    options = {"groups": groups, "cv": folds, "params": {"sample_weight": weights}}
    held_out = cross_val_predict(forest, X, NAMES[Y], method="predict_proba", **options)
    assert_allclose(model.task_.costs, MacroF1().fit_task(held_out, NAMES[Y], weights).costs, 1e-4)
    assert model.task_.classes == ("ash", "oak", "pine")
    expected = f1_score(NAMES[Y], model.predict(-X), average="macro")
    assert (
        model.score(-X, NAMES[Y])
        == task_scorer(MacroF1())(model, -X, NAMES[Y])
        == pytest.approx(expected)
    )


def test_kappa_follows_the_order_of_the_levels():
    by_index = DecisionClassifier(GaussianNB(), QuadraticKappa()).fit(X, Y)
    levels = pd.Series(pd.Categorical(NAMES[Y], NAMES, ordered=True))
    named = DecisionClassifier(GaussianNB(), QuadraticKappa()).fit(X, levels)
    assert_array_equal(named.predict(X), NAMES[by_index.predict(X)])
    expected = cohen_kappa_score(Y, by_index.predict(X), weights="quadratic")
    assert named.score(X, levels) == pytest.approx(expected)
    with pytest.raises(ValueError, match="order of"):
        DecisionClassifier(GaussianNB(), QuadraticKappa()).fit(X, NAMES[Y])


def test_a_budget_on_a_frozen_model():
    frozen = FrozenEstimator(GaussianNB().fit(X[:400], NAMES[Y[:400]]))
    model = DecisionClassifier(frozen, Coverage(0.8)).fit(X[400:], NAMES[Y[400:]])
    predicted = pickle.loads(pickle.dumps(model)).predict(X[400:])
    answers = predicted != "reject"
    assert answers.mean() == 0.8
    assert model.score(X[400:], NAMES[Y[400:]]) == pytest.approx(
        -(predicted != NAMES[Y[400:]])[answers].mean()
    )


def test_what_it_cannot_serve_is_named():
    with pytest.raises(TypeError, match="predict_proba"):
        DecisionClassifier(LinearSVC()).fit(X, Y)
    with pytest.raises(TypeError, match="one class in each row"):
        DecisionClassifier(GaussianNB(), Hamming()).fit(X, Y)
    with pytest.raises(TypeError, match="use DecisionClassifier"):
        ConvFYClassifier(MacroF1()).fit(X, Y)
    with pytest.raises(ValueError, match="put the pipeline inside"):
        make_pipeline(StandardScaler(), ConvFYClassifier(LOSSES)).fit(LOANS, RISK)
    with pytest.raises(ValueError, match=r"amount\[0\] is nan"):
        ConvFYClassifier(LOSSES).fit(LOANS.assign(amount=np.nan), RISK)


TREES = {"n_estimators": 10, "n_jobs": 1}
MODELS = {
    "linear": ConvFYClassifier,
    "tuned": lambda task: ConvFYClassifierCV(task, Cs=[1], cv=2),
    "lightgbm": lambda task: lightgbm.BoostedClassifier(task, **TREES),
    "xgboost": lambda task: xgboost.BoostedClassifierCV(task, cv=2, param_grid={}, **TREES),
    "wrapped": lambda task: DecisionClassifier(make_pipeline(StandardScaler(), GaussianNB()), task),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_function_of_x_is_the_array_and_needs_no_routing(name):
    costs = np.zeros((900, 2, 2))
    costs[:, 0, 1], costs[:, 1, 0] = LOANS.amount, 5  # "bad" sorts first
    expected = MODELS[name](None).fit(LOANS, RISK, costs=costs).predict(LOANS, costs=costs)
    pipeline = make_pipeline(FunctionTransformer(), MODELS[name](LOSSES)).fit(LOANS, RISK)
    assert_array_equal(pickle.loads(pickle.dumps(pipeline)).predict(LOANS), expected)
    assert_array_equal(pipeline[-1].predict(pl.from_pandas(LOANS)), expected)
    loss = np.where(expected == RISK, 0, np.where(RISK == "bad", LOANS.amount, 5)).mean()
    assert (
        pipeline.score(LOANS, RISK)
        == task_scorer(LOSSES)(pipeline, LOANS, RISK)
        == pytest.approx(-loss)
    )


def test_searches_importance_and_partial_dependence():
    search = GridSearchCV(ConvFYClassifier(LOSSES), {"C": [1e-6, 1]}, cv=2).fit(LOANS, RISK)
    assert set(search.predict(LOANS)) == set(cross_val_predict(search.estimator, LOANS, RISK))
    model = search.best_estimator_
    assert permutation_importance(model, LOANS, RISK, random_state=0).importances_mean.max() > 0
    assert np.ptp(partial_dependence(model, LOANS, ["x"], grid_resolution=3).average) > 0


def test_a_model_file_keeps_the_cost_columns(tmp_path):
    model = MODELS["lightgbm"](LOSSES).fit(LOANS, RISK, eval_set=[(LOANS[:99], RISK[:99])])
    assert model.evals_result_[0][-1] == pytest.approx(-model.score(LOANS[:99], RISK[:99]))
    model.save_model(tmp_path / "model")
    assert_array_equal(model.load_model(tmp_path / "model").predict(LOANS), model.predict(LOANS))


def test_missing_and_lone_classes_and_a_grouped_search():
    frozen = FrozenEstimator(GaussianNB().fit(X, Y))
    assert 2 in DecisionClassifier(frozen, MacroF1()).fit(X[Y < 2], Y[Y < 2]).predict(X)
    labels = np.append(1, 2 * (Y[1:] > 0))
    assert (
        DecisionClassifier(XGBClassifier(**TREES), MacroF1(), cv=2).fit(X, labels).score(X, labels)
        > 0.5
    )
    search = GridSearchCV(GaussianNB(), {}, cv=GroupKFold(2))
    assert (
        DecisionClassifier(search, MacroF1(), cv=2).fit(X, Y, groups=np.arange(900) % 8).score(X, Y)
        > 0.5
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: CostColumns(1, LOANS.amount), "column's name or a number"),
        (lambda: DecisionClassifier(GaussianNB(), COSTS).fit(X, Y), "such as CostMatrix"),
        (lambda: DecisionClassifier(GaussianNB(), f1_score).fit(X, Y), "see convfy.metrics"),
        (lambda: ConvFYClassifier().fit(LOANS, RISK, costs=LOSSES), "as the estimator's task"),
    ],
)
def test_an_argument_in_the_wrong_place_is_named(call, message):
    with pytest.raises(TypeError, match=message):
        call()


@pytest.mark.parametrize("goal", [QuadraticKappa(), Coverage(0.8), LOSSES], ids=type)
def test_a_pickle_without_a_rule_decides_by_its_task(goal):
    levels = pd.Series(pd.Categorical(NAMES[Y], NAMES, ordered=True))
    labels = RISK if goal is LOSSES else levels
    model = DecisionClassifier(GaussianNB(), goal, calibrate=False).fit(LOANS, labels)
    added = "rule_", "calibrate", "class_prior", "_levels", "_estimator_classes"
    state = {name: it for name, it in model.__getstate__().items() if name not in added}
    if goal is not LOSSES:
        state["_metric_coding"] = bind(Ordinal() if goal.is_ordered else None, levels)
    old = object.__new__(DecisionClassifier)
    old.__setstate__(state)
    assert_array_equal(old.predict(LOANS), model.predict(LOANS))
    assert_array_equal(old.predict_proba(LOANS), model.estimator_.predict_proba(LOANS))
    assert old.score(LOANS, np.asarray(labels)) == model.score(LOANS, labels)
