"""The boosted classifier that tunes itself."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.model_selection import ParameterGrid

from convfy._arrays.types import SameArray
from convfy._checks import whole_number
from convfy._dask import is_dask
from convfy._estimators.boosting.classifier import BaseBoostedClassifier
from convfy._estimators.boosting.early_stopping import BestRound
from convfy._estimators.boosting.trees import TrainingSet, TreeClassifier
from convfy._estimators.training import default_strength
from convfy._estimators.tuning import Fold, progress_bar, weighted_folds
from convfy._labels.cost_columns import TaskOrCosts
from convfy.blending import blend_weights
from convfy.entropies import Entropy
from convfy.loss import ConvFY

Grid = Mapping[str, Sequence[Any]]

_COLUMNS = {"_categories", "_category_values", "n_features_in_", "feature_names_in_"}


class BaseBoostedClassifierCV(TreeClassifier):
    """An average of boosted classifiers, weighted by the task's cross-validated loss.

    Each candidate of the grid gets the number of rounds at which its loss, over all folds, is
    least. Those that the folds cannot tell from the best one are fitted on all rows, and their
    scores are averaged by `blend_weights`. It takes the data that `BoostedClassifier` does, but
    not on Dask.

    Args:
        task: the discrete loss; `ZeroOne()` by default.
        strength: that of each candidate for which the grid gives none. The default is 4, or 0 with
            costs per row, so that other costs can be passed at prediction.
        entropy: "shannon", "squared", "tsallis" or an `Entropy`.
        param_grid: as for GridSearchCV, over `strength` and the library's own parameters. A
            fixed one is a list of one value. By default, trees of two sizes, each with all or
            half of the columns.
        cv: a splitter, or a number of shuffled folds: stratified, or by `groups` if `fit` gets any.
        n_estimators: the most rounds.
        early_stopping_rounds: a fold ends after this many rounds that do not lower its loss.
        random_state: the seed of the folds and of the library.
        n_jobs: the library's number of threads.
        reject_label: as for `ConvFYClassifier`.
        class_prior: likewise.
        verbose: whether to show a progress bar. By default, on a terminal when the work is long.

    Attributes:
        candidates_: the settings of each candidate, with its `n_estimators`.
        losses_: the task's mean held-out loss of each candidate. Each fold counts at its own best
            round, so this is a little optimistic.
        weights_: the weight of each candidate in the average.
        estimators_: the fitted `BoostedClassifier` of each candidate, or None at weight 0.
        best_params_: the settings of the best candidate.
    """

    _member_type: ClassVar[type[BaseBoostedClassifier]]
    __metadata_request__fit: ClassVar = {"groups": True}
    verbose: bool | None = None  # older pickles lack it

    def __init__(
        self,
        task: TaskOrCosts = None,
        *,
        strength: float | None = None,
        entropy: str | Entropy = "shannon",
        param_grid: Grid | Sequence[Grid] | None = None,
        cv: Any = 3,
        n_estimators: int = 300,
        early_stopping_rounds: int = 50,
        random_state: int | np.random.RandomState | None = 0,
        n_jobs: int | None = None,
        reject_label: Any = None,
        class_prior: Any = None,
        verbose: bool | None = None,
    ) -> None:
        self.task = task
        self.strength = strength
        self.entropy = entropy
        self.param_grid = param_grid
        self.cv = cv
        self.n_estimators = n_estimators
        self.early_stopping_rounds = early_stopping_rounds
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.reject_label = reject_label
        self.class_prior = class_prior
        self.verbose = verbose

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, costs: Any = None, groups: Any = None
    ) -> Self:
        """Cross-validate the candidates, and fit the best ones on all rows."""
        if is_dask(X):
            raise ValueError("cross-validation does not work with Dask: use BoostedClassifier")
        whole_number("early_stopping_rounds", self.early_stopping_rounds, 1)
        rows = self._read_training(X, y, sample_weight, costs)
        candidates = self._candidates(rows)
        folds = weighted_folds(self.cv, rows.X, y, rows.targets, groups, self.random_state)
        with progress_bar("tuning", len(candidates) * len(folds), self.verbose) as bar:
            results = [self._validate(it, rows, folds, bar.update) for it in candidates]
        losses, rounds = zip(*results, strict=True)
        row_weights = np.concatenate([rows.targets.weights[test] for _, test in folds])
        self.candidates_ = [
            settings | {"n_estimators": count}
            for settings, count in zip(candidates, rounds, strict=True)
        ]
        self.losses_ = np.average(losses, axis=1, weights=row_weights)
        self.weights_ = blend_weights(losses, row_weights)
        self.best_params_ = self.candidates_[self.losses_.argmin()]
        self.estimators_ = [
            self._fit_member(settings, rows) if weight else None
            for settings, weight in zip(self.candidates_, self.weights_, strict=True)
        ]
        strength = float(self.weights_ @ [settings["strength"] for settings in candidates])
        self._set_fitted(rows.targets, ConvFY(rows.targets.coding.task, strength, self.entropy))
        return self

    @abstractmethod
    def _default_grid(self, rows: int) -> Grid:
        """Return the library's grid for a table of this many rows."""

    def _candidates(self, rows: TrainingSet) -> list[dict[str, Any]]:
        given = self.param_grid
        grid = ParameterGrid(self._default_grid(rows.X.shape[0]) if given is None else given)
        if not len(grid):
            raise ValueError("param_grid has no candidates")
        main_name = self._member_type._main_name
        shared = {"task", "entropy", "n_estimators", "early_stopping_rounds"}
        shared |= {"reject_label", "class_prior"}
        if found := shared.intersection(main_name(name) for it in grid for name in it):
            raise ValueError(
                f"all candidates share {min(found)}: pass it by name, not in param_grid"
            )
        strength = default_strength(self.strength, rows.targets.costs is not None, usual=4.0)
        return [
            settings if settings.get("strength") is not None else settings | {"strength": strength}
            for settings in grid
        ]

    def _validate(
        self,
        settings: dict[str, Any],
        rows: TrainingSet,
        folds: list[Fold],
        report: Callable[[], Any],
    ) -> tuple[np.ndarray, int]:
        """Return the task's loss of each held-out row, and the best number of rounds."""
        names = "n_estimators", "early_stopping_rounds"
        settings = settings | {name: getattr(self, name) for name in names}
        losses, curves = [], []
        for train, test in folds:
            held_out = rows.take(test)
            member = self._fit_member(settings, rows.take(train), held_out)
            losses.append(held_out.targets.task_loss(member.loss_, member._outputs_of(held_out.X)))
            curves.append(np.array(member._curves[0] or [(0, 0)]) * held_out.targets.weights.sum())
            report()
        # A fold that has ended keeps its last loss.
        rounds = np.arange(max(map(len, curves)))
        total = np.sum([curve.take(rounds, axis=0, mode="clip") for curve in curves], axis=0)
        return np.concatenate(losses), BestRound(total).number

    def _fit_member(self, settings: dict[str, Any], train: TrainingSet, *evals: TrainingSet) -> Any:
        names = "task", "entropy", "random_state", "n_jobs", "reject_label", "class_prior"
        main_name = self._member_type._main_name
        in_grid = {main_name(name) for name in settings}
        shared = {name: getattr(self, name) for name in names if main_name(name) not in in_grid}
        shared = {name: value for name, value in shared.items() if value is not None}
        member = self._member_type(**shared | settings)
        for name in vars(self).keys() & _COLUMNS:
            setattr(member, name, getattr(self, name))
        return member._fit_rows(member._settings(evals), train, list(evals))

    def _blended(self, part: Callable[[BaseBoostedClassifier], SameArray]) -> SameArray:
        members = zip(self.weights_, self.estimators_, strict=True)
        return sum(weight * part(it) for weight, it in members if it is not None)

    def _outputs_of(self, X: Any) -> np.ndarray:
        return np.asarray(self._blended(lambda member: member._outputs_of(X)))

    def _contributions_of(self, X: Any) -> np.ndarray:
        return np.asarray(self._blended(lambda member: member._contributions_of(X)))

    def _gains(self) -> np.ndarray:
        return np.asarray(self._blended(lambda member: member.feature_importances_))
