"""The boosters: objectives, early stopping, tables, model files and Dask."""

import json
from decimal import Decimal
from pathlib import Path

import dask.array
import dask.dataframe
import distributed
import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.datasets import make_classification
from sklearn.utils.estimator_checks import check_estimator

from convfy import lightgbm, xgboost
from convfy.boosting import storage
from convfy.entropies import Tsallis
from convfy.tasks import CostMatrix, Hamming, Ordinal, Reject, TopK

X, Y = make_classification(600, 6, n_informative=4, n_classes=3, weights=[0.6, 0.3], random_state=0)
NAMES = np.array(["pine", "ash", "oak"])
TASK = CostMatrix([[0, 1, 4], [9, 0, 1], [2, 6, 0]])
FAST = {"n_estimators": 10, "n_jobs": 1}
each_library = pytest.mark.parametrize("module", [lightgbm, xgboost], ids=["lightgbm", "xgboost"])


def train(module, objective, params, rounds, weight=None, costs=None):
    """Train through the library's own call; return the raw outputs and the metric's history."""
    history, params = {}, params | {"n_jobs": 1, "verbosity": -(module is lightgbm)}
    data = (lgb.Dataset if module is lightgbm else xgb.DMatrix)(X, Y, weight=weight)
    if costs is not None:
        objective.attach_costs(data, costs)
    if module is lightgbm:
        options = {"feval": objective.metric, "callbacks": [lgb.record_evaluation(history)]}
        return lgb.train(params, data, rounds, [data], **options).predict(X), history["training"]
    options = {"obj": objective, "custom_metric": objective.metric, "evals_result": history}
    booster = xgb.train(params, data, rounds, evals=[(data, "own")], verbose_eval=False, **options)
    return booster.predict(data), history["own"]


@each_library
@pytest.mark.parametrize("classes", [2, 3])
def test_strength_0_is_the_librarys_own_objective(module, classes):
    own = (
        lgb.LGBMClassifier(verbosity=-1, **FAST)
        if module is lightgbm
        else xgb.XGBClassifier(**FAST)
    )
    y, weights = np.minimum(Y, classes - 1), 1.0 + np.arange(600) % 3
    ours = module.BoostedClassifier(strength=0, **FAST).fit(X, y, weights)
    assert_allclose(
        ours.predict_proba(X), own.fit(X, y, sample_weight=weights).predict_proba(X), atol=1e-4
    )


@each_library
@pytest.mark.parametrize("entropy", ["shannon", "squared"])
def test_from_zero_scores_the_loss_falls_in_every_round(module, entropy):
    objective = module.Objective(entropy=entropy)
    objective.start = np.zeros(3)
    outputs = [
        np.zeros((600, 3)),
        *(train(module, objective, objective.params(), n)[0] for n in (1, 2, 3)),
    ]
    assert (
        np.diff([objective.loss(objective.scores(raw), Y).mean() for raw in outputs]) < -1e-3
    ).all()


@each_library
@pytest.mark.parametrize("with_costs", [False, True])
def test_the_native_call_gives_the_classifiers_model_and_reports_the_tasks_loss(module, with_costs):
    weights = 1.0 + Y
    costs = TASK.costs * np.linspace(1, 9, 600)[:, None, None] if with_costs else None
    objective = module.Objective(TASK)
    outputs, history = train(
        module, objective, objective.prepare(Y, weights, costs), 10, weights, costs
    )
    model = module.BoostedClassifier(TASK, **FAST).fit(X, Y, weights, costs)
    assert_allclose(
        objective.predict_proba(outputs, costs), model.predict_proba(X, costs), atol=1e-5
    )
    assert_array_equal(objective.predict(outputs, costs), model.predict(X, costs))
    assert list(history) == ["task_loss"]
    assert history["task_loss"][-1] == pytest.approx(-model.score(X, Y, weights, costs), abs=1e-6)


@each_library
def test_costs_are_neither_forgotten_nor_left_over(module):
    costs, objective = np.tile(TASK.costs, (600, 1, 1)), module.Objective()
    with pytest.raises(ValueError, match="call attach_costs"):
        train(module, objective, objective.prepare(Y, costs=costs), 1)
    data = (
        lgb.Dataset(X, Y, params={"verbosity": -1}).construct()
        if module is lightgbm
        else xgb.DMatrix(X, Y)
    )
    objective.attach_costs(data, costs)
    data.set_weight(1.0 + Y)
    outputs = np.tile([9.0, 0, 0], (600, 1))
    assert objective.metric(outputs, data)[1] == pytest.approx(
        np.average(TASK.costs[Y, 0], weights=1 + Y)
    )
    assert module.Objective().metric(outputs, data)[1] == pytest.approx(
        np.average(Y > 0, weights=1 + Y)
    )


@each_library
def test_early_stopping_keeps_the_best_round_on_the_last_set(module):
    model = module.BoostedClassifier(TASK, n_estimators=500, early_stopping_rounds=8, n_jobs=1)
    model.fit(X[:400], Y[:400], eval_set=[(X[:5], Y[:5]), (X[400:], Y[400:])])
    curve = model.evals_result_[1]
    assert len(curve) == model.n_iter_ + 8
    assert curve[model.n_iter_ - 1] == pytest.approx(min(curve))
    assert model.score(X[400:], Y[400:]) == pytest.approx(-min(curve), abs=1e-6)


@each_library
def test_early_stopping_outlasts_the_rounds_in_which_no_decision_changes(module):
    x, y = np.c_[np.arange(9000) % 3], np.arange(9000) % 3 == 0
    options = {"strength": 4, "learning_rate": 0.1, "early_stopping_rounds": 3, "n_jobs": 1}
    model = module.BoostedClassifier(**options).fit(x, y, eval_set=[(x, y)])
    assert model.evals_result_[0][:5] == pytest.approx([1 / 3] * 5)
    assert model.predict_proba(x)[np.arange(9000), 1 * y].min() > 0.9


def table():
    """The class is the kind, or where that is missing, whether the size is."""
    kinds = np.array(["k5", "k0", "k3", "k1", "k4", "k2", None])[np.arange(700) % 7]
    frame = pd.DataFrame({"kind [x]": kinds, "size": np.where(np.arange(700) % 2, np.nan, 1.0)})
    frame["band"] = pd.cut(np.arange(700), 2)
    return frame, NAMES[
        np.where(np.arange(700) % 7 == 6, np.arange(700) % 2, np.arange(700) % 7 % 3)
    ]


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
    "task",
    [
        None,
        Reject(0.2),
        TopK(2),
        Ordinal(levels=NAMES),
        CostMatrix(TASK.costs[:, :2] + 0.1, NAMES, [0, "x=1"]),
    ],
    ids=repr,
)
def test_the_model_file_loses_nothing_and_is_the_librarys_own(module, task, tmp_path):
    (frame, y), path = table(), tmp_path / "model.json"
    model = module.BoostedClassifier(task, strength=2, entropy=Tsallis(), max_depth=3, **FAST)
    model.fit(frame, y).save_model(path)
    loaded = module.BoostedClassifier.load_model(path)
    assert loaded.get_params() == model.get_params()
    assert loaded.feature_names_in_.tolist() == frame.columns.tolist()
    for method in ("predict", "predict_proba", "decision_function"):
        assert_array_equal(
            getattr(loaded, method)(frame), getattr(model, method)(frame), strict=True
        )
    native = (lgb.Booster if module is lightgbm else xgb.Booster)(model_file=path)
    assert (native.current_iteration() if module is lightgbm else native.num_boosted_rounds()) == 10


@each_library
def test_a_stored_file_of_format_1_opens(module):
    folder, name = Path(__file__).parent / "data", module.__name__.rpartition(".")[2]
    model = module.BoostedClassifier.load_model(folder / f"{name}_format_1.model")
    expected = json.loads((folder / "format_1_predictions.json").read_text())[name]
    assert model.predict(table()[0][:7]).tolist() == expected["predict"]
    assert_allclose(model.predict_proba(table()[0][:7]), expected["predict_proba"], atol=1e-6)


@each_library
def test_files_that_cannot_be_read_or_written_are_refused(module, tmp_path, monkeypatch):
    model, path = module.BoostedClassifier(**FAST).fit(X, Y), tmp_path / "model.json"
    model.booster_.save_model(path)
    with pytest.raises(ValueError, match="not written by BoostedClassifier"):
        model.load_model(path)
    with monkeypatch.context() as patch:
        patch.setattr(storage, "FORMAT_VERSION", 3)
        model.save_model(path)
    with pytest.raises(ValueError, match="has format version 3"):
        model.load_model(path)
    before = path.read_bytes()
    with pytest.raises(TypeError, match="pickle this model instead"):
        model.set_params(task=type("Own", (Reject,), {})(0.2)).fit(X, Y).save_model(path)
    assert path.read_bytes() == before


@each_library
def test_bad_settings_are_named(module):
    for settings, y, message in [
        ({"objective": "multiclass"}, Y, "objective='multiclass' cannot be used"),
        ({"class_weight": "balanced"}, Y, "class_weight='balanced' cannot be used"),
        ({"booster": "gblinear"}, Y, "has no trees"),
        ({"early_stopping_rounds": 5}, Y, "needs an eval_set"),
        ({"task": Hamming()}, np.eye(3)[Y], "boosting needs a task with one class in each row"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            module.BoostedClassifier(**settings).fit(X, y)
    with pytest.raises(ValueError, match="in eval_set: y has 3"):
        module.BoostedClassifier().fit(X, Y, eval_set=[(X, Y + 1)])
    assert clone(module.BoostedClassifier().set_params(max_depth=2)).get_params()["max_depth"] == 2


@pytest.mark.filterwarnings("ignore")  # Dask and the libraries talk about ports and threads
def test_two_dask_workers(monkeypatch):
    frame, y = table()
    coarse = X.round().clip(-1, 1)  # so that every worker finds the same bins
    order = np.argsort(y, kind="stable")  # so that each part lacks a class
    frame, y = frame.iloc[order, :2].reset_index(drop=True), y[order]
    cluster = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with distributed.Client(**cluster) as client:
        for module in (lightgbm, xgboost):
            parts = [
                client.scatter(coarse[half::2], workers=[w])
                for half, w in enumerate(client.nthreads())
            ]
            features = dask.array.concatenate(
                [dask.array.from_delayed(part, (300, 6), float) for part in parts]
            )
            labels, local = np.r_[Y[::2], Y[1::2]], np.r_[coarse[::2], coarse[1::2]]
            # Shallow trees: near the least size of a leaf, workers count rows in their own way.
            spread = module.BoostedClassifier(TASK, n_estimators=5, max_depth=2).fit(
                features, labels, 1.0 + labels
            )
            single = clone(spread).fit(local, labels, 1.0 + labels)
            assert_array_equal(spread.predict(features), spread.predict(local))
            assert_allclose(spread.predict_proba(local), single.predict_proba(local), atol=1e-4)

            rows = dask.dataframe.from_pandas(frame, npartitions=2)
            model = module.BoostedClassifier(n_estimators=40).fit(
                rows, dask.array.from_array(y, 350)
            )
            assert model.score(frame, y) > 0.9


@each_library
@pytest.mark.filterwarnings("ignore")
def test_scikit_learn_checks(module):
    results = check_estimator(module.BoostedClassifier(**FAST), on_fail=None)
    assert len(results) > 50
    assert {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"} == {}
