"""The recorded form of a function: immutable, hashable, printable, and free of sizes where it can be."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..backends import Backend, Shape
from .primitives import FULL_LIKE, INPUT, SCALAR, Primitive, primitive

_TAKES_PYTHON_SCALAR = (FULL_LIKE, primitive("pow"))


class Node(NamedTuple):
    """One application of a primitive to earlier nodes."""

    primitive: Primitive
    args: tuple[int, ...]
    dtype: str
    params: tuple[Any, ...] = ()


class Graph(NamedTuple):
    """Nodes in an order in which they can run. Arrays and scalars are given when it runs."""

    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]

    def shapes(self, input_shapes: Sequence[Shape]) -> list[Shape]:
        """Return the shape of each node."""
        shapes: list[Shape] = []
        for node in self.nodes:
            if node.primitive.kind == "leaf":
                shapes.append(tuple(input_shapes[node.params[0]]) if node.primitive is INPUT else ())
            else:
                shapes.append(node.primitive.shape([shapes[arg] for arg in node.args], *node.params))
        return shapes

    def run_node(self, index: int, backend: Backend, values: Any, scalars: Sequence[Any], like: Any) -> Any:
        """Run one node on the backend, given the ``values`` of its operands by index."""
        node = self.nodes[index]
        args = []
        for position, arg in enumerate(node.args):
            source = self.nodes[arg]
            if source.primitive is SCALAR:
                value = scalars[source.params[0]]
                as_it_is = position == 1 and node.primitive in _TAKES_PYTHON_SCALAR
                args.append(value if as_it_is else backend.asarray(value, source.dtype, like))
            else:
                args.append(values[arg])
        return backend.finish(node.primitive.run(backend, args, node.dtype, *node.params))

    def replay(self, backend: Backend, inputs: Sequence[Any], scalars: Sequence[Any]) -> list[Any]:
        """Run every node on the backend, as the function would have."""
        last_use = {arg: index for index, node in enumerate(self.nodes) for arg in node.args}
        values: dict[int, Any] = {}
        for index, node in enumerate(self.nodes):
            if node.primitive is INPUT:
                values[index] = inputs[node.params[0]]
            elif node.primitive is not SCALAR:
                values[index] = self.run_node(index, backend, values, scalars, inputs[0])
                for arg in node.args:
                    if last_use[arg] == index and arg not in self.outputs:
                        values.pop(arg, None)
        return [values[index] for index in self.outputs]

    def __str__(self) -> str:
        lines = [
            f"%{index}: {node.dtype} = {node.primitive}("
            + ", ".join([*(f"%{arg}" for arg in node.args), *map(repr, node.params)])
            + ")"
            for index, node in enumerate(self.nodes)
        ]
        return "\n".join([*lines, "return " + ", ".join(f"%{index}" for index in self.outputs)])
