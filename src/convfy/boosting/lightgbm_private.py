"""The one private name of LightGBM that convfy uses. It is looked up on first use."""

from functools import cache

import lightgbm


@cache
def main_names() -> dict[str, str]:
    """Return the main name for each parameter and alias. LightGBM has no public list of them."""
    aliases = lightgbm.basic._ConfigAliases._get_all_param_aliases()
    return {alias: main for main, names in aliases.items() for alias in names}
