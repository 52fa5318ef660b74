"""Which solver and kernel a task gets, above all a subclass of a built-in one."""

import copy
import pickle
from dataclasses import dataclass

import numpy as np
import pytest
from cases import CASES, kernels_only, rng_for
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_iris

from convfy import ConvFY, tasks
from convfy._serialization import fields_of
from convfy.sklearn import ConvFYClassifier
from convfy.testing import check_task

BUILT_IN = {type(case.task): case for name, case in CASES.items() if not name.startswith("own")}


@pytest.mark.parametrize("kind", BUILT_IN, ids=lambda kind: kind.__name__)
def test_a_subclass_that_leaves_the_loss_alone_keeps_solver_and_kernel(kind):
    case, members = BUILT_IN[kind], {"describe": lambda self: "", "__str__": lambda self: "mine"}
    own = type("Own", (kind,), members)(**fields_of(case.task))
    ours, theirs = (ConvFY(it)._kernel(case.size, "float64", "cpu") for it in (own, case.task))
    assert (type(ours), type(ours.solver)) == (type(theirs), type(theirs.solver))
    scores = rng_for().normal(size=(len(case.labels), case.size))
    with kernels_only():
        assert_array_equal(ConvFY(own)(scores, case.labels), ConvFY(case.task)(scores, case.labels))


class Dearer:
    def class_loss(self, decisions, classes, size):
        return (decisions != classes) * np.where(classes == 0, 5.0, 1.0)


@pytest.mark.parametrize("parent", [tasks.ZeroOne, tasks.Ordinal])
def test_a_subclass_with_another_loss_inherits_none_of_the_old_one(parent):
    task, (X, y) = type("Own", (Dearer, parent), {})(), load_iris(return_X_y=True)
    matrix = tasks.CostMatrix((1 - np.eye(3)) * [[5], [1], [1]])
    check_task(task, range(3), range(3), size=3)
    scores, means = X[:, :3], rng_for().dirichlet(np.ones(3), 50)
    assert_array_equal(ConvFY(task)(scores, y), ConvFY(matrix)(scores, y))
    assert_array_equal(task.decide(means), matrix.decide(means))
    ours, theirs = (ConvFYClassifier(it).fit(X[:, 1:2], y) for it in (task, matrix))
    assert ours.score(X[:, 1:2], y) == theirs.score(X[:, 1:2], y) < 0


def test_a_listed_task_keeps_the_spread_that_it_states():
    @dataclass(frozen=True)
    class Halved(tasks.ZeroOne):
        def spread(self, size):
            return 2.0

    scores = rng_for().normal(size=(20, 3))
    for task, strength in [(Halved(), 0.5), (tasks.CostMatrix(1 - np.eye(3)), 1)]:
        assert_allclose(ConvFY(task).solve(scores).mean, ConvFY(None, strength).solve(scores).mean)


def test_a_loss_that_its_equality_cannot_see_is_refused():
    class Priced(Dearer, tasks.ZeroOne):
        def __init__(self, price):
            self.price = price

    with pytest.raises(TypeError, match=r"ignores its attributes \['price'\]"):
        ConvFY(Priced(2))([0.0, 1.0], 0)


class Fraud(tasks.CostMatrix):
    def __init__(self, missed, currency):
        super().__init__([[0, 1], [missed, 0]], classes=["ok", "fraud"])
        self.currency = currency


def test_a_subclass_with_its_own_constructor_is_copied_and_fitted_whole():
    task = Fraud(50, "EUR")
    fitted = ConvFYClassifier(task).fit([[0], [1]], ["ok", "fraud"]).task_
    for other in (pickle.loads(pickle.dumps(task)), copy.deepcopy(task), fitted):
        assert (type(other), other.currency, other.spread()) == (Fraud, "EUR", 50)
