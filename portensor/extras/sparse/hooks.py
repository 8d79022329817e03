"""What the founding ops do with a sparse operand."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ...backends import Array, Index, Operand, Shape, Weight, array_namespace
from ...base.containers import refuse_containers
from ...base.shapes import check_expands, one_axis, resized
from ...core.accumulate import accumulate, weighted
from ...core.gather import checked
from ...core.shape import concatenate, joining_axis
from ...dispatch import op
from .matrix import SparseMatrix, check_sparse, entries, narrowed
from .products import factors, matmul, product


def _factors(a: Any, b: Any, transposes: tuple[bool, bool], names: tuple[str, str]) -> dict[str, Any]:
    """Return `factors` with the sparse one transposed, and whether the dense one is still to be."""
    a, b = (
        x.T if turn and isinstance(x, SparseMatrix) else x for x, turn in zip((a, b), transposes, strict=True)
    )
    return factors(a, b, names) | {"transpose": bool(transposes[int(isinstance(a, SparseMatrix))])}


def _matrices(x: Any, transpose: bool) -> Any:
    if x.ndim < 2:
        raise ValueError(f"the dense factor needs a rank of 2 or more, but is {tuple(x.shape)}")
    return array_namespace(x).matrix_transpose(x) if transpose else x


@op("arithmetic")
def _matrix_mul(
    values: Array,
    dense: Operand,
    rows: Index,
    columns: Index,
    shape: Shape,
    left: bool,
    transpose: bool,
    alpha: Weight,
    beta: Weight,
    c: Operand | None = None,
    *,
    out: Array | None = None,
) -> Array:
    result: Array = product(values, _matrices(dense, transpose), rows, columns, shape, left)
    return accumulate(weighted(result, alpha), c, beta, "beta")


def matrix_mul(
    a: Any, b: Any, alpha: Weight, c: Any, beta: Weight, transpose_a: bool, transpose_b: bool, out: Any
) -> Any:
    """One factor is sparse, and the result is dense."""
    refuse_containers(c=c)
    given = _factors(a, b, (transpose_a, transpose_b), ("a", "b"))
    return _matrix_mul(**given, alpha=alpha, beta=beta, c=c, out=out)


@op("arithmetic")
def _mul_and_shift(
    values: Array,
    dense: Operand,
    rows: Index,
    columns: Index,
    shape: Shape,
    left: bool,
    transpose: bool,
    alpha: Weight,
    b: Operand,
    *,
    out: Array | None = None,
) -> Array:
    result: Array = product(values, _matrices(dense, transpose), rows, columns, shape, left)
    check_expands("b", b.shape, result.shape)
    shifted: Array = weighted(result, alpha) + b
    return shifted


def mul_and_shift(
    x: Any, w: Any, b: Any, alpha: Weight, transpose_x: bool, transpose_w: bool, out: Any
) -> Any:
    """One factor is sparse, and the result is dense."""
    refuse_containers(b=b)
    given = _factors(x, w, (transpose_x, transpose_w), ("x", "w"))
    return _mul_and_shift(**given, alpha=alpha, b=b, out=out)


def _refuse_out(out: Any) -> None:
    if out is not None:
        raise TypeError("out cannot take a sparse result; use the returned matrix instead")


@op("arithmetic")
def _multiply_dim(
    values: Array, b: Operand, places: Index, shape: Shape, axis: int, alpha: Weight, c: Operand | None = None
) -> Array:
    xp, size = array_namespace(values, b), shape[axis]
    if (count := math.prod(b.shape)) != size:
        raise ValueError(f"b has {count} elements, but a.shape[{axis}] is {size} (a is {shape})")
    scaled: Array = values * xp.gather(xp.reshape(b, (size,)), checked(places, size, False), 0)
    if c is None or alpha == 0:
        return accumulate(scaled, None, alpha, "alpha")
    return xp.concat([scaled, weighted(c, alpha)])


def multiply_dim(a: Any, b: Any, axis: int, c: Any, alpha: Weight, out: Any) -> SparseMatrix:
    """``a`` and the result are sparse. So is any ``c``, whose entries join the others."""
    refuse_containers(b=b, c=None if isinstance(a, SparseMatrix) else c)
    _refuse_out(out)
    if c is not None:
        check_sparse("beside a sparse a, c", c)
        if c.shape != a.shape:
            raise ValueError(f"a sparse c must have the shape of a, {a.shape}, but is {c.shape}")
    places = (a.rows, a.columns)[one_axis(axis, a.shape)]
    values = _multiply_dim(a.values, b, places, a.shape, axis, alpha, None if c is None else c.values)
    if c is None or alpha == 0:
        return entries(values, a.rows, a.columns, a.shape)
    return entries(values, concatenate([a.rows, c.rows]), concatenate([a.columns, c.columns]), a.shape)


def _concatenate(arrays: Sequence[Any], axis: int, out: Any) -> SparseMatrix:
    """All are sparse, and so is the result."""
    for place, x in enumerate(arrays):
        check_sparse(f"beside a sparse matrix, arrays[{place}]", x)
    _refuse_out(out)
    axis = joining_axis(arrays, axis)
    values, size = concatenate([x.values for x in arrays]), sum(x.shape[axis] for x in arrays)
    coordinates, start = [], 0
    for x in arrays:
        pair = [x.rows, x.columns]
        pair[axis] = narrowed(pair[axis], size) + start
        coordinates.append(pair)
        start += x.shape[axis]
    rows, columns = map(concatenate, zip(*coordinates, strict=True))
    return entries(values, rows, columns, resized(arrays[0].shape, axis, size))


SparseMatrix.hooks.update(
    {"@": matmul},
    concatenate=_concatenate,
    matrix_mul=matrix_mul,
    mul_and_shift=mul_and_shift,
    multiply_dim=multiply_dim,
)
