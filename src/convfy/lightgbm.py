"""The loss for LightGBM."""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import lightgbm
import numpy as np
from scipy import sparse

from convfy._estimators.boosting.classifier import BaseBoostedClassifier
from convfy._estimators.boosting.early_stopping import EarlyStopping
from convfy._estimators.boosting.features import allowed_names
from convfy._estimators.boosting.model_file import verify_checksum
from convfy._estimators.boosting.objective import BaseObjective
from convfy._estimators.boosting.settings import OWN_NAMES, BoosterSettings
from convfy._estimators.boosting.trees import Contributions, TrainingSet
from convfy._estimators.boosting.tuned import BaseBoostedClassifierCV, Grid

__all__ = ["BoostedClassifier", "BoostedClassifierCV", "Contributions", "Objective"]

_LAST_LINES = r"\nend of parameters\n+pandas_categorical:.*\n*\Z"


class Objective(BaseObjective):
    """The objective for `lightgbm.train`, with the matching `metric`. See docs/boosting.md."""

    def __call__(self, outputs: np.ndarray, data: Any) -> tuple[np.ndarray, np.ndarray]:
        return self._unstalled(outputs, *self._on_data(outputs, data), data)

    def on_arrays(self, labels: Any, outputs: Any, weights: Any) -> tuple[np.ndarray, np.ndarray]:
        """The objective in the form that `LGBMRegressor` and `DaskLGBMRegressor` take."""
        targets = self._counted(self._targets(outputs, labels, weights), has_all_rows=False)
        return self._unstalled(outputs, *self._derivatives(outputs, targets), self)

    def metric(self, outputs: np.ndarray, data: Any) -> tuple[str, float, bool]:
        """The task's loss, for `feval`."""
        return "task_loss", self.mean_task_loss(outputs, data), False

    def params(self) -> dict[str, Any]:
        # The built-in metrics would misread these scores.
        return {"objective": self, "num_class": len(self.start), "metric": "None"}

    def _damping(self, size: int) -> float:
        return size / (size - 1)

    def _unstalled(
        self, outputs: np.ndarray, grads: np.ndarray, curvature: np.ndarray, fit: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return derivatives under which trees go on growing. `fit` keeps the last round."""
        if not self.loss.strength:  # there is no linear stretch
            return grads, curvature
        if outputs.any() and hasattr(fit, "convfy_stalls"):
            fit.convfy_stalls.watch(outputs, curvature)
        else:
            fit.convfy_stalls = Stalls(outputs)
        return grads, fit.convfy_stalls.shared(curvature)


class BoostedClassifier(BaseBoostedClassifier):
    __doc__ = BaseBoostedClassifier.__doc__
    _objective_type = Objective
    _reserved = (
        *("objective", "num_class", "metric", "early_stopping_min_delta"),
        *("class_weight", "scale_pos_weight", "is_unbalance"),
    )

    @staticmethod
    def _main_name(name: str) -> str:
        main = _main_names().get(name, name)
        return {_main_names()[own]: own for own in OWN_NAMES}.get(main, main)

    def _settings(self, eval_set: Sequence[Any]) -> BoosterSettings:
        settings = super()._settings(eval_set)
        # LightGBM ignores a name that it does not know, and at this verbosity says nothing.
        if unknown := settings.params.keys() - _main_names().keys():
            raise ValueError(f"{min(unknown)} is no parameter of BoostedClassifier or of LightGBM")
        return settings

    def _column_options(self) -> dict[str, Any]:
        names = allowed_names(getattr(self, "feature_names_in_", ()), r'[\s\0",:\[\]{}]')
        return {
            "feature_name": names or "auto",
            "categorical_feature": list(self._categories) or "auto",
        }

    def _finished(self, booster: Any, iterations: int | None = None) -> Any:
        """Return the first trees of a booster, without its data and with its categories."""
        booster = lightgbm.Booster(model_str=booster.model_to_string(iterations))
        columns = list(self._category_values.values())
        # LightGBM keeps these as JSON. With an empty list it refuses every categorical column.
        is_plain = all(isinstance(it, str | int | float) for values in columns for it in values)
        booster.pandas_categorical = columns if is_plain else []
        return booster

    def _train(
        self,
        objective: Any,
        settings: BoosterSettings,
        train: TrainingSet,
        evals: list[TrainingSet],
    ) -> tuple[Any, int, EarlyStopping]:
        params: dict[str, Any] = {"verbosity": -1, "feature_pre_filter": False} | settings.params
        plain_params = params | {"objective": "none"}
        options: dict[str, Any] = self._column_options() | {"params": plain_params}
        options["free_raw_data"] = False  # LightGBM 4.4 refuses categories otherwise
        sets: list[Any] = []
        for X, targets in (train, *evals):
            reference = sets[0] if sets else None
            sets.append(
                lightgbm.Dataset(
                    X, targets.labels, reference=reference, weight=targets.weights, **options
                )
            )
            objective.attach(sets[-1], targets)
        stopping = EarlyStopping(objective, sets[1:], settings.patience)
        # With no feature to split on, LightGBM aborts under a custom objective.
        if not any(sets[0].construct().feature_num_bin(j) > 1 for j in range(train.X.shape[1])):
            return self._finished(lightgbm.Booster(plain_params, sets[0])), 0, stopping

        def metric(outputs: np.ndarray, data: Any) -> tuple[str, float, bool]:
            return "task_loss", stopping.record(outputs, data), False

        # LightGBM drops a round in which no tree splits, so its count can fall behind.
        iterations: dict[int | None, int] = {}

        def stop(env: Any) -> None:
            iterations[env.iteration + 1] = env.model.current_iteration()
            if stopping.has_stalled():
                raise lightgbm.EarlyStopException(env.iteration, env.evaluation_result_list)

        booster = lightgbm.train(
            params, sets[0], settings.rounds, sets[1:], feval=metric, callbacks=[stop]
        )
        booster = self._finished(booster, iterations.get(stopping.kept_rounds()))
        return booster, booster.current_iteration(), stopping

    def _train_on_dask(
        self, objective: Any, settings: BoosterSettings, X: Any, labels: Any, weights: Any
    ) -> Any:
        # The regressor leaves labels alone; the classifier would renumber them on each worker.
        # Its own arguments are aliases, and LightGBM prefers the main names in `params` to them.
        params: dict[str, Any] = {"verbosity": -1} | settings.params
        params["objective"] = objective.on_arrays
        model = lightgbm.DaskLGBMRegressor(n_estimators=settings.rounds, **params)
        return self._finished(model.fit(X, labels, weights, **self._column_options()).booster_)

    def _raw(self, X: Any) -> np.ndarray:
        return np.asarray(self.booster_.predict(X, raw_score=True))

    def _raw_contributions(self, X: Any) -> np.ndarray:
        if not self.booster_.num_trees():
            return np.zeros((X.shape[0], len(self.start_), X.shape[1] + 1))
        return np.asarray(
            self.booster_.predict(X.toarray() if sparse.issparse(X) else X, pred_contrib=True)
        )

    def _gains(self) -> np.ndarray:
        return np.asarray(self.booster_.feature_importance("gain"))

    def _serialized(self, extra: str, path: Path) -> bytes:
        # LightGBM skips a header line whose key it does not know, if that has only one "=".
        first, rest = self.booster_.model_to_string().split("\n", 1)
        return f"{first}\nconvfy={quote(extra, safe=' ,:[]{}')}\n{rest}".encode()

    @staticmethod
    def _deserialized(content: bytes) -> tuple[Any, str | None]:
        content = content.replace(b"\r\n", b"\n")  # the checksum is for Unix's line ends
        text = content.decode()
        # From a cut file LightGBM would load the trees that are left.
        if not verify_checksum(content) and not re.search(_LAST_LINES, text):
            raise ValueError("it does not end as a LightGBM model does")
        # Without the trees' sizes it reads on one thread, where an error does not abort Python.
        booster = lightgbm.Booster(model_str=re.sub(r"\ntree_sizes=.*", "", text, count=1))
        found = re.search(r"^convfy=(.*)$", text, re.MULTILINE)
        return booster, found and unquote(found[1])


class BoostedClassifierCV(BaseBoostedClassifierCV):
    __doc__ = BaseBoostedClassifierCV.__doc__
    _member_type = BoostedClassifier

    def _default_grid(self, rows: int) -> Grid:
        # With LightGBM's own 20 rows in a leaf, the folds of a small table could not split at all.
        leaf = min(20, max(1, rows // 20))
        return {"num_leaves": [8, 31], "colsample_bytree": [0.5, 1.0], "min_child_samples": [leaf]}


# An output with less curvature than this, in all, has converged. LightGBM wants 1e-3 in a leaf.
_CONVERGED = 1e-2


class Stalls:
    """The outputs of one fit for which a round has grown no tree before they converged.

    LightGBM takes a leaf's share of the curvature for its share of the rows. When only rows on the
    loss's linear stretch have any curvature, all others count as none, so no split may part the two
    kinds. The rows on the stretch have equal gradients, so no split among them gains anything.
    LightGBM drops a tree without a split, and the next round is then the same again.
    """

    def __init__(self, outputs: np.ndarray) -> None:
        self._outputs = outputs.copy()  # LightGBM writes each round into the same array
        self._has_stalled = np.zeros(outputs.shape[1:], bool)

    def watch(self, outputs: np.ndarray, curvature: np.ndarray) -> None:
        """Take the outputs after the next round, and the curvature there."""
        if (is_unchanged := (outputs == self._outputs).all(axis=0)).any():
            self._has_stalled |= is_unchanged & (curvature.sum(axis=0) > _CONVERGED)
        self._outputs[...] = outputs

    def shared(self, curvature: np.ndarray) -> np.ndarray:
        """Return the curvature, with half of each stalled output's spread evenly over its rows."""
        if not self._has_stalled.any():
            return curvature
        has_weight = curvature > 0
        even = has_weight * curvature.mean(axis=0, where=has_weight)
        return np.where(self._has_stalled, (curvature + even) / 2, curvature)


@cache
def _main_names() -> dict[str, str]:
    """Return the main name for each parameter and alias. LightGBM has no public list of them."""
    aliases = lightgbm.basic._ConfigAliases._get_all_param_aliases()
    return {alias: main for main, names in aliases.items() for alias in names}
