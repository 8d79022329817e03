"""Roughly how many instructions each primitive takes."""

from ...base.dtypes import BITS

_COSTS = {
    **dict.fromkeys(("divide", "reciprocal", "sqrt"), 4),
    **dict.fromkeys(("max", "min", "sum", "prod", "all", "any"), 4),
    **dict.fromkeys(("floor_divide", "remainder", "threefry0", "threefry1"), 24),
    **{"exp": 16, "expm1": 20, "log": 24, "log2": 24, "log1p": 30, "tanh": 26, "erfc": 32, "erf": 44},
    **{"log10": 26, "logaddexp": 48, "sinh": 28, "cosh": 22, "asinh": 44, "acosh": 40, "atanh": 38},
    **{"sin": 26, "cos": 26, "tan": 30, "asin": 20, "acos": 22, "atan": 20, "atan2": 28},
    **{"pow": 72, "hypot": 16, "nextafter": 8},
    # A special function counts without the branches that are seldom taken.
    **{"gammaln": 60, "digamma": 56, "gamma": 64, "digamma_derivative": 48, "digamma_difference": 80},
    **{"betaln": 100, "ndtr": 48, "log_ndtr": 80, "log_ndtr_slope": 52, "log_ndtr_curvature": 56},
    **{"ndtri": 44, "erfinv": 44, "logit": 42, "i0_derivative": 32},
}
#: From this cost on, a value is worth keeping rather than computing again.
COSTLY = 16


def cost_of(name: str, dtype: str) -> int:
    """Return the cost of a primitive with a result of ``dtype``."""
    cost = _COSTS.get(name) or _COSTS.get(name.partition(" ")[0], 1)
    return cost * 3 // 2 if cost >= COSTLY and BITS[dtype] == 64 else cost
