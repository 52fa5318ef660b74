"""Decisions under ordinary habits: class weights, resampling, frozen models, folds and routing."""

import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
from lightgbm import LGBMClassifier
from numpy.testing import assert_array_equal
from scipy.special import expit
from sklearn.base import clone
from sklearn.datasets import load_iris, make_multilabel_classification
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import RandomForestClassifier, VotingClassifier
from sklearn.exceptions import UnsetMetadataPassedError
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold
from sklearn.multiclass import OneVsRestClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, RobustScaler, StandardScaler
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBClassifier

from convfy import lightgbm, xgboost
from convfy.metrics import (
    Capacity,
    Coverage,
    DecisionRule,
    MacroF1,
    MicroF1,
    PrecisionAtRecall,
    QuadraticKappa,
    SelectiveError,
)
from convfy.sklearn import (
    ConvFYClassifier,
    ConvFYClassifierCV,
    CostColumns,
    DecisionClassifier,
    task_scorer,
)
from convfy.tasks import CostMatrix, Ordinal


def draw(rows, seed, offset=-2.8):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, 3))
    chances = expit(X @ [1.2, -0.8, 0] + offset)
    return X, 1 * (rng.random(rows) < chances), np.c_[1 - chances, chances]


(X, Y, _), (NEW, NEW_Y, TRUE) = draw(6000, 0), draw(20_000, 1)
TASK = CostMatrix([[0, 1], [4, 0]])
THINNED = (Y == 1) | (np.arange(len(Y)) % 10 == 0)
TREES = {"n_estimators": 60, "n_jobs": 1, "max_depth": 2}


def excess_cost(model):
    """Return the true expected cost, as a multiple of the least possible."""
    return TASK.loss(model.predict(NEW), TRUE).mean() / TASK.loss(TASK.decide(TRUE), TRUE).mean()


class Counted(LogisticRegression):
    fits = []  # noqa: RUF012

    def fit(self, X, y, sample_weight=None, tag=None):
        self.fits.append((len(y), sample_weight, tag))
        return super().fit(X, y, sample_weight)


class Undersampling(LogisticRegression):
    def fit(self, X, y):
        rows = (y == 1) | (np.arange(len(y)) % 10 == 0)
        return super().fit(X[rows], y[rows])


@pytest.fixture
def fits():
    Counted.fits.clear()
    return Counted.fits


@pytest.mark.parametrize(
    "model",
    [
        LogisticRegression(class_weight="balanced"),
        LGBMClassifier(is_unbalance=True, verbosity=-1, **TREES),
        Undersampling(),
        FrozenEstimator(Undersampling().fit(*draw(6000, 2)[:2])),
    ],
    ids=["balanced", "is_unbalance", "undersampled", "frozen"],
)
def test_the_cost_is_that_of_the_plain_model(model):
    fitted = DecisionClassifier(model, TASK).fit(X, Y)
    assert excess_cost(fitted) < 1.03
    assert_array_equal(TASK.decide(fitted.predict_proba(NEW)), fitted.predict(NEW))
    assert excess_cost(DecisionClassifier(model, TASK, calibrate=False).fit(X, Y)) > 1.3


def test_folds_are_fitted_only_where_they_are_needed(fits):
    plain = DecisionClassifier(Counted(), TASK).fit(np.r_[X, NEW], np.r_[Y, NEW_Y])
    assert len(fits) == 1
    assert_array_equal(plain.predict_proba(NEW), plain.estimator_.predict_proba(NEW))
    DecisionClassifier(Counted(class_weight="balanced"), TASK).fit(np.r_[X, NEW], np.r_[Y, NEW_Y])
    assert len(fits) == 1 + 6


@pytest.mark.parametrize(
    "rows", [slice(None), np.flatnonzero(Y == 0)[:500], slice(3)], ids=["seen", "one class", "few"]
)
def test_a_frozen_forest_is_not_corrected_on_rows_that_tell_nothing(rows):
    forest = RandomForestClassifier(30, random_state=0).fit(X, Y)
    model = DecisionClassifier(FrozenEstimator(forest), TASK).fit(X[rows], Y[rows])
    assert model.rule_.correction_ is None


ESTIMATORS = {
    "linear": ConvFYClassifier(TASK),
    "tuned": ConvFYClassifierCV(TASK, Cs=[1], strengths=[0, 1], cv=2),
    "lightgbm": lightgbm.BoostedClassifier(TASK, **TREES),
    "xgboost": xgboost.BoostedClassifierCV(TASK, strength=1, cv=2, param_grid={"max_depth": [2]}),
    "wrapped": DecisionClassifier(LogisticRegression(), TASK),
}


@pytest.mark.parametrize("name", ESTIMATORS)
def test_class_prior_undoes_resampled_rows(name):
    model = clone(ESTIMATORS[name]).set_params(
        class_prior=pd.Series(Y).value_counts(normalize=True)
    )
    assert excess_cost(model.fit(X[THINNED], Y[THINNED])) < 1.1
    assert excess_cost(clone(ESTIMATORS[name]).fit(X[THINNED], Y[THINNED])) > 1.3
    thinned = (NEW_Y == 1) | (np.arange(len(NEW)) % 10 == 0)
    score = task_scorer(TASK, class_prior=model.class_prior)(model, NEW[thinned], NEW_Y[thinned])
    assert model.score(NEW[thinned], NEW_Y[thinned]) == pytest.approx(score)
    assert score == pytest.approx(task_scorer(TASK)(model, NEW, NEW_Y), rel=0.1)


def test_a_model_file_keeps_class_prior(tmp_path):
    model = lightgbm.BoostedClassifier(class_prior=pd.Series([0.9, 0.1]), n_estimators=2).fit(X, Y)
    model.save_model(tmp_path / "model")
    assert model.load_model(tmp_path / "model").class_prior == {0: 0.9, 1: 0.1}


@pytest.mark.parametrize("name", ["linear", "tuned", "lightgbm"])
def test_stakes_that_go_with_the_label_count_once(name):
    stakes = np.random.default_rng(0).lognormal(1 + 1.2 * Y)
    costs = stakes[:, None, None] * TASK.costs
    model = clone(ESTIMATORS[name]).set_params(**({"strengths": None} if name == "tuned" else {}))
    assert model.fit(X, Y, costs=costs).predict_proba(X, costs)[:, 1].mean() == pytest.approx(
        Y.mean(), abs=0.003
    )


TABLE = pd.DataFrame(X, columns=list("abc")).assign(
    amount=np.random.default_rng(0).lognormal(3, 1, len(X))
)
STATUS, FEES = np.where(Y, "fraud", "ok"), CostColumns(5, "amount", pos_label="fraud")


def test_text_labels_need_their_positive_class():
    unnamed = CostColumns(5, "amount")
    model = ConvFYClassifier(FEES).fit(TABLE, STATUS)
    for call in (
        ConvFYClassifier(unnamed).fit,
        DecisionClassifier(Counted(), unnamed).fit,
        lambda *it: task_scorer(unnamed)(model, *it),
    ):
        with pytest.raises(ValueError, match="positive class, with pos_label="):
            call(TABLE, STATUS)
    stored = ConvFYClassifier(CostColumns(5, "amount", pos_label="ok")).fit(TABLE, STATUS)
    expected, stored._cost_function = stored.predict(TABLE), unnamed
    assert_array_equal(stored.predict(TABLE), expected)


@pytest.mark.parametrize(
    "scaler",
    [
        StandardScaler,
        lambda: StandardScaler(with_mean=False),
        MinMaxScaler,
        MaxAbsScaler,
        RobustScaler,
    ],
)
def test_a_scaled_column_of_costs_is_refused(scaler):
    with pytest.raises(ValueError, match="'amount' holds costs, but seems to have been scaled"):
        make_pipeline(scaler().set_output(transform="pandas"), ConvFYClassifier(FEES)).fit(
            TABLE, STATUS
        )


@pytest.mark.filterwarnings("ignore:X has feature names")
def test_costs_need_not_be_features():
    plain, bare = (LogisticRegression(tol=1e-9).fit(it, STATUS) for it in (TABLE[list("abc")], X))
    expected = np.where(
        plain.predict_proba(TABLE[list("abc")]) @ [1, 0] * (TABLE.amount + 5) > 5, "fraud", "ok"
    )
    apart = CostColumns(5, "amount", pos_label="fraud", are_features=False)
    for model in (
        DecisionClassifier(FrozenEstimator(plain), FEES),
        DecisionClassifier(FrozenEstimator(bare), FEES),
        DecisionClassifier(clone(plain), apart),
        ConvFYClassifier(apart, tol=1e-9),
    ):
        assert_array_equal(model.fit(TABLE, STATUS).predict(TABLE), expected)
    boosted = lightgbm.BoostedClassifier(apart, n_estimators=2).fit(TABLE, STATUS)
    assert boosted.contributions(TABLE[:5]).feature_names == list("abc")


@pytest.mark.parametrize(
    "model",
    [
        DecisionTreeClassifier(random_state=0),
        DecisionTreeClassifier(max_depth=2),
        DecisionTreeClassifier(min_samples_leaf=100),
        KNeighborsClassifier(),
        RandomForestClassifier(10, random_state=0),
    ],
    ids=repr,
)
def test_coverage_holds_where_probabilities_tie(model):
    misses = []
    for seed in range(2, 5):
        fitted = DecisionClassifier(model, Coverage(0.5)).fit(*draw(2500, seed, -1)[:2])
        decisions = fitted.predict(NEW[:6000])
        misses.append(abs((decisions >= 0).mean() - 0.5))
    assert np.mean(misses) < 0.02
    assert fitted.reached_["coverage"] == pytest.approx(0.5, abs=0.001)
    assert_array_equal(pickle.loads(pickle.dumps(fitted)).predict(NEW[50:0:-1]), decisions[50:0:-1])


def test_a_broken_budget_loses_by_more_the_larger_the_miss():
    class Fixed:
        classes_ = np.arange(2)

        def __init__(self, answered, wrong):
            self.decisions = np.r_[
                np.ones(wrong), np.zeros(answered - wrong), np.full(1000 - answered, -1)
            ]

        def predict(self, X):
            return self.decisions

    def score(budget, *counts):
        return task_scorer(budget)(Fixed(*counts), None, np.zeros(1000))

    assert score(SelectiveError(0.05), 1000, 50) == 1
    scores = [score(SelectiveError(0.05), 1000, it) for it in (55, 70, 100, 760)]
    assert 1 > scores[0] > 0.99 > scores[1] > 0 > scores[2] > scores[3]
    assert (
        score(Coverage(0.9), 360, 0)
        < score(Coverage(0.9), 900, 800)
        < score(Coverage(0.9), 890, 100)
    )
    assert task_scorer(PrecisionAtRecall(0.9))(LogisticRegression().fit(X, Y), X, Y) < 0
    assert (
        task_scorer(Capacity(0.02))(
            DummyClassifier(strategy="constant", constant=1).fit(X, Y), X, Y
        )
        < 0
    )


def test_capacity_by_expected_saving_with_text_labels():
    model = DecisionClassifier(LogisticRegression(), Capacity(0.02, FEES)).fit(TABLE, STATUS)
    flags = model.predict(TABLE) == "fraud"
    savings = model.predict_proba(TABLE)[:, 0] * (TABLE.amount + 5) - 5
    assert flags.mean() == pytest.approx(0.02, abs=0.002)
    assert savings[flags].min() > savings[~flags].max()
    cost = np.where(flags, 5 * (1 - Y), TABLE.amount * Y).mean()
    assert (
        model.score(TABLE, STATUS)
        == task_scorer(model.task)(model, TABLE, STATUS)
        == pytest.approx(-cost, 1e-3)
    )


def test_repeated_customers_in_a_search():
    features, labels, _ = draw(300, 0, 0)
    customers = np.arange(1500) % 300
    model = DecisionClassifier(KNeighborsClassifier(9, weights="distance"), Coverage(0.8))
    search = GridSearchCV(model, {}, cv=GroupKFold(2))
    rows = features[customers] + 1e-3 * np.random.default_rng(0).normal(size=(1500, 3))
    with pytest.warns(UserWarning, match="enable metadata routing"):
        assert search.fit(rows, labels[customers], groups=customers).best_score_ < -1
    with sklearn.config_context(enable_metadata_routing=True):
        search.fit(rows, labels[customers], groups=customers)
    assert (search.predict(draw(4000, 1, 0)[0]) >= 0).mean() == pytest.approx(0.8, abs=0.05)


def test_folds_that_keep_a_class_from_the_model_are_refused_by_name():
    iris = load_iris()
    features, labels = iris.data, iris.target_names[iris.target]
    model = DecisionClassifier(LogisticRegression(max_iter=999), MacroF1())
    with pytest.raises(ValueError, match="'setosa', 'versicolor', 'virginica'"):
        clone(model).set_params(cv=KFold(3)).fit(features, labels)
    with pytest.raises(ValueError, match=r"\['setosa'\] are never held out"):
        model.fit(features, labels, groups=np.where(iris.target, 1 + np.arange(150) % 9, 0))
    assert (
        clone(model).set_params(cv=None).fit(features, labels).task_
        == model.fit(features, labels).task_
    )
    assert model.score(features, labels) > 0.95


def test_parameters_reach_the_inner_fit(fits):
    weights, tags = 1.0 + np.arange(600) % 2, np.arange(600)
    DecisionClassifier(Counted(), MacroF1(), cv=2).fit(X[:600], Y[:600], weights, tag=tags)
    assert [(rows, len(tag), (it == 1 + tag % 2).all()) for rows, it, tag in fits] == [
        (600, 600, True),
        *[(300, 300, True)] * 2,
    ]
    stopping = XGBClassifier(early_stopping_rounds=2, **TREES)
    assert (
        DecisionClassifier(stopping, MacroF1(), cv=2)
        .fit(X, Y, eval_set=[(NEW[:99], NEW_Y[:99])])
        .estimator_.best_iteration
    )
    with sklearn.config_context(enable_metadata_routing=True):
        with pytest.raises(UnsetMetadataPassedError):
            DecisionClassifier(Counted()).fit(X[:600], Y[:600], weights)
        inner = Counted().set_fit_request(sample_weight=False, tag="name")
        model = DecisionClassifier(inner, calibrate=False).set_fit_request(sample_weight=True)
        make_pipeline(model).fit(X[:600], Y[:600], sample_weight=weights, name="routed")
    assert fits[-1] == (600, None, "routed")


def test_estimators_with_demands_of_their_own():
    rows, labels = X[:600], Y[:600]

    def decisions(model, features, labels, goal=None):
        return (
            DecisionClassifier(model, goal or MacroF1(), cv=2)
            .fit(features, labels)
            .predict(features)
        )

    by_index = decisions(XGBClassifier(**TREES), rows, labels)
    assert_array_equal(
        decisions(XGBClassifier(**TREES), rows, np.array(["a", "b"])[labels]) == "b", by_index
    )
    grades = np.digitize(rows[:, 0] + rows[:, 2] ** 2, [0, 1, 2])
    for goal in (QuadraticKappa(), Ordinal()):
        assert_array_equal(
            decisions(Counted(), rows, grades / 2, goal) * 2,
            decisions(Counted(), rows, grades, goal),
        )
    distances = np.linalg.norm(rows[:, None] - rows, axis=-1)
    assert_array_equal(
        decisions(KNeighborsClassifier(metric="precomputed"), distances, labels),
        decisions(KNeighborsClassifier(), rows, labels),
    )

    class CopiesItsList(LogisticRegression):  # as CatBoost does, so that `clone` refuses it
        def __init__(self, columns=()):
            super().__init__()
            self.columns = list(columns)

    assert_array_equal(
        decisions(CopiesItsList([0]), rows, labels), decisions(Counted(), rows, labels)
    )


@pytest.mark.parametrize(
    "model",
    [OneVsRestClassifier(LogisticRegression()), RandomForestClassifier(10, random_state=0)],
    ids=type,
)
@pytest.mark.parametrize(("metric", "average"), [(MacroF1(), "macro"), (MicroF1(), "micro")])
def test_label_sets(model, metric, average):
    rows, sets = make_multilabel_classification(1200, n_labels=1, length=20, random_state=0)
    fitted = DecisionClassifier(model, metric, cv=2).fit(rows[:600], sets[:600])
    ours, plain = (
        f1_score(sets[600:], it.predict(rows[600:]), average=average)
        for it in (fitted, fitted.estimator_)
    )
    assert (
        fitted.score(rows[600:], sets[600:])
        == task_scorer(metric)(fitted, rows[600:], sets[600:])
        == pytest.approx(ours)
    )
    assert ours > plain - 0.01
    assert_array_equal(fitted.task_.decide(fitted.predict_proba(rows)), fitted.predict(rows))


def test_a_vote_keeps_an_order_only_as_the_manual_says():
    levels = ["low", "mid", "high"]
    grades = np.digitize(X[:900, 0] + X[:900, 2], [-1, 1])
    named = pd.Series(pd.Categorical.from_codes(grades, levels, ordered=True))
    vote = VotingClassifier([("only", ConvFYClassifier(Ordinal()))])
    alone = ConvFYClassifier(Ordinal()).fit(X[:900, :2], named)
    assert_array_equal(
        np.take(levels, vote.fit(X[:900, :2], named.cat.codes).predict(X[:900, :2])),
        alone.predict(X[:900, :2]),
    )
    assert (vote.fit(X[:900, :2], named).predict(X[:900, :2]) != alone.predict(X[:900, :2])).any()


def test_a_forest_that_knows_its_rows_by_heart():
    forest = RandomForestClassifier(20, class_weight="balanced", random_state=0)
    corrected = DecisionClassifier(forest, TASK).fit(X, Y)
    frozen = DecisionClassifier(FrozenEstimator(corrected.estimator_), TASK).fit(X, Y)
    assert frozen.rule_.correction_ is None
    assert excess_cost(corrected) < 0.95 * excess_cost(frozen)


def test_oversampled_rows_do_not_leak_into_the_folds():
    rows, labels, _ = draw(2500, 5, -2)
    extra = np.tile(np.flatnonzero(labels), 4)
    copied, labels = np.r_[rows, rows[extra]], np.r_[labels, labels[extra]]
    model = DecisionClassifier(
        RandomForestClassifier(20, random_state=0),
        PrecisionAtRecall(0.7),
        class_prior=np.bincount(labels[:2500]) / 2500,
    )
    new, truth, _ = draw(9000, 6, -2)
    assert model.fit(copied, labels).predict(new)[truth == 1].mean() == pytest.approx(0.7, abs=0.06)
    copied[2500:] = 0.7 * copied[2500:] + 0.3 * np.roll(copied[2500:], 1, axis=0)
    with pytest.raises(ValueError, match="as after SMOTE"):
        model.fit(copied, labels)


def test_a_rule_reads_cost_columns_in_the_order_of_its_own():
    model = DecisionClassifier(LogisticRegression(), FEES).fit(TABLE, STATUS)
    probabilities = pd.DataFrame(model.predict_proba(TABLE), columns=model.classes_)
    for table in (probabilities, probabilities[["ok", "fraud"]]):
        rule = DecisionRule(FEES).fit(table, STATUS, features=TABLE)
        assert_array_equal(rule.predict(table, features=TABLE), model.predict(TABLE))
    with pytest.raises(ValueError, match=r"call costs\(X, y\)"):
        FEES(TABLE)


def test_an_eval_set_is_read_as_the_training_rows_are():
    apart = CostColumns(5, "amount", pos_label="fraud", are_features=False)
    model = DecisionClassifier(XGBClassifier(**TREES), apart).fit(
        TABLE, STATUS, eval_set=[(TABLE[:500], STATUS[:500])], verbose=False
    )
    plain = XGBClassifier(**TREES).fit(X, 1 - Y, eval_set=[(X[:500], 1 - Y[:500])], verbose=False)
    assert model.estimator_.evals_result() == plain.evals_result()


def test_a_bound_with_a_confidence_survives_the_refit_of_a_tree():
    model = DecisionClassifier(DecisionTreeClassifier(max_depth=3), PrecisionAtRecall(0.8, 0.95))
    new, _, true = draw(20_000, 1, -1)
    recalls = [
        np.average(model.fit(*draw(1000, seed, -1)[:2]).predict(new), weights=true[:, 1])
        for seed in range(2, 62)
    ]
    assert np.quantile(recalls, 0.1) > 0.8
