"""A user's own task and entropy, and the tasks whose decisions cannot be listed."""

import itertools
from dataclasses import dataclass
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from cases import CASES, ROWS, LabelRanking, Runner, draw_scores, rng_for
from numpy.testing import assert_allclose, assert_array_equal

from convfy import ConvFY, tasks
from convfy._solvers.active_set.solver import GeneralSolver
from convfy.domains import Simplex
from convfy.entropies import Shannon, Squared, Tsallis
from convfy.jax import conv_fy_loss
from convfy.testing import check_entropy, check_task
from convfy.torch import ConvFYLoss

RANKINGS = list(itertools.permutations(range(3)))


@pytest.mark.parametrize(
    ("part", "method", "wrong"),
    [
        ("decomposition", "decision_offset", lambda self, decisions, size: 0.1 * decisions[..., 0]),
        ("spread", "spread", lambda self, size: 1.0),
        ("best decision", "best_decision", lambda self, mean: np.argsort(mean[..., :3])),
        ("domain", "domain", lambda self, size: Simplex()),
        ("label_encoding", "label_encoding", lambda self, labels, size: labels),
    ],
)
def test_check_task_says_which_part_is_wrong(part, method, wrong):
    task = type("Faulty", (LabelRanking,), {method: wrong})()
    with pytest.raises(AssertionError, match=f"wrong {part}"):
        check_task(task, RANKINGS, RANKINGS, lambda decision, label: np.mean(decision != label))


@pytest.mark.parametrize("entropy", [Shannon(), Squared(), Tsallis()])
def test_the_built_in_entropies_pass(entropy):
    assert check_entropy(entropy) is None


@pytest.mark.parametrize("method", ["slope", "probability", "curvature", "threshold"])
def test_check_entropy_says_which_method_is_wrong(method):
    def wrong(self, *arguments):
        return 1.1 * getattr(Tsallis(), method)(*arguments)

    with pytest.raises(AssertionError, match=f"wrong {method}"):
        check_entropy(type("Faulty", (Tsallis,), {method: wrong})())


def test_tsallis_gives_entmax():
    from entmax import entmax15

    scores = torch.tensor(rng_for().normal(size=(50, 7)) * 3)
    assert_allclose(ConvFY(None, 0, "tsallis").predict_proba(scores), entmax15(scores), atol=1e-12)


def test_a_numpy_task_in_torch_and_jax():
    task, scores, labels = LabelRanking(), rng_for().normal(size=(6, 9)), np.array(RANKINGS)
    expected = ConvFY(task).grad(scores, labels)
    criterion, tensors = (
        ConvFYLoss(task, reduction="sum"),
        (torch.tensor(scores), torch.tensor(labels)),
    )
    assert_allclose(torch.vmap(torch.func.grad(criterion))(*tensors), expected, atol=1e-10)
    torch.compiler.reset()
    leaf = tensors[0].requires_grad_()
    torch.compile(criterion, fullgraph=True, backend="aot_eager")(leaf, tensors[1]).backward()
    assert_allclose(leaf.grad, expected, atol=1e-10)
    gradient = jax.vmap(jax.grad(lambda scores, labels: conv_fy_loss(scores, labels, task)))
    assert_allclose(jax.jit(gradient)(scores, labels), expected, atol=1e-10)
    scheduled = jax.jit(lambda strength: conv_fy_loss(scores, labels, task, strength=strength))
    assert_allclose(scheduled(3.0), ConvFY(task, 3)(scores, labels), atol=1e-10)


def only_its_best_decision(task):
    """Return the same loss as a task of a user's, which convfy cannot tell from any other."""
    names = "domain", "spread", "label_encoding", "loss_encoding", "best_decision"
    names += "decision_offset", "label_offset"
    return type("Own", (tasks.Task,), {name: staticmethod(getattr(task, name)) for name in names})()


@pytest.mark.parametrize("name", ["matrix-wide", "top-3", "hamming", "defer", "f1"])
def test_the_kernel_that_calls_back_equals_the_built_in_task(name):
    case, rng = CASES[name], rng_for(name)
    scores, labels = draw_scores(rng, case.size), case.labels[rng.integers(4, size=ROWS)]
    scores[1, 1], scores[2, 0] = -np.inf, np.nan
    own, built_in = ConvFY(only_its_best_decision(case.task), 2), ConvFY(case.task, 2)
    with mock.patch.object(GeneralSolver, "search", side_effect=AssertionError("no kernel ran")):
        found = own.value_and_grad(scores, labels)
        solution = own.solve(scores)
    for ours, theirs in zip(found, built_in.value_and_grad(scores, labels), strict=True):
        assert_allclose(ours, theirs, atol=1e-9)
    assert_allclose(solution.conjugate, built_in.solve(scores).conjugate, atol=1e-9)
    assert np.nanmax(solution.gap) < 1e-9


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_an_error_in_the_best_decision_ends_the_call(error):
    calls = []

    class Failing(LabelRanking):
        def best_decision(self, mean):
            calls.append(mean)
            if len(calls) == 5:
                raise error
            return super().best_decision(mean)

    with pytest.raises(error):
        ConvFY(Failing()).predict(rng_for().normal(size=(5000, 9)))
    assert sum(map(len, calls)) < 1000


def test_a_class_task_of_ones_own_need_not_have_a_free_decision():
    costs = np.array([[1.0, 3], [6, 2]])

    class Own(tasks.SingleLabelTask):
        class_loss = None

        def spread(self, size):
            return 4.0

        def loss_encoding(self, decisions, size):
            return costs.T[decisions]

        def best_decision(self, mean):
            return (mean @ costs).argmin(axis=-1)

    scores = rng_for().normal(size=(4, 2))
    assert_allclose(
        ConvFY(Own())(scores, [0, 1, 1, 0]), ConvFY(tasks.CostMatrix(costs))(scores, [0, 1, 1, 0])
    )


def test_an_unhashable_task_is_refused():
    @dataclass
    class Loose(tasks.Task):
        domain = spread = label_encoding = loss_encoding = best_decision = None

    with pytest.raises(TypeError, match="task must be hashable"):
        ConvFY(Loose())


@pytest.mark.parametrize("backend", ["numpy-kernel", "numpy", "torch-autograd-kernel", "jax"])
@pytest.mark.parametrize("k", [None, 2])
def test_a_padded_list_has_the_loss_of_the_short_one(backend, k):
    rng, loss = rng_for(k), Runner(backend, tasks.NDCG(k), 2)
    scores, gains = rng.normal(size=(5, 6)) / 3, rng.integers(1, 4, size=(5, 6))
    padding = np.arange(6) >= np.array([6, 4, 2, 1, 0])[:, None]
    value, grad = loss.value_and_grad(
        np.where(padding, -np.inf, scores), np.where(padding, -1, gains)
    )
    for row, length in enumerate([6, 4, 2]):
        short = ConvFY(tasks.NDCG(k), 2).value_and_grad(scores[row, :length], gains[row, :length])
        assert_allclose((value[row], *grad[row, :length]), (short[0], *short[1]), atol=1e-12)
    assert_allclose(value[3:], [np.log1p(np.exp(-scores[3, 0])), 0], atol=1e-12)
    assert_array_equal(grad[padding], 0)
    if backend == "jax":
        masked = conv_fy_loss(scores, gains, tasks.NDCG(k), strength=2, where=jnp.asarray(~padding))
        assert_allclose(masked, value, atol=1e-12)


@pytest.mark.parametrize(
    "task",
    [tasks.TopK(5), tasks.PrecisionAtK(5), tasks.NDCG(), tasks.NDCG(10), tasks.Hamming()],
    ids=repr,
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_mixtures_at_a_size_that_cannot_be_listed(task, dtype):
    loss, size = ConvFY(task, 2), 60
    scores = (rng_for(task).normal(size=(6, size)) * [[0], [0.01], [0.1], [0.1], [1], [5]]).astype(
        dtype
    )
    scores[3, 3:] = -np.inf if isinstance(task, tasks.TopK | tasks.PrecisionAtK) else -5
    decisions, weights = loss.mixture(scores)
    assert (weights > 0).sum(axis=1).max() <= size + 1
    assert_array_equal(decisions[:, 0], loss.predict(scores))
    assert (weights[:, 0] >= weights.max(axis=1) - 1e-6).all()
    average = np.einsum("rm,rmk->rk", weights, task.loss_encoding(decisions, size))
    mean = ConvFY(task, 0).predict_proba(scores + 2 / task.spread(size) * average)
    assert_allclose(mean, loss.predict_proba(scores), atol=1e-10 if dtype == np.float64 else 1e-4)


@pytest.mark.parametrize("name", ["hamming", "f1", "defer"])
def test_labels_lie_along_the_class_axis(name):
    case, rng = CASES[name], rng_for(name)
    scores, labels = rng.normal(size=(2, 5, case.size)), case.labels[rng.integers(4, size=(2, 5))]
    moved, expected = (
        [array.transpose(0, 2, 1) for array in (scores, labels)],
        ConvFY(case.task)(scores, labels),
    )
    assert_allclose(ConvFYLoss(case.task, reduction="none")(*map(torch.tensor, moved)), expected)
    with pytest.raises(ValueError, match="need one class in each row"):
        ConvFYLoss(case.task, label_smoothing=0.1)(*map(torch.tensor, moved))
    if name == "hamming":
        assert_allclose(conv_fy_loss(*moved, case.task, axis=1), expected)
