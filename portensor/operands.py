"""Checks and converts an op's operands, and decides the dtypes of its arithmetic and its result."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from .backends import LITERALS, Backend, Proxy, common_backend
from .backends.dtypes import KIND, RANK, SCALAR_KINDS, integer_range, promote
from .backends.registry import is_array

#: What an op does with its operands: moves them, adds and multiplies them, needs fractions, or needs real ones.
Domain: TypeAlias = Literal["any", "arithmetic", "floating", "real"]


class Typing(NamedTuple):
    """The dtypes of one call."""

    backend: Backend
    #: What each operand is cast to on entry.
    casts: tuple[str, ...]
    #: The dtype of the arithmetic, and that of the result.
    working: str
    result: str
    #: Whether the result's dtype is a default of the backend's, which the user can change.
    by_default: bool


def weight(name: str, value: Any) -> Any:
    """Return a weight as a Python scalar."""
    value = value.item() if isinstance(value, np.generic) else value
    if type(value) not in SCALAR_KINDS:
        raise TypeError(f"{name} must be a Python scalar, got {type(value).__name__}")
    return value


def _literal(name: str, value: Any) -> Any:
    """Read a scalar or a nested list into a NumPy array."""
    inner = value
    while isinstance(inner, (list, tuple)) and inner:
        inner = inner[0]
    if not isinstance(inner, LITERALS) and (is_array(inner) or isinstance(inner, Proxy)):
        raise TypeError(f"{name} is a list of arrays; stack them into one first")
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError(f"{name} is a ragged list") from None
    if array.dtype.kind not in RANK:
        raise TypeError(f"{name} must be an array, or hold numbers that fit a dtype, got {value!r:.60}")
    return array


def _result_dtype(
    backend: Backend, domain: Domain, dtypes: Sequence[str], weak: Sequence[str], like: Any
) -> tuple[str, bool]:
    """Promote the arrays' dtypes. Scalars, lists and weights raise the kind, never the width."""
    dtype = promote(dtypes) if dtypes else "bool"
    least = max([RANK[kind] for kind in weak] + [RANK["f"] if domain in ("floating", "real") else 0])
    by_default = RANK[KIND[dtype]] < min(least, RANK["f"])
    if by_default:
        dtype = backend.default_dtype("i" if least == RANK["i"] else "f", like)
    if least == RANK["c"]:
        dtype = promote([dtype, "complex64"])
    if domain == "real" and KIND[dtype] == "c":
        raise TypeError(f"expected real input, got {dtype}")
    return dtype, by_default


def resolve(
    domain: Domain,
    names: Sequence[str],
    masks: Sequence[bool],
    operands: Sequence[Any],
    weights: Sequence[Any],
) -> tuple[Typing, list[Any]]:
    """Return the dtypes of a call, and its operands as arrays or tracers of one backend."""
    literals: dict[int, Any] = {}
    for place, x in enumerate(operands):
        if isinstance(x, LITERALS):
            literals[place] = _literal(names[place], x)
        elif not isinstance(x, Proxy) and not is_array(x):
            raise TypeError(
                f"{names[place]} must be an array, got {type(x).__name__}; convert it with np.asarray or the like"
            )
    given = [x for place, x in enumerate(operands) if place not in literals]
    if not given:
        if not any(isinstance(x, np.generic) for x in operands):
            raise TypeError("at least one operand must be an array; convert it with np.asarray or the like")
        arrays = [np.asarray(x) if isinstance(x, np.generic) else x for x in operands]
        return resolve(domain, names, masks, arrays, weights)

    backend = common_backend(given)
    arrays = [
        x if place in literals or isinstance(x, Proxy) else backend.adopt(x)
        for place, x in enumerate(operands)
    ]
    dtypes = {place: backend.dtype_name(x.dtype) for place, x in enumerate(arrays) if place not in literals}
    like = arrays[next(iter(dtypes))]
    for place, is_mask in enumerate(masks):
        if is_mask and (found := dtypes.get(place) or literals[place].dtype.name) != "bool":
            if place in dtypes or literals[place].size:
                raise TypeError(f"{names[place]} must be boolean, got {found}")
    weak = [x.dtype.kind for place, x in literals.items() if x.size and not masks[place]]
    weak += [SCALAR_KINDS[type(w)] for w in weights if type(w) is not int or w not in (0, 1)]
    strong = [dtype for place, dtype in dtypes.items() if not masks[place]]
    result, by_default = _result_dtype(backend, domain, strong, weak, like)
    working = backend.arithmetic_dtype(result)
    working = result if domain == "any" else working

    casts = tuple(["bool" if is_mask else working for is_mask in masks])
    for place, x in literals.items():
        if KIND[result] in "iu" and x.size:
            low, high = integer_range(result)
            if not low <= int(x.min()) <= int(x.max()) <= high:
                raise ValueError(
                    f"{names[place]} holds a value that does not fit {result}, the dtype of the result"
                )
        arrays[place] = backend.quietly(backend.asarray, x.tolist(), casts[place], like)
    return Typing(backend, casts, working, result, by_default), arrays
