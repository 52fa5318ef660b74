"""A strength that is a JAX scalar gives the results of that number, and compiles once."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import CASES, draw_scores, rng_for
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal

from convfy import ConvFY, tasks
from convfy.jax import conv_fy_loss

NAMES = ["zero-one", "reject-0.78", "top-3", "ordinal-squared", "hamming", "ndcg", "defer"]
SCORES, LABELS = np.array([[0, 0.4, -2], [0, 0, 0]]), np.array([0, 1])


@pytest.mark.parametrize("name", [*NAMES, "matrix-wide"])
@pytest.mark.full(when=lambda case: case.name in ("ndcg", "defer", "hamming"))
def test_a_traced_strength_gives_the_results_of_its_number(name):
    case, rng = CASES[name], rng_for(name)
    scores = draw_scores(rng, case.size, ties=False)
    labels = rng.choice(case.labels, len(scores))

    def results(strength):
        loss = ConvFY(case.task, strength, kernels=False)
        return *loss.value_and_grad(scores, labels), loss.predict(scores)

    compiled = jax.jit(results)
    for strength in (0.0, 0.3, 12.0):
        for found, expected in zip(compiled(strength), results(strength), strict=True):
            assert_allclose(found, expected, atol=1e-9)
    for strength in (-1.0, np.inf, np.nan):
        value, grad, decision = compiled(strength)
        assert np.isnan(value).all()
        assert np.isnan(grad).all()
        assert_array_equal(decision, tasks.NO_DECISION)


@pytest.mark.parametrize("costs", [None, np.tile([[1.0, 2], [3, 0], [2, 2.5]], (2, 1, 1))])
@pytest.mark.full(when=lambda case: case.costs is not None)
def test_every_method_takes_a_traced_strength(costs):
    mean = np.tile([0.5, 0.3, 0.2], (2, 1))

    def results(strength):
        loss = ConvFY(None, strength, kernels=False)
        weights = loss.mixture(SCORES, costs=costs)[1]
        return (
            loss.predict_proba(SCORES, costs=costs),
            loss.hvp(SCORES, mean, costs=costs),
            loss.scores_for(mean, costs=costs),
            weights[:, 0],
            weights.sum(axis=1),
            *loss.solve(SCORES, costs=costs),
            *loss.regret(SCORES, mean, costs=costs),
        )

    compiled = jax.jit(results)
    for strength in (0.0, 2.0):
        for found, expected in zip(compiled(strength), results(strength), strict=True):
            assert_allclose(found, expected, atol=1e-10)


def test_a_draw_at_a_traced_strength():
    scores, key = jnp.zeros((40, 3)), jax.random.key(0)
    draw = jax.jit(lambda strength: ConvFY(None, strength).sample(scores, key))
    assert_array_equal(draw(0), 0)
    assert_array_equal(draw(2), ConvFY(None, 2).sample(scores, key))


def test_derivatives_in_the_scores_under_vmap_over_strengths():
    def total(scores, strength):
        return conv_fy_loss(scores, LABELS, strength=strength).sum()

    strengths = [0.0, 1.0]
    hessians = jax.jit(jax.vmap(jax.hessian(total), (None, 0)))(SCORES, jnp.array(strengths))
    assert_allclose(hessians, [jax.hessian(total)(SCORES, it) for it in strengths], atol=1e-12)

    # Differentiating from outside runs the rules after the strength's own trace has ended.
    outside = jax.hessian(jax.jit(total))(SCORES, 1.0)
    assert_allclose(outside, hessians[1], atol=1e-12)


@pytest.mark.parametrize("transform", [jax.grad, jax.jacfwd])
def test_a_derivative_in_the_strength_raises(transform):
    with pytest.raises(NotImplementedError, match="no derivative in strength"):
        transform(lambda it: conv_fy_loss(SCORES, LABELS, strength=it).sum())(1.0)


def test_a_concrete_scalar_compiles_once_and_is_checked(caplog):
    first, second = jnp.array(0.7), jnp.array(1.9)
    conv_fy_loss(SCORES, LABELS, strength=first)
    with jax.log_compiles():
        values = conv_fy_loss(SCORES, LABELS, strength=second)
    assert "Compiling" not in caplog.text
    loss = ConvFY(None, second, kernels=False)
    assert pickle.loads(pickle.dumps(loss)) == loss == ConvFY(None, 1.9, kernels=False)
    assert isinstance(loss(SCORES, LABELS), np.ndarray)
    assert_allclose(values, loss(SCORES, LABELS))
    with pytest.raises(ValueError, match="strength must be 0 or more"):
        ConvFY(None, -second)


def test_what_cannot_be_traced_is_refused():
    with pytest.raises(TypeError, match=r"strength must be a number, got float64 of shape \(2,\)"):
        jax.jit(lambda it: ConvFY(None, it)(SCORES, LABELS))(jnp.ones(2))


def test_a_traced_strength_beside_a_sharded_batch():
    mesh = jax.make_mesh((2,), ("rows",), (AxisType.Explicit,), devices=jax.devices("cpu"))
    scores, labels = jax.device_put((SCORES, LABELS), NamedSharding(mesh, PartitionSpec("rows")))
    strength = jax.device_put(2.0, NamedSharding(mesh, PartitionSpec()))

    def results(scores, labels, strength):
        grads = jax.grad(lambda it: conv_fy_loss(it, labels, strength=strength).sum())(scores)
        return grads, ConvFY(None, strength).predict_proba(scores)

    expected = results(SCORES, LABELS, 2.0)
    assert_allclose(jax.jit(results)(scores, labels, strength), expected, atol=1e-12)
    with jax.set_mesh(mesh):
        assert_allclose(jax.jit(results)(scores, labels, strength), expected, atol=1e-12)
    assert_allclose(jax.jit(results)(SCORES, LABELS, strength), expected, atol=1e-12)
