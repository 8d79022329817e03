"""NumPy's dtypes, with bfloat16 from ml_dtypes, which is optional and is imported only for a use of it.

NumPy gives that dtype the kind ``"V"``, so ask `kind_of` instead of reading ``dtype.kind``.
"""

import functools
import sys
from collections.abc import ItemsView
from typing import Any

import array_api_compat.numpy as compat
import numpy as np

from ..base.dtypes import DTYPES


def ml_dtype(name: str) -> np.dtype[Any]:
    """Return one of the dtypes that ml_dtypes adds to NumPy."""
    try:
        import ml_dtypes
    except ImportError:
        raise TypeError(
            f"numpy has no {name} without ml_dtypes; pip install ml_dtypes, or cast the array to float32"
        ) from None
    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return dtype


def is_bfloat16(dtype: Any) -> bool:
    """Whether something is bfloat16 or its scalar type. Neither can exist before ml_dtypes is imported."""
    scalar = getattr(sys.modules.get("ml_dtypes"), "bfloat16", None)
    return scalar is not None and (dtype.type if isinstance(dtype, np.dtype) else dtype) is scalar


def kind_of(dtype: np.dtype[Any]) -> str:
    """Return NumPy's letter for the kind of a dtype, which is ``"f"`` for bfloat16 too."""
    return "f" if dtype.kind == "V" and is_bfloat16(dtype) else dtype.kind


def is_half(dtype: Any) -> bool:
    """Whether something is NumPy's dtype for float16 or for bfloat16."""
    return isinstance(dtype, np.dtype) and dtype.itemsize == 2 and kind_of(dtype) == "f"


def own_dtypes() -> dict[str, Any]:
    """Return the dtypes that NumPy has itself, by name."""
    return {name: np.dtype(name) for name in DTYPES if name != "bfloat16"}


class Dtypes(dict[str, Any]):
    """NumPy's dtypes by name. bfloat16 is found when it is asked for."""

    def __init__(self) -> None:
        super().__init__(own_dtypes())

    def __missing__(self, name: str) -> Any:
        if name != "bfloat16":
            raise KeyError(name)
        return ml_dtype(name)

    def __contains__(self, name: object) -> bool:
        try:
            self[name]  # type: ignore[index]
        except (KeyError, TypeError):
            return False
        return True

    def items(self) -> ItemsView[str, Any]:  # type: ignore[override]
        """Return every dtype that an array can have by now."""
        imported = hasattr(sys.modules.get("ml_dtypes"), "bfloat16")
        return ({**self, "bfloat16": self["bfloat16"]} if imported else {**self}).items()


class Names(dict[Any, str]):
    """The name of each of NumPy's dtypes. bfloat16 is added when it is first met."""

    def __init__(self) -> None:
        super().__init__({dtype: name for name, dtype in own_dtypes().items()})

    def __missing__(self, dtype: Any) -> str:
        if not (isinstance(dtype, np.dtype) and is_bfloat16(dtype) and dtype.isnative):
            raise KeyError(dtype)
        return self.setdefault(dtype, "bfloat16")

    def __contains__(self, dtype: object) -> bool:
        try:
            self[dtype]
        except KeyError:
            return False
        return True

    def get(self, dtype: Any, default: Any = None) -> Any:
        try:
            return self[dtype]
        except KeyError:
            return default


@functools.cache  # NumPy's takes as long as a small operation.
def isdtype(dtype: Any, kind: Any) -> bool:
    """Answer as NumPy's ``isdtype`` does, which refuses bfloat16."""
    if isinstance(kind, tuple):
        return any([isdtype(dtype, each) for each in kind])  # noqa: C419  (Every kind is checked.)
    if is_bfloat16(dtype) and isinstance(kind, str):
        dtype = np.float32
    elif is_bfloat16(dtype) or is_bfloat16(kind):
        return is_bfloat16(dtype) and is_bfloat16(kind)
    return bool(compat.isdtype(dtype, kind))


def finfo(x: Any, /) -> Any:
    """Answer as NumPy's ``finfo`` does, for a dtype or an array. Not every release of it knows bfloat16."""
    dtype = x if isinstance(x, type) else getattr(x, "dtype", x)
    return sys.modules["ml_dtypes"].finfo(dtype) if is_bfloat16(dtype) else np.finfo(dtype)
