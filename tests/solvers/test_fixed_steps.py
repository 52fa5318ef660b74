"""On a device whose values cannot be read, loops take a fixed number of steps to the same end."""

import pytest
from cases import CASES, draw_scores, rng_for
from numpy.testing import assert_allclose

from convfy import ConvFY
from convfy._arrays.backend import Backend


@pytest.mark.parametrize("name", ["reject-0.78", "ordinal-absolute", "ordinal-squared"])
@pytest.mark.parametrize("entropy", ["shannon", "squared", "tsallis"])
@pytest.mark.parametrize("strength", [1e-3, 1, 300])
def test_fixed_steps_agree_with_stopping_early(name, entropy, strength, monkeypatch):
    case = CASES[name]
    loss = ConvFY(case.task, strength, entropy, kernels=False)
    scores = draw_scores(rng_for(name), case.size) * max(1, strength / 10)
    early = loss.solve(scores)
    monkeypatch.setattr(Backend, "can_stop_early", lambda self, array: False)
    assert_allclose(loss.solve(scores).mean, early.mean, atol=1e-9)
