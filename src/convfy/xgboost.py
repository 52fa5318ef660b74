"""The loss for XGBoost."""

import json
import re
from collections.abc import Iterable, Sized
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import xgboost

from convfy._estimators.boosting.classifier import BaseBoostedClassifier
from convfy._estimators.boosting.early_stopping import EarlyStopping
from convfy._estimators.boosting.features import (
    Categories,
    allowed_names,
    dense_blocks,
    must_stay_sparse,
    with_zeros,
)
from convfy._estimators.boosting.model_file import verify_checksum
from convfy._estimators.boosting.objective import BaseObjective
from convfy._estimators.boosting.settings import BoosterSettings
from convfy._estimators.boosting.trees import Contributions, TrainingSet
from convfy._estimators.boosting.tuned import BaseBoostedClassifierCV, Grid

__all__ = ["BoostedClassifier", "BoostedClassifierCV", "Contributions", "Objective"]

# A model ends with the three numbers of XGBoost's version, in JSON or in UBJSON.
_LAST_ENTRY = rb'version(":\s*\[[\d,\s]+\]\s*|\[#L.{8}(i.){3})}\Z'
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
        return self._on_data(outputs, data, not xgboost.collective.is_distributed())

    def metric(self, outputs: np.ndarray, data: Any) -> tuple[str, float]:
        """The task's loss, for `custom_metric`."""
        return "task_loss", self.mean_task_loss(outputs, data)

    def params(self) -> dict[str, Any]:
        # The built-in metrics would misread these scores.
        return {"num_target": len(self.start), "base_score": 0, "disable_default_eval_metric": True}

    def _damping(self, size: int) -> float:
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

    def _named_params(self, settings: BoosterSettings) -> dict[str, Any]:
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
        return options | {"data": with_zeros(X)}

    def _finished(self, booster: Any) -> Any:
        """Return the booster with the names of its categories."""
        if self._categories:
            _name_categories(booster, self._categories)
        return booster

    def _train(
        self,
        objective: Any,
        settings: BoosterSettings,
        train: TrainingSet,
        evals: list[TrainingSet],
    ) -> tuple[Any, int, EarlyStopping]:
        self._zeros_are_missing = must_stay_sparse(train.X)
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
        self, objective: Any, settings: BoosterSettings, X: Any, labels: Any, weights: Any
    ) -> Any:
        from distributed import default_client
        from xgboost import dask

        client, self._zeros_are_missing = default_client(), must_stay_sparse(X)
        data = dask.DaskDMatrix(client, label=labels, weight=weights, **self._matrix_options(X))
        trained = dask.train(
            client, self._named_params(settings), data, settings.rounds, obj=objective
        )
        return self._finished(trained["booster"])

    def _raw(self, X: Any) -> np.ndarray:
        # A model that does not say how it was fitted takes each kind of matrix as it always did.
        blocks = dense_blocks(X) if self._zeros_are_missing is False else [X]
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
        booster = self.booster_.copy()
        booster.set_attr(convfy=extra)
        return bytes(booster.save_raw("json" if path.suffix == ".json" else "ubj"))

    @staticmethod
    def _deserialized(content: bytes) -> tuple[Any, str | None]:
        content = content.rstrip()  # an editor may have added a line end
        # XGBoost reads past the end of a cut file.
        if not verify_checksum(content) and not re.search(_LAST_ENTRY, content[-100:], re.DOTALL):
            raise ValueError("it does not end as an XGBoost model does")
        booster = xgboost.Booster(model_file=bytearray(content))
        extra = booster.attr("convfy")
        booster.set_attr(convfy=None)
        return booster, extra


class BoostedClassifierCV(BaseBoostedClassifierCV):
    __doc__ = BaseBoostedClassifierCV.__doc__
    _member_type = BoostedClassifier

    def _default_grid(self, rows: int) -> Grid:
        return {"max_depth": [3, 6], "colsample_bytree": [0.5, 1.0]}


def _name_categories(booster: xgboost.Booster, categories: Categories) -> None:
    """Tell the booster which text each index stands for, so that it recodes a DataFrame.

    XGBoost has no call for this, but its model format has a place for the names.
    """
    columns = [categories.get(place, []) for place in range(booster.num_features())]
    # XGBoost mixes up names that are not ASCII. With only an empty name it refuses them all.
    columns = [names if "".join(names).isascii() else [""] for names in columns]
    document = json.loads(booster.save_raw("json"))
    trees = document["learner"]["gradient_booster"]
    trees = trees.get("gbtree", trees)  # DART holds its trees one level down
    trees["model"]["cats"] = {
        "enc": [
            {"offsets": _offsets(names) if names else [], "values": list("".join(names).encode())}
            for names in columns
        ],
        "feature_segments": _offsets(columns),
        "sorted_idx": [index for names in columns for index in range(len(names))],
    }
    booster.load_model(bytearray(json.dumps(document).encode()))


def _offsets(parts: Iterable[Sized]) -> list[int]:
    return list(accumulate(map(len, parts), initial=0))
