"""The boosted classifier, apart from either library's training calls."""

import os
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.utils.validation import check_consistent_length, check_is_fitted

from convfy.boosting import storage
from convfy.boosting.early_stopping import EarlyStopping
from convfy.boosting.features import is_dask
from convfy.boosting.objective import BaseObjective
from convfy.boosting.trees import Rows, TreeClassifier
from convfy.entropies import Entropy
from convfy.errors import whole_number
from convfy.loss import ConvFY
from convfy.sklearn.defaults import default_strength
from convfy.sklearn.training import Targets
from convfy.tasks import Task

_STORED = (
    "_coding",
    "_categories",
    "has_row_costs_",
    "start_",
    "n_features_in_",
    "feature_names_in_",
    "n_iter_",
    "evals_result_",
)


class BaseBoostedClassifier(TreeClassifier):
    """Gradient-boosted trees, trained for a task that has one class in each row.

    Text and categorical columns of a DataFrame are used as categories, and NaN as missing. Given a
    Dask array or DataFrame, it trains on the current Dask client.

    Args:
        task: the discrete loss; `ZeroOne()` by default.
        strength: how far the task shapes the loss. At 0 this is the library's own objective,
            followed by the Bayes decision. The default is 1, or 0 with costs per row, so that
            other costs can be passed at prediction.
        entropy: "shannon", "squared", "tsallis" or an `Entropy`.
        n_estimators: the number of rounds.
        early_stopping_rounds: stop after this many rounds that do not lower the task's loss on
            the last `eval_set`, and keep the best round. The surrogate loss breaks ties.
        random_state: the library's seed.
        reject_label: as for `ConvFYClassifier`.
        **params: the library's own parameters, such as `learning_rate` or `max_depth`.

    Attributes:
        booster_: the library's model. Its raw outputs leave out `start_`.
        start_: the starting outputs: the scores for the class prior.
        n_iter_: the number of rounds that were kept.
        evals_result_: the task's loss on each `eval_set` after each round.
    """

    _objective_type: ClassVar[type[BaseObjective]]
    _reserved: ClassVar[tuple[str, ...]]
    """The library's parameters, with their aliases, that the objective sets."""

    booster_: Any
    start_: np.ndarray
    n_iter_: int
    evals_result_: list[list[float]]

    def __init__(
        self,
        task: Task | None = None,
        *,
        strength: float | None = None,
        entropy: str | Entropy = "shannon",
        n_estimators: int = 100,
        early_stopping_rounds: int | None = None,
        random_state: int | np.random.RandomState | None = None,
        reject_label: Any = None,
        **params: Any,
    ) -> None:
        self.task = task
        self.strength = strength
        self.entropy = entropy
        self.n_estimators = n_estimators
        self.early_stopping_rounds = early_stopping_rounds
        self.random_state = random_state
        self.reject_label = reject_label
        if params:
            self._params = params

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {**super().get_params(deep), **getattr(self, "_params", {})}

    def set_params(self, **params: Any) -> Self:
        own = {name: params.pop(name) for name in self._get_param_names() if name in params}
        if params:
            self._params = getattr(self, "_params", {}) | params
        super().set_params(**own)
        return self

    @abstractmethod
    def _train(
        self, objective: Any, params: dict[str, Any], train: Rows, evals: list[Rows]
    ) -> tuple[Any, int, EarlyStopping]:
        """Return the booster cut to its best round, that round, and the evaluations."""

    @abstractmethod
    def _train_on_dask(
        self, objective: Any, params: dict[str, Any], X: Any, labels: Any, weights: Any
    ) -> Any:
        """Return the booster."""

    @abstractmethod
    def _raw(self, X: Any) -> np.ndarray:
        """Return the booster's raw outputs for a float matrix."""

    @abstractmethod
    def _serialized(self, extra: str, path: Path) -> bytes:
        """Return the library's model file, with `extra` inside it."""

    @staticmethod
    @abstractmethod
    def _deserialized(content: bytes) -> tuple[Any, str | None]:
        """Undo `_serialized`."""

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
        if is_dask(X) and (eval_set or costs is not None):
            raise ValueError("eval_set and costs per row do not work with Dask collections")
        params = self._checked_params(eval_set)
        train = self._read_training(X, y, sample_weight, costs)
        return self._fit_rows(
            params, train, [self._read_eval(train.targets, *it) for it in eval_set]
        )

    def _fit_rows(self, params: dict[str, Any], train: Rows, evals: list[Rows]) -> Self:
        X, targets = train
        strength = default_strength(self.strength, targets.costs is not None)
        objective = self._objective_type(
            targets.coding.task, strength=strength, entropy=self.entropy
        )
        objective.start, objective.weight_unit = targets.start(objective.loss), 1.0
        params |= objective.params()
        if not is_dask(X):
            self.booster_, self.n_iter_, stopping = self._train(objective, params, train, evals)
            self._curves = stopping.curves
        else:
            import dask.array

            columns = (
                dask.array.from_array(a, (X.chunks[0],)) for a in (targets.labels, targets.weights)
            )
            self.booster_ = self._train_on_dask(objective, params, X, *columns)
            self.n_iter_, self._curves = self.n_estimators, []
        self.evals_result_ = [[task_loss for task_loss, _ in curve] for curve in self._curves]
        self.start_ = objective.start
        self._set_fitted(targets, objective.loss)
        return self

    def _checked_params(self, eval_set: Sequence[Any]) -> dict[str, Any]:
        whole_number("n_estimators", self.n_estimators, 1)
        if self.early_stopping_rounds is not None:
            whole_number("early_stopping_rounds", self.early_stopping_rounds, 1)
            if not eval_set:
                raise ValueError("early_stopping_rounds needs an eval_set in fit")
        params = dict(getattr(self, "_params", {}))
        for name in params.keys() & self._reserved:
            raise ValueError(
                f"{name}={params[name]!r} cannot be used: the task sets the objective and its "
                "metric, and carries any costs of the classes; a missing value is NaN"
            )
        kinds = {params.get(name) for name in ("booster", "boosting", "boosting_type", "boost")}
        if "gblinear" in kinds:
            raise ValueError("booster='gblinear' has no trees: use convfy.sklearn.ConvFYClassifier")
        if self.early_stopping_rounds and ("dart" in kinds or params.get("rate_drop")):
            raise ValueError("DART changes earlier trees, so early stopping cannot keep a round")
        if isinstance(self.random_state, np.random.RandomState):
            return params | {"seed": int(self.random_state.randint(2**31 - 1))}
        return params if self.random_state is None else params | {"seed": self.random_state}

    def _read_eval(
        self, train: Targets, X: Any, y: Any, weights: Any = None, costs: Any = None
    ) -> Rows:
        if (costs is None) != (train.costs is None):
            raise ValueError(
                "eval_set needs costs, as (X, y, weights, costs), exactly when fit has them"
            )
        try:
            check_consistent_length(X, y)
            targets = Targets.read(train.coding, y, weights, costs)
            return Rows.counted(self._read_features(X), targets)
        except ValueError as error:
            raise ValueError(f"in eval_set: {error}") from error

    def _outputs_of(self, X: Any) -> np.ndarray:
        return np.asarray(self._raw(X).reshape(X.shape[0], len(self.start_)) + self.start_)

    def save_model(self, path: str | os.PathLike[str]) -> None:
        """Write the library's own model file, with all else that `load_model` needs."""
        check_is_fitted(self)
        state = {name: getattr(self, name) for name in _STORED if hasattr(self, name)}
        state |= {"params": self.get_params(), "loss": [self.loss_.strength, self.loss_.entropy]}
        Path(path).write_bytes(self._serialized(storage.dumps(state), Path(path)))

    @classmethod
    def load_model(cls, path: str | os.PathLike[str]) -> Self:
        """Return the classifier that `save_model` wrote. Call it on the class."""
        booster, extra = cls._deserialized(Path(path).read_bytes())
        state = storage.loads(extra)
        model = cls(**state["params"])
        for name in state.keys() & _STORED:
            setattr(model, name, state[name])
        model.booster_, model.loss_ = booster, ConvFY(model.task_, *state["loss"])
        return model
