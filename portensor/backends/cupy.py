"""CuPy."""

from collections.abc import Sequence
from typing import Any, ClassVar

import array_api_compat.cupy as compat
from cupyx.scipy import special

from .base import Backend, Call, check_distinct_elements
from .numpy import numpy_dtypes
from .spelling import numpy_call


class CuPy(Backend):
    """CuPy arrays."""

    sorts_nan = True
    natives: ClassVar[dict[str, Any]] = {"erf": special.erf, "erfc": special.erfc}

    def find_dtypes(self) -> dict[str, Any]:
        return numpy_dtypes()

    def repairs(self) -> dict[str, Any]:
        return {"take": self._take, "take_along_axis": self._take_along_axis}

    # CuPy wraps indices that are out of range.

    def _take(self, x: Any, indices: Any, /, *, axis: int | None = None) -> Any:
        return compat.take(
            x, self.xp.check_indices(indices, x.size if axis is None else x.shape[axis]), axis=axis
        )

    def _take_along_axis(self, x: Any, indices: Any, /, *, axis: int = -1) -> Any:
        return compat.take_along_axis(x, self.xp.check_indices(indices, x.shape[axis]), axis=axis)

    def has_float64(self, x: Any) -> bool:
        return True

    def default_dtype(self, kind: str, like: Any) -> str:
        return "int64" if kind == "i" else "float64"

    def to_host(self, x: Any) -> Any:
        return x.get()

    def receive(self, x: Any, source: Backend, like: Any) -> Any:
        if source is not self:
            on_gpu = getattr(x, "is_cuda", False)
            x = compat.from_dlpack(x.detach().resolve_conj().resolve_neg()) if on_gpu else source.to_host(x)
        return compat.asarray(x, device=like.device)

    def check_out(self, out: Any) -> None:
        check_distinct_elements(out.shape, out.strides)

    def is_view(self, x: Any) -> bool:
        return x.base is not None

    def standard_call(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Call | None:
        return numpy_call(name, args, kwargs)


BACKEND = CuPy("cupy", compat)
