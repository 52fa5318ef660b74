"""The CPU kernels against the array code."""

import os
import platform
import subprocess
import sys
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from cases import ENTROPIES, kernels_only, rng_for
from numpy.testing import assert_allclose, assert_array_equal

from convfy import ConvFY, tasks
from convfy.torch import conv_fy_loss


@pytest.mark.parametrize("size", [2, 7, 8, 9, 16, 17, 100, 511, 512, 1000, 5003])
@pytest.mark.parametrize("task", [None, tasks.Reject(0.1), tasks.Reject(0.97)], ids=repr)
@pytest.mark.parametrize("entropy", [*ENTROPIES, "tsallis"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (np.float64, 1e-12)])
@pytest.mark.pairwise
def test_zero_one_and_rejection_equal_the_array_code(size, task, entropy, dtype, tolerance):
    rng = rng_for(size)
    scores = (rng.normal(size=(37, size)) * rng.choice([0, 0.1, 3, 200], (37, 1))).astype(dtype)
    scores[rng.random(scores.shape) < 0.1] = -np.inf
    scores[3, -1] = np.nan
    labels = rng.integers(size, size=37)
    for strength in (0, 1, 300):
        kernel, array = (ConvFY(task, strength, entropy, kernels=k) for k in (True, False))
        with kernels_only():
            value, grad = kernel.value_and_grad(scores, labels)
        exact_value, exact_grad = array.value_and_grad(scores.astype(float), labels)
        assert_allclose(value, exact_value, rtol=tolerance, atol=tolerance * (1 + strength))
        assert_allclose(grad, exact_grad, atol=tolerance * (1 + strength / 10))


@pytest.mark.parametrize("size", [6, 8, 17, 100, 513, 1000])
@pytest.mark.parametrize(
    "task",
    [
        *(kind(k) for kind in (tasks.TopK, tasks.PrecisionAtK, tasks.NDCG) for k in (1, 5)),
        tasks.NDCG(),
        tasks.Hamming(1, 9),
        tasks.Ordinal(),
        tasks.Ordinal("squared"),
        tasks.Ordinal("quantile", quantile=0.05),
    ],
    ids=repr,
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (np.float64, 1e-11)])
@pytest.mark.full(
    when=lambda case: case.size > 100 and isinstance(case.task, tasks.NDCG) and case.task.k
)
@pytest.mark.pairwise
def test_the_other_closed_forms_equal_the_array_code(size, task, dtype, tolerance):
    rng = rng_for(size, task)
    scores = (rng.normal(size=(37, size)) * rng.choice([0, 0.1, 3, 50], (37, 1))).astype(dtype)
    scores[::3] = scores[::3].round()
    masked = rng.random(scores.shape) < rng.choice([0, 0.1, 0.9], (37, 1))
    masked[:, 2] = False
    scores[masked], scores[3, -1], scores[4, 0] = -np.inf, np.nan, np.inf
    labels = np.full(37, 2)
    if not isinstance(task, tasks.SingleLabelTask):
        labels = rng.integers(4 if isinstance(task, tasks.NDCG) else 2, size=scores.shape) * ~masked
    for strength in (0, 1, 25, 250):
        kernel, array = (ConvFY(task, strength, kernels=k) for k in (True, False))
        with kernels_only():
            value, grad = kernel.value_and_grad(scores, labels)
        exact_value, exact_grad = array.value_and_grad(scores.astype(float), labels)
        assert_allclose(value, exact_value, rtol=tolerance, atol=tolerance * (1 + strength) * 5)
        assert_allclose(grad, exact_grad, atol=tolerance * (1 + strength))
        assert_allclose(
            kernel.solve(scores).mean,
            array.solve(scores.astype(float)).mean,
            atol=tolerance * (1 + strength),
        )


@pytest.mark.parametrize(
    ("task", "n_labels"), [(tasks.FBeta(), 1), (tasks.FBeta(), 5), (tasks.FBeta(2, 0.3, 4), 12)]
)
@pytest.mark.parametrize("strength", [0, 1, 25])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (np.float64, 1e-9)])
def test_the_f_beta_kernel_equals_the_array_code(task, n_labels, strength, dtype, tolerance):
    rng = rng_for(task, n_labels)
    scores = rng.normal(size=(37, task.n_scores(n_labels))) * rng.choice([0, 0.1, 3, 50], (37, 1))
    scores[::3] = scores[::3].round()
    scores[::5, 1] = scores[1, -1] = -np.inf
    scores[3, -1], scores[4, 0] = np.nan, np.inf
    scores, labels = scores.astype(dtype), rng.random((37, n_labels)) < 0.4
    labels[:, 4:] = False
    kernel, array = (ConvFY(task, strength, kernels=k) for k in (True, False))
    with kernels_only():
        value, grad = kernel.value_and_grad(scores, labels)
    exact_value, exact_grad = array.value_and_grad(scores.astype(float), labels)
    assert_allclose(value, exact_value, rtol=tolerance, atol=tolerance)
    assert_allclose(grad, exact_grad, atol=tolerance)
    exact_mean = array.solve(scores.astype(float)).mean
    assert_allclose(kernel.solve(scores).mean, exact_mean, atol=tolerance)


def same(found, expected, dtype, strength=1):
    tolerance = {np.float32: 3e-5, np.float64: 1e-9}[dtype] * (1 + strength)
    assert found.dtype == dtype
    assert_allclose(found, expected, atol=tolerance, rtol=tolerance)


EVERY_TASK = {
    "zero-one": tasks.ZeroOne(),
    "reject": tasks.Reject(0.3),
    "reject-0.8": tasks.Reject(0.8),
    "top-3": tasks.TopK(3),
    "ordinal": tasks.Ordinal("squared"),
    "defer": tasks.Defer([0, 0.1]),
    "hamming": tasks.Hamming(1, 3),
    "precision": tasks.PrecisionAtK(3),
    "ndcg": tasks.NDCG(4),
}


def draw(task, rows, size):
    rng = rng_for(rows, size)
    scores = rng.normal(size=(rows, size)) * rng.choice([0.1, 1, 3, 20], (rows, 1))
    scores = scores.astype(np.float32).astype(float)
    if isinstance(task, tasks.SingleLabelTask):
        return scores, rng.integers(size, size=rows)
    if isinstance(task, tasks.Defer):
        return scores, rng.integers(size - 2, size=(rows, 3))
    return scores, 1 * (rng.random((rows, size)) < 0.3)


@pytest.mark.parametrize("name", EVERY_TASK)
@pytest.mark.parametrize("entropy", [*ENTROPIES, "tsallis"])
@pytest.mark.parametrize("size", [5, 95, 96, 600])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.pairwise
def test_every_call_of_a_closed_form_equals_the_array_code(name, entropy, size, dtype):
    task = EVERY_TASK[name]
    scores, labels = draw(task, 35, size)
    kernel, array = (ConvFY(task, 2.5, entropy, kernels=k) for k in (True, False))
    with kernels_only():
        found = kernel.value_and_grad(scores.astype(dtype), labels)
    for ours, exact in zip(found, array.value_and_grad(scores, labels), strict=True):
        same(ours, exact, dtype, size / 20)
    # Ordinal loss leaves the ties of the sparse entropies to the array code.
    with kernels_only() if name != "ordinal" or entropy == "shannon" else nullcontext():
        decisions, mean = (
            kernel.predict(scores.astype(dtype)),
            kernel.predict_proba(scores.astype(dtype)),
        )
    same(mean, array.predict_proba(scores), dtype, 10)
    assert_array_equal(decisions, array.predict(scores))


@pytest.mark.parametrize("shape", [(2, 2), (3, 7), (26, 26), (100, 100), (700, 700)], ids=str)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.full(when=lambda case: case.shape == (700, 700) and case.dtype is np.float64)
def test_a_cost_matrix_equals_the_array_code(shape, dtype):
    task = tasks.CostMatrix(rng_for(shape).random(shape))
    scores, labels = draw(task, 35, shape[0])
    kernel, array = (ConvFY(task, 2.5, kernels=k) for k in (True, False))
    with kernels_only():
        found = kernel.value_and_grad(scores.astype(dtype), labels)
        decisions = kernel.predict(scores.astype(dtype))
    for ours, exact in zip(found, array.value_and_grad(scores, labels), strict=True):
        same(ours, exact, dtype)
    assert_array_equal(decisions, array.predict(scores))


@pytest.mark.parametrize(
    "task", [None, tasks.Reject(0.2), tasks.TopK(3), tasks.Ordinal()], ids=repr
)
@pytest.mark.parametrize("entropy", ["shannon", "squared", "tsallis"])
@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.full(when=lambda case: not case.kernels and isinstance(case.task, tasks.Ordinal))
def test_sums_of_many_equal_terms_do_not_drift(task, entropy, kernels):
    scores, loss = np.zeros((3, 200_000), np.float32), ConvFY(task, 1, entropy, kernels=kernels)
    scores[1, 0], scores[2, ::3] = 0.7, 1e-5
    probabilities = loss.predict_proba(scores)
    assert_allclose(probabilities.sum(axis=1, dtype=float), 1, atol=1e-5)
    gradient = loss.grad(scores, [0, 0, 0])
    assert_allclose(gradient.sum(axis=1, dtype=float), 0, atol=1e-5)
    assert_allclose(
        gradient, ConvFY(task, 1, entropy).grad(scores.astype(float), [0] * 3), atol=1e-5
    )


def test_a_newton_step_that_overflows_is_no_solution():
    distances = abs(np.arange(55)[:, None] - np.arange(55))
    task, scores = tasks.CostMatrix(distances**0.5), np.zeros((1, 55), np.float32)
    kernel, array = (ConvFY(task, 18.36245454021706, "squared", kernels=k) for k in (True, False))
    assert_allclose(kernel.grad(scores, [36]), array.grad(scores, [36]), atol=1e-5)


def test_squared_ordinal_error_between_two_equal_peaks():
    scores = np.zeros((21, 21))
    scores[:, 11] = scores[np.arange(21), np.arange(21)] = 400
    kernel, array = (ConvFY(tasks.Ordinal("squared"), 64, kernels=k) for k in (True, False))
    assert_allclose(kernel.predict_proba(scores), array.predict_proba(scores), atol=1e-8)


@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.uint8, np.int64, np.float16])
def test_scores_of_other_types_are_read_as_numbers(dtype):
    scores, labels = rng_for().integers(9, size=(20, 5)), np.zeros(20, int)
    loss, other = ConvFY(), scores.astype(dtype)
    scores = scores.astype(np.float32 if dtype == np.float16 else float)
    assert_array_equal(loss(other, labels), loss(scores, labels))
    assert_array_equal(loss.predict_proba(other), loss.predict_proba(scores))
    assert_array_equal(loss.predict(other), loss.predict(scores))


MATRIX = tasks.CostMatrix(rng_for().random((6, 6)))


@pytest.mark.parametrize("task", [None, tasks.TopK(2), tasks.Ordinal(), MATRIX], ids=type)
@pytest.mark.parametrize("pixels", [(), (7,), (8,), (5, 9)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("targets", ["indices", "probabilities"])
@pytest.mark.pairwise
def test_label_options_on_rows_and_images(task, pixels, dtype, targets):
    torch.manual_seed(0)
    scores = (3 * torch.randn(19, 6, *pixels)).to(dtype).requires_grad_()
    labels = torch.randint(6, (19, *pixels)).index_fill(0, torch.tensor([4]), -100)
    if targets == "probabilities":
        labels = torch.randn(scores.shape).softmax(1)
    weight, exact_scores = torch.rand(6), scores.detach().double().requires_grad_()
    for reduction in ("none", "mean"):
        options = {"weight": weight, "label_smoothing": 0.1, "reduction": reduction}
        with kernels_only():
            loss = conv_fy_loss(scores, labels, task, **options)
            (grad,) = torch.autograd.grad(loss.sum(), scores)
        exact = conv_fy_loss(exact_scores, labels, task, kernel="array", **options)
        (exact_grad,) = torch.autograd.grad(exact.sum(), exact_scores)
        rounding = max(2 * torch.finfo(dtype).eps, 2e-5)
        assert_allclose(loss.detach().double(), exact.detach(), rtol=rounding, atol=1e-5)
        assert_allclose(grad.double(), exact_grad, rtol=rounding, atol=2e-5 * exact_grad.max())


@pytest.mark.skipif(platform.machine() != "x86_64", reason="AVX2 is an x86 target")
@pytest.mark.parametrize("task", ["zero-one", pytest.param("matrix", marks=pytest.mark.full)])
def test_kernels_compiled_for_avx2_agree_with_the_array_code(task):
    code = """
import sys
import numpy as np
from convfy import ConvFY, tasks
from convfy._kernels.cpu.runtime.simd import VECTOR_BYTES
assert VECTOR_BYTES == 32
rng = np.random.default_rng(0)
task = tasks.CostMatrix(rng.random((11, 11))) if sys.argv[1] == "matrix" else None
for size in [11] if task else [11, 700]:
    scores, labels = rng.normal(size=(37, size)).astype("f4"), rng.integers(size, size=37)
    found, exact = (ConvFY(task, kernels=k).grad(scores, labels) for k in (True, False))
    np.testing.assert_allclose(found, exact, atol=2e-5)
"""
    target = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+bmi2"}
    command = [sys.executable, "-Werror", "-c", code, task]
    subprocess.run(command, env=os.environ | target, check=True)
