"""`score_scale` against multiplying the scores first, through every call that takes it."""

import io
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from cases import CASES, ROWS, draw_scores, rng_for
from numpy.testing import assert_allclose, assert_array_equal
from routes import UNSOLVED, forced_open
from torch.testing import assert_close

from convfy import ConvFY, tasks
from convfy.jax import conv_fy_loss as jax_loss
from convfy.torch import ConvFYLayer, ConvFYLoss, LinearConvFYLoss, conv_fy_loss

SCALE, MATRIX = 2.7, tasks.CostMatrix([[0, 1, 1], [2, 0, 1], [9, 4, 0]])
AUTO = {0: 1, 1: 3, 4: 5}
ONE_OF_EACH = list({type(case.task): name for name, case in CASES.items()}.values())


def draw(*shape):
    generator = torch.Generator().manual_seed(0)
    scores = torch.randn(shape, generator=generator, dtype=torch.float64)
    return scores.requires_grad_(), torch.randint(3, shape[:1] + shape[2:], generator=generator)


@pytest.mark.parametrize("name", ONE_OF_EACH)
@pytest.mark.parametrize(("strength", "kernels"), [(0, True), (2, True), (2, False)])
@pytest.mark.each_value
def test_every_method_reads_the_scaled_scores(name, strength, kernels):
    case, rng = CASES[name], rng_for(name)
    scores, labels = draw_scores(rng, case.size) / SCALE, rng.choice(case.labels, ROWS)
    loss = ConvFY(case.task, strength, score_scale=SCALE, kernels=kernels)
    plain, scaled = ConvFY(case.task, strength, kernels=kernels), SCALE * scores
    vector, mean = rng.normal(size=scores.shape), plain.solve(scaled[::-1]).mean
    assert_array_equal(loss.predict(scores), plain.predict(scaled))
    assert_array_equal(loss.sample(scores, 0), plain.sample(scaled, 0))
    for found, expected in [
        (loss(scores, labels), plain(scaled, labels)),
        (loss.grad(scores, labels), SCALE * plain.grad(scaled, labels)),
        (loss.hvp(scores, vector), SCALE**2 * plain.hvp(scaled, vector)),
        (loss.predict_proba(scores), plain.predict_proba(scaled)),
        (SCALE * loss.scores_for(mean), plain.scores_for(mean)),
        *zip(loss.mixture(scores), plain.mixture(scaled), strict=True),
        *zip(loss.solve(scores), plain.solve(scaled), strict=True),
        *zip(loss.regret(scores, mean), plain.regret(scaled, mean), strict=True),
    ]:
        assert_allclose(found, expected, rtol=1e-9, atol=1e-9)


def test_rows_that_a_kernel_leaves_open_are_scaled_once():
    scores, labels = draw(40, 3)
    plain = ConvFYLoss(MATRIX)
    expected = torch.autograd.grad(plain(SCALE * scores, labels), scores)
    probabilities = plain.predict_proba(SCALE * scores.detach())
    with forced_open(0.5, lambda task, output: UNSOLVED):
        loss = ConvFYLoss(MATRIX, score_scale=SCALE)
        assert_close(torch.autograd.grad(loss(scores, labels), scores), expected)
        assert_close(loss.predict_proba(scores.detach()), probabilities)


@pytest.mark.parametrize("shape", [(9, 3), (2, 3, 4), (2, 3, 9)])
@pytest.mark.parametrize("strength", [0, 4, torch.tensor(4.0)])
def test_torch_to_the_second_derivative(shape, strength):
    def results(criterion, factor):
        loss = criterion(factor * scores, labels)
        (first,) = torch.autograd.grad(loss, scores, retain_graph=True)
        (again,) = torch.autograd.grad(loss, scores, create_graph=True)
        probabilities = criterion.predict_proba(factor * scores)
        higher = [torch.autograd.grad(it.square().sum(), scores) for it in (again, probabilities)]
        return loss, first, higher, probabilities, criterion.predict(factor * scores)

    scores, labels = draw(*shape)
    options = {"strength": strength, "label_smoothing": 0.1, "weight": torch.tensor([1.0, 2, 3])}
    found = results(ConvFYLoss(MATRIX, score_scale="auto", **options), 1)
    assert_close(found, results(ConvFYLoss(MATRIX, **options), AUTO[int(strength)]))


@pytest.mark.parametrize("route", ["eager", "compiled", "exported", "transformed"])
@pytest.mark.parametrize("strength", [0, 4])
def test_the_layer_trains_as_the_loss_does(route, strength):
    scores, labels = draw(9, 3)
    scale = "auto" if strength else SCALE
    layer = ConvFYLayer(MATRIX, strength=strength, score_scale=scale)
    if route == "compiled":
        layer = torch.compile(layer, backend="aot_eager", fullgraph=True)
    if route == "exported":
        torch.export.save(torch.export.export(layer, (scores.detach(),)), file := io.BytesIO())
        layer = torch.export.load(io.BytesIO(file.getvalue())).module()

    def loss(scores):
        return torch.nn.functional.cross_entropy(layer(scores), labels)

    is_transformed = route == "transformed"
    found = (
        torch.func.grad(loss)(scores)
        if is_transformed
        else torch.autograd.grad(loss(scores), scores)[0]
    )
    plain, scaled = ConvFYLoss(MATRIX, strength=strength), (AUTO[4] if strength else SCALE) * scores
    assert_close(found, torch.autograd.grad(plain(scaled, labels), scores)[0])
    assert_close(layer(scores).softmax(1), plain.predict_proba(scaled))


def test_a_compiled_loss_follows_a_schedule_and_another_scale():
    scores, labels = draw(9, 3)
    criterion = ConvFYLoss(strength=torch.tensor(1.0), score_scale="auto")
    compiled = torch.compile(criterion, backend="aot_eager", fullgraph=True)
    for strength, scale in [(1, "auto"), (4, "auto"), (4, 2.0), (4, 3.0)]:
        criterion.strength.fill_(strength)
        criterion.score_scale = scale
        factor = AUTO[strength] if scale == "auto" else scale
        expected = conv_fy_loss(factor * scores, labels, strength=strength)
        found = compiled(scores, labels)
        assert_close(*((it, torch.autograd.grad(it, scores)) for it in (found, expected)))


def test_the_linear_loss():
    (features, labels), head = draw(9, 5), LinearConvFYLoss(5, 3, score_scale=SCALE).double()
    expected = conv_fy_loss(SCALE * head.linear(features), labels)
    wanted = features, head.linear.weight
    found = head(features, labels)
    assert_close(*((it, torch.autograd.grad(it, wanted)) for it in (found, expected)))
    assert_close(
        head.predict_proba(features), ConvFY().predict_proba(SCALE * head.linear(features))
    )


def test_jax_with_a_traced_strength():
    scores, labels = (jnp.asarray(it.detach().float().numpy()) for it in draw(9, 3))

    def total(scores, strength, **options):
        return jax_loss(scores, labels.astype(int), strength=strength, **options).sum()

    step = jax.jit(jax.grad(lambda *arguments: total(*arguments, score_scale="auto")))
    for strength, scale in AUTO.items():
        expected = scale * ConvFY(strength=strength).grad(
            scale * np.array(scores), np.array(labels, int)
        )
        assert_allclose(step(scores, jnp.float32(strength)), expected, atol=2e-5)


@pytest.mark.parametrize("stored", [1, SCALE, "auto"])
def test_a_checkpoint_and_a_pickle_hold_the_scale(stored):
    criterion = ConvFYLoss(MATRIX, score_scale=9)
    criterion.load_state_dict(ConvFYLoss(MATRIX, score_scale=stored).state_dict())
    assert criterion.score_scale == stored
    assert pickle.loads(pickle.dumps(ConvFY(score_scale=stored))).score_scale == stored


@pytest.mark.parametrize("scale", [0, -1, np.inf, "Auto", None, True])
def test_a_bad_scale_is_named(scale):
    with pytest.raises((TypeError, ValueError), match="score_scale"):
        ConvFYLoss(score_scale=scale)


@pytest.mark.parametrize("name", ONE_OF_EACH)
@pytest.mark.full(when=lambda case: "reject" not in case.name)
def test_a_product_inside_jit_is_rounded_before_it_is_centred(name):
    task, size = CASES[name].task, CASES[name].size
    scores = rng_for(name).normal(size=(200, size)).astype(np.float32)
    loss = ConvFY(task, 4, score_scale=5)
    found = jax.jit(lambda it: (loss.predict_proba(it), ConvFY(task, 4).predict_proba(5 * it)))(
        scores
    )
    assert_allclose(found, [loss.predict_proba(scores.astype(float))] * 2, atol=2e-3)
