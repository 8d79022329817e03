"""``clip`` from ``maximum`` and ``minimum``, for libraries whose own has a fault."""

from typing import Any


def clip(xp: Any, x: Any, /, min: Any = None, max: Any = None) -> Any:
    """Clip to the bounds that are given, in the dtype of ``x``."""
    result = x
    for function, bound in ((xp.maximum, min), (xp.minimum, max)):
        result = result if bound is None else xp.astype(function(result, bound), x.dtype, copy=False)
    return xp.astype(x, x.dtype) if result is x else result
