"""Reading the settings of a fit, by whichever alias they were given."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np

from convfy._checks import whole_number

_OWN_DEFAULTS = {"n_estimators": 100, "early_stopping_rounds": None, "random_state": None}
OWN_NAMES = tuple(_OWN_DEFAULTS)
"""The classifier's own parameters for which the libraries have other names."""


class BoosterSettings(NamedTuple):
    """The library's parameters by their main names, and the rounds, which convfy counts itself."""

    params: dict[str, Any]
    rounds: int
    patience: int | None


def read_settings(
    given: dict[str, Any], main_name: Callable[[str], str], reserved: Collection[str]
) -> BoosterSettings:
    """Check the library's parameters together with `OWN_NAMES`.

    Args:
        given: the values, by any alias.
        main_name: gives one name for all aliases of a parameter, and keeps `OWN_NAMES`.
        reserved: the main names that cannot be used.
    """
    params: dict[str, Any] = {}
    aliases: dict[str, str] = {}
    for name, value in given.items():
        if name in _OWN_DEFAULTS and value == _OWN_DEFAULTS[name]:
            continue
        if (main := main_name(name)) in reserved:
            raise ValueError(
                f"{name}={value!r} cannot be used: the task sets the objective and its "
                "metric, and carries any costs of the classes; a missing value is NaN"
            )
        if main in params and params[main] != value:
            raise ValueError(
                f"{aliases[main]}={params[main]!r} and {name}={value!r} set the same parameter: "
                "pass one of them"
            )
        # None stands for the library's default, and LightGBM turns early stopping off with 0.
        is_off = main == "early_stopping_rounds" and name != main and value == 0
        if (value is not None or name == "n_estimators") and not is_off:
            params[main], aliases[main] = value, name

    rounds, patience, seed = (params.pop(*item) for item in _OWN_DEFAULTS.items())
    rounds = whole_number(aliases.get("n_estimators", ""), rounds, 1)
    if patience is not None:
        patience = whole_number(aliases["early_stopping_rounds"], patience, 1)
    if isinstance(seed, np.random.RandomState):
        seed = int(seed.randint(2**31 - 1))
    _check_booster(params, patience)
    return BoosterSettings(params if seed is None else params | {"seed": seed}, rounds, patience)


def _check_booster(params: dict[str, Any], patience: int | None) -> None:
    kind = str(params.get("booster", params.get("boosting"))).lower()
    if kind == "gblinear":
        raise ValueError("booster='gblinear' has no trees: use convfy.sklearn.ConvFYClassifier")
    if patience and (kind == "dart" or params.get("rate_drop") or params.get("one_drop")):
        raise ValueError("DART changes earlier trees, so early stopping cannot keep a round")
