"""Sparse matrices and quantized arrays. A spec's op takes plain arrays, so these build the container."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from hypothesis import strategies as st

import portensor as pt

from .. import strategies as some
from ..spec import Call, Edge, Expected, Refusal, Spec
from .building import INF, NAN, Index, f32, i32, moderate, ones, put, sample, sum_of_terms


def _standing_for(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Give a function's name to the errors that name one of those it calls."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                return function(*args, **kwargs)
            except (TypeError, ValueError, IndexError) as error:
                if str(error).partition(": ")[0] in names:
                    error.args = (f"{function.__name__}: {error}",)
                raise

        return call

    return decorate


def _beside(x: Any, values: Any, dtype: str) -> Any:
    """Make an array of a list, since a container cannot be made of lists alone."""
    if not isinstance(values, list):
        return values
    xp = pt.array_namespace(x)
    return xp.asarray(values, dtype=getattr(xp, dtype), device=getattr(x, "device", None))


@_standing_for("SparseMatrix", "matmul")
def sparse_matmul(x: Any, coordinates: Any, values: Any, *, shape: Index, left: bool = False) -> Any:
    coordinates = _beside(x, coordinates, "int32")
    a = pt.sparse.SparseMatrix(_beside(x, values, "float32"), coordinates[0, :], coordinates[1, :], shape)
    return pt.sparse.matmul(a, x) if left else pt.sparse.matmul(x, a)


def _sparse_product(x: Any, coordinates: Any, values: Any, *, shape: Index, left: bool = False) -> Expected:
    axis = max(0, x.ndim - 1 - left)
    sources, targets = coordinates[::-1] if left else coordinates

    def terms(index: Index) -> list[Any]:
        entries = zip(values, sources, targets, strict=True)
        return [v * x[put(index, axis, source)] for v, source, target in entries if target == index[axis]]

    return sum_of_terms(put(x.shape, axis, shape[not left]), x, terms)


@st.composite
def _sparse_calls(draw: st.DrawFn, dtypes: st.SearchStrategy[str]) -> Call:
    dense, left = draw(some.shapes(1)), draw(st.booleans())
    shape = (draw(some.SIZES), dense[max(0, len(dense) - 1 - left)])[:: 1 if left else -1]
    count = 0 if 0 in shape else draw(st.sampled_from([12, 1, 3, 0]))
    coordinates = np.stack([draw(some.indices((count,), size, False)).astype(int) for size in shape])
    if draw(st.booleans()):
        coordinates = coordinates[:, np.argsort(coordinates[int(not left)])]
    x, values = draw(some.arrays(dtypes, dense)), draw(some.arrays(dtypes, (count,)))
    return Call(x, i32(coordinates), values, shape=shape, left=left)


def _duplicates_add_up(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    x, coordinates, values = call.args
    doubled = run(sparse_matmul, x, np.tile(coordinates, 2), np.tile(values, 2), **call.kwargs)
    return doubled, 2 * run(sparse_matmul, *call.args, **call.kwargs)


@_standing_for("QuantizedArray", "matmul")
def quantized_matmul(x: Any, codes: Any, limits: Any, *, transpose_w: bool = False, **layout: Any) -> Any:
    codes = _beside(x, codes, "int8" if layout["bits"] == 8 else "uint8")
    w = pt.quantize.QuantizedArray(_beside(x, limits, "float32"), codes, **layout)
    return pt.quantize.matmul(x, w, transpose_w=transpose_w)


#: Each floating format's bits of mantissa, bias of the exponent, and greatest value.
_FLOATS = {"e4m3": (3, 7, 448), "e5m2": (2, 15, 57344), "e2m1": (1, 1, 6)}


def _fraction(field: int, bits: int, format: str) -> float:
    """Return the fraction of its limit that a finite code stands for."""
    negative, magnitude = divmod(field, 1 << bits - 1)
    if format == "int":
        return (field - (negative << bits)) / ((1 << bits - 1) - 1)
    width, bias, greatest = _FLOATS[format]
    exponent, mantissa = divmod(magnitude, 1 << width)
    value = math.ldexp((exponent > 0) + mantissa / (1 << width), max(exponent, 1) - bias)
    return (-value if negative else value) / greatest


def _quantized_product(
    x: Any, codes: Any, limits: Any, *, transpose_w: bool = False, **layout: Any
) -> Expected:
    shape, bits, block = layout["shape"], layout["bits"], layout["block"]

    def weight(row: int, column: int) -> Any:
        byte, shift = divmod(column * bits, 8)
        field = (int(codes[row, byte]) >> shift) % 2**bits
        return (
            _fraction(field, bits, layout.get("format", "int")) * limits[row // block[0], column // block[1]]
        )

    def terms(index: Index) -> list[Any]:
        order = -1 if transpose_w else 1
        return [x[(*index[:-1], i)] * weight(*(i, index[-1])[::order]) for i in range(x.shape[-1])]

    return sum_of_terms((*x.shape[:-1], shape[not transpose_w]), x, terms)


@st.composite
def _quantized_calls(draw: st.DrawFn, dtypes: st.SearchStrategy[str]) -> Call:
    x, (bits, format), transpose = (
        draw(moderate(dtypes, draw(some.shapes(1)))),
        draw(st.sampled_from([(4, "int"), (8, "int"), (2, "int"), (8, "e4m3"), (8, "e5m2"), (4, "e2m1")])),
        draw(st.booleans()),
    )
    shape = (x.shape[-1], draw(some.SIZES))[:: -1 if transpose else 1]
    block = tuple(draw(st.sampled_from([2, 1, 3, 100])) for _ in shape)
    counts = tuple(math.ceil(size / step) for size, step in zip(shape, block, strict=True))
    # A container holds floats, so integer limits would have their dtype settled before they meet x.
    floats = dtypes.map(lambda name: name if np.dtype(name).kind in "fc" else "float32")
    limits = draw(moderate(floats, counts, finite=True))
    stored = (shape[0], math.ceil(shape[1] * bits / 8))
    codes = draw(some.arrays(st.just("int8" if bits == 8 else "uint8"), stored))
    if format in ("e4m3", "e5m2"):  # Without this bit of the exponent, no code is NaN or infinite.
        codes = np.where(codes & 0x7F > (0x7E if format == "e4m3" else 0x7B), codes ^ 0x08, codes)
    return Call(x, codes, limits, shape=shape, bits=bits, block=block, format=format, transpose_w=transpose)


def _limits_scale_it(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    x, codes, limits = call.args
    return tuple(
        run(quantized_matmul, a, codes, b, **call.kwargs) for a, b in ((x, 2 * limits), (2 * x, limits))
    )


_ENTRIES = i32([[1, 0, 1], [0, 2, 0]])
_CODES = np.asarray([[0xF7, 0x02], [0x90, 0x01]], np.uint8)
_LAYOUT: dict[str, Any] = {"shape": (2, 3), "bits": 4, "block": (1, 2)}

SPECS = [
    Spec(
        sparse_matmul,
        "any",
        _sparse_calls,
        _sparse_product,
        ulps=16,
        example=Call(sample(4, 2), _ENTRIES, sample(3), shape=(2, 3)),
        laws=[_duplicates_add_up],
        edges=[
            Edge(Call(f32([10, NAN, 100]), _ENTRIES, f32([1, 2, 4]), shape=(2, 3), left=True), [200, 50]),
            Edge(Call(f32([INF, 1]), _ENTRIES, f32([1, 2, 4]), shape=(2, 3)), [5, 0, INF]),
        ],
        refusals=[
            Refusal(Call(ones(3), _ENTRIES, ones(3), shape=(2, 3)), ValueError, r"\(3,\) and \(2, 3\)"),
            Refusal(Call(ones(2), _ENTRIES, ones(2), shape=(2, 3)), ValueError, "vectors of one length"),
            Refusal(Call(ones(2), _ENTRIES, ones(3), shape=(2, 2)), IndexError, "index 2 is out of range"),
            Refusal(Call(ones(2), -_ENTRIES, ones(3), shape=(2, 3)), IndexError, "index -. is out of range"),
            Refusal(
                Call(ones(2), f32(_ENTRIES), ones(3), shape=(2, 3)), TypeError, "rows must hold integers"
            ),
        ],
        indices=1,
        pace=0.5,
    ),
    Spec(
        quantized_matmul,
        "real",
        _quantized_calls,
        _quantized_product,
        ulps=16,
        example=Call(sample(4, 2), _CODES, sample(2, 2), **_LAYOUT),
        laws=[_limits_scale_it],
        edges=[Edge(Call(f32([1, 10]), _CODES, f32([[14, 7], [1, 0]]), **_LAYOUT), [14, -12, 2])],
        refusals=[
            Refusal(Call(ones(3), _CODES, ones(2, 2), **_LAYOUT), ValueError, r"\(\.\.\., k\) and \(k, n\)"),
            Refusal(Call(ones(2), _CODES, ones(2, 1), **_LAYOUT), ValueError, r"limits is .* needs \(2, 2\)"),
            Refusal(Call(ones(2), i32(_CODES), ones(2, 2), **_LAYOUT), TypeError, "codes must be uint8"),
        ],
        indices=1,
        pace=0.5,
    ),
]
