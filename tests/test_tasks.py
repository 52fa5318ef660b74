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
from cases import CASES, rng_for
from numpy.testing import assert_allclose, assert_array_equal

from convfy import ConvFY
from convfy.tasks import CostMatrix, Reject, ZeroOne


@pytest.mark.parametrize("name", CASES)
def test_loss_and_bayes_decision_follow_the_definition(name):
    case = CASES[name]
    rows, columns = np.indices(case.table.shape)
    found = case.task.loss(case.decisions[columns], case.labels[rows], case.size)
    assert_allclose(found, case.table)
    chances, mean = case.draw_distributions(rng_for(name))
    risks = chances @ case.table
    assert_allclose(case.task.loss(case.task.decide(mean), mean), risks.min(axis=1))


@pytest.mark.parametrize("name", CASES)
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
