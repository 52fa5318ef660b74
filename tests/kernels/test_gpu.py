"""On a CUDA device, every task gives what it gives on the CPU."""

import numpy as np
import pytest
import torch
from cases import CASES, ENTROPIES, ROWS, draw_scores, rng_for
from torch.testing import assert_close

from convfy import tasks
from convfy.torch import ConvFYLoss

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def results_on(device, criterion, scores, labels, *costs):
    scores = torch.tensor(scores, device=device, requires_grad=True)
    labels, *costs = (torch.tensor(array, device=device) for array in (labels, *costs))
    criterion = criterion.to(device)
    values = criterion(scores, labels, *costs)
    (grads,) = torch.autograd.grad(values.sum(), scores, retain_graph=True)
    (followed,) = torch.autograd.grad(values.sum(), scores, create_graph=True)
    (curved,) = torch.autograd.grad(followed.square().sum(), scores)
    results = values, grads, curved, criterion.predict_proba(scores, *costs)
    assert {result.device.type for result in results} == {device}
    return [result.detach().cpu() for result in results]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("entropy", ENTROPIES)
@pytest.mark.parametrize("strength", [0, 2.5])
def test_values_derivatives_and_probabilities(name, entropy, strength):
    case, rng = CASES[name], rng_for(name, entropy)
    criterion = ConvFYLoss(case.task, strength=strength, entropy=entropy, reduction="none", dim=-1)
    inputs = draw_scores(rng, case.size, ties=False), rng.choice(case.labels, ROWS)
    on_gpu, on_cpu = (results_on(device, criterion, *inputs) for device in ("cuda", "cpu"))
    assert_close(on_gpu, on_cpu, rtol=1e-6, atol=1e-6)


def test_costs_per_row():
    rng = np.random.default_rng(0)
    inputs = draw_scores(rng, 4, False), rng.integers(4, size=ROWS), rng.random((ROWS, 4, 5))
    criterion = ConvFYLoss(reduction="none")
    assert_close(*(results_on(device, criterion, *inputs) for device in ("cuda", "cpu")))


@pytest.mark.parametrize("task", [None, tasks.Reject(0.2), tasks.TopK(2), tasks.Ordinal()], ids=str)
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_closed_forms_never_wait_for_the_device(task):
    scores = torch.randn(64, 9, device="cuda", requires_grad=True)
    labels, criterion = torch.randint(9, (64,), device="cuda"), ConvFYLoss(task)
    criterion(scores, labels).backward()  # copies the task's constants to the device
    torch.cuda.set_sync_debug_mode("error")
    try:
        criterion(scores, labels).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert scores.grad.isfinite().all()


@pytest.mark.parametrize("task", [None, CASES["matrix-tall"].task], ids=["zero-one", "matrix"])
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
def test_compiled_under_autocast(task):
    torch.manual_seed(0)
    scores = torch.randn(64, 7, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    labels, criterion = torch.randint(7, (64,), device="cuda"), ConvFYLoss(task).cuda()
    results = []
    for function in (criterion, torch.compile(criterion, fullgraph=True)):
        with torch.autocast("cuda", torch.bfloat16):
            value = function(scores, labels)
        results.append((value, *torch.autograd.grad(value, scores)))
    assert_close(*results)


def test_more_than_two_to_the_31_scores():
    if torch.cuda.mem_get_info()[0] < 10 * 2**30:
        pytest.skip("needs 10 GiB on the device")
    scores = torch.randn(2**16 + 8, 2**15, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    labels = torch.randint(2**15, (len(scores),), device="cuda")
    values = ConvFYLoss(reduction="none", kernel="triton")(scores, labels)
    values.sum().backward()
    last = scores[-8:].detach().requires_grad_()
    expected = ConvFYLoss(reduction="none", kernel="array")(last, labels[-8:])
    expected.sum().backward()
    assert_close((values[-8:], scores.grad[-8:]), (expected, last.grad))
