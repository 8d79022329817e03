"""What portensor needs from a library's own automatic differentiation."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias

#: ``backward(needs, cotangents, arrays)`` gives a gradient, or None, for each array.
Backward: TypeAlias = Callable[[tuple[bool, ...], Sequence[Any], Sequence[Any]], Sequence[Any]]


class Autograd:
    """The defaults suit a library that traces pure functions, as JAX does."""

    #: Whether it records on a tape, which the user can turn off.
    taped = False

    def watching(self, arrays: Sequence[Any]) -> bool:
        """Whether it may be following these arrays."""
        raise NotImplementedError

    def attach(self, forward: Callable[..., Any], backward: Backward, arrays: Sequence[Any]) -> Any:
        """Return ``forward(*arrays)``, with ``backward`` as its derivative."""
        raise NotImplementedError

    def functional(self) -> bool:
        """Whether `attach` needs functions that keep nothing between the two passes."""
        return True

    def enabled(self) -> bool:
        """Whether recording is on."""
        return True

    def switched(self, on: bool) -> AbstractContextManager[Any]:
        """Turn recording on or off inside a block."""
        return nullcontext()

    def in_custom_forward(self) -> bool:
        """Whether the library is running the forward pass of a user's own differentiable function."""
        return False

    def straight_through(self, old: Any, new: Any) -> Any:
        """Return the values of ``new`` with the history of ``old``, as a write that is not recorded does."""
        return new

    def version(self, x: Any) -> int:
        """Return a number that changes whenever the memory of ``x`` is written."""
        return 0
