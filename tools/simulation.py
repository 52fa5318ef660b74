"""Both regrets against the number of rows, where the class probabilities are known."""

import numpy as np
from scipy import sparse, special

from convfy.plots._canvas import panels
from convfy.sklearn import ConvFYClassifier

CLASSES, CELLS, FEATURES = 3, 30, 10
TEST_ROWS = 20_000


def table_world(rng):
    """A row falls in one of some cells, each with its own probabilities and free scores."""
    means = rng.dirichlet(np.full(CLASSES, 4.0), CELLS)

    def draw(rows):
        cells = rng.integers(CELLS, size=rows)
        return sparse.eye_array(CELLS, format="csr")[cells], means[cells]

    return draw


def softmax_world(rng):
    """Logistic regression is exactly right, so no linear model has convfy's best scores."""
    weights = rng.normal(size=(FEATURES, CLASSES)) / 2

    def draw(rows):
        X = rng.normal(size=(rows, FEATURES))
        return X, special.softmax(X @ weights, axis=1)

    return draw


def mean_regrets(world, sizes, repeats):
    """Return the mean regrets as [strength 0 or 1, size, target or surrogate]."""
    regrets = np.zeros((2, len(sizes), 2))
    for seed in range(repeats):
        rng = np.random.default_rng(seed)
        draw = world(rng)
        X_test, truth = draw(TEST_ROWS)
        for place, size in enumerate(sizes):
            X, means = draw(size)
            y = rng.multinomial(1, means).argmax(axis=1)
            for strength in (0, 1):
                model = ConvFYClassifier(strength=strength, tol=1e-6).fit(X, y)
                regret = model.loss_.regret(model.decision_function(X_test), truth)
                regrets[strength, place] += np.mean(regret[:2], axis=1) / repeats
    return regrets


def simulation(sizes=(100, 300, 1000, 3000, 10_000, 30_000, 100_000), repeats=20):
    figure, pair = panels(2, sharey=True)
    worlds = {"free scores for 30 cells": table_world, "a linear softmax truth": softmax_world}
    for axes, (title, world) in zip(pair, worlds.items(), strict=True):
        regrets = mean_regrets(world, sizes, repeats)
        for name, colour, (target, surrogate) in zip(
            ("cross-entropy", "convfy"), ("C1", "C0"), regrets.transpose(0, 2, 1), strict=True
        ):
            marker = {"markersize": 8 if colour == "C1" else 4}  # the two often coincide
            axes.loglog(sizes, target, "o-", color=colour, label=f"{name}, target", **marker)
            axes.loglog(sizes, surrogate, "--", color=colour, label=f"{name}, surrogate")
        axes.set(title=title, xlabel="training rows")
    pair[0].set_ylabel("mean regret")
    pair[0].legend(frameon=False)
    return figure
