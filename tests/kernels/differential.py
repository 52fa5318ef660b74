"""Random calls of a kernel, each compared with the array code in float64 on the same numbers."""

import itertools
from dataclasses import dataclass
from functools import cached_property
from unittest import mock

import numpy as np
import torch
from cases import spine_paths, uneven_paths
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

from convfy import ConvFY, tasks
from convfy._kernels.base import Kernel
from convfy._kernels.target import Target, laid_out_like, to_rows

DTYPES = torch.float32, torch.bfloat16, torch.float16, torch.float64
KINDS = ["zero-one", "reject", "top-k", "ordinal", "tree", "back-off", "defer", "hamming"]
KINDS += ["precision", "ndcg", "f-beta", "matrix", "matrix", "row-costs"]
SEARCHED = tasks.CostMatrix, tasks.FBeta, tasks.Hierarchy


@dataclass
class OnTheGpu:
    """A kernel that is given its tensors on the GPU, and whose results come back."""

    kernel: object

    def __getattr__(self, name):
        def call(*arguments):
            results = found(*tree_map_only(torch.Tensor, torch.Tensor.cuda, arguments))
            return tree_map_only(torch.Tensor, torch.Tensor.cpu, results)

        return call if callable(found := getattr(self.kernel, name)) else found


@dataclass
class Call:
    """A loss with scores and a target, as a front end hands them to a kernel."""

    loss: ConvFY
    scores: torch.Tensor
    target: Target

    def __str__(self):
        labels, costs, _, smoothing, weight, _ = self.target
        return (
            f"{self.loss!r:.300} on {self.scores.dtype} {tuple(self.scores.shape)}, labels "
            f"{tuple(labels.shape)}, {smoothing=}, weights {weight is not None}, "
            f"costs {costs is not None and tuple(costs.shape)}"
        )

    def _kernel(self, device, dtype):
        count = None if self.target.costs is None else self.target.costs.shape[-1]
        name = str(dtype).removeprefix("torch.")
        return self.loss._kernel(self.scores.shape[1], name, device, count)

    @property
    def has_logits(self):
        is_served = isinstance(self.loss.task, tasks.SingleLabelTask | tasks.Hamming)
        return is_served and self.loss.strength > 0 and self.loss.entropy == ConvFY().entropy

    @cached_property
    def exact(self):
        """The array code's results, by rows."""
        kernel, scores = self._kernel("array", torch.float64), to_rows(self.scores).double().numpy()
        parts = self.target._replace(labels=to_rows(self.target.labels))
        target = Target._make(it.numpy() if torch.is_tensor(it) else it for it in parts)
        with np.errstate(all="ignore"):
            found = kernel._search(*kernel._inputs(scores, target.costs))
            with mock.patch.object(Kernel, "_search", return_value=found):  # it is slow
                values, gradient = kernel.forward(scores, target, "none", True)
                _, mean, _, gap = kernel.solution(scores, target.costs)
                logits = kernel.logits(scores, target.costs) if self.has_logits else mean
        assert not (gap > 1e-8 * kernel.problem.spread).any()
        return [torch.tensor(it) for it in (values, gradient, mean, logits)]

    @property
    def tolerance(self):
        """For a probability. Shifted scores are rounded at the size of the strength."""
        unit = 1e-8 if self.scores.dtype == torch.float64 else 1e-5
        return unit * (2 + self.loss.strength / 4)

    def check(self, is_repeatable=True, device="cpu"):
        kernel = self._kernel(device, self.scores.dtype)
        kernel = OnTheGpu(kernel) if device == "cuda" else kernel
        before = self.scores.clone()
        with np.errstate(all="ignore"):
            self._check_training(kernel, is_repeatable)
            self._check_predictions(kernel)
            if device == "cpu" and self.target.costs is None and self.scores.shape[1] <= 120:
                self._check_mixture(kernel)
        assert_close(self.scores, before, rtol=0, atol=0, equal_nan=True)

    def _check_training(self, kernel, is_repeatable):
        scores, target, (exact_values, exact_gradient, *_) = self.scores, self.target, self.exact
        weight = 1 if target.class_weight is None else float(target.class_weight.max())
        weight *= 1 if target.costs is None else float(target.costs.max() - target.costs.min())
        # Label sets and rankings have no origin, so their loss is rounded at the scores' sum.
        sizes = to_rows(scores).double().nan_to_num(0, 0, 0).abs() + self.loss.strength
        has_origin = isinstance(self.loss.task, tasks.SingleLabelTask)
        size = exact_values.nan_to_num(0, 0, 0).abs() + (0 if has_origin else sizes.sum(1) / 10)
        allowed = self.tolerance * (weight + size)

        def check_gradient(name, gradient, factor=1):
            rounding = torch.finfo(gradient.dtype).eps * exact_gradient.abs().nan_to_num()
            found = factor * to_rows(gradient).double()
            _assert_near(name, found, exact_gradient, weight * self.tolerance + rounding)

        values, gradient = kernel.losses_and_gradients(scores, target, False)
        alone = kernel.forward(scores, target, "none", False)[0]
        in_place = kernel.losses_and_gradients(scores.clone(), target, True)
        for name, found in {"loss": values, "loss alone": alone, "in place": in_place[0]}.items():
            _assert_near(name, found, exact_values, allowed)
        check_gradient("gradient", gradient)
        check_gradient("gradient in place", in_place[1])
        if is_repeatable:
            assert_close(alone, values, rtol=0, atol=0, equal_nan=True)
        mean, saved = kernel.forward(scores, target, "mean", True)
        # A loss scaler keeps the gradient of a mean clear of float16's underflow.
        scaled = kernel.backward(scores, target, saved, torch.tensor(64.0).to(mean), False)
        count = float(target.count(exact_values)) or 1
        _assert_near("mean", count * mean.double(), exact_values.sum(), allowed.sum())
        check_gradient("gradient of the mean", scaled, count / 64)

    def _check_predictions(self, kernel):
        scores, costs, mean = self.scores, self.target.costs, self.exact[2]
        probabilities = to_rows(kernel.probabilities(scores, costs))
        _assert_near("probabilities", probabilities, mean, self.tolerance)
        is_valid, task = ~mean.isnan().any(1), self.loss.task
        if isinstance(task, tasks.SingleLabelTask):
            total = probabilities[is_valid].double().sum(1)
            _assert_near("sum of probabilities", total, torch.ones_like(total), 1e-5)

        decisions = to_rows(kernel.decide(scores, costs))
        assert (decisions[~is_valid] == tasks.NO_DECISION).all()
        assert (decisions[is_valid] >= 0).all()
        decisions, valid_mean = decisions[is_valid], mean[is_valid]
        if costs is None:
            best = task.risk(task.best_decision(valid_mean), valid_mean)
            found, spread = task.risk(decisions, valid_mean), kernel.problem.spread
        else:
            risks = torch.einsum("rc,rcd->rd", valid_mean, costs[is_valid].double())
            best, found = risks.amin(1), risks.gather(1, decisions[:, None])[:, 0]
            spread = float(costs.max() - costs.min())
        _assert_near("decision's risk", found, best, self.tolerance * spread)

        if self.has_logits:
            logits = to_rows(kernel.logits(scores, costs)).double()
            implied = logits.sigmoid() if isinstance(task, tasks.Hamming) else logits.exp()
            _assert_near("logits' probabilities", implied, mean, self.tolerance)
            self._check_low_logits(logits)

    def _check_mixture(self, kernel):
        """The mixture must shift the scores to the mean, and a draw must be a Bayes decision."""
        problem, is_valid = kernel.problem, ~self.exact[2].isnan().any(1)
        task, mean, scores = problem.task, self.exact[2][is_valid], to_rows(self.scores)[is_valid]
        if not len(scores):
            return
        decisions, weights = kernel.mixture(scores)
        assert (weights >= 0).all()
        _assert_near("sum of weights", weights.sum(1), torch.ones(len(scores)), self.tolerance)
        heaviest = kernel.weighted_decision(scores)[1]
        rows = kernel._rows(scores).double()
        scale = torch.as_tensor(problem.row_scale(rows), dtype=torch.float64).reshape(-1, 1)
        rounding = self.tolerance * (1 + rows.nan_to_num(0, 0, 0).abs().clamp(max=400).amax(1) / 30)
        _assert_near("heaviest weight", heaviest, weights[:, 0], rounding * (1 + 1 / scale[:, 0]))
        encodings = task.loss_encoding(decisions, problem.size).double()
        shifted = rows + scale * torch.einsum("rs,rsc->rc", weights.double(), encodings)
        implied = problem.conjugate(shifted - problem.domain.origin(shifted))[1]
        _assert_near("the mixture's mean", implied, mean, rounding[:, None])
        draws = torch.rand(len(scores), kernel.solver.draws_per_row).to(weights)
        best, drawn = task.best_decision(mean), kernel.sample(scores, draws)
        allowed = self.tolerance * problem.spread
        _assert_near("a draw's risk", task.risk(drawn, mean), task.risk(best, mean), allowed)

    def _check_low_logits(self, logits):
        """A probability that is too small to compare must still have its logarithm."""
        task, (*_, mean, exact) = self.loss.task, self.exact
        is_tiny = (logits < -30) & (exact < -30) & (exact > -5000)
        allowed = self.tolerance * exact.abs()
        if isinstance(task, (*SEARCHED, tasks.Reject)) or self.target.costs is not None:
            # Breaking a tie may lift these, and a search cannot resolve how far they are shifted.
            exact = torch.where(mean > 0, torch.minimum(exact, mean.log()), exact)
            logits, allowed = torch.minimum(logits, exact), allowed + 2 * self.loss.strength
        _assert_near("low logits", logits[is_tiny], exact[is_tiny], allowed[is_tiny])


def _assert_near(name, found, exact, allowed):
    found = found.double()
    is_same = (found == exact) | (found.isnan() & exact.isnan())
    excess = torch.where(is_same, 0, (found - exact).abs() / allowed).nan_to_num(torch.inf)
    if (excess > 1).any():
        place = tuple(map(int, torch.unravel_index(excess.argmax(), excess.shape)))
        raise AssertionError(
            f"{name} at {place} is {found[place]:.9g} for {exact[place]:.9g}, which is "
            f"{excess[place]:.3g} times the tolerance"
        )


def draw_rows(rng, rows, size):
    """Return scores as training meets them: at the start, when sure, tied, masked and broken."""
    scales = rng.choice([0, 0.01, 0.1, 1, 2, 6, 30, 300], (rows, 1))
    scores = rng.normal(size=(rows, size)) * scales
    for row, habit in zip(scores, rng.integers(12, size=rows), strict=True):
        if habit == 0:
            row[:] = row.round()
        elif habit in (1, 2):
            row[rng.integers(size, size=habit)] += rng.choice([0.7, 5, 20, 90, 400])
        elif habit == 3:
            row[1:][rng.random(size - 1) < rng.choice([0.1, 0.9])] = -np.inf
        elif habit == 4:
            row[1:][rng.random(size - 1) < 0.3] = -1e4
        elif habit == 5 and rng.random() < 0.2:
            row[rng.integers(size)] = rng.choice([np.nan, np.inf])
    return scores


def draw_target(rng, task, scores, n_decisions=None):
    """Return labels of any form that the task takes, with cross-entropy's options."""
    rows = to_rows(scores)
    count, size = rows.shape
    present = (rows > -5000).numpy()
    if isinstance(task, tasks.Defer):
        classes = size - len(task.fees)
        return Target(torch.tensor(rng.integers(classes, size=(count, 1 + len(task.fees)))))
    if isinstance(task, tasks.FBeta):
        width = next(n for n in itertools.count(1) if task.n_scores(n) == size)
        labels = rng.random((count, width)) < 0.4
        labels[:, task.max_labels or width :] = False
        return Target(torch.tensor(labels))
    if not isinstance(task, tasks.SingleLabelTask):
        top = 4 if isinstance(task, tasks.NDCG) else 2
        labels = rng.integers(top, size=rows.shape) * (rng.random(rows.shape) < 0.4) * present
        return Target(laid_out_like(scores, torch.tensor(labels)), ignore_index=-100)
    if rng.random() < 0.2:
        shares = rng.random(rows.shape) ** 8 * present + 1e-3 * (np.arange(size) == 0)
        labels = torch.tensor(shares / shares.sum(1, keepdims=True), dtype=torch.float32)
    else:
        labels = torch.tensor((rng.random(rows.shape) * present).argmax(1))
    labels[rng.random(count) < 0.1] = -100
    weight = torch.tensor(rng.uniform(0.2, 3, size).astype("f4")) if rng.random() < 0.2 else None
    costs, smoothing = None, 0.1 * (rng.random() < 0.2)
    if n_decisions:
        costs = rng.random((count, size, n_decisions)) * rng.choice([1, 5, 1000])
        costs = torch.tensor(costs.round() if rng.random() < 0.3 else costs)
        costs = costs.float() if rng.random() < 0.7 else costs
    return Target(laid_out_like(scores, labels), costs, -100, smoothing, weight, True)


def _between(rng, low, high):
    return round(np.exp(rng.uniform(np.log(low), np.log(high))))


def _draw_paths(rng, size):
    shape = rng.integers(4)
    if shape == 0:
        return spine_paths(size, rng.integers(2, 25))
    if shape == 1:
        width = max(2, round(size ** (1 / (depth := rng.integers(1, 6)))))
        return [[(up, it // width**up) for up in range(depth)[::-1]] for it in range(size)]
    return uneven_paths(size, rng, rng.choice([2, 5, 50]))


def _draw_matrix(rng, size):
    shape = rng.integers(4)
    costs = rng.random((size, size if shape else _between(rng, 2, 100)))
    if shape == 1:
        costs = np.ceil(3 * costs)
    elif shape == 2:
        costs = abs(np.arange(size)[:, None] - np.arange(size)) ** rng.choice([0.5, 1, 2])
    elif shape == 3:
        costs = (0.9 + costs / 10) * np.geomspace(1, 100, size)[:, None]
    np.fill_diagonal(costs, 0)
    return tasks.CostMatrix(costs + rng.random((size, 1)) * (rng.random() < 0.2))


def _draw_task(rng):
    """Return a task, its number of scores, and the number of decisions of any costs per row."""
    kind = rng.choice(KINDS)
    size = _between(rng, 3, 200_000 if rng.random() < 0.05 else 3000)
    k = min(_between(rng, 1, 20), size - 1)
    if kind in ("tree", "back-off"):
        size = min(size + 1, 20_000) if rng.random() < 0.7 else rng.integers(1000, 5000)
        return tasks.Hierarchy(_draw_paths(rng, size), bool(kind == "back-off")), size, None
    if kind == "matrix":
        return _draw_matrix(rng, size := _between(rng, 2, 100)), size, None
    if kind == "row-costs":
        return tasks.ZeroOne(), _between(rng, 2, 12), _between(rng, 2, 12)
    if kind == "f-beta":
        task = tasks.FBeta(rng.choice([0.5, 1, 2]), max_labels=rng.choice([None, 2]))
        return task, task.n_scores(rng.integers(2, 7)), None
    if kind == "ordinal":
        error = rng.choice(["absolute", "squared", "quantile"])
        quantile = {"quantile": rng.choice([0.05, 0.7])} if error == "quantile" else {}
        return tasks.Ordinal(str(error), **quantile), min(size, 20_000), None
    if kind == "ndcg":
        return tasks.NDCG(k if rng.random() < 0.7 else None), min(size, 2000), None
    if kind == "defer":
        return tasks.Defer(rng.choice([0, 0.1, 0.3], rng.integers(1, 4))), size + 3, None
    closed = {
        "zero-one": tasks.ZeroOne(),
        "reject": tasks.Reject(rng.choice([0.01, 0.2, 0.5, 0.9])),
        "top-k": tasks.TopK(k),
        "hamming": tasks.Hamming(1, rng.choice([1, 3, 100])),
        "precision": tasks.PrecisionAtK(k),
    }
    return closed[kind], size, None


def draw_call(seed):
    rng = np.random.default_rng(seed)
    task, size, n_decisions = _draw_task(rng)
    strength = rng.choice([0, 0.01, 1, 1, 4, 4, 16, 16, 64, 64, rng.uniform(0, 64)])
    entropy = rng.choice(["shannon", "squared", "tsallis"], p=[0.8, 0.1, 0.1])
    rows = min(_between(rng, 3, 40), max(2, 40_000 // size))
    scores = torch.tensor(draw_rows(rng, rows, size)).to(DTYPES[rng.choice([0, 0, 1, 1, 2, 3])])
    if rng.random() < 0.25 and not isinstance(task, tasks.Defer | tasks.FBeta):
        scores = scores.T[None].contiguous()
    target = draw_target(rng, task, scores, n_decisions)
    return Call(ConvFY(task, strength, str(entropy)), scores, target)
