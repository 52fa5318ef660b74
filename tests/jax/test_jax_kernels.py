"""On one CPU device JAX calls the compiled kernels, and everywhere else it has the array code."""

import os
import subprocess
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import CASES, KINDS, ROWS, draw_scores, rng_for
from jax.sharding import NamedSharding, PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal

from convfy import ConvFY, tasks
from convfy._kernels.cpu.kernel import CpuKernel
from convfy.jax import conv_fy_loss

HOST_CALL = "convfy_host_call"
MATRIX = CASES["matrix-tall"].task
SCORES, LABELS = rng_for("host").normal(size=(6, 7)), np.arange(6)


def gradient(scores, labels=LABELS, strength=2.0):
    return jax.grad(lambda it: conv_fy_loss(it, labels, MATRIX, strength=strength).sum())(scores)


EXPECTED = ConvFY(MATRIX, 2.0, kernels=False).grad(SCORES, LABELS)


@pytest.mark.parametrize("name", [name for name in KINDS if not name.startswith("own")])
@pytest.mark.full(when=lambda case: case.name not in ("top-3", "hamming", "ordinal-squared"))
def test_an_exported_program_has_array_code_with_the_same_results(name):
    case, rng = CASES[name], rng_for(name)
    scores, labels = draw_scores(rng, case.size, ties=False), rng.choice(case.labels, ROWS)
    loss = ConvFY(case.task, 2.5, score_scale=1.5)

    @jax.jit
    def results(scores):
        return (
            *loss.value_and_grad(scores, labels),
            loss.predict_proba(scores),
            loss.predict(scores),
        )

    exported = jax.export.export(results, platforms=["cpu", "cuda"])(scores)
    assert HOST_CALL in results.lower(scores).as_text()
    assert HOST_CALL not in exported.mlir_module()
    for found, expected in zip(results(scores), exported.call(scores), strict=True):
        assert_allclose(found, expected, atol=1e-7)


@pytest.mark.parametrize("devices", [1, 2])
def test_sharding_that_only_jit_is_told_of(devices):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:devices], ("rows",))
    function = jax.jit(gradient, in_shardings=NamedSharding(mesh, PartitionSpec("rows")))
    assert (HOST_CALL in function.lower(SCORES).as_text()) == (devices == 1)
    assert_allclose(function(SCORES), EXPECTED, atol=1e-9)


def test_a_mesh_of_one_device():
    with jax.set_mesh(jax.make_mesh((1,), ("rows",), devices=jax.devices("cpu")[:1])):
        found = jax.jit(gradient)(jax.device_put(SCORES, PartitionSpec("rows")))
    assert_allclose(found, EXPECTED, atol=1e-9)


def test_transforms_reach_the_kernel():
    assert_allclose(jax.vmap(gradient, (1, 0))(SCORES.T, LABELS), EXPECTED, atol=1e-9)
    assert_allclose(jax.vmap(gradient, (None, 0))(SCORES[0], LABELS)[0], EXPECTED[0], atol=1e-9)
    assert_allclose(jax.lax.map(jax.checkpoint(gradient), SCORES[None])[0], EXPECTED, atol=1e-9)
    by_strength = jax.vmap(gradient, (None, None, 0))(SCORES, LABELS, jnp.array([0.5, 2]))
    assert_allclose(by_strength, [ConvFY(MATRIX, 0.5).grad(SCORES, LABELS), EXPECTED], atol=1e-9)
    with jax.disable_jit():
        assert_allclose(gradient(SCORES), EXPECTED, atol=1e-9)
    assert gradient(SCORES[:0], LABELS[:0]).shape == (0, 7)


def test_second_derivatives_with_a_score_scale():
    def total(scores):
        return conv_fy_loss(scores, LABELS, MATRIX, score_scale=3).sum()

    product = jax.jvp(jax.grad(total), (SCORES,), (SCORES[::-1],))[1]
    exact = ConvFY(MATRIX, score_scale=3, kernels=False).hvp(SCORES, SCORES[::-1])
    assert_allclose(product, exact, atol=1e-8)


def test_a_bad_row_is_nan_and_leaves_the_others():
    scores, costs = SCORES.copy(), np.broadcast_to(1 - np.eye(7), (6, 7, 7)).copy()
    scores[0, 3] = costs[2, 1, 1] = np.nan
    labels, is_bad = np.array([0, 7, 1, -1, 2, 3]), np.array([1, 1, 0, 1, 0, 0], bool)
    found = jax.jit(gradient)(scores, labels)
    assert_array_equal(np.isnan(found).all(axis=1), is_bad)
    assert_allclose(found[~is_bad], ConvFY(MATRIX, 2).grad(scores[~is_bad], labels[~is_bad]))
    losses = jax.jit(conv_fy_loss)(SCORES, LABELS, costs=costs)
    assert_allclose(losses, np.where(LABELS == 2, np.nan, ConvFY()(SCORES, LABELS)))
    for loss in (ConvFY(), ConvFY(strength=0)):
        decisions = jax.jit(loss.predict)(SCORES, costs=costs)
        assert_array_equal(decisions, np.where(LABELS == 2, tasks.NO_DECISION, SCORES.argmax(1)))
        probabilities = jax.jit(loss.predict_proba)(SCORES, costs=costs)
        assert_array_equal(np.isnan(probabilities).all(axis=1), LABELS == 2)


def test_an_error_on_the_host_is_raised_by_name():
    failing = mock.patch.object(CpuKernel, "forward", side_effect=MemoryError("no room"))
    with failing, pytest.raises(Exception, match="MemoryError: no room"):
        conv_fy_loss(SCORES, LABELS, tasks.Reject(0.3)).block_until_ready()


PROGRAM = """
import os, sys
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
import jax, jax.numpy as jnp
from convfy.jax import conv_fy_loss

X, y = jnp.ones((600, 600)), jnp.zeros(600, int)

@jax.jit
def train_step(W):
    return W - jax.grad(lambda W: conv_fy_loss(X @ W, y).mean())(W) / 100

W = X
for _ in range(40):
    W = train_step(W)
"""


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="it sets the number of cores")
@pytest.mark.full
def test_the_compilation_cache_serves_and_a_program_ends_with_steps_in_flight(tmp_path):
    environment = os.environ | {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_LOG_COMPILES": "1",
    }
    for cores in "122":
        command = [sys.executable, "-c", PROGRAM, cores]
        run = subprocess.run(command, env=environment, timeout=120, check=True, capture_output=True)
    assert b"cache hit for 'jit_train_step'" in run.stderr


def test_the_array_code_serves_if_the_custom_call_cannot_be_registered():
    with (
        mock.patch("convfy._arrays.xla_ffi.registered_target", side_effect=OSError("too old")),
        mock.patch("convfy._kernels.compile_errors._failed_kernels", set()),
        pytest.warns(RuntimeWarning, match="too old"),
    ):
        found = conv_fy_loss(SCORES, LABELS, strength=2.71)
    assert_allclose(found, ConvFY(strength=2.71)(SCORES, LABELS))
