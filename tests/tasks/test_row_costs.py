"""Costs that differ by row."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from cases import ENTROPIES, Runner, rng_for
from numpy.testing import assert_allclose, assert_array_equal

from convfy import ConvFY
from convfy.jax import conv_fy_loss
from convfy.tasks import CostMatrix
from convfy.torch import ConvFYLoss

rng = rng_for("row costs")
SCORES, LABELS = rng.normal(size=(12, 3)), rng.integers(3, size=12)
COSTS = (rng.random((12, 3, 4)) + 1 - np.eye(3, 4)) * 10 ** rng.uniform(-3, 3, (12, 1, 1))
COSTS[::3, :, 3] = 1e9  # a forbidden decision
SPREADS = np.array([CostMatrix(costs).spread() for costs in COSTS])


@pytest.mark.parametrize("backend", ["numpy-kernel", "numpy", "torch-kernel", "torch", "jax"])
@pytest.mark.parametrize(("entropy", "strength"), [*((e, 2) for e in ENTROPIES), ("shannon", 0)])
@pytest.mark.full(when=lambda case: case.backend == "jax")
def test_each_row_is_its_own_cost_matrix_times_its_spread(backend, entropy, strength):
    loss, mean = Runner(backend, None, strength, entropy), np.full((12, 3), [0.5, 0.3, 0.2])
    each = [ConvFY(CostMatrix(costs), strength, entropy) for costs in COSTS]

    def compare(method, *arrays, weights=1):
        expected = [getattr(own, method)(*row) for own, *row in zip(each, *arrays, strict=True)]
        found = np.array(getattr(loss, method)(*arrays, costs=COSTS), float)
        assert_allclose((found.T / weights).T, np.array(expected, float), atol=1e-9)

    for labels in (LABELS, mean):
        compare("__call__", SCORES, labels, weights=SPREADS)
        compare("grad", SCORES, labels, weights=SPREADS)
    compare("hvp", SCORES, SCORES, weights=SPREADS)
    compare("predict", SCORES)
    compare("predict_proba", SCORES)
    compare("scores_for", mean)
    regret = loss.regret(SCORES, mean, costs=COSTS)
    expected = np.array([own.regret(*row) for own, *row in zip(each, SCORES, mean, strict=True)]).T
    assert_allclose(regret, expected * [np.ones(12), SPREADS, np.ones(12)], atol=1e-8)


@pytest.mark.parametrize("kernels", [True, False])
def test_a_row_with_one_best_decision_has_weight_0(kernels):
    loss, costs = (
        ConvFY(kernels=kernels),
        np.array([[[0, 1], [5, 0]], [[3, 1], [2, 2]], [[0, 0], [0, 0]]]),
    )
    value, grad = loss.value_and_grad(np.ones((3, 2)), [0, 0, 0], costs=costs)
    assert value[0] > 0
    assert_array_equal(np.c_[value, grad][1:], 0)
    assert_array_equal(loss.predict(np.ones((3, 2)), costs=costs), [1, 1, 0])


def test_torch():
    scores, labels, costs = map(torch.tensor, (SCORES, LABELS, COSTS))
    criterion = ConvFYLoss(strength=2)
    expected = ConvFY(None, 2).grad(SCORES, LABELS, costs=COSTS)
    torch.compiler.reset()
    for function in (criterion, torch.compile(criterion, fullgraph=True, backend="aot_eager")):
        leaf = scores.clone().requires_grad_()
        function(leaf, labels, costs).backward()
        assert_allclose(12 * leaf.grad, expected, atol=1e-9)
    assert_allclose(
        torch.vmap(torch.func.grad(criterion))(scores, labels, costs), expected, atol=1e-9
    )
    hessians = torch.vmap(torch.func.hessian(criterion))(scores, labels, costs)
    assert_allclose(
        hessians[:, 0], ConvFY(None, 2).hvp(SCORES, np.eye(3)[[0] * 12], costs=COSTS), atol=1e-9
    )
    assert_array_equal(
        criterion.predict(scores, costs), ConvFY(None, 2).predict(SCORES, costs=COSTS)
    )

    by_class = np.stack([ConvFY(None, 2)(SCORES, np.full(12, y), costs=COSTS) for y in range(3)], 1)
    smoothed = ConvFYLoss(strength=2, label_smoothing=0.3, reduction="none")(scores, labels, costs)
    assert_allclose(smoothed, (by_class * (0.7 * np.eye(3)[LABELS] + 0.1)).sum(axis=1))
    labels[1:], costs[1:] = -100, torch.nan
    assert criterion(scores, labels, costs).item() == pytest.approx(by_class[0, LABELS[0]])


def test_jax():
    def loss(scores, labels, costs):
        return conv_fy_loss(scores, labels, strength=2, costs=costs)

    grads = jax.jit(jax.vmap(jax.grad(loss)))(SCORES, np.eye(3)[LABELS], COSTS)
    assert_allclose(grads, ConvFY(None, 2).grad(SCORES, LABELS, costs=COSTS), atol=1e-9)


def test_the_costs_cannot_be_differentiated():
    scores, label, costs = map(torch.tensor, (SCORES[0], LABELS[0], COSTS[0]))
    of_costs = partial(ConvFYLoss(), scores, label)
    for attempt in (
        lambda: of_costs(costs.clone().requires_grad_()),
        lambda: torch.func.grad(of_costs)(costs),
        lambda: torch.func.jvp(of_costs, (costs,), (costs,)),
        lambda: jax.grad(lambda c: conv_fy_loss(SCORES[0], 0, costs=c))(jnp.asarray(COSTS[0])),
    ):
        with pytest.raises(NotImplementedError, match="no derivative in costs"):
            attempt()
