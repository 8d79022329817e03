"""The recorded form of a function: immutable, hashable, printable, and free of sizes where it can be."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..backends.base import Backend
from ..base.types import Shape
from .primitive import INPUT, RESULT, SCALAR, Primitive
from .trace import bind

_TAKES_PYTHON_SCALAR = ("full_like", "pow")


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
                as_it_is = position == 1 and node.primitive.name in _TAKES_PYTHON_SCALAR
                args.append(value if as_it_is else backend.asarray(value, source.dtype, like))
            else:
                args.append(values[arg])
        return backend.finish(node.primitive.impl(backend, args, node.dtype, *node.params))

    def _interpret(self, inputs: Sequence[Any], run: Callable[[int, dict[int, Any]], Any]) -> list[Any]:
        last_use = {arg: index for index, node in enumerate(self.nodes) for arg in node.args}
        values: dict[int, Any] = {}
        for index, node in enumerate(self.nodes):
            if node.primitive is INPUT:
                values[index] = inputs[node.params[0]]
            elif node.primitive is not SCALAR:
                values[index] = run(index, values)
                for arg in node.args:
                    if last_use[arg] == index and arg not in self.outputs:
                        values.pop(arg, None)
        return [values[index] for index in self.outputs]

    def replay(self, backend: Backend, inputs: Sequence[Any], scalars: Sequence[Any]) -> list[Any]:
        """Run every node on the backend."""
        return self._interpret(
            inputs, lambda index, values: self.run_node(index, backend, values, scalars, inputs[0])
        )

    def evaluate(self, inputs: Sequence[Any], scalars: Sequence[Any]) -> list[Any]:
        """Bind every node, so that the inputs may be tracers."""

        def run(index: int, values: dict[int, Any]) -> Any:
            primitive, args, dtype, params = self.nodes[index]
            if primitive is RESULT:
                return values[args[0]][params[0]]
            operands = [values[arg] if arg in values else scalars[self.nodes[arg].params[0]] for arg in args]
            return bind(primitive, operands, dtype, *params)

        return self._interpret(inputs, run)

    def check(self, shapes: Sequence[Shape]) -> None:
        """Raise a ``ValueError`` unless every node fits its primitive's rules, given the shape of each."""
        for index, (primitive, args, dtype, params) in enumerate(self.nodes):
            given = [self.nodes[arg].dtype for arg in args if arg < index]
            count = len(args) == primitive.arity or (primitive.variadic and len(args) > primitive.arity)
            faults = {
                "reads a later node": len(given) < len(args),
                "has the wrong number of operands": not count,
                "has the wrong number of parameters": len(params) != primitive.param_count,
                "has the wrong dtype": primitive.dtype == "bool" and dtype != "bool",
                "mixes dtypes": primitive.kind == "elementwise"
                and primitive.name != "full_like"
                and len(set(given[primitive.name == "where" :])) > 1,
            }
            if not any(faults.values()) and primitive.shape is not None:
                expected = primitive.shape([shapes[arg] for arg in args], *params)
                faults[f"should have shape {expected}"] = tuple(expected) != tuple(shapes[index])
            for fault, found in faults.items():
                if found:
                    raise ValueError(f"%{index} = {primitive} {fault}")

    def lines(self, shapes: Sequence[Shape] | None = None, scalars: Sequence[Any] = ()) -> list[str]:
        """Print each node, with its shape and the values of its scalars if those are given."""

        def operand(index: int) -> str:
            node = self.nodes[index]
            return repr(scalars[node.params[0]]) if scalars and node.primitive is SCALAR else f"%{index}"

        lines = []
        for index, (primitive, args, dtype, params) in enumerate(self.nodes):
            if primitive is not SCALAR or not scalars:
                kind = f"{dtype}{list(shapes[index])}" if shapes and dtype else dtype or "tuple"
                given = ", ".join([*map(operand, args), *map(repr, params)])
                lines += f"%{index}: {kind} = {primitive}({given})".splitlines()
        return [*lines, "return " + ", ".join(map(operand, self.outputs))]

    def __str__(self) -> str:
        return "\n".join(self.lines())
