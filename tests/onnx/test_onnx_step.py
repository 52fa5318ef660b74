"""The solvers as ONNX graphs, against the same loss on NumPy arrays."""

from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
import pytest
from cases import CASES, draw_scores, rng_for
from numpy.testing import assert_allclose, assert_array_equal

from convfy import ConvFY, tasks
from convfy._arrays.onnx import graph
from convfy._arrays.onnx.array import Symbolic
from convfy._onnx_step import solve
from convfy.backends import namespace
from convfy.entropies import Shannon

SERVED = [name for name, case in CASES.items() if case.task._has_logits]


def exported(loss, *arrays):
    """Return the step's results on these arrays."""
    feed = dict(zip(("scores", "costs"), arrays, strict=False))
    with graph.recording("step") as recorder:
        inputs = [recorder.input(name, rows[:0]) for name, rows in feed.items()]
        outputs = solve(loss, ["decide", "probabilities"], *map(Symbolic, inputs))
        model = onnx.helper.make_model_gen_version(
            graph.write_graph(inputs, [it.value for it in outputs])[0],
            opset_imports=[onnx.helper.make_opsetid("", graph.OPSETS[""])],
        )
    onnx.checker.check_model(model, full_check=True)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)


def assert_agrees(loss, scores, *costs, tolerance=1e-7):
    decisions, probabilities = exported(loss, scores, *costs)
    options = dict(zip(["costs"], costs, strict=False))
    assert_array_equal(decisions, loss.predict(scores, **options))
    assert_allclose(probabilities, loss.predict_proba(scores, **options), atol=tolerance)
    assert probabilities.dtype == scores.dtype


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("entropy", ["shannon", "squared", "tsallis"])
@pytest.mark.parametrize("strength", [0, 1, 16])
@pytest.mark.parametrize("name", SERVED)
@pytest.mark.each_value
def test_the_graph_gives_what_numpy_does(name, strength, entropy, dtype):
    case = CASES[name]
    scores = draw_scores(rng_for(name), case.size, ties=False).astype(dtype)
    scores[1, 0], scores[2, 1], scores[3, 0] = -np.inf, np.nan, np.inf
    loss = ConvFY(case.task, strength, entropy, score_scale=1.5, kernels=False)
    assert_agrees(loss, scores, tolerance=1e-7 if dtype == np.float64 else 3e-5)


@pytest.mark.parametrize("back_off", [False, True])
def test_a_hierarchy_of_150_classes_at_strength_16(back_off):
    paths = [[f"domain {it // 15}", f"topic {it // 5}", it] for it in range(150)]
    scores = np.random.default_rng(0).normal(size=(100, 150)) * 3
    assert_agrees(ConvFY(tasks.Hierarchy(paths, back_off), 16), scores)


@pytest.mark.parametrize("rows", [0, 1, 7, 8, 30])
def test_any_number_of_rows_is_solved_in_blocks(rows, monkeypatch):
    monkeypatch.setattr("convfy._onnx_step.rows_at_once", lambda *_: 7)
    rng = np.random.default_rng(rows)
    assert_agrees(ConvFY(tasks.CostMatrix(rng.random((40, 30))), 16), rng.normal(size=(rows, 40)))


def test_costs_per_row_and_those_that_are_not_finite():
    rng = np.random.default_rng(0)
    scores, costs = rng.normal(size=(50, 3)), rng.random((50, 3, 4))
    assert_agrees(ConvFY(strength=4), scores, costs)
    costs[0, 1, 2], costs[1, 0, 0] = np.nan, np.inf
    decisions, probabilities = exported(ConvFY(strength=4), scores, costs)
    assert np.flatnonzero(decisions == tasks.NO_DECISION).tolist() == [0, 1]
    assert np.isnan(probabilities[:2]).all()


@pytest.mark.parametrize("name", ["matrix-wide", "hierarchy"])
def test_a_row_that_does_not_converge_is_nan(name, monkeypatch):
    loss = ConvFY(CASES[name].task, 3)
    scores = draw_scores(rng_for(name), CASES[name].size, ties=False)
    scores[0, 0] = 100
    expected = loss.predict_proba(scores)
    monkeypatch.setattr("convfy._solvers.limits.max_steps", lambda slots: 1)
    monkeypatch.setattr("convfy._solvers.tree_interior_point._MAX_STEPS", 9)
    decisions, probabilities = exported(loss, scores)
    has_failed = decisions == tasks.NO_DECISION
    assert 0 < has_failed.sum() < len(scores)
    assert np.isnan(probabilities[has_failed]).all()
    assert_allclose(probabilities[~has_failed], expected[~has_failed], atol=1e-7)


def test_what_cannot_be_recorded_is_refused_by_name():
    @dataclass(frozen=True)
    class Unusual(Shannon):
        def normalize(self, scores):
            return super().normalize(namespace(scores).tanh(scores))

    with pytest.raises(NotImplementedError, match="function tanh cannot be exported"):
        exported(ConvFY(entropy=Unusual()), np.zeros((1, 3)))
    with pytest.raises(NotImplementedError, match="NDCG cannot be exported"):
        exported(ConvFY(tasks.NDCG(2)), np.zeros((1, 3)))
