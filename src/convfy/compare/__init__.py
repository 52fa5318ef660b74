"""Does this loss help on my data? The Python side of `convfy compare` and `convfy predict`."""

from convfy.compare._contest import compare
from convfy.compare._costs import read_costs
from convfy.compare._models import make_preprocessor
from convfy.compare._reading import read_like
from convfy.compare._report import Comparison, Method
from convfy.compare._splitting import in_time_order
from convfy.compare._table_model import TableModel
from convfy.compare._tidying import read_hierarchy, read_table

__all__ = [
    "Comparison",
    "Method",
    "TableModel",
    "compare",
    "in_time_order",
    "make_preprocessor",
    "read_costs",
    "read_hierarchy",
    "read_like",
    "read_table",
]
