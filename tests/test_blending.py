"""The weights of a blend, and the boosted classifier that tunes itself."""

import dask.array
import numpy as np
import pandas as pd
import pytest
from cases import CASES, CLASS_CASES, rng_for
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.datasets import load_iris, make_classification
from sklearn.model_selection import KFold
from sklearn.utils.estimator_checks import check_estimator

from convfy import ConvFY, lightgbm, xgboost
from convfy.blending import blend_weights
from convfy.tasks import CostMatrix

X, Y = make_classification(300, 6, n_informative=4, n_classes=3, flip_y=0.1, random_state=0)
TASK = CostMatrix([[0, 1, 4], [9, 0, 1], [2, 6, 0]])
LOSSES = rng_for("blend").random((6, 400)) + np.linspace(0, 0.08, 6)[:, None]
each_library = pytest.mark.parametrize("module", [lightgbm, xgboost], ids=["lightgbm", "xgboost"])


def test_weights_follow_the_paired_t_statistic():
    best = LOSSES.mean(axis=1).argmin()
    t = np.nan_to_num([stats.ttest_rel(rows, LOSSES[best]).statistic for rows in LOSSES])
    expected = np.exp(-(t**2) / 2) * (t < 2)
    assert 1 < np.count_nonzero(expected) < 6
    assert_allclose(blend_weights(LOSSES), expected / expected.sum(), rtol=0.01)


def test_weights_ignore_the_unit_of_the_loss_and_count_repeated_rows():
    counts = np.arange(400) % 3
    assert_allclose(blend_weights(100 * LOSSES - 7), blend_weights(LOSSES))
    assert_allclose(blend_weights(LOSSES, counts), blend_weights(LOSSES.repeat(counts, axis=1)))
    assert_allclose(blend_weights(LOSSES, np.full(400, 1 / 400)), blend_weights(LOSSES))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0, 1],), r"shape \(models, rows\)"),
        (([[0, np.nan]],), r"losses\[0, 1\] is nan"),
        (([[0, 1]], [1]), r"sample_weight must have shape \(2,\)"),
        (([[0, 1]], [1, -1]), "not negative"),
    ],
)
def test_bad_losses_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        blend_weights(*arguments)


@pytest.mark.parametrize("name", CLASS_CASES)
def test_averaged_scores_keep_their_mean_at_the_averaged_strength(name):
    task, means = CASES[name].task, CASES[name].draw_distributions(rng_for(name))[1]
    scores = 0.75 * ConvFY(task, 0).scores_for(means) + 0.25 * ConvFY(task, 6).scores_for(means)
    assert_allclose(ConvFY(task, 1.5).predict_proba(scores), means, atol=1e-6)


@each_library
def test_tuned_trees_are_the_average_of_separate_fits(module):
    folds, shared = KFold(3), {"n_estimators": 40, "early_stopping_rounds": 40, "n_jobs": 1}
    grid = {"strength": [0, 1], "max_depth": [2]}
    model = module.BoostedClassifierCV(TASK, param_grid=grid, cv=folds, **shared).fit(X, Y)
    losses, scores = [], []
    for strength, candidate in zip((0, 1), model.candidates_, strict=True):
        member = module.BoostedClassifier(TASK, strength=strength, max_depth=2, **shared)
        curve, rows = 0, []
        for train, test in folds.split(X):
            member.fit(X[train], Y[train], eval_set=[(X[test], Y[test])])
            curve += np.array(member.evals_result_[0])
            rows.extend(TASK.loss(member.predict(X[test]), Y[test]))
        assert curve[candidate["n_estimators"] - 1] == pytest.approx(curve.min())
        losses.append(rows)
        member.set_params(early_stopping_rounds=None, **candidate)
        scores.append(member.fit(X, Y).decision_function(X))
    weights = blend_weights(losses)
    assert weights.all()
    assert_allclose(model.weights_, weights)
    assert model.best_params_ is model.candidates_[np.mean(losses, axis=1).argmin()]
    expected = np.tensordot(weights, scores, 1)
    assert_allclose(model.predict_proba(X), ConvFY(TASK, weights[1]).predict_proba(expected))


@each_library
@pytest.mark.full(when=lambda case: case.module is lightgbm)
def test_the_default_grid_takes_a_table_with_text_and_a_class_of_one_row(module):
    frame = pd.DataFrame({"kind": np.array(["a", "b", None])[np.arange(181) % 3], "size": 1.0})
    y = np.r_[np.array(["x", "y", "z"])[np.arange(180) % 3], ["rare"]]
    model = module.BoostedClassifierCV(early_stopping_rounds=5, n_jobs=1).fit(frame, y)
    assert [settings["strength"] for settings in model.candidates_] == [4] * 4
    assert_array_equal(model.predict(frame)[:180], y[:180])
    assert_array_equal(model.estimators_[model.weights_.argmax()].predict(frame)[:180], y[:180])


@each_library
@pytest.mark.parametrize("rows", [30, 50, 70])
@pytest.mark.full(when=lambda case: case.rows > 30 or case.module is xgboost)
def test_a_small_table_is_learned(module, rows):
    features, y = load_iris(return_X_y=True)
    train, test = np.split(np.random.default_rng(0).permutation(150), [rows])
    model = module.BoostedClassifierCV(n_estimators=100, n_jobs=1).fit(features[train], y[train])
    assert model.score(features[test], y[test]) > 0.85


@pytest.mark.parametrize(
    ("settings", "features", "message"),
    [
        ({"param_grid": {"entropy": ["squared"]}}, X, "all candidates share entropy"),
        ({"param_grid": []}, X, "no candidates"),
        ({"param_grid": {"objective": ["binary"]}}, X, "objective='binary' cannot be used"),
        ({"param_grid": {"strenght": [0]}}, X, "strenght is no parameter"),
        ({"cv": 1}, X, "cv must be a whole number of at least 2"),
        ({"early_stopping_rounds": None}, X, "early_stopping_rounds must be a whole number"),
        ({}, dask.array.from_array(X), "does not work with Dask"),
    ],
)
def test_bad_settings_are_named(settings, features, message):
    with pytest.raises(ValueError, match=message):
        lightgbm.BoostedClassifierCV(**settings).fit(features, Y)


@pytest.mark.filterwarnings("ignore")
def test_scikit_learn_checks():
    grid = {"strength": [0, 4]}
    model = lightgbm.BoostedClassifierCV(param_grid=grid, n_estimators=5, cv=2, n_jobs=1)
    results = check_estimator(model, on_fail=None)
    assert len(results) > 50
    # LightGBM's bins and leaves count rows, so a weight of 2 is not a repeated row.
    assert {r["check_name"] for r in results if r["status"] == "failed"} == {
        f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse")
    }
