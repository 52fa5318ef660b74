"""Heads that torch trains. Every method gets up to twelve runs, a best checkpoint and a blend."""

import copy
from functools import partial
from typing import Any, NamedTuple

import lightgbm
import numpy as np
import torch

from benchmarks.study.heads import rivals
from benchmarks.study.heads.cells import AT_0, CONVFY, SMOOTHED
from convfy import ConvFY, tasks
from convfy._problem import scale_at
from convfy.blending import blend_weights
from convfy.torch import ConvFYLoss

HIDDEN, BATCH, QUERIES, STEPS = 128, 128, 16, 500
CHECKPOINTS = set(np.geomspace(20, STEPS, 9).round().astype(int))
LADDER = 0, 4, 16, 64
# A method with settings tries each at the first rates. One without gets the finer grid.
RATES, MANY_RATES = np.array([0.003, 0.007, 0.016]), np.geomspace(0.001, 0.05, 9)
_LINEAR_RATE = 5  # a linear head has no second layer to multiply its steps


class Head(torch.nn.Module):
    """Scores for a row, or one score for each item of a list. Several towers share nothing."""

    def __init__(self, features, widths, is_linear):
        super().__init__()
        Linear, ReLU = torch.nn.Linear, torch.nn.ReLU
        self.towers = torch.nn.ModuleList(
            Linear(features, width)
            if is_linear
            else torch.nn.Sequential(Linear(features, HIDDEN), ReLU(), Linear(HIDDEN, width))
            for width in widths
        )

    def forward(self, X):
        if X.ndim == 2:
            return torch.cat([tower(X) for tower in self.towers], 1)
        is_item = ~X[..., 0].isnan()
        return torch.full(is_item.shape, -1e4).masked_scatter(is_item, self.towers[0](X[is_item]))


class Run(NamedTuple):
    losses: np.ndarray
    """The task's, on the validation rows."""
    test_scores: np.ndarray
    """After any scale."""
    strength: float


class Trainer(NamedTuple):
    split: Any
    is_linear: bool
    seed: int

    def run(self, criterion, decide, rate, strength=0, widths=None):
        """Train with AdamW and a cosine schedule, and keep the best checkpoint."""
        split, (train, held_out) = self.split, self.split.fold
        X, y, is_list = torch.tensor(split.X), torch.tensor(split.y), split.X.ndim == 3
        torch.manual_seed(self.seed)
        head = Head(X.shape[-1], widths or [1 if is_list else split.size], self.is_linear)
        rate *= _LINEAR_RATE if self.is_linear else 1
        optimizer = torch.optim.AdamW(head.parameters(), rate, weight_decay=0.03, fused=True)
        batches = torch.tensor(train)[
            torch.randint(len(train), (STEPS, QUERIES if is_list else BATCH))
        ]
        best = np.array([np.inf]), None
        for step, rows in enumerate(batches):
            optimizer.param_groups[0]["lr"] = rate * (1 + np.cos(np.pi * step / STEPS)) / 2
            optimizer.zero_grad()
            criterion(head(X[rows]), y[rows]).backward()
            optimizer.step()
            if step + 1 in CHECKPOINTS:
                losses = split.losses(decide(head(X[held_out]).detach().numpy()), split.y[held_out])
                best = (losses, copy.deepcopy(head)) if losses.mean() <= best[0].mean() else best
        scores = best[1](torch.tensor(split.X_test)).detach().numpy()
        return Run(best[0], scale_at(strength, "auto") * scores, strength)

    def ladder(self, **options):
        """Climb the strengths while validation improves."""
        runs = []
        for strength in LADDER:
            criterion, loss = (
                it(self.split.task, strength=strength, score_scale="auto")
                for it in (partial(ConvFYLoss, **options), ConvFY)
            )
            rung = [self.run(criterion, loss.predict, it, strength) for it in RATES]
            improves = not runs or _least(rung) < _least(runs)
            runs += rung
            if not improves:
                break
        return runs

    def plain(self, criterion, decide, **options):
        return [self.run(criterion, decide, rate, **options) for rate in MANY_RATES]

    def with_settings(self, name, criterion, decide):
        criteria = (partial(criterion, it) for it in rivals.SETTINGS[name])
        return [self.run(it, decide, rate) for it in criteria for rate in RATES]


def _least(runs):
    return min(run.losses.mean() for run in runs)


def blended(runs, decide=None, task=None):
    """Return the test decisions of the runs' blend, and its strength."""
    weights = blend_weights([run.losses for run in runs])
    scores = np.tensordot(weights, [run.test_scores for run in runs], 1)
    strength = float(weights @ [run.strength for run in runs])
    return (decide or ConvFY(task, strength).predict)(scores), strength


def fit_heads(split, seed, is_linear):
    """Yield each method's name, its decisions for the test rows, and its strength."""
    trainer, task = Trainer(split, is_linear, seed), split.task
    bayes = ConvFY(task, 0).predict
    yield AT_0, *blended(trainer.plain(ConvFYLoss(task, strength=0), bayes), bayes)
    yield CONVFY, *blended(trainer.ladder(), task=task)
    if isinstance(task, tasks.NDCG):
        yield rivals.LISTWISE, *blended(trainer.plain(rivals.listwise, bayes), bayes)
        yield rivals.LAMBDAMART, *blended(list(_lambdamart(split, seed, bayes)), bayes)
    elif isinstance(task, tasks.Defer):
        name, top = rivals.SOFTMAX_DEFERRAL, partial(np.argmax, axis=1)
        yield name, *blended(trainer.with_settings(name, rivals.softmax_deferral, top), top)
        runs = trainer.plain(rivals.confidences, bayes, widths=[split.size - 1, 1])
        yield rivals.CONFIDENCES, *blended(runs, bayes)
    else:
        for name, criterion in [
            (rivals.SMOOTHING, rivals.smoothing),
            (rivals.GENERALISED, rivals.generalised),
        ]:
            yield name, *blended(trainer.with_settings(name, criterion, bayes), bayes)
        sparse = ConvFYLoss(task, strength=0, entropy="squared"), ConvFY(task, 0, "squared").predict
        yield rivals.SPARSEMAX, *blended(trainer.plain(*sparse), sparse[1])
    if isinstance(task, tasks.ZeroOne):  # smoothing moves the best decision of any other task
        yield SMOOTHED, *blended(trainer.ladder(label_smoothing=0.1), task=task)


def _lambdamart(split, seed, decide):
    def flat(rows):
        is_item = ~np.isnan(split.X[rows, :, 0])
        return split.X[rows][is_item], np.log2(split.y[rows][is_item] + 1).round(), is_item.sum(1)

    def scores(booster, X):
        is_item, result = ~np.isnan(X[..., 0]), np.full(X.shape[:2], -1e4)
        result[is_item] = booster.predict(X[is_item])
        return result

    train, held_out = (lightgbm.Dataset(X, y, group=n) for X, y, n in map(flat, split.fold))
    fixed = {"objective": "lambdarank", "eval_at": split.task.k, "seed": seed, "verbosity": -1}
    fixed |= {"num_threads": 1, "early_stopping_round": 30, "learning_rate": 0.05}
    for leaves in (4, 12, 31):
        for columns in (0.1, 0.3, 1.0):
            settings = fixed | {"num_leaves": leaves, "feature_fraction": columns}
            booster, rows = lightgbm.train(settings, train, 300, [held_out]), split.fold[1]
            losses = split.losses(decide(scores(booster, split.X[rows])), split.y[rows])
            yield Run(losses, scores(booster, split.X_test), 0)
