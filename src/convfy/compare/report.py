"""The result of a comparison, as text, as data and as code."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from convfy.compare.models import TUNERS
from convfy.tasks import CostMatrix, Task

ARGMAX, BAYES, CONVFY = "cross-entropy, argmax", "cross-entropy, Bayes decision", "convfy"

# A difference within this many standard errors is put down to chance.
_STANDARD_ERRORS = 2


@dataclass(frozen=True)
class Method:
    """One method's results over all held-out rows."""

    name: str
    loss: float
    """The task's mean loss."""
    difference: float
    """That loss less the Bayes decision's."""
    standard_error: float
    """Of `difference`, from the paired rows."""
    log_loss: float
    fit_seconds: float
    """For one fold, tuning included."""
    settings: dict[str, Any]
    """The arguments of its tuner."""

    @property
    def differs(self) -> bool:
        return abs(self.difference) > _STANDARD_ERRORS * self.standard_error


@dataclass(frozen=True, eq=False)
class Comparison:
    """What `compare` returns. Print it for the report."""

    task: Task
    model: str
    label: Any
    rows: int
    methods: list[Method]
    """Cross-entropy with argmax, with the Bayes decision, and convfy."""
    strengths: list[float]
    validation: np.ndarray
    """The least loss while tuning, as (folds, strengths)."""
    notes: list[str]
    source: str = ""
    """Python that sets `table`, for `code`."""

    @property
    def winner(self) -> Method:
        """The Bayes decision, unless another method is measurably better."""
        better = [method for method in self.methods if method.differs and method.difference < 0]
        return min(better, key=lambda method: method.loss, default=self.methods[1])

    @property
    def verdict(self) -> str:
        ours, rival = self.methods[2], "cross-entropy with the Bayes decision"
        change = f"{abs(ours.difference):.4g} +- {ours.standard_error:.2g}"
        if not ours.differs:
            verdict = f"There is no measurable difference between convfy and {rival}."
        elif ours.difference < 0:
            verdict = f"convfy helps: its loss is {change} below that of {rival}."
        else:
            verdict = f"convfy does not help: its loss is {change} above that of {rival}."
        return verdict + " Plain argmax did best." * (self.winner.name == ARGMAX)

    @property
    def code(self) -> str:
        """The lines that fit the winner on the whole table."""
        module, name = TUNERS[self.model]
        task = "tasks.ZeroOne()" if self.winner.name == ARGMAX else f"tasks.{_source(self.task)}"
        settings = "".join(f", {key}={value!r}" for key, value in self.winner.settings.items())
        return "\n".join(
            [
                "from sklearn.pipeline import make_pipeline",
                "from convfy import compare, tasks",
                f"from {module} import {name}",
                "",
                *filter(None, [self.source]),
                f"task = {task}",
                f"model = make_pipeline(compare.make_preprocessor(), {name}(task{settings}))",
                f"model.fit(table.drop(columns={self.label!r}), table[{self.label!r}])",
            ]
        )

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        return {
            "task": repr(self.task),
            "model": self.model,
            "rows": self.rows,
            "methods": [asdict(method) for method in self.methods],
            "verdict": self.verdict,
            "winner": self.winner.name,
            "code": self.code,
            "notes": self.notes,
        }

    def __str__(self) -> str:
        row = "{:<31}{:>10}{:>26}{:>10}{:>10}".format
        lines = [f"{self.rows} rows, {self.model} model, {self.task!r}"]
        lines += [f"Note: {note}" for note in self.notes]
        lines += ["", row("method", "loss", "less Bayes +- its error", "log loss", "fit time")]
        for m in self.methods:
            change = "" if m.name == BAYES else f"{m.difference:+.4g} +- {m.standard_error:.2g}"
            lines.append(
                row(m.name, f"{m.loss:.4g}", change, f"{m.log_loss:.4g}", f"{m.fit_seconds:.2g} s")
            )
        return "\n".join(
            [*lines, "", self.verdict, "", f"To build {self.winner.name}:", "", self.code]
        )


def _source(task: Task) -> str:
    """Return an expression for `task`. The repr of a large cost matrix leaves out its costs."""
    if not isinstance(task, CostMatrix):
        return repr(task)
    names = {"classes": task.classes, "decisions": task.decisions}
    named = "".join(f", {axis}={list(values)}" for axis, values in names.items() if values)
    return f"CostMatrix({task.costs.tolist()}{named})"
