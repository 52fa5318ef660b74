"""Recording ONNX nodes, and writing those that an output needs into a graph.

Each value carries a NumPy example with no rows, from which NumPy works out shapes and types. The
example of a constant is its value, so operations on constants leave no node. Equal nodes are
recorded once, and a node goes into the outermost loop that has all its inputs.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

OPSETS = {"": 18, "ai.onnx.ml": 3}


@dataclass(eq=False)
class Node:
    """One or more operators. A graph's input has none."""

    number: int
    """Its place in the order of recording, which is also an order in which nodes can run."""
    depth: int
    """How many loops it lies in."""
    needs: Sequence["Value"]
    """Its inputs, and the outer values that the body of a loop reads."""
    protos: list[onnx.NodeProto] = field(default_factory=list)


@dataclass(eq=False)
class Value:
    """An output of a node. Unless it is a constant or a scalar, its first axis is the rows."""

    name: str
    node: Node
    example: np.ndarray
    is_constant: bool = False

    def info(self, name: str | None = None) -> onnx.ValueInfoProto:
        """Return its type and shape, with a free number of rows."""
        shape: list[int | None] = list(self.example.shape)
        if shape and not self.is_constant:
            shape[0] = None
        return helper.make_tensor_value_info(name or self.name, type_of(self.example.dtype), shape)


def type_of(dtype: Any) -> int:
    """Return ONNX's number for a NumPy type."""
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Recording:
    """The state of one export. All names start with `prefix`, so that graphs can be joined."""

    def __init__(self, prefix: str) -> None:
        self._prefix, self._numbers = prefix, count()
        self._depth = 0
        self.cache: dict[Hashable, Any] = {}

    def values(self, needs: Sequence[Value], examples: Sequence[Any]) -> list[Value]:
        """Return the outputs of a new node, to which the caller adds the operators."""
        depth = max((value.node.depth for value in needs), default=0)
        node = Node(next(self._numbers), depth, needs)
        return [
            Value(f"{self._prefix}{node.number}_{place}", node, np.asarray(example))
            for place, example in enumerate(examples)
        ]

    def input(self, name: str, example: np.ndarray) -> Value:
        """Return a value that the graph is given under this name."""
        return Value(name, Node(next(self._numbers), 0, ()), example)

    def constant(self, array: np.ndarray) -> Value:
        """Return a value that the graph holds."""
        key = (
            array.dtype,
            array.shape,
            str(array.tolist()) if array.dtype == object else array.tobytes(),
        )
        if key not in self.cache:
            (value,) = self.values((), [array])
            value.is_constant, self.cache[key] = True, value
        result: Value = self.cache[key]
        return result

    def operator(
        self, name: str, inputs: Sequence[Value], examples: Sequence[Any], **attributes: Any
    ) -> list[Value]:
        """Record a standard operator, whose outputs are like `examples`."""
        key = name, *inputs, str(attributes)
        if key not in self.cache:
            self.cache[key] = outputs = self.values(inputs, examples)
            _add_operator(name, inputs, outputs, **attributes)
        result: list[Value] = self.cache[key]
        return result

    def include(self, model: onnx.ModelProto, inputs: Sequence[Value], example: Any) -> Value:
        """Record another model, and return its last output, which is like `example`."""
        (output,) = self.values(inputs, [example])
        inner = onnx.compose.add_prefix_graph(model.graph, f"{output.name}_")
        protos = output.node.protos
        for value, declared in zip(inputs, inner.input, strict=True):
            protos.append(helper.make_node("Identity", [value.name], [declared.name]))
        protos += [
            helper.make_node("Constant", [], [it.name], value=it) for it in inner.initializer
        ]
        protos += inner.node
        protos.append(helper.make_node("Identity", [inner.output[-1].name], [output.name]))
        return output

    def loop(
        self,
        most: Value,
        goes_on: Value,
        state: Sequence[Value],
        body: Callable[[Value, list[Value]], tuple[Value, Sequence[Value]]],
    ) -> list[Value]:
        """Record a loop of at most `most` rounds, and return its last state.

        `body` gets the round's number and the state. It returns whether to go on, and the next.
        """
        self._depth += 1
        given = self.values((), [0, True, *(it.example for it in state)])
        given[0].node.depth = self._depth
        condition, changed = body(given[0], given[2:])
        graph, outer = write_graph(given, [condition, *changed], self._depth)
        self._depth -= 1
        results = self.values([most, goes_on, *state, *outer], [it.example for it in state])
        _add_operator("Loop", [most, goes_on, *state], results, body=graph)
        return results


def _add_operator(
    name: str, inputs: Sequence[Value], outputs: Sequence[Value], **attributes: Any
) -> None:
    names = [it.name for it in inputs], [it.name for it in outputs]
    outputs[0].node.protos.append(helper.make_node(name, *names, outputs[0].name, **attributes))


_current: ContextVar[Recording] = ContextVar("recording")
current = _current.get


@contextmanager
def recording(prefix: str) -> Iterator[Recording]:
    """Record all operations on symbolic arrays inside the block."""
    token = _current.set(Recording(prefix))
    try:
        with np.errstate(all="ignore"):
            yield current()
    finally:
        _current.reset(token)


def write_graph(
    inputs: Sequence[Value], outputs: Sequence[Value], depth: int = 0, names: Sequence[str] = ()
) -> tuple[onnx.GraphProto, list[Value]]:
    """Return the graph at this depth of loops, and the values that it reads from outer ones."""
    found, pending = dict[Value, None](), list(outputs)
    while pending:
        if (value := pending.pop()) not in found:
            found[value] = None
            if value.node.depth == depth:
                pending += value.node.needs
    own = [value for value in found if value.node.depth == depth]
    protos = [
        helper.make_node(
            "Constant", [], [it.name], it.name, value=numpy_helper.from_array(it.example)
        )
        for it in own
        if it.is_constant
    ]
    for node in sorted({value.node for value in own}, key=lambda node: node.number):
        protos += node.protos
    # An output must be a value of this very graph, with a name of its own.
    (marker,) = current().values((), [0])
    names = names or [f"{marker.name}_{place}" for place in range(len(outputs))]
    for value, name in zip(outputs, names, strict=True):
        protos.append(helper.make_node("Identity", [value.name], [name], f"{marker.name}_{name}"))
    graph = helper.make_graph(
        protos,
        marker.name,
        [value.info() for value in inputs],
        [value.info(name) for value, name in zip(outputs, names, strict=True)],
    )
    return graph, [value for value in found if value.node.depth < depth]
