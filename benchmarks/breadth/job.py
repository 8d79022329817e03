"""What is timed, and on which data."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

Function = Callable[..., Any]


class Job(NamedTuple):
    """An op's call and its formula. The formula also takes array-api-compat's namespace, first."""

    arrays: list[Any]
    ours: Function
    by_hand: Function


class Data:
    """Arrays of one size, dtype and layout. ``images`` is a batch, channels and three spatial sizes."""

    def __init__(
        self, shape: tuple[int, ...], axis: int, images: tuple[int, ...], dtype: str, order: str = "C"
    ) -> None:
        self.shape, self.axis, self.images, self.dtype, self.order = shape, axis, images, dtype, order
        self.size, self.rng = shape[axis], np.random.default_rng(0)
        #: The shape that lays a vector along the axis.
        self.laid = (-1,) + (1,) * (len(shape) - 1 - axis)

    def draw(self, *shape: int) -> Any:
        """Return new values. ``order`` is "C", or "last" for the second axis innermost."""
        values = self.rng.standard_normal(shape, np.float32).astype(self.dtype, copy=False)
        if self.order == "C" or len(shape) < 3:
            return values
        return np.moveaxis(np.ascontiguousarray(np.moveaxis(values, 1, -1)), -1, 1)

    @cached_property
    def x(self) -> Any:
        return self.draw(*self.shape)

    @cached_property
    def y(self) -> Any:
        return self.draw(*self.shape)

    @cached_property
    def vector(self) -> Any:
        return np.abs(self.draw(self.size)) + 1

    @cached_property
    def matrix(self) -> Any:
        return self.x.reshape(-1, self.shape[-1])

    def image(self, rank: int) -> Any:
        """Return images whose leading spatial axes are merged, down to ``rank`` of them."""
        batch, channels, *sizes = self.images
        return self.draw(batch, channels, int(np.prod(sizes[: 4 - rank])), *sizes[4 - rank :])
