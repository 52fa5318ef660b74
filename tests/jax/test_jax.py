"""`convfy.jax` beside optax, and under JAX's transforms."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import CASES, KINDS, ROWS, draw_scores, rng_for
from numpy.testing import assert_allclose, assert_array_equal

from convfy import ConvFY, tasks
from convfy.jax import conv_fy_loss

MATRIX = CASES["matrix-tall"].task
each_task = pytest.mark.parametrize("task", [None, MATRIX], ids=["zero-one", "matrix"])


@pytest.mark.parametrize("axis", [-1, 1, (1, 2)])
@pytest.mark.parametrize("mask", [None, "rows", "classes"])
@pytest.mark.full(
    when=lambda case: (case.axis, case.mask) not in [(1, "rows"), ((1, 2), "classes")]
)
def test_strength_0_is_optax(axis, mask):
    rng = rng_for(axis, mask)
    scores = jnp.asarray(rng.normal(size=(4, 3, 5)))
    batch = scores.sum(axis).shape
    labels, shares = jnp.asarray(rng.integers(2, size=batch)), jax.nn.softmax(scores**2, axis)
    where = {None: None, "rows": rng.random(batch) < 0.6, "classes": np.ones(scores.shape, bool)}[
        mask
    ]
    if mask == "classes":
        where[:, 2, 2:] = where[0] = False
    for target, theirs in (
        (labels, optax.losses.softmax_cross_entropy_with_integer_labels),
        (shares, optax.losses.softmax_cross_entropy),
    ):
        ours = conv_fy_loss(scores, target, strength=0, axis=axis, where=where)
        assert_allclose(ours, theirs(scores, target, axis=axis, where=where), atol=1e-12)


@each_task
@pytest.mark.full(when=lambda case: case.task is MATRIX)
def test_probabilities_mix_the_class_losses(task):
    rng = rng_for("mix")
    scores, shares = rng.normal(size=(5, 7)), rng.dirichlet(np.ones(7), 5)
    by_class = np.stack([ConvFY(task)(scores, np.full(5, y)) for y in range(7)], axis=1)
    assert_allclose(conv_fy_loss(scores, shares, task), (by_class * shares).sum(1), atol=1e-10)


@each_task
@pytest.mark.full(when=lambda case: case.task is MATRIX)
def test_a_row_that_is_left_out_has_no_effect(task):
    scores = jnp.zeros((3, 7)).at[1].set(jnp.nan).at[2].set(-jnp.inf)
    loss = partial(conv_fy_loss, task=task, where=jnp.array([True, False, False]))
    value, grad = jax.value_and_grad(lambda s: loss(s, jnp.array([0, -100, 99])).sum())(scores)
    assert value == pytest.approx(ConvFY(task)(np.zeros(7), 0))
    assert_array_equal(grad[1:], 0)


def test_transforms_in_float32():
    with jax.enable_x64(False):
        scores, expected = jnp.array([0, 0.4, -2]), np.array([-0.541848, 0.458152, 0.083697])
        grads = jax.jit(jax.vmap(jax.grad(conv_fy_loss)))(
            jnp.stack([scores] * 2), jnp.zeros(2, int)
        )
        assert_allclose(grads, [expected] * 2, atol=1e-6)
        assert_allclose(jax.jacfwd(conv_fy_loss)(scores, 0), expected, atol=1e-6)
        assert_array_equal(jax.hessian(conv_fy_loss)(jnp.array([0.1, 0]), 0), 0)
        assert jnp.isnan(jax.jit(conv_fy_loss)(scores, 3))


POINT = np.array([0.3, 0.1, -0.9, 0.2, -1.2, -0.7, -2])


def hessian_at(scores, task):
    return ConvFY(task, 2).hvp(np.tile(scores, (7, 1)), np.eye(7))


@each_task
def test_second_derivatives_are_right(task):
    loss, both = partial(conv_fy_loss, labels=0, task=task, strength=2), [POINT, POINT[::-1]]
    found = jax.jit(jax.vmap(jax.hessian(loss)))(np.stack(both))
    assert_allclose(found, [hessian_at(it, task) for it in both], atol=1e-10)


@each_task
@pytest.mark.parametrize("run", [jax.jit, lambda it: it], ids=["compiled", "eager"])
@pytest.mark.full(when=lambda case: case.task is MATRIX or case.run is not jax.jit)
def test_third_derivatives_are_right(task, run):
    loss, steps = partial(conv_fy_loss, labels=0, task=task, strength=2), 1e-5 * np.eye(7)
    third = [(hessian_at(POINT + h, task) - hessian_at(POINT - h, task)) / 2e-5 for h in steps]
    for outer, inner in itertools.permutations([jax.jacfwd, jax.jacrev]):
        assert_allclose(run(outer(inner(inner(loss))))(jnp.asarray(POINT)), third, atol=1e-7)


@pytest.mark.parametrize(
    "name", [name for name in KINDS if name not in ("zero-one", "matrix-wide")]
)
def test_each_kind_of_task_gives_numpys_results(name):
    """The two that are left out here go through all the laws under JAX."""
    case, rng = CASES[name], rng_for(name)
    scores, labels = draw_scores(rng, case.size, ties=False), rng.choice(case.labels, ROWS)
    loss, vector = ConvFY(case.task, 2.5), rng.normal(size=scores.shape)

    def losses(scores):
        values = conv_fy_loss(scores, labels, case.task, strength=2.5)
        return values.sum(), values

    def results(scores, vector):
        return jax.jvp(jax.grad(losses, has_aux=True), (scores,), (vector,), has_aux=True)

    gradient, product, values = jax.jit(results)(scores, vector)
    assert_allclose(values, loss(scores, labels), atol=1e-9)
    assert_allclose(gradient, loss.grad(scores, labels), atol=1e-9)
    assert_allclose(product, loss.hvp(scores, vector), atol=1e-8)


def test_a_schedules_value_is_a_strength():
    strength, scores = optax.linear_schedule(0, 4, 9)(3), jnp.array([0.3, 0, -1])
    assert conv_fy_loss(scores, 0, strength=strength) == pytest.approx(
        ConvFY(None, 4 / 3)(scores, 0)
    )


def test_negative_probabilities_are_refused():
    scores, shares = jnp.zeros((2, 3)), jnp.array([[1.0, 0, 0], [-100, -100, -100]])
    with pytest.raises(ValueError, match=r"labels\[1, 0\] is -100.0, but probabilities"):
        conv_fy_loss(scores, shares)
    assert_array_equal(jnp.isnan(jax.jit(conv_fy_loss)(scores, shares)), [False, True])


@pytest.mark.parametrize("name", ["matrix-tall", "ordinal-squared", "f1"])
@pytest.mark.full(when=lambda case: case.name != "matrix-tall")
def test_every_product_has_full_precision(name):
    case = CASES[name]
    loss, scores = ConvFY(case.task, kernels=False), jnp.zeros((2, case.size))

    def everything(scores):
        mean = loss.predict_proba(scores)
        return loss.hvp(scores, scores), loss.regret(scores, mean), case.task.decide(mean)

    with jax.default_matmul_precision("bfloat16"):
        lines = jax.jit(everything).lower(scores).as_text().splitlines()
    products = [line for line in lines if "dot_general" in line]
    assert products
    assert all("[HIGHEST, HIGHEST]" in line for line in products)


@pytest.mark.parametrize("task", [tasks.ZeroOne(), tasks.Reject(0.7), tasks.TopK(5)], ids=repr)
def test_long_rows_with_ties_masks_and_nan(task):
    """Past 64 scores a level starts from groups."""
    scores = rng_for("long").normal(size=(8, 203)) * [[0], [0.1], [3], [3], [3], [1], [1], [1]]
    scores[3], scores[4, 3:], scores[5, -1], scores[6, 77] = scores[3].round(), -np.inf, 9, np.nan
    scores[7, 150] = np.inf
    loss = ConvFY(task, kernels=False)

    def results(scores):
        return *loss.solve(scores)[:3], loss.predict(scores), loss.predict_proba(scores)

    for found, expected in zip(jax.jit(results)(scores), results(scores), strict=True):
        assert_allclose(found, expected, atol=1e-12)


def test_a_batch_in_parts_keeps_decisions_and_probabilities_together():
    """Most rows fit the first few slots, and those with scores near 0 go on to the rest."""
    rng = rng_for("parts")
    task = tasks.CostMatrix(1 - np.eye(10) + rng.random((10, 10)) / 3)
    scores = rng.normal(size=(301, 10)) * rng.choice([0.1, 1, 3], (301, 1))
    loss = ConvFY(task, kernels=False)
    with jax.enable_x64(False):
        found = jax.jit(lambda it: (loss.predict(it), loss.predict_proba(it)))(scores)
    decisions, probabilities = map(np.asarray, found)
    assert_allclose(probabilities, loss.solve(scores).mean, atol=2e-5)
    assert_array_equal(task.decide(probabilities), decisions)


def every_method(task, size):
    loss = ConvFY(task, 2)

    def results(scores, labels):
        gradient = jax.grad(lambda it: conv_fy_loss(it, labels, task, strength=2).mean())(scores)
        curved = jax.grad(lambda it: loss.predict_proba(it)[:, 0].sum())(scores)
        decisions, mean = loss.predict(scores), loss.predict_proba(scores)
        others = task.risk(decisions, mean), task.loss(decisions, labels, size), task.decide(mean)
        return gradient, mean, decisions, curved, *others, loss.mixture(scores)

    return results


@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith("own")])
@pytest.mark.full(when=lambda case: case.name not in KINDS)
def test_every_task_traces_with_a_symbolic_batch_and_strict_rank_promotion(name):
    case, (batch,) = CASES[name], jax.export.symbolic_shape("batch")
    scores = jax.ShapeDtypeStruct((batch, case.size), float)
    labels = jax.ShapeDtypeStruct((batch, *case.labels.shape[1:]), case.labels.dtype)
    with jax.numpy_rank_promotion("raise"):
        shapes = jax.eval_shape(every_method(case.task, case.size), scores, labels)
    assert shapes[0].shape == shapes[1].shape == scores.shape


def test_an_exported_cost_matrix_takes_any_batch():
    def value_and_grad(scores, labels):
        return jax.value_and_grad(lambda it: conv_fy_loss(it, labels, MATRIX).sum())(scores)

    (batch,), rng = jax.export.symbolic_shape("batch"), rng_for("export")
    shapes = jax.ShapeDtypeStruct((batch, 7), float), jax.ShapeDtypeStruct((batch,), int)
    exported = jax.export.export(jax.jit(value_and_grad))(*shapes)
    for rows in (1, 300):
        scores, labels = rng.normal(size=(rows, 7)), rng.integers(7, size=rows)
        values, gradient = ConvFY(MATRIX).value_and_grad(scores, labels)
        found = exported.call(scores, labels)
        assert_allclose(found[0], values.sum())
        assert_allclose(found[1], gradient, atol=1e-9)


def test_nearly_singular_newton_systems_converge():
    loss = ConvFY(CASES["matrix-hamming"].task, 16, "squared", score_scale=1.5, kernels=False)
    scores = draw_scores(rng_for("matrix-hamming"), 8, ties=False)
    assert_allclose(loss.predict_proba(jnp.asarray(scores)), loss.predict_proba(scores), atol=1e-7)
