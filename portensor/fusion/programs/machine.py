"""What a program needs from the processor that runs it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Protocol

from ...backends import Backend, Executor, Shape
from ...backends.dtypes import HALVES, KIND
from ...tracing.graph import Node
from ..blocks import combiner
from ..codegen.expressions import can_emit
from ..settings import Settings
from .nest import Nest


class Layout(Protocol):
    """How a nest is divided among threads."""

    @property
    def lanes(self) -> int:
        """The loop that runs along vectors."""

    @property
    def partial(self) -> bool:
        """Whether each share holds only part of a reduction."""

    @property
    def folded(self) -> int | None:
        """The loop that such parts are cut from."""

    @property
    def fold_block(self) -> int:
        """The length of such a part."""


class Pass(Protocol):
    """A nest, ready to run on any arrays with its strides."""

    def run(self, arguments: bytes, threaded: bool) -> None:
        """Run it. ``arguments`` holds the arrays' addresses, then the scalars."""


class Machine:
    """One library's arrays on one kind of processor."""

    executor: Executor
    #: The steps that stand in for the host, by primitive.
    steps: ClassVar[dict[Any, Any]]
    #: The size of the largest temporary in a tile of a region.
    tile_bytes: int

    #: The strides of an array in bytes, and the address of its first element.
    strides: Callable[[Any], Shape]
    address: Callable[[Any], int]
    #: Allocates an array of a shape and a dtype, with dense, positive strides.
    empty: Callable[[Shape, str, Shape], Any]
    #: Multiplies stacks of matrices into a new array, whose shape is given.
    product: Callable[[Any, Any, Shape], Any]

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def emits(self, node: Node, operand_dtypes: list[str]) -> bool:
        """Whether a kernel can hold a node."""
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

    def prepared(self, nest: Nest, layout: Any) -> Pass:
        """Compile a nest. If it is partial, a store's stride along the folded loop is from part to part."""
        raise NotImplementedError

    def selecting(self, x: Any) -> AbstractContextManager[Any] | None:
        """Return the context in which to work on ``x``, if it is not on the current device."""
        return None

    # Regions

    @property
    def for_tiles(self) -> "Machine":
        """The machine that runs the tiles of a region."""
        return self

    def fits_tiles(self, node: Node) -> bool:
        """Whether a node means the same on that machine, and in parts."""
        # The host adds halves in float32. A tile's part of the sum would be rounded, and might overflow.
        return node.dtype not in HALVES or combiner(node) is None

    def seen_by_tiles(self, x: Any) -> Any:
        """Return a view of an array for that machine."""
        return x

    def share_out(self, run: Callable[[int, bool], None], count: int, settings: Settings) -> None:
        """Call ``run(number, threaded)`` for each tile."""
        for number in range(count):
            run(number, settings.threaded)
