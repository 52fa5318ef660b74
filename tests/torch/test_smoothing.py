"""A criterion's predictions undo its label smoothing."""

import pytest
import torch
from torch.testing import assert_close

from convfy import ConvFY, tasks
from convfy.torch import ConvFYLoss, LinearConvFYLoss

GENERATOR = torch.Generator().manual_seed(0)
TRUE = (3 * torch.randn(60, 5, generator=GENERATOR, dtype=torch.float64)).softmax(1)
COSTS = 20 * torch.rand(60, 5, 5, generator=GENERATOR, dtype=torch.float64) * (1 - torch.eye(5))
TASKS = [
    tasks.ZeroOne(),
    tasks.Reject(0.2),
    tasks.TopK(2),
    tasks.Ordinal(),
    tasks.CostMatrix(COSTS[0]),
]


def best_scores(criterion, true, costs=None):
    """Return the scores at which the criterion's expected loss has no gradient."""
    present = 1.0 * (true > 0).double()
    share, weight = criterion.label_smoothing, 1 if criterion.weight is None else criterion.weight
    mean = weight * ((1 - share) * true + share * present / present.sum(1, keepdim=True))
    loss = ConvFY(criterion.task, criterion.strength)
    scores = loss.scores_for(mean / mean.sum(1, keepdim=True), costs=costs).requires_grad_()
    assert torch.autograd.grad(criterion(scores, true, costs), scores)[0].abs().max() < 1e-7
    return scores.detach()


@pytest.mark.pairwise
@pytest.mark.parametrize("task", TASKS, ids=type)
@pytest.mark.parametrize("strength", [0, 4])
@pytest.mark.parametrize("weight", [None, torch.arange(1.0, 6).double()], ids=["even", "weighted"])
@pytest.mark.parametrize("masks", [False, True])
def test_the_best_scores_give_the_unsmoothed_decision(task, strength, weight, masks):
    true = TRUE * ((torch.arange(60)[:, None] % 5 != torch.arange(5)) if masks else 1)
    true = true / true.sum(1, keepdim=True)
    criterion = ConvFYLoss(task, strength=strength, weight=weight, label_smoothing=0.21)
    scores, expected = best_scores(criterion, true), true * (1 if weight is None else weight)
    expected = expected / expected.sum(1, keepdim=True)
    assert_close(criterion.predict_proba(scores), expected, atol=1e-6, rtol=0)
    assert_close(criterion.predict(scores), task.decide(expected))


def test_costs_per_row_images_and_rows_of_nan():
    criterion = ConvFYLoss(label_smoothing=0.2)
    expected = torch.einsum("ry,ryt->rt", TRUE, COSTS).argmin(1)
    assert_close(criterion.predict(best_scores(criterion, TRUE, COSTS), COSTS), expected)
    for task in TASKS[1:3]:
        criterion = ConvFYLoss(task, label_smoothing=0.2)
        scores = best_scores(criterion, TRUE)
        scores[7] = torch.nan
        images, flat = scores.reshape(3, 4, 5, 5).movedim(-1, 1), criterion.predict(scores)
        assert (flat[7] == tasks.NO_DECISION).all()
        assert_close(criterion.predict(images), flat.reshape(3, 4, 5, *flat.shape[1:]))
        probabilities = criterion.predict_proba(images).movedim(1, -1).reshape(60, 5)
        assert_close(probabilities, criterion.predict_proba(scores), equal_nan=True)


def test_top_k_keeps_the_order_of_classes_that_are_clipped():
    scores = torch.tensor([[9.0, -3, -1, -torch.inf, -2]])
    assert ConvFYLoss(tasks.TopK(4), label_smoothing=0.5).predict(scores).tolist() == [[0, 2, 4, 1]]
    assert (ConvFYLoss(label_smoothing=0.5).predict_proba(scores) > 0).sum() == 4


def test_the_linear_loss_compiled_code_and_export():
    head = LinearConvFYLoss(5, 5, tasks.Reject(0.2), label_smoothing=0.2, dtype=torch.float64)
    head.linear.weight.data = torch.eye(5, dtype=torch.float64)
    scores, expected = best_scores(head.criterion, TRUE), head.task.decide(TRUE)

    class Deciding(torch.nn.Module):
        def forward(self, scores):
            return head.criterion.predict(scores)

    assert_close(head.predict(scores), expected)
    assert_close(torch.compile(Deciding(), fullgraph=True, backend="aot_eager")(scores), expected)
    assert_close(torch.export.export(Deciding(), (scores,)).module()(scores), expected)
