"""`convfy.torch` beside `cross_entropy`, and under the rest of torch."""

import itertools
import math
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from cases import CASES, ENTROPIES, KINDS
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from convfy import ConvFY
from convfy._arrays.torch import TORCH
from convfy.tasks import NDCG, CostMatrix, Defer, Hamming, Ordinal, PrecisionAtK, Reject, TopK
from convfy.torch import ConvFYLoss, conv_fy_loss, trainer_loss
from convfy.torch._ops.settings import Settings, key_for

COSTS = CostMatrix([[1, 2, 1001], [3, 0, 400], [700, 900, 2]])
TASKS = [None, Reject(0.3), COSTS]
each_task = pytest.mark.parametrize("task", TASKS, ids=["zero-one", "reject", "matrix"])
each_kernel = pytest.mark.parametrize("kernel", ["auto", "array"])


def draw(*shape, dtype=torch.float64):
    generator = torch.Generator().manual_seed(sum(shape))
    scores = torch.randn(shape, generator=generator, dtype=dtype).requires_grad_()
    axis = min(1, len(shape) - 1)
    return scores, torch.rand(shape, generator=generator).argmax(axis)


def value_and_grad(function, scores, *arguments, **options):
    value = function(scores, *arguments, **options)
    weights = torch.linspace(1, 2, value.numel(), dtype=value.dtype).reshape(value.shape)
    return value, torch.autograd.grad(value, scores, weights)[0]


@each_kernel
@pytest.mark.parametrize("shape", [(5,), (7, 5), (3, 5, 4), (2, 5, 3, 2)])
@pytest.mark.parametrize("soft", [False, True])
def test_strength_0_is_cross_entropy_for_every_argument(shape, soft, kernel):
    scores, labels = draw(*shape)
    if soft:
        labels = torch.rand(shape, dtype=torch.float64)  # torch does not ask that they sum to 1
    for weight, ignored, reduction, smoothing in itertools.product(
        [None, torch.arange(1.0, 6).double()],
        [-100] if soft or len(shape) == 1 else [-100, 2],
        ["mean", "sum", "none"],
        [0, 0.1, 1],
    ):
        options = {"weight": weight, "ignore_index": ignored, "reduction": reduction}
        options["label_smoothing"] = smoothing
        ours = value_and_grad(ConvFYLoss(strength=0, kernel=kernel, **options), scores, labels)
        assert_close(ours, value_and_grad(F.cross_entropy, scores, labels, **options))


@each_task
@pytest.mark.parametrize("entropy", ENTROPIES)
def test_a_smoothed_mean_is_the_mean_of_its_rows(task, entropy):
    scores, labels = draw(6, 3)
    labels[2] = -100
    loss = ConvFYLoss(task, entropy=entropy, label_smoothing=0.2)
    rows = ConvFYLoss(task, entropy=entropy, label_smoothing=0.2, reduction="none")
    assert_close(loss(scores, labels), rows(scores, labels).sum() / 5)
    assert torch.autograd.gradcheck(loss, (scores, labels), check_batched_grad=True)
    assert torch.autograd.gradgradcheck(loss, (scores, labels), fast_mode=True)


@each_task
@pytest.mark.parametrize("entropy", ENTROPIES)
def test_probabilities_smoothing_and_weights_mix_the_class_losses(task, entropy):
    scores, labels = draw(6, 3)
    core, weight = ConvFY(task, 2, entropy), torch.tensor([1.0, 2, 5]).double()
    by_class = torch.stack([core(scores, torch.full((6,), y)) for y in range(3)], dim=1)
    options = {"strength": 2, "entropy": entropy, "weight": weight, "reduction": "none"}
    shares = torch.rand(6, 3).double().softmax(1)
    for target, expected in ((shares, shares), (labels, F.one_hot(labels, 3).double())):
        found = conv_fy_loss(scores, target, task, label_smoothing=0.2, **options)
        assert_close(found, (by_class * weight * (0.8 * expected + 0.2 / 3)).sum(1))


@each_kernel
@pytest.mark.parametrize("ignored", [-100, -1, 255])
def test_ignored_rows(ignored, kernel):
    loss = ConvFYLoss(ignore_index=ignored, kernel=kernel)
    assert loss(torch.zeros(2, 3), torch.tensor([0, ignored])).item() == pytest.approx(1.765279)


@each_kernel
@each_task
@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1}, {"weight": torch.ones(3)}])
def test_an_ignored_row_has_no_effect_whatever_it_holds(task, kernel, options):
    rows = [[0, 1, 0], [0, math.nan, 1], [math.inf, 0, 0], [-math.inf] * 3]
    scores, labels = torch.tensor(rows, requires_grad=True), torch.tensor([0, -100, -100, -100])
    loss = ConvFYLoss(task, kernel=kernel, **options)
    value, grad = value_and_grad(loss, scores, labels)
    assert_close(value, loss(scores[:1], labels[:1]))
    assert grad[1:].eq(0).all()
    assert_close(torch.func.grad(loss)(scores.detach(), labels), grad)
    for part in (slice(1, None), slice(0)):
        value, grad = value_and_grad(loss, scores[part], labels[part])
        assert value == 0
        assert grad.eq(0).all()


@each_kernel
def test_a_masked_class_does_not_exist(kernel):
    scores, label = torch.tensor([[0, 0, -math.inf]], requires_grad=True), torch.tensor([0])
    for target, smoothing in ((label, 0), (torch.eye(3)[:1], 0), (label, 0.2)):
        loss = ConvFYLoss(label_smoothing=smoothing, kernel=kernel)
        value, grad = value_and_grad(loss, scores, target)
        assert value.item() == pytest.approx(1.193147)
        assert_close(grad, torch.tensor([[-0.5, 0.5, 0]]) * (1 - smoothing))
        assert loss(scores, torch.tensor([2])) == math.inf


@each_kernel
def test_half_precision(kernel):
    loss = ConvFYLoss(kernel=kernel)
    scores = torch.tensor([[300, 300, 0]], dtype=torch.bfloat16, requires_grad=True)
    value, grad = value_and_grad(loss, scores, torch.tensor([0]))
    assert value.item() == pytest.approx(1.1931, abs=1e-4)
    assert_close(grad, torch.tensor([[-0.5, 0.5, 0]], dtype=torch.bfloat16))
    many = loss(torch.zeros(70000, 3, dtype=torch.float16), torch.zeros(70000, dtype=torch.long))
    assert many.item() == pytest.approx(1.7653, abs=1e-4)


@each_task
@each_kernel
def test_autocast_changes_nothing(task, kernel):
    scores, labels = draw(9, 3, dtype=torch.float32)
    loss = ConvFYLoss(task, kernel=kernel, label_smoothing=0.1)
    expected = value_and_grad(loss, scores, labels), loss.predict_proba(scores)
    with torch.autocast("cpu"):
        assert_close((value_and_grad(loss, scores, labels), loss.predict_proba(scores)), expected)


@pytest.mark.parametrize(("name", "entropy"), list(zip(CASES, itertools.cycle(ENTROPIES))))
@pytest.mark.full(when=lambda case: case.name not in KINDS)
def test_gradcheck_and_gradgradcheck(name, entropy):
    case = CASES[name]
    scores, _ = draw(3, case.size)
    labels = torch.as_tensor(case.labels[[0, -1, 1]])
    for reduction in ("mean", "none"):
        loss = ConvFYLoss(case.task, entropy=entropy, reduction=reduction)
        batched = {"check_batched_grad": True, "check_forward_ad": True, "fast_mode": True}
        assert torch.autograd.gradcheck(loss, (scores, labels), **batched)
        assert torch.autograd.gradgradcheck(
            loss, (scores, labels), check_fwd_over_rev=True, fast_mode=True
        )


@each_task
def test_targets_and_weights_can_be_differentiated(task):
    scores, labels = draw(4, 3)
    shares = torch.rand(4, 3).double().softmax(1).requires_grad_()
    weight = torch.tensor([1.0, 2, 3], dtype=torch.float64, requires_grad=True)
    for target in (shares, labels):
        assert torch.autograd.gradcheck(
            lambda s, t, w: conv_fy_loss(s, t, task, weight=w), (scores, target, weight)
        )


def test_function_transforms():
    scores, label = torch.tensor([0, 0.4, -2]), torch.tensor(0)
    expected = torch.tensor([-0.541848, 0.458152, 0.083697])
    grad = torch.func.grad(conv_fy_loss)
    assert_close(grad(scores, label), expected)
    batch = scores.expand(2, 3)
    assert_close(torch.vmap(grad)(batch, label.expand(2)), expected.expand(2, 3))
    assert_close(torch.vmap(grad, (1, None))(batch.T, label), expected.expand(2, 3))
    assert_close(
        torch.vmap(conv_fy_loss, (None, 0))(scores, torch.tensor([0, 7])).isnan().sum(),
        torch.tensor(1),
    )
    _, slope = torch.func.jvp(lambda s: conv_fy_loss(s, label), (scores,), (torch.eye(3)[2],))
    assert_close(slope, expected[2])
    flat = torch.tensor([0.1, 0])
    assert torch.func.hessian(conv_fy_loss)(flat, label).eq(0).all()
    assert torch.autograd.functional.hessian(lambda s: conv_fy_loss(s, label), flat).eq(0).all()


@pytest.mark.parametrize("task", [None, CASES["matrix-tall"].task], ids=["zero-one", "matrix"])
@pytest.mark.parametrize("order", [2, 3])
@pytest.mark.full(when=lambda case: case.task is not None and case.order == 3)
def test_every_mix_of_forward_and_reverse_mode_is_right(task, order):
    scores = torch.tensor([0.3, 0.1, -0.9, 0.2, -1.2, -0.7, -2]).double()
    core, step = ConvFY(task, 2), 1e-5 * torch.eye(7).double()
    lower = core.predict_proba if order == 2 else lambda s: core.hvp(s.expand(7, 7), step / 1e-5)
    expected = torch.stack([(lower(scores + h) - lower(scores - h)) / 2e-5 for h in step])
    assert expected.abs().max() > 0.01
    for modes in itertools.product([torch.func.jacfwd, torch.func.jacrev], repeat=order):
        function = ConvFYLoss(task, strength=2).forward
        for mode in modes:
            function = mode(function)
        assert_close(function(scores, torch.tensor(0)), expected, atol=1e-7, rtol=0)


@each_task
def test_compiled_equals_eager(task):
    torch.compiler.reset()
    plain, smoothed = ConvFYLoss(task), ConvFYLoss(task, label_smoothing=0.1, weight=torch.ones(3))

    def total(scores, labels):
        inline = conv_fy_loss(scores, labels, Reject(0.25), strength=2.0, entropy="squared")
        return plain(scores, labels) + smoothed(scores, labels) + inline

    backend = "inductor" if task is None else "aot_eager"
    compiled = torch.compile(total, fullgraph=True, backend=backend)
    for rows in (8, 11):
        scores, labels = draw(rows, 3, dtype=torch.float32)
        labels[0] = -100
        assert_close(*(value_and_grad(f, scores, labels) for f in (compiled, total)))


# torch hides this warning of its own at every graph break, which fails where warnings are errors.
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
@pytest.mark.parametrize("takes_objects", [False, True], ids=["before-2.12", "since-2.12"])
def test_a_compiled_function_follows_its_arguments(takes_objects, monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr("convfy.torch._ops.settings._TAKES_OBJECTS", takes_objects)
    compiled = torch.compile(conv_fy_loss, fullgraph=takes_objects, backend="aot_eager")
    other = CostMatrix(COSTS.costs.T)
    for size, task, strength in [
        (3, Reject(0.2), 1.0),
        (4, Reject(0.3), 2.0),
        (5, Reject(0.4), 0.0),
        (5, Ordinal("squared"), 1.0),
        (3, COSTS, 0.0),
        (3, COSTS, 3.0),
        (3, other, 3.0),
    ]:
        arguments = *draw(6, size), task
        assert_close(
            *(value_and_grad(f, *arguments, strength=strength) for f in (compiled, conv_fy_loss))
        )


def test_a_transform_inside_compiled_code_is_right_or_raises():
    torch.compiler.reset()
    scores, labels = draw(4, 3)

    def slope(scores):
        return torch.func.jvp(lambda s: conv_fy_loss(s, labels), (scores,), (scores,))[1]

    assert_close(torch.compile(slope, backend="aot_eager")(scores.detach()), slope(scores.detach()))
    torch.compiler.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.compile(slope, backend="aot_eager", fullgraph=True)(scores.detach())


@each_task
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.each_value
def test_opcheck(task, dtype):
    scores, labels = draw(5, 3, dtype=dtype)
    key, ops = key_for(Settings(task, 1.0, "shannon", "auto")), torch.ops.convfy
    for target, reduction in ((labels, "mean"), (torch.eye(3)[labels], "none")):
        arguments = target, None, None, torch.tensor(1.0), -100, 0.1, reduction, key
        torch.library.opcheck(ops.forward, (scores, *arguments))
        values, saved = ops.forward(scores.detach(), *arguments)
        torch.library.opcheck(ops.backward, (scores.detach(), *arguments, saved, values))


@each_task
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_array_of_the_scores_size_is_made_and_becomes_the_gradient(task, reduction, dtype):
    scores, labels = draw(64, 3, dtype=dtype)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        loss = conv_fy_loss(scores, labels, task, reduction=reduction, label_smoothing=0.1)
    (3 * loss).sum().backward()
    large = [tensor.data_ptr() for tensor in saved if tensor.numel() > 64]
    assert len(large) == 2
    assert large[0] == scores.data_ptr()
    assert large[1] == scores.grad.data_ptr()


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_graph_that_is_kept_gives_the_same_gradient_again(reduction):
    scores, labels = draw(6, 3)
    expected = torch.func.grad(lambda s: conv_fy_loss(s, labels, reduction=reduction).sum())(scores)
    loss = conv_fy_loss(scores, labels, reduction=reduction).sum()
    for factor in (2, 1, 3):
        (factor * loss).backward(retain_graph=True)
    assert_close(scores.grad, 6 * expected)


def test_a_schedule_of_the_strength_compiles_once():
    torch.compiler.reset()
    graphs, criterion = [], ConvFYLoss(Reject(0.3), strength=torch.tensor(0.0))
    compiled = torch.compile(
        criterion, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for strength in (0, 0.5, 1, 4):
        criterion.strength.fill_(strength)
        expected = value_and_grad(ConvFYLoss(Reject(0.3), strength=strength), *draw(6, 3))
        assert_close(value_and_grad(compiled, *draw(6, 3)), expected)
    assert len(graphs) == 1


@pytest.mark.parametrize(
    "task",
    [None, Reject(0.2), Reject(0.8), TopK(3), Ordinal(), Hamming(), PrecisionAtK(2), Defer(0.1)],
    ids=repr,
)
@pytest.mark.parametrize("entropy", ENTROPIES)
@pytest.mark.each_value
def test_closed_forms_never_read_a_value_from_the_device(task, entropy):
    """Meta tensors have no values, so any synchronisation or copy to the host raises."""
    scores = torch.zeros(4, 9, device="meta", requires_grad=True)
    width = {Hamming: (9,), PrecisionAtK: (9,), Defer: (2,)}.get(type(task), ())
    options = {} if width else {"label_smoothing": 0.1, "weight": torch.ones(9)}
    loss = ConvFYLoss(task, entropy=entropy, **options).to("meta")
    _, grad = value_and_grad(loss, scores, torch.zeros(4, *width, dtype=torch.long, device="meta"))
    assert grad.is_meta
    assert loss.predict(scores).is_meta
    assert loss.predict_proba(scores).is_meta


def test_predictions_follow_dim():
    scores, labels = draw(2, 3, 4)
    first, last = ConvFYLoss(COSTS), ConvFYLoss(COSTS, dim=-1)
    moved = scores.movedim(1, -1)
    assert_close(last(moved, labels), first(scores, labels))
    assert_close(first.predict(scores), ConvFY(COSTS).predict(moved))
    assert_close(first.predict_proba(scores).movedim(1, -1), ConvFY(COSTS).predict_proba(moved))
    assert_close(last.predict_proba(moved), ConvFY(COSTS).predict_proba(moved))


@pytest.mark.parametrize("task", [Hamming(), PrecisionAtK(2), NDCG()], ids=repr)
def test_label_rows_come_back_on_the_axis_where_targets_go_in(task):
    scores, _ = draw(2, 4, 4, 4)
    decisions = ConvFYLoss(task).predict(scores)
    assert_close(decisions[1, :, 2, 3], ConvFY(task).predict(scores[1, :, 2, 3]))
    assert ConvFYLoss(task).predict(scores[:, :3]).shape == (2, 3, 4, 4)


@each_task
@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_probabilities_that_are_all_the_ignore_value_are_ignored(task, smoothing):
    scores, _ = draw(4, 3)
    shares, loss = torch.rand(4, 3).double().softmax(1), ConvFYLoss(task, label_smoothing=smoothing)
    shares[2:] = -100
    scores.data[3] = math.nan
    value, grad = value_and_grad(loss, scores, shares)
    assert_close((value, grad[:2]), value_and_grad(loss, scores[:2], shares[:2]))
    assert grad[2:].eq(0).all()
    assert_close(trainer_loss(task, label_smoothing=smoothing)((scores,), shares), value)
    shares[2, 0] = 1
    with pytest.raises(ValueError, match=re.escape("labels[2, 1] is -100.0, but probabilities")):
        loss(scores, shares)
    assert torch.vmap(loss)(scores, shares).isnan().tolist() == [False, False, True, False]


@pytest.mark.parametrize("low", [-1e4, -1e9, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_smoothing_leaves_out_the_usual_masks(low, reduction):
    scores, labels = draw(5, 3, dtype=torch.float32)
    loss = ConvFYLoss(label_smoothing=0.1, reduction=reduction)
    padded = value_and_grad(lambda s: loss(F.pad(s, (0, 2), value=low), labels), scores)
    assert_close(padded, value_and_grad(loss, scores, labels))


def test_a_strength_may_be_a_tensor_that_changes():
    scores, labels = draw(5, 3)
    criterion = ConvFYLoss(strength=torch.tensor(2.0))
    assert_close(criterion(scores, labels), conv_fy_loss(scores, labels, strength=2))
    expected = value_and_grad(criterion, scores, labels)[1]
    assert_close(torch.func.grad(criterion)(scores.detach(), labels), expected)
    with pytest.raises(TypeError, match="strength must be a fixed number"):
        torch.func.grad(lambda it: conv_fy_loss(scores, labels, strength=it))(torch.tensor(2.0))
    criterion.strength = torch.tensor(1.0)
    for strength in (1, 4):
        criterion.strength.fill_(strength)
        assert_close(criterion(scores, labels), conv_fy_loss(scores, labels, strength=strength))


class Dispatched(TorchDispatchMode):
    """Lists each operation with its tensors."""

    def __enter__(self):
        self.calls = []
        return super().__enter__()

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        tensors = [it for it in (*arguments, result) if isinstance(it, torch.Tensor)]
        self.calls.append((operation.__name__, tensors))
        return result


@pytest.mark.parametrize("task", [COSTS, Ordinal(), Defer(0.1)], ids=["matrix", "ordinal", "defer"])
def test_no_product_is_left_to_a_global_setting_or_to_autocast(task):
    scores, _ = draw(6, 3, dtype=torch.float32)
    loss = ConvFY(task, kernels=False)
    with torch.autocast("cpu"), Dispatched() as seen:
        loss.hvp(scores, scores)
    products = [tensors for name, tensors in seen.calls if "mm" in name]
    assert {tensor.dtype for tensors in products for tensor in tensors} == {torch.float64}


def test_no_float64_is_sent_to_a_device_that_has_none(monkeypatch):
    """Meta tensors stand in for those of Apple's GPUs."""
    monkeypatch.setattr(TORCH, "widest", lambda like: torch.float32)
    monkeypatch.setattr("convfy._solvers.base.used_columns", lambda used: used.shape[1])
    scores = torch.zeros(2, 3, device="meta")
    with Dispatched() as seen:
        ConvFY().sample(scores, rng=0)
        ConvFY()(scores, [[0.5, 0.5, 0], [1, 0, 0]])
        ConvFY(strength=0)(scores, [0, 1], costs=np.ones((2, 3, 3)))
    assert torch.float64 not in {it.dtype for _, used in seen.calls for it in used if it.is_meta}


ZEROS, LABELS = torch.zeros(2, 3), torch.tensor([0, 1])
BAD_CALLS = {
    "labels[1] is 3": lambda: conv_fy_loss(ZEROS, torch.tensor([0, 3])),
    "labels[0] is -1": lambda: conv_fy_loss(ZEROS, LABELS - 1, COSTS, weight=torch.ones(3)),
    "labels[1] is 9": lambda: conv_fy_loss(ZEROS, LABELS * 9, label_smoothing=0.1),
    "got torch.float32 of shape (2,)": lambda: conv_fy_loss(ZEROS, LABELS.float()),
    "on axis dim=1": lambda: conv_fy_loss(torch.zeros(2, 4, 3), torch.zeros(2, 4).long()),
    "weight must have shape (3,), got (2,)": lambda: conv_fy_loss(ZEROS, LABELS, weight=LABELS),
    "pass class weights as weight=": lambda: conv_fy_loss(ZEROS, LABELS, torch.ones(3)),
    "task must be a Task": lambda: ConvFYLoss(torch.ones(3)),
    "got 'average'": lambda: ConvFYLoss(reduction="average"),
    "label_smoothing must be from 0 to 1, got 2": lambda: ConvFYLoss(label_smoothing=2),
    "dim=2 is no axis": lambda: conv_fy_loss(ZEROS, LABELS, dim=2),
    "got torch.int64": lambda: conv_fy_loss(ZEROS.long(), LABELS),
    "ignore_index=0 needs class indices": lambda: conv_fy_loss(ZEROS, ZEROS, ignore_index=0),
    "kernel='triton' serves 0-1 loss": lambda: ConvFYLoss(NDCG(), kernel="triton"),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input_is_named(message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        BAD_CALLS[message]()
