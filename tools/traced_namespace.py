"""An array API module whose arrays are all traced, for the public suite data-apis/array-api-tests.

``TRACER`` is ``grad``, ``fuse`` or, for the baseline, ``plain``. ``HOST`` is the module of the array library,
by default ``numpy``. With ``grad``, every floating array is differentiated, and every call is also run
backwards. Importing this opens a scope that is never closed.
"""

import importlib
import os
from collections.abc import Callable
from typing import Any

import portensor as pt
from portensor.backends import backend_of
from portensor.base.dtypes import INEXACT
from portensor.base.settings import SETTINGS, Settings
from portensor.compiler.lazy import LazyTrace
from portensor.frontend.array import TracedArray
from portensor.frontend.calls import untraced
from portensor.frontend.functional import FunctionalScope, peek
from portensor.frontend.in_memory import MemoryScope
from portensor.frontend.namespace import namespace_for
from portensor.frontend.scope import SCOPE
from portensor.ir.cotangents import Masked
from portensor.ir.trace import LAZY, dtype_of
from portensor.transforms.reverse import ReverseTrace, ReverseTracer
from portensor.transforms.tape import backward

_LIKE = importlib.import_module(os.environ.get("HOST", "numpy")).asarray(0.0)
_BACKEND = backend_of(_LIKE)


def _lowered(value: Any) -> Any:
    """Return the array under a value, after a backward pass from it that checks the cotangents' types."""
    if not isinstance(value, ReverseTracer):
        return value
    if value.node.edges is not None:
        seeds = [(value.node, _BACKEND.xp.ones_like(value.value))]
        try:
            cotangents = untraced(_BACKEND.without_warnings, backward, seeds, False)
        except Exception as error:
            if "singular" not in str(error).lower():  # where there is no derivative
                raise
            cotangents = {}
        for leaf, cotangent in cotangents.items():
            g = cotangent.values if type(cotangent) is Masked else cotangent
            assert (g.shape, dtype_of(g)) == (leaf.shape, leaf.dtype)
    return value.value


class _Differentiating(FunctionalScope):
    """Runs each result backwards, and then makes it a new leaf, which keeps the tape short."""

    def __init__(self) -> None:
        self.trace = ReverseTrace()  # First, as a scope refuses writes from the traces above its level.
        super().__init__("grad", _BACKEND, differentiates=True)

    def adopt(self, value: Any, scalar: bool = False) -> TracedArray:
        value = _lowered(value)
        return super().adopt(self.trace.leaf(value) if dtype_of(value) in INEXACT else value, scalar)

    # The suite reads values with float(), which a differentiated value refuses.

    def _constant(self, x: TracedArray) -> TracedArray:
        return super().adopt(_lowered(peek(x)), x.scalar)

    def convert(self, host: Callable[..., Any], x: Any, *args: Any) -> Any:
        return super().convert(host, self._constant(x), *args)

    def export(self, x: Any, convert: Callable[[Any], Any], stored: bool = False) -> Any:
        return super().export(self._constant(x), convert, stored)


def _namespace(tracer: str) -> Any:
    if tracer == "plain":
        return pt.array_namespace(_LIKE)
    if tracer == "grad":
        SCOPE.set(_Differentiating())
    elif tracer == "fuse":
        SETTINGS.set(Settings(fuse="always"))
        LAZY.set(LazyTrace(_BACKEND, _BACKEND.executor([_LIKE]), _LIKE))
        SCOPE.set(MemoryScope(LAZY.get()))
    else:
        raise ValueError(f"TRACER must be grad, fuse or plain, got {tracer!r}")
    return namespace_for(_BACKEND, False)


xp = _namespace(os.environ.get("TRACER", ""))
