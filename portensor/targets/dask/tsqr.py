"""Factorisations of a tall matrix, in memory that does not grow with its rows.

``R`` takes one pass: each chunk is reduced to a triangle, and the triangles are combined in a tree (TSQR).
That gives the singular values, the right vectors and least squares.

The usual way to ``Q`` keeps a square factor for every chunk, and those grow with the data. Here a chunk of
``Q`` is a chunk of the matrix, read again, times small matrices that all chunks share. The first of them
divides by the singular values, which loses orthogonality in proportion to the condition number. A second pass
factorises that nearly orthogonal basis, and its triangle restores what was lost. Where a singular value is
down at rounding error, noise of that size stands in for the direction that the matrix lacks.

All arithmetic is in double precision, as NumPy's own is.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import dask.array as da
import numpy as np

from ...backends import lapack
from ...backends.dask.chunks import (
    OURS,
    as_it_is,
    fits_in_memory,
    known,
    lazy,
    meta,
    on_chunks,
    plain_chunk,
    whole_axes,
)
from ...backends.dask.linalg import REPAIRS as WHOLE
from ...backends.dask.linalg import of_stacks
from ...backends.dask.memory import chunk_bytes, held_bytes
from ...base.types import Namespace
from ..blas import with_one_blas_thread
from .joins import in_one_pass, read_apart
from .stages import end_of_pass

# About how many elements are worked on together, the fewest rows, and the bytes that one task combines.
_SLAB, _SLAB_ROWS, _COMBINED = 1 << 15, 512, 1 << 22
# Beside the largest singular value: the size of the noise, and the value below which it is added.
_NOISE, _WEAK = 2.0**-50, 2.0**-36


# What runs on the workers


def _wide(x: Any) -> Any:
    return x.astype(np.promote_types(x.dtype, np.float64), copy=False)


def _slabs(x: Any) -> Iterator[slice]:
    """Cut rows into runs that stay in the cache. On a GPU, each run would cost a wait."""
    step = max(_SLAB_ROWS, _SLAB // x.shape[1]) if isinstance(x, np.ndarray) else max(len(x), 1)
    return (slice(start, start + step) for start in range(0, len(x), step))


def _triangle(pieces: Any, like: Any) -> Any:
    """Return the square ``R`` of some runs of rows."""
    r: Any = np.zeros_like(like, np.promote_types(like.dtype, np.float64), "F", shape=(like.shape[1],) * 2)
    for piece in pieces:
        found = lapack.stacked_triangle(r, piece)
        r = np.linalg.qr(np.concatenate([r, piece]), mode="r") if found is None else found
    return r


def _first_triangle(x: Any, number: int, tops: tuple[int, ...]) -> Any:
    """Return those of a chunk's rows that are in the top square of the matrix, and the ``R`` of the rest.

    Householder's reflections take their signs from the top square alone. So with that kept as it is until the
    end, ``R`` has the signs that LAPACK gives it.
    """
    kept = tops[number] if number < len(tops) else 0
    top, rest = plain_chunk(x)[:kept], x[kept:]
    r = _triangle((rest[rows] for rows in _slabs(rest)), x)
    return np.concatenate([top, r]) if len(top) else r


def _merged(parts: Any, axis: Any, keepdims: bool, last: bool = False) -> Any:
    if hasattr(parts, "shape"):
        parts = [parts]
    if not (size := parts[0].shape[1]):  # Dask is finding out what the result is like.
        return parts[0]
    r = parts[0][-size:] if len(parts) == 1 else _triangle([each[-size:] for each in parts], parts[0])
    rows = np.concatenate([*[each[:-size] for each in parts], r])
    return np.linalg.qr(rows, mode="r") if last else rows


def _adjoint(x: Any) -> Any:
    return x.conj().T


def _directions(r: Any) -> Any:
    """Return the SVD of ``R`` with its columns scaled alike: the scales, the values, ``U`` and ``V``."""
    scales = abs(r).max(axis=0, keepdims=True)
    scales = np.where(scales == 0, 1, scales)
    if not np.isfinite(scales).all():
        return np.full_like(r, math.nan, shape=(2 * len(r) + 2, len(r)))
    u, values, vh = np.linalg.svd(r / scales)
    return np.concatenate([scales, values[None], u, _adjoint(vh)])


def _rough(x: Any, number: int, directions: Any, height: int) -> Iterator[tuple[slice, Any]]:
    """Yield runs of rows of a nearly orthonormal basis, the same in each pass."""
    scales, values, right = directions[0].real, directions[1].real, directions[2 + x.shape[1] :]
    top = max(float(values[0]), 1.0)
    weak, noise = int((values < top * _WEAK).sum()), top * _NOISE
    sizes, rng = np.hypot(values, noise), np.random.default_rng(number)
    for rows in _slabs(x):
        basis = (_wide(x[rows]) / scales) @ right
        if weak:
            draws = np.asarray(rng.uniform(-1, 1, (len(basis), weak)), like=basis)
            basis[:, -weak:] += draws * (noise * math.sqrt(3 / height))
        basis /= sizes
        yield rows, basis


def _second_triangle(x: Any, number: int, directions: Any, height: int) -> Any:
    return _triangle((basis for _, basis in _rough(plain_chunk(x), number, directions, height)), x)


def _correction(second: Any, directions: Any) -> Any:
    """Return what takes the rough basis to ``Q``. With a positive diagonal, ``second`` turns it least."""
    diagonal = second.diagonal()
    second = second / (diagonal / abs(diagonal))[:, None]
    return on_chunks("solve_triangular", 2, second, _adjoint(directions[2 : 2 + len(second)]), False, False)


def _rows_of_q(x: Any, number: int, directions: Any, factor: Any, height: int, kind: Any) -> Any:
    q = np.empty_like(x, dtype=kind, shape=(len(x), factor.shape[1]), order="C")
    for rows, basis in _rough(plain_chunk(x), number, directions, height):
        q[rows] = basis @ factor
    return q


def _alone(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Run a task with BLAS on one thread, which also makes its bits the same in each pass."""
    with np.errstate(all="ignore"):
        return with_one_blas_thread(functools.partial(function, *args, **options))


def _numbered(function: Callable[..., Any], x: Any, *small: Any, block_id: Any = None) -> Any:
    return _alone(function, x, block_id[0], *small)


# The graph


def _inexact(x: Any) -> Any:
    return x.dtype if x.dtype.kind in "fc" else np.dtype(float)


def _each_chunk(function: Callable[..., Any], name: str, x: Any, *small: Any, chunks: Any, kind: Any) -> Any:
    """Call a function on each run of rows, with its number and with some arrays of one chunk."""
    task = functools.partial(_numbered, function)
    return da.map_blocks(task, *in_one_pass([x, *small]), chunks=chunks, meta=meta(x, 2, kind), token=name)


def _reduced(function: Callable[..., Any], x: Any, *small: Any) -> Any:
    """Combine the triangles that a function makes of the chunks."""
    size, kind = x.shape[1], meta(x, 2, np.promote_types(x.dtype, np.float64))
    parts = _each_chunk(function, "triangle", x, *small, chunks=(size, size), kind=kind.dtype)
    r = da.reduction(
        parts,
        as_it_is,
        functools.partial(_alone, _merged, last=True),
        combine=functools.partial(_alone, _merged),
        axis=0,
        keepdims=True,
        dtype=kind.dtype,
        meta=kind,
        name="tsqr",
        concatenate=False,
        output_size=size,
        split_every=max(2, min(16, _COMBINED // (size * size * kind.itemsize))),
    )
    return end_of_pass(r)


def _small(function: Callable[..., Any], rows: int, *arrays: Any) -> Any:
    """Call a function on arrays of one chunk. Later passes share its result."""
    places = [item for x in arrays for item in (x, "ij")]
    layout = {"adjust_chunks": {"i": rows}, "meta": arrays[0]._meta, "token": function.__name__.lstrip("_")}
    return end_of_pass(
        da.blockwise(functools.partial(_alone, function), "ij", *places, align_arrays=False, **layout)
    )


def _r(x: Any) -> Any:
    x = whole_axes("qr", x, [1])
    tops = [
        x.shape[1] - start for start in itertools.accumulate(x.chunks[0], initial=0) if start < x.shape[1]
    ]
    return _reduced(functools.partial(_first_triangle, tops=tuple(tops)), x)


def _q_times(x: Any, r: Any, right: Any = None) -> Any:
    """Return the ``Q`` that belongs to an ``R``, times a square matrix if one is given."""
    rows, (height, size), kind = whole_axes("qr", x, [1]), x.shape, _inexact(x)
    directions = _small(_directions, 2 * size + 2, r)
    second = _reduced(functools.partial(_second_triangle, height=height), rows, directions)
    factor = _small(_correction, size, second, directions)
    factor = factor if right is None else _small(np.matmul, size, factor, right)
    last = functools.partial(_rows_of_q, height=height, kind=kind)
    return _each_chunk(last, "q", rows, directions, factor, chunks=rows.chunks, kind=kind)


def _real(values: Any, x: Any) -> Any:
    return values.astype(np.finfo(_inexact(x)).dtype)


def _qr(x: Any, mode: str = "reduced") -> Any:
    if mode != "reduced":
        return None
    whole = WHOLE["linalg"].qr(r := _r(x))
    return whole._make([_q_times(x, r), r.astype(_inexact(x))])


def _svd(x: Any, full_matrices: bool = True) -> Any:
    if full_matrices:
        return None
    u, values, vh = whole = WHOLE["linalg"].svd(r := _r(x), full_matrices=False)
    return whole._make(
        [_q_times(x, r, u), end_of_pass(_real(values, x)), end_of_pass(vh.astype(_inexact(x)))]
    )


def _svdvals(x: Any) -> Any:
    return _real(WHOLE["linalg"].svdvals(_r(x)), x)


def _tolerance(x: Any, rtol: Any) -> Any:
    return max(x.shape) * float(np.finfo(_inexact(x)).eps) if rtol is None else rtol


def _pinv(x: Any, rtol: Any = None) -> Any:
    inverse = WHOLE["linalg"].pinv(r := _r(x), rtol=_tolerance(x, rtol))
    return _adjoint(_q_times(x, r, _adjoint(inverse)))


def _matrix_rank(x: Any, rtol: Any = None) -> Any:
    return WHOLE["linalg"].matrix_rank(_r(x), rtol=_tolerance(x, rtol))


def _is_tall(x: Any, more_columns: int = 0) -> bool:
    """Whether each matrix is tall, and should not go whole to one task."""
    if not isinstance(x, da.Array) or x.ndim < 2 or not known(x) or 0 in x.shape or x.numblocks[-2] == 1:
        return False
    (rows, columns), precise = x.shape[-2:], _inexact(x).char in "fdFD"
    size = rows * (columns := columns + more_columns) * x.itemsize
    return (
        precise
        and rows >= 2 * columns
        and (size > min(held_bytes(), chunk_bytes()) or not fits_in_memory(size))
    )


def _stacked(results: Sequence[Any], sizes: tuple[int, ...]) -> Any:
    """Stack results in the chunks that their matrices came in. Those of one chunk share a read."""
    stacks = []
    for start, stop in itertools.pairwise(itertools.accumulate(sizes, initial=0)):
        group, axes = in_one_pass(results[start:stop]), tuple(range(results[0].ndim))
        operands = [item for each in group for item in (each, axes)]
        layout = {"new_axes": {-1: len(group)}, "meta": meta(group[0], len(axes) + 1, group[0].dtype)}
        stacks.append(da.blockwise(_stack, (-1, *axes), *operands, token=f"{OURS}stack", **layout))
    return da.concatenate(stacks)


def _stack(*chunks: Any) -> Any:
    return np.stack(chunks)


def _each_matrix(function: Callable[..., Any], *arrays: Any, **options: Any) -> Any:
    """Apply a function of matrices to stacks, which broadcast."""
    stack = np.broadcast_shapes(*[x.shape[:-2] for x in arrays])
    if not stack:
        return function(*arrays, **options)
    arrays = tuple([x[(None,) * (len(stack) + 2 - x.ndim)] for x in arrays])
    found = [_each_matrix(function, *[x[k % len(x)] for x in arrays], **options) for k in range(stack[0])]
    sizes = max([x.chunks[0] for x in arrays], key=sum)
    if not isinstance(found[0], tuple):
        return None if found[0] is None else _stacked(found, sizes)
    return getattr(type(found[0]), "_make", tuple)(
        [_stacked(each, sizes) for each in zip(*found, strict=True)]
    )


def _transposed(result: Any, name: str) -> Any:
    """Turn what a function gives for the transpose of a matrix into what it gives for the matrix."""
    if name == "svd" and result is not None:
        return result._make([da.swapaxes(result[2], -1, -2), result[1], da.swapaxes(result[0], -1, -2)])
    return da.swapaxes(result, -1, -2) if name == "pinv" else result


def _of_tall(name: str, function: Callable[..., Any], x: Any, /, **options: Any) -> Any:
    result = None
    if not any(getattr(each, "ndim", 0) for each in options.values()):
        if _is_tall(x):
            result = _each_matrix(function, lazy(x), **options)
        elif (
            name != "qr"
            and isinstance(x, da.Array)
            and x.ndim > 1
            and _is_tall(other := da.swapaxes(x, -1, -2))
        ):
            result = _transposed(_each_matrix(function, lazy(other), **options), name)
    return getattr(WHOLE["linalg"], name)(x, **options) if result is None else result


def _tall_lstsq(a: Any, b: Any, rcond: float) -> Any:
    """The ``R`` of both sides together is a small problem with the same solution and residuals."""
    a, b = (whole_axes("lstsq", x, [1]) for x in (a, b))
    a, b = in_one_pass([a, b.rechunk({0: a.chunks[0]})])
    layout = {"adjust_chunks": {"j": a.shape[1] + b.shape[1]}, "meta": a._meta, "token": "beside"}
    both = da.blockwise(_beside, "ij", a, "ij", b, "ij", align_arrays=False, **layout)
    # A read of its own. If another pass over `a` ran first, Dask would keep each chunk until it had that of
    # `b`.
    r = _r(read_apart(both, both.name))
    x, residuals, rank, values = of_stacks("lstsq", r[:, : a.shape[1]], r[:, a.shape[1] :], rcond)
    return end_of_pass(x.astype(a.dtype)), _real(residuals, a), rank, _real(values, a)


def _beside(a: Any, b: Any) -> Any:
    return np.concatenate([plain_chunk(a), plain_chunk(b)], axis=1)


def _lstsq(a: Any, b: Any, rcond: float, /) -> Any:
    a, b = lazy(a), lazy(b)
    if a.numblocks[-2] == 1 and b.numblocks[-2] > 1 and _is_tall(b, a.shape[-1]):
        a = a.rechunk({a.ndim - 2: b.chunks[-2]})
    if _is_tall(a, b.shape[-1]) and 0 not in b.shape:
        return _each_matrix(_tall_lstsq, a, b, rcond=rcond)
    return of_stacks("lstsq", a, b, rcond)


_TALL: dict[str, Callable[..., Any]] = {
    "matrix_rank": _matrix_rank,
    "pinv": _pinv,
    "qr": _qr,
    "svd": _svd,
    "svdvals": _svdvals,
}
_LINALG: dict[str, Any] = {name: functools.partial(_of_tall, name, each) for name, each in _TALL.items()}
REPAIRS: dict[str, Any] = {"linalg": Namespace(WHOLE["linalg"], _LINALG), "lstsq": _lstsq}
