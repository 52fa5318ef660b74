"""A text classifier whose lower layers are frozen, and run only once for each text."""

import hashlib
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import transformers
from torch.nn import functional as F

from benchmarks.study.embeddings import CACHE, store

TRAINING_BATCH, _BATCH, _MAX_TOKENS = 32, 64, 64


class TokenStates(NamedTuple):
    """The frozen layers' output for each token of each text."""

    states: torch.Tensor
    lengths: torch.Tensor

    def batch(self, rows):
        """Return the arguments of `top_of`'s model for these texts."""
        lengths = self.lengths[rows]
        mask = torch.arange(lengths.max()) < lengths[:, None]
        return {"inputs_embeds": self.states[rows, : mask.shape[1]].float(), "attention_mask": mask}


@torch.no_grad()
def token_states(encoder, n_trained, texts):
    """Run all but the last `n_trained` layers of a BERT model, or read their stored output."""
    name = "\0".join([encoder, str(n_trained), *texts])
    path = CACHE / f"{hashlib.sha256(name.encode()).hexdigest()[:16]}.pt"
    if not path.exists():
        tokenizer = transformers.AutoTokenizer.from_pretrained(encoder)
        model = transformers.AutoModel.from_pretrained(encoder)
        del model.encoder.layer[-n_trained:]
        pieces = tokenizer(list(texts), truncation=True, max_length=_MAX_TOKENS)["input_ids"]
        lengths = torch.tensor([len(it) for it in pieces])
        states = torch.zeros(len(texts), _MAX_TOKENS, model.config.hidden_size, dtype=torch.half)
        for rows in lengths.argsort().split(_BATCH):  # less padding
            tokens = tokenizer.pad({"input_ids": [pieces[it] for it in rows]}, return_tensors="pt")
            states[rows, : lengths[rows].max()] = model(**tokens).last_hidden_state.half()
        store(path, partial(torch.save, (states, lengths)))
    return TokenStates(*torch.load(path, mmap=True))


def batches(count, lengths, steps):
    """Draw batches from `count` rows. Texts go with others of their length, for less padding."""
    rows = torch.randint(count, (steps // 4, 4 * TRAINING_BATCH))
    if lengths is not None:
        rows = rows.gather(1, lengths[rows].argsort(1))
    return rows.reshape(steps, TRAINING_BATCH)[torch.randperm(steps)]


def top_of(encoder, n_trained, n_classes):
    """Return the last `n_trained` layers of a BERT model with a new head, as a classifier."""
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        encoder, num_labels=n_classes
    )
    model.bert.embeddings = _Given()
    model.bert.encoder.layer = model.bert.encoder.layer[-n_trained:]
    # The head reads only the first token, so the last layer need not compute the others.
    attention = model.bert.encoder.layer[-1].attention
    attention.forward = partial(_attend_from_first_token, attention)
    return model


class _Given(torch.nn.Module):
    def forward(self, inputs_embeds, **_):
        return inputs_embeds


def _attend_from_first_token(attention, states, mask=None, *_, **__):
    """With one query, projecting it back costs far less than projecting every key and value."""
    own, first = attention.self, states[:, :1]
    by_head = own.num_attention_heads, own.attention_head_size
    query = own.query(first[:, 0]).unflatten(1, by_head) * own.attention_head_size**-0.5
    scores = torch.einsum("bhd,hdf->bhf", query, own.key.weight.unflatten(0, by_head)) @ states.mT
    scores = scores if mask is None else scores.masked_fill(~mask[:, :, 0], -np.inf)
    weights = F.dropout(scores.softmax(-1), own.dropout.p, own.training)
    values = torch.einsum("bhf,hdf->bhd", weights @ states, own.value.weight.unflatten(0, by_head))
    values = values + weights.sum(-1, keepdim=True) * own.value.bias.view(by_head)
    return attention.output(values.flatten(1)[:, None], first), None
