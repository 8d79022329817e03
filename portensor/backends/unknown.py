"""Libraries that are known only through the standard, and may lack the parts that it leaves optional."""

from functools import partial
from types import ModuleType
from typing import Any

from . import gathering
from .base import Backend
from .types import Namespace


def _diagonal(xp: Any, x: Any, /, *, offset: int = 0) -> Any:
    x = x[..., min(max(-offset, 0), x.shape[-2]) :, min(max(offset, 0), x.shape[-1]) :]
    size = min(x.shape[-2:])
    return xp.reshape(x[..., :size, :size], (*x.shape[:-2], size * size))[..., :: size + 1]


def _solve(xp: Any, a: Any, b: Any, /) -> Any:
    """Eliminate above and below each pivot, one column at a time."""
    if b.ndim == 1:
        return _solve(xp, a, b[:, None])[..., 0]
    batch = xp.broadcast_arrays(a[..., :0, :0], b[..., :0, :0])[0].shape[:-2]
    both = xp.concat([xp.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (a, b)], axis=-1)
    rows = xp.positions(a, a.shape[-1])[:, None]
    for j in range(a.shape[-1]):
        pivot = j + xp.argmax(xp.abs(both[..., j:, j : j + 1]), axis=-2, keepdims=True)
        both = xp.gather(both, xp.where(rows == j, pivot, xp.where(rows == pivot, j, rows)), both.ndim - 2)
        row = both[..., j : j + 1, :] / both[..., j : j + 1, j : j + 1]
        both = xp.where(rows == j, row, both - both[..., j : j + 1] * row)
    return both[..., a.shape[-1] :]


class Unknown(Backend):
    """A library that may have no ``linalg`` extension, and not every dtype."""

    def __init__(self, name: str, source: Any) -> None:
        super().__init__(name, source)
        own = getattr(source, "linalg", None) or ModuleType("linalg")
        portable: dict[str, Any] = {"diagonal": _diagonal, "solve": _solve}
        if missing := {key: partial(f, self.xp) for key, f in portable.items() if not hasattr(own, key)}:
            vars(self.xp)["linalg"] = Namespace(own, missing)

    def repairs(self) -> dict[str, Any]:
        return super().repairs() | {"gather": self._gather}

    def _gather(self, x: Any, indices: Any, axis: int, /) -> Any:
        # Not every take_along_axis broadcasts, and ndonnx's then gives wrong values.
        if indices.ndim > 1:
            shape = [m if n == 1 else n for n, m in zip(x.shape, indices.shape, strict=True)]
            x, indices = (
                self.xp.broadcast_to(each, gathering.resized(tuple(shape), axis, each.shape[axis]))
                for each in (x, indices)
            )
        return gathering.gather(self.source, x, indices, axis)

    def arithmetic_dtype(self, name: str) -> str:
        if name not in self.dtypes:
            raise TypeError(f"the result needs {name}, which {self.name} lacks; cast the operands first")
        return super().arithmetic_dtype(name)
