"""Masks, NaN, narrow types, extreme strengths and awkward memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from cases import BACKENDS, CASES, ENTROPIES, Runner, draw_scores, rng_for
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

from convfy import ConvFY, tasks

everywhere = pytest.mark.parametrize("backend", BACKENDS)
THREE_CLASSES = [None, tasks.Reject(0.6), tasks.CostMatrix([[0, 1, 3], [2, 0, 1], [1, 4, 0]])]


@everywhere
@pytest.mark.parametrize("label", [0, [1, 0, 0]])
def test_a_masked_class_does_not_exist(backend, label):
    value, grad = Runner(backend).value_and_grad([0, 0, -inf], label)
    assert value == pytest.approx(1.193147, abs=1e-6)
    assert_allclose(grad, [-0.5, 0.5, 0], atol=1e-15)


@everywhere
@pytest.mark.parametrize("entropy", ENTROPIES)
@pytest.mark.parametrize("task", THREE_CLASSES, ids=repr)
@pytest.mark.full(
    when=lambda case: case.backend == "jax" and (case.task, case.entropy) != (None, "shannon")
)
def test_masked_and_invalid_rows(backend, entropy, task):
    loss = Runner(backend, task, 1, entropy)
    masked = [[0.3, 0, -inf], [0, -inf, -inf], [-inf, 0.2, 0]]
    scores = np.array([*masked, [0, nan, 1], [nan, 0, 1], [0, inf, 1], [-inf] * 3])
    labels, finite = np.zeros(7, int), np.maximum(masked, -1e3)
    exact = ConvFY(task, 1, entropy)
    value, grad = loss.value_and_grad(scores, labels)
    assert_allclose(value, [*exact(finite, labels[:3])[:2], inf, *[nan] * 4], atol=1e-12)
    assert_allclose(grad[:3], exact.grad(finite, labels[:3]), atol=1e-12)
    vector = np.tile([1.0, -2, 0.5], (7, 1))
    product, solution = loss.hvp(scores, vector), loss.solve(scores)
    assert_allclose(product[:3], exact.hvp(finite, vector[:3]), atol=1e-12)
    for result in (grad, product, solution.mean, solution.gap, loss.mixture(scores)[1]):
        assert np.isnan(result[3:]).all()
        assert np.isfinite(result[:3]).all()
    assert_array_equal(loss.predict(scores), [*exact.predict(finite), *[tasks.NO_DECISION] * 4])
    assert_array_equal(loss.sample(scores, rng=0)[3:], tasks.NO_DECISION)
    assert np.isnan(loss.regret(scores, np.full((7, 3), 1 / 3)).target[3:]).all()
    assert np.isnan(exact.task.loss(loss.predict(scores), labels, 3)[3:]).all()


@pytest.mark.parametrize("kernels", [True, False])
def test_half_precision_is_computed_in_float32(kernels):
    loss = ConvFY(kernels=kernels)
    for scores in (
        torch.tensor([300, 300, 0], dtype=torch.bfloat16),
        jnp.array([300, 300, 0], jnp.bfloat16),
    ):
        assert float(loss(scores, 0)) == pytest.approx(1.1931, abs=1e-4)
    values = loss(np.zeros((70000, 3), np.float16), np.zeros(70000, int))
    assert values.dtype == np.float32
    assert values.mean() == pytest.approx(1.7653, abs=1e-4)


@everywhere
@pytest.mark.parametrize("task", THREE_CLASSES, ids=repr)
@pytest.mark.full(when=lambda case: case.backend == "jax" and case.task is not None)
def test_scores_far_from_zero_keep_their_precision(backend, task):
    scores, loss = np.array([[0, 0.5, -2], [1, 0, 0.25]], np.float32), Runner(backend, task)
    assert_array_equal(loss(scores + 2**20, [0, 1]), loss(scores, [0, 1]))


@everywhere
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("task", THREE_CLASSES[:2], ids=repr)
@pytest.mark.full(
    when=lambda case: case.backend == "jax" and (case.task, case.dtype) != (None, np.float32)
)
def test_extreme_strengths(backend, dtype, task):
    scores = np.array([[0, 0.4, -2], [1, 1, 0]], dtype)
    plain = ConvFY(task, 0)
    for strength in (1e-300, 1e-25):
        weak = Runner(backend, task, strength)
        assert_allclose(weak(scores, [0, 0]), plain(scores, [0, 0]), rtol=1e-6)
        assert_array_equal(weak.predict(scores), plain.predict(scores))
        assert_allclose(weak.mixture(scores)[1].sum(axis=1), 1, rtol=1e-6)
    strong = Runner(backend, task, 1e9)
    assert_allclose(strong.solve(scores).mean.max(axis=1), 0.4 if task else 1 / 3, rtol=1e-6)
    assert strong(np.array([3e9, 0, 0], dtype), 0) == 0


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_weights_sum_to_1_at_every_strength(name, dtype):
    case = CASES[name]
    scores = draw_scores(rng_for(name), case.size, ties=False).astype(dtype)
    for strength in (1e-25, 1e-15, 1e-8, 1e-4, 1e4):
        loss = ConvFY(case.task, strength)
        assert_allclose(loss.mixture(scores)[1].sum(axis=1), 1, atol=1e-5)
        if strength < 1e-7:
            mean = ConvFY(case.task, 0).predict_proba(scores.astype(float))
            risks = (
                case.task.risk(it, mean) for it in (loss.predict(scores), case.task.decide(mean))
            )
            assert_allclose(*risks, atol=1e-6 * case.task.spread(case.size))


def test_a_sure_expert_is_asked_at_a_tiny_strength():
    decisions, weights = ConvFY(tasks.Defer([0.1]), 1e-8).mixture(np.float32([[0, 0, 20]]))
    assert (decisions.tolist(), weights.tolist()) == ([[2]], [[1]])


@pytest.mark.parametrize("name", [name for name in CASES if CASES[name].size > 3])
@pytest.mark.parametrize("backend", ["numpy-kernel", "torch-autograd"])
def test_the_usual_masks_all_mean_absent(name, backend):
    case, rng = CASES[name], rng_for(name)
    loss, scores = Runner(backend, case.task, 2.5), draw_scores(rng, case.size).astype(np.float32)
    labels = rng.choice(case.labels[case.encodings[:, 1] == 0], len(scores))
    mask = np.arange(case.size) == 1
    expected = loss.value_and_grad(np.where(mask, -inf, scores), labels)
    for low in (-1e4, -1e9, np.finfo(np.float32).min):
        found = loss.value_and_grad(scores + np.float32(low) * mask, labels)
        for ours, wanted in zip(found, expected, strict=True):
            assert_allclose(ours, wanted, atol=2e-5, rtol=2e-6)


@everywhere
@pytest.mark.parametrize("low", [-inf, -1e4, -1e9, np.finfo(float).min])
@pytest.mark.full(when=lambda case: case.backend == "jax")
def test_a_padded_list_has_the_loss_of_the_short_one(backend, low):
    loss, short = Runner(backend, tasks.NDCG()), ConvFY(tasks.NDCG())
    value, grad = loss.value_and_grad([0.3, 0.1, -0.2, low, low], [1, 0, 2, -1, 5])
    assert value == pytest.approx(short([0.3, 0.1, -0.2], [1, 0, 2]))
    assert_allclose(grad, [*short.grad([0.3, 0.1, -0.2], [1, 0, 2]), 0, 0], atol=1e-12)


@everywhere
def test_the_hessian_is_exactly_zero_on_the_linear_stretch(backend):
    assert_array_equal(Runner(backend).hvp([0.1, 0], [1.0, 0.3]), 0)


@everywhere
@pytest.mark.parametrize("entropy", ENTROPIES)
@pytest.mark.parametrize("strength", [0, 1])
@pytest.mark.full(
    when=lambda case: case.backend == "jax" and (case.entropy, case.strength) != ("shannon", 1)
)
def test_ties_go_to_the_higher_score_then_the_lower_index(backend, entropy, strength):
    scores = [[0, 0, 0], [0, 1, 1], [0, 1e-20, 0]]
    assert_array_equal(Runner(backend, None, strength, entropy).predict(scores), [0, 1, 1])
    as_matrix = Runner(backend, tasks.CostMatrix(1 - np.eye(3)), strength, entropy)
    assert_array_equal(as_matrix.predict(scores[:2]), [0, 1])


def _layouts(values, folder):
    np.save(folder / "values.npy", values)
    raw = np.frombuffer(b"\0" + values.tobytes(), values.dtype, offset=1)
    return [
        np.asfortranarray(values),
        np.repeat(values, 2, axis=-1)[..., ::2],
        values[::-1].copy()[::-1],
        values.astype(values.dtype.newbyteorder()),
        raw.reshape(values.shape),
        np.load(folder / "values.npy", mmap_mode="r"),
    ]


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("name", ["zero-one", "reject-0.2", "matrix-tall"])
def test_any_memory_layout_and_inputs_are_not_written(name, kernels, tmp_path_factory):
    case, rng = CASES[name], rng_for(name)
    loss, scores = ConvFY(case.task, kernels=kernels), draw_scores(rng, case.size)
    labels = rng.integers(case.size, size=len(scores))
    before, expected = scores.copy(), loss.value_and_grad(scores, labels)
    assert_array_equal(scores, before)
    both = (_layouts(values, tmp_path_factory.mktemp("layout")) for values in (scores, labels))
    for other, other_labels in zip(*both, strict=True):
        for found, wanted in zip(loss.value_and_grad(other, other_labels), expected, strict=True):
            assert_allclose(found, wanted, atol=1e-13)
        assert_array_equal(loss.predict(other), loss.predict(scores))
    for dtype in (np.uint8, np.int16, np.uint64, np.float32):
        assert_allclose(loss(scores, labels.astype(dtype)), expected[0], atol=1e-12)


def test_more_elements_than_an_int32_counts():
    scores = np.zeros((2**21 + 8, 1024), np.float32)  # untouched pages take no memory
    scores[-1, 5] = 30
    values = ConvFY()(scores, np.full(len(scores), 5))
    assert values[0] == values[-2] == pytest.approx(np.log(1024) + 1 - 1 / 1024)
    assert values[-1] == pytest.approx(0, abs=1e-6)


def test_a_bad_label_under_jit_gives_nan():
    values = jax.jit(ConvFY().__call__)(jnp.zeros((3, 2)), jnp.array([0, 2, -1]))
    assert_array_equal(np.isnan(values), [False, True, True])


def test_no_draw_takes_low_scores_for_masks():
    """A ranking is drawn at the scores divided by a uniform number, which can be tiny."""
    scores = np.tile([0.6, -1.6, -1.4, -0.4, 1.4], (100_000, 1))
    assert (ConvFY(tasks.NDCG()).sample(scores, 0) == [4, 0, 3, 2, 1]).all()
