"""A batch that is spread over two devices gives NumPy's results, and stays where it is."""

import re

import jax
import numpy as np
import pytest
from cases import CASES, rng_for
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal

from convfy import ConvFY, tasks
from convfy.jax import conv_fy_loss

ROWS = PartitionSpec("rows")
MOVES = re.compile(r"all-gather|all-to-all|collective-permute")


def run_sharded(kind, function, *arrays):
    axis_type = AxisType.Auto if kind == "automatic" else AxisType.Explicit
    mesh = jax.make_mesh((2,), ("rows",), axis_types=(axis_type,), devices=jax.devices("cpu"))
    arrays = jax.device_put(arrays, NamedSharding(mesh, ROWS))
    if kind == "shard_map":
        function = jax.shard_map(function, mesh=mesh, in_specs=ROWS, out_specs=ROWS)
    compiled = jax.jit(function).lower(*arrays).compile()
    assert not MOVES.findall(compiled.as_text())
    results = compiled(*arrays)
    assert all(result.sharding.spec[0] == "rows" for result in results)
    return results


def assert_sharding_changes_nothing(kind, task, scores, labels):
    loss, size = ConvFY(task, 2), scores.shape[-1]

    def step(scores, labels):
        grads = jax.grad(lambda it: conv_fy_loss(it, labels, task, strength=2).sum())(scores)
        decisions = task.decide(loss.predict_proba(scores))
        sizes = (size,) if isinstance(task, tasks.SingleLabelTask) else ()
        return grads, decisions, task.loss(decisions, labels, *sizes)

    grads, decisions, costs = run_sharded(kind, step, scores, labels)
    assert_allclose(grads, loss.grad(scores, labels), atol=1e-9)
    assert_array_equal(decisions, loss.predict(scores))
    assert np.isfinite(costs).all()


NAMES = ["zero-one", "reject-0.78", "top-3", "ordinal-squared", "hamming", "ndcg", "f1", "defer"]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("kind", ["explicit", "shard_map"])
@pytest.mark.full(when=lambda case: case.name in ("f1", "defer", "ndcg"))
@pytest.mark.each_value
def test_each_task(name, kind):
    case, rng = CASES[name], rng_for(name)
    scores, labels = rng.normal(size=(8, 3, case.size)), rng.choice(case.labels, (8, 3))
    assert_sharding_changes_nothing(kind, case.task, scores, labels)


@pytest.mark.parametrize("kind", ["explicit", "automatic", "shard_map"])
@pytest.mark.full
def test_a_batch_of_1024_with_a_matrix_of_100_classes(kind):
    rng = rng_for("sharded matrix")
    task, scores = tasks.CostMatrix(rng.random((100, 100))), rng.normal(size=(1024, 100))
    assert_sharding_changes_nothing(kind, task, scores, rng.integers(100, size=1024))


@pytest.mark.parametrize("kind", ["explicit", "shard_map"])
@pytest.mark.full(when=lambda case: case.kind == "explicit")
def test_probabilities_masks_and_costs_per_row(kind):
    rng = rng_for("sharded rows")
    arrays = rng.normal(size=(8, 3)), rng.dirichlet([1, 1, 1], 8), rng.random(8) < 0.7
    costs = rng.random((8, 3, 3)) + 1 - np.eye(3)

    def losses(scores, shares, where, costs):
        return (conv_fy_loss(scores, shares, where=where, costs=costs),)

    assert_allclose(run_sharded(kind, losses, *arrays, costs), losses(*arrays, costs), atol=1e-9)


@pytest.mark.parametrize("kind", ["explicit", "automatic"])
@pytest.mark.full(when=lambda case: case.kind == "automatic")
def test_a_small_matrix_in_parts(kind):
    rng = rng_for("sharded parts")
    task, scores = tasks.CostMatrix(rng.random((8, 8))), rng.normal(size=(200, 8))
    assert_sharding_changes_nothing(kind, task, scores, rng.integers(8, size=200))


def test_long_rows_of_top_k():
    rng = rng_for("sharded top-k")
    scores, labels = rng.normal(size=(8, 203)), rng.integers(203, size=8)
    assert_sharding_changes_nothing("automatic", tasks.TopK(5), scores, labels)
