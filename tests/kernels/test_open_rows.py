"""Rows that a CPU kernel leaves open, forced down each stage of their route and met in training."""

import warnings
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from cases import CASES, CLASS_CASES, kernels_only, rng_for, uneven_paths
from differential import DTYPES, Call, draw_rows, draw_target
from routes import counted_routes, forced_open, fresh_kernels
from sklearn.datasets import load_digits
from torch.testing import assert_close

from convfy import ConvFY, tasks
from convfy._kernels import compile_errors
from convfy._kernels.cpu import compiled_task
from convfy._kernels.cpu.tile import OUT_OF_SLOTS, TIED, UNSOLVED
from convfy._solvers.active_set import large_supports
from convfy.torch import ConvFYLayer, ConvFYLoss, conv_fy_loss, linear_conv_fy_loss

ACTIVE_SET = ["matrix-wide", "matrix-tall", "f1", "costs per row"]
WIDE = ["zero-one", "reject-0.2", "top-3", "hamming", "precision-2"]
OTHERS = ["ordinal-absolute", "hierarchy", "hierarchy-back-off", "ndcg-2", "defer"]


def calls_of(name):
    """Yield a call for each type, as rows, as planes and, where a task has them, as wide rows."""
    case, rng = CASES.get(name, CASES["zero-one"]), rng_for(name)
    shapes = [(21, case.size, False)]
    if name not in ("f1", "defer"):
        shapes.append((18, case.size, True))
    if name in WIDE:
        shapes.append((4, 520, False))
    for dtype in DTYPES:
        for rows, size, has_inner_axis in shapes:
            scores = torch.tensor(draw_rows(rng, rows, size)).to(dtype)
            scores = scores.view(2, -1, size).mT.contiguous() if has_inner_axis else scores
            target = draw_target(rng, case.task, scores, 3 if name == "costs per row" else None)
            yield Call(ConvFY(case.task, 4), scores, target)


def rows_by_stage(name, share, status_for):
    """Check every call with these rows forced open, and return how many took each stage."""
    with forced_open(share, status_for), counted_routes() as routes:
        for call in calls_of(name):
            # Each run of a program forces other rows, so two runs may differ by rounding.
            call.check(is_repeatable=False)
    return routes


def first_tiles(name):
    return "float64" if name == "f1" else "float32"


each_task = pytest.mark.parametrize("name", [*ACTIVE_SET, *WIDE, *OTHERS])
each_share = pytest.mark.parametrize("share", [0.3, 1])


@each_task
@each_share
@pytest.mark.full(when=lambda case: case.share == 1 and case.name != "matrix-wide")
def test_rows_that_go_to_float64_and_on_to_the_array_code(name, share):
    routes = rows_by_stage(name, share, lambda *_: UNSOLVED)
    assert routes[f"unsolved in {first_tiles(name)}"] > 50
    assert routes["unsolved in float64"] == routes["array code"] + routes["surer method"]
    assert routes["array code"] > 50
    if share < 1 and name in (*CLASS_CASES, "costs per row"):  # only these work in place
        assert routes["unwritten in float32"] > 5


@pytest.mark.parametrize("name", ACTIVE_SET)
@each_share
@pytest.mark.full(when=lambda case: case.share == 1 and case.name != "matrix-wide")
def test_rows_that_get_more_slots(name, share):
    routes = rows_by_stage(name, share, lambda task, _: OUT_OF_SLOTS * (task.effort.room < 16))
    assert (
        min(routes[f"out of slots in {first_tiles(name)}"], routes["out of slots in float64"]) > 20
    )


@each_share
@pytest.mark.full(when=lambda case: case.share == 1)
def test_rows_with_a_large_support(share, monkeypatch):
    monkeypatch.setattr(large_supports, "_FEWEST_SLOTS", 0)
    assert rows_by_stage("matrix-tall", share, lambda *_: OUT_OF_SLOTS)["LargeSupportSolver"] > 50


@pytest.mark.parametrize("name", ACTIVE_SET)
@each_share
@pytest.mark.full(when=lambda case: case.share == 1 and case.name != "matrix-wide")
def test_tied_rows_whose_mixtures_are_left_open_too(name, share):
    statuses = {"probabilities": TIED, "logits": TIED, "mixture": UNSOLVED}
    routes = rows_by_stage(name, share, lambda _, output: statuses.get(output))
    assert routes[f"tied in {first_tiles(name)}"] > 3
    assert routes["array code"] > 3


@pytest.fixture
def no_failures_yet(monkeypatch):
    monkeypatch.setattr(compile_errors, "_failed_kernels", set())
    monkeypatch.setattr(compile_errors, "_reported_causes", set())


def programs_that_fail(fails):
    """Let the compiler fail for each program for which `fails(tile type, call)`."""
    build = compiled_task.Program

    def program(problem, stages, dtype, nudge, call):
        if fails(dtype, call):
            raise RuntimeError("no code for this")
        return build(problem, stages, dtype, nudge, call)

    return mock.patch.object(compiled_task, "Program", program)


@each_task
@pytest.mark.parametrize("failing", [["f8"], ["f4", "f8"]], ids=["second", "first"])
@pytest.mark.full(when=lambda case: case.name not in ("matrix-wide", "top-3"))
def test_a_stage_that_cannot_compile_gives_way_to_the_array_code(name, failing, no_failures_yet):
    with programs_that_fail(lambda dtype, _: dtype in failing), pytest.warns() as caught:
        rows_by_stage(name, 0.3, lambda *_: UNSOLVED)
    assert ["no code for this" in str(it.message) for it in caught] == [True]


def test_a_kernel_that_fails_turns_off_itself_alone(no_failures_yet):
    scores, labels = torch.randn(9, 5).bfloat16(), torch.randint(5, (9,))
    with fresh_kernels():
        with programs_that_fail(lambda *_: True), pytest.warns(RuntimeWarning, match="no code"):
            found = conv_fy_loss(scores, labels, tasks.TopK(2))
        assert_close(found, conv_fy_loss(scores.float(), labels, tasks.TopK(2)))
        with kernels_only():
            conv_fy_loss(scores, labels, tasks.Reject(0.2))
            ConvFYLoss(tasks.TopK(2)).predict_proba(scores)
        # A schedule does not try the failed one again at each strength.
        with pytest.raises(AssertionError, match="no kernel ran"), kernels_only():
            conv_fy_loss(scores, labels, tasks.TopK(2), strength=3)


FOUR_PETS = tasks.Hierarchy([["dog", "pug"], ["dog", "collie"], ["cat", "manx"], ["fish"]])


@pytest.mark.parametrize("task", [tasks.Reject(0.2), tasks.TopK(2), tasks.Ordinal(), FOUR_PETS])
def test_the_layer_on_bfloat16_scores_with_a_vanishing_probability(task):
    scores = torch.tensor([[-1.0, -4, -90, -2]])
    assert_close(ConvFYLayer(task)(scores.bfloat16()), ConvFYLayer(task, kernel="array")(scores))


def test_a_network_trains_through_the_layer_under_autocast():
    torch.manual_seed(0)
    X, y = load_digits(return_X_y=True)
    X, y = torch.tensor(X / 4, dtype=torch.float32), torch.tensor(y)
    network = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
    layer = ConvFYLayer(tasks.Reject(0.2), strength=16)
    optimizer = torch.optim.Adam(network.parameters(), 0.03)
    for _ in range(60):
        with torch.autocast("cpu", torch.bfloat16), counted_routes() as routes:
            logits = layer(scores := network(X))
        optimizer.zero_grad()
        F.cross_entropy(logits, y).backward()
        optimizer.step()
    assert scores.dtype == torch.bfloat16
    assert routes["unsolved in float32"] > 100
    assert torch.equal(logits, layer(scores.float()))
    assert (logits.argmax(1) == y).float().mean() > 0.95


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_loss_and_the_linear_loss_of_an_uneven_tree(dtype):
    torch.manual_seed(0)
    task = tasks.Hierarchy(uneven_paths(2000, np.random.default_rng(0)))
    features = (6 * torch.randn(128, 16) / 4).to(dtype).requires_grad_()
    weight, labels = torch.randn(2000, 16).to(dtype), torch.randint(2000, (128,))
    scores, options = F.linear(features, weight), {"strength": 4, "reduction": "sum"}
    expected = conv_fy_loss(scores.double(), labels, task, **options)
    (expected_gradient,) = torch.autograd.grad(expected, features)
    with counted_routes() as routes, warnings.catch_warnings(action="error"):
        assert_close(conv_fy_loss(scores, labels, task, **options), expected.float())
        found = linear_conv_fy_loss(features, weight, labels, task, **options)
    assert routes["unsolved in float32"] > 0
    assert_close(found, expected.float())
    rounding = max(1e-4, 4 * torch.finfo(dtype).eps)
    assert_close(torch.autograd.grad(found, features)[0], expected_gradient, atol=rounding, rtol=0)


def test_a_row_of_nan_labels_leaves_the_linear_loss_of_the_others():
    torch.manual_seed(0)
    features, weight = torch.randn(20, 4, requires_grad=True), torch.randn(6, 4)
    shares = torch.rand(20, 6).index_fill(0, torch.tensor(3), torch.nan)
    losses = (
        linear_conv_fy_loss(features, weight, shares),
        conv_fy_loss(F.linear(features, weight), shares),
    )
    assert_close(*(torch.autograd.grad(it, features) for it in losses), equal_nan=True)


@pytest.mark.parametrize("strength", [16, 64, 256])
def test_an_uneven_tree_stays_on_its_kernel_at_high_strengths(strength):
    rng = np.random.default_rng(strength)
    task, scores = tasks.Hierarchy(uneven_paths(90, rng, 5)), 2 * rng.normal(size=(64, 90))
    with counted_routes() as routes:
        found = ConvFY(task, strength).solve(scores)
    assert not routes["array code"]
    exact = ConvFY(task, strength, kernels=False).solve(scores)
    np.testing.assert_allclose(found.mean, exact.mean, atol=1e-8)
