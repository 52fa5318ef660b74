"""The back ends agree at the sizes that users bring, and on both sides of each change of path."""

import tracemalloc
from contextlib import nullcontext

import jax
import numpy as np
import pytest
from cases import Runner, kernels_only, rng_for
from numpy.testing import assert_allclose, assert_array_equal

from convfy import ConvFY, tasks

MATRIX = tasks.CostMatrix(rng_for("matrix").random((100, 100)))
REALISTIC = {
    "zero-one": (tasks.ZeroOne(), 512, 1000),
    "reject": (tasks.Reject(0.2), 512, 150),
    "matrix": (MATRIX, 512, 100),
    "top-5": (tasks.TopK(5), 256, 1000),
    "ordinal": (tasks.Ordinal(), 512, 100),
    "ordinal-squared": (tasks.Ordinal("squared"), 512, 100),
    "defer": (tasks.Defer([0, 0.1]), 512, 102),
    "hamming": (tasks.Hamming(1, 3), 256, 1000),
    "precision": (tasks.PrecisionAtK(5), 256, 1000),
    "ndcg": (tasks.NDCG(10), 256, 100),
    "f1": (tasks.FBeta(), 128, 211),
}


def draw(task, rows, size):
    rng = rng_for(rows, size)
    scores = rng.normal(size=(rows, size)) * rng.choice([0.3, 1, 3], (rows, 1))
    if isinstance(task, tasks.SingleLabelTask):
        return scores, rng.integers(size, size=rows)
    if isinstance(task, tasks.Defer):
        return scores, rng.integers(size - 2, size=(rows, 3))
    return scores, 1 * (rng.random((rows, 14 if isinstance(task, tasks.FBeta) else size)) < 0.2)


def assert_agree(backend, task, rows, size, strength=2.5):
    scores, labels = draw(task, rows, size)
    expected = ConvFY(task, strength, kernels=False).value_and_grad(scores, labels)
    with kernels_only() if backend.endswith("kernel") else nullcontext():
        found = Runner(backend, task, strength).value_and_grad(scores, labels)
    for ours, wanted in zip(found, expected, strict=True):
        assert_allclose(ours, wanted, atol=1e-9)


@pytest.mark.parametrize("name", REALISTIC)
@pytest.mark.parametrize(
    "backend", ["numpy-kernel", "torch-autograd-kernel", "torch-autograd", "jax-autodiff"]
)
@pytest.mark.full(when=lambda case: case.backend == "jax-autodiff" and case.name != "top-5")
def test_a_realistic_batch(name, backend):
    assert_agree(backend, *REALISTIC[name])


@pytest.mark.parametrize("name", ["matrix", "ordinal", "defer"])
@pytest.mark.full
def test_a_realistic_batch_has_decisions_and_second_derivatives_under_jax(name):
    task, rows, size = REALISTIC[name]
    scores, _ = draw(task, rows, size)
    ours, exact = Runner("jax-autodiff", task), ConvFY(task)
    assert_array_equal(ours.predict(scores), exact.predict(scores))
    assert_allclose(ours.hvp(scores, scores[::-1]), exact.hvp(scores, scores[::-1]), atol=1e-8)


@pytest.mark.parametrize("backend", ["numpy", "jax-autodiff"])
@pytest.mark.parametrize("rows", [10, 11, 20, 23])
@pytest.mark.full(when=lambda case: case.backend == "jax-autodiff")
def test_both_sides_of_the_size_at_which_rows_are_split(backend, rows, monkeypatch):
    """Ten rows fit one part; 11 and 23 need padding, and 20 does not."""
    task = tasks.CostMatrix(MATRIX.costs[:5, :5] + rows)
    scores, labels = draw(task, rows, 5)
    exact = ConvFY(task, 2.5)
    expected = exact.grad(scores, labels), exact.predict_proba(scores), exact.hvp(scores, scores)
    monkeypatch.setattr("convfy._solvers.slots._ELEMENTS_AT_ONCE", 10 * 5 * 6)
    loss = Runner(backend, task, 2.5)
    found = loss.grad(scores, labels), loss.predict_proba(scores), loss.hvp(scores, scores)
    assert_allclose(found, expected, atol=1e-9)


@pytest.mark.parametrize("backend", ["numpy-kernel", "numpy", "jax"])
@pytest.mark.full(when=lambda case: case.backend == "jax")
def test_supports_on_both_sides_of_each_number_of_slots(backend):
    """Row i has i equal top scores, so its mixture has i decisions."""
    size = 100 if backend == "numpy-kernel" else 34
    scores = -20.0 * (np.arange(size) > np.arange(size)[:, None])
    found = Runner(backend, tasks.CostMatrix(1 - np.eye(size)), 3).solve(scores)
    assert_allclose(found.mean, ConvFY(None, 3).solve(scores).mean, atol=1e-10)


@pytest.mark.parametrize("task", [tasks.ZeroOne(), tasks.Reject(0.2), tasks.TopK(3)], ids=repr)
@pytest.mark.parametrize("backend", ["numpy-kernel", "torch-autograd-kernel"])
@pytest.mark.parametrize("size", [511, 512])
@pytest.mark.parametrize("rows", [1, 15, 16, 17, 33, 1300])
@pytest.mark.pairwise
def test_both_sides_of_a_vector_a_block_a_tile_and_a_second_thread(task, backend, size, rows):
    assert_agree(backend, task, rows, size)


@pytest.mark.parametrize("name", ["zero-one", "matrix", "f1"])
@pytest.mark.parametrize("backend", ["numpy-kernel", "torch-autograd-kernel"])
def test_a_call_long_enough_to_be_watched_for_ctrl_c(name, backend, monkeypatch):
    monkeypatch.setattr("convfy._kernels.cpu.runtime.launch._WORK_TO_WATCH", 0)
    assert_agree(backend, REALISTIC[name][0], 70, REALISTIC[name][2])


@pytest.mark.parametrize("strength", [30, 31, 300, 301])
def test_both_sides_of_the_ordinal_kernels_strengths(strength):
    scores, labels = draw(tasks.Ordinal(), 64, 20)
    scores = scores.astype(np.float32)
    found = ConvFY(tasks.Ordinal(), strength).grad(scores, labels)
    exact = ConvFY(tasks.Ordinal(), strength, kernels=False).grad(scores.astype(float), labels)
    assert_allclose(found, exact, atol=2e-6 * strength)


@pytest.mark.full
def test_jax_without_float64_keeps_decisions_and_probabilities_together():
    scores = draw(MATRIX, 512, 100)[0].astype(np.float32)
    with jax.enable_x64(False):
        loss = Runner("jax", MATRIX)
        assert_array_equal(MATRIX.decide(loss.predict_proba(scores)), loss.predict(scores))


def peak_memory(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["hamming", "top-5", "precision", "ndcg"])
def test_sample_and_regret_need_about_the_memory_of_solve(name):
    task, _, size = REALISTIC[name]
    loss, scores = ConvFY(task), rng_for(name).normal(size=(32, size)) / 1000
    mean = loss.solve(scores).mean
    limit = 4 * peak_memory(lambda: loss.solve(scores))
    assert peak_memory(lambda: loss.sample(scores, 0)) < limit
    assert peak_memory(lambda: loss.regret(scores, mean)) < limit


def test_a_new_strength_in_each_step_copies_no_matrix():
    task = tasks.CostMatrix(rng_for().random((600, 600)))

    def step(strength=1.0):
        ConvFY(task, strength)(20 * np.eye(1, 600), [0])

    def schedule():
        for strength in np.linspace(0.1, 0.2, 20):
            step(strength)

    step()
    assert peak_memory(schedule) - peak_memory(step) < task.costs.nbytes


def test_lists_of_many_lengths_keep_memory_flat():
    loss = ConvFY(tasks.NDCG())

    def rank(lengths):
        for length in lengths:
            loss(np.zeros(length), np.ones(length))

    rank([2])
    assert peak_memory(lambda: rank(range(1000, 1600))) < 3 * peak_memory(
        lambda: rank(range(1600, 1660))
    )
