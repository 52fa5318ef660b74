"""The metrics against scikit-learn's, and their tasks against brute force."""

import itertools
import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from sklearn import metrics as sk

from convfy.metrics import (
    BalancedAccuracy,
    Coverage,
    MacroF1,
    Matthews,
    MeanIoU,
    Metric,
    MicroF1,
    QuadraticKappa,
    SelectiveError,
)
from convfy.metrics._search import confusion_of

PEERS = {
    MacroF1(): partial(sk.f1_score, average="macro", zero_division=0),
    BalancedAccuracy(): sk.balanced_accuracy_score,
    QuadraticKappa(): partial(sk.cohen_kappa_score, weights="quadratic"),
    Matthews(): sk.matthews_corrcoef,
    MeanIoU(): partial(sk.jaccard_score, average="macro", zero_division=0),
    MicroF1(): partial(sk.f1_score, average="micro"),
}


def worst_recall(confusion):
    return min(confusion.diagonal() / confusion.sum(axis=1))


def recalls_geometric_mean(confusion):
    return np.prod(confusion.diagonal() / confusion.sum(axis=1)) ** (1 / len(confusion))


def draw(rows, prior, seed=0, signal=1.0):
    """Return true probabilities and labels, for classes whose means lie near a line."""
    rng, size = np.random.default_rng(seed), len(prior)
    means = signal * np.c_[np.arange(size), np.arange(size) % 2 / 2]
    labels = rng.choice(size, rows, p=np.divide(prior, np.sum(prior)))
    points = means[labels] + rng.normal(size=(rows, 2))
    return softmax(np.log(prior) + points @ means.T - (means**2).sum(1) / 2, axis=1), labels


def measured(metric, labels, decisions, size):
    return metric(confusion_of(labels, decisions, (size, size)))


@pytest.mark.parametrize("metric", PEERS, ids=repr)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_each_equals_scikit_learns(metric):
    rng = np.random.default_rng(0)
    for rows in (4, 9, 30, 500) * 5:  # few rows leave classes out
        labels, decisions, weights = *rng.integers(7, size=(2, rows)), rng.random(rows)
        found = metric(confusion_of(labels, decisions, (7, 7), weights))
        assert found == pytest.approx(PEERS[metric](labels, decisions, sample_weight=weights))
    assert metric([[3, 0], [2, 0]]) == pytest.approx(PEERS[metric]([0, 0, 0, 1, 1], [0] * 5))


@pytest.mark.parametrize("metric", PEERS, ids=repr)
def test_gradients_match_finite_differences(metric):
    confusion = np.random.default_rng(0).dirichlet(np.ones(25)).reshape(5, 5)
    difference = metric.gradient(confusion) - Metric.gradient(metric, confusion)
    assert_allclose(np.ptp(difference, axis=1), 0, atol=1e-5)


@pytest.mark.parametrize(
    "metric", [*PEERS, Metric(worst_recall), Metric(recalls_geometric_mean)], ids=repr
)
@pytest.mark.parametrize("power", [1, 3, 0.4], ids=["true", "too sure", "too unsure"])
@pytest.mark.parametrize(("rows", "prior"), [(300, [4, 1]), (2000, [9, 1]), (3000, [6, 3, 1])])
@pytest.mark.each_value
def test_the_task_is_within_a_point_of_brute_force(metric, power, rows, prior):
    """Both are fitted to the same rows. Brute force overfits those, so new ones judge."""
    leads, size = [], len(prior)
    new, truth = draw(20_000, prior, 99)
    for seed in range(8):
        probabilities, labels = draw(rows, prior, seed)
        probabilities, fresh = (softmax(power * np.log(it), axis=1) for it in (probabilities, new))
        if size == 2:  # every threshold
            rules = [lambda p, it=it: 1 * (p[:, 1] >= it) for it in probabilities[:, 1]]
        else:  # a grid of weights for the classes, and one of cuts in the expected class
            weights = itertools.product([1], *[np.geomspace(0.3, 30, 25) ** power] * 2)
            places = np.quantile(probabilities @ np.arange(3), np.linspace(0.3, 0.99, 30))
            rules = [lambda p, it=it: (p * it).argmax(1) for it in weights]
            rules += [
                lambda p, it=it: np.searchsorted(it, p @ np.arange(3))
                for it in itertools.combinations(places, 2)
            ]
        best = rules[
            np.nanargmax([measured(metric, labels, it(probabilities), size) for it in rules])
        ]
        ours = metric.fit_task(probabilities, labels).decide
        leads.append(
            measured(metric, truth, ours(fresh), size) - measured(metric, truth, best(fresh), size)
        )
    assert np.mean(leads) > -0.01


def test_boundaries_move_where_no_power_is_right():
    (probabilities, labels), (new, truth) = (
        draw(6000, [1, 1, 1], signal=2),
        draw(20_000, [1, 1, 1], 1, 2),
    )
    skewed, fresh = (softmax(6 * np.log(it) + [0, 9, -4], axis=1) for it in (probabilities, new))
    decisions = MacroF1().fit_task(skewed, labels).decide(fresh)
    assert (
        measured(MacroF1(), truth, decisions, 3)
        > measured(MacroF1(), truth, new.argmax(1), 3) - 0.005
    )


def test_rare_classes_are_not_fitted_row_by_row():
    gains = []
    for seed in range(4):
        prior = [60, 30, 1, 1, 8, 1]
        (seen, seen_labels), (new, labels) = (
            draw(400, prior, seed, 1.5),
            draw(15_000, prior, 99, 1.5),
        )
        ours, ideal = (
            MacroF1().fit_task(*it).decide(new) for it in [(seen, seen_labels), (new, labels)]
        )
        gains.append([measured(MacroF1(), labels, it, 6) for it in (new.argmax(1), ours, ideal)])
    plain, ours, ideal = np.mean(gains, axis=0)
    assert ours - plain > 0.6 * (ideal - plain) > 0.01


def test_many_classes_weights_and_names():
    rng = np.random.default_rng(0)
    probabilities = softmax(2 * rng.normal(size=(20_000, 100)) - np.log(np.arange(1, 101)), axis=1)
    labels = (probabilities.cumsum(1) < rng.random((20_000, 1))).sum(1)
    decisions = MacroF1().fit_task(probabilities, labels).decide(probabilities)
    plain = measured(MacroF1(), labels, probabilities.argmax(1), 100)
    assert measured(MacroF1(), labels, decisions, 100) > plain + 0.01

    (probabilities, labels), names = draw(900, [5, 3, 1]), np.array(["c", "a", "b"])
    task = MacroF1().fit_task(probabilities, labels)
    named = MacroF1().fit_task(pd.DataFrame(probabilities, columns=names), names[labels], 1e-9)
    assert named.classes == ("c", "a", "b")
    assert_allclose(named.costs, task.costs, rtol=1e-5)
    weighted = BalancedAccuracy().fit_task(probabilities, labels, np.where(labels == 2, 0, 1))
    assert 2 in weighted.decide(probabilities)  # its probabilities stand in for its rows


def test_useless_probabilities_still_give_a_task():
    labels = np.arange(100) % 10 // 8
    for metric in PEERS:
        assert metric.fit_task(np.tile([0.8, 0.2], (100, 1)), labels).costs.shape == (2, 2)


@pytest.mark.parametrize("share", [0.3, 0.9, 1])
def test_coverage_answers_the_surest_rows(share):
    probabilities, labels = draw(1000, [5, 3, 1])
    answers = Coverage(share).fit_task(probabilities, labels).decide(probabilities) < 3
    assert_array_equal(
        answers, probabilities.max(1).argsort().argsort() >= round(1000 * (1 - share))
    )


@pytest.mark.parametrize("decimals", [12, 1])
def test_selective_error_takes_the_most_answers_that_meet_it(decimals):
    probabilities, labels = draw(1000, [2, 1], signal=2)
    probabilities = probabilities.round(decimals)
    top, wrong = probabilities.max(1), probabilities.argmax(1) != labels
    most = max((top >= it).sum() for it in top if wrong[top >= it].mean() <= 0.05)
    decisions = SelectiveError(0.05).fit_task(probabilities, labels).decide(probabilities)
    confusion = confusion_of(labels, decisions, (2, 3))
    assert SelectiveError(0.05)(confusion) == pytest.approx(most / 1000)
    assert Coverage(0.5)(confusion) == pytest.approx(wrong[decisions < 2].mean())


def test_a_rate_that_cannot_be_met_names_the_nearest():
    probabilities, labels = draw(1000, [1, 1], signal=0.2)
    with pytest.raises(ValueError, match="The least is") as error:
        SelectiveError(0.01).fit_task(probabilities, labels)
    least = float(str(error.value).split("least is ")[1].split(",")[0])
    SelectiveError(least).fit_task(probabilities, labels)
    with pytest.raises(ValueError, match="The least is"):
        SelectiveError(least - 2e-4).fit_task(probabilities, labels)


EVEN = np.full((4, 2), 0.5)
BAD = {
    "sum to 1": lambda: MacroF1().fit_task(EVEN * 3, [0, 1, 0, 1]),
    "NaN": lambda: MacroF1().fit_task(EVEN * np.nan, [0, 1, 0, 1]),
    "inconsistent": lambda: MacroF1().fit_task(EVEN, [0, 1]),
    "name the columns": lambda: MacroF1().fit_task(EVEN, ["a", "b", "c", "a"]),
    "at least 2 classes": lambda: MacroF1().fit_task(EVEN, [0] * 4),
    "not a finite number": lambda: Metric(lambda it: np.nan).fit_task(EVEN, [0, 1, 0, 1]),
    "column for each class": lambda: BalancedAccuracy()(np.ones((2, 3))),
    "share must": lambda: Coverage(90),
    "rate must": lambda: SelectiveError(5),
    "matrix of counts": lambda: MacroF1()([[1, -1], [0, 1]]),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_names_its_cause(message):
    with pytest.raises(ValueError, match=message):
        BAD[message]()


def test_a_measure_of_error_and_a_subclass():
    class WorstRecall(Metric):
        def value(self, confusion):
            return worst_recall(confusion)

    rows, error = draw(500, [5, 1]), Metric(lambda it: -worst_recall(it), greater_is_better=False)
    assert error.fit_task(*rows) == WorstRecall().fit_task(*rows)
    assert pickle.loads(pickle.dumps(Coverage(0.9))) == Coverage(0.9)


def test_kappa_takes_the_order_from_the_labels_not_from_the_columns():
    (probabilities, labels), levels = draw(900, [5, 3, 1]), ["low", "mid", "high"]
    named, by_alphabet = pd.Series(pd.Categorical.from_codes(labels, levels, True)), [2, 0, 1]
    task = QuadraticKappa().fit_task(probabilities[:, by_alphabet], named)
    expected = QuadraticKappa().fit_task(probabilities, labels).costs
    assert_allclose(task.costs, expected[np.ix_(by_alphabet, by_alphabet)], rtol=1e-5)
    with pytest.raises(ValueError, match="order of"):
        QuadraticKappa().fit_task(probabilities, named.astype(str))
