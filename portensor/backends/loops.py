"""A library's own loops, which its compiler does not unroll."""

from collections.abc import Callable
from typing import Any

#: A scan's body over flat lists of arrays: ``(carry, x_t) -> (carry, y_t)``.
Step = Callable[[list[Any], list[Any]], tuple[list[Any], list[Any]]]


class Loops:
    """Loops over flat lists of arrays and Python numbers, whose bodies the library traces."""

    def scan(
        self,
        step: Step,
        carry: list[Any],
        xs: list[Any],
        length: int,
        reverse: bool,
        unroll: int = 1,
        checkpoint: bool = False,
    ) -> tuple[list[Any], list[Any]]:
        """Return the last carry, and the stacked results of the steps."""
        raise NotImplementedError

    def while_loop(
        self, condition: Callable[[list[Any]], Any], body: Callable[[list[Any]], list[Any]], carry: list[Any]
    ) -> list[Any]:
        """Return the first carry for which the condition is false."""
        raise NotImplementedError
