"""Dask arrays."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import array_api_compat.dask.array as compat
import dask
import dask.array as da
import numpy as np

from ..base import LOWERINGS, Backend, Executor
from ..numpy import check_plain_array
from ..numpy_dtypes import Dtypes, Names, finfo, isdtype, kind_of
from ..registry import backend_of
from . import arithmetic, linalg
from .chunks import (
    beside,
    check_known,
    chunk_like,
    concat,
    elementwise,
    from_memory,
    grid,
    known,
    lazy,
    on_chunks,
    positions,
    without_empty_chunks,
)
from .computing import compute, without_computing
from .operands import taking_operands, together, with_plain_chunks


def _checked(x: Any, valid: Any, message: str, /) -> Any:
    x, valid = lazy(x), lazy(valid)
    return da.map_blocks(partial(on_chunks, "checked", 2), x, valid, message, meta=x._meta)


def _is_matrix(x: Any) -> bool:
    """Whether ``x`` is a NumPy array that Dask may confuse with its transpose, and is no index."""
    return type(x) is np.ndarray and x.ndim > 1 and kind_of(x.dtype) in "fc"


def _chunked(x: Any) -> Any:
    return da.from_array(x, chunks="auto" if x.size else -1, asarray=False, name=False)


class Dask(Backend):
    """Dask arrays. NumPy arrays may stand beside them."""

    writable = False
    lazy = True

    def __init__(self, name: str, source: Any) -> None:
        super().__init__(name, source)
        ours = self.primitives() | self.repairs()
        for namespace in (self.xp, self.xp.linalg, self.xp.fft):
            for key, function in list(vars(namespace).items()):
                if callable(function) and not isinstance(function, type):
                    own = namespace is self.xp and key not in ours
                    vars(namespace)[key] = taking_operands(function, own, ours["bounded"])

    def find_dtypes(self) -> dict[str, Any]:
        return Dtypes()

    def index_dtypes(self) -> Mapping[Any, str]:
        return Names()

    def repairs(self) -> dict[str, Any]:
        return {
            "as_one_step": elementwise,
            "chunk_like": chunk_like,
            "concat": concat,
            "checked": _checked,
            "finfo": finfo,
            "isdtype": isdtype,
            "grid": grid,
            "iota": positions,
            **arithmetic.REPAIRS,
            **linalg.REPAIRS,
            **LOWERINGS[self.name](),
        }

    def extension(self, name: str) -> None:
        """`linalg.REPAIRS` has both whole."""

    def dtype_name(self, dtype: Any) -> str:
        return super().dtype_name(dtype if dtype.isnative else dtype.newbyteorder())

    def default_dtype(self, kind: str, like: Any) -> str:
        return np.dtype(int).name if kind == "i" else "float64"

    def has_float64(self, x: Any) -> bool:
        return True

    def device(self, x: Any) -> Any:
        return None

    def adopt(self, x: Any) -> Any:
        if isinstance(x, np.ndarray):
            check_plain_array(x)
            x = from_memory(np.asarray(x))
        elif isinstance(x._meta, np.ndarray):
            check_plain_array(x._meta)
        check_known(x)
        return without_empty_chunks(x if x.dtype.isnative else x.astype(x.dtype.newbyteorder()))

    def check(self, arrays: Sequence[Any]) -> None:
        if da.array_expr_enabled():
            raise TypeError("Dask's array-expression mode lacks functions that ops need; turn it off")

    def asarray(self, value: Any, dtype: str, like: Any) -> Any:
        return beside(like, value, dtype)

    def receive(self, x: Any, source: Backend, like: Any) -> Any:
        return _chunked(backend_of(like._meta).receive(x, source, like._meta))

    def receive_bits(self, bits: Any, dtype: str, like: Any) -> Any:
        return _chunked(backend_of(like._meta).receive_bits(bits, dtype, like._meta))

    def persisted(self, arrays: Sequence[Any]) -> list[Any]:
        kept = iter(dask.persist(*[x for x in arrays if isinstance(x, da.Array)]))
        return [next(kept) if isinstance(x, da.Array) else x for x in arrays]

    def compute(self, arrays: Sequence[Any]) -> list[Any]:
        return [np.asarray(x) if isinstance(x, np.generic) else x for x in compute(self.bounded(arrays))]

    def in_one_pass(self, operands: Sequence[Any]) -> Sequence[Any]:
        named = [from_memory(x) if _is_matrix(x) else x for x in together(operands)]
        return list(self.xp.in_one_pass.__wrapped__(named))

    def bounded(self, arrays: Sequence[Any]) -> Sequence[Any]:
        return list(self.xp.bounded.__wrapped__(arrays))

    @staticmethod
    def implements(function: Callable[..., Any]) -> bool:
        # Dask looks for NumPy's functions under the same path, and otherwise computes their operands.
        package, *path = str(getattr(function, "__module__", "")).split(".")
        if package != "numpy" or isinstance(function, np.ufunc):
            return True
        return hasattr(reduce(lambda x, name: getattr(x, name, None), path, da), function.__name__)

    without_computing = staticmethod(without_computing)
    together = staticmethod(together)
    guarded = staticmethod(with_plain_chunks)

    def executor(self, arrays: Sequence[Any]) -> Executor:
        for x in arrays:
            if x.dtype not in self.names or not known(x) or np.ma.isMaskedArray(getattr(x, "_meta", x)):
                return None
        return "chunks"

    def snapshot(self, x: Any) -> Any:
        return x.copy() if isinstance(x, da.Array) else self.adopt(x)


BACKEND = Dask("dask", compat)
