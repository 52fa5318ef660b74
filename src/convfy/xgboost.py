"""The loss for XGBoost."""

from pathlib import Path
from typing import Any

import numpy as np
import xgboost

from convfy.boosting.classifier import BaseBoostedClassifier
from convfy.boosting.early_stopping import EarlyStopping
from convfy.boosting.objective import BaseObjective
from convfy.boosting.trees import Rows
from convfy.boosting.tuned import BaseBoostedClassifierCV, Grid

__all__ = ["BoostedClassifier", "BoostedClassifierCV", "Objective"]


class Objective(BaseObjective):
    """The `obj` for `xgboost.train`, with the matching `metric`. See docs/boosting.md."""

    def __call__(self, outputs: np.ndarray, data: Any) -> tuple[np.ndarray, np.ndarray]:
        if not len(outputs):  # a Dask worker without rows
            return outputs, outputs
        return self.on_data(outputs, data, not xgboost.collective.is_distributed())

    def metric(self, outputs: np.ndarray, data: Any) -> tuple[str, float]:
        """The task's loss, for `custom_metric`."""
        return "task_loss", self.mean_task_loss(outputs, data)

    def params(self) -> dict[str, Any]:
        # The built-in metrics would misread these scores.
        return {"num_target": len(self.start), "base_score": 0, "disable_default_eval_metric": True}

    def damping(self, size: int) -> float:
        return 2.0


class _Stop(xgboost.callback.TrainingCallback):
    def __init__(self, stopping: EarlyStopping) -> None:
        self._stopping = stopping

    def after_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        return self._stopping.has_stalled()


class BoostedClassifier(BaseBoostedClassifier):
    __doc__ = BaseBoostedClassifier.__doc__
    _objective_type = Objective
    _reserved = (
        "objective",
        "num_class",
        "num_target",
        "base_score",
        "eval_metric",
        "class_weight",
        "scale_pos_weight",
        "missing",
    )

    def _matrix_options(self) -> dict[str, Any]:
        kinds = ["c" if place in self._categories else "q" for place in range(self.n_features_in_)]
        return {"feature_types": kinds, "enable_categorical": True}

    def _train(
        self, objective: Any, params: dict[str, Any], train: Rows, evals: list[Rows]
    ) -> tuple[Any, int, EarlyStopping]:
        sets = []
        for X, targets in (train, *evals):
            options = {"weight": targets.weights if (targets.weights != 1).any() else None}
            sets.append(xgboost.DMatrix(X, targets.labels, **options, **self._matrix_options()))
            objective.attach(sets[-1], targets)
        stopping = EarlyStopping(objective, sets[1:], self.early_stopping_rounds)
        booster = xgboost.train(
            params,
            sets[0],
            self.n_estimators,
            evals=[(data, str(index)) for index, data in enumerate(sets[1:])],
            obj=objective,
            custom_metric=lambda outputs, data: ("task_loss", stopping.record(outputs, data)),
            callbacks=[_Stop(stopping)],
            verbose_eval=False,
        )
        kept = stopping.kept_rounds() or self.n_estimators
        return booster[:kept], kept, stopping

    def _train_on_dask(
        self, objective: Any, params: dict[str, Any], X: Any, labels: Any, weights: Any
    ) -> Any:
        from distributed import default_client
        from xgboost import dask

        client = default_client()
        data = dask.DaskDMatrix(client, X, labels, weight=weights, **self._matrix_options())
        return dask.train(client, params, data, self.n_estimators, obj=objective)["booster"]

    def _raw(self, X: Any) -> np.ndarray:
        return np.asarray(self.booster_.inplace_predict(X, predict_type="margin"))

    def _serialized(self, extra: str, path: Path) -> bytes:
        booster = self.booster_.copy()
        booster.set_attr(convfy=extra)
        return bytes(booster.save_raw("json" if path.suffix == ".json" else "ubj"))

    @staticmethod
    def _deserialized(content: bytes) -> tuple[Any, str | None]:
        booster = xgboost.Booster(model_file=bytearray(content))
        return booster, booster.attr("convfy")


class BoostedClassifierCV(BaseBoostedClassifierCV):
    __doc__ = BaseBoostedClassifierCV.__doc__
    _member_type = BoostedClassifier

    def _default_grid(self, rows: int) -> Grid:
        return {"max_depth": [3, 6], "colsample_bytree": [0.5, 1.0]}
