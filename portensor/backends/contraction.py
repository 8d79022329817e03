"""A product over any number of axes, as one matrix product.

Its labels are three strings, with a letter for each axis of the two operands and of the result. Each letter
is in at least two of them, and nothing broadcasts.
"""

import math
from typing import Any

from .types import Shape

Labels = tuple[str, str, str]


def sizes_of(first: Shape, second: Shape, labels: Labels) -> dict[str, int]:
    """Return the size of each letter's axis."""
    return dict(zip(labels[0] + labels[1], (*first, *second), strict=True))


def groups_of(labels: Labels) -> list[str]:
    """Return the letters of the stack, of the first operand's rows, of the second's columns, and of the sum."""
    first, second, result = labels
    stack = [letter for letter in result if letter in first and letter in second]
    rows, columns = ([letter for letter in result if letter not in other] for other in (second, first))
    return list(map("".join, (stack, rows, columns, [letter for letter in first if letter not in result])))


def _as_matrices(xp: Any, x: Any, letters: str, stack: str, rows: str, columns: str) -> Any:
    """Merge axes. The last stays innermost, so that a copy moves long runs, and BLAS does any transposing."""
    if letters and letters[-1] in rows and columns:
        return xp.matrix_transpose(_as_matrices(xp, x, letters, stack, columns, rows))
    shape = [math.prod([x.shape[letters.index(each)] for each in group]) for group in (stack, rows, columns)]
    return xp.reshape(xp.permute_dims(x, tuple(map(letters.index, stack + rows + columns))), tuple(shape))


def contract(xp: Any, a: Any, b: Any, labels: Labels, /) -> Any:
    """Multiply, and sum along the axes that the result lacks."""
    sizes, (first, second, result) = sizes_of(a.shape, b.shape, labels), labels
    stack, rows, columns, terms = groups_of(labels)
    made = stack + rows + columns
    product = xp.matmul(
        _as_matrices(xp, a, first, stack, rows, terms), _as_matrices(xp, b, second, stack, terms, columns)
    )
    product = xp.permute_dims(
        xp.reshape(product, tuple(map(sizes.get, made))), tuple(map(made.index, result))
    )
    return xp.reshape(xp.reshape(product, (math.prod(product.shape),)), product.shape)  # in row-major order
