"""Products of integer matrices, which torch has only on the CPU."""

import math
from typing import Any

# About how many elementwise products are held at once.
_TERMS = 1 << 22


def _by_terms(a: Any, b: Any) -> Any:
    """Multiply matrices as a sum of elementwise products, a few terms at a time."""
    rows, columns = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    if rows.shape[-1] != columns.shape[-2]:
        raise ValueError(f"matmul: shapes {tuple(a.shape)} and {tuple(b.shape)} do not fit")

    def part(start: int, stop: int) -> Any:
        return (rows[..., start:stop, None] * columns[..., None, start:stop, :]).sum(-2, dtype=a.dtype)

    total = part(0, 0)
    step = max(1, _TERMS // max(1, total.numel()))
    for start in range(0, rows.shape[-1], step):
        total += part(start, start + step)
    return total.squeeze((-2,) * (a.ndim == 1) + (-1,) * (b.ndim == 1))


def product(name: str, a: Any, b: Any, *, axes: Any = 2, axis: int = -1) -> Any:
    """Take the ``matmul``, ``tensordot`` or ``vecdot`` of two tensors of one dtype."""
    if name == "vecdot":
        return _by_terms(a.movedim(axis, -1)[..., None, :], b.movedim(axis, -1)[..., None])[..., 0, 0]
    if name == "matmul":
        return _by_terms(a, b)
    ours, theirs = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    a, b = a.movedim(tuple(ours), tuple(range(len(ours)))), b.movedim(tuple(theirs), tuple(range(len(ours))))
    summed, rows, columns = a.shape[: len(ours)], a.shape[len(ours) :], b.shape[len(ours) :]
    if summed != b.shape[: len(ours)]:
        raise ValueError(f"tensordot: axes {axes} of the two operands differ in size")
    a, b = (x.reshape(math.prod(summed), math.prod(kept)) for x, kept in ((a, rows), (b, columns)))
    return _by_terms(a.T, b).reshape((*rows, *columns))


def needed(x: Any) -> bool:
    """Whether torch cannot multiply matrices of this tensor's dtype on its device."""
    return not (x.is_cpu or x.is_meta or x.is_floating_point() or x.is_complex())
