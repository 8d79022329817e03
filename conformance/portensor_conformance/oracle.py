"""What a call should give: its dtype, its reference value, and the comparison with what it gave."""

from typing import Any

import array_api_strict as strict
import numpy as np
import pytest

from .evidence import note, note_error
from .spec import Call, Expected, Result, Spec, Typed
from .targets import Target


def _scalars(call: Call) -> list[Any]:
    return [call.kwargs[name] for name in ("alpha", "beta") if name in call.kwargs]


def result_dtype(spec: Spec, target: Target, call: Call) -> Any:
    """Return the dtype that the call must give, or None if it must be refused."""
    dtypes = [x.dtype for x in spec.operands(call)]
    inexact = [dtype for dtype in dtypes if dtype.kind in "fc"]
    integers = [getattr(strict, dtype.name) for dtype in dtypes if dtype.kind in "iu"]
    if inexact:
        dtype = np.result_type(*inexact)
        lacking = dtype.name not in target.dtypes and dtype not in inexact
        return None if lacking or (dtype.kind == "c" and spec.domain in ("ordered", "real")) else dtype
    if spec.domain in ("floating", "real") or any(isinstance(weight, float) for weight in _scalars(call)):
        return np.dtype(target.default_float)
    if not integers:
        return np.dtype(
            bool if all(weight in (0, 1) for weight in _scalars(call)) else target.default_integer
        )
    try:
        return np.dtype(str(strict.result_type(*integers)).rpartition(".")[2])
    except TypeError:
        return None


def dtype_of(result: Result, target: Target, promoted: Any) -> Any:
    """Return the dtype that one result must have."""
    if isinstance(result, Expected):
        return promoted
    defaults = {"integer": target.default_integer, "floating": target.default_float}
    if result.dtype == "real":
        return np.finfo(promoted).dtype
    if result.dtype == "complex":
        return np.promote_types(promoted, np.complex64)
    return np.dtype(defaults.get(result.dtype, result.dtype))


def reference(spec: Spec, call: Call, dtype: Any) -> tuple[Result, ...]:
    """Run the spec's reference on the operands as the op's arithmetic sees them."""

    def widen(x: Any) -> Any:
        if dtype.kind in "biu":
            return x.astype(np.uint8 if x.dtype == bool else x.dtype).astype(object)
        return x.astype(np.promote_types(dtype, np.float32)).astype(np.promote_types(dtype, np.float64))

    try:
        with np.errstate(all="ignore"):
            found = call.on(spec.reference, spec.changed(call, widen).arrays())
    except ModuleNotFoundError as error:
        if error.name not in ("scipy", "torch"):
            raise
        pytest.skip(f"the reference needs {error.name}")
    return (found,) if isinstance(found, (Expected, Typed)) else found


def rounded_to(dtype: Any, value: Any) -> Any:
    """Return a reference value as the nearest array of a dtype. Integers wrap."""
    exact = np.asarray(value)
    if dtype.kind not in "biu":
        with np.errstate(all="ignore"):
            return exact.astype(dtype)
    # An infinity stands for that end of the dtype's range.
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    numbers = [{-np.inf: low, np.inf: high}.get(value, value) for value in exact.ravel().tolist()]
    wrapped = [value != 0 if dtype.kind == "b" else int(value) % 2**64 for value in numbers]
    return np.asarray(wrapped, np.uint64).astype(dtype).reshape(exact.shape)


def assert_matches(actual: Any, expected: Result, dtype: Any, ulps: float) -> None:
    """Raise unless a NumPy array has the right dtype, shape and values."""
    exact, rounded = np.asarray(expected.value), rounded_to(dtype, expected.value)
    note(expected=rounded, actual=actual)
    assert actual.dtype == dtype, f"the dtype is {actual.dtype}, not {dtype}"
    assert actual.shape == exact.shape, f"the shape is {actual.shape}, not {exact.shape}"
    if dtype.kind in "biu":
        wrong, allowed = np.asarray(actual != rounded), np.zeros(())
        exact, error = rounded, np.inf if wrong.any() else 0.0
    else:
        wrong, allowed, error = _compared(actual, exact, expected.magnitude, ulps)
    note_error(error)
    assert not wrong.any(), (
        f"got {actual[wrong][:4]} where {exact[wrong][:4]} was expected, "
        f"within {np.broadcast_to(allowed, wrong.shape)[wrong][:4]}, at {np.argwhere(wrong)[:4].tolist()}"
    )


def _compared(actual: Any, exact: Any, magnitude: Any, ulps: float) -> tuple[Any, Any, float]:
    """Return where floats are wrong, the error allowed, and the worst error in the unit of ``ulps``."""
    dtype = actual.dtype
    stored, working = np.finfo(dtype), np.finfo(np.promote_types(dtype, np.float32))
    with np.errstate(all="ignore"):
        rounded = exact.astype(dtype)
        unit = float(working.eps) * np.asarray(magnitude, float)
        # Some backends flush subnormal numbers to zero, so an error that small is always allowed.
        slack = float(stored.smallest_normal) + (stored.bits < working.bits) * float(stored.eps) * abs(exact)
        allowed = ulps * unit + slack
        finite = np.isfinite(rounded)
        same = (actual == rounded) | (np.isnan(actual) & np.isnan(rounded))
        same |= (dtype.kind == "c") & ~finite & ~np.isfinite(actual)  # libraries differ on which part is NaN
        error = np.where(finite, abs(actual - exact), np.nan)
        wrong = ~same & ~(error <= allowed)
        excess = np.where(same | (error <= slack), 0, (error - slack) / unit)
        excess = np.where(np.isnan(excess), np.where(wrong, np.inf, 0), excess)
    return wrong, allowed, float(excess.max(initial=0))
