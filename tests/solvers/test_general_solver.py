"""The general solver on the matrices that make solvers stall."""

import itertools

import jax
import numpy as np
import pytest
from cases import ENTROPIES, Runner, rng_for
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

from convfy import ConvergenceError, ConvFY, tasks
from convfy._solvers import limits
from convfy._solvers.active_set.solver import GeneralSolver
from convfy.tasks._dominance import undominated


def _matrices():
    rng = np.random.default_rng(0)
    levels, few = np.arange(12), rng.random((6, 4))
    triples = list(itertools.combinations(range(7), 3))
    return {
        "random": rng.random((14, 14)),
        "ordinal": np.abs(levels[:, None] - levels),
        "zero-one": 1 - np.eye(12),
        "ties": rng.integers(0, 3, (8, 40)),
        "top-3": [[label not in triple for triple in triples] for label in range(7)],
        "duplicates": np.c_[few, few, few + 1],
        "near-duplicates": np.c_[few, few + 1e-9 * rng.normal(size=few.shape)],
        "dependent": np.c_[few, few @ rng.dirichlet(np.ones(4), 12).T],
        "low-rank": rng.normal(size=(10, 2)) @ rng.normal(size=(2, 30)),
        "eight-decades": 10 ** rng.uniform(-4, 4, (10, 10)) * (1 - np.eye(10)),
        "eight-decades-by-class": np.logspace(-4, 4, 9)[:, None] * (1 - np.eye(9)),
        "offset": 1e4 + rng.random((5, 5)) + 3 * np.arange(5)[:, None],
    }


MATRICES = _matrices()


def tree(size, children):
    ancestors = np.arange(size) // children ** np.arange(3)[:, None]
    return tasks.CostMatrix((ancestors[:, :, None] != ancestors[:, None]).sum(axis=0))


def hard_scores(rows, size, strength):
    rng = rng_for(rows, size)
    scores = rng.normal(size=(rows, size)) * rng.choice([0, 0.1, 1, 3, 30, strength], (rows, 1))
    scores[::3] = scores[::3].round()
    return scores


@pytest.mark.parametrize("name", MATRICES)
@pytest.mark.parametrize("entropy", ENTROPIES)
@pytest.mark.parametrize("strength", [1e-3, 1, 30, 100])
@pytest.mark.parametrize(("backend", "rows"), [("numpy-kernel", 3000), ("numpy", 60)])
@pytest.mark.pairwise
def test_the_gap_closes_on_an_independent_support(name, entropy, strength, backend, rows):
    task = tasks.CostMatrix(MATRICES[name])
    scores = hard_scores(rows, task.size, strength)
    decisions, weights = Runner(backend, task, strength, entropy).mixture(scores)
    # The gap is worked out here from the mixture alone.
    columns = (task.costs - task.costs.min()).T[decisions] / task.spread()
    average = np.einsum("rm,rmk->rk", weights, columns)
    mean = ConvFY(None, 0, entropy, kernels=False).predict_proba(scores + strength * average)
    best = (mean @ (task.costs - task.costs.min())).min(axis=1) / task.spread()
    assert ((mean * average).sum(axis=1) - best).max() <= 1e-9
    edges = (columns - columns[:, :1]) * (weights > 0)[..., None]
    assert_array_equal(np.linalg.matrix_rank(edges), (weights > 0).sum(axis=1) - 1)


@pytest.mark.parametrize("name", ["zero-one", "top-3"])
def test_no_zigzag_between_kinks_at_a_huge_strength(name):
    task = tasks.CostMatrix(MATRICES[name])
    scores = (3 * rng_for(name).normal(size=(20000, task.size))).round()
    assert ConvFY(task, 1e4, "squared").solve(scores).gap.max() < 1e-8


@pytest.mark.parametrize("backend", ["numpy-kernel", "numpy", "jax"])
def test_a_support_larger_than_the_first_slots(backend):
    scores = rng_for().normal(size=(5, 40)) * [[0], [0.01], [0.1], [1], [10]]
    general, closed = Runner(backend, tasks.CostMatrix(1 - np.eye(40)), 3), ConvFY(None, 3)
    assert_allclose(general.solve(scores).mean, closed.solve(scores).mean, atol=1e-10)
    assert_array_equal(general.predict(scores), closed.predict(scores))


@pytest.mark.parametrize("name", ["random", "ties", "eight-decades"])
@pytest.mark.parametrize("entropy", ENTROPIES)
@pytest.mark.full(when=lambda case: (case.name, case.entropy) != ("eight-decades", "squared"))
def test_jax_solves_in_float32_where_it_has_no_float64(name, entropy):
    task = tasks.CostMatrix(MATRICES[name])
    scores = hard_scores(300, task.size, 4).astype(np.float32)
    with jax.enable_x64(False):
        mean = Runner("jax", task, 4, entropy).predict_proba(scores)
    assert_allclose(mean, ConvFY(task, 4, entropy).predict_proba(scores), atol=1e-3)


@pytest.mark.parametrize("backend", ["numpy-kernel", "numpy", "torch", "jax"])
def test_a_row_that_does_not_converge_is_reported(backend, monkeypatch):
    monkeypatch.setattr(limits, "max_steps", lambda slots: 3)
    loss = Runner(backend, tasks.CostMatrix(MATRICES["ordinal"]), 7.125)
    scores = np.array([np.zeros(12), 100 * np.eye(12)[0]])
    scores[0, ::11] = 2
    if backend == "jax":
        assert_array_equal(np.isnan(loss(scores, [0, 0])), [True, False])
        assert_array_equal(loss.predict(scores), [tasks.NO_DECISION, 0])
        assert np.isnan(loss.solve(scores).gap[0])
    else:
        with pytest.raises(ConvergenceError, match=r"1 row.*strength=7.125"):
            loss(scores, [0, 0])


def test_dominated_decisions_match_brute_force():
    rng = rng_for("dominance")
    for classes, values in itertools.product([2, 3, 5, 40], [2, 3, 50]):
        costs = rng.integers(values, size=(classes, 30)).astype(float)
        costs = np.c_[costs, costs[:, :9] + (rng.random((classes, 9)) < 0.05)]
        expected = [
            t
            for t, column in enumerate(costs.T)
            if not any(
                (other <= column).all() and (u < t or (other < column).any())
                for u, other in enumerate(costs.T)
            )
        ]
        assert undominated(costs).tolist() == expected


def test_forbidding_a_decision_with_a_huge_cost_changes_nothing():
    costs = np.array([[0.0, 1], [5, 0], [2, 1]])
    scores, labels = hard_scores(50, 3, 1), np.arange(50) % 3
    plain, padded = (ConvFY(tasks.CostMatrix(c)) for c in (costs, np.c_[np.full(3, 1e300), costs]))
    assert_array_equal(padded(scores, labels), plain(scores, labels))
    assert_array_equal(padded.predict(scores), plain.predict(scores) + 1)


@pytest.mark.parametrize("name", MATRICES)
@pytest.mark.parametrize("entropy", ENTROPIES)
@pytest.mark.parametrize("strength", [1e-3, 1, 30])
@pytest.mark.pairwise
def test_float32_scores_get_the_float64_mean_to_their_precision(name, entropy, strength):
    task = tasks.CostMatrix(MATRICES[name])
    scores, loss = (
        hard_scores(2000, task.size, strength).astype(np.float32),
        ConvFY(task, strength, entropy),
    )
    labels = np.zeros(len(scores), int)
    exact = loss.grad(scores.astype(float), labels)
    assert_allclose(loss.grad(scores, labels), exact, atol=2e-5 * (1 + strength))


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-6), (np.float64, 1e-9)])
@pytest.mark.full(when=lambda case: case.dtype is np.float64)
def test_a_tree_at_scores_near_0_closes_the_gap_with_hundreds_of_decisions(dtype, tolerance):
    task = tree(512, 8)
    scores = (rng_for().normal(size=(4, 512)) * [[0], [1e-4], [1e-3], [1e-2]]).astype(dtype)
    decisions, weights = ConvFY(task).mixture(scores.astype(float))
    assert (weights > 0).sum(axis=1)[:3].min() > 200
    average = np.einsum("rm,rmk->rk", weights, task.costs.T[decisions]) / task.spread()
    mean = softmax(scores + average, axis=1)
    assert (
        (mean * average).sum(axis=1) - (mean @ task.costs).min(axis=1) / task.spread()
    ).max() < 1e-9
    assert_allclose(ConvFY(task).grad(scores, [0] * 4), mean - np.eye(512)[0], atol=tolerance)


@pytest.mark.parametrize("size", [601, 606])
@pytest.mark.full(when=lambda case: case.size == 606)
def test_a_tree_with_one_small_branch_takes_few_steps(size, monkeypatch):
    monkeypatch.setattr("convfy._solvers.active_set.large_supports._MAX_GAPS", 25)
    monkeypatch.setattr(GeneralSolver, "search", lambda *_: pytest.fail("the steps did not settle"))
    task = tree(size, 10)
    assert ConvFY(task).solve(0.003 * rng_for().normal(size=(4, size))).gap.max() < 1e-9
