"""A small JAX network reads handwritten digits, where reading too high costs five times more."""

from functools import partial

import jax
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from convfy import ConvFY
from convfy.jax import conv_fy_loss
from convfy.tasks import CostMatrix

excess = np.arange(10) - np.arange(10)[:, None]  # [true digit, digit read]
task = CostMatrix(np.where(excess > 0, 5 * excess, -excess))
X, y = load_digits(return_X_y=True)
X_train, X_test, y_train, y_test = train_test_split(X / 16, y, test_size=0.5, random_state=0)


def net(layers, inputs):
    (first, first_bias), (second, second_bias) = layers
    return jax.nn.relu(inputs @ first + first_bias) @ second + second_bias


def held_out_scores(loss):
    initial, optimizer = jax.nn.initializers.lecun_normal(), optax.adamw(0.01)
    layers = [(initial(jax.random.key(n), (m, n)), np.zeros(n)) for m, n in ((64, 128), (128, 10))]

    @jax.jit
    def step(layers, state):
        grads = jax.grad(lambda layers: loss(net(layers, X_train), y_train).mean())(layers)
        updates, state = optimizer.update(grads, state, layers)
        return optax.apply_updates(layers, updates), state

    state = optimizer.init(layers)
    for _ in range(300):
        layers, state = step(layers, state)
    return net(layers, X_test)


cross_entropy = optax.losses.softmax_cross_entropy_with_integer_labels
bayes = task.decide(jax.nn.softmax(held_out_scores(cross_entropy)))
scores = held_out_scores(partial(conv_fy_loss, task=task, score_scale="auto"))
ours = ConvFY(task, score_scale="auto").predict(scores)
print(f"cross-entropy, Bayes decision: {task.loss(bayes, y_test).mean():.4f}")
print(f"convfy:                        {task.loss(ours, y_test).mean():.4f}")
