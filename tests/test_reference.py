"""Agreement with values that were computed without this library."""

import json
from pathlib import Path

import cvxpy
import pytest
from cases import CASES, CLASS_CASES, ENTROPIES, Runner, rng_for
from numpy.testing import assert_allclose, assert_array_equal

from convfy import ConvFY, tasks

LINES = (Path(__file__).parent / "data" / "reference_cases.jsonl").read_text().splitlines()
ROWS = [json.loads(line) for line in LINES]


@pytest.mark.parametrize("backend", ["numpy-kernel", "numpy", "torch"])
@pytest.mark.parametrize("row", ROWS, ids=lambda row: "{task}-{entropy}-{strength}".format(**row))
def test_reference_case(row, backend):
    task = getattr(tasks, row["task"])(**row["args"])
    loss = Runner(backend, task, row["strength"], row["entropy"])
    value, grad = loss.value_and_grad(row["scores"], row["label"])
    assert task.spread(len(row["scores"])) == pytest.approx(row["spread"])
    assert_allclose(value, row["loss"], atol=1e-8, rtol=0)
    assert_allclose(grad, row["grad"], atol=1e-6, rtol=0)
    assert_allclose(loss.predict_proba(row["scores"]), row["mean"], atol=1e-6, rtol=0)
    if row["decision"] is not None:
        assert_array_equal(loss.predict(row["scores"]), row["decision"])


@pytest.mark.parametrize("entropy", ENTROPIES)
@pytest.mark.parametrize("name", CLASS_CASES)
def test_cvxpy_agrees(name, entropy):
    """cvxpy maximises over means, where convfy minimises over mixtures."""
    case, rng = CASES[name], rng_for(name, entropy)
    for strength in (0.5, 4):
        scores = rng.normal(size=case.size)
        mean = cvxpy.Variable(case.size, nonneg=True)
        base = cvxpy.sum(cvxpy.entr(mean)) if entropy == "shannon" else -cvxpy.sum_squares(mean) / 2
        bayes_risk = cvxpy.min(mean @ case.table) * strength / case.task.spread(case.size)
        goal = cvxpy.Maximize(scores @ mean + base + bayes_risk)
        value = cvxpy.Problem(goal, [cvxpy.sum(mean) == 1]).solve(cvxpy.CLARABEL)
        solution = ConvFY(case.task, strength, entropy).solve(scores)
        assert solution.conjugate == pytest.approx(value, abs=1e-6)
        assert_allclose(solution.mean, mean.value, atol=3e-4)
