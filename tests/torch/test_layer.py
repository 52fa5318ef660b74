"""`ConvFYLayer` before torch's own losses, against `ConvFYLoss`; and labels that are missing."""

import math
import pickle
import subprocess
import sys

import pytest
import torch
from cases import CASES, CLASS_CASES, ROWS, draw_scores, kernels_only, rng_for
from torch.nn import functional as F
from torch.testing import assert_close

from convfy import ConvFY, tasks
from convfy.torch import ConvFYLayer, ConvFYLoss, conv_fy_loss

SERVED = [*CLASS_CASES, "hamming", "hamming-by-label"]


def rows(name, dtype=torch.float64, ties=True):
    case, rng = CASES[name], rng_for(name)
    scores = torch.tensor(draw_scores(rng, case.size, ties), dtype=dtype, requires_grad=True)
    return case.task, scores, torch.tensor(rng.choice(case.labels, ROWS))


def grad(loss, scores):
    return torch.autograd.grad(loss, scores)[0]


@pytest.mark.parametrize("name", SERVED)
@pytest.mark.parametrize("kernel", ["auto", "array"])
@pytest.mark.parametrize("strength", [0, 4])
def test_cross_entropy_after_it_has_the_losss_gradient(name, kernel, strength):
    task, scores, labels = rows(name)
    logits, options = ConvFYLayer(task, strength=strength, kernel=kernel)(scores), {}
    if isinstance(task, tasks.Hamming):
        loss = F.binary_cross_entropy_with_logits(logits, labels.double(), reduction="sum")
    else:
        labels[::5], weight = -100, torch.linspace(0.1, 1, scores.shape[1]).double()
        options = {"weight": weight, "label_smoothing": 0.1}
        loss = F.cross_entropy(logits, labels, reduction="sum", **options)
    expected = conv_fy_loss(scores, labels, task, strength=strength, reduction="sum", **options)
    assert_close(grad(loss, scores), grad(expected, scores), rtol=0, atol=2e-8)


@pytest.mark.parametrize("name", SERVED)
@pytest.mark.parametrize("kernel", ["auto", "array"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.pairwise
def test_the_bayes_decision_for_its_probabilities_is_the_link(name, kernel, dtype):
    task, scores, _ = rows(name, dtype, ties=False)
    logits = ConvFYLayer(task, strength=2, kernel=kernel)(scores).detach()
    found = logits.sigmoid() if isinstance(task, tasks.Hamming) else logits.softmax(1)
    solution = ConvFY(task, 2).solve(scores.detach().double())
    assert_close(found.double(), solution.mean, rtol=0, atol=1.2e-5)
    is_dense = (solution.mean * (1 - solution.mean) > 1e-5).all(1)
    assert is_dense.sum() > ROWS / 3
    link = ConvFYLoss(task, strength=2, kernel=kernel).predict(scores)
    risks = [task.risk(it, solution.mean) for it in (task.decide(found), link)]
    assert_close(*risks, rtol=0, atol=1e-5 * task.spread(scores.shape[1]))
    if name != "matrix-hamming":  # its mixtures are not unique, and rounding picks among them
        assert_close(task.decide(found)[is_dense], link[is_dense])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("shape", "dim"), [((64, 50257), 1), ((4, 9, 7), -1), ((2, 21, 8, 8), 1)])
@pytest.mark.parametrize("strength", [0, 1, 64])
@pytest.mark.pairwise
def test_its_argmax_is_that_of_the_scores(dtype, shape, dim, strength):
    torch.manual_seed(0)
    scores = (0.05 * torch.randn(shape)).to(dtype)
    with kernels_only():
        logits = ConvFYLayer(strength=strength, dim=dim)(scores)
    assert logits.dtype == torch.float32
    assert_close(logits.argmax(dim), scores.argmax(dim))
    assert_close(logits.softmax(dim), ConvFYLoss(strength=strength, dim=dim).predict_proba(scores))


@pytest.mark.parametrize("name", CLASS_CASES)
def test_tiny_probabilities_keep_their_logarithms_and_masks_stay_masks(name):
    task, scores, _ = rows(name, torch.float32)
    scores = scores.detach() * torch.logspace(0, 2, ROWS)[:, None]
    scores[::3, 0], scores[1] = -math.inf, math.nan
    # The definition: the scores, shifted by the mixture's mean loss, less their log-sum-exp.
    decisions, weights = ConvFY(task, 3).mixture(scores.double())
    losses = task.loss_encoding(decisions.clamp(min=0), scores.shape[1]).double()
    shifted = scores + 3 / task.spread(scores.shape[1]) * (weights[..., None] * losses).sum(1)
    found, expected = ConvFYLayer(task, strength=3)(scores), shifted.log_softmax(1).float()
    # Breaking a tie can lift a tiny probability to a few millionths, for these tasks.
    kept = ~(
        (found > -14)
        & (expected < -4)
        & isinstance(task, tasks.Ordinal | tasks.Reject | tasks.Hierarchy)
    )
    assert_close(found[kept], expected[kept], rtol=2e-6, atol=1e-3, equal_nan=True)


def test_costs_per_row_and_per_sample_gradients():
    torch.manual_seed(0)
    scores, labels, costs = torch.randn(6, 3), torch.randint(3, (6,)), torch.rand(6, 3, 4)
    layer = ConvFYLayer(strength=2)
    assert_close(layer(scores, costs).exp(), ConvFYLoss(strength=2).predict_proba(scores, costs))
    found = torch.vmap(torch.func.grad(lambda s, y: F.cross_entropy(layer(s), y)))(scores, labels)
    assert_close(found, ConvFY(strength=2).grad(scores, labels))


@pytest.mark.parametrize("strength", [0, 1])
def test_a_second_derivative_raises(strength):
    scores, layer = torch.randn(3, 4, requires_grad=True), ConvFYLayer(strength=strength)

    def loss(scores):
        return F.cross_entropy(layer(scores), torch.tensor([0, 1, 2])) + scores.square().sum()

    first = torch.autograd.grad(loss(scores), scores, create_graph=True)[0]
    rev, fwd = torch.func.jacrev, torch.func.jacfwd
    twice = [outer(inner(loss)) for outer in (rev, fwd) for inner in (rev, fwd)]
    for second in (lambda scores: grad(first.square().sum(), scores), *twice):
        with pytest.raises(RuntimeError, match="first derivative"):
            second(scores)


def test_a_checkpoint_keeps_the_strength_and_other_tasks_are_refused():
    layer = ConvFYLayer(tasks.Hamming([1, 2]))
    layer.load_state_dict(ConvFYLayer(tasks.Hamming([1, 2]), strength=7).state_dict())
    assert pickle.loads(pickle.dumps(layer)).strength == 7
    with pytest.raises(ValueError, match="trained for"):
        layer.load_state_dict(ConvFYLayer(tasks.Hamming([1, 3])).state_dict())
    with pytest.raises(ValueError, match="not NDCG"):
        ConvFYLayer(tasks.NDCG())


@pytest.mark.parametrize("kernel", ["auto", "array"])
@pytest.mark.parametrize("entropy", ["shannon", "squared", "tsallis"])
@pytest.mark.parametrize("size", [6, 300])
@pytest.mark.parametrize(
    "task", [tasks.Hamming(1, 3), tasks.PrecisionAtK(2), tasks.NDCG()], ids=str
)
def test_a_row_with_missing_labels_has_the_loss_of_the_shorter_row(kernel, entropy, size, task):
    torch.manual_seed(0)
    scores, labels = 2 * torch.randn(5, size).double(), torch.randint(2, (5, size))
    labels[0, 0] = labels[1, -3:] = labels[2] = -100
    scores = scores.masked_fill(labels == -100, math.nan).requires_grad_()
    criterion = ConvFYLoss(task, entropy=entropy, kernel=kernel)
    parts = [
        criterion(s[y >= 0], y[y >= 0]) for s, y in zip(scores, labels, strict=True) if y[1] >= 0
    ]
    found, expected = criterion(scores, labels), sum(parts) / 4
    assert_close(found, expected)
    assert_close(grad(found, scores), grad(expected, scores))


@pytest.mark.parametrize("name", ["hamming-by-label", "f1", "defer", "own-label-ranking"])
@pytest.mark.parametrize("kernel", ["auto", "array"])
def test_padded_positions_count_for_nothing(name, kernel):
    task, scores, labels = rows(name)
    criterion = ConvFYLoss(task, ignore_index=255, kernel=kernel)
    labels[::2] = 255
    planes = [it.unflatten(0, (2, -1)).mT.contiguous() for it in (scores, labels)]
    found, expected = criterion(*planes), criterion(scores[1::2], labels[1::2])
    assert_close(found, expected)
    assert_close(grad(found, scores), grad(expected, scores))
    if name in ("f1", "defer"):
        labels[1, 0] = 255
        with pytest.raises(ValueError, match="labels"):
            criterion(scores, labels)


def test_a_cost_for_each_label_decides_as_pos_weight_does():
    pos_weight, chances = torch.tensor([1.0, 4, 50]), torch.rand(200, 3) ** 3
    # Weighted cross-entropy is least at these logits.
    logits = (pos_weight * chances / (1 - chances)).log()
    assert_close(tasks.Hamming(false_negative=pos_weight).decide(chances), (logits > 0).long())
    for costs, message in [([1, 0], r"false_negative\[1\]"), ([], "none"), ([1] * 3, "one length")]:
        with pytest.raises(ValueError, match=message):
            tasks.Hamming([1, 1], costs)
    with pytest.raises(ValueError, match="costs for 2 labels"):
        conv_fy_loss(chances, chances, tasks.Hamming([1, 2]))


def test_bfloat16_needs_no_library_that_teaches_numpy_its_name():
    code = (
        "import sys, torch, convfy.torch; scores = torch.zeros(2, 4).bfloat16();"
        "assert convfy.torch.ConvFYLayer()(scores).exp().sum().round() == 2;"
        "assert convfy.torch.conv_fy_loss(scores, torch.tensor([0, 1])) > 0;"
        "assert 'ml_dtypes' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
