"""Tasks as values, and the errors that bad input gets."""

import copy
import pickle
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from cases import CASES, CLASS_CASES, rng_for
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics

from convfy import ConvFY
from convfy.tasks import (
    NDCG,
    CostMatrix,
    Defer,
    FBeta,
    Hamming,
    Ordinal,
    PrecisionAtK,
    Reject,
    TopK,
    ZeroOne,
)
from convfy.testing import check_task


@pytest.mark.parametrize("name", CASES)
def test_loss_and_bayes_decision_follow_the_definition(name):
    case = CASES[name]
    rows, columns = np.indices(case.table.shape)
    sizes = (case.size,) if name in CLASS_CASES else ()
    assert_allclose(
        case.task.loss(case.decisions[columns], case.labels[rows], *sizes), case.table, atol=1e-15
    )
    chances, mean = case.draw_distributions(rng_for(name))
    risks, decisions = chances @ case.table, case.task.decide(mean)
    assert_allclose(risks[np.arange(len(risks)), case.column_of(decisions)], risks.min(axis=1))
    if name in CLASS_CASES:
        assert_allclose(case.task.loss(decisions, mean), risks.min(axis=1))
    by_place = dict(zip(map(repr, case.labels), case.table, strict=True))
    check_task(
        case.task,
        case.labels,
        case.decisions,
        lambda decision, label: by_place[repr(label)][case.column_of(decision)],
        case.size,
    )


@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith("own")])
def test_tasks_and_losses_are_immutable_picklable_values(name):
    task = CASES[name].task
    loss = ConvFY(task, 2, "squared")
    loss.predict(np.zeros(CASES[name].size))
    for value in (task, loss):
        for twin in (pickle.loads(pickle.dumps(value)), copy.deepcopy(value)):
            assert twin == value
            assert hash(twin) == hash(value)
        with pytest.raises(AttributeError):
            value.strength = value.cost = 3


def test_losses_agree_with_scikit_learns_metrics():
    rng, levels = rng_for("metrics"), np.array([0, 1, 4, 5, 9])
    scores, (classes, guesses) = rng.normal(size=(200, 5)), rng.integers(5, size=(2, 200))
    sets, chosen = rng.random((2, 200, 5)) < 0.25
    gains, order = sets * rng.integers(4, size=(200, 5)), np.argsort(-scores)
    values = levels[classes], levels[guesses]
    top = np.argsort(order) < 2
    for found, expected in [
        (ZeroOne().loss(guesses, classes), metrics.zero_one_loss(classes, guesses)),
        (
            TopK(2).loss(order[:, :2], classes),
            1 - metrics.top_k_accuracy_score(classes, scores, k=2),
        ),
        (Ordinal(levels=levels).loss(guesses, classes), metrics.mean_absolute_error(*values)),
        (Ordinal("squared", levels).loss(guesses, classes), metrics.mean_squared_error(*values)),
        (
            Ordinal("quantile", levels, 0.9).loss(guesses, classes),
            metrics.mean_pinball_loss(*values, alpha=0.9),
        ),
        (Hamming().loss(chosen, sets), metrics.hamming_loss(sets, chosen)),
        (
            PrecisionAtK(2).loss(top, sets),
            1 - metrics.precision_score(sets, top, average="samples"),
        ),
        *(
            (NDCG(k).loss(order, gains), 1 - metrics.ndcg_score(gains, scores, k=k))
            for k in (None, 2)
        ),
        *(
            (
                FBeta(beta, empty).loss(chosen, sets),
                1
                - metrics.fbeta_score(
                    sets, chosen, beta=beta, average="samples", zero_division=empty
                ),
            )
            for beta, empty in ((1, 1), (2, 0))
        ),
    ]:
        assert found.mean() == pytest.approx(expected)


def test_a_function_becomes_a_cost_matrix():
    task = CostMatrix.from_function(
        lambda decision, label: label * abs(len(decision) - label), [1, 2], ["a", "ab"]
    )
    assert task == CostMatrix([[0, 1], [2, 0]], [1, 2], ["a", "ab"])


def test_a_cost_matrix_keeps_its_own_read_only_copy():
    costs = np.array([[0.0, 1], [5, 0]])
    task = CostMatrix(costs)
    costs[1, 0] = 7
    assert task == CostMatrix(torch.tensor([[0, 1], [5, 0]])) != CostMatrix(costs)
    with pytest.raises(ValueError, match="read-only"):
        task.costs[0, 0] = 1


def test_a_dataframe_is_aligned_by_name():
    table = pd.DataFrame([[1, 0], [0, 5]], index=["good", "bad"], columns=["bad", "good"])
    assert CostMatrix(table) == CostMatrix([[0, 1], [5, 0]], ["good", "bad"])
    assert CostMatrix(table, ["bad", "good"]) == CostMatrix([[0, 5], [1, 0]], ["bad", "good"])
    numbered = pd.DataFrame([[0, 5], [1, 0]], index=[1, 0], columns=[1, 0])
    assert_array_equal(CostMatrix(numbered).costs, [[0, 1], [5, 0]])
    assert "classes=['good', 'bad'], decisions=['good', 'bad']" in repr(CostMatrix(table))


ZEROS = np.zeros((2, 3))
SQUARE = CostMatrix([[0, 1, 2], [3, 0, 1], [1, 2, 0]])
BAD_CALLS = {
    "strength must be 0 or more, got -1": lambda: ConvFY(strength=-1),
    "strength must be finite, got nan": lambda: ConvFY(strength=np.nan),
    "strength must be a number, got '1'": lambda: ConvFY(strength="1"),
    "or an Entropy, got 'gini'": lambda: ConvFY(entropy="gini"),
    "task must be a Task": lambda: ConvFY([[0, 1], [1, 0]]),
    "below 1, the cost of a mistake, got 1.5": lambda: Reject(1.5),
    "below 1, the cost of a mistake, got 0.0": lambda: Reject(0),
    "k must be a whole number of at least 1, got 0": lambda: TopK(0),
    "k must be less than the 3 classes, got 3": lambda: ConvFY(TopK(3))(ZEROS, [0, 1]),
    "k must be less than the 3 labels, got 4": lambda: ConvFY(PrecisionAtK(4))(ZEROS, ZEROS),
    "got 'cubic'": lambda: Ordinal("cubic"),
    "quantile=None does not go with error='quantile'": lambda: Ordinal("quantile"),
    "finite and rise, got [3.0, 1.0]": lambda: Ordinal(levels=[3, 1]),
    "false_negative must be above 0, got 0": lambda: Hamming(1, 0),
    "labels[0] is [-1.0, 0.0, 0.0], but each entry": lambda: ConvFY(Hamming())(
        ZEROS, -np.eye(3)[:2] + 0
    ),
    "labels[0, 0] is -1.0, but gains": lambda: ConvFY(NDCG())(ZEROS, -np.eye(3)[:2]),
    "do not fit scores of shape (2, 3)": lambda: ConvFY(Hamming())(ZEROS, [0, 1]),
    "decisions is [0, 0], but a ranking lists each item once": lambda: NDCG().loss([0, 0], [1, 0]),
    "such as 13 for 3 labels, got 4": lambda: ConvFY(FBeta()).predict(np.zeros(4)),
    "the count of labels is 2.0, but max_labels is 1": lambda: ConvFY(FBeta(max_labels=1))(
        np.zeros(5), [1, 1]
    ),
    "got [0.1, 1.0]": lambda: Defer([0.1, 1]),
    "the class and 1 experts' answers": lambda: ConvFY(Defer(0.1))(ZEROS, [0, 1, 1]),
    "more than 8192 names": lambda: CostMatrix.from_function(max, range(10**12)),
    "costs must have shape (2, 3, 3)": lambda: ConvFY(SQUARE)(ZEROS, [0, 1], costs=np.ones((3, 3))),
    "the task must be a CostMatrix or the default": lambda: ConvFY(TopK(1)).predict(
        ZEROS, costs=np.ones((2, 3, 3))
    ),
    "n_classes is needed": lambda: Reject(0.2).loss([2], [0]),
    "decision 'treat' is best for every class": lambda: CostMatrix(
        [[1, 0], [1, 1]], decisions=["wait", "treat"]
    ),
    "decision 0 is best for every class": lambda: CostMatrix(np.ones((3, 3))),
    "costs[1, 0] is nan": lambda: CostMatrix([[0, 1], [np.nan, 0]]),
    "costs[0, 1] is inf": lambda: CostMatrix([[0, np.inf], [1, 0]]),
    "costs must be a matrix of numbers, got [[0, 1], [1]]": lambda: CostMatrix([[0, 1], [1]]),
    "got shape (3,)": lambda: CostMatrix(np.ones(3)),
    "(100000, 100000), past the limit of 8192": lambda: CostMatrix(
        np.broadcast_to(1.0, (100_000, 100_000))
    ),
    "classes has 3 names": lambda: CostMatrix([[0, 1], [1, 0]], ["a", "b", "c"]),
    "'a' appears 2 times": lambda: CostMatrix([[0, 1], [1, 0]], ["a", "a"]),
    "classes is ['a', 'c'], but costs has ['a', 'b']": lambda: CostMatrix(
        pd.DataFrame(np.eye(2), index=["a", "b"]), ["a", "c"]
    ),
    "labels[1] is 3, but labels must be whole numbers from 0 to 2": lambda: ConvFY()(ZEROS, [0, 3]),
    "labels[0] is -1": lambda: ConvFY(SQUARE)(ZEROS, [-1, 0]),
    "labels[1] is 7": lambda: ConvFY()(torch.zeros(2, 3), torch.tensor([0, 7])),
    "labels[0] is 0.5": lambda: ConvFY()(ZEROS, [0.5, 1]),
    "labels[0] is -9223372036854775808": lambda: ConvFY()(ZEROS, [-(2**63), 1]),
    "labels must be indices, got values of type <U1": lambda: ConvFY()(ZEROS, ["a", "b"]),
    "labels[1] is [1.0, 1.0, 0.0], but probabilities": lambda: ConvFY()(
        ZEROS, [[1, 0, 0], [1, 1, 0]]
    ),
    "or (2, 3) (probabilities), got (2, 1)": lambda: ConvFY()(ZEROS, [[0], [1]]),
    "the task has 3 classes, but the last axis has length 4": lambda: ConvFY(SQUARE).predict(
        np.zeros(4)
    ),
    "at least 2 classes on the last axis, got 1": lambda: ConvFY().predict([[1.0]]),
    "got the scalar 1.0": lambda: ConvFY().predict(1.0),
    "scores must be real numbers, got values of type complex128": lambda: ConvFY()([1j, 0], 0),
    "vector must have the shape of scores, (2, 3), got (3,)": lambda: ConvFY().hvp(ZEROS, ZEROS[0]),
    "mean is [2.0, -1.0]": lambda: ZeroOne().decide([2, -1]),
    "decisions[0] is 3": lambda: SQUARE.loss([3], [0]),
    "do not fit decisions of shape (2,)": lambda: ZeroOne().loss([0, 1], [0, 1, 1]),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input_is_named(message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        BAD_CALLS[message]()


def test_importing_convfy_loads_no_framework():
    heavy = "{'numba', 'torch', 'jax', 'sklearn', 'scipy', 'pandas'}"
    code = f"import sys, convfy; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("library", [np.asarray, torch.tensor])
@pytest.mark.parametrize(
    ("task", "decision", "label"),
    [
        (ZeroOne(), 1, 0),
        (CostMatrix([[0, 3], [1, 0]]), 1, [0.5, 0.5]),
        (TopK(2), [1, 2], 0),
        (Hamming(), [1, 0], [0, 0]),
        (PrecisionAtK(1), [1, 0], [0, 1]),
        (FBeta(), [1, 0], [0, 1]),
        (NDCG(2), [1, 0], [3, 0]),
        (Defer([0.1], n_classes=2), 2, [0, 1]),
    ],
    ids=lambda it: type(it).__name__,
)
def test_the_loss_ignores_the_label_minus_100(task, decision, label, library):
    losses = task.loss(
        library([decision] * 2), library(np.array([label, np.full_like(label, -100)]))
    )
    assert losses[0] == task.loss([decision], [label])[0] > 0
    assert losses[1] == 0
