"""The result dtypes of NumPy's functions for bfloat16, which NumPy does not count as a floating dtype.

``dot`` keeps it, ``matmul`` gives float32 and ``linalg.norm`` float64, and releases of ml_dtypes differ. So a
decomposition runs in a dtype that NumPy knows, and its results take the dtypes that a trial call gave.
"""

import warnings
from typing import Any

import numpy as np

from ....base.dtypes import DTYPES, INEXACT
from ....ir.trace import NotRecordable, same_sequence
from ...array import TracedArray
from ...promotion import cast
from ...scope import SEQUENCES, Invocation, traced_in
from ..table import Decomposition
from .operands import require

#: The functions and methods whose results do not have the dtypes that they have for float16.
_IRREGULAR = frozenset(
    "angle clip convolve correlate dot fft.hfft fft.irfft geomspace gradient inner linalg.lstsq "
    "linalg.matrix_norm linalg.multi_dot linalg.norm linalg.tensordot linalg.vector_norm linspace "
    "logspace modf nan_to_num sinc tensordot unwrap vdot where .clip .dot".split()
)


def is_irregular(call: Invocation) -> bool:
    """Whether a call in NumPy's spelling, or of one of SciPy's ufuncs, needs `with_numpys_dtypes`."""
    if call.name not in _IRREGULAR and not call.name.startswith("ufunc "):
        return False
    if not call.native or call.backend.name != "numpy" or "." in call.name.partition(" ")[2]:
        return False
    return any(x.dtype_name == "bfloat16" for x in traced_in((*call.args, *call.kwargs.values())))


def _each(x: Any, function: Any) -> Any:
    if isinstance(x, (TracedArray, np.ndarray)):
        return function(x)
    if type(x) is dict:
        return {name: _each(each, function) for name, each in x.items()}
    return same_sequence(x, [_each(each, function) for each in x]) if isinstance(x, SEQUENCES) else x


def _result_dtypes(call: Invocation) -> list[str]:
    """Try a call on small arrays, or if its other arguments do not fit those, on arrays of full size."""
    for most in (3, np.inf):

        def ones(x: Any, most: Any = most) -> Any:
            return np.ones([min(size, most) for size in x.shape], x.dtype)

        try:
            with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
                result = call.host(*_each(call.args, ones), **_each(call.kwargs, ones))
        except (TypeError, ValueError, IndexError):
            continue
        return [np.asarray(y).dtype.name for y in (result if isinstance(result, SEQUENCES) else [result])]
    raise NotRecordable("these dtypes")


def with_numpys_dtypes(call: Invocation, rule: Decomposition) -> Decomposition:
    """Return a decomposition of an irregular call whose results have the dtypes that NumPy gives."""

    def function(host: Any, *args: Any, **kwargs: Any) -> Any:
        dtypes = _result_dtypes(call)
        require(DTYPES.keys() >= set(dtypes), "these dtypes")
        wide = "float64" if "float64" in dtypes else "float32"

        def widened(x: Any) -> Any:
            return cast(x, wide) if isinstance(x, TracedArray) and x.dtype_name == "bfloat16" else x

        def narrowed(y: Any, dtype: str) -> Any:
            return cast(y, dtype) if isinstance(y, TracedArray) and y.dtype_name in INEXACT else y

        result = rule.function(host, *_each(args, widened), **_each(kwargs, widened))
        if isinstance(result, SEQUENCES):
            return same_sequence(result, [narrowed(*pair) for pair in zip(result, dtypes, strict=True)])
        return narrowed(result, dtypes[0])

    return rule._replace(function=function)
