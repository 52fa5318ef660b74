"""Frozen sentence embeddings of the text sets, computed once and kept in the user's cache."""

import hashlib
import os
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
CACHE = Path.home() / ".cache" / "convfy-study"
_BATCH, _MOST_TOKENS = 64, 128


def embedded(texts):
    """Return each text's mean token embedding, at length 1."""
    digest = hashlib.sha256("\0".join([ENCODER, *texts]).encode()).hexdigest()[:16]
    path = CACHE / f"{digest}.npy"
    if not path.exists():
        with writing(path) as unfinished:
            np.save(unfinished, _encode(texts))
    return np.load(path)


@contextmanager
def writing(path):
    """Give a file that then becomes `path`, so that other workers never read half of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_stem(f"{path.stem}-{os.getpid()}")
    yield unfinished
    unfinished.replace(path)


@torch.no_grad()
def _encode(texts):
    from transformers import AutoModel, AutoTokenizer

    tokenizer, encoder = AutoTokenizer.from_pretrained(ENCODER), AutoModel.from_pretrained(ENCODER)
    pieces = tokenizer(texts, truncation=True, max_length=_MOST_TOKENS)["input_ids"]
    order, parts = np.argsort([len(it) for it in pieces]), []  # less padding
    for start in range(0, len(texts), _BATCH):
        batch = {"input_ids": [pieces[row] for row in order[start : start + _BATCH]]}
        tokens = tokenizer.pad(batch, return_tensors="pt")
        total = (encoder(**tokens).last_hidden_state * tokens.attention_mask[..., None]).sum(1)
        parts.append(torch.nn.functional.normalize(total))
    return torch.cat(parts).numpy()[np.argsort(order)]
