"""What xarray sees of a traced array on NumPy or Dask: an array like NumPy's, which is never chunked.

xarray calls many functions outside the standard on an array's namespace, so it gets NumPy's, whose functions
all reach a traced array through its hooks. It must not get the module itself, or it would hand rolling
windows to bottleneck or numbagg, which need real memory.
"""

import sys
from typing import Any

import numpy as np

from ..backends import Proxy


def caller_in_xarray() -> str:
    """Return the module of xarray that called the calling function, or an empty string."""
    module: str = sys._getframe(2).f_globals.get("__name__", "")
    return module if module.startswith("xarray.") else ""


def hides_chunks() -> bool:
    """Whether the calling function was asked for ``chunks`` by xarray, or by a protocol that it checks."""
    frame: Any = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") in ("abc", "typing", "typing_extensions"):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).startswith("xarray.")


class _NumPy:
    __name__ = "portensor.traced"

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)

    @staticmethod
    def astype(x: Any, dtype: Any, /, **options: Any) -> Any:
        same = x.dtype == dtype and options.get("copy") is False
        return x if same else x.astype(dtype, **options)

    @staticmethod
    def result_type(*args: Any) -> Any:
        return np.result_type(*[x.dtype if isinstance(x, Proxy) else x for x in args])  # type: ignore[attr-defined]


NAMESPACE = _NumPy()
