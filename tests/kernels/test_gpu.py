"""What only a CUDA device can show. `test_triton.py` runs there too, compiled."""

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from cases import CASES, ENTROPIES, ROWS, Runner, draw_scores, kernels_only, rng_for
from differential import Call, draw_rows, draw_target
from torch.testing import assert_close

from convfy import ConvFY, tasks
from convfy.torch import ConvFYLoss, conv_fy_loss, linear_conv_fy_loss

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

MATRIX = tasks.CostMatrix(np.random.default_rng(0).random((100, 100)))
TASKS = [
    tasks.ZeroOne(),
    tasks.Reject(0.2),
    tasks.TopK(2),
    tasks.Ordinal(),
    tasks.Hamming(),
    MATRIX,
]
each_task = pytest.mark.parametrize("task", TASKS, ids=lambda task: type(task).__name__)
with_the_compiler = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


def draw(task, dtype=torch.float32):
    scores = torch.randn(256, 100, device="cuda", dtype=dtype, requires_grad=True)
    if task == tasks.Hamming():
        return scores, torch.rand_like(scores).round()
    return scores, torch.randint(100, (256,), device="cuda")


def step(criterion, scores, *arguments):
    value = criterion(scores, *arguments)
    return value.detach().clone(), torch.autograd.grad(value, scores)[0].clone()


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
def test_the_array_code_in_float64(name, entropy, strength):
    case, rng = CASES[name], rng_for(name, entropy)
    criterion = ConvFYLoss(case.task, strength=strength, entropy=entropy, reduction="none", dim=-1)
    inputs = draw_scores(rng, case.size, ties=False), rng.choice(case.labels, ROWS)
    on_gpu, on_cpu = (results_on(device, criterion, *inputs) for device in ("cuda", "cpu"))
    assert_close(on_gpu, on_cpu, rtol=1e-6, atol=1e-6)


def test_the_array_code_for_costs_per_row():
    rng = np.random.default_rng(0)
    inputs = draw_scores(rng, 4, False), rng.integers(4, size=ROWS), rng.random((ROWS, 4, 5))
    criterion = ConvFYLoss(reduction="none")
    assert_close(*(results_on(device, criterion, *inputs) for device in ("cuda", "cpu")))


@pytest.mark.parametrize(
    "name", ["zero-one", "reject-0.2", "top-3", "ordinal-squared", "matrix-wide"]
)
def test_jax_on_the_gpu(name):
    if jax.default_backend() != "gpu":
        pytest.skip("needs JAX with CUDA")
    case, rng = CASES[name], rng_for(name)
    inputs = draw_scores(rng, case.size), rng.choice(case.labels, ROWS)
    found, expected = (Runner(it, case.task) for it in ("jax-autodiff", "numpy-kernel"))
    for pair in zip(found.value_and_grad(*inputs), expected.value_and_grad(*inputs), strict=True):
        np.testing.assert_allclose(*pair, atol=1e-8)


@each_task
@pytest.mark.parametrize("kind", ["number", "tensor"])
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_the_default_is_a_kernel_that_never_waits_and_repeats_itself(task, kind):
    criterion = ConvFYLoss(
        task, strength=1.0 if kind == "number" else torch.ones((), device="cuda")
    )
    inputs = draw(task)
    first = step(criterion, *inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with kernels_only():
            later = [step(criterion, *inputs) for _ in range(20)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(later, [first] * 20, rtol=0, atol=0)  # a race between threads would show here
    expected = step(ConvFYLoss(task), inputs[0].detach().cpu().requires_grad_(), inputs[1].cpu())
    assert_close(first, expected, check_device=False, rtol=1e-5, atol=1e-6)


@each_task
def test_a_captured_graph_follows_its_inputs_and_the_strength(task):
    criterion = ConvFYLoss(task, strength=torch.ones((), device="cuda"))
    inputs, graph, side = draw(task), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(criterion, *inputs)
    with torch.cuda.graph(graph, stream=side):
        captured = step(criterion, *inputs)
    for strength in (0.5, 3):
        criterion.strength.fill_(strength)
        inputs[0].data.normal_()
        graph.replay()
        fresh = inputs[0].detach().requires_grad_(), inputs[1]
        assert_close(captured, step(ConvFYLoss(task, strength=strength), *fresh))


@each_task
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@with_the_compiler
def test_compiled_under_autocast(task, mode):
    torch.compiler.reset()
    criterion = ConvFYLoss(task)
    is_whole = task != MATRIX or torch.__version__ >= "2.12"
    compiled = torch.compile(criterion, fullgraph=is_whole, mode=mode)
    for _ in range(4):  # a graph is warmed up, recorded, and then replayed
        inputs = draw(task, torch.bfloat16)
        with torch.autocast("cuda", torch.bfloat16):
            assert_close(step(compiled, *inputs), step(criterion, *inputs))


@with_the_compiler
def test_an_operator_that_waits_stays_out_of_cuda_graphs():
    torch.compiler.reset()
    criterion = ConvFYLoss(tasks.NDCG())
    compiled = torch.compile(criterion, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        inputs = draw(tasks.Hamming())
        assert_close(step(compiled, *inputs), step(criterion, *inputs))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_linear_loss(dtype):
    shapes = (4096, 64), (5000, 64), (5000,)
    layer = [(torch.randn(it, device="cuda") / 4).to(dtype).requires_grad_() for it in shapes]
    labels = torch.randint(5000, (4096,), device="cuda")
    wide = [it.detach().double().requires_grad_() for it in layer]
    expected = conv_fy_loss(F.linear(*wide), labels, reduction="sum")
    value = linear_conv_fy_loss(*layer[:2], labels, linear_bias=layer[2], reduction="sum")
    found = value, *torch.autograd.grad(value, layer)
    for ours, theirs in zip(found, (expected, *torch.autograd.grad(expected, wide)), strict=True):
        assert (ours - theirs).norm() < max(1e-5, 2 * torch.finfo(dtype).eps) * theirs.norm()


@pytest.mark.parametrize(
    ("dtype", "rows", "loss_scale"),
    [(torch.float16, 3, 2.0**18), (torch.float16, 3001, 2.0**16), (torch.bfloat16, 3001, 1.0)],
)
def test_the_linear_loss_scales_its_mean_in_float32(dtype, rows, loss_scale):
    features = torch.randn(rows, 64, device="cuda").to(dtype).requires_grad_()
    weight = (torch.randn(500, 64, device="cuda") / 32).to(dtype)
    labels, wide = torch.randint(500, (rows,), device="cuda"), features.detach().double()
    exact = conv_fy_loss(F.linear(wide.requires_grad_(), weight.double()), labels)
    (expected,) = torch.autograd.grad(loss_scale * exact, wide)
    value = linear_conv_fy_loss(features, weight, labels)
    (found,) = torch.autograd.grad(loss_scale * value, features)
    # A rounded scale is wrong alike in every entry, where other roundings average out.
    assert abs((found * expected).sum() / expected.square().sum() - 1) < 5e-4


@pytest.mark.parametrize(
    ("task", "size"),
    [(MATRIX, 100), *((task, size) for task in TASKS[:-1] for size in (12, 1000, 50257))],
    ids=lambda it: type(it).__name__ if isinstance(it, tasks.Task) else it,
)
def test_random_rows_at_the_extremes_equal_the_array_code(task, size):
    rng = rng_for(size)
    for strength in (0.01, 1, 16, 64):
        scores = torch.tensor(draw_rows(rng, 24 if size > 1000 else 96, size)).bfloat16()
        target = draw_target(np.random.default_rng(1), task, scores)  # one kind, so one binary
        Call(ConvFY(task, strength), scores, target).check(device="cuda")


@each_task
def test_calls_that_triton_tells_apart_do_not_share_a_binary(task):
    criterion, on_cpu = ConvFYLoss(task, reduction="sum"), ConvFYLoss(task, reduction="sum")
    scores, labels = draw(task, torch.bfloat16)
    for part in (slice(None), slice(1, None), slice(1), slice(3, 19), slice(None, None, 2)):
        inputs = scores.detach()[part].requires_grad_(), labels[part]
        expected = step(on_cpu, inputs[0].detach().cpu().requires_grad_(), inputs[1].cpu())
        assert_close(step(criterion, *inputs), expected, check_device=False, rtol=1e-2, atol=1e-4)


@pytest.mark.parametrize(
    "shape", [(2**16 + 8, 2**15), (1, 2**8 + 1, 2**23)], ids=["rows", "planes"]
)
def test_more_than_two_to_the_31_scores(shape):
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB on the device")
    scores = torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    labels = torch.randint(shape[1], scores[:, 0].shape, device="cuda")
    values = ConvFYLoss(reduction="none")(scores, labels)
    values.sum().backward()
    end = (slice(-8, None),) if len(shape) == 2 else (..., slice(-8, None))
    last = scores[end].detach().requires_grad_()
    expected = ConvFYLoss(reduction="none", kernel="array")(last, labels[end])
    expected.sum().backward()
    assert_close((values[end], scores.grad[end]), (expected, last.grad))
