"""The calls that the benchmark times, each beside its peer, in float32."""

from dataclasses import dataclass
from functools import partial

import jax
import numpy as np
import optax
import torch
import torch.nn.functional as F

from convfy import ConvFY, tasks
from convfy.jax import conv_fy_loss
from convfy.torch import ConvFYLayer, ConvFYLoss


@dataclass
class Inputs:
    """Normal scores times `scale`, and labels for the task. `image` adds (height, width)."""

    task: tasks.Task
    rows: int
    size: int
    scale: float
    entropy: str = "shannon"
    image: tuple = ()
    dtype: torch.dtype = torch.float32
    smoothing: float = 0.0
    weighted: bool = False
    soft: bool = False
    row_costs: bool = False
    strength: float = 1.0

    def __str__(self):
        name = type(self.task).__name__ + getattr(self.task, "error", "").title()
        extras = {
            self.entropy: self.entropy != "shannon",
            "bfloat16": self.dtype == torch.bfloat16,
            "smoothing": self.smoothing,
            "weights": self.weighted,
            "probabilities": self.soft,
            "costs per row": self.row_costs,
            f"strength {self.strength:g}": self.strength != 1,
        }
        shape = " x ".join(map(str, (self.rows, self.size, *self.image)))
        return ", ".join([name, *filter(extras.get, extras), shape, f"scale {self.scale:g}"])

    def draw(self):
        """Return scores, the task's labels, the peer's labels and any costs."""
        rng, task = np.random.default_rng(0), self.task
        shape = (self.rows, self.size, *self.image)
        scores = self.scale * rng.standard_normal(shape, np.float32)
        labels = peers = rng.integers(self.size, size=(self.rows, *self.image))
        if self.soft:
            labels = peers = torch.softmax(torch.tensor(rng.random(shape, np.float32)), 1).numpy()
        elif isinstance(task, tasks.Defer):
            labels = rng.integers(self.size - len(task.fees), size=(self.rows, 1 + len(task.fees)))
        elif isinstance(task, tasks.FBeta):
            labels = (rng.random((self.rows, int(self.size**0.5))) < 0.3).astype(np.float32)
        elif not isinstance(task, tasks.SingleLabelTask):
            labels = peers = (rng.random(shape) < 0.2).astype(np.float32)
        costs = None
        if self.row_costs:
            costs = rng.random((*shape, self.size), np.float32) * (
                1 - np.eye(self.size, dtype="f4")
            )
        return scores, labels, peers, costs

    @property
    def is_multilabel(self):
        return isinstance(self.task, tasks.Hamming | tasks.PrecisionAtK | tasks.NDCG)


def training_step(loss, scores, *labels):
    """Return a function that runs `loss` forward and backward."""

    def run():
        scores.grad = None
        loss(scores, *labels).backward()

    return run


def _tensors(inputs):
    scores, *rest = (None if it is None else torch.tensor(it) for it in inputs.draw())
    options = {"label_smoothing": inputs.smoothing}
    if inputs.weighted:
        options["weight"] = torch.linspace(1, 2, inputs.size)
    return scores.to(inputs.dtype).requires_grad_(), *rest, options


def through_torch(inputs):
    scores, labels, peers, costs, options = _tensors(inputs)
    peer = (
        torch.nn.BCEWithLogitsLoss()
        if inputs.is_multilabel
        else torch.nn.CrossEntropyLoss(**options)
    )
    ours = ConvFYLoss(inputs.task, strength=inputs.strength, entropy=inputs.entropy, **options)
    return {
        "peer": training_step(peer, scores, peers),
        "ours": training_step(ours, scores, labels, costs),
    }


def through_the_layer(inputs):
    """Ours is the layer followed by the peer."""
    scores, _, labels, _, _ = _tensors(inputs)
    peer = torch.nn.BCEWithLogitsLoss() if inputs.is_multilabel else torch.nn.CrossEntropyLoss()
    layer = ConvFYLayer(inputs.task)
    return {
        "peer": training_step(peer, scores, labels),
        "ours": training_step(lambda scores, labels: peer(layer(scores), labels), scores, labels),
    }


def through_numpy(inputs):
    """NumPy has no cross-entropy, so the peer is torch's."""
    scores, labels, _, costs = inputs.draw()
    loss = ConvFY(inputs.task, entropy=inputs.entropy)
    return through_torch(inputs) | {
        "ours": partial(loss.value_and_grad, scores, labels, costs=costs)
    }


def through_jax(inputs):
    def compiled(loss, *arrays):
        function = jax.jit(jax.value_and_grad(lambda *arrays: loss(*arrays).mean()))
        arrays = jax.device_put(arrays)
        return lambda: jax.block_until_ready(function(*arrays))

    def ours(scores, labels, costs):
        return conv_fy_loss(scores, labels, inputs.task, entropy=inputs.entropy, costs=costs)

    scores, labels, peers, costs = inputs.draw()
    peer = optax.losses.softmax_cross_entropy_with_integer_labels
    peer = optax.losses.sigmoid_binary_cross_entropy if inputs.is_multilabel else peer
    return {"peer": compiled(peer, scores, peers), "ours": compiled(ours, scores, labels, costs)}


def beside_a_product(inputs):
    """The peer is one product of the batch with the cost matrix."""
    scores, matrix = torch.tensor(inputs.draw()[0]), torch.tensor(inputs.task.costs).float()
    return through_torch(inputs) | {"peer": partial(F.linear, scores, matrix)}


def prediction(method, inputs):
    """The peer is convfy's own training call."""
    scores, _, _, costs, _ = _tensors(inputs)
    predict = getattr(ConvFYLoss(inputs.task, entropy=inputs.entropy), method)
    return {"peer": through_torch(inputs)["ours"], "ours": partial(predict, scores.detach(), costs)}


def whole_run(inputs):
    """Train a linear head on 384 features for 300 steps of AdamW, in batches of `inputs.rows`.

    The classes are Gaussian clusters that overlap, as embeddings of texts do.
    """
    generator, steps = torch.Generator().manual_seed(0), 300
    centres = torch.randn(inputs.size, 384, generator=generator)
    labels = torch.randint(inputs.size, (steps // 10, inputs.rows), generator=generator)
    features = 0.2 * centres[labels] + torch.randn(*labels.shape, 384, generator=generator)

    def train(criterion):
        torch.manual_seed(0)
        head = torch.nn.Linear(384, inputs.size)
        optimizer = torch.optim.AdamW(head.parameters())
        for step in range(steps):
            optimizer.zero_grad()
            criterion(head(features[step % len(labels)]), labels[step % len(labels)]).backward()
            optimizer.step()

    ours = ConvFYLoss(inputs.task, strength=inputs.strength)
    return {"peer": partial(train, torch.nn.CrossEntropyLoss()), "ours": partial(train, ours)}


def method_of_the_loss(method, inputs):
    """Time a method of `ConvFY` on tensors. The peer is convfy's own training call."""
    scores, loss = _tensors(inputs)[0].detach(), ConvFY(inputs.task)
    arguments = {
        "regret": [loss.predict_proba(scores.flip(0))],
        "hvp": [scores.flip(0)],
        "sample": [torch.Generator()],
    }
    call = partial(getattr(loss, method), scores, *arguments.get(method, []))
    return {"peer": through_torch(inputs)["ours"], "ours": call}


def mixture(inputs):
    """The peer fills arrays of the shapes that `mixture` returns."""
    call = method_of_the_loss("mixture", inputs)["ours"]
    result = call()
    return {"peer": lambda: [torch.ones_like(it) for it in result], "ours": call}
