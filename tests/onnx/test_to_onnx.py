"""`to_onnx` and the converters for skl2onnx, on rows that the export has not seen."""

import json
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import polars
import pytest
import skl2onnx
from lightgbm import LGBMClassifier
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_digits
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBClassifier

from convfy import lightgbm, metrics, tasks, xgboost
from convfy.metrics import DecisionRule
from convfy.onnx import to_onnx
from convfy.sklearn import ConvFYClassifier, ConvFYClassifierCV, CostColumns, DecisionClassifier

rng = np.random.default_rng(0)
ROWS, TRAIN, NEW = 900, slice(600), slice(600, None)
TABLE = pd.DataFrame(
    {
        "signal a": rng.normal(size=ROWS),
        "count": rng.integers(-3, 4, ROWS),
        "amount": rng.integers(5, 500, ROWS) * 1.5,
        "is_new": rng.random(ROWS) < 0.3,
        "city": rng.choice(["Köln", "Lyon", "Oslo", *"abcdefghij"], ROWS),
        "code": pd.Categorical(rng.choice([10, 20, 35], ROWS)),
    }
)
NUMBERS = TABLE.iloc[:, :4]
X = NUMBERS.to_numpy(float) / [1, 1, 100, 1]
RISK = X[:, 0] + X[:, 1] / 3 + TABLE.city.isin(["Lyon", "b", "g"]) + (TABLE.code == 20)
RISK = np.asarray(RISK + rng.normal(size=ROWS) / 2)
LEVELS = ["low", "mid", "high"]
GRADE = np.array(LEVELS)[np.digitize(RISK, [0, 1.2])]
STATUS = np.where(RISK > 1.5, "fraud", "ok")
COSTS = tasks.CostMatrix([[0, 1, 4], [9, 0, 1], [2, 6, 0]], classes=LEVELS)
TREE = tasks.Hierarchy([["upper", "mid"], ["upper", "high"], ["low"]], back_off=True)


def run(exported, rows, **more):
    onnx.checker.check_model(exported, full_check=True)
    session = onnxruntime.InferenceSession(exported.SerializeToString())
    if hasattr(rows, "columns"):
        names = [it.name for it in session.get_inputs()]
        columns = (np.asarray(rows[name])[:, None] for name in rows.columns)
        return session.run(None, dict(zip(names, columns, strict=True)) | more)
    return session.run(None, {"X": rows} | more)


def assert_agrees(model, rows, costs=None, exported=None):
    given, new = ({} if costs is None else {"costs": costs[it]} for it in (slice(5), NEW))
    exported = exported or to_onnx(model, rows[:5], **given)
    decisions, probabilities = run(exported, rows[NEW], **new)
    expected = model.predict(rows[NEW], **new)
    assert len(np.unique(expected)) > 1
    assert_array_equal(decisions, expected)
    new = {} if isinstance(model, DecisionRule) else new
    assert_allclose(probabilities, model.predict_proba(rows[NEW], **new), atol=1e-5)
    return exported


def fitted(model, rows, labels, **options):
    return model.fit(rows[TRAIN], labels[TRAIN], **options)


@pytest.mark.parametrize(
    ("task", "labels"),
    [
        (COSTS, GRADE),
        (tasks.CostMatrix([[0, 10], [1, 0]]), RISK > 0),
        (tasks.Reject(0.2), GRADE),
        (tasks.Reject(0.2), np.digitize(RISK, [0, 1.2]) * 10),
        (tasks.Ordinal(levels=LEVELS), GRADE),
        (tasks.Ordinal("squared"), np.digitize(RISK, [-1, 0, 1.2]) / 2),
        (tasks.TopK(2), GRADE),
        (TREE, GRADE),
        (tasks.Hamming(1, 3), np.c_[RISK > 0, X[:, 1] > 0].astype(int)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_linear_model_of_each_task(task, labels):
    model = fitted(ConvFYClassifier(task, strength=4), X, labels)
    exported = assert_agrees(model, X)
    assert [it.name for it in exported.graph.output] == ["decision", "probabilities"]
    assert json.loads(exported.metadata_props[0].value) == model.classes_.tolist()


def test_a_tuned_model_keeps_its_calibration():
    pixels, digits = load_digits(return_X_y=True)
    model = ConvFYClassifierCV(tasks.Reject(0.2), strengths=[16], Cs=[0.01], cv=2)
    assert fitted(model, pixels, digits).calibration_ is not None
    assert_agrees(model, pixels.astype(np.float32))


def with_gaps():
    """Return the table with missing cells, also where training had none, and a new category."""
    table = TABLE.astype({"count": float})
    table.loc[::7, ["signal a", "city", "code"]] = np.nan
    table.loc[600::5, "count"], table.loc[601::9, "city"] = np.nan, "Rome"
    return table


@pytest.mark.parametrize("labels", [GRADE, STATUS], ids=["three", "two"])
@pytest.mark.parametrize(
    ("library", "params"),
    [
        (lightgbm, {"min_data_per_group": 5}),
        (lightgbm, {"zero_as_missing": True}),
        (lightgbm, {"boosting": "dart", "use_missing": False}),
        (xgboost, {}),
        (xgboost, {"booster": "dart", "rate_drop": 0.3, "num_parallel_tree": 2}),
    ],
)
@pytest.mark.each_value
def test_boosters_with_categories_and_missing_cells(library, params, labels):
    model = library.BoostedClassifier(tasks.Reject(0.45), n_estimators=20, **params)
    assert_agrees(fitted(model, with_gaps(), labels), with_gaps())


@pytest.mark.parametrize("library", [lightgbm, xgboost])
def test_a_blend_of_boosters(library):
    grid = {"strength": [1, 1.1], "n_jobs": [1]}
    model = library.BoostedClassifierCV(COSTS, param_grid=grid, n_estimators=10, cv=2)
    model.fit(TABLE[TRAIN], GRADE[TRAIN])
    assert np.count_nonzero(model.weights_) == 2
    assert_agrees(model, TABLE)


def test_xgboost_whose_zeros_are_missing(monkeypatch):
    monkeypatch.setattr("convfy.xgboost.must_stay_sparse", lambda _: True)
    model = fitted(xgboost.BoostedClassifier(n_estimators=10), sparse.csr_matrix(X), GRADE)
    assert_agrees(model, X, exported=to_onnx(model, sparse.csr_matrix(X)))


@pytest.mark.parametrize("are_features", [True, False])
@pytest.mark.parametrize(
    "build",
    [
        lambda costs: ConvFYClassifier(costs, strength=2),
        lambda costs: lightgbm.BoostedClassifier(costs, n_estimators=10),
        lambda costs: DecisionClassifier(
            make_pipeline(StandardScaler(), LogisticRegression()), costs
        ),
        lambda costs: DecisionClassifier(
            LogisticRegression(max_iter=999), metrics.Capacity(0.1, costs)
        ),
    ],
)
@pytest.mark.each_value
def test_costs_are_read_from_their_columns(build, are_features):
    costs = CostColumns(20, "amount", 5, pos_label="fraud", are_features=are_features)
    assert_agrees(fitted(build(costs), NUMBERS, STATUS), NUMBERS)


def test_other_costs_per_row_are_an_input():
    costs = np.random.default_rng(1).random((ROWS, 3, 3)) * (1 - np.eye(3))
    model = fitted(ConvFYClassifier(COSTS, strength=1), X, GRADE, costs=costs[TRAIN])
    assert_agrees(model, X, costs)
    with pytest.raises(ValueError, match="needs costs="):
        to_onnx(model, X)
    model = fitted(ConvFYClassifier(lambda rows: costs[: len(rows)]), X, GRADE)
    assert_array_equal(run(to_onnx(model, X), X, costs=costs)[0], model.predict(X))


def encoder(indicates=False):
    numbers = make_pipeline(SimpleImputer(add_indicator=indicates), StandardScaler())
    text = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    return make_column_transformer((numbers, ["signal a", "count", "amount"]), (text, ["city"]))


@pytest.mark.parametrize(
    ("estimator", "goal", "rows", "labels"),
    [
        (LogisticRegression(class_weight="balanced"), COSTS, X, GRADE),
        (LogisticRegression(), metrics.MacroF1(), X, GRADE),
        (LogisticRegression(), metrics.PrecisionAtRecall(0.8, pos_label="fraud"), X, STATUS),
        (RandomForestClassifier(10, min_samples_leaf=9, random_state=0), TREE, X, GRADE),
        (make_pipeline(encoder(), LogisticRegression()), metrics.Coverage(0.7), TABLE, GRADE),
        (
            LGBMClassifier(n_estimators=9, verbose=-1),
            COSTS,
            TABLE.iloc[:, :5].astype({"city": "category"}),
            GRADE,
        ),
        (XGBClassifier(n_estimators=9), COSTS, NUMBERS, GRADE),
        (ConvFYClassifier(), metrics.BalancedAccuracy(), NUMBERS, GRADE),
        (ConvFYClassifier(tasks.Hamming()), metrics.MicroF1(), X, np.c_[RISK > 2, RISK < 0] * 1),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_decision_classifier_around_any_model(estimator, goal, rows, labels):
    assert_agrees(fitted(DecisionClassifier(estimator, goal, cv=2), rows, labels), rows)


def test_a_frozen_model_that_lacks_one_of_the_tasks_classes():
    inner = LogisticRegression().fit(X[GRADE != "mid"], GRADE[GRADE != "mid"])
    model = DecisionClassifier(FrozenEstimator(inner), COSTS, calibrate=False).fit(X, GRADE)
    assert_agrees(model, X)


@pytest.mark.parametrize(
    "goal", [COSTS, tasks.TopK(2), metrics.SelectiveError(0.2), metrics.MacroF1()]
)
def test_a_rule_with_its_correction(goal):
    warped = fitted(LogisticRegression(), X, GRADE).predict_proba(X) ** 2 * [1, 30, 1]
    warped /= warped.sum(axis=1, keepdims=True)
    rule = fitted(DecisionRule(goal), warped, GRADE, classes=sorted(LEVELS))
    assert rule.correction_ is not None
    exported = assert_agrees(rule, warped)
    decisions, probabilities = run(exported, np.log(warped[:2]))  # logits, by mistake
    assert (decisions == "").all()
    assert np.isnan(probabilities).all()


def test_a_pipeline_and_a_search():
    table = with_gaps().assign(city=TABLE.city)
    model = make_pipeline(encoder(True), xgboost.BoostedClassifier(COSTS, n_estimators=10))
    search = GridSearchCV(model, {"boostedclassifier__strength": [1]}, cv=2)
    assert_agrees(fitted(search, table, GRADE), table)


@pytest.mark.parametrize(
    "last",
    [
        ConvFYClassifier(COSTS),
        lightgbm.BoostedClassifier(TREE, n_estimators=5),
        DecisionClassifier(LogisticRegression(), COSTS),
    ],
)
def test_skl2onnx_converts_a_whole_pipeline(last):
    table = TABLE[["signal a", "count", "amount", "city"]].astype({"count": float})
    table = table.astype(dict.fromkeys(table.columns[:3], np.float32))
    model = fitted(make_pipeline(encoder(), last), table, GRADE)
    assert_agrees(model, table, exported=skl2onnx.to_onnx(model, table.astype({"city": object})))


def test_a_row_without_finite_scores_gets_no_decision():
    rows = np.array([[np.nan, 0, 0, 0], [0, -np.inf, 0, 0]])
    for labels, mark in ((GRADE, ""), (RISK > 0, np.iinfo(np.int64).min)):
        exported = to_onnx(fitted(ConvFYClassifier(tasks.Reject(0.2)), X, labels), X)
        decisions, probabilities = run(exported, rows)
        assert decisions.tolist() == [mark, mark]
        assert np.isnan(probabilities).all()


def test_ties_that_the_graph_cannot_break_are_not_hidden():
    model = DecisionClassifier(DecisionTreeClassifier(max_depth=1), metrics.Coverage(0.8))
    fitted(model, X, GRADE)
    with (
        pytest.warns(UserWarning, match="hash"),
        pytest.raises(ValueError, match="tie at a budget"),
    ):
        to_onnx(model, X)


@pytest.mark.parametrize(
    ("model", "labels", "message"),
    [
        (ConvFYClassifier(tasks.FBeta()), np.c_[RISK > 0, RISK > 1], "FBeta cannot be exported"),
        (lightgbm.BoostedClassifier(n_estimators=2, linear_tree=True), GRADE, "linear_tree"),
        (
            xgboost.BoostedClassifier(n_estimators=2, multi_strategy="multi_output_tree"),
            GRADE,
            "multi_output_tree",
        ),
        (
            make_pipeline(FunctionTransformer(np.tanh), ConvFYClassifier()),
            GRADE,
            "FunctionTransformer",
        ),
    ],
)
def test_what_cannot_be_exported_is_refused_by_name(model, labels, message):
    with pytest.raises(NotImplementedError, match=message):
        to_onnx(fitted(model, X, labels), X)


def with_later_gaps(table):
    """The first rows, which are the export's sample, stay whole."""
    return table.mask((rng.random(table.shape) < 0.1) & (np.arange(ROWS) >= 5)[:, None])


@pytest.mark.parametrize("trees", [20, 50])
def test_a_forest_decides_its_unanimous_rows_and_those_with_gaps(trees):
    rows = with_later_gaps(pd.DataFrame(X)).to_numpy()
    forest = RandomForestClassifier(trees, random_state=0)
    model = fitted(DecisionClassifier(forest, tasks.Reject(0.21), cv=2), rows, X[:, 0] > 0)
    assert (model.estimator_.predict_proba(rows[NEW]) == 1).any()
    assert_agrees(model, rows)


@pytest.mark.parametrize("gap", ["", "nan", "None"])
@pytest.mark.parametrize(
    "encoder",
    [
        OneHotEncoder(handle_unknown="ignore"),
        OneHotEncoder(handle_unknown="infrequent_if_exist", max_categories=4),
        make_pipeline(SimpleImputer(strategy="most_frequent"), OneHotEncoder(drop="first")),
    ],
    ids=["plain", "infrequent", "imputed"],
)
@pytest.mark.each_value
def test_encoders_take_missing_text_and_fractions(encoder, gap):
    table = with_later_gaps(pd.DataFrame({"city": TABLE.city, "size": TABLE["count"] / 2}))
    if isinstance(encoder, OneHotEncoder):
        table.iloc[-3:] = "Rome", 1.25
    columns = make_column_transformer((encoder, ["city"]), (encoder, ["size"]))
    model = fitted(make_pipeline(columns, ConvFYClassifier(COSTS)), table, GRADE)
    found = run(to_onnx(model, table[:5]), table[NEW].fillna({"city": gap}))
    assert_array_equal(found[0], model.predict(table[NEW]))
    assert_allclose(found[1], model.predict_proba(table[NEW]), atol=1e-9)


def test_a_row_that_python_would_refuse_gets_no_decision():
    encoded = fitted(make_pipeline(OneHotEncoder(), ConvFYClassifier()), X[:, 1:2], GRADE)
    boosted = DecisionClassifier(GradientBoostingClassifier(n_estimators=3), COSTS, cv=2)
    for model, bad in ((encoded, 0.5), (fitted(boosted, X[:, 1:2], GRADE), np.nan)):
        decisions, probabilities = run(to_onnx(model, X[:5, 1:2]), np.array([[1.0], [bad]]))
        assert decisions.tolist() == [model.predict([[1.0]])[0], ""]
        assert np.isnan(probabilities).all(axis=1).tolist() == [False, True]


def test_the_file_runs_without_convfy(tmp_path):
    table = polars.from_pandas(NUMBERS)
    model = ConvFYClassifier(COSTS).fit(table, GRADE)
    onnx.save(to_onnx(model, table), tmp_path / "model.onnx")
    np.savez(
        tmp_path / "rows.npz", **{name: it.to_numpy()[:9, None] for name, it in NUMBERS.items()}
    )
    program = (
        "import numpy, onnxruntime; session = onnxruntime.InferenceSession('model.onnx'); "
        "print(*session.run(['decision'], dict(numpy.load('rows.npz')))[0])"
    )
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout.split() == model.predict(table[:9]).tolist()
