"""The chunked linear loss beside the loss of the full scores, and beside torch's own."""

import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from cases import CASES, CLASS_CASES
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from convfy import tasks
from convfy.torch import LinearConvFYLoss, conv_fy_loss, linear_conv_fy_loss
from convfy.torch._ops import linear as chunks

IN_FOURS = SimpleNamespace(batch_chunk_size=4)
each_reduction = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])


def draw(batch=(11,), outputs=(6,), dtype=torch.float64, features=5):
    torch.manual_seed(0)
    shapes = (*batch, features), (*outputs, features), outputs
    layer = [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]
    labels = torch.randint(outputs[0], (*batch, *outputs[1:]))
    labels.view(-1)[1::5] = -100
    return layer, labels


def fused(input, weight, bias, /, *arguments, **options):
    options = {"options": IN_FOURS} | options
    return linear_conv_fy_loss(input, weight, *arguments, linear_bias=bias, **options)


def unfused(input, weight, bias, /, *arguments, softcap=None, **options):
    scores = F.linear(input, weight.flatten(0, -2), bias.flatten()).unflatten(-1, bias.shape)
    scores = (scores / softcap).tanh() * softcap if softcap else scores
    return conv_fy_loss(scores, *arguments, dim=input.ndim - 1, **options)


def results(function, layer, *arguments, **options):
    value = function(*layer, *arguments, **options)
    upstream = torch.linspace(2, 3, value.numel(), dtype=value.dtype).reshape(value.shape)
    return value, torch.autograd.grad(value, [it for it in layer if it.requires_grad], upstream)


def assert_same(*arguments, **options):
    assert_close(*(results(function, *arguments, **options) for function in (fused, unfused)))


@each_reduction
@pytest.mark.parametrize("name", CLASS_CASES)
def test_every_task_equals_the_unfused_loss(name, reduction):
    assert_same(*draw(outputs=(CASES[name].size,)), CASES[name].task, reduction=reduction)


@each_reduction
@pytest.mark.parametrize(("batch", "outputs"), [((), (6,)), ((3, 4), (6,)), ((9,), (6, 4, 5))])
@pytest.mark.parametrize("kernel", ["auto", "array", "triton"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Triton's interpreter computes with NumPy
@pytest.mark.full(when=lambda case: case.kernel == "triton" and len(case.outputs) > 1)
@pytest.mark.pairwise
def test_every_shape_and_option(batch, outputs, reduction, kernel):
    if kernel == "triton" and torch.cuda.is_available():
        pytest.skip("Triton takes CPU tensors only in its interpreter")
    layer, labels = draw(batch, outputs)
    options = {"reduction": reduction, "kernel": kernel, "weight": torch.arange(1.0, 7).double()}
    assert_same(layer, labels, **options)
    assert_same(layer, torch.rand(*batch, *outputs).double(), label_smoothing=0.1, **options)


@each_reduction
def test_costs_per_row_a_sparse_entropy_and_a_frozen_layer(reduction):
    layer, labels = draw(outputs=(4, 3))
    assert_same(layer, labels, costs=torch.rand(11, 3, 4, 5).double(), reduction=reduction)
    layer[1].requires_grad_(False)
    assert_same(layer, labels, entropy="squared", strength=torch.tensor(3), reduction=reduction)


def test_only_ignored_rows_and_no_rows_give_0():
    for rows in (0, 5):
        layer, _ = draw((rows,))
        value, grads = results(fused, layer, torch.full((rows,), -100))
        assert value == 0
        assert all(grad.eq(0).all() for grad in grads)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("under_autocast", [False, True])
def test_half_precision_loses_nothing_over_many_chunks(dtype, under_autocast):
    layer, labels = draw((2000,), dtype=torch.float32 if under_autocast else dtype)
    exact = results(unfused, [it.to(dtype).double() for it in layer], labels)
    errors = []
    for function in (fused, unfused):
        with torch.autocast("cpu", dtype, enabled=under_autocast):
            value, grads = results(function, layer, labels)
        assert value.dtype == torch.float32
        assert_close(value.double(), exact[0], rtol=1e-3, atol=0)
        errors.append([(a - b).norm() / b.norm() for a, b in zip(grads, exact[1], strict=True)])
    assert all(ours < 2 * theirs for ours, theirs in zip(*errors, strict=True))


def test_second_derivatives_transforms_and_a_kept_graph():
    layer, labels = draw((6,), (3,), features=2)
    assert torch.autograd.gradcheck(fused, (*layer, labels), check_batched_grad=True)
    assert torch.autograd.gradgradcheck(fused, (*layer, labels), fast_mode=True)
    expected = torch.func.grad(fused, 1)(*layer, labels)
    loss = fused(*layer, labels)
    for factor in (2, 1, 3):
        (factor * loss).backward(retain_graph=True)
    assert_close(layer[1].grad, 6 * expected)


@each_reduction
@pytest.mark.full(when=lambda case: case.reduction == "sum")
def test_compiled_equals_eager(reduction):
    torch.compiler.reset()
    compiled = torch.compile(fused, fullgraph=True, backend="aot_eager")
    for rows in (11, 14):
        arguments = *draw((rows,)), tasks.Reject(0.3)
        assert_close(*(results(f, *arguments, reduction=reduction) for f in (compiled, unfused)))


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="needs torch 2.13")
def test_at_strength_0_the_module_is_torchs_and_takes_its_checkpoint():
    options = {"out_features": (3,), "bias": True, "label_smoothing": 0.1, "ignore_index": 2}
    theirs = torch.nn.LinearCrossEntropyLoss(5, 6, weight=torch.rand(6), **options)
    ours = LinearConvFYLoss(5, 6, strength=0, weight=torch.ones(6), **options)
    ours.load_state_dict(theirs.state_dict())
    ours.options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=4, chunking_method=None)
    features, labels = torch.randn(9, 5), torch.randint(6, (9, 3))
    assert_close(ours(features, labels), theirs(features, labels))
    scores, ours.label_smoothing = theirs.linear(features).unflatten(1, (6, 3)), 0
    assert_close(ours.predict_proba(features), scores.softmax(1))
    assert_close(ours.predict(features), scores.argmax(1))


def test_the_modules_settings_are_live():
    head, features, labels = LinearConvFYLoss(5, 6), torch.randn(9, 5), torch.randint(6, (9,))
    settings = {"reduction": "sum", "ignore_index": 2, "label_smoothing": 0.1, "strength": 3.0}
    settings |= {"weight": torch.rand(6), "task": tasks.TopK(2), "entropy": "squared"}
    for name, value in settings.items():
        setattr(head, name, value)
        assert getattr(head, name) is value
    assert_close(head(features, labels), conv_fy_loss(head.linear(features), labels, **settings))
    assert (head.num_classes, head.out_features) == (6, ())


@pytest.mark.parametrize("task", [None, tasks.TopK(2)], ids=repr)
@pytest.mark.parametrize(("batch", "inner"), [((11,), ()), ((3, 5), ()), ((9,), (3,)), ((), ())])
def test_the_module_predicts_in_chunks(task, batch, inner):
    head = LinearConvFYLoss(5, 6, task, out_features=inner, bias=True, options=IN_FOURS)
    features, sizes = torch.randn(*batch, 5), []
    scores = head.linear(features).unflatten(-1, (6, *inner))
    costs = None if task else torch.rand(*batch, *inner, 6, 4)
    head.linear.register_forward_hook(lambda _, inputs, __: sizes.append(inputs[0].numel() // 5))
    assert_close(head.predict(features, costs), head.criterion.predict(scores, costs))
    with torch.no_grad():
        found = head.predict_proba(features, costs)
    assert_close(found, head.criterion.predict_proba(scores, costs))
    assert max(sizes) <= 4
    assert head.predict_proba(features, costs).requires_grad


@pytest.mark.parametrize(
    ("hip", "capability", "dtype", "expected"),
    [
        (None, (8, 0), torch.bfloat16, True),
        (None, (7, 5), torch.bfloat16, False),
        (None, (7, 5), torch.float16, True),
        ("6.4", (9, 4), torch.bfloat16, False),
    ],
)
def test_only_gpus_that_can_are_asked_to_multiply_into_float32(
    hip, capability, dtype, expected, monkeypatch
):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    half = SimpleNamespace(is_cuda=True, dtype=dtype, device="cuda")
    assert chunks._multiplies_into_float32(half) == expected


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_mean_and_a_loss_scaler_are_applied_in_float32(dtype):
    products = []

    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            if "mul" in operation.__name__:
                products.append(arguments[0].dtype)
            return operation(*arguments, **options or {})

    # CUDA rounds a factor without axes to the other's type. The CPU does not, so types must tell.
    layer, labels = draw(dtype=dtype)
    loss = fused(*layer, labels)
    with Products():
        loss.backward(torch.tensor(2.0**16))
    assert products == [torch.float32] * 3


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's record of the peak memory")
@pytest.mark.parametrize("rows", [4096, pytest.param(8192, marks=pytest.mark.full)])
def test_a_language_models_head_takes_under_an_eighth_of_its_scores(rows):
    code = f"""
import resource, torch
from convfy.torch import LinearConvFYLoss
head, features = LinearConvFYLoss(32, 50_000), torch.randn({rows}, 32, requires_grad=True)
labels = torch.randint(50_000, ({rows},))
head(features[:4], labels[:4]).backward()
before = int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()
head(features, labels).backward()
head.predict(features)
print(1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) - before)
"""
    extra = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True).stdout
    assert int(extra) < rows * 50_000 * 4 / 8


LAYER, LABELS = draw()
BAD_CALLS = {
    "labels[9] is 6": lambda: fused(*LAYER, LABELS.index_fill(0, torch.tensor(9), 6)),
    "one class in each row, got Hamming": lambda: fused(*LAYER, LABELS, tasks.Hamming()),
    "got (11, 5) and (5, 6)": lambda: fused(LAYER[0], LAYER[1].T, None, LABELS),
    "linear_bias must have shape (6,), got (5,)": lambda: fused(*LAYER[:2], LAYER[2][1:], LABELS),
    "one floating-point type": lambda: fused(LAYER[0].float(), *LAYER[1:], LABELS),
    "class indices of shape (11,)": lambda: fused(*LAYER, LABELS[1:]),
    "k must be less than the 3 classes": lambda: LinearConvFYLoss(5, 3, tasks.TopK(3)),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input_is_named(message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        BAD_CALLS[message]()


@each_reduction
@pytest.mark.parametrize("outputs", [(6,), (6, 9)])
def test_a_soft_cap(reduction, outputs):
    layer, labels = draw(outputs=outputs)
    assert_same(layer, labels, softcap=2, reduction=reduction, score_scale=3)


def test_a_soft_cap_compiled_differentiated_twice_and_in_predictions():
    layer, labels = draw()
    compiled = torch.compile(fused, backend="aot_eager", fullgraph=True)
    for softcap in (2.0, None, 3.0):
        assert_close(*(results(it, layer, labels, softcap=softcap) for it in (compiled, unfused)))
    assert torch.autograd.gradgradcheck(lambda *it: fused(*it, labels, softcap=2.0), layer)
    head = LinearConvFYLoss(5, 6, softcap=0.5, strength=0, dtype=torch.float64)
    scores = 0.5 * torch.tanh(2 * head.linear(layer[0]))
    assert_close(head.predict_proba(layer[0]), scores.softmax(1))
    assert_close(head(layer[0], labels), F.cross_entropy(scores, labels))
    with pytest.raises(ValueError, match="softcap must be"):
        fused(*layer, labels, softcap=0)


def test_a_checkpoint_restores_the_soft_cap():
    head = LinearConvFYLoss(5, 6)
    head.load_state_dict(LinearConvFYLoss(5, 6, softcap=3).state_dict())
    assert head.softcap == 3
