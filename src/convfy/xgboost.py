"""The loss for XGBoost."""

from pathlib import Path
from typing import Any

import numpy as np
import xgboost

from convfy.boosting import xgboost_file, zeros
from convfy.boosting.classifier import BaseBoostedClassifier
from convfy.boosting.early_stopping import EarlyStopping
from convfy.boosting.features import allowed_names
from convfy.boosting.objective import BaseObjective
from convfy.boosting.settings import Settings
from convfy.boosting.trees import Contributions, Rows
from convfy.boosting.tuned import BaseBoostedClassifierCV, Grid

__all__ = ["BoostedClassifier", "BoostedClassifierCV", "Contributions", "Objective"]

_MAIN_NAMES = {
    "eta": "learning_rate",
    "gamma": "min_split_loss",
    "lambda": "reg_lambda",
    "alpha": "reg_alpha",
    "nthread": "n_jobs",
    "seed": "random_state",
    "num_boost_round": "n_estimators",
}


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

    _zeros_are_missing: bool | None = None
    """Whether the trees were grown without the zeros. Models of format 1 do not say."""

    @staticmethod
    def _main_name(name: str) -> str:
        return _MAIN_NAMES.get(name, name)

    def _column_names(self) -> dict[str, str]:
        """Return, for each column of a table, the name by which XGBoost knows it."""
        names = getattr(self, "feature_names_in_", ())
        return dict(zip(names, allowed_names(names, r"[\0-\x1f\[\]<]"), strict=True))

    def _named_params(self, settings: Settings) -> dict[str, Any]:
        """Return the parameters, with XGBoost's names for the columns that constraints name."""
        params, names = dict(settings.params), self._column_names()
        if isinstance(signs := params.get("monotone_constraints"), dict):
            params["monotone_constraints"] = {names.get(it, it): signs[it] for it in signs}
        if not isinstance(groups := params.get("interaction_constraints", ""), str):
            params["interaction_constraints"] = [
                [names.get(it, it) for it in one] for one in groups
            ]
        return params

    def _matrix_options(self, X: Any) -> dict[str, Any]:
        """Return the arguments of a DMatrix for these features."""
        kinds = ["c" if place in self._categories else "q" for place in range(self.n_features_in_)]
        names = list(self._column_names().values()) or None
        options = {
            "feature_names": names,
            "feature_types": kinds,
            "enable_categorical": True,
        }
        if self._zeros_are_missing:
            return options | {"data": X, "missing": 0.0}
        return options | {"data": zeros.with_zeros(X)}

    def _finished(self, booster: Any) -> Any:
        """Return the booster with the names of its categories."""
        if self._categories:
            xgboost_file.name_categories(booster, self._categories)
        return booster

    def _train(
        self, objective: Any, settings: Settings, train: Rows, evals: list[Rows]
    ) -> tuple[Any, int, EarlyStopping]:
        self._zeros_are_missing = zeros.must_stay_sparse(train.X)
        sets = []
        for X, targets in (train, *evals):
            weights = targets.weights if (targets.weights != 1).any() else None
            sets.append(
                xgboost.DMatrix(label=targets.labels, weight=weights, **self._matrix_options(X))
            )
            objective.attach(sets[-1], targets)
        stopping = EarlyStopping(objective, sets[1:], settings.patience)
        booster = xgboost.train(
            self._named_params(settings),
            sets[0],
            settings.rounds,
            evals=[(data, str(index)) for index, data in enumerate(sets[1:])],
            obj=objective,
            custom_metric=lambda outputs, data: ("task_loss", stopping.record(outputs, data)),
            callbacks=[_Stop(stopping)],
            verbose_eval=False,
        )
        kept = stopping.kept_rounds() or settings.rounds
        return self._finished(booster[:kept]), kept, stopping

    def _train_on_dask(
        self, objective: Any, settings: Settings, X: Any, labels: Any, weights: Any
    ) -> Any:
        from distributed import default_client
        from xgboost import dask

        client, self._zeros_are_missing = default_client(), zeros.must_stay_sparse(X)
        data = dask.DaskDMatrix(client, label=labels, weight=weights, **self._matrix_options(X))
        trained = dask.train(
            client, self._named_params(settings), data, settings.rounds, obj=objective
        )
        return self._finished(trained["booster"])

    def _raw(self, X: Any) -> np.ndarray:
        # A model that does not say how it was fitted takes each kind of matrix as it always did.
        blocks = zeros.dense_blocks(X) if self._zeros_are_missing is False else [X]
        missing = 0.0 if self._zeros_are_missing else np.nan
        return np.concatenate(
            [
                self.booster_.inplace_predict(it, predict_type="margin", missing=missing)
                for it in blocks
            ]
        )

    def _raw_contributions(self, X: Any) -> np.ndarray:
        options = self._matrix_options(X) | ({"data": X} if self._zeros_are_missing is None else {})
        data = xgboost.DMatrix(**options | {"feature_names": self.booster_.feature_names})
        return np.asarray(self.booster_.predict(data, pred_contribs=True))

    def _gains(self) -> np.ndarray:
        gains = self.booster_.get_score(importance_type="total_gain")
        names = self.booster_.feature_names or [f"f{it}" for it in range(self.n_features_in_)]
        return np.array([gains.get(name, 0.0) for name in names])

    def _serialized(self, extra: str, path: Path) -> bytes:
        return xgboost_file.write(self.booster_, extra, is_json=path.suffix == ".json")

    @staticmethod
    def _deserialized(content: bytes) -> tuple[Any, str | None]:
        return xgboost_file.read(content)


class BoostedClassifierCV(BaseBoostedClassifierCV):
    __doc__ = BaseBoostedClassifierCV.__doc__
    _member_type = BoostedClassifier

    def _default_grid(self, rows: int) -> Grid:
        return {"max_depth": [3, 6], "colsample_bytree": [0.5, 1.0]}
