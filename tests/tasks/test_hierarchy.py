"""`Hierarchy` against its dense matrix, at users' sizes, and in the estimators."""

import itertools
import math
import pickle

import jax
import numpy as np
import pandas as pd
import pytest
import torch
from cases import Runner, distances, kernels_only, spine_paths, uneven_paths
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import make_blobs

from convfy import ConvFY, lightgbm
from convfy.sklearn import ConvFYClassifier, task_scorer
from convfy.tasks import CostMatrix, Hierarchy

PETS = [["dog", "pug"], ["dog", "collie"], ["cat", "manx"], ["cat", "persian"], ["fish"]]


def even(*branches):
    ends = itertools.product(*map(range, branches))
    return [[str(end[: depth + 1]) for depth in range(len(end))] for end in ends]


def uneven(size, most_children, seed=0):
    rng, names = np.random.default_rng(seed), itertools.count()

    def grow(path, size):
        if size == 1:
            return [path]
        count = min(size, rng.integers(1 if len(path) < 4 else 2, most_children + 1))
        sizes = 1 + rng.multinomial(size - count, rng.dirichlet(np.full(count, 0.7)))
        return [end for it in sizes for end in grow([*path, next(names)], it)]

    return grow([], size)


def node_paths(task):
    starts = {path[end - 1]: path[:end] for path in task.paths for end in range(1, len(path) + 1)}
    return [starts.get(name, ()) for name in task.nodes]


def scores_at_many_scales(size, rows=40):
    scores = (
        np.random.default_rng(0).normal(size=(rows, size)) * np.geomspace(0.01, 40, rows)[:, None]
    )
    scores[0], scores[-5::2, ::2] = 0, -math.inf
    return scores


TREES = {
    "even": even(4, 3, 4),
    "binary": even(*[2] * 5),
    "two": [["a", "b"], ["c"]],
    "uneven": uneven(60, 5),
    "deep": uneven(25, 2),
    "ancestors": [list(it) for it in ("ta", "tab", "tabc", "tade", "tfg")],
}


@pytest.mark.parametrize("name", TREES)
@pytest.mark.parametrize("back_off", [False, True])
@pytest.mark.parametrize("strength", [1e-3, 1, 16, 400])
@pytest.mark.pairwise
def test_it_equals_its_dense_matrix(name, back_off, strength):
    task = Hierarchy(TREES[name], back_off)
    paths, scores = node_paths(task), scores_at_many_scales(task.size)
    dense = CostMatrix(distances(task.paths, paths if back_off else task.paths))
    expected, labels = ConvFY(dense, strength).solve(scores), np.ones(len(scores), int)
    for kernels, dtype in [(False, np.float64), (True, np.float64), (True, np.float32)]:
        loss, tolerance = (
            ConvFY(task, strength, kernels=kernels),
            1e-8 if dtype is np.float64 else 2e-5,
        )
        values, grads = loss.value_and_grad(scores.astype(dtype), labels)
        assert_allclose(
            values, ConvFY(dense, strength)(scores, labels), tolerance, tolerance * (1 + strength)
        )
        assert_allclose(grads + np.eye(task.size)[labels], expected.mean, atol=tolerance)
        risks = [
            dense.risk(it, expected.mean)
            for it in (loss.predict(scores.astype(dtype)), expected.decision)
        ]
        assert_allclose(*risks, atol=5 * tolerance)


@pytest.mark.parametrize("paths", [even(10, 10, 100), uneven(5000, 12)], ids=["even", "uneven"])
@pytest.mark.parametrize("backend", ["numpy-kernel", "torch"])
@pytest.mark.parametrize("back_off", [False, True])
@pytest.mark.pairwise
def test_thousands_of_classes_close_their_gap(paths, backend, back_off):
    task, scores = Hierarchy(paths, back_off), scores_at_many_scales(len(paths), 10)
    solution = Runner(backend, task, 4).solve(scores)
    assert solution.gap.max() < 1e-10
    with kernels_only():
        probabilities = ConvFY(task, 4).predict_proba(scores.astype(np.float32))
        decisions = ConvFY(task, 4).predict(scores.astype(np.float32))
    assert_allclose(probabilities, solution.mean, atol=1.2e-5)
    assert_array_equal(task.decide(probabilities)[:5], decisions[:5])


def risk_above_the_least(task, scores, strength, entropy="shannon"):
    """Certify `mixture` by the dense matrix: return its duality gap, and the mean that it gives."""
    decisions, weights = ConvFY(task, strength, entropy).mixture(scores)
    table = task.loss_encoding(np.arange(task.size), task.size)
    columns = np.stack([share @ table[it] for it, share in zip(decisions, weights, strict=True)])
    mean = ConvFY(None, 0, entropy).predict_proba(scores + strength / task.spread() * columns)
    return (mean * columns).sum(axis=1) - (mean @ table).min(axis=1), mean


HARD_TREES = {
    "spine": lambda: spine_paths(4000, 20),
    "deepest": lambda: spine_paths(320, 64),
    "uneven": lambda: uneven_paths(2000, np.random.default_rng(0)),
}


def rows_of_each_scale(size):
    scales = np.array([0, 0.02, 0.3, 2, 2, 6, 20, 200])[:, None]
    return (np.random.default_rng(0).normal(size=(8, size)) * scales).astype(np.float32)


@pytest.mark.parametrize("name", HARD_TREES)
@pytest.mark.full(when=lambda case: case.name == "deepest")
def test_deep_and_uneven_trees_converge_at_every_strength(name):
    task = Hierarchy(HARD_TREES[name]())
    scores = rows_of_each_scale(task.size)
    for strength in (4, 16, 64) if name != "spine" else (16,):
        gaps, mean = risk_above_the_least(task, scores.astype(float), strength)
        assert gaps.max() < 1e-9
        assert_allclose(ConvFY(task, strength).predict_proba(scores), mean, atol=2e-5)


def test_a_deep_tree_converges_under_jit_in_float32():
    task = Hierarchy(HARD_TREES["spine"]())
    scores = rows_of_each_scale(task.size)
    with jax.enable_x64(False):
        solve = jax.jit(lambda strength: ConvFY(task, strength).solve(jax.numpy.array(scores)).mean)
        for strength in (1.0, 16.0, 64.0):
            expected = ConvFY(task, strength).solve(scores).mean
            assert_allclose(solve(strength), expected, atol=4e-6 * (1 + strength))


@pytest.mark.parametrize("entropy", ["squared", "tsallis"])
def test_a_sparse_entropy_is_solved_on_the_tree(entropy):
    task = Hierarchy(even(10, 200))
    scores = rows_of_each_scale(task.size)[:4].astype(float)
    gaps, mean = risk_above_the_least(task, scores, 4, entropy)
    assert gaps.max() < 1e-9
    probabilities = ConvFY(task, 4, entropy).predict_proba(scores)
    assert_allclose(probabilities, mean, atol=1e-8)
    assert_array_equal(task.decide(probabilities), ConvFY(task, 4, entropy).predict(scores))


@pytest.mark.parametrize("back_off", [False, True])
@pytest.mark.full(when=lambda case: case.back_off)
def test_the_probabilities_of_200_000_classes_sum_to_1(back_off):
    task = Hierarchy([[f"group {it // 400}", it] for it in range(200_000)], back_off)
    scores = np.zeros((2, task.size), np.float32)
    scores[1, 0] = 0.7
    assert_allclose(ConvFY(task).predict_proba(scores).sum(axis=1, dtype=float), 1, atol=1e-5)


def test_probabilities_are_the_same_with_a_gradient():
    # At this strength some classes are too unlikely for a search to tell their weights apart.
    task = Hierarchy(uneven_paths(30, np.random.default_rng(0), 2))
    scores = 3 * torch.randn(300, 30, generator=torch.Generator().manual_seed(0))
    loss = ConvFY(task, 64)
    assert torch.equal(loss.predict_proba(scores), loss.predict_proba(scores.requires_grad_()))


def test_a_row_does_not_depend_on_its_batch():
    task = Hierarchy(HARD_TREES["uneven"]())
    scores = 4 * np.random.default_rng(0).standard_normal((32, task.size), np.float32)
    alone = [ConvFY(task, 16).grad(row, 0) for row in scores]
    assert_array_equal(ConvFY(task, 16).grad(scores, np.zeros(32, int)), alone)


@pytest.mark.full
def test_jax_solves_a_thousand_tied_classes():
    task, scores = Hierarchy(even(10, 100)), scores_at_many_scales(1000, 10).astype(np.float32)
    found = Runner("jax-autodiff", task).value_and_grad(scores, np.ones(10, int))
    for one, other in zip(
        found, ConvFY(task).value_and_grad(scores, np.ones(10, int)), strict=True
    ):
        assert_allclose(one, other, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", TREES)
def test_each_nodes_probability(name):
    task = Hierarchy(TREES[name])
    mean = np.random.default_rng(0).dirichlet(np.ones(task.size), (2, 3))
    is_below = [[path[: len(it)] == it for it in node_paths(task)] for path in task.paths]
    assert_allclose(task.node_probabilities(mean), mean @ is_below)


def test_names_come_back_and_are_saved(tmp_path):
    centres = [[0, 0], [0, 0.1], [6, 0], [6, 3], [0, 9]]
    X, y = make_blobs(500, centers=centres, cluster_std=1.5, random_state=0)
    task = Hierarchy(PETS, back_off=True)
    names = np.array(task.class_names)[y]
    model = ConvFYClassifier(task).fit(X, names)
    assert model.predict([[1.5, 0], [7, 5], [0, 12]]).tolist() == ["dog", "persian", "fish"]
    paths = dict(zip(task.nodes, node_paths(task), strict=True))
    edges = [
        distances([paths[a]], [paths[b]]) for a, b in zip(names, model.predict(X), strict=True)
    ]
    assert (
        model.score(X, names)
        == task_scorer(task)(model, X, names)
        == pytest.approx(-np.mean(edges))
    )
    numbered = Hierarchy([[*path[:-1], place] for place, path in enumerate(PETS)], back_off=True)
    assert ConvFYClassifier(numbered).fit(X, y).predict([[1.5, 0], [0, 12]]).tolist() == ["dog", 4]
    with pytest.raises(ValueError, match="the label 0 is no node"):
        ConvFYClassifier(task).fit(X, y)
    table = pd.DataFrame(model.predict_proba(X), columns=model.classes_)
    assert_allclose(
        task.node_probabilities(table)[:, task.nodes.index("dog")], table.pug + table.collie
    )
    trees = lightgbm.BoostedClassifier(task, n_estimators=10).fit(X, names)
    trees.save_model(tmp_path / "model")
    assert_array_equal(trees.load_model(tmp_path / "model").predict(X), trees.predict(X))
    assert pickle.loads(pickle.dumps(task)) == Hierarchy({it[-1]: it for it in PETS}, True)


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        ([["a", "x"], ["a", "x", ""]], r"\['a', 'x'\] 2 times"),
        ([["a", "x"], ["b", "x"], ["a > x"]], "'a > x' appears 2 times"),
        ([["a", None, "x"], ["b"]], "missing name"),
        ([["a", "x"], [pd.NA, "y"]], "missing name"),
        ([["a"], []], "1 to 64 names"),
        ([["a"], range(65)], "1 to 64 names"),
        ([["a"]], "at least 2"),
        ({"pug": ["dog"], "cat": ["cat"]}, "must end with"),
        (["dog/pug", "cat"], "list of names"),
    ],
)
def test_bad_paths_are_refused_by_name(paths, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Hierarchy(paths)
