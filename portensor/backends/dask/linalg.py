"""``linalg`` and ``fft`` on Dask.

Dask's own lack batches and half the functions, return the wrong Cholesky factor, and lose accuracy across
chunks. Here each matrix, or each signal, goes whole to the library of the chunks. The Dask target
adds least squares, and the factorisations of tall matrices.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import array_api_compat.dask.array as compat
import dask.array as da
import numpy as np

from ...base.shapes import some_axes
from ...base.types import Axes, Namespace
from ..numpy_dtypes import kind_of
from ..registry import backend_of
from .arithmetic import REPAIRS as ARITHMETIC
from .chunks import lazy, meta, on_chunks, whole_axes


def _task(
    name: str, count: int, extra: tuple[Any, ...], keywords: Sequence[str], options: Any, *chunks: Any
) -> Any:
    given = dict(zip(keywords, chunks[count:], strict=True))
    result = on_chunks(name, count, *chunks[:count], *extra, **given, **options)
    return tuple(result) if isinstance(result, tuple) else result


def _on_last_axes(name: str, rank: int, arrays: Sequence[Any], *extra: Any, **options: Any) -> Any:
    """Apply a function to each slice along the last ``rank`` axes. The other axes broadcast."""
    if any(x.ndim < rank for x in arrays):
        raise ValueError(f"{name} needs a rank of {rank} or more, got {[x.shape for x in arrays]}")
    arrays = [whole_axes(name, lazy(x), range(-rank, 0)) for x in arrays]
    if empty_slices := any(0 in x.shape[-rank:] for x in arrays):  # Dask's own rechunking would divide by 0.
        arrays = [x.rechunk(-1) for x in arrays]
    batched = {
        option: lazy(options.pop(option)) for option in list(options) if hasattr(options[option], "ndim")
    }
    # An empty batch shows the shapes and dtypes of the results, and any error, at no cost.
    empty = [np.empty((0, *x.shape[-rank:]), x.dtype) for x in arrays]
    probe = on_chunks(name, len(arrays), *empty, *extra, **options)
    results = probe if isinstance(probe, tuple) else (probe,)

    def axes(prefix: str, shapes: Sequence[Sequence[int]]) -> list[list[str]]:
        return [[f"{prefix}{place}_{axis}" for axis in range(len(s))] for place, s in enumerate(shapes)]

    going_in = axes("in", [x.shape[-rank:] for x in arrays] + [()] * len(batched))
    coming_out = axes("out", [y.shape[1:] for y in results])
    metas = tuple([meta(arrays[0], 0, y.dtype) for y in results])
    found = da.apply_gufunc(
        partial(_task, name, len(arrays), extra, tuple(batched), options),
        "->".join(",".join(f"({','.join(each)})" for each in side) for side in (going_in, coming_out)),
        *arrays,
        *batched.values(),
        output_sizes={
            label: size
            for labels, y in zip(coming_out, results, strict=True)
            for label, size in zip(labels, y.shape[1:], strict=True)
        },
        meta=metas if isinstance(probe, tuple) else metas[0],
        allow_rechunk=not empty_slices,
    )
    return getattr(type(probe), "_make", tuple)(found) if isinstance(probe, tuple) else found


def _distances(a: Any, b: Any, /) -> Any:
    a, b = (whole_axes("cdist", lazy(x), [-1]) for x in (a, b))
    batch = tuple(map(str, range(max(a.ndim, b.ndim) - 2)))
    return da.blockwise(
        partial(on_chunks, "distances", 2),
        (*batch, "i", "j"),
        *(a, (*batch[len(batch) + 2 - a.ndim :], "i", "k")),
        *(b, (*batch[len(batch) + 2 - b.ndim :], "j", "k")),
        concatenate=True,
        meta=meta(a, len(batch) + 2, a.dtype),
        token="cdist",
    )


def _on_matrices(name: str, x: Any, /, *extra: Any, **options: Any) -> Any:
    return _on_last_axes(f"linalg.{name}", 2, [x], *extra, **options)


def of_stacks(name: str, a: Any, b: Any, /, *extra: Any) -> Any:
    """Apply a function to each pair of matrices, whole."""
    return _on_last_axes(name, 2, [a, b], *extra)


def _by_columns(name: str, a: Any, b: Any, /, *options: Any) -> Any:
    """Solve a square system for each chunk of columns, so that a wide right side need not fit in memory."""
    if b.ndim == 1:
        return _by_columns(name, a, b[:, None], *options)[..., 0]
    a, b = lazy(a), lazy(b)
    if a.ndim < 2 or b.numblocks[-1] == 1 or 0 in (*a.shape, *b.shape):
        return of_stacks(name, a, b, *options)
    a, b = backend_of(a).in_one_pass([whole_axes(name, a, [-2, -1]), whole_axes(name, b, [-2])])
    probe = on_chunks(
        name, 2, np.empty((0, *a.shape[-2:]), a.dtype), np.empty((0, b.shape[-2], 1), b.dtype), *options
    )
    stack = tuple(map(str, range(max(a.ndim, b.ndim) - 2)))
    return da.blockwise(
        partial(on_chunks, name, 2),
        (*stack, "i", "j"),
        *(a, (*stack[len(stack) + 2 - a.ndim :], "i", "k")),
        *(b, (*stack[len(stack) + 2 - b.ndim :], "i", "j")),
        *[item for each in options for item in (each, None)],
        concatenate=True,
        meta=meta(a, len(stack) + 2, probe.dtype),
        token=name,
    )


def _cross(a: Any, b: Any, /, *, axis: int = -1) -> Any:
    vectors = [da.moveaxis(lazy(x), axis, -1) for x in (a, b)]
    return da.moveaxis(_on_last_axes("linalg.cross", 1, vectors), -1, axis)


def _vector_norm(x: Any, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Any:
    sizes = abs(lazy(x))
    dtype = sizes.dtype if kind_of(sizes.dtype) == "f" else np.dtype(float)
    sizes = sizes.astype(np.promote_types(dtype, np.float32))
    if math.isinf(ord):
        norm = ARITHMETIC["max" if ord > 0 else "min"](sizes, axis=axis, keepdims=keepdims)
    elif ord in (0, 1):
        terms = sizes if ord else (sizes != 0).astype(sizes.dtype)
        norm = ARITHMETIC["sum"](terms, axis=axis, keepdims=keepdims)
    elif not sizes.ndim:
        norm = sizes
    else:  # The norm of the chunks' norms, which takes one pass and cannot overflow on the way.
        step = partial(on_chunks, "linalg.vector_norm", 1, ord=ord)
        norm = da.reduction(sizes, step, step, axis=axis, keepdims=keepdims, dtype=sizes.dtype, name="norm")
    return norm.astype(dtype)


def _matrix_norm(x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    if ord == "fro":
        return _vector_norm(x, axis=(-2, -1), keepdims=keepdims)
    return _on_last_axes("linalg.matrix_norm", 2, [x], keepdims=keepdims, ord=ord)


def _diagonal(x: Any, /, *, offset: int = 0) -> Any:
    return da.diagonal(lazy(x), offset, axis1=-2, axis2=-1)


def _outer(a: Any, b: Any, /) -> Any:
    if a.ndim != 1 or b.ndim != 1:
        raise ValueError(f"linalg.outer needs two vectors, got shapes {a.shape} and {b.shape}")
    return lazy(a)[:, None] * lazy(b)[None, :]


def _transform(name: str, x: Any, /, **options: Any) -> Any:
    if name.endswith("n"):
        given = options.pop("axes", None)
        axes = list(range(-len(options.get("s") or x.shape), 0) if given is None else given)
    else:
        axes = [options.pop("axis", -1)]
    some_axes(axes, x.shape)
    last = list(range(-len(axes), 0))
    options |= {"axes": last} if name.endswith("n") else {}
    result = _on_last_axes(f"fft.{name}", len(axes), [da.moveaxis(lazy(x), axes, last)], **options)
    result = da.moveaxis(result, last, axes)
    kept = {axis: sizes for axis, sizes in enumerate(lazy(x).chunks) if sum(sizes) == result.shape[axis]}
    return result.rechunk(kept)


_MATRICES = "cholesky det eig eigh eigvals eigvalsh inv matrix_power matrix_rank pinv qr slogdet svd svdvals"
_TRANSFORMS = "fft ifft rfft irfft hfft ihfft fftn ifftn rfftn irfftn"
REPAIRS: dict[str, Any] = {
    "distances": _distances,
    "expm": lambda x: _on_last_axes("expm", 2, [x]),
    "lu": lambda x: _on_last_axes("lu", 2, [x]),
    "solve_triangular": partial(_by_columns, "solve_triangular"),
    "linalg": Namespace(
        compat.linalg,
        {
            **{name: partial(_on_matrices, name) for name in _MATRICES.split()},
            **{name: ARITHMETIC[name] for name in ("matmul", "tensordot", "vecdot")},
            "cross": _cross,
            "diagonal": _diagonal,
            "matrix_norm": _matrix_norm,
            "outer": _outer,
            "solve": partial(_by_columns, "linalg.solve"),
            "trace": lambda x, /, *, offset=0, dtype=None: ARITHMETIC["sum"](
                _diagonal(x, offset=offset), axis=-1, dtype=dtype
            ),
            "vector_norm": _vector_norm,
        },
    ),
    "fft": Namespace(compat.fft, {name: partial(_transform, name) for name in _TRANSFORMS.split()}),
}
