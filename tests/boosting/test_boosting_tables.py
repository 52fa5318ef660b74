"""How the boosters read tables and sparse matrices, and what `booster_` knows of them."""

import io
import tracemalloc
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xgboost as xgb
from boosting_cases import FAST, X, Y, counts, each_library, table
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from convfy import lightgbm, xgboost

KINDS = np.arange(300) % 3


@each_library
def test_numbers_held_as_objects_and_sparse_arrays_are_numbers(module):
    objects = pd.DataFrame(X).astype(object)
    objects[0], objects.iloc[0, 1], numbers = objects[0].map(Decimal), pd.NA, X.copy()
    numbers[0, 1] = np.nan
    model = module.BoostedClassifier(**FAST)
    expected = model.fit(numbers[:400], Y[:400], eval_set=None).predict_proba(numbers)
    assert_allclose(model.predict_proba(sparse.csr_array(numbers)), expected)
    assert_allclose(model.fit(objects[:400], Y[:400]).predict_proba(objects), expected)


@each_library
def test_text_columns_and_missing_cells(module):
    frame, y = table()
    model = module.BoostedClassifier(n_estimators=40, n_jobs=1).fit(frame, y)
    assert model.score(frame, y) == 1
    some = frame[2:5].astype({"kind [x]": "category"})  # other codes than in training
    assert_array_equal(model.predict_proba(some), model.predict_proba(frame)[2:5])
    unseen = frame[6:7].assign(**{"kind [x]": "new"})
    assert_array_equal(model.predict_proba(unseen), model.predict_proba(frame[6:7]))


@each_library
@pytest.mark.parametrize(
    "convert",
    [
        pl.from_pandas,
        lambda frame: pl.from_pandas(frame).cast({"kind [x]": pl.Categorical}),
        pa.table,
        lambda frame: pa.record_batch(frame.astype({"kind [x]": "category"})),
    ],
    ids=["polars", "polars-categorical", "arrow", "arrow-dictionary"],
)
def test_polars_and_arrow_text_is_read_as_pandas_text(module, convert):
    frame, y = table()
    frame = frame.drop(columns="band")
    by_pandas = module.BoostedClassifier(**FAST).fit(frame, y)
    model = module.BoostedClassifier(**FAST).fit(convert(frame), y, eval_set=[(convert(frame), y)])
    assert_array_equal(model.decision_function(frame), by_pandas.decision_function(frame))
    assert_array_equal(by_pandas.predict(convert(frame[3:20])), by_pandas.predict(frame[3:20]))


@pytest.mark.parametrize(
    ("features", "message"),
    [
        (pl.DataFrame({"day": KINDS}).cast(pl.Date), "column 'day' has type date"),
        (pa.table({"day": pa.array(KINDS.astype("M8[D]"))}), "column 'day' has type date"),
        (pl.DataFrame({"tags": [[1, 2]] * 300}), "column 'tags' must hold one number or category"),
        (pl.LazyFrame({"size": KINDS}), "lazy frame"),
    ],
)
def test_what_no_tree_can_split_is_named(features, message):
    with pytest.raises(TypeError, match=message):
        lightgbm.BoostedClassifier().fit(features, KINDS)


@each_library
@pytest.mark.parametrize(
    "names",
    [["01", "02", "10"], ["1.50", "2.50", "3"], ["TRUE", "FALSE", "TRUE"], ["1", "01", "2"]],
)
def test_categories_that_a_csv_reader_has_parsed_are_refused(module, names):
    frame = pd.DataFrame({"branch": np.array(names)[KINDS]})
    model, text = module.BoostedClassifier(**FAST).fit(frame, KINDS), frame.to_csv(index=False)
    with pytest.raises(ValueError, match=r"column 'branch' has .* where training had the text"):
        model.predict(pd.read_csv(io.StringIO(text)))
    as_text = pd.read_csv(io.StringIO(text), dtype=str)
    assert_array_equal(model.decision_function(as_text), model.decision_function(frame))


def test_categories_that_keep_their_text_as_numbers_are_matched():
    frame = pd.DataFrame({"code": np.array(["1", "2.5", "x"])[KINDS]})
    model = lightgbm.BoostedClassifier(**FAST).fit(frame, KINDS)
    assert model.predict(pd.DataFrame({"code": [2.5, 1]})).tolist() == [1, 0]
    unseen, missing = model.decision_function(pd.DataFrame({"code": ["2.50", None]}))
    assert_array_equal(unseen, missing)


def test_text_in_a_column_of_numbers_is_named():
    model = lightgbm.BoostedClassifier(**FAST).fit(pd.DataFrame({"size": KINDS}), KINDS)
    with pytest.raises(ValueError, match="column 'size' held numbers in training"):
        model.predict(pd.DataFrame({"size": ["large"]}))


@each_library
def test_the_booster_knows_its_columns_and_categories(module, tmp_path):
    kinds = pd.Categorical.from_codes(KINDS, ["pine", "ash", "oak"])  # not in sorted order
    frame = pd.DataFrame({"age": X[:300, 0], "kind": kinds, "a[0]": 1.0, "a_0_": 2.0})
    model = module.BoostedClassifier(**FAST).fit(frame, KINDS)
    model.save_model(tmp_path / "model")
    names = ["age", "kind", "a_0__", "a_0_"]
    for booster in (model.booster_, model.load_model(tmp_path / "model").booster_):
        predict = booster.predict if module is lightgbm else booster.inplace_predict
        outputs = predict(frame.set_axis(names, axis=1))
        assert_allclose(outputs + model.start_, model.decision_function(frame), atol=1e-6)
        assert (booster.feature_name() if module is lightgbm else booster.feature_names) == names


@pytest.mark.parametrize(
    ("module", "values", "refusal"),
    [
        (lightgbm, [30, 4, 100], None),
        (lightgbm, ["ü", "é", "z"], None),
        (lightgbm, pd.interval_range(8, 11), "categorical_feature do not match"),
        (xgboost, [30, 4, 100], "data type doesn't match"),
        (xgboost, ["tea", "café", "milk"], "not in the training set"),
    ],
)
def test_the_booster_reads_other_categories_rightly_or_not_at_all(module, values, refusal):
    frame = pd.DataFrame({"kind": pd.Categorical.from_codes(KINDS, values)})
    model = module.BoostedClassifier(**FAST).fit(frame, KINDS)
    predict = model.booster_.predict if module is lightgbm else model.booster_.inplace_predict
    if refusal:
        with pytest.raises(ValueError, match=refusal):
            predict(frame)
    else:
        assert_allclose(predict(frame) + model.start_, model.decision_function(frame))


def test_xgboost_reads_sparse_zeros_as_it_reads_dense_ones():
    features, y = counts()
    features[::7, 0] = np.nan
    own = xgb.XGBClassifier(**FAST).fit(features, y).predict_proba(features)
    for fitted in (features, sparse.csr_array(features)):
        model = xgboost.BoostedClassifier(strength=0, **FAST)
        model.fit(fitted, y, eval_set=[(features, y), (sparse.csc_matrix(features), y)])
        assert model.evals_result_[0] == model.evals_result_[1]
        for given in (features, sparse.coo_matrix(features)):
            assert_allclose(model.predict_proba(given), own, atol=1e-5)


@pytest.mark.parametrize("fitted_rows", [60, 12000], ids=["made dense", "kept sparse"])
def test_xgboost_never_makes_a_large_sparse_matrix_dense(fitted_rows, tmp_path):
    y = np.arange(12000) % 3 == 0
    # The rows of the other class store a zero, which must count as the zeros that are left out.
    wide = sparse.csr_matrix((1.0 * y, (np.arange(12000), np.zeros(12000))), (12000, 3000))
    model = xgboost.BoostedClassifier(n_estimators=3, max_depth=1, learning_rate=1, n_jobs=1)
    tracemalloc.start()
    try:
        predicted = model.fit(wide[:fitted_rows], y[:fitted_rows]).predict(wide)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_array_equal(predicted, y)
    assert peak < 12000 * 3000 * 4 / 3
    model.save_model(tmp_path / "model")
    dense = wide[:9].toarray()
    for loaded in (model, model.load_model(tmp_path / "model")):
        for given in (dense, sparse.csr_matrix(dense)):
            assert_array_equal(loaded.decision_function(given), model.decision_function(wide[:9]))


def tuned_with(**fixed):
    seed, grid = fixed.pop("random_state", None), {name: [it] for name, it in fixed.items()}
    return xgboost.BoostedClassifierCV(n_estimators=10, param_grid=grid, random_state=seed)


@pytest.mark.parametrize("kind", [xgboost.BoostedClassifier, tuned_with])
def test_xgboosts_constraints_name_the_columns(kind):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(400, 3)), columns=["b", "a", "c<"])
    labels = np.sin(3 * frame.a) + frame.a + frame.b * frame["c<"] > 0
    named = {"monotone_constraints": {"a": 1}, "interaction_constraints": [["a"], ["b", "c<"]]}
    placed = {"monotone_constraints": "(0,1,0)", "interaction_constraints": "[[1], [0, 2]]"}
    by_name, by_place = (kind(random_state=0, **it).fit(frame, labels) for it in (named, placed))
    assert_array_equal(by_name.predict_proba(frame), by_place.predict_proba(frame))
    rising = by_name.predict_proba((0 * frame).assign(a=np.linspace(-3, 3, 400)))[:, 1]
    assert np.diff(rising).min() >= 0 < np.ptp(rising)
    with pytest.raises(ValueError, match="not a subset of training data feature names"):
        kind(monotone_constraints={"d": 1}).fit(frame, labels)
