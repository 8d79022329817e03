"""The arrays that a recorded function captures. Each is read where it lies, on every call."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...backends import backend_of
from ...backends.layout import owner_of
from ...backends.numpy import BACKEND as NUMPY
from ...replay.geometry import extent
from ...replay.nodes import Node, View
from ...replay.trace import JitTrace
from ..calls import differs


class RunAsWritten(BaseException):
    """The function uses what a recording cannot hold, such as autocast, or an array that autograd follows."""


class Captures:
    """Gives each captured array its view."""

    def __init__(self, trace: JitTrace, named: set[int]) -> None:
        #: ``named`` has the ids of the owners of the arrays that the function can reach by name.
        self.trace, self.named = trace, named
        #: By the place and type of an array: its view, and for one that the function may have made, a copy.
        self._found: dict[Any, tuple[View, Any]] = {}
        #: Whether the function used an array or a NumPy scalar that it may have computed from a named one.
        self.derives = False

    def view(self, x: Any) -> View:
        """Return the view of an array from outside."""
        backend: Any = backend_of(x)
        if backend.executor([x]) != "cpu":
            raise RunAsWritten
        key = (backend.address(x), tuple(x.shape), backend.strides(x), x.dtype)
        view, copy = self._found.get(key, (None, None))
        if view is not None and not (copy is not None and self._froze(view, copy)):
            return view
        named = id(owner_of(x)) in self.named
        self.derives |= not named
        view = self.trace.external(x)
        self._found[key] = view, None if named else backend.snapshot(x)
        return view

    def _froze(self, view: View, copy: Any) -> bool:
        """If untraced code has written to an array since it was read, make what was read a constant."""
        if not differs(view.node.array, copy):
            return False
        low, high = extent(view.shape, view.strides, view.item)
        memory = np.empty(high - low, np.uint8)
        backend: Any = view.backend
        view.node.array = backend.at(
            NUMPY.address(memory) - low, view.shape, view.strides, view.dtype_name, memory
        )
        backend.to_host(view.node.array)[...] = backend.to_host(copy)
        return True

    def close(self) -> list[Node]:
        """Return the buffers that are still over the function's own arrays."""
        found, self._found = self._found, {}
        return [view.node for view, copy in found.values() if copy is None or not self._froze(view, copy)]
