"""Fine-tuning the encoder's last layer through `attach`, with one set of settings for all."""

import copy
from functools import partial

import numpy as np
import torch
from torch.nn import functional as F

from benchmarks.study.embeddings import ENCODER
from benchmarks.study.encoders import batches, token_states, top_of
from benchmarks.study.heads import rivals
from benchmarks.study.heads.cells import AT_0, ATTACHED, SCALED
from convfy.transformers import attach

TRAINED_LAYERS, RATE, CHECKPOINTS = 1, 5e-4, 8
STEPS, THREE_EPOCHS = {"banking77": 1600, "noisy_agnews": 480}, 256
SCALES, SMOOTHING, POWER = (1, 4, 16), 0.1, 0.7


def steps_for(cell):
    return STEPS[cell.data] if cell.model == "fine-tuned" else THREE_EPOCHS


def fit_encoder(texts, steps, split, seed):
    """Yield each method's name, its decisions for the test rows, and its strength.

    `split` has row numbers of `texts` in place of features.
    """
    run = partial(_run, token_states(ENCODER, TRAINED_LAYERS, texts), steps, split, seed)
    by_scale = {1: run(strength=0)}
    yield AT_0, by_scale[1][1], 0
    by_scale |= {scale: run(strength=0, score_scale=scale) for scale in SCALES[1:]}
    scale = min(by_scale, key=lambda it: min(by_scale[it][0]))
    yield SCALED, by_scale[scale][1], 0
    for name, criterion in [
        (rivals.SMOOTHING, partial(rivals.smoothing, SMOOTHING)),
        (rivals.GENERALISED, partial(rivals.generalised, POWER)),
    ]:
        yield name, run(criterion, strength=0, score_scale=scale)[1], 0
    for name, strength in ATTACHED.items():
        yield name, run(strength=strength)[1], strength


def _run(states, steps, split, seed, criterion=F.cross_entropy, **settings):
    """Return each checkpoint's validation loss, and the best one's decisions for the test rows."""
    torch.manual_seed(seed)
    model = attach(top_of(ENCODER, TRAINED_LAYERS, split.size), split.task, **settings)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    (X, y), (train, held_out) = map(torch.tensor, (split.X, split.y)), map(torch.tensor, split.fold)
    history = []
    for step, places in enumerate(batches(len(train), states.lengths[X[train]], steps), 1):
        rows = train[places]
        optimizer.zero_grad()
        criterion(model.train()(**states.batch(X[rows])).logits, y[rows]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1, foreach=True)
        optimizer.step()
        schedule.step()
        if step % (steps // CHECKPOINTS) == 0:
            decisions = _decisions(model, states, X[held_out], split.task)
            history.append(split.losses(decisions, split.y[held_out]).mean())
            if history[-1] == min(history):
                best = copy.deepcopy(model.state_dict())
    model.load_state_dict(best)
    return history, _decisions(model, states, torch.tensor(split.X_test), split.task)


@torch.no_grad()
def _decisions(model, states, rows, task):
    order = states.lengths[rows].argsort()  # less padding
    logits = torch.cat([model.eval()(**states.batch(it)).logits for it in rows[order].split(128)])
    return np.asarray(task.decide(logits.double().softmax(1))[order.argsort()])
