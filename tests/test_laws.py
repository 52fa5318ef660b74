"""Every task, entropy and back end obeys the same laws."""

import itertools
from dataclasses import dataclass

import numpy as np
import pytest
from cases import BACKENDS, CASES, ENTROPIES, KINDS, ROWS, Case, Runner, draw_scores, rng_for
from numpy.testing import assert_allclose, assert_array_equal

from convfy import ConvFY, tasks

# A front end runs the core's code for its arrays, with its own derivatives on top.
STRENGTHS = {
    "numpy-kernel": [0, 0.3, 1, 12],
    "numpy": [0, 1, 12],
    "torch": [2.5],
    "torch-autograd-kernel": [0, 2.5],
    "torch-autograd": [2.5],
}
# JAX takes seconds to compile each setting, so it gets every task once, the entropies in turn.
# A hierarchy's own solvers are for Shannon's.
SETTINGS = [
    *(
        (name, entropy, backend, strength)
        for name, entropy, backend in itertools.product(CASES, ENTROPIES, STRENGTHS)
        for strength in STRENGTHS[backend]
    ),
    *(
        (name, "shannon" if "hierarchy" in name else entropy, "jax-autodiff", 2.5)
        for name, entropy in zip(CASES, itertools.cycle(ENTROPIES))
    ),
    ("zero-one", "shannon", "jax-autodiff", 0),
    *((name, "tsallis", "numpy", 2.5) for name in CASES),
]
# Without --full, each task takes the settings of one of these rounds, and JAX takes two tasks.
# Every other kind of task meets JAX in tests/jax.
ROUNDS = [
    [("shannon", "numpy-kernel", 1), ("squared", "numpy", 12), ("shannon", "torch-autograd", 2.5)],
    [("shannon", "numpy-kernel", 0.3), ("tsallis", "numpy", 2.5), ("shannon", "torch", 2.5)],
    [("shannon", "torch-autograd-kernel", 2.5), ("shannon", "numpy", 1), ("squared", "numpy", 0)],
    [("shannon", "numpy-kernel", 12), ("squared", "numpy-kernel", 1), ("squared", "torch", 2.5)],
]
QUICK = {
    *((name, *setting) for name, its in zip(CASES, itertools.cycle(ROUNDS)) for setting in its),
    *(it for it in SETTINGS if it[0] in ("zero-one", "matrix-wide") and it[2] == "jax-autodiff"),
}


@dataclass
class Setting:
    case: Case
    entropy: str
    backend: str
    strength: float

    def __post_init__(self):
        self.loss = Runner(self.backend, self.case.task, self.strength, self.entropy)
        self.spread = self.case.task.spread(self.case.size)
        self.scale = self.strength / self.spread
        self.rng = rng_for(self.case.table.shape, self.entropy, self.backend, self.strength)

    def scores(self, ties=True):
        return draw_scores(self.rng, self.case.size, ties)

    def labels(self):
        return self.case.labels[self.rng.integers(len(self.case.labels), size=ROWS)]

    def regrets(self, chances):
        risks = chances @ self.case.table
        return risks - risks.min(axis=1, keepdims=True)


class Listed(tasks.Task):
    """A case's task, whose best decision is found by trying every one."""

    def __init__(self, case):
        self.task, self.columns = (
            case.task,
            case.task.loss_encoding(case.decisions, case.size) + 0.0,
        )
        self.offsets = case.task.decision_offset(case.decisions, case.size) + 0 * case.table[0]

    def domain(self, size):
        return self.task.domain(size)

    def spread(self, size):
        return self.task.spread(size)

    def label_encoding(self, labels, size):
        return self.task.label_encoding(labels, size)

    def loss_encoding(self, decisions, size):
        return self.columns[decisions]

    def decision_offset(self, decisions, size):
        return self.offsets[decisions]

    def best_decision(self, mean):
        return (mean @ self.columns.T + self.offsets).argmin(axis=-1)


# With this scope the laws of one setting run in a row, so one process compiles for it.
@pytest.fixture(
    scope="module",
    params=[pytest.param(it, marks=() if it in QUICK else pytest.mark.full) for it in SETTINGS],
    ids=lambda setting: "-".join(map(str, setting)),
)
def setting(request):
    return request.param


@pytest.fixture
def s(setting):
    return Setting(CASES[setting[0]], *setting[1:])


def test_non_negative_convex_and_smooth(s):
    here, there, labels = s.scores(), s.scores(), s.labels()
    there[::2] = here[::2] + 0.05 * there[::2]
    value, grad = s.loss.value_and_grad(here, labels)
    other, other_grad = s.loss.value_and_grad(there, labels)
    assert (value >= 0).all()
    step = there - here
    above_tangent = other - value - (grad * step).sum(axis=1)
    assert (above_tangent >= -1e-9).all()
    # The entropies are 1-strongly convex, so the gradient is 1-Lipschitz.
    assert (above_tangent <= (step**2).sum(axis=1) / 2 + 1e-9).all()
    assert (np.linalg.norm(other_grad - grad, axis=1) <= np.linalg.norm(step, axis=1) + 1e-9).all()
    assert_array_equal(s.loss(here, labels), value)
    assert_array_equal(s.loss.grad(here, labels), grad)


def test_gradient_matches_finite_differences(s):
    scores, labels = s.scores(), s.labels()
    step = 1e-6 * s.rng.normal(size=scores.shape)
    difference = (s.loss(scores + step, labels) - s.loss(scores - step, labels)) / 2
    # Across a kink of the gradient a central difference is off by up to a quarter of step squared.
    error = np.abs((s.loss.grad(scores, labels) * step).sum(axis=1) - difference)
    assert (error <= (step**2).sum(axis=1) / 4 + 1e-13).all()


def test_hvp_matches_finite_differences(s):
    scores = s.scores()
    vector = s.rng.normal(size=scores.shape)
    means = [s.loss.solve(scores + step * vector).mean for step in (-1e-5, 0, 1e-5)]
    backward, forward = np.diff(means, axis=0) / 1e-5
    # Whole-number scores can sit on a kink of the mean, where there is no Hessian.
    smooth = np.abs(forward - backward).max(axis=1) < 1e-4
    assert smooth.sum() >= 0.75 * ROWS
    expected = (forward + backward) / 2
    assert_allclose(s.loss.hvp(scores, vector)[smooth], expected[smooth], atol=1e-4)


def test_equals_the_general_solver_on_the_loss_written_out(s):
    scores, labels = s.scores(), s.labels()
    listed = ConvFY(Listed(s.case), s.strength, s.entropy)
    assert_allclose(s.loss(scores, labels), listed(scores, labels), atol=1e-9)
    assert_allclose(s.loss.solve(scores).mean, listed.solve(scores).mean, atol=1e-9)
    assert_allclose(s.loss.solve(scores).conjugate, listed.solve(scores).conjugate, atol=1e-9)


def test_mixture_is_optimal_sparse_and_gives_the_link(s):
    case, scores = s.case, s.scores()
    decisions, weights = s.loss.mixture(scores)
    solution = s.loss.solve(scores)
    assert (weights >= 0).all()
    assert (weights > 0).sum(axis=1).max() <= case.size + 1
    assert_allclose(weights.sum(axis=1), 1, atol=1e-12)
    assert (np.diff(weights, axis=1) <= 1e-8).all()
    assert_array_equal(s.loss.predict(scores), decisions[:, 0])
    assert_array_equal(solution.decision, decisions[:, 0])
    assert (solution.gap >= 0).all()
    assert (solution.gap <= 1e-10 * s.spread).all()

    # The mixture reproduces the mean, and holds only Bayes decisions for it.
    columns = np.asarray(case.task.loss_encoding(decisions, case.size), float)
    shifted = scores + s.scale * np.einsum("rm,rmk->rk", weights, columns)
    plain = ConvFY(case.task, 0, s.entropy, kernels=False)
    assert_allclose(plain.predict_proba(shifted), solution.mean, atol=1e-9)
    risks = case.task.risk(case.decisions[None], solution.mean[:, None])
    behind = np.take_along_axis(risks, case.column_of(decisions), 1) - risks.min(axis=1)[:, None]
    assert behind.max() <= 1e-9 * s.spread
    for row, row_weights in zip(columns, weights, strict=True):
        edges = row[row_weights > 0][1:] - row[0]
        assert len(edges) == 0 or np.linalg.matrix_rank(edges) == len(edges)


@pytest.mark.parametrize(("dtype", "distance"), [(np.float64, 1e-8), (np.float32, 1e-5)])
def test_the_bayes_decision_for_the_probabilities_is_the_link(s, dtype, distance):
    case, scores = s.case, s.scores(ties=False).astype(dtype)
    probabilities, solution = s.loss.predict_proba(scores), s.loss.solve(scores)
    assert np.abs(probabilities - solution.mean).max() <= distance
    decided = case.task.decide(probabilities)
    # No mean can tell decisions apart that differ only where it is 0 or 1, or rounds to that.
    is_dense = (solution.mean * (1 - solution.mean) > 10 * np.finfo(dtype).eps).all(axis=1)
    assert s.entropy != "shannon" or is_dense.mean() > 0.4
    assert_array_equal(decided[is_dense], solution.decision[is_dense])
    risks = [case.task.risk(it, solution.mean) for it in (decided, solution.decision)]
    assert_allclose(*risks, atol=distance * s.spread)


def test_regret_identity_and_both_bounds(s):
    case, scores = s.case, s.scores()
    chances, mean = case.draw_distributions(s.rng)
    regret = s.loss.regret(scores, mean)
    decisions, weights = s.loss.mixture(scores)
    regrets = np.take_along_axis(s.regrets(chances), case.column_of(decisions), 1)
    randomised = (weights * regrets).sum(axis=1)

    columns = np.asarray(case.task.loss_encoding(decisions, case.size), float)
    shifted = scores + s.scale * np.einsum("rm,rmk->rk", weights, columns)
    base = ConvFY(case.task, 0, s.entropy, kernels=False).regret(shifted, mean).surrogate
    assert_allclose(regret.surrogate, base + s.scale * randomised, atol=1e-8)
    assert_allclose(regret.target, regrets[:, 0], atol=1e-12 * s.spread)
    assert (s.scale * randomised <= regret.surrogate + 1e-9).all()
    assert (regret.target <= regret.bound + 1e-9 * s.spread).all()
    if s.strength:
        assert_allclose(regret.bound * s.scale * weights[:, 0], regret.surrogate)
        assert (weights[:, 0] >= 1 / (case.size + 1) - 1e-12).all()


def test_minimiser_recovers_the_mean_and_the_bayes_decision(s):
    chances, mean = s.case.draw_distributions(s.rng)
    scores = s.loss.scores_for(mean)
    assert_allclose(s.loss.solve(scores).mean, mean, atol=1e-9)
    assert_allclose(s.loss.regret(scores, mean).surrogate, 0, atol=1e-9)
    chosen = s.case.column_of(s.loss.predict(scores))
    assert_allclose(s.regrets(chances)[np.arange(ROWS), chosen], 0, atol=1e-9 * s.spread)
    # The expected gradient over hard labels vanishes there, so those scores minimise the risk.
    grads = [
        s.loss.grad(scores, np.broadcast_to(label, (ROWS, *label.shape))) for label in s.case.labels
    ]
    assert_allclose(np.einsum("rl,lrk->rk", chances, grads), 0, atol=1e-9)


def test_float32_agrees_with_float64(s):
    scores, labels = s.scores().astype(np.float32), s.labels()
    exact = ConvFY(s.case.task, s.strength, s.entropy).value_and_grad(scores.astype(float), labels)
    # Off the simplex no shift is free, so the loss is a difference of sums of the scores' size.
    is_simplex = isinstance(s.case.task, tasks.SingleLabelTask)
    rounding = 0 if is_simplex else np.finfo(np.float32).eps * np.abs(scores).sum(axis=1).max()
    for narrow, wide in zip(s.loss.value_and_grad(scores, labels), exact, strict=True):
        assert narrow.dtype == np.float32
        assert_allclose(
            narrow, wide, rtol=2e-6, atol=2e-6 * (1 + s.strength) + rounding * (wide.ndim == 1)
        )


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("entropy", ENTROPIES)
@pytest.mark.parametrize("unit", [100, 1e-12])
@pytest.mark.full(when=lambda case: case.backend == "jax")
@pytest.mark.pairwise
def test_the_unit_of_the_costs_changes_nothing(backend, entropy, unit):
    case, rng = CASES["matrix-wide"], rng_for(backend, entropy)
    scores, labels = draw_scores(rng, case.size), rng.integers(case.size, size=ROWS)
    euros = Runner(backend, case.task, 2.5, entropy)
    cents = Runner(backend, tasks.CostMatrix(case.table * unit), 2.5, entropy)
    assert_allclose(cents(scores, labels), euros(scores, labels), atol=1e-10)
    assert_allclose(cents.predict_proba(scores), euros.predict_proba(scores), atol=1e-10)
    assert_array_equal(cents.predict(scores), euros.predict(scores))


@pytest.mark.parametrize(
    ("name", "backend"),
    [*((name, "numpy-kernel") for name in CASES), ("top-3", "torch"), ("zero-one", "jax")],
)
@pytest.mark.full(when=lambda case: case.name not in KINDS)
def test_the_randomised_link_draws_from_the_mixture(name, backend):
    case = CASES[name]
    loss = Runner(backend, case.task, 2.5)
    scores = np.tile(rng_for(name).normal(size=case.size) / 3, (ROWS, 1))
    decisions, weights = loss.mixture(scores)
    expected = np.bincount(case.column_of(decisions[0]), weights[0], len(case.decisions))
    draws = np.concatenate([case.column_of(loss.sample(scores, rng=seed)) for seed in range(40)])
    found = np.bincount(draws, minlength=len(expected)) / len(draws)
    if isinstance(case.task, tasks.TopK | tasks.PrecisionAtK | tasks.NDCG):
        # These have many optimal mixtures, which are those with the same average encoding.
        encodings = np.asarray(case.task.loss_encoding(case.decisions, case.size), float)
        found, expected = np.abs(found @ encodings), np.abs(expected @ encodings)
        found, expected = (it / np.abs(encodings).max() for it in (found, expected))
        risks = case.task.risk(case.decisions, loss.solve(scores[0]).mean)
        assert_allclose(risks[draws], risks.min(), atol=1e-12)
    assert (np.abs(found - expected) <= 4.5 * np.sqrt(expected * (1 - expected) / len(draws))).all()


@pytest.mark.parametrize(
    ("name", "backend"),
    [*itertools.product(CASES, ["numpy-kernel", "torch"]), ("reject-0.2", "jax")],
)
@pytest.mark.parametrize("batch", [(), (0,), (2, 0), (2, 3, 8)])
@pytest.mark.full(when=lambda case: case.backend == "jax" and case.batch != (2, 0))
@pytest.mark.full(when=lambda case: case.backend != "jax" and case.name not in KINDS)
@pytest.mark.pairwise
def test_any_batch_axes(name, backend, batch):
    case, rng = CASES[name], rng_for(name)
    loss, flat = Runner(backend, case.task, 2.5), ConvFY(case.task, 2.5)
    scores, picks = rng.normal(size=(*batch, case.size)), rng.integers(len(case.labels), size=batch)
    labels, decided = case.labels[picks], (*batch, *case.decisions.shape[1:])
    rows = scores.reshape(-1, case.size)
    value, grad = loss.value_and_grad(scores, labels)
    assert (value.shape, grad.shape) == (batch, scores.shape)
    assert_allclose(value.ravel(), flat(rows, case.labels[np.ravel(picks)]), atol=1e-10)
    assert_array_equal(loss.predict(scores), loss.predict(rows).reshape(decided), strict=True)
    assert (loss.sample(scores, rng=0).shape, loss.solve(scores).gap.shape) == (decided, batch)
    assert loss.hvp(scores, scores).shape == scores.shape
    assert loss.mixture(scores)[1].shape[:-1] == batch
