"""Frozen sentence embeddings of the text sets, computed once and kept in the user's cache."""

import hashlib
import io
from pathlib import Path

import numpy as np
import torch

from convfy._estimators.boosting.model_file import replace_file

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
CACHE = Path.home() / ".cache" / "convfy-study"
_BATCH, _MOST_TOKENS = 64, 128


def embedded(texts):
    """Return each text's mean token embedding, at length 1."""
    digest = hashlib.sha256("\0".join([ENCODER, *texts]).encode()).hexdigest()[:16]
    path = CACHE / f"{digest}.npy"
    if not path.exists():
        store(path, lambda file: np.save(file, _encode(texts)))
    return np.load(path)


def store(path, save):
    """Keep what `save(file)` writes, in such a way that other workers never read half of it."""
    CACHE.mkdir(parents=True, exist_ok=True)
    content = io.BytesIO()
    save(content)
    replace_file(path, [content.getvalue()])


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
