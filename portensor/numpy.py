"""NumPy, for code that fills ``np.zeros(n)`` or builds ``np.array([a, b])`` inside a transform.

``import portensor.numpy as np`` changes only the functions that create arrays: inside a transform they make
traced ones. Every other name, and every call outside a transform, is NumPy's own.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy

from .frontend.creation import creator, from_values

if TYPE_CHECKING:
    from numpy import *  # noqa: F403
else:
    _NAMES = (
        "arange ascontiguousarray empty empty_like eye fromfunction fromiter full full_like geomspace "
        "identity indices linspace logspace ones ones_like tri zeros zeros_like"
    )
    globals().update({name: creator(getattr(numpy, name)) for name in _NAMES.split()})
    array, asarray = from_values(numpy.array), from_values(numpy.asarray)

    class _ArrayType(type):
        """Lets ``ndarray`` be called as a creation function, and still serve as a type."""

        __call__ = staticmethod(creator(numpy.ndarray))

        def __instancecheck__(cls, x: object) -> bool:
            return isinstance(x, numpy.ndarray) or getattr(getattr(x, "backend", None), "name", "") == "numpy"

        def __subclasscheck__(cls, kind: type) -> bool:
            return issubclass(kind, numpy.ndarray)

    class ndarray(metaclass=_ArrayType):
        """NumPy's array type, of which traced NumPy arrays count as instances."""

        __class_getitem__ = numpy.ndarray.__class_getitem__

        def __mro_entries__(self, bases: Any) -> tuple[type, ...]:
            return (numpy.ndarray,)

    __all__ = numpy.__all__

    def __getattr__(name: str) -> Any:
        if name.startswith("__") and name not in (
            "__version__",
            "__array_api_version__",
            "__array_namespace_info__",
        ):
            raise AttributeError(name)
        return globals().setdefault(name, getattr(numpy, name))

    def __dir__() -> list[str]:
        return dir(numpy)
