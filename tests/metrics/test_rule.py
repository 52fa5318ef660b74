"""`DecisionRule` against the decisions that the true probabilities give."""

import pickle

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize
from scipy.special import expit, softmax
from sklearn import metrics as sk

from convfy import tasks
from convfy.metrics import (
    BalancedAccuracy,
    DecisionRule,
    MacroF1,
    MeanIoU,
    Metric,
    MicroF1,
    QuadraticKappa,
    _correction,
    _held_out,
)

PRIOR = np.array([0.85, 0.12, 0.03])
COSTS = tasks.CostMatrix([[0, 1, 1], [6, 0, 3], [25, 8, 0]])


def draw(rows, prior=PRIOR, seed=0, spread=1.5):
    """Return true probabilities, and labels that are drawn from them."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(len(prior), rows, p=prior)
    points = spread * np.eye(len(prior))[labels] + rng.normal(size=(rows, len(prior)))
    return softmax(np.log(prior) + spread * points, axis=1), labels


def normalised(values):
    return values / values.sum(axis=-1, keepdims=True)


HABITS = {
    "balanced": lambda p: normalised(p / PRIOR),
    "downsampled": lambda p: normalised(p * [0.05, 1, 1]),
    "too sure": lambda p: normalised(p**3),
    "too unsure": lambda p: normalised(p**0.4),
    "both": lambda p: normalised((p / PRIOR) ** 2),
}


@pytest.mark.parametrize("habit", HABITS)
def test_the_cost_is_near_the_least_possible(habit):
    (seen, labels), (true, _), warp = draw(6000), draw(30_000, seed=1), HABITS[habit]
    rule = DecisionRule(COSTS).fit(warp(seen), labels)
    ours, naive, least = (
        COSTS.loss(it, true).mean()
        for it in (rule.predict(warp(true)), COSTS.decide(warp(true)), COSTS.decide(true))
    )
    assert ours < 1.015 * least < 0.95 * naive
    assert_array_equal(rule.task_.decide(rule.predict_proba(warp(true))), rule.predict(warp(true)))


@pytest.mark.parametrize("size", [2, 5, 200])
def test_true_probabilities_are_left_alone(size):
    prior = normalised(1 / np.arange(1, size + 1) ** 1.5)
    for seed in range(10):
        probabilities, labels = draw(600, prior, seed)
        rule = DecisionRule().fit(probabilities, labels, classes=range(size))
        assert_array_equal(rule.predict_proba(probabilities), probabilities)


def test_the_correction_is_the_optimum_that_a_plain_search_finds():
    probabilities, labels = draw(3000)
    warped = HABITS["both"](probabilities).round(2)
    warped = normalised(warped)

    def loss(point):
        logits = np.log(warped + np.exp(point[1])) / np.exp(point[0]) + point[2:]
        ridge = (point[0] ** 2 + point[2:] @ point[2:]) / 2
        return sk.log_loss(labels, softmax(logits, axis=1), normalize=False) + ridge

    found = DecisionRule().fit(warped, labels).correction_
    best = optimize.minimize(loss, [0, -5, 0, 0, 0], method="BFGS")
    assert loss(np.r_[np.log([found.temperature, found.floor]), found.biases]) < best.fun + 0.05


def test_a_trees_certainty_becomes_its_accuracy():
    rng = np.random.default_rng(0)
    said = rng.integers(2, size=4000)
    labels = said ^ (rng.random(4000) < 0.2)
    corrected = DecisionRule().fit(np.eye(2)[said], labels).predict_proba([[1.0, 0.0]])
    assert_allclose(corrected, [[0.8, 0.2]], atol=0.02)


@pytest.mark.parametrize("goal", [COSTS, MacroF1()], ids=type)
@pytest.mark.parametrize("model", ["of the resampled rows", "of the population"])
def test_class_prior_undoes_resampled_rows(goal, model):
    even = np.full(3, 1 / 3)
    (seen, labels), (true, new_labels) = draw(3000, even), draw(30_000, seed=1)
    new = normalised(true / PRIOR)
    if model == "of the population":
        seen, new = normalised(seen * PRIOR), true
    rule = DecisionRule(goal, class_prior=PRIOR).fit(seen, labels)
    assert abs(rule.predict_proba(new) - true).mean() < 0.01
    if goal is not COSTS:
        ideal = goal.fit_task(true, new_labels).decide(true)
        ours, best = (
            sk.f1_score(new_labels, it, average="macro") for it in (rule.predict(new), ideal)
        )
        assert ours > best - 0.01


def test_names_tables_and_their_orders():
    (probabilities, labels), names = draw(900), np.array(["ok", "bad", "fraud"])
    warped, task = HABITS["balanced"](probabilities), tasks.CostMatrix(COSTS.costs, names)
    expected = names[DecisionRule(COSTS).fit(warped, labels).predict(warped)]
    table = pd.DataFrame(warped, columns=names)
    rule = DecisionRule(task).fit(table[["fraud", "ok", "bad"]], names[labels])
    assert_array_equal(pickle.loads(pickle.dumps(rule)).predict(table), expected)
    rule = DecisionRule(task).fit(warped[:, [1, 2, 0]], names[labels], classes=sorted(names))
    assert_array_equal(rule.predict(warped[:, [1, 2, 0]]), expected)
    assert_array_equal(names[DecisionRule(task).fit(warped, labels).predict(warped)], expected)
    with pytest.raises(ValueError, match="say which, with classes="):
        DecisionRule(task).fit(warped, names[labels])

    by_name = DecisionRule(class_prior={"ok": 0.5, "bad": 0.3, "fraud": 0.2}).fit(
        table, names[labels]
    )
    in_order = DecisionRule(class_prior=[0.3, 0.2, 0.5]).fit(table, names[labels])
    assert_allclose(by_name.predict_proba(table), in_order.predict_proba(table))

    graded = pd.Series(pd.Categorical(names[labels], names, ordered=True))
    rule = DecisionRule(tasks.Ordinal()).fit(probabilities[:, [1, 2, 0]], graded)
    expected = names[tasks.Ordinal().decide(probabilities)]
    assert_array_equal(rule.predict(probabilities[:, [1, 2, 0]]), expected)


@pytest.mark.parametrize("library", [np.asarray, torch.tensor, jnp.asarray])
def test_images_with_ignored_pixels(library):
    probabilities, labels = draw(6 * 20 * 10)
    probabilities, is_kept = HABITS["balanced"](probabilities), np.arange(1200) % 7 > 0
    images, masks = (
        probabilities.reshape(6, 20, 10, 3),
        np.where(is_kept, labels, -100).reshape(6, 20, 10),
    )
    flat = DecisionRule(MeanIoU()).fit(probabilities[is_kept], labels[is_kept])
    decisions = (
        DecisionRule(MeanIoU()).fit(library(images), library(masks)).predict(library(images))
    )
    assert type(decisions) is type(library(images))
    assert_array_equal(decisions, flat.predict(probabilities).reshape(6, 20, 10))
    task = MacroF1().fit_task(library(images), library(masks))
    assert task == MacroF1().fit_task(probabilities[is_kept], labels[is_kept])


def test_half_precision_tensors_with_gradients():
    probabilities, labels = draw(500)
    given = torch.tensor(probabilities, dtype=torch.bfloat16, requires_grad=True)
    rule = DecisionRule(tasks.TopK(2)).fit(given, torch.tensor(labels))
    assert (rule.predict(given).numpy() == tasks.TopK(2).decide(probabilities)).mean() > 0.99


def test_very_many_rows_are_sampled(monkeypatch):
    monkeypatch.setattr(_held_out, "_MAX_SAMPLED_ROWS", 5000)
    sizes, fit = [], _correction._Fit.__init__
    monkeypatch.setattr(
        _correction._Fit, "__init__", lambda self, rows: sizes.append(len(rows)) or fit(self, rows)
    )
    true, labels = draw(40_000)
    order = np.argsort(labels)
    rule = DecisionRule().fit(HABITS["balanced"](true)[order], labels[order])
    assert sizes == [5000]
    assert abs(rule.predict_proba(HABITS["balanced"](true)) - true).mean() < 0.01


def test_costs_per_row():
    true, labels = draw(3000)
    costs = COSTS.costs * np.random.default_rng(0).lognormal(size=(3000, 3, 1))
    rule = DecisionRule().fit(true, labels, costs=costs)
    assert_array_equal(
        rule.predict(true, costs=costs), np.einsum("ry,ryt->rt", true, costs).argmin(1)
    )
    with pytest.raises(ValueError, match="needs costs="):
        rule.predict(true)


@pytest.mark.parametrize(
    ("size", "spread"), [(100, 2), (100, 4), pytest.param(1000, 3, marks=pytest.mark.full)]
)
def test_a_long_tail_loses_to_no_one_line_rival(size, spread):
    prior = normalised(1 / np.arange(1, size + 1) ** 1.2)
    (seen, labels), (new, truth) = (draw(it, prior, it, spread) for it in (10 * size, 20_000))
    counts = np.bincount(labels, minlength=size)
    for metric in (MacroF1(), BalancedAccuracy(), MeanIoU()):
        decisions = metric.fit_task(seen, labels).decide(new)
        ours, *rivals = (
            metric(sk.confusion_matrix(truth, it))
            for it in (decisions, new.argmax(1), (new / np.maximum(counts, 1)).argmax(1))
        )
        assert ours > max(rivals) - 0.005
        assert np.isin(np.flatnonzero(counts == 0), decisions).mean() > 0.5


def test_too_many_classes_are_refused_before_any_copy():
    wide = np.broadcast_to(np.float32(1 / 8193), (10**5, 8193))  # 6 GiB as float64
    for fit in (MacroF1().fit_task, DecisionRule(MacroF1()).fit):
        with pytest.raises(ValueError, match="at most 8192 classes"):
            fit(wide, np.arange(10**5) % 8193)


@pytest.mark.parametrize("otherwise", [0, -np.inf])
@pytest.mark.parametrize("share", [0.004, 0.03])
def test_a_metric_with_a_step_finds_its_feasible_threshold(otherwise, share):
    probabilities, labels = draw(5000, np.array([1 - share, share]))

    def precision(confusion):
        is_feasible = confusion[1, 1] >= 0.95 * confusion[1].sum()
        return confusion[1, 1] / confusion[:, 1].sum() if is_feasible else otherwise

    decisions = Metric(precision).fit_task(probabilities, labels).decide(probabilities)
    precisions, recalls, _ = sk.precision_recall_curve(labels, probabilities[:, 1])
    assert sk.recall_score(labels, decisions) >= 0.95
    assert sk.precision_score(labels, decisions) > 0.98 * precisions[recalls >= 0.95].max()


def test_kappa_needs_no_order_for_two_classes():
    probabilities, labels = draw(900, np.array([0.8, 0.2]))
    named = QuadraticKappa().fit_task(probabilities, np.array(["a", "b"])[labels])
    assert_allclose(named.costs, QuadraticKappa().fit_task(probabilities, labels).costs)


def label_sets(rows, seed):
    rng = np.random.default_rng(seed)
    true = expit(1.5 * rng.normal(size=(rows, 12)) - np.linspace(0, 6, 12))
    return true, 1 * (rng.random(true.shape) < true)


@pytest.mark.parametrize(("metric", "average"), [(MacroF1(), "macro"), (MicroF1(), "micro")])
def test_label_sets_get_thresholds_as_good_as_tuned_ones(metric, average):
    (new, truth), scores = label_sets(8000, 99), []
    for seed in range(6):
        seen, labels = label_sets(1000, seed)
        seen, fresh = (it * 5 / (1 + 4 * it) for it in (seen, new))  # as after pos_weight=5
        curves = [sk.precision_recall_curve(*it) for it in zip(labels.T, seen.T, strict=True)]
        tuned = [t[np.argmax((p * r / (p + r + 1e-12))[:-1])] for p, r, t in curves]
        ours = DecisionRule(metric).fit(seen, labels).predict(fresh)
        scores.append(
            [sk.f1_score(truth, it, average=average) for it in (ours, fresh >= tuned, fresh > 0.5)]
        )
    assert np.mean(scores, axis=0).argmax() == 0
    assert metric(sk.multilabel_confusion_matrix(truth, ours)) == pytest.approx(scores[-1][0])


def test_label_sets_with_a_task_and_missing_labels():
    true, labels = label_sets(4000, 0)
    weighted, task = true * 9 / (1 + 8 * true), tasks.Hamming(false_negative=3)
    labels[::2, :6] = -100
    rule = DecisionRule(task).fit(weighted, labels)
    assert (rule.predict(weighted) != task.decide(true)).mean() < 0.01


EVEN, LABELS = np.full((4, 2), 0.5), [0, 1, 0, 1]
BAD = {
    "give both columns": lambda: DecisionRule().fit(EVEN[:, 0], LABELS),
    "last axis": lambda: DecisionRule().fit(np.full((2, 2, 5), 0.5), np.zeros((2, 5))),
    "sum to 1": lambda: DecisionRule().fit(EVEN, LABELS).predict(EVEN * 3),
    r"shape \(\.\.\., 2\)": lambda: DecisionRule().fit(EVEN, LABELS).predict(np.eye(3)),
    "every label is ignored": lambda: DecisionRule().fit(EVEN, [-100] * 4, classes=range(2)),
    "a share for each": lambda: DecisionRule(class_prior=[0.02]).fit(EVEN, LABELS),
    "above 0 and sum to 1": lambda: DecisionRule(class_prior=[98, 2]).fit(EVEN, LABELS),
    "class_prior names": lambda: DecisionRule(class_prior={"a": 1}).fit(EVEN, LABELS),
    "needs rows of": lambda: DecisionRule(class_prior=[0.5, 0.5]).fit(EVEN, [0] * 4),
    "Label sets have": lambda: DecisionRule(MeanIoU()).fit(EVEN, EVEN > 0),
    "must be 0 or 1": lambda: DecisionRule().fit(EVEN, EVEN),
    "train for it": lambda: DecisionRule(tasks.FBeta()).fit(EVEN, EVEN > 0),
    "only Capacity": lambda: DecisionRule(MacroF1()).fit(EVEN, LABELS, costs=np.ones((4, 2, 2))),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_names_its_cause(message):
    with pytest.raises((ValueError, TypeError), match=message):
        BAD[message]()


def test_a_tables_columns_are_matched_also_with_indices_as_labels():
    probabilities, labels = draw(99)
    table = pd.DataFrame(probabilities, columns=["p0", "p1", "p2"])
    rule = DecisionRule().fit(table, labels)
    assert_array_equal(rule.predict(table[["p2", "p0", "p1"]]), probabilities.argmax(1))
