"""A small torch network reads handwritten digits, where reading too high costs five times more."""

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from convfy.tasks import CostMatrix
from convfy.torch import ConvFYLoss

excess = np.arange(10) - np.arange(10)[:, None]  # [true digit, digit read]
task = CostMatrix(np.where(excess > 0, 5 * excess, -excess))
X, y = load_digits(return_X_y=True)
parts = train_test_split(X.astype(np.float32) / 16, y, test_size=0.5, random_state=0)
X_train, X_test, y_train, y_test = map(torch.as_tensor, parts)


def held_out_scores(criterion):
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))
    optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
    for _ in range(300):
        optimizer.zero_grad()
        criterion(net(X_train), y_train).backward()
        optimizer.step()
    return net(X_test).detach()


bayes = task.decide(held_out_scores(torch.nn.CrossEntropyLoss()).softmax(1))
criterion = ConvFYLoss(task, score_scale="auto")
ours = criterion.predict(held_out_scores(criterion))
print(f"cross-entropy, Bayes decision: {task.loss(bayes, y_test).mean():.4f}")
print(f"convfy:                        {task.loss(ours, y_test).mean():.4f}")
