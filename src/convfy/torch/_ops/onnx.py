"""What `torch.onnx.export` writes for the operator `convfy::onnx`."""

from itertools import count
from typing import Any

import numpy as np
import onnx_ir

from convfy._arrays.onnx.array import Symbolic
from convfy._arrays.onnx.graph import recording, write_graph
from convfy._onnx_step import check_exportable, solve
from convfy.torch._ops.settings import settings_for

__all__ = ["check_exportable", "translate"]

_calls = count()


def translate(
    output: Any, key: str, strength: float, scores: Any, costs: Any
) -> tuple[list[Any], Any]:
    """Return the nodes and their result, for the exporter's values of scores and any costs."""
    given = [scores] if costs is None else [scores, costs]
    with recording(f"convfy{next(_calls)}_") as recorder:
        inputs = [
            recorder.input(it.name, np.zeros((0, *it.shape[1:]), it.dtype.numpy())) for it in given
        ]
        (result,) = solve(settings_for(key, strength).loss(), [output], *map(Symbolic, inputs))
        graph = onnx_ir.serde.deserialize_graph(write_graph(inputs, [result.value])[0])
    onnx_ir.convenience.replace_all_uses_with(list(graph.inputs), given)
    nodes, result = list(graph), graph.outputs.pop()
    graph.remove(nodes)
    return nodes, result
