"""The windows of convolution and pooling: their options, taking them, and putting them back."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Concatenate, Literal, ParamSpec, TypeAlias, TypeVar

from ...backends import Shape
from ...base.shapes import integer
from ...base.windows import Window
from ...dispatch import ALWAYS, op
from ...dispatch.operands import Domain

P = ParamSpec("P")
R = TypeVar("R")

#: One number for all the spatial axes, or one for each.
Sizes: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | Sequence[int | Sequence[int]] | Literal["valid", "same"]


def in_each_rank(
    domain: Domain, body: Callable[Concatenate[int, P], R]
) -> tuple[Callable[P, R], Callable[P, R], Callable[P, R]]:
    """Make the ops for 1, 2 and 3 spatial axes from one body, whose first argument is that number."""
    signature = inspect.signature(body)

    def of_rank(rank: int) -> Any:
        def function(*args: Any, **kwargs: Any) -> Any:
            return body(rank, *args, **kwargs)

        function.__name__ = function.__qualname__ = f"{body.__name__.lstrip('_')}{rank}d"
        function.__module__, function.__doc__ = body.__module__, body.__doc__
        function.__defaults__, function.__kwdefaults__ = body.__defaults__, body.__kwdefaults__
        vars(function)["__signature__"] = signature.replace(
            parameters=list(signature.parameters.values())[1:]
        )
        return op(domain, fuse_from=ALWAYS)(function)

    return of_rank(1), of_rank(2), of_rank(3)


def each_axis(name: str, value: Any, rank: int) -> Sequence[Any]:
    """Return an option as a value for each spatial axis."""
    values = value if isinstance(value, Sequence) and not isinstance(value, str) else [value]
    if len(values) not in (1, rank):
        raise ValueError(f"{name} must be one number, or one for each of {rank} spatial axes, got {value!r}")
    return list(values) * (rank // len(values))


def per_axis(name: str, value: Any, rank: int, least: int = 1) -> Shape:
    """Return an option as an integer for each spatial axis."""
    sizes = tuple([integer(each, name) for each in each_axis(name, value, rank)])
    if min(sizes) < least:
        raise ValueError(f"{name} must be at least {least}, got {value!r}")
    return sizes


def margins_of(padding: Any, rank: int) -> list[Shape]:
    """Return how much goes before and after each spatial axis."""
    pairs = each_axis("padding", 0 if isinstance(padding, str) and padding == "valid" else padding, rank)
    if any(isinstance(pair, Sequence) and len(pair) != 2 for pair in pairs):
        raise ValueError(
            f"padding must hold a number or a (before, after) pair for each axis, got {padding!r}"
        )
    return [per_axis("padding", pair, 2, least=0) for pair in pairs]


def spatial_shape(shape: Shape, rank: int) -> Shape:
    """Return the spatial axes of an input, which has channels and may have a batch."""
    if len(shape) - rank not in (1, 2):
        raise ValueError(
            f"x must have an optional batch axis, a channel axis and {rank} spatial axes, "
            f"but it is {tuple(shape)}"
        )
    return tuple(shape[-rank:])


def windows_over(lengths: Shape, kernel_size: Any, stride: Any, padding: Any, dilation: Any) -> list[Window]:
    """Check the options, and return the windows along each spatial axis."""
    rank = len(lengths)
    options = {"kernel_size": kernel_size, "stride": stride, "dilation": dilation}
    sizes, steps, dilations = [per_axis(name, value, rank) for name, value in options.items()]
    bare = [Window(*each, 0, 0) for each in zip(lengths, sizes, steps, dilations, strict=True)]
    if isinstance(padding, str) and padding != "valid":
        if padding != "same":
            raise ValueError(f"padding must be 'valid', 'same' or numbers, got {padding!r}")
        totals = [max(0, (w.length - 1) // w.step * w.step + w.reach - w.length) for w in bare]
        padding = [(total // 2, total - total // 2) for total in totals]
    pairs = zip(bare, margins_of(padding, rank), strict=True)
    return [replace(window, before=before, after=after) for window, (before, after) in pairs]


def check_fit(windows: Sequence[Window]) -> None:
    """Raise unless there is a window along each axis."""
    if any(window.places < 1 for window in windows):
        raise ValueError(
            f"the window reaches over {tuple([w.reach for w in windows])}, but with its padding the input "
            f"has only {tuple([w.padded for w in windows])}"
        )
