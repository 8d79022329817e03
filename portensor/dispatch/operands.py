"""Checks and converts an op's operands, and decides the dtypes of its arithmetic and its result."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from ..backends import LITERALS, Backend, Proxy, common_backend
from ..backends.numpy_dtypes import kind_of
from ..backends.registry import RunTimeNumber, is_array
from ..base.containers import Container
from ..base.dtypes import KIND, RANK, SCALAR_KINDS, integer_range, promote
from ..base.labelled import refuse_labelled

#: What an op does with its operands. `op` describes each.
Domain: TypeAlias = Literal["any", "ordered", "arithmetic", "floating", "real"]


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


def fixed(value: Any) -> Any:
    """Return a weight or an option with its present value, if it is a run-time number."""
    return value.fixed() if isinstance(value, RunTimeNumber) else value


def weight(name: str, value: Any) -> Any:
    """Return a weight as a Python scalar."""
    value = fixed(value)
    traced = isinstance(value, Proxy) and value.backend.scalar_results and getattr(value, "immutable", False)
    value = value.item() if traced or isinstance(value, np.generic) else value
    if type(value) not in SCALAR_KINDS:
        raise TypeError(f"{name} must be a Python scalar, got {type(value).__name__}")
    return value


def widest(backend: Backend, kind: str, like: Any) -> str:
    """Return the widest real (``"f"``) or complex dtype that the device of an array is known to have."""
    known = (backend.dtype_name(like.dtype), backend.default_dtype("f", like))
    wide = backend.has_float64(like) or "float64" in known or "complex128" in known
    return ("float32", "float64", "complex64", "complex128")[2 * (kind == "c") + wide]


def _is_run_time(x: Any) -> bool:
    """Whether an operand is a float that varies. An integer is fixed, as its range must be checked."""
    return isinstance(x, RunTimeNumber) and isinstance(x, (float, np.floating))


def _literal(name: str, value: Any) -> Any:
    """Read a scalar or a nested list into a NumPy array."""
    inner = value
    while isinstance(inner, (list, tuple)) and inner:
        inner = inner[0]
    refuse_labelled(name, inner)
    if not isinstance(inner, LITERALS) and (is_array(inner) or isinstance(inner, Proxy)):
        raise TypeError(f"{name} is a list of arrays; stack them into one first")
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError(f"{name} is a ragged list") from None
    if kind_of(array.dtype) not in RANK:
        raise TypeError(f"{name} must be an array, or hold numbers that fit a dtype, got {value!r:.60}")
    return array


def _result_dtype(
    backend: Backend, domain: Domain, dtypes: Sequence[str], weak: Sequence[str], like: Any
) -> tuple[str, bool]:
    """Promote the arrays' dtypes. Scalars, lists and weights raise the kind, never the width."""
    least = max([RANK[kind] for kind in weak] + [RANK["f"] if domain in ("floating", "real") else 0])
    by_default = max([RANK[KIND[dtype]] for dtype in dtypes]) < min(least, RANK["f"])
    dtype = backend.default_dtype("i" if least == RANK["i"] else "f", like) if by_default else promote(dtypes)
    if least == RANK["c"]:
        dtype = promote([dtype, "complex64"])
    if domain in ("real", "ordered") and KIND[dtype] == "c":
        raise TypeError(f"expected real input, got {dtype}")
    return dtype, by_default


def resolve(
    domain: Domain, operands: dict[str, Any], apart: Mapping[str, str], weights: Sequence[Any]
) -> tuple[Typing, dict[str, Any]]:
    """Return the dtypes of a call, and its operands as arrays or tracers of one backend."""
    literals, arrays = {}, {}
    for name, x in operands.items():
        if isinstance(x, LITERALS):
            literals[name] = _literal(name, 1.0 if _is_run_time(x) else x)
        elif isinstance(x, Proxy) or is_array(x):
            arrays[name] = x
        elif isinstance(x, Container):
            x.refuse(name)
        else:
            refuse_labelled(name, x)
            raise TypeError(f"{name} must be an array, got {type(x).__name__}; convert it with asarray")
    if not arrays:
        scalars = {name: np.asarray(x) for name, x in operands.items() if isinstance(x, np.generic)}
        if not scalars:
            raise TypeError("at least one operand must be an array; convert it with asarray")
        return resolve(domain, operands | scalars, apart, weights)

    backend = common_backend(list(arrays.values()))
    arrays = {name: x if isinstance(x, Proxy) else backend.adopt(x) for name, x in arrays.items()}
    dtypes = {name: backend.dtype_name(x.dtype) for name, x in arrays.items()}
    like = next(iter(arrays.values()))
    for name, dtype in ({name: x.dtype.name for name, x in literals.items() if x.size} | dtypes).items():
        if apart.get(name) == "Mask" and dtype != "bool":
            raise TypeError(f"{name} must be boolean, got {dtype}")
        if apart.get(name) == "Index" and KIND.get(dtype) not in ("i", "u"):
            raise TypeError(f"{name} must hold integers, got {dtype}")
    weak = [kind_of(x.dtype) for name, x in literals.items() if x.size and name not in apart]
    weak += [SCALAR_KINDS[type(w)] for w in weights if type(w) is not int or w not in (0, 1)]
    promoted = [dtype for name, dtype in dtypes.items() if name not in apart] or ["bool"]
    result, by_default = _result_dtype(backend, domain, promoted, weak, like)
    working = backend.arithmetic_dtype(result)
    working = result if domain in ("any", "ordered") else working

    casts = dict.fromkeys(operands, working)
    for name in casts.keys() & apart.keys():
        if name in dtypes or apart[name] == "Mask":
            casts[name] = dtypes.get(name, "bool")
        elif apart[name] == "Unpromoted" and (kind := kind_of(literals[name].dtype)) in "fc":
            casts[name] = widest(backend, kind, like)
        else:
            casts[name] = backend.default_dtype("i", like)
    for name, x in literals.items():
        if KIND[held := casts[name] if name in apart else result] in "iu" and x.size:
            low, high = integer_range(held)
            if not low <= int(x.min()) <= int(x.max()) <= high:
                if apart.get(name) == "Index":
                    raise IndexError(f"{name} holds an index that is out of range for {held}")
                raise ValueError(f"{name} holds a value that does not fit {result}, the dtype of the result")
        if _is_run_time(given := operands[name]):
            arrays[name] = given.as_array(backend, casts[name])
        else:
            arrays[name] = backend.without_warnings(backend.asarray, x.tolist(), casts[name], like)
    if backend.lazy:
        arrays = dict(zip(arrays, backend.together(list(arrays.values())), strict=True))
    return Typing(backend, tuple(casts.values()), working, result, by_default), arrays
