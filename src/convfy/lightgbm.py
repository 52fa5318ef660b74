"""The loss for LightGBM."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import lightgbm
import numpy as np

from convfy.boosting.classifier import BaseBoostedClassifier
from convfy.boosting.early_stopping import EarlyStopping
from convfy.boosting.objective import BaseObjective
from convfy.boosting.stalls import Stalls
from convfy.boosting.trees import Rows
from convfy.boosting.tuned import BaseBoostedClassifierCV, Grid

__all__ = ["BoostedClassifier", "BoostedClassifierCV", "Objective"]


class Objective(BaseObjective):
    """The objective for `lightgbm.train`, with the matching `metric`. See docs/boosting.md."""

    def __call__(self, outputs: np.ndarray, data: Any) -> tuple[np.ndarray, np.ndarray]:
        return self._unstalled(outputs, *self.on_data(outputs, data), data)

    def on_arrays(self, labels: Any, outputs: Any, weights: Any) -> tuple[np.ndarray, np.ndarray]:
        """The objective in the form that `LGBMRegressor` and `DaskLGBMRegressor` take."""
        targets = self._counted(self.targets(outputs, labels, weights), has_all_rows=False)
        return self._unstalled(outputs, *self.derivatives(outputs, targets), self)

    def metric(self, outputs: np.ndarray, data: Any) -> tuple[str, float, bool]:
        """The task's loss, for `feval`."""
        return "task_loss", self.mean_task_loss(outputs, data), False

    def params(self) -> dict[str, Any]:
        # The built-in metrics would misread these scores.
        return {"objective": self, "num_class": len(self.start), "metric": "None"}

    def damping(self, size: int) -> float:
        return size / (size - 1)

    def _unstalled(
        self, outputs: np.ndarray, grads: np.ndarray, curvature: np.ndarray, fit: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return derivatives under which trees go on growing. `fit` remembers the earlier rounds."""
        if not self.loss.strength:  # there is no linear stretch
            return grads, curvature
        if outputs.any() and hasattr(fit, "convfy_stalls"):
            fit.convfy_stalls.watch(outputs)
        else:
            fit.convfy_stalls = Stalls(outputs)
        return grads, fit.convfy_stalls.shared(curvature)


class BoostedClassifier(BaseBoostedClassifier):
    __doc__ = BaseBoostedClassifier.__doc__
    _objective_type = Objective
    _reserved = (
        *("objective", "objective_type", "app", "application", "loss", "num_class", "num_classes"),
        *("metric", "metrics", "metric_types", "class_weight", "scale_pos_weight", "is_unbalance"),
    )

    def _checked_params(self, eval_set: Sequence[Any]) -> dict[str, Any]:
        params = super()._checked_params(eval_set)
        # LightGBM ignores a name that it does not know, and at this verbosity says nothing.
        known = lightgbm.basic._ConfigAliases._get_all_param_aliases().values()
        for name in params.keys() - set().union(*known):
            raise ValueError(f"{name} is no parameter of BoostedClassifier or of LightGBM")
        return params

    def _train(
        self, objective: Any, params: dict[str, Any], train: Rows, evals: list[Rows]
    ) -> tuple[Any, int, EarlyStopping]:
        params = {"verbosity": -1, "feature_pre_filter": False} | params
        settings = params | {"objective": "none"}
        categorical: Any = list(self._categories) or "auto"
        sets: list[Any] = []
        for X, targets in (train, *evals):
            options: dict[str, Any] = {"weight": targets.weights, "reference": (sets or [None])[0]}
            sets.append(
                lightgbm.Dataset(
                    X, targets.labels, categorical_feature=categorical, params=settings, **options
                )
            )
            objective.attach(sets[-1], targets)
        stopping = EarlyStopping(objective, sets[1:], self.early_stopping_rounds)
        # With no feature to split on, LightGBM aborts under a custom objective.
        if not any(sets[0].construct().feature_num_bin(j) > 1 for j in range(train.X.shape[1])):
            empty = lightgbm.Booster(settings, sets[0])
            return lightgbm.Booster(model_str=empty.model_to_string()), 0, stopping

        def metric(outputs: np.ndarray, data: Any) -> tuple[str, float, bool]:
            return "task_loss", stopping.record(outputs, data), False

        # LightGBM drops a round in which no tree splits, so its count can fall behind.
        iterations: dict[int | None, int] = {}

        def stop(env: Any) -> None:
            iterations[env.iteration + 1] = env.model.current_iteration()
            if stopping.has_stalled():
                raise lightgbm.EarlyStopException(env.iteration, env.evaluation_result_list)

        booster = lightgbm.train(
            params, sets[0], self.n_estimators, sets[1:], feval=metric, callbacks=[stop]
        )
        kept = iterations.get(stopping.kept_rounds())
        booster = lightgbm.Booster(model_str=booster.model_to_string(kept))
        return booster, booster.current_iteration(), stopping

    def _train_on_dask(
        self, objective: Any, params: dict[str, Any], X: Any, labels: Any, weights: Any
    ) -> Any:
        # The regressor leaves labels alone; the classifier would renumber them on each worker.
        params = {"verbosity": -1} | params | {"objective": objective.on_arrays}
        model = lightgbm.DaskLGBMRegressor(n_estimators=self.n_estimators, **params)
        model.fit(X, labels, weights, categorical_feature=list(self._categories) or "auto")
        return lightgbm.Booster(model_str=model.booster_.model_to_string())

    def _raw(self, X: Any) -> np.ndarray:
        return np.asarray(self.booster_.predict(X, raw_score=True))

    def _serialized(self, extra: str, path: Path) -> bytes:
        # LightGBM skips a header line whose key it does not know, if that has only one "=".
        first, rest = self.booster_.model_to_string().split("\n", 1)
        return f"{first}\nconvfy={quote(extra, safe=' ,:[]{}')}\n{rest}".encode()

    @staticmethod
    def _deserialized(content: bytes) -> tuple[Any, str | None]:
        text = content.decode()
        found = re.search(r"^convfy=(.*)$", text, re.MULTILINE)
        return found and lightgbm.Booster(model_str=text), found and unquote(found[1])


class BoostedClassifierCV(BaseBoostedClassifierCV):
    __doc__ = BaseBoostedClassifierCV.__doc__
    _member_type = BoostedClassifier

    def _default_grid(self, rows: int) -> Grid:
        # With LightGBM's own 20 rows in a leaf, the folds of a small table could not split at all.
        leaf = min(20, max(1, rows // 20))
        return {"num_leaves": [8, 31], "colsample_bytree": [0.5, 1.0], "min_child_samples": [leaf]}
