"""Does this loss help on my data? The Python side of `convfy compare`."""

from convfy.compare._ancestors import read_hierarchy
from convfy.compare._contest import compare
from convfy.compare._files import read_costs, read_table
from convfy.compare._models import make_preprocessor
from convfy.compare._report import Comparison, Method
from convfy.compare._splitting import in_time_order

__all__ = [
    "Comparison",
    "Method",
    "compare",
    "in_time_order",
    "make_preprocessor",
    "read_costs",
    "read_hierarchy",
    "read_table",
]
