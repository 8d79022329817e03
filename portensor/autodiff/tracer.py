"""The gradient tracer: a value, its node on the tape, and what it shares memory with."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..backends import Backend, Proxy, backend_of
from ..backends.dtypes import SCALAR_KINDS
from ..backends.registry import is_array
from ..tracing.trace import Trace, Traced
from ..tracing.tracer import Tracer
from .errors import GradientError, escaped


class GradTracer(Tracer):
    """An array, or a tracer of a lower level, inside a function that is being differentiated.

    Values never change, as the tape holds them. A write gives the tracer a new value, and its views follow.
    """

    __slots__ = ("borrowed", "home", "node", "private", "seen", "value", "window", "writes")

    def __init__(self, trace: Trace, value: Any, node: Any = None) -> None:
        self.owner, self.value, self.shape = trace, value, value.shape
        #: The value's own backend, which is NumPy for parameters beside Dask data.
        self.home = home = backend_of(value)
        self.dtype_name = home.names[value.dtype]
        #: None for a constant.
        self.node = node
        #: Whether the value is memory that untraced code may change, so that the tape must copy it.
        self.borrowed = False
        #: Whether nothing has read the value since a write made it, so that the next write need not copy it.
        self.private = False
        #: A count of writes, common to the tracers that would share memory, and how many this one saw.
        self.writes: list[int] | None = None
        self.seen = 0
        #: The tracer and the key that this one is a slice of.
        self.window: tuple[GradTracer, Any] | None = None

    @property
    def backend(self) -> Backend:
        return self.home

    @property
    def dtype(self) -> Any:
        return self.value.dtype

    @property
    def device(self) -> Any:
        return self.home.device(self.value)

    @property
    def array_type(self) -> Any:
        return self.value.array_type if isinstance(self.value, Traced) else type(self.value)

    @property
    def immutable(self) -> bool:
        if isinstance(self.value, Traced):
            return self.value.immutable
        return isinstance(self.value, np.generic) or not self.home.writable

    def share_with(self, base: "GradTracer") -> None:
        """Note that untraced, this would be a view of ``base``."""
        if base.writes is None:
            base.writes = [0]
        self.writes, self.seen = base.writes, base.writes[0]

    def catch_up(self) -> None:
        """Take in any writes to the tracers that this one shares memory with."""
        if self.writes is None or self.seen == self.writes[0]:
            return
        if self.window is None:
            raise GradientError(
                "an array was written in place, and another that shares its memory through a reshape or a "
                "transpose is used afterwards. Write to a copy, or write a = a + x"
            )
        base, key = self.window
        now = base[key]
        self.value, self.node, self.borrowed, self.seen = now.value, now.node, now.borrowed, self.writes[0]

    def become(self, new: "GradTracer") -> None:
        """Take the value of ``new``, as if it had been written over this one's."""
        self.value, self.node, self.borrowed, self.home = new.value, new.node, new.borrowed, new.home
        self.private = False
        if self.writes is not None:
            self.seen = self.writes[0] = self.writes[0] + 1

    def held(self) -> Any:
        """Return the value in a form that the tape can keep."""
        return frozen(self.value) if self.borrowed else self.value


class Opened:
    """A call's arguments with the trace's tracers replaced by their values."""

    __slots__ = ("args", "differentiated", "kwargs", "others", "own", "owner")

    def __init__(self, trace: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.owner, self.differentiated = trace, 0
        self.own: list[GradTracer] = []
        #: Plain arrays, and tracers of lower levels.
        self.others: list[Any] = []
        self.args = list(map(self._open, args))
        self.kwargs = {name: self._open(x) for name, x in kwargs.items()} if kwargs else kwargs
        if self.differentiated and not trace.open:
            raise escaped()

    def _open(self, x: Any) -> Any:
        kind = type(x)
        if kind is GradTracer and x.owner is self.owner:
            if x.writes is not None:
                x.catch_up()
            x.private = False
            self.own.append(x)
            self.differentiated += x.node is not None
            return x.value
        if kind in SCALAR_KINDS or kind is slice or x is None:
            return x
        if isinstance(x, (list, tuple)):
            return (list if kind is list else tuple)(map(self._open, x))
        if isinstance(x, Proxy) or is_array(x):
            self.others.append(x)
        return x


def frozen(x: Any) -> Any:
    """Return an array or tracer that later writes to ``x`` do not change."""
    if isinstance(x, GradTracer):
        x.catch_up()
        x.private = False
        return GradTracer(x.owner, x.held(), x.node)
    if isinstance(x, Proxy):
        return x.__array_namespace__().astype(x, x.dtype)  # type: ignore[attr-defined]
    return backend_of(x).snapshot(x)
