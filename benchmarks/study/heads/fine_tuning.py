"""A short fine-tuning of the encoder itself, through `attach`. Each side gets two runs."""

import numpy as np
import torch
import transformers

from benchmarks.study.embeddings import ENCODER
from benchmarks.study.heads.cells import AT_0, CONVFY
from benchmarks.study.heads.network import rate_factor
from convfy.transformers import attach

STEPS, BATCH, FROZEN_LAYERS, MAX_TOKENS = 120, 32, 4, 32
ENCODER_RATE, HEAD_RATE = 2e-4, 0.01
CANDIDATES = {AT_0: [(0, 0.5), (0, 1.5)], CONVFY: [(4, 1), (16, 1)]}
"""Strengths, each with a factor on the head's rate."""


def fit_encoder(split, seed):
    """Yield each method's name, its decisions for the test rows, and its strength."""
    tokenizer, held_out = transformers.AutoTokenizer.from_pretrained(ENCODER), split.fold[1]

    def tokens(texts):
        options = {"padding": True, "truncation": True, "max_length": MAX_TOKENS}
        return tokenizer(list(texts), return_tensors="pt", **options)

    @torch.no_grad()
    def decisions(model, texts):
        order = np.argsort([len(text) for text in texts])  # less padding
        parts = [
            model(**tokens(texts[it])).logits for it in np.array_split(order, len(texts) // 64)
        ]
        return torch.cat(parts).argmax(1).numpy()[np.argsort(order)]

    for name, candidates in CANDIDATES.items():
        models = {_trained(split, seed, tokens, *it): it[0] for it in candidates}
        best = min(
            models, key=lambda it: (decisions(it, split.X[held_out]) != split.y[held_out]).sum()
        )
        yield name, decisions(best, split.X_test), models[best]


def _trained(split, seed, tokens, strength, factor):
    torch.manual_seed(seed)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        ENCODER, num_labels=split.size
    )
    attach(model, split.task, strength=strength).train()
    encoder = [
        *model.bert.encoder.layer[FROZEN_LAYERS:].parameters(),
        *model.bert.pooler.parameters(),
    ]
    model.bert.requires_grad_(False)
    head = {
        "params": model.classifier.parameters(),
        "lr": HEAD_RATE * factor * rate_factor(strength),
    }
    optimizer = torch.optim.AdamW(
        [{"params": [it.requires_grad_() for it in encoder]}, head], ENCODER_RATE
    )
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, STEPS // 10, STEPS)
    for rows in np.random.default_rng(seed).choice(split.fold[0], (STEPS, BATCH)):
        optimizer.zero_grad()
        model(**tokens(split.X[rows]), labels=torch.tensor(split.y[rows])).loss.backward()
        optimizer.step()
        schedule.step()
    return model.eval()
