"""The interface that a target (CPU or GPU) gives the compiler."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Protocol

from ..backends import Backend, Executor, Shape
from ..base.dtypes import HALVES, KIND
from ..base.settings import Settings
from ..ir.graph import Node
from .llvm.expressions import can_emit
from .loop_nest import Nest
from .product_fusion import Gemms


class Layout(Protocol):
    """How a nest is divided into blocks, the units of work of a launch."""

    @property
    def lanes(self) -> int:
        """The vectorised loop."""

    @property
    def partial(self) -> bool:
        """Whether each block holds only part of a reduction."""

    @property
    def reduced_dim(self) -> int | None:
        """The reduced loop that a partial reduction is split along."""

    @property
    def reduced_block(self) -> int:
        """The length of one block along that loop."""


class Launch(Protocol):
    """A compiled nest, ready to run on any arrays with its strides."""

    def run(self, arguments: bytes, threaded: bool) -> None:
        """Run it. ``arguments`` holds the arrays' addresses, then the scalars."""


class Product(Protocol):
    """How a GEMM kernel runs a nest."""

    @property
    def shares(self) -> int:
        """How many partial results each sum has. With more than one, the first reduced stride parts them."""

    def lower(self, nest: Nest, openmp: Any) -> Launch:
        """Return the launch."""


class Target:
    """One library's arrays on one kind of processor."""

    executor: Executor
    #: By primitive, the step that it is lowered to instead of a library call.
    lowerings: ClassVar[dict[Any, Any]]
    #: About how many bytes the largest temporary of one tile should take.
    tile_bytes: int
    #: Which products its GEMM kernel takes from the library.
    gemms: Gemms = "none"

    #: The strides of an array in bytes, and the address of its first element.
    strides: Callable[[Any], Shape]
    address: Callable[[Any], int]
    #: Allocates an array of a shape and a dtype, with dense, positive strides.
    empty: Callable[[Shape, str, Shape], Any]
    #: Batched GEMM into a new array of the given shape.
    product: Callable[[Any, Any, Shape], Any]

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def emits(self, node: Node, operand_dtypes: list[str]) -> bool:
        """Whether this target can generate code for a node."""
        kind = node.primitive.kind
        if kind == "elementwise":
            return not self.is_checked(node) and can_emit(node.primitive.name, node.dtype, operand_dtypes)
        return KIND[node.dtype] != "c" and not (kind == "reduction" and node.dtype in HALVES)

    def is_checked(self, node: Node) -> bool:
        """Whether the library raises on some values of a node's operands, which a kernel would not."""
        return KIND[node.dtype] in "iu" and node.primitive.name in self.backend.checked_integer_ops

    def layout(self, nest: Nest, partial: bool = False) -> Layout:
        """Choose how to divide a nest, from its sizes and strides alone, so that results are reproducible."""
        raise NotImplementedError

    def lower(self, nest: Nest, layout: Any) -> Launch:
        """Lower a nest to a launch. If it is partial, a store's reduced stride steps from block to block."""
        raise NotImplementedError

    def gemm(self, nest: Nest) -> Product | None:
        """Plan the nest of a product, or return None if an ordinary kernel suits it better."""
        return None

    def selecting(self, x: Any) -> AbstractContextManager[Any] | None:
        """Return the context in which to work on ``x``, if it is not on the current device."""
        return None

    # Regions

    @property
    def tile_target(self) -> "Target":
        """The target that runs the tiles of a region."""
        return self

    def can_tile(self, node: Node) -> bool:
        """Whether a node has the same semantics on `tile_target`."""
        return True

    def tile_view(self, x: Any) -> Any:
        """Return a view of an array that `tile_target` can use."""
        return x

    def run_tiles(self, run: Callable[[int, bool], None], count: int, settings: Settings) -> None:
        """Call ``run(number, threaded)`` for each tile."""
        for number in range(count):
            run(number, settings.threaded)
