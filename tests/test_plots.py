"""The figures show what they say."""

import numpy as np
import pytest
from cases import CASES
from numpy.testing import assert_allclose
from scipy import special

from convfy import ConvFY, plots, tasks


def lines(figure):
    return {line.get_label(): line.get_xydata().T for line in figure.axes[0].lines}


def test_the_entropies_are_shannons_and_the_scaled_bayes_risk():
    drawn = lines(plots.entropies(ConvFY(tasks.CostMatrix([[0, 1], [4, 0]]), strength=2)))
    chance, base = drawn["base entropy"]
    assert_allclose(base, special.entr(chance) + special.entr(1 - chance), atol=1e-12)
    assert_allclose(drawn["task entropy"][1], np.minimum(4 * chance, 1 - chance) / 2, atol=1e-12)
    assert_allclose(drawn["their sum"][1], base + drawn["task entropy"][1], atol=1e-12)


def test_the_band_covers_the_straight_part_of_the_binary_loss():
    figure = plots.binary_loss(ConvFY(strength=2))
    lead, values = lines(figure)["convfy, strength 2"]
    is_straight = np.abs(np.diff(values, 2)) < 1e-12
    (band,) = figure.axes[0].collections[0].get_paths()
    assert_allclose(lead[1:-1][is_straight][[0, -1]], [-2, 2], atol=0.03)
    assert_allclose(band.get_extents().intervalx, [-2, 2], atol=0.03)


def test_the_reject_region_has_the_area_that_geometry_gives():
    figure = plots.decision_regions(ConvFY(tasks.Reject(0.3)))
    means, scores = (np.asarray(axes.images[0].get_array()) for axes in figure.axes)
    _, counts = np.unique(means[means[..., 3] > 0], axis=0, return_counts=True)
    assert_allclose(np.sort(counts) / counts.sum(), [0.09, 0.09, 0.09, 0.73], atol=0.005)
    assert len(np.unique(scores[..., 3])) == 3  # outside, mixed and pure
    assert [text.get_text() for text in figure.legends[0].texts] == ["0", "1", "2", "reject"]


def test_named_regions_stay_in_view_at_a_high_strength():
    task = tasks.CostMatrix(np.c_[1 - np.eye(3), [0.2] * 3], list("abc"), [*"abc", "ask"])
    figure = plots.decision_regions(ConvFY(task, 4))
    assert [text.get_text() for text in figure.legends[0].texts] == ["a", "b", "c", "ask"]
    image = np.asarray(figure.axes[1].images[0].get_array())
    assert len(np.unique(image[image[..., 3] > 0.5], axis=0)) == 4


def test_a_set_of_classes_is_one_decision():
    texts = plots.decision_regions(ConvFY(tasks.TopK(2))).legends[0].texts
    assert [text.get_text() for text in texts] == ["0, 1", "0, 2", "1, 2"]


@pytest.mark.parametrize("name", ["zero-one", "reject-0.2", "matrix-wide", "ordinal-absolute"])
def test_regrets_stay_under_their_lines_and_follow_their_slopes(name):
    axes = plots.regret_bound(CASES[name].task, n_classes=CASES[name].size).axes[0]
    for points, line, slope in zip(axes.lines[::2], axes.lines[1::2], (0.5, 1), strict=True):
        (surrogate, target), ends = np.log(points.get_xydata().T), np.log(line.get_xydata().T)
        bound = np.polynomial.Polynomial.fit(*ends, 1)
        assert bound.deriv()(0) == pytest.approx(slope)
        assert (target <= bound(surrogate) + 1e-3).all()
        near = target < np.median(target)  # further out, the divergence bends the points away
        assert 1 / np.polyfit(target[near], surrogate[near], 1)[0] == pytest.approx(slope, abs=0.15)


def test_rejections_among_text_classes():
    predicted = [["a", "reject", "reject"], ["a", "a", "b"]]
    figure = plots.rejections_against_errors({"m": predicted}, list("abb"), reject_label="reject")
    assert_allclose(lines(figure)["m"], [[0, 2 / 3], [1 / 3, 0]])


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: plots.entropies(tasks.ZeroOne()), "must be a ConvFY"),
        (lambda: plots.binary_loss(ConvFY(CASES["matrix-wide"].task)), "for 2 classes"),
        (lambda: plots.regret_bound(tasks.Hamming()), "one class in each row"),
        (lambda: plots.regret_bound(strength=0), "above 0"),
        (lambda: plots.reliability({"m": [[0.5, 0.5]]}, [2]), r"labels\[0\] is 2"),
        (lambda: plots.rejections_against_errors({"m": [0]}, [0], reject_label=1), "shape"),
        (lambda: plots.rejections_against_errors({"m": [[0]]}, [0], reject_label=1), "no pred"),
        (lambda: plots.rejections_against_errors({"m": [["a", 2]]}, [0, 1], reject_label=2), "'a'"),
        (lambda: plots.reliability([[0.5, 0.5]], [0]), "must map names"),
    ],
)
def test_bad_arguments_are_named(draw, message):
    with pytest.raises((TypeError, ValueError), match=message):
        draw()
