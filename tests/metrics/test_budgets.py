"""Budgets against brute force, and their confidence against the known truth."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse, stats
from sklearn import metrics as sk

from convfy.metrics import (
    Capacity,
    Coverage,
    DecisionRule,
    PrecisionAtRecall,
    RecallAtPrecision,
    SelectiveError,
)
from convfy.metrics._hashing import hash_rows


def draw(rows, seed=0, a=0.4, b=1.2):
    rng = np.random.default_rng(seed)
    chances = rng.beta(a, b, rows)
    return np.c_[1 - chances, chances], 1 * (rng.random(rows) < chances)


POPULATION = stats.beta(0.4, 1.2).ppf((np.arange(4000) + 0.5) / 4000)


def is_broken(budget, rule, warp):
    decisions = rule.predict(warp(np.c_[1 - POPULATION, POPULATION]))
    if isinstance(budget, SelectiveError):
        errors = np.where(decisions == 1, 1 - POPULATION, POPULATION)[decisions < 2]
        return errors.sum() > budget.rate * len(errors)
    among = POPULATION.sum() if isinstance(budget, PrecisionAtRecall) else decisions.sum()
    return POPULATION @ decisions < budget.floor * among


@pytest.mark.parametrize("power", [1, pytest.param(2, marks=pytest.mark.full)])
@pytest.mark.parametrize(
    "budget",
    [SelectiveError(0.1, 0.95), PrecisionAtRecall(0.8, 0.95), RecallAtPrecision(0.6, 0.95)],
    ids=repr,
)
def test_a_bound_holds_with_its_confidence(budget, power):
    def warp(it):
        return it**power / (it**power).sum(axis=1, keepdims=True)

    broken, figures = [], []
    for seed in range(500):
        probabilities, labels = draw(1500, seed)
        rule = DecisionRule(budget, calibrate=power > 1).fit(warp(probabilities), labels)
        broken.append(is_broken(budget, rule, warp))
        figures.append(rule.reached_[budget._limited])
    assert np.mean(broken) <= 0.05 + 2 * (0.05 * 0.95 / 500) ** 0.5
    assert abs(np.mean(figures) - budget._limit) < 0.07  # and it is not bought with useless caution


@pytest.mark.parametrize("names", [(0, 1), ("ok", "fraud")])
def test_the_floors_take_the_best_point_of_the_precision_recall_curve(names):
    (probabilities, labels), names = draw(2000), np.array(names)
    precisions, recalls, _ = sk.precision_recall_curve(labels, probabilities[:, 1])
    columns = probabilities[:, np.argsort(names)]

    def fitted(kind, floor):
        rule = DecisionRule(kind(floor, pos_label=names[1])).fit(columns, names[labels])
        assert_array_equal(np.sort(names)[rule.task_.decide(columns)], rule.predict(columns))
        flags = rule.predict(columns) == names[1]
        assert rule.reached_ == pytest.approx(
            {
                "flagged": flags.mean(),
                "precision": labels[flags].mean(),
                "recall": flags[labels == 1].mean(),
            }
        )
        return rule.reached_

    assert fitted(PrecisionAtRecall, 0.9)["precision"] == pytest.approx(
        precisions[recalls >= 0.9].max()
    )
    assert fitted(RecallAtPrecision, 0.7)["recall"] == pytest.approx(
        recalls[precisions >= 0.7].max()
    )


def test_capacity_flags_the_likeliest_rows_or_the_largest_savings():
    probabilities, labels = draw(2000)
    flags = DecisionRule(Capacity(0.02)).fit(probabilities, labels).predict(probabilities)
    assert set(np.flatnonzero(flags)) == set(np.argsort(-probabilities[:, 1])[:40])
    costs = np.zeros((2000, 2, 2))
    costs[:, :, 1], costs[:, 1, 0] = 10, np.random.default_rng(0).lognormal(2, 1, 2000)
    savings = probabilities[:, 1] * costs[:, 1, 0] - 10
    for share in (0.02, 0.9):
        rule = DecisionRule(Capacity(share)).fit(probabilities, labels, costs=costs)
        count = min(int(2000 * share), (savings > 0).sum())
        flags = rule.predict(probabilities, costs=costs)
        assert set(np.flatnonzero(flags)) == set(np.argsort(-savings)[:count])


@pytest.mark.parametrize(
    "budget", [Coverage(0.3), Capacity(0.02), PrecisionAtRecall(0.2)], ids=repr
)
def test_ties_are_broken_by_the_features_whatever_the_batch(budget):
    (seen, labels), (new, truth) = draw(8000), draw(8000, 1)
    seen, new, features = (
        seen.round(),
        new.round(),
        np.random.default_rng(0).normal(size=(2, 8000, 3)),
    )
    rule = DecisionRule(budget).fit(seen, labels, features=features[0])
    decisions = rule.predict(new, features=features[1])
    confusion = sk.confusion_matrix(truth, decisions)[:2]
    assert budget.spent(confusion) == pytest.approx(budget._limit, rel=0.2, abs=0.005)
    alone = [rule.predict(new[[row]], features=features[1, [row]])[0] for row in range(99)]
    assert_array_equal(alone, decisions[:99])
    with pytest.raises(ValueError, match="pass features="):
        rule.predict(new)


def test_ties_that_nothing_breaks_are_reported():
    probabilities, labels = draw(500)
    for fit in (Coverage(0.5).fit_task, DecisionRule(Coverage(0.5), calibrate=False).fit):
        with pytest.warns(UserWarning, match="100.0% of the rows.*give the rows' features"):
            fit(probabilities.round(), labels)
    with pytest.warns(UserWarning, match="features are equal too"):
        DecisionRule(Coverage(0.5), calibrate=False).fit(
            probabilities.round(), labels, features=np.zeros(500)
        )
    with pytest.raises(ValueError, match="over the capacity"):
        Capacity(0.02).fit_task(probabilities.round(), labels)


def test_a_rows_hash_ignores_its_container_and_its_batch():
    table = pd.DataFrame({"count": [1, 2, None], "price": [0.1, -0.0, 7], "kind": ["a", None, "7"]})
    hashes = hash_rows(table, 3)
    assert len(set(hashes)) == 3
    rows = [[1, 0.1, "a"], [2, 0, None], [None, 7, "7"]]
    polars = pl.DataFrame(rows, list(table), orient="row", strict=False)
    for other in (
        rows,
        polars,
        table.to_numpy(),
        table.astype({"price": "float32", "kind": "category", "count": "Int64"}),
    ):
        assert_array_equal(hash_rows(other, 3), hashes)
    assert [hash_rows(pd.DataFrame([row]), 1)[0] for row in rows] == hashes.tolist()
    counts = np.indices((20, 20, 10)).reshape(3, -1).T
    for features in (counts, sparse.csr_array(counts), [f"text {it}" for it in counts]):
        assert stats.kstest(hash_rows(features, 4000), "uniform").pvalue > 0.001


def test_an_error_rate_out_of_reach_can_reject_every_row():
    probabilities, labels = np.eye(2)[np.arange(200) % 2], np.arange(200) // 100
    budget = SelectiveError(0.05, fallback=True)
    rule = DecisionRule(budget).fit(probabilities, labels)
    assert (rule.predict(probabilities) == 2).all()
    assert (budget.fit_task(probabilities, labels).decide(probabilities) == 2).all()
    assert rule.reached_ == {"coverage": 0, "error": 0}


FEW = draw(30)
BAD = {
    "fallback=True": lambda: SelectiveError(0.01, 0.99).fit_task(*FEW),
    "too few to show": lambda: PrecisionAtRecall(0.95, 0.95).fit_task(*FEW),
    "The best is": lambda: RecallAtPrecision(0.99).fit_task(FEW[0], 1 - FEW[1]),
    "with pos_label=": lambda: Capacity(0.1).fit_task(FEW[0], np.array(["a", "b"])[FEW[1]]),
    "two classes": lambda: Capacity(0.1).fit_task(np.eye(3), [0, 1, 2]),
    "confidence must": lambda: SelectiveError(0.05, 95),
    "floor must": lambda: PrecisionAtRecall(0),
    "function of X": lambda: Capacity(0.1, np.eye(2)),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_names_its_cause(message):
    with pytest.raises((ValueError, TypeError), match=message):
        BAD[message]()
