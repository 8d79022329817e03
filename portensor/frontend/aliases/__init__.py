"""NumPy's and torch's own spellings of standard functions, so that traces can follow them too.

Only forms that mean just what the standard's function means are restated. A method's name starts with a dot.
"""

from collections.abc import Sequence
from typing import Any

from .common import LAID_OUT, Call
from .numpy import numpy_call
from .torch import by_position, torch_call

__all__ = ["LAID_OUT", "by_position", "numpy_call", "restated"]

_BY_BACKEND = {"torch": torch_call, **dict.fromkeys(("numpy", "dask", "cupy", "jax"), numpy_call)}


def restated(backend: str, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Call | None:
    """Restate a call of one of a library's own functions or methods, if the standard has it."""
    return _BY_BACKEND[backend](name, args, kwargs) if backend in _BY_BACKEND else None
