"""Gets the operands of one call ready for Dask, which takes some of them wrongly without a word."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import dask.array as da
import numpy as np

from ..numpy import check_plain_array
from .chunks import OURS, from_memory, moved, plain_chunk


def together(operands: Sequence[Any]) -> list[Any]:
    """Refuse masked arrays, and move NumPy arrays and chunks to the library of the other chunks."""
    metas = [x._meta if isinstance(x, da.Array) else x for x in operands]
    for each in metas:
        if isinstance(each, np.ndarray):
            check_plain_array(each)
    pairs = list(zip(operands, metas, strict=True))
    foreign = [each for x, each in pairs if each is not x and not isinstance(each, (np.ndarray, np.generic))]
    if not foreign:
        return list(operands)
    return [moved(x, foreign[0]) if isinstance(each, np.ndarray) else x for x, each in pairs]


def with_plain_chunks(x: Any) -> Any:
    """Return an array whose tasks refuse a masked chunk, which its ``meta`` need not declare."""
    return da.map_blocks(plain_chunk, x, meta=x._meta, token=f"{OURS}plain") if isinstance(x, da.Array) else x


def taking_operands(
    function: Callable[..., Any], own: bool, bounded: Callable[..., Any]
) -> Callable[..., Any]:
    """Wrap a function of the namespace, so that its result is ``bounded`` in memory.

    If it is Dask's ``own``, it gets no NumPy matrices to name.
    """

    def prepared(operands: Sequence[Any]) -> list[Any]:
        named = [
            from_memory(x, "auto") if own and type(x) is np.ndarray and x.ndim > 1 else x for x in operands
        ]
        return together(named)

    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if args and type(args[0]) in (list, tuple):
            args = (type(args[0])(prepared(args[0])), *args[1:])
        given = prepared([*args, *kwargs.values()])
        result = function(*given[: len(args)], **dict(zip(kwargs, given[len(args) :], strict=True)))
        return bounded([result])[0] if isinstance(result, da.Array) else result

    return call
