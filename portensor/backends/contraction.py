"""A product over any number of axes, as one matrix product.

Its labels are three strings, with a letter for each axis of the two operands and of the result. Each letter
is in at least two of them, and nothing broadcasts.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from .types import Shape

Labels = tuple[str, str, str]


class _Form(NamedTuple):
    """An array as a stack of matrices: the order of its axes, the stack's shape, and whether it lies flipped."""

    order: Shape
    shape: Shape
    transposed: bool


def sizes_of(first: Shape, second: Shape, labels: Labels) -> dict[str, int]:
    """Return the size of each letter's axis."""
    return dict(zip(labels[0] + labels[1], (*first, *second), strict=True))


def _forms(first: Shape, second: Shape, labels: Labels) -> tuple[bool, _Form, _Form, Shape, Shape]:
    """Return whether the operands swap, their forms, the product's shape, and the order for the result.

    Each array's last axis stays innermost, so that a copy moves long runs, and BLAS does any transposing.
    """
    sizes, (left, right, result) = sizes_of(first, second, labels), labels
    if swapped := result[-1:] not in right:
        left, right = right, left
    stack = [letter for letter in result if letter in left and letter in right]
    rows, columns = ([letter for letter in result if letter not in other] for other in (right, left))
    inner = [letter for letter in left if letter not in result]

    def form(letters: str, outer: list[str], last: list[str]) -> _Form:
        longer = [letter for letter in letters if sizes[letter] > 1]
        transposed = any(letter in outer for letter in longer[-1:])
        groups = (stack, last, outer) if transposed else (stack, outer, last)
        order = tuple([letters.index(letter) for group in groups for letter in group])
        return _Form(
            order, tuple([math.prod([sizes[each] for each in group]) for group in groups]), transposed
        )

    made = stack + rows + columns
    shape, order = tuple([sizes[letter] for letter in made]), tuple(map(made.index, result))
    return swapped, form(left, rows, inner), form(right, inner, columns), shape, order


def contract(xp: Any, a: Any, b: Any, labels: Labels, /, reshape: Callable[..., Any] | None = None) -> Any:
    """Multiply, and sum along the axes that the result lacks. ``reshape`` makes any copies."""
    reshape = reshape or xp.reshape
    swapped, *forms, shape, order = _forms(tuple(a.shape), tuple(b.shape), labels)
    stacks = []
    for x, form in zip((b, a) if swapped else (a, b), forms, strict=True):
        stack = reshape(xp.permute_dims(x, form.order), form.shape)
        stacks.append(xp.matrix_transpose(stack) if form.transposed else stack)
    result = xp.permute_dims(xp.reshape(xp.matmul(*stacks), shape), order)
    return xp.reshape(reshape(result, (math.prod(shape),)), result.shape)  # in row-major order
