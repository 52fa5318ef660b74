"""The Triton kernels against the CPU: on a GPU if there is one, else in Triton's interpreter."""

import json
import math
import os
import subprocess
import sys
import warnings
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from cases import CASES, KINDS, ROWS, draw_scores, kernels_only, rng_for
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from convfy import ConvFY, tasks
from convfy._arrays.torch import TORCH
from convfy._kernels import compile_errors, table
from convfy.torch import ConvFYLayer, ConvFYLoss, conv_fy_loss
from convfy.torch._ops import settings as torch_settings

pytest.importorskip("triton")
# The interpreter computes with NumPy, which warns of the NaN rows.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SERVED = [name for name, case in CASES.items() if table._has_triton(case.task, ConvFY().entropy)]
CLOSED = [None, tasks.Reject(0.7), tasks.TopK(3), tasks.Ordinal("squared"), tasks.Hamming(1, 3)]
MATRIX = tasks.CostMatrix(np.random.default_rng(0).uniform(-5, 9, (5, 4)))


def name_of(value):
    return type(value).__name__ if isinstance(value, tasks.Task) else None


def trained(scores, labels, task=None, **options):
    scores = scores.detach().requires_grad_()
    values = conv_fy_loss(scores, labels, task, **options)
    upstream = torch.linspace(1, 2, values.numel()).reshape(values.shape).to(values)
    return values.detach().cpu().double(), torch.autograd.grad(values, scores, upstream)[0].cpu()


def assert_trains_like_the_cpu(scores, labels, task=None, tolerance=None, **options):
    """Compare with the CPU in float64, to a tolerance that follows from the type of the scores."""
    options = {"reduction": "none"} | options
    moved = {key: it.to(DEVICE) if torch.is_tensor(it) else it for key, it in options.items()}
    with kernels_only():
        found = trained(scores.to(DEVICE), labels.to(DEVICE), task, kernel="triton", **moved)
    expected = trained(scores.double(), labels, task, **options)
    tolerance = tolerance or (1e-9 if scores.dtype == torch.float64 else 2e-5)
    assert_close(found[0], expected[0], rtol=tolerance, atol=tolerance, equal_nan=True)
    rtol = max(tolerance, torch.finfo(scores.dtype).eps)
    assert_close(found[1].double(), expected[1], rtol=rtol, atol=tolerance, equal_nan=True)


def hard_rows(name):
    """Return the law suite's rows, with masks, and with rows that have no loss."""
    case, rng = CASES[name], rng_for(name)
    # The interpreter takes a tenth of a second for one step of a few rows of a cost matrix.
    rows = 12 if DEVICE == "cpu" and "matrix" in name else ROWS
    scores = draw_scores(rng, case.size)[:rows]
    scores[1, 0] = scores[2, 1:] = scores[3] = -np.inf
    scores[5, 1], scores[6, 0], scores[7, -1] = np.nan, np.inf, -1e9
    return torch.tensor(scores), torch.tensor(rng.choice(case.labels, rows))


@pytest.mark.parametrize("name", SERVED)
@pytest.mark.parametrize(("strength", "dtype"), [(0, "float32"), (1, "float32"), (4, "float64")])
@pytest.mark.full(when=lambda case: case.name == "matrix-hamming")
@pytest.mark.each_value
def test_the_law_suites_cases(name, strength, dtype):
    case, (scores, labels) = CASES[name], hard_rows(name)
    scores, loss = scores.to(getattr(torch, dtype)), ConvFY(case.task, strength)
    assert_trains_like_the_cpu(scores, labels, case.task, strength=strength)
    kernel, tolerance = loss._kernel(case.size, dtype, "triton"), {"atol": 2e-5, "rtol": 2e-5}
    with kernels_only():
        found = [it.cpu().double() for it in kernel.mean(scores.to(DEVICE))]
    expected = loss._kernel(case.size, "float64", "cpu").mean(scores.double())
    assert_close(found, list(expected), equal_nan=True, **tolerance)


@pytest.mark.parametrize("name", SERVED)
@pytest.mark.full(when=lambda case: case.name not in KINDS)
def test_decisions_are_the_cpus_and_follow_from_the_probabilities(name):
    case, scores = CASES[name], hard_rows(name)[0].float()
    loss, criterion = ConvFY(case.task, 2), ConvFYLoss(case.task, strength=2, kernel="triton")
    with kernels_only():
        decisions = criterion.predict(scores.to(DEVICE)).cpu()
    probabilities = criterion.predict_proba(scores.to(DEVICE)).cpu()
    mean = loss.solve(scores.double()).mean
    assert_close(probabilities.double(), mean, atol=2e-5, rtol=0, equal_nan=True)
    # Masked classes tie at 0, and a matrix's optimal mixture need not be unique.
    is_free = (mean == 0).any(1)
    assert_close(decisions[~is_free], case.task.decide(probabilities)[~is_free])
    is_free |= name == "matrix-hamming"
    assert_close(decisions[~is_free], loss.predict(scores)[~is_free])
    free = decisions[is_free], case.task.decide(mean[is_free])
    risks = [case.task.risk(it, mean[is_free]) for it in free]
    assert_close(*risks, atol=1e-4, rtol=0, equal_nan=True)


@pytest.mark.parametrize("task", CLOSED, ids=name_of)
@pytest.mark.parametrize(
    ("size", "dtype", "strength"),
    [(100, torch.float16, 500), (4099, torch.float32, 2), (16400, torch.bfloat16, 1)],
)
@pytest.mark.full(when=lambda case: case.size > 100 and isinstance(case.task, tasks.Ordinal))
@pytest.mark.full(when=lambda case: case.size > 5000 and case.task is not None)
@pytest.mark.each_value
def test_many_classes(task, size, dtype, strength):
    torch.manual_seed(size)
    scores = torch.randn(4, size + 1) * torch.tensor([0, 0.02, 3, 1])[:, None]
    # The best scores share a lane of each block, where one hides the others.
    scores[3, 1::2], scores[3, 2::2048] = -math.inf, 8 + torch.rand(len(scores[3, 2::2048]))
    scores, labels = scores.to(dtype)[:, :size], torch.tensor([0, 1, size - 1, 2])
    if isinstance(task, tasks.Hamming):
        labels = (torch.rand(4, size) < 0.1) & scores.isfinite()
    # A strength of 500 leaves a float32 score 5 digits.
    assert_trains_like_the_cpu(
        scores, labels, task, 2e-4 if strength > 2 else None, strength=strength
    )
    criterion = ConvFYLoss(task, strength=strength, kernel="triton")
    expected = ConvFY(task, strength).predict(scores[2:].double())
    assert_close(criterion.predict(scores[2:].to(DEVICE)).cpu(), expected)


@pytest.mark.parametrize("task", [None, tasks.Ordinal(), MATRIX], ids=name_of)
@pytest.mark.parametrize("shape", [(9, 5), (2, 5, 17), (3, 5, 2)], ids=["rows", "planes", "thin"])
@pytest.mark.each_value
def test_the_label_step(task, shape):
    torch.manual_seed(0)
    scores, shares = 3 * torch.randn(shape), torch.rand(shape)
    labels, weight = torch.randint(4, shares[:, 0].shape), torch.arange(1.0, 6)
    scores[0, 4], shares[0, 4] = -math.inf, 0
    scores[1], labels[1], shares[1] = math.nan, -100, -100
    assert_trains_like_the_cpu(scores, labels, task, weight=weight, reduction="mean")
    assert_trains_like_the_cpu(scores, shares, task, weight=weight, label_smoothing=0.2)
    if task is None:
        assert_trains_like_the_cpu(scores, labels, label_smoothing=0.2, reduction="sum")
        assert_trains_like_the_cpu(scores, shares, reduction="mean")
        assert_trains_like_the_cpu(scores[1:2], labels[1:2], reduction="mean")


def test_label_sets_may_be_soft_and_lie_in_planes():
    torch.manual_seed(0)
    scores = 3 * torch.randn(2, 40, 4, 5)
    assert_trains_like_the_cpu(scores, torch.rand(scores.shape), tasks.Hamming(2, 1))
    found = ConvFYLoss(tasks.Hamming(2, 1), kernel="triton").predict(scores.to(DEVICE))
    assert_close(found.cpu(), ConvFYLoss(tasks.Hamming(2, 1)).predict(scores))


@pytest.mark.parametrize("size", [5, 4099])
def test_missing_labels(size):
    torch.manual_seed(0)
    task = tasks.Hamming(1, 1 + 9 * torch.rand(size))
    scores, labels = 3 * torch.randn(4, size), torch.randint(2, (4, size))
    labels[torch.rand(4, size) < 0.3] = labels[1] = -100
    scores[labels == -100] = math.nan
    assert_trains_like_the_cpu(scores, labels, task, reduction="mean")


@pytest.mark.parametrize("name", ["zero-one", "reject-0.2", "hamming-by-label", "matrix-tall"])
def test_the_layer(name):
    task, scores = CASES[name].task, hard_rows(name)[0].half()
    found = ConvFYLayer(task, strength=2, kernel="triton")(scores.to(DEVICE)).cpu()
    expected = ConvFYLayer(task, strength=2)(scores.float())
    assert_close(found, expected, rtol=2e-5, atol=1e-4, equal_nan=True)
    if name == "zero-one":
        is_valid = ~expected.isnan().any(1)
        assert_close(found[is_valid].argmax(1), scores[is_valid].argmax(1))


def test_a_sum_over_many_programs():
    from convfy._kernels.triton.launch import launch
    from convfy._kernels.triton.programs import reduce_loss

    sums, (loss, scale) = torch.rand(5000, 2, device=DEVICE), torch.zeros(2, 1, device=DEVICE)
    launch(reduce_loss, 1, 8, sums, loss, scale, 0, len(sums), 1)
    total, count = sums.sum(0)
    assert_close((loss[0], scale[0]), (total / count, 1 / count))


def tree(size, branches):
    leaves, depth = np.arange(size), math.ceil(math.log(size, branches))
    return sum(leaves[:, None] // branches**up != leaves // branches**up for up in range(depth))


WIDE = {
    "random": (np.random.default_rng(0).random((150, 70)), 1, [0, 2]),
    # Most of its decisions carry weight, which is more than there are slots.
    "tree": (tree(36, 6), 1, [0.01]),
    # Pairwise steps alone take thousands of steps here.
    "ordered": (abs(np.arange(8)[:, None] - np.arange(8)), 16, [0.3, 2, 2, 8]),
    "skewed": ((1 - np.eye(6)) * np.logspace(0, 4, 6)[:, None], 4, [0, 1, 3, 8]),
}


@pytest.mark.parametrize("name", WIDE)
@pytest.mark.full(when=lambda case: case.name != "skewed")
def test_hard_cost_matrices(name):
    costs, strength, scales = WIDE[name]
    torch.manual_seed(1)
    scales = torch.tensor(scales).repeat(1 if DEVICE == "cpu" else 500)
    scores = torch.randn(len(scales), len(costs)) * scales[:, None]
    labels, tolerance = torch.randint(len(costs), scales.shape), 2e-5 * strength
    assert_trains_like_the_cpu(
        scores, labels, tasks.CostMatrix(costs), tolerance, strength=strength
    )


@pytest.mark.parametrize(("size", "n_decisions", "dtype"), [(2, 2, "float32"), (3, 5, "float64")])
def test_costs_per_row(size, n_decisions, dtype):
    torch.manual_seed(0)
    scores, labels = torch.randn(8, size), torch.randint(size, (8,))
    costs = torch.randint(4, (8, size, n_decisions)).to(getattr(torch, dtype))
    costs[0], costs[1, :, 1], labels[2] = 0, costs[1, :, 0], -100
    costs[3] += 1e4 if dtype == "float32" else 1e12
    assert_trains_like_the_cpu(scores, labels, costs=costs, label_smoothing=0.1)
    costs = torch.rand(costs.shape, dtype=costs.dtype)
    criterion = ConvFYLoss(kernel="triton", reduction="none")
    found = criterion.predict(scores.to(DEVICE), costs.to(DEVICE))
    assert_close(found.cpu(), ConvFYLoss().predict(scores, costs))
    costs[4, 0, 0] = math.inf
    values = criterion(scores.to(DEVICE), labels.to(DEVICE), costs.to(DEVICE))
    assert values.isnan().nonzero().tolist() == [[4]]


@pytest.mark.skipif(DEVICE == "cuda", reason="a compiled program keeps its constants")
def test_a_row_whose_gap_stays_open_is_nan():
    from convfy._kernels.triton import pairwise

    scores, labels = torch.tensor([[0.0, 0.1, 0.2], [9, 0, 0]]), torch.tensor([0, 0])
    with mock.patch.multiple(pairwise, _MAX_STEPS=1, _STEPS_IN_A_ROUND=1):
        task = tasks.CostMatrix(1 - np.eye(3))
        values, grads = trained(scores, labels, task, kernel="triton", reduction="none")
    assert values.isnan().tolist() == grads.isnan().all(1).tolist() == [True, False]


def test_a_bad_label_gives_nan():
    scores = torch.zeros(3, 4, device=DEVICE)
    shares = torch.tensor([[0.5] * 4, [0, 0, 0, -0.5], [math.nan] * 4])
    for task, labels in [(None, torch.tensor([0, 4, -1])), (None, shares), (CLOSED[-1], shares)]:
        values, grads = trained(scores, labels.to(DEVICE), task, kernel="triton", reduction="none")
        assert values.isnan().tolist() == grads.isnan().all(1).tolist() == [False, True, True]


@pytest.mark.parametrize("task", [None, MATRIX], ids=name_of)
@pytest.mark.full(when=lambda case: case.task is MATRIX)
def test_every_route_of_autograd(task):
    torch.manual_seed(0)
    scores = torch.randn(2, 5, dtype=torch.float64, device=DEVICE, requires_grad=True)
    arguments = scores, torch.tensor([1, -100], device=DEVICE)
    strength = torch.tensor(0.5, device=DEVICE)
    criterion = ConvFYLoss(task, kernel="triton", strength=strength, reduction="none")
    options = {"fast_mode": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(criterion, arguments, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(criterion, arguments, **options)


class Launches(TorchDispatchMode):
    """Lists what a GPU would run. It fails at a read of a value, which would wait for the GPU."""

    FREE = (
        "empty",
        "view",
        "detach",
        "alias",
        "backward_pass",
        "slice",
        "select",
        "set_",
        "lift_fresh",
    )

    def __enter__(self):
        self.names, self.in_triton = [], False
        from convfy._kernels.triton import compiled_task, launch, row_costs

        def counted(program, *arguments):
            self.names.append(program.__name__)
            self.in_triton = True  # the interpreter copies its arguments
            launch.launch(program, *arguments)
            self.in_triton = False

        def read(tensor, *_, **__):
            raise AssertionError("a value was read")

        self.patches = [
            mock.patch.object(it, "launch", counted) for it in (compiled_task, row_costs)
        ]
        self.patches += [mock.patch.object(torch.Tensor, it, read) for it in ("numpy", "tolist")]
        for patch in self.patches:
            patch.start()
        return super().__enter__()

    def __exit__(self, *error):
        for patch in self.patches:
            patch.stop()
        return super().__exit__(*error)

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        assert not waits & set(operation.tags), f"{operation} reads a value"
        if not self.in_triton and not any(word in operation.__name__ for word in self.FREE):
            self.names.append(operation.__name__)
        return operation(*arguments, **options or {})


@pytest.mark.parametrize("task", [*CLOSED, MATRIX, "per row"], ids=name_of)
@pytest.mark.parametrize("is_scheduled", [False, True])
@pytest.mark.full(when=lambda case: case.task is MATRIX)
@pytest.mark.each_value
def test_a_training_call_is_a_few_launches_and_never_waits(task, is_scheduled):
    scores = torch.randn(4, 5, device=DEVICE, dtype=torch.bfloat16, requires_grad=True)
    arguments, options = [scores, torch.zeros(4, dtype=torch.long, device=DEVICE)], {}
    most = 5 if task in CLOSED else 6 + (task == "per row")
    if task == "per row":
        task, arguments = None, [*arguments, torch.rand(4, 5, 3, device=DEVICE)]
    if isinstance(task, tasks.Hamming):
        arguments[1] = scores > 0
    else:
        options = {"weight": torch.ones(5), "label_smoothing": 0.1}
    strength = torch.tensor(2.0, device=DEVICE) if is_scheduled else 2.0
    criterion = ConvFYLoss(task, kernel="triton", strength=strength, **options).to(DEVICE)
    criterion(*arguments)
    with Launches() as launches:
        criterion(*arguments).backward()
    assert {"forward_pass", "backward_pass"} <= set(launches.names)
    assert len(launches.names) <= most, launches.names


def test_the_count_of_launches_sees_a_wait():
    scores, labels = torch.zeros(2, 5, device=DEVICE), torch.zeros(2, device=DEVICE).long()
    with pytest.raises(AssertionError, match="reads a value"), Launches():
        conv_fy_loss(scores, labels, MATRIX, kernel="array")


@pytest.mark.parametrize("kernel", ["triton", "array"])
def test_only_an_operator_that_never_waits_may_join_a_cuda_graph(kernel):
    from torch._dynamo.backends.common import aot_autograd

    torch.compiler.reset()
    operators = []

    def note(graph, _):
        operators.extend(it.target for it in graph.graph.nodes if "convfy" in str(it.target))
        return torch._functorch.aot_autograd.make_boxed_func(graph)

    criterion = ConvFYLoss(CLOSED[1], strength=torch.tensor(0.0, device=DEVICE), kernel=kernel)
    compiled = torch.compile(criterion, fullgraph=True, backend=aot_autograd(fw_compiler=note))
    scores, labels = torch.randn(6, 5, device=DEVICE), torch.randint(5, (6,), device=DEVICE)
    for strength in (0, 3):
        criterion.strength.fill_(strength)
        value = compiled(scores.requires_grad_(), labels)
        found = value.double().cpu(), torch.autograd.grad(value, scores)[0].cpu()
        expected = trained(scores.cpu(), labels.cpu(), CLOSED[1], strength=strength)
        assert_close(found, expected, rtol=1e-5, atol=1e-5)
    assert [torch.Tag.cudagraph_unsafe in it.tags for it in operators] == [kernel == "array"] * 2
    if kernel == "triton":
        criterion.strength.fill_(-1)
        assert compiled(scores, labels).isnan()


@pytest.fixture
def as_on_cuda(monkeypatch):
    """Give tensors of `DEVICE` the default kernels of CUDA, with no verdict of a probe yet."""
    from convfy._kernels.triton import probe

    monkeypatch.setattr(TORCH, "kernel_device", lambda _: "cuda")
    monkeypatch.setattr(compile_errors, "_failed_kernels", set())
    monkeypatch.setattr(compile_errors, "_reported_causes", set())
    monkeypatch.setattr(probe, "_verdicts", {})
    yield probe._verdicts
    table.kernel_for.cache_clear()
    torch_settings._cached_kernel.cache_clear()


@pytest.mark.parametrize("task", [*CLOSED, MATRIX, "per row"], ids=name_of)
@pytest.mark.full(when=lambda case: case.task not in (None, CLOSED[-1], "per row"))
def test_the_default_on_cuda_passes_its_probe_once(task, as_on_cuda):
    scores, costs = torch.randn(1, 5, 16, device=DEVICE, dtype=torch.float16), None
    labels = scores > 0 if isinstance(task, tasks.Hamming) else scores.argmin(1)
    if task in (MATRIX, "per row"):
        scores, labels = scores[..., 0], labels[..., 0]
    if task == "per row":
        task, costs = None, torch.randint(9, (1, 5, 2), device=DEVICE)
    for strength in (1, 3):
        trained(scores, labels, task, strength=strength, costs=costs)
    assert list(as_on_cuda.values()) == [True]
    with kernels_only():
        trained(scores, labels, task, costs=costs)
    ConvFYLoss(task).predict(scores, costs)
    assert list(as_on_cuda.values()) == [True, True]
    ConvFYLayer(task)(scores, costs)
    assert all(as_on_cuda.values())


def test_the_core_loss_takes_the_same_kernels(as_on_cuda):
    scores = torch.randn(3, 5, device=DEVICE)
    for labels in (scores.argmin(1), scores.softmax(1)):
        loss, expected = ConvFY(CLOSED[2]), ConvFY(CLOSED[2], kernels=False)
        assert_close(loss.value_and_grad(scores, labels), expected.value_and_grad(scores, labels))
        assert_close(loss.hvp(scores, scores), expected.hvp(scores, scores))
    assert list(as_on_cuda.values()) == [True] * 3


@pytest.mark.parametrize("fault", ["differs", "does not compile"])
def test_a_kernel_that_fails_its_probe_warns_once_and_is_not_used(fault, as_on_cuda, monkeypatch):
    from convfy._kernels.triton import top_k

    right = top_k.stages_for

    def stages_for(problem):
        if fault == "differs":
            return right(replace(problem, task=tasks.TopK(1)))
        return right(problem)._replace(search=None)

    monkeypatch.setattr(top_k, "stages_for", stages_for)
    scores, labels = torch.randn(4, 7, device=DEVICE), torch.arange(4, device=DEVICE)
    with pytest.warns(RuntimeWarning, match="could not compile or confirm"):
        trained(scores, labels, tasks.TopK(2), strength=3)
    with warnings.catch_warnings(action="error"):
        found = trained(scores, labels, tasks.TopK(2))
    assert_close(found, trained(scores, labels, tasks.TopK(2), kernel="array"))
    assert not any(as_on_cuda.values())
    trained(scores, labels)
    assert any(as_on_cuda.values())  # other kernels stay on


@pytest.mark.parametrize(
    ("capability", "extent"), [(90, "programs"), (80, "variants"), (90, "variants")]
)
@pytest.mark.full(when=lambda case: case.extent == "variants")
def test_the_programs_compile_for_real_gpus_and_spill_no_registers(capability, extent):
    script = Path(__file__).with_name("compile_triton.py")
    command = [sys.executable, script, str(capability), extent]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    programs, unprobed = json.loads(subprocess.check_output(command, env=environment))
    names = {
        "forward_pass",
        "reduce_loss",
        "backward_pass",
        "write_logits",
        "write_decisions",
        "solve",
        "_normalize",
    }
    assert {name for name, *_ in programs} == names
    assert [program for program in programs if program[-1]] == []
    assert unprobed == []


@pytest.mark.parametrize("task", [*CLOSED, MATRIX], ids=name_of)
def test_the_programs_scale_the_scores(task):
    scores = torch.randn(6, 5, generator=torch.Generator().manual_seed(0))
    scores[0, 1] = torch.finfo(scores.dtype).min
    is_set = isinstance(task, tasks.Hamming)
    labels = (scores.roll(1, 1) > 0).float() if is_set else torch.tensor([0, 1, -100, 3, 4, 2])
    labels[0] = 0
    assert_trains_like_the_cpu(scores, labels, task, 1e-4, score_scale=1.7)
    strength = torch.tensor(2.0)
    assert_trains_like_the_cpu(scores, labels, task, 1e-4, strength=strength, score_scale="auto")
    for kind, method in [
        (ConvFYLoss, "predict"),
        (ConvFYLoss, "predict_proba"),
        (ConvFYLayer, "forward"),
    ]:
        found = getattr(kind(task, score_scale=1.7, kernel="triton"), method)(scores.to(DEVICE))
        assert_close(found.cpu(), getattr(kind(task), method)(1.7 * scores), rtol=0, atol=1e-4)
