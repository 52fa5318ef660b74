"""The boosted classifier, apart from either library's training calls."""

import os
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.utils.validation import check_consistent_length, check_is_fitted

from convfy._dask import is_dask, split_like
from convfy._estimators.boosting import model_file
from convfy._estimators.boosting.early_stopping import EarlyStopping
from convfy._estimators.boosting.model_file import replace_file
from convfy._estimators.boosting.objective import BaseObjective
from convfy._estimators.boosting.settings import OWN_NAMES, BoosterSettings, read_settings
from convfy._estimators.boosting.trees import TrainingSet, TreeClassifier
from convfy._estimators.training import TrainingLabels, default_strength
from convfy._labels.cost_columns import TaskOrCosts, costs_from, is_cost_function
from convfy._serialization import UnregisteredError
from convfy.entropies import Entropy
from convfy.loss import ConvFY

_STORED = (
    "_coding",
    "_categories",
    "_zeros_are_missing",
    "has_row_costs_",
    "_cost_function",
    "start_",
    "n_features_in_",
    "feature_names_in_",
    "n_iter_",
    "evals_result_",
)


class BaseBoostedClassifier(TreeClassifier):
    """Gradient-boosted trees, trained for a task that has one class in each row.

    Text and categorical columns of a pandas, Polars or Arrow table are used as categories, and NaN
    as missing. Given a Dask array or DataFrame, it trains on the current Dask client.

    Args:
        task: the discrete loss; `ZeroOne()` by default. Or a function from X to costs per row.
        strength: how far the task shapes the loss. At 0 this is the library's own objective,
            followed by the Bayes decision. The default is 1, or 0 with costs per row, so that
            other costs can be passed at prediction.
        entropy: "shannon", "squared", "tsallis" or an `Entropy`.
        n_estimators: the number of rounds.
        early_stopping_rounds: stop after this many rounds that do not lower the task's loss on
            the last `eval_set`, and keep the best round. The surrogate loss breaks ties.
        random_state: the library's seed.
        reject_label: as for `ConvFYClassifier`.
        class_prior: likewise.
        **params: the library's own parameters, such as `max_depth`, under any of their names.

    Attributes:
        booster_: the library's model. Its raw outputs leave out `start_`.
        start_: the starting outputs: the scores for the class prior.
        n_iter_: the number of rounds that were kept.
        evals_result_: the task's loss on each `eval_set` after each round.
    """

    _objective_type: ClassVar[type[BaseObjective]]
    _reserved: ClassVar[tuple[str, ...]]
    """The main names of the library's parameters that the objective sets."""

    booster_: Any
    start_: np.ndarray
    n_iter_: int
    evals_result_: list[list[float]]

    def __init__(
        self,
        task: TaskOrCosts = None,
        *,
        strength: float | None = None,
        entropy: str | Entropy = "shannon",
        n_estimators: int = 100,
        early_stopping_rounds: int | None = None,
        random_state: int | np.random.RandomState | None = None,
        reject_label: Any = None,
        class_prior: Any = None,
        **params: Any,
    ) -> None:
        self.task = task
        self.strength = strength
        self.entropy = entropy
        self.n_estimators = n_estimators
        self.early_stopping_rounds = early_stopping_rounds
        self.random_state = random_state
        self.reject_label = reject_label
        self.class_prior = class_prior
        if params:
            self._params = params

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {**super().get_params(deep), **getattr(self, "_params", {})}

    def set_params(self, **params: Any) -> Self:
        names = super().get_params(deep=False)
        own = {name: params.pop(name) for name in names if name in params}
        if params:
            self._params = getattr(self, "_params", {}) | params
        super().set_params(**own)
        return self

    @staticmethod
    @abstractmethod
    def _main_name(name: str) -> str:
        """Return one name for all aliases of a parameter: the classifier's own, if it has one."""

    @abstractmethod
    def _train(
        self,
        objective: Any,
        settings: BoosterSettings,
        train: TrainingSet,
        evals: list[TrainingSet],
    ) -> tuple[Any, int, EarlyStopping]:
        """Return the booster cut to its best round, that round, and the evaluations."""

    @abstractmethod
    def _train_on_dask(
        self, objective: Any, settings: BoosterSettings, X: Any, labels: Any, weights: Any
    ) -> Any:
        """Return the booster."""

    @abstractmethod
    def _raw(self, X: Any) -> np.ndarray:
        """Return the booster's raw outputs for a float matrix."""

    @abstractmethod
    def _raw_contributions(self, X: Any) -> np.ndarray:
        """Return the booster's TreeSHAP values, with the features on the last axis."""

    @abstractmethod
    def _serialized(self, extra: str, path: Path) -> bytes:
        """Return the library's model file, with `extra` inside it."""

    @staticmethod
    @abstractmethod
    def _deserialized(content: bytes) -> tuple[Any, str | None]:
        """Return the booster in a model file, and any `extra`."""

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        costs: Any = None,
        *,
        eval_set: Sequence[tuple[Any, ...]] | None = None,
    ) -> Self:
        """Fit the trees. Each of `eval_set` is `(X, y)`, and may go on with weights and costs."""
        eval_set = eval_set or ()
        if not all(isinstance(entry, tuple | list) and 2 <= len(entry) <= 4 for entry in eval_set):
            raise ValueError("eval_set must be a list of (X, y), each with any weights and costs")
        if is_dask(X) and eval_set:
            raise ValueError("eval_set does not work with Dask collections")
        settings = self._settings(eval_set)
        train = self._read_training(X, y, sample_weight, costs)
        return self._fit_rows(
            settings, train, [self._read_eval(train.targets, *it) for it in eval_set]
        )

    def _fit_rows(
        self, settings: BoosterSettings, train: TrainingSet, evals: list[TrainingSet]
    ) -> Self:
        X, targets = train
        strength = default_strength(self.strength, targets.costs is not None)
        objective = self._objective_type(
            targets.coding.task, strength=strength, entropy=self.entropy
        )
        objective.start, objective.weight_unit = targets.start(objective.loss), 1.0
        settings = settings._replace(params=settings.params | objective.params())
        if not is_dask(X):
            self.booster_, self.n_iter_, stopping = self._train(objective, settings, train, evals)
            self._curves = stopping.curves
        else:
            columns = (split_like(X, it) for it in (objective.share(targets), targets.weights))
            self.booster_ = self._train_on_dask(objective, settings, X, *columns)
            self.n_iter_, self._curves = settings.rounds, []
        self.evals_result_ = [[task_loss for task_loss, _ in curve] for curve in self._curves]
        self.start_ = objective.start
        self._set_fitted(targets, objective.loss)
        return self

    def _settings(self, eval_set: Sequence[Any]) -> BoosterSettings:
        given = {name: getattr(self, name) for name in OWN_NAMES} | getattr(self, "_params", {})
        settings = read_settings(given, self._main_name, self._reserved)
        if settings.patience and not eval_set:
            raise ValueError("early_stopping_rounds needs an eval_set in fit")
        return settings

    def _read_eval(
        self, train: TrainingLabels, X: Any, y: Any, weights: Any = None, costs: Any = None
    ) -> TrainingSet:
        if costs is None and is_cost_function(self.task):
            costs = costs_from(self.task, X, train.coding.classes)
        if (costs is None) != (train.costs is None):
            raise ValueError(
                "eval_set needs costs, as (X, y, weights, costs), exactly when fit has them"
            )
        try:
            check_consistent_length(X, y)
            targets = TrainingLabels.read(train.coding, y, weights, costs, self.class_prior)
            return TrainingSet.counted(self._read_features(X), targets)
        except ValueError as error:
            raise ValueError(f"in eval_set: {error}") from error

    def _outputs_of(self, X: Any) -> np.ndarray:
        return np.asarray(self._raw(X).reshape(X.shape[0], len(self.start_)) + self.start_)

    def _contributions_of(self, X: Any) -> np.ndarray:
        parts = self._raw_contributions(X).reshape(X.shape[0], len(self.start_), -1)
        parts = parts.transpose(0, 2, 1).astype(np.float64)
        parts[:, -1] += self.start_
        return parts

    def save_model(self, path: str | os.PathLike[str]) -> None:
        """Write the library's own model file, with all else that `load_model` needs.

        If writing fails, an earlier file of that name stays whole.
        """
        check_is_fitted(self)
        state = {name: getattr(self, name) for name in _STORED if hasattr(self, name)}
        state |= {"params": self.get_params(), "loss": [self.loss_.strength, self.loss_.entropy]}
        if hasattr(self.class_prior, "items"):  # such as a pandas Series
            state["params"]["class_prior"] = dict(self.class_prior.items())
        content = self._serialized(model_file.dumps(state), Path(path))
        replace_file(Path(path), [model_file.with_checksum(content)])

    @classmethod
    def load_model(cls, path: str | os.PathLike[str]) -> Self:
        """Return the classifier that `save_model` wrote. Call it on the class.

        A file that is cut or damaged raises ValueError.
        """
        content = Path(path).read_bytes()
        try:
            return cls._from_file(content)
        except (model_file.OtherFileError, UnregisteredError, MemoryError):
            raise
        except Exception as error:  # damage can make a parser raise anything
            raise ValueError(
                f"{path} is cut, damaged or not a model file of {cls.__module__}: {error}"
            ) from error

    @classmethod
    def _from_file(cls, content: bytes) -> Self:
        booster, extra = cls._deserialized(content)
        state = model_file.loads(extra)
        model = cls(**state["params"])
        for name in state.keys() & _STORED:
            setattr(model, name, state[name])
        model.booster_, model.loss_ = booster, ConvFY(model.task_, *state["loss"])
        return model
