"""The boosters: objectives, weights, costs, early stopping and settings."""

import pickle

import lightgbm as lgb
import numpy as np
import pytest
import xgboost as xgb
from boosting_cases import FAST, TASK, X, Y, each_library
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.utils.estimator_checks import check_estimator

from convfy import ConvFY, lightgbm, xgboost
from convfy.tasks import CostMatrix, Hamming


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


@each_library
@pytest.mark.filterwarnings("ignore")
def test_scikit_learn_checks(module):
    results = check_estimator(module.BoostedClassifier(**FAST), on_fail=None)
    assert len(results) > 50
    assert {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"} == {}


@each_library
@pytest.mark.parametrize("is_prepared_with_them", [False, True])
def test_the_native_call_takes_weights_in_any_unit(module, is_prepared_with_them):
    weights, outputs = np.resize([0.5, 1.5], 600), []
    for scaled in (weights, weights / 2**24):
        objective = module.Objective(TASK)
        params = objective.prepare(Y, scaled if is_prepared_with_them else None)
        outputs.append(train(module, objective, params, 5, scaled)[0])
    assert_allclose(*outputs, atol=1e-6)


@each_library
def test_early_stopping_takes_weights_in_any_unit(module):
    weights, fits = np.resize([0.5, 1.5], 300), []
    for scaled in (weights, weights / 2**200):  # below the range of float32
        model = module.BoostedClassifier(TASK, early_stopping_rounds=3, **FAST)
        fits.append(model.fit(X[:300], Y[:300], scaled, eval_set=[(X[300:], Y[300:], scaled)]))
    assert_allclose(fits[1].evals_result_, fits[0].evals_result_)
    assert_allclose(fits[1].decision_function(X), fits[0].decision_function(X))


@each_library
@pytest.mark.parametrize("kind", ["BoostedClassifier", "BoostedClassifierCV", "Objective"])
def test_other_costs_at_prediction_leave_the_probabilities_right(module, kind):
    group, y = np.c_[np.arange(600) % 2], 1 * (np.arange(600) % 10 < 5)
    truth = np.where(group[:, 0], 0.4, 0.6)
    costs = np.tile([[0.0, 1], [2, 0]], (600, 1, 1))
    tripled = costs * [1, 3]
    if kind == "Objective":
        objective = module.Objective()
        data = (lgb.Dataset if module is lightgbm else xgb.DMatrix)(group, y)
        params = objective.prepare(y, costs=costs) | {
            "eta": 0.5,
            "verbosity": -(module is lightgbm),
        }
        objective.attach_costs(data, costs)
        if module is lightgbm:
            outputs = lgb.train(params, data, 20).predict(group)
        else:
            outputs = xgb.train(params, data, 20, obj=objective).predict(data)
        found = objective.predict_proba(outputs, tripled)
    else:
        rows = np.arange(600)
        tuner = {"param_grid": {"eta": [0.5]}, "cv": [(rows, rows)]}
        options = tuner if kind.endswith("CV") else {"eta": 0.5}
        model = getattr(module, kind)(n_estimators=20, n_jobs=1, **options)
        found = model.fit(group, y, costs=costs).predict_proba(group, tripled)
    assert_allclose(found[:, 1], truth, atol=1e-3)


@each_library
def test_a_given_strength_is_obeyed_and_fixed_costs_keep_the_usual_one(module):
    costs, few = np.tile(TASK.costs, (600, 1, 1)), {"n_estimators": 1, "n_jobs": 1}
    tuner = module.BoostedClassifierCV(param_grid={}, cv=2, **few)
    for model, usual in ((module.BoostedClassifier(**few), 1), (tuner, 4)):
        assert model.fit(X, Y).loss_.strength == usual
        assert model.set_params(strength=2).fit(X, Y, costs=costs).loss_.strength == 2
    given, default = module.Objective(strength=2), module.Objective()
    for objective in (given, default):
        objective.prepare(Y, costs=costs)
    assert (given.loss.strength, pickle.loads(pickle.dumps(default)).loss.strength) == (2, 0)
    default.prepare(Y)
    assert default.loss.strength == 1


@each_library
def test_the_metric_needs_no_surrogate_loss(module, monkeypatch):
    data = (lgb.Dataset if module is lightgbm else xgb.DMatrix)(X, Y, weight=np.full(600, 2))
    monkeypatch.setattr(ConvFY, "value_and_grad", None)
    found = module.Objective(TASK).metric(np.tile([9.0, 0, 0], (600, 1)), data)[1]
    assert found == pytest.approx(TASK.costs[Y, 0].mean())


@pytest.mark.parametrize("kind", ["classifier", "tuner", "native"])
@pytest.mark.parametrize(("costs", "rows"), [([[0, 20], [1, 0]], 70), ([[0, 1], [20, 0]], 60)])
def test_lightgbm_goes_on_until_no_row_is_on_the_linear_stretch(kind, costs, rows):
    features, species = load_iris(return_X_y=True)
    features, y, task = features[:rows], species[:rows], CostMatrix(costs)
    if kind == "native":
        objective = lightgbm.Objective(task, strength=4)
        params = objective.prepare(y) | {"verbosity": -1, "n_jobs": 1}
        booster = lgb.train(params, lgb.Dataset(features, y), 300)
        predicted = objective.predict(booster.predict(features))
    else:
        model = lightgbm.BoostedClassifier(task, strength=4, n_estimators=300, n_jobs=1)
        if kind == "tuner":
            folds = [(np.arange(rows), np.arange(rows))]
            model = lightgbm.BoostedClassifierCV(task, param_grid={}, cv=folds, n_jobs=1)
        predicted = model.fit(features, y).predict(features)
    assert_array_equal(predicted, y)


def test_early_stopping_allows_for_the_rounds_that_lightgbm_drops():
    # A tree that draws the second column cannot split, as its two values are too uneven.
    features, y = np.c_[X[:, :1] + X[:, 1:2], np.arange(600) % 100 == 0], Y == 0
    model = lightgbm.BoostedClassifier(
        strength=0, early_stopping_rounds=20, colsample_bytree=0.5, learning_rate=0.3, n_jobs=1
    )
    model.fit(features[:300], y[:300], eval_set=[(features[300:], y[300:])])
    best = len(model.evals_result_[0]) - 20
    fixed = clone(model).set_params(early_stopping_rounds=None, n_estimators=best)
    assert model.n_iter_ == fixed.fit(features[:300], y[:300]).n_iter_ < best


@pytest.mark.parametrize(
    ("module", "alias", "name", "value"),
    [
        (lightgbm, "early_stopping_round", "early_stopping_rounds", 2),
        (lightgbm, "n_iter_no_change", "early_stopping_rounds", 2),
        (lightgbm, "num_iterations", "n_estimators", 3),
        (lightgbm, "random_seed", "random_state", 7),
        (xgboost, "num_boost_round", "n_estimators", 3),
        (xgboost, "seed", "random_state", 7),
    ],
)
def test_an_alias_means_what_its_parameter_means(module, alias, name, value):
    by_alias, by_name = (
        module.BoostedClassifier(strength=4, colsample_bytree=0.5, max_depth=2, n_jobs=1, **it).fit(
            X[:400], Y[:400], eval_set=[(X[400:], Y[400:])]
        )
        for it in ({alias: value}, {name: value})
    )
    assert by_alias.n_iter_ == by_name.n_iter_ > 1
    assert_array_equal(by_alias.decision_function(X), by_name.decision_function(X))


@pytest.mark.parametrize(
    ("module", "settings", "message"),
    [
        (lightgbm, {"unbalance": True}, "unbalance=True cannot be used"),
        (lightgbm, {"unbalanced_sets": True}, "unbalanced_sets=True cannot be used"),
        (lightgbm, {"boost": "DART", "early_stopping": 2}, "DART changes earlier trees"),
        (
            lightgbm,
            {"n_estimators": 5, "max_iter": 6},
            "n_estimators=5 and max_iter=6 set the same",
        ),
        (lightgbm, {"num_trees": 0}, "num_trees must be a whole number"),
        (xgboost, {"one_drop": 1, "early_stopping_rounds": 2}, "DART changes earlier trees"),
        (xgboost, {"eta": 0.1, "learning_rate": 0.2}, "eta=0.1 and learning_rate=0.2 set the same"),
    ],
)
def test_no_alias_escapes_a_check(module, settings, message):
    with pytest.raises(ValueError, match=message):
        module.BoostedClassifier(**settings).fit(X, Y, eval_set=[(X, Y)])


@each_library
def test_the_tuners_grid_takes_aliases(module):
    by_alias, by_name = (
        module.BoostedClassifierCV(param_grid={name: [5], "colsample_bytree": [0.5]}, cv=2, **FAST)
        .fit(X, Y)
        .decision_function(X)
        for name in ("seed", "random_state")
    )
    assert_array_equal(by_alias, by_name)
    with pytest.raises(ValueError, match="all candidates share n_estimators"):
        module.BoostedClassifierCV(param_grid={"num_boost_round": [5]}).fit(X, Y)
