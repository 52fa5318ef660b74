"""An intent classifier that may hand a customer's message to a person, at a fifth of a mistake.

Usage: python examples/banking_reject.py DATA_FOLDER (see docs/data.md)
"""

import sys

import pandas as pd
import torch
from transformers import AutoModel, AutoTokenizer

from convfy.tasks import Reject
from convfy.torch import ConvFYLoss

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
tokenizer, encoder = AutoTokenizer.from_pretrained(ENCODER), AutoModel.from_pretrained(ENCODER)


@torch.no_grad()
def embed(texts):
    tokens = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
    total = (encoder(**tokens).last_hidden_state * tokens.attention_mask[..., None]).sum(1)
    return torch.nn.functional.normalize(total)


table = pd.read_csv(f"{sys.argv[1]}/banking77.csv.gz")
table = table.sort_values("text", key=lambda text: text.str.len())  # less padding
texts = table.text.tolist()
X = torch.cat([embed(texts[start : start + 128]) for start in range(0, len(texts), 128)])
y, train = torch.tensor(pd.factorize(table.category)[0]), torch.tensor(list(table.split == "train"))
task = Reject(0.2, n_classes=77)


def held_out_scores(criterion):
    torch.manual_seed(0)
    head = torch.nn.Linear(X.shape[1], 77)
    optimizer = torch.optim.AdamW(head.parameters(), lr=0.1)
    for _ in range(300):
        optimizer.zero_grad()
        criterion(head(X[train]), y[train]).backward()
        optimizer.step()
    return head(X[~train]).detach()


criterion = ConvFYLoss(task, score_scale="auto")
for name, decisions in {
    "cross-entropy, Bayes decision": task.decide(
        held_out_scores(torch.nn.CrossEntropyLoss()).softmax(1)
    ),
    "convfy": criterion.predict(held_out_scores(criterion)),
}.items():
    loss, rejected = task.loss(decisions, y[~train]).mean(), (decisions == 77).float().mean()
    print(f"{name + ':':<31}{loss:.4f}, with {rejected:.1%} handed on")
