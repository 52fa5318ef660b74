"""A network with one hidden layer, tuned as `BoostedClassifierCV` tunes trees."""

import itertools

import numpy as np
import torch

from convfy import ConvFY
from convfy._estimators.training import TrainingLabels
from convfy.blending import blend_weights
from convfy.torch import ConvFYLoss

HIDDEN, BATCH, STEPS = 128, 256, 2000
GRID = [{"lr": lr, "weight_decay": decay} for lr in (0.01, 0.03) for decay in (0.03, 0.3)]
# Small tables overfit within a few dozen steps, so the early checkpoints are close together.
CHECKPOINTS = np.geomspace(5, STEPS, 24).round().astype(int)
# A run ends once it is past this step, and four times as long as at its best checkpoint.
MIN_STEPS = 200


class Network:
    """The average of some networks' scores, with the methods of convfy's estimators."""

    def __init__(self, loss, weighted_models):
        self.loss, self.weighted_models = loss, weighted_models

    def scores(self, X):
        with torch.no_grad():
            X = torch.tensor(X, dtype=torch.float32)
            return sum(weight * model(X) for weight, model in self.weighted_models).double().numpy()

    def predict(self, X, costs=None):
        return self.loss.predict(self.scores(X), costs=costs)

    def predict_proba(self, X, costs=None):
        mean = self.loss.predict_proba(self.scores(X), costs=costs)
        return getattr(self.loss.task, "label_marginals", np.asarray)(mean)


def tune_network(coding, train, folds, strength):
    """Return the blend of the grid's networks, and the best of them alone."""
    loss, targets = (
        ConvFY(coding.task, strength),
        TrainingLabels.read(coding, train.y, None, train.costs),
    )
    losses, lengths = zip(
        *(_validate(loss, train, targets, folds, seed) for seed in range(len(GRID))), strict=True
    )
    weights, models = blend_weights(losses), {}
    for seed in map(int, np.flatnonzero(weights)):
        *_, models[seed] = itertools.islice(_train(loss, train, coding.size, seed), lengths[seed])
    blend = Network(loss, [(weights[seed], model) for seed, model in models.items()])
    return blend, Network(loss, [(1, models[np.mean(losses, axis=1).argmin()])])


def _validate(loss, train, targets, folds, seed):
    """Return the held-out rows' losses at the best checkpoint, and how many checkpoints that is."""
    runs = [_train(loss, train.take(rows), targets.coding.size, seed) for rows, _ in folds]
    history = []
    for step, models in zip(CHECKPOINTS, zip(*runs, strict=True), strict=True):
        parts = [
            targets[rows].task_loss(loss, Network(loss, [(1, model)]).scores(train.X[rows]))
            for model, (_, rows) in zip(models, folds, strict=True)
        ]
        history.append(np.concatenate(parts))
        best = int(np.mean(history, axis=1).argmin())
        if step > max(MIN_STEPS, 4 * CHECKPOINTS[best]):
            break
    return history[best], best + 1


def _train(loss, rows, size, seed):
    """Yield the network at each checkpoint of AdamW with a cosine schedule."""
    torch.manual_seed(seed)
    generator, X = torch.Generator().manual_seed(seed), torch.tensor(rows.X, dtype=torch.float32)
    labels = torch.tensor(rows.y)
    costs = None if rows.costs is None else torch.tensor(rows.costs)
    model = torch.nn.Sequential(
        torch.nn.Linear(X.shape[1], HIDDEN), torch.nn.ReLU(), torch.nn.Linear(HIDDEN, size)
    )
    criterion = ConvFYLoss(loss.task, strength=loss.strength)
    optimizer = torch.optim.AdamW(model.parameters(), **GRID[seed], fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    for steps in np.diff(CHECKPOINTS, prepend=0):
        for batch in torch.randint(len(X), (steps, BATCH), generator=generator):
            optimizer.zero_grad()
            batch_costs = None if costs is None else costs[batch]
            criterion(model(X[batch]), labels[batch], batch_costs).backward()
            optimizer.step()
            schedule.step()
        yield model
