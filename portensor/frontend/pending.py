"""Keeps the pending work of ``fuse`` right while memory is written, by us or through another name."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from ..compiler.lazy import LazyTrace, Symbol, may_overlap
from ..ir.errors import written_elsewhere
from .guards import Watches


def is_computed(value: Any) -> bool:
    """Whether a value is pending, and will have memory of its own."""
    return type(value) is Symbol and bool(value.term.args) and value.term.primitive.kind != "view"


class Pending:
    """A lazy trace, with watches on the arguments that it reads."""

    def __init__(self, lazy: LazyTrace) -> None:
        self.lazy = lazy
        self.arguments: list[Any] = []
        self.watches = Watches()
        #: Whether it reads a large array that untraced code may write.
        self.urgent = False
        #: The watch on the last array that a value was stored in, for as long as that value is needed.
        self._stored: tuple[Watches, Any] | None = None
        self._changed = False

    def refused(self, error: BaseException | None) -> bool:
        """Whether an error may be NumPy's refusal to write to a watched argument."""
        return self.watches.refused(error) or (self._stored is not None and self._stored[0].refused(error))

    def _release(self) -> bool:
        """Stop watching. Return whether an argument has been written through another name."""
        stored, self._stored = self._stored, None
        changed, self._changed = self._changed, False
        return changed | self.watches.release() | (stored is not None and stored[0].release())

    def _stored_value_is_done(self, watches: Watches) -> None:
        self._changed |= watches.release()

    def _watch_again(self, but: Any = None) -> None:
        for x in self.lazy.still_read(but):
            for argument in self.arguments:
                if may_overlap(x, argument):
                    self.watches.add(argument)

    def settle(self) -> None:
        """Evaluate everything, so that any memory may be written."""
        try:
            self.lazy.flush()
        finally:
            changed, self.urgent = self._release(), False
        if changed:
            raise written_elsewhere("fuse")

    def write(
        self, region: Any, argument: Any, value: Any, operands: Sequence[Any], by_library: Callable[[], Any]
    ) -> None:
        """Write a view of an ``argument``, or of other memory, with only its readers evaluated first.

        A ``value`` that is pending, and of the view's type, is computed straight into it.
        """
        lazy = self.lazy
        fits = is_computed(value) and value.dtype_name == lazy.backend.names[region.dtype]
        term = value.term if fits and value.shape == tuple(region.shape) else None
        lazy.flush_readers(region, term)
        if term is None:
            lazy.values(operands)
        if self._release():
            raise written_elsewhere("fuse")
        try:
            if term is None or not lazy.store(term, region):
                by_library()
            elif argument is not None:  # The value is now a pending copy, which alone keeps the view alive.
                watches = Watches()
                watches.add(argument)
                self._stored = watches, weakref.ref(region, lambda _: self._stored_value_is_done(watches))
        finally:
            self._watch_again(term)
