"""The labels of a contraction: three strings, with a letter for each axis of two operands and their result.

Each letter is in at least two of them, and nothing broadcasts.
"""

from .types import Shape

Labels = tuple[str, str, str]


def label_sizes(first: Shape, second: Shape, labels: Labels) -> dict[str, int]:
    """Return the size of each letter's axis."""
    return dict(zip(labels[0] + labels[1], (*first, *second), strict=True))


def groups_of(labels: Labels) -> list[str]:
    """Return the letters of the stack, the first operand's rows, the second's columns, and the sum."""
    first, second, result = labels
    stack = [letter for letter in result if letter in first and letter in second]
    rows, columns = ([letter for letter in result if letter not in other] for other in (second, first))
    return list(map("".join, (stack, rows, columns, [letter for letter in first if letter not in result])))
