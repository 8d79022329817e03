"""CuPy."""

from typing import Any, ClassVar

import array_api_compat.cupy as compat
from cupyx.scipy import special

from .base import Backend, check_distinct_elements
from .numpy import numpy_dtypes


class CuPy(Backend):
    """CuPy arrays."""

    natives: ClassVar[dict[str, Any]] = {"erf": special.erf, "erfc": special.erfc}

    def find_dtypes(self) -> dict[str, Any]:
        return numpy_dtypes()

    def repairs(self) -> dict[str, Any]:
        return {}

    def default_dtype(self, kind: str, like: Any) -> str:
        return "int64" if kind == "i" else "float64"

    def check_out(self, out: Any) -> None:
        check_distinct_elements(out.shape, out.strides)


BACKEND = CuPy("cupy", compat)
