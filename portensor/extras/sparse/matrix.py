"""The sparse container."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, final

from ...backends import Index, Operand, Shape, array_namespace, backend_of
from ...base.containers import Container
from ...base.dtypes import integer_range
from ...base.shapes import sizes_of
from ...core.gather import checked
from ...dispatch import named, promoted


def narrowed(coordinates: Index, size: int) -> Index:
    """Return coordinates as int32 if that holds the whole axis, since products read them each time."""
    backend = backend_of(coordinates)
    dtype = "int32" if size <= integer_range("int32")[1] else backend.default_dtype("i", coordinates)
    if size > integer_range(dtype)[1]:
        raise ValueError(f"an axis of size {size} is too long for {backend.name}'s {dtype}")
    return array_namespace(coordinates).astype(coordinates, backend.dtypes[dtype], copy=False)


@final
class SparseMatrix(Container):
    """A matrix that is zero but for some entries: ``values[i]`` at ``(rows[i], columns[i])``.

    Entries may come in any order, and those with the same coordinates add up. Products are quickest if they
    are sorted by row. ``.T`` is the transpose, which shares the arrays, and ``@`` is `matmul`.
    `matrix_mul`, `mul_and_shift`, `multiply_dim` and `concatenate` take it as it is. It is a nested
    structure to `convert`, `fuse`, `grad` (the values have gradients) and `io`.

    Parameters
    ----------
    values : array
        A vector of any dtype.
    rows, columns : integer array
        As long as ``values``. One that is negative or too great is an ``IndexError``; on Dask, at compute
        time. They are held as int32 wherever that is enough.
    shape : pair of int

    Examples
    --------
    >>> a = pt.sparse.SparseMatrix(np.asarray([1.0, 2.0, 4.0]), [0, 1, 1], [2, 0, 0], (2, 3))
    >>> pt.sparse.to_dense(a.T)
    array([[0., 6.],
           [0., 0.],
           [1., 0.]])
    """

    kind, expander = "sparse", "pt.sparse.to_dense"
    varying, fixed, settings = ("values",), ("rows", "columns"), ("shape",)
    hooks: ClassVar[dict[str, Callable[..., Any]]] = {}

    values: Any
    rows: Any
    columns: Any

    @named
    def __init__(self, values: Operand, rows: Index, columns: Index, shape: Sequence[int]) -> None:
        if len(shape := sizes_of(shape)) != 2:
            raise ValueError(f"shape must have two sizes, got {shape}")
        values, *coordinates = promoted("any", {"values": values}, rows=rows, columns=columns)
        shapes = [tuple(x.shape) for x in (values, *coordinates)]
        if values.ndim != 1 or len(set(shapes)) != 1:
            raise ValueError(
                "values, rows and columns must be vectors of one length, but are {}, {} and {}".format(
                    *shapes
                )
            )
        rows, columns = (narrowed(checked(x, n, False), n) for x, n in zip(coordinates, shape, strict=True))
        self._fill(values=values, rows=rows, columns=columns, shape=shape)

    @property
    def T(self) -> SparseMatrix:
        """The transpose."""
        return entries(self.values, self.columns, self.rows, self.shape[::-1])


def entries(values: Any, rows: Index, columns: Index, shape: Shape) -> SparseMatrix:
    """Make a matrix of arrays that are known to fit."""
    return SparseMatrix.unchecked(values=values, rows=rows, columns=columns, shape=shape)


def check_sparse(name: str, x: Any) -> None:
    """Raise unless an argument is sparse."""
    if not isinstance(x, SparseMatrix):
        raise TypeError(
            f"{name} must be a SparseMatrix, got {type(x).__name__}; "
            "convert it with pt.sparse.from_dense or pt.sparse.from_scipy"
        )
