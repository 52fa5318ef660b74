"""The result of a comparison, as text, as data and as code."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pandas as pd

from convfy.compare._models import Goal, Recipe
from convfy.compare._table_model import TableModel
from convfy.metrics import Coverage, Metric, SelectiveError

ARGMAX, BAYES, CONVFY = "cross-entropy, argmax", "cross-entropy, Bayes decision", "convfy"

# A difference within this many standard errors is put down to chance.
_STANDARD_ERRORS = 2
_BUDGET_LOSSES: dict[type, str] = {
    Coverage: "the error rate of the answers",
    SelectiveError: "the share rejected",
}


@dataclass(frozen=True)
class Method:
    """One method's results over all held-out rows."""

    name: str
    loss: float
    """The task's mean loss; or 1 minus the metric, unless a lower one is better."""
    difference: float
    """That loss less the Bayes decision's."""
    standard_error: float
    """Of `difference`, from the paired rows."""
    log_loss: float
    fit_seconds: float
    """For one fold, tuning included."""
    settings: dict[str, Any]
    """The arguments of its tuner."""
    budget: float | None = None
    """For `Coverage` the share that it answered, and for `SelectiveError` its error rate."""

    @property
    def differs(self) -> bool:
        return abs(self.difference) > _STANDARD_ERRORS * self.standard_error


@dataclass(frozen=True, eq=False)
class Comparison:
    """What `compare` returns. Print it for the report."""

    recipe: Recipe
    rows: int
    methods: list[Method]
    """Cross-entropy with argmax, with the Bayes decision, and convfy."""
    strengths: list[float]
    validation: np.ndarray
    """The least loss while tuning, as (folds, strengths)."""
    notes: list[str]
    table: pd.DataFrame | None = None
    """The rows as they were read."""
    source: str = "table = result.table"
    """Python that sets `table`, for `code`."""

    @property
    def task(self) -> Goal:
        """What the methods were judged by."""
        return self.recipe.goal

    @property
    def model(self) -> str:
        return self.recipe.model

    @property
    def label(self) -> Any:
        return self.recipe.other_columns[0]

    @property
    def winner(self) -> Method:
        """The Bayes decision, unless another method is measurably better."""
        # Argmax keeps no budget.
        rivals = self.methods if self.methods[0].budget is None else self.methods[1:]
        better = [method for method in rivals if method.differs and method.difference < 0]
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
        return f"{verdict} Plain argmax did best." if self.winner.name == ARGMAX else verdict

    @property
    def code(self) -> str:
        """The lines that fit the winner on the whole table, and score a new file."""
        return self._winning_recipe.code(self.winner.settings, self.source)

    def fit(self) -> TableModel:
        """Fit the winner on all rows."""
        return self._winning_recipe.fit(self.winner.settings, self.table)

    @property
    def _winning_recipe(self) -> Recipe:
        return self.recipe.for_argmax() if self.winner.name == ARGMAX else self.recipe

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        return {
            "task": repr(self.task),
            "model": self.model,
            "rows": self.rows,
            "methods": [asdict(it) | {"settings": _plain(it.settings)} for it in self.methods],
            "verdict": self.verdict,
            "winner": self.winner.name,
            "code": self.code,
            "notes": self.notes,
        }

    def __str__(self) -> str:
        row = "{:<31}{:>10}{:>26}{:>10}{:>10}".format
        lines = [f"{self.rows} rows, {self.model} model, {self.task!r}"]
        lines += [f"Note: {note}" for note in self.notes]
        if isinstance(self.task, Metric):
            loss = _BUDGET_LOSSES.get(
                type(self.task),
                "1 minus the metric" if self.task.greater_is_better else "the metric",
            )
            lines.append(f"Note: the loss is {loss}")
        lines += ["", row("method", "loss", "minus Bayes +- its error", "log loss", "fit time")]
        for m in self.methods:
            change = "" if m.name == BAYES else f"{m.difference:+.4g} +- {m.standard_error:.2g}"
            lines.append(
                row(m.name, f"{m.loss:.4g}", change, f"{m.log_loss:.4g}", f"{m.fit_seconds:.2g} s")
            )
            if m.budget is not None:
                verb = "answers" if isinstance(self.task, Coverage) else "errs on"
                lines[-1] += f"   {verb} {m.budget:.1%}"
        return "\n".join(
            [*lines, "", self.verdict, "", f"To build {self.winner.name}:", "", self.code]
        )


def _plain(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: repr(it) if hasattr(it, "split") else it for key, it in settings.items()}
