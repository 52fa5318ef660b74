"""The README's picture: each of the two routes, on a case in which it pays."""

import numpy as np
from sklearn.linear_model import LogisticRegression

from convfy._demo import held_out_costs
from convfy.plots._canvas import panels
from convfy.sklearn import DecisionClassifier
from convfy.tasks import CostMatrix, ZeroOne

WRONG_SHARES, SEEDS = (0, 0.1, 0.2, 0.3, 0.4), range(5)


def overview():
    figure, (left, right) = panels(2)
    figure.set_size_inches(9, 3.2)
    _boundaries(left)
    _wrong_labels(right)
    return figure


def _boundaries(axes):
    rng = np.random.default_rng(0)
    y = (rng.random(1200) < 0.05).astype(int)
    X = rng.normal(size=(len(y), 2)) + y[:, None] * [2.0, 0.8]
    axes.scatter(*X[y == 0].T, s=5, color="0.7", label="honest")
    axes.scatter(*X[y == 1].T, s=14, color="C3", marker="x", label="fraud")
    costs = CostMatrix([[0, 1], [20, 0]])
    models = {
        "most likely class": (LogisticRegression(), "C1"),
        "lowest cost": (DecisionClassifier(LogisticRegression(), costs), "C0"),
    }
    grid = np.stack(np.meshgrid(np.linspace(-3, 9, 900), np.linspace(-3, 3.5, 600)), axis=-1)
    for name, (model, colour) in models.items():
        flagged = model.fit(X, y).predict(grid.reshape(-1, 2)).reshape(grid.shape[:2])
        axes.contour(grid[..., 0], grid[..., 1], flagged, [0.5], colors=colour)
        axes.plot([], [], color=colour, label=name)
    axes.set(xticks=[], yticks=[], xlim=(-3, 9), ylim=(-3, 3.5), title="Decide better")
    axes.set_xlabel("a missed fraud costs as much as 20 false alarms")
    axes.legend(loc="upper right", frameon=False, fontsize=9)


def _wrong_labels(axes):
    costs = [[held_out_costs(ZeroOne(), share, seed) for seed in SEEDS] for share in WRONG_SHARES]
    usual, _, trained = 100 * np.mean(costs, axis=(1, 3)).T
    percent = 100 * np.array(WRONG_SHARES)
    axes.plot(percent, usual, "o-", color="C1", label="cross-entropy")
    axes.plot(percent, trained, "o-", color="C0", label="convfy's loss")
    axes.set(title="Train with the loss", ylabel="test errors on digits, %", ylim=(0, None))
    axes.set(xticks=percent, xlabel="training labels that name the next digit, %")
    axes.legend(frameon=False, fontsize=9)
