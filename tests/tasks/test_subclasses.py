"""A subclass trains the loss that it reports, or is refused."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from convfy import ConvFY, tasks
from convfy.domains import Cube
from convfy.sklearn import ConvFYClassifier
from convfy.tasks import CostMatrix
from convfy.torch import ConvFYLayer, ConvFYLoss

NO_FEATURES, PATIENTS = np.zeros((100, 1)), np.repeat(["well", "ill"], 50)


class NamedCosts(CostMatrix):
    class_names = ("well", "ill")


class DearerMisses(CostMatrix):
    def class_loss(self, decisions, classes, size):
        return super().class_loss(decisions, classes, size) * (1 + 9 * classes)


class NamedTree(tasks.Hierarchy):
    class_names = ("well", "ill")


@dataclass(frozen=True)
class Distance(tasks.SingleLabelTask):
    def count_decisions(self, size):
        return size

    def class_loss(self, decisions, classes, size):
        return abs(decisions - classes)


@pytest.mark.parametrize(
    "task", [NamedCosts([[0, 1], [10, 0]]), DearerMisses([[0, 1], [1, 0]], ["well", "ill"])]
)
def test_an_estimator_keeps_a_subclasss_order_of_classes(task):
    model = ConvFYClassifier(task).fit(NO_FEATURES, PATIENTS)
    assert set(model.predict(NO_FEATURES)) == {"ill"}
    assert model.score(NO_FEATURES, PATIENTS) == pytest.approx(-0.5)


def test_a_tree_decides_by_its_subclasss_names():
    X = (PATIENTS == "ill")[:, None].astype(float)
    model = ConvFYClassifier(NamedTree([["b"], ["a"]])).fit(X, PATIENTS)
    assert_array_equal(model.predict(X), PATIENTS)


@pytest.mark.parametrize(
    ("parent", "good", "bad"),
    [
        (tasks.Ordinal, {"levels": [1, 2, 5]}, {"error": "squraed"}),
        (tasks.Hamming, {"false_negative": [1, 2, 3]}, {"false_negative": -1}),
        (CostMatrix, {"costs": [[0, 1], [3, 0], [1, 2]]}, {"costs": [[0, np.nan], [1, 0]]}),
        (tasks.Hierarchy, {"paths": [["a", "b"], ["a", "c"], ["d"]]}, {"paths": [["a"], ["a"]]}),
        (tasks.Defer, {"fees": 0.1}, {"fees": 2}),
    ],
)
def test_a_further_field_keeps_the_parents_defaults_and_checks(parent, good, bad):
    members = {"__annotations__": {"note": str}, "note": ""}
    kind = dataclass(frozen=True)(type("Noted", (parent,), members))
    scores = np.random.default_rng(0).normal(size=(5, 3))
    expected = ConvFY(parent(**good)).predict_proba(scores)
    assert_array_equal(ConvFY(kind(**good, note="a")).predict_proba(scores), expected)
    assert kind(**good) == kind(**good) != kind(**good, note="a")
    with pytest.raises(ValueError, match=f"{next(iter(bad))}|class"):
        kind(**bad)


def test_matrices_of_a_subclass_with_a_field_are_told_apart():
    @dataclass(frozen=True)
    class Power(CostMatrix):
        power: float = 1

        def class_loss(self, decisions, classes, size):
            return super().class_loss(decisions, classes, size) ** self.power

    scores, labels = torch.tensor([[0.0, 1, 0]]), torch.tensor([2])
    for far, power in [(2, 1), (2, 2), (3, 2)]:
        costs = np.array([[0, 1, far], [1, 0, 1], [far, 1, 0]])
        expected = ConvFYLoss(CostMatrix(costs**power))(scores, labels)
        assert_allclose(ConvFYLoss(Power(costs, power=power))(scores, labels), expected)


def test_a_field_that_equality_ignores_is_refused():
    @dataclass(frozen=True, eq=False)
    class Doubled(CostMatrix):
        times: float = 2

        def class_loss(self, decisions, classes, size):
            return super().class_loss(decisions, classes, size) * self.times

    with pytest.raises(TypeError, match=r"ignores its attributes \['times'\]"):
        ConvFY(Doubled([[0, 1], [1, 0]])).predict([0.0, 1.0])


def test_a_new_set_loss_needs_its_encoding():
    with pytest.raises(TypeError, match=r"needs .'best_decision', 'loss_encoding', 'spread'"):
        type("Dearer", (tasks.Hamming,), {"set_loss": lambda self, decisions, labels: 0})


@pytest.mark.parametrize(
    "members",
    [
        {"loss_encoding": lambda self, decisions, size: 3 - 3 * np.eye(size)[decisions]},
        {"decision_offset": lambda self, decisions, size: 0.2 * decisions},
    ],
)
def test_an_encoding_that_contradicts_class_loss_is_refused(members):
    with pytest.raises(ValueError, match="another loss than class_loss"):
        ConvFY(type("Mixed", (tasks.ZeroOne,), members)()).predict([0.0, 1.0, 0.0])


def test_loss_asks_for_the_number_of_classes():
    assert Distance().loss([3], [0], 4) == 3
    with pytest.raises(ValueError, match="n_classes"):
        Distance().loss([3], [0])


def test_numbered_classes_with_gaps_are_refused():
    with pytest.raises(ValueError, match="have gaps"):
        ConvFYClassifier(Distance()).fit(np.zeros((6, 1)), [0, 1, 10] * 2)


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ({"decision_names": ("a", "b", "c")}, "2 decisions, but names for 3"),
        ({"decision_names": ("a", "a")}, "distinct"),
        ({"class_names": ("well", "ill", "ill")}, "distinct"),
    ],
)
def test_names_are_checked(members, cause):
    with pytest.raises(ValueError, match=cause):
        ConvFYClassifier(type("Named", (Distance,), members)()).fit(NO_FEATURES, PATIENTS)


def test_class_names_fix_the_number_of_scores():
    with pytest.raises(ValueError, match="has 3 classes"):
        ConvFY(type("Named", (Distance,), {"class_names": "abc"})()).predict([0.0, 1.0])


def test_export_follows_a_class_that_is_defined_anew():
    scores = torch.tensor([[1.0, 0, 0]])
    for weight in (0, 9):

        @tasks.register
        @dataclass(frozen=True)
        class Cell(Distance):
            def class_loss(self, decisions, classes, size, weight=weight):
                return (decisions != classes) * (1 + weight * classes)

        layer = ConvFYLayer(Cell())
        assert_allclose(torch.export.export(layer, (scores,)).module()(scores), layer(scores))


@dataclass(frozen=True)
class Bits(tasks.Task):
    """Hamming loss, whose decision is one number with a bit for each label."""

    def domain(self, size):
        return Cube()

    def spread(self, size):
        return 2.0

    def label_encoding(self, labels, size):
        return labels

    def loss_encoding(self, decisions, size):
        return 1.0 - 2 * (decisions[..., None] >> np.arange(size) & 1)

    def decision_offset(self, decisions, size):
        return (1 - self.loss_encoding(decisions, size)).sum(-1) / 2

    def best_decision(self, mean):
        return (mean > 0.5) @ (1 << np.arange(mean.shape[-1]))


def test_decisions_that_would_be_rounded_are_refused():
    assert ConvFY(Bits()).predict(np.full(40, 3.0)) == 2**40 - 1
    with pytest.raises(ValueError, match=r"up to 2\*\*53"):
        ConvFY(Bits()).predict(np.full(60, 3.0))
    with jax.enable_x64(False), pytest.raises(ValueError, match="over 32 bits"):
        ConvFY(Bits()).predict(jnp.full(40, 3.0))
    halves = type("Halves", (Bits,), {"best_decision": lambda self, mean: 0.5 + 0 * mean[..., 0]})
    with pytest.raises(ValueError, match="must be an integer"):
        ConvFY(halves()).predict(np.zeros(3))
