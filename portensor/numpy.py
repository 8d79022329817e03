"""NumPy, for code that fills ``np.zeros(n)`` or builds ``np.array([a, b])`` inside a transform.

``import portensor.numpy as np`` changes only the functions that create arrays: inside a transform they make
traced ones. Every other name, and every call outside a transform, is NumPy's own.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy

from .frontend.array import TracedArray
from .frontend.creation import creator, from_values, is_traced_here

if TYPE_CHECKING:
    from numpy import *  # noqa: F403
else:
    _NAMES = (
        "arange ascontiguousarray empty empty_like eye fromfunction fromiter full full_like geomspace "
        "identity indices linspace logspace ones ones_like tri zeros zeros_like"
    )
    globals().update({name: creator(getattr(numpy, name)) for name in _NAMES.split()})
    array, asarray = from_values(numpy.array), from_values(numpy.asarray)

    class _ArrayType:
        """What ``ndarray`` is inside a transform: a creation function that also serves ``isinstance``."""

        __call__ = staticmethod(creator(numpy.ndarray))

        def __instancecheck__(self, x: object) -> bool:
            return isinstance(x, numpy.ndarray) or (
                isinstance(x, TracedArray) and not x.scalar and x.backend.name == "numpy"
            )

        def __or__(self, other: Any) -> Any:
            return numpy.ndarray | other

    __all__ = numpy.__all__

    def __getattr__(name: str) -> Any:
        if name == "ndarray":
            return _ArrayType() if is_traced_here() else numpy.ndarray
        if name == "__path__":  # This is no package.
            raise AttributeError(name)
        return globals().setdefault(name, getattr(numpy, name))

    def __dir__() -> list[str]:
        return dir(numpy)
