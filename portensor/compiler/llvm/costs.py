"""Roughly how many instructions each primitive takes."""

from ...base.dtypes import BITS

_COSTS = {
    **dict.fromkeys(("divide", "reciprocal", "sqrt"), 4),
    **dict.fromkeys(("max", "min", "sum", "prod", "all", "any"), 4),
    **dict.fromkeys(("floor_divide", "remainder", "threefry0", "threefry1"), 24),
    **{"exp": 16, "expm1": 20, "log": 24, "log2": 24, "log1p": 30, "tanh": 26, "erfc": 32, "erf": 44},
}
#: From this cost on, a value is worth keeping rather than computing again.
COSTLY = 16


def cost_of(name: str, dtype: str) -> int:
    """Return the cost of a primitive with a result of ``dtype``."""
    cost = _COSTS.get(name, 1)
    return cost * 3 // 2 if cost >= COSTLY and BITS[dtype] == 64 else cost
