"""The shape of the loss, for two and three classes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from convfy.loss import ConvFY
from convfy.plots._canvas import panels
from convfy.tasks import SingleLabelTask, Task

_PIXELS = 500
_CORNERS = np.array([[0, 0], [1, 0], [0.5, 3**0.5 / 2]])


def entropies(loss: ConvFY | None = None) -> Figure:
    """Plot the base entropy, the task entropy and their sum, for two classes.

    The task entropy is the Bayes risk times `strength / spread`. Its kinks, at the thresholds
    between decisions, become the linear stretches of the loss.

    >>> [line.get_label() for line in entropies().axes[0].lines]
    ['base entropy', 'task entropy', 'their sum']
    """
    loss = _for_classes(loss, 2)
    chance = np.linspace(0, 1, 601)
    means = np.column_stack([1 - chance, chance])
    problem = loss._batch(means).problem
    base = -problem.domain.entropy(loss.entropy, means)
    total = -problem.convolved_entropy(means, means)
    figure, axes = panels()
    axes.plot(chance, base - base[0], "--", color="C1", label="base entropy")
    axes.plot(chance, total - base, "-.", color="C2", label="task entropy")
    axes.plot(chance, total - base[0], color="C0", linewidth=2.5, label="their sum")
    axes.set(xlabel="probability of class 1", ylabel="entropy")
    axes.legend(frameon=False)
    return figure


def binary_loss(loss: ConvFY | None = None) -> Figure:
    """Plot the loss of class 1 against its lead in score, beside the logistic and hinge losses.

    A band marks each linear stretch, where the mixture holds two decisions.

    >>> binary_loss(ConvFY(strength=2)).axes[0].lines[-1].get_label()
    'convfy, strength 2'
    """
    loss = _for_classes(loss, 2)
    lead = np.linspace(-1, 1, 801) * (3 + loss.strength)
    scores = np.column_stack([np.zeros_like(lead), lead])
    values = loss(scores, np.ones(len(lead), int))
    figure, axes = panels()
    axes.plot(lead, np.logaddexp(0, -lead), "--", color="C1", label="logistic")
    axes.plot(lead, np.maximum(1 - lead, 0), "-.", color="C2", label="hinge")
    axes.plot(lead, values, color="C0", linewidth=2.5, label=f"convfy, strength {loss.strength:g}")
    is_mixed = loss.mixture(scores)[1][:, 0] < 1
    band = {"color": "0.92", "zorder": 0, "label": "linear stretch"}
    axes.fill_between(lead, 0, 1, where=is_mixed, transform=axes.get_xaxis_transform(), **band)
    axes.set(xlabel="score of class 1 minus that of class 0", ylabel="loss for class 1")
    axes.legend(frameon=False)
    return figure


def decision_regions(loss: ConvFY | None = None) -> Figure:
    """Plot the decisions for three classes, over the means and over the scores.

    On the left, each mean has its Bayes decision. On the right, the scores are the logarithms of
    the point, times any strength above 1, and have the link's decision. It is pale where the
    mixture holds several: the boundaries on the left have widened into those bands.

    >>> from convfy.tasks import Reject
    >>> len(decision_regions(ConvFY(Reject(0.3))).axes)
    2
    """
    loss = _for_classes(loss, 3)
    across, up = np.meshgrid(*[(np.arange(_PIXELS) + 0.5) / _PIXELS] * 2)
    points = np.stack([1 - across - up / 2, across - up / 2, up], axis=-1)
    inside = (points > 0).all(axis=-1)
    means, zoom = points[inside], max(1, loss.strength)
    mixed, weights = loss.mixture(np.log(means) * zoom)
    # A set of classes is one decision, in whatever order it is listed.
    found = np.sort(np.stack([loss.task.decide(means), mixed[:, 0]]).reshape(2 * len(means), -1))
    decisions, numbers = np.unique(found, axis=0, return_inverse=True)
    colours = colormaps["tab10" if len(decisions) <= 10 else "tab20"](
        np.arange(len(decisions)) % 20
    )

    classes, names = _names(loss.task)
    figure, pair = panels(2)
    titles = "the Bayes decision for a mean", f"the link, at softmax(scores / {zoom:g})"
    opacities: Any = 0.85, np.where(weights[:, 0] < 1, 0.4, 0.85)
    for axes, title, chosen, opacity in zip(
        pair, titles, numbers.reshape(2, -1), opacities, strict=True
    ):
        image = np.zeros((*inside.shape, 4))
        image[inside] = colours[chosen]
        image[inside, 3] = opacity
        axes.imshow(image, origin="lower", extent=(0, 1, 0, _CORNERS[2, 1]))
        _frame_triangle(axes, title, classes)
    for decision, colour in zip(decisions, colours, strict=True):
        name = ", ".join(str(names[index]) for index in decision)
        pair[0].fill([], [], color=colour, alpha=0.85, label=name)
    figure.legend(title="decision", loc="center", frameon=False)
    return figure


def _names(task: Task) -> tuple[Sequence[Any], Sequence[Any]]:
    """Return the names of three classes, and of the decisions."""
    assert isinstance(task, SingleLabelTask)
    classes, count = task.class_names or range(3), task.count_decisions(3) or 3
    names = task.decision_names or [*classes, *task._extra_decisions()]
    return classes, names if len(names) == count else range(count)


def _frame_triangle(axes: Any, title: str, classes: Sequence[Any]) -> None:
    axes.fill(*_CORNERS.T, fill=False, edgecolor="0.2")
    for name, (across, up) in zip(classes, _CORNERS, strict=True):
        axes.text(across, up + (0.03 if up else -0.06), f"class {name}", ha="center")
    axes.set(title=title, xlim=(-0.1, 1.1), ylim=(-0.1, 0.97))
    axes.set_axis_off()


def _for_classes(loss: ConvFY | None, count: int) -> ConvFY:
    loss = ConvFY() if loss is None else loss
    if not isinstance(loss, ConvFY) or not isinstance(loss.task, SingleLabelTask):
        raise TypeError(f"loss must be a ConvFY whose task has one class in each row, got {loss}")
    if loss.task.size not in (None, count):
        raise ValueError(f"this figure is for {count} classes, but the task has {loss.task.size}")
    return loss
