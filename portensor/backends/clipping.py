"""``clip`` from ``maximum`` and ``minimum``, for libraries whose own has a fault."""

from typing import Any


def clip(xp: Any, x: Any, /, min: Any = None, max: Any = None) -> Any:
    """Clip to the bounds that are given, in the dtype of ``x``. An integer bound may be out of its range."""
    result = x
    for function, bound in ((xp.maximum, min), (xp.minimum, max)):
        if type(bound) is int and xp.isdtype(x.dtype, "integral"):
            bound = sorted([bound, int(xp.iinfo(x.dtype).min), int(xp.iinfo(x.dtype).max)])[1]
        result = result if bound is None else xp.astype(function(result, bound), x.dtype, copy=False)
    return xp.astype(x, x.dtype) if result is x else result
