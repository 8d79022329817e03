"""Initial weights, for torch's layout: ``(outputs, inputs, *window)``."""

from __future__ import annotations

import math
from typing import Any, Literal

from ...dispatch import named
from .generator import Generator, Size, shape_of

Mode = Literal["fan_in", "fan_out"]


def _deviation(rng: Generator, size: Size, gain: float, mode: str) -> float:
    if not isinstance(rng, Generator):
        raise TypeError(f"rng must come from pt.random.default_rng, got {type(rng).__name__}")
    shape = shape_of(size)
    if len(shape) < 2:
        raise ValueError(f"size needs at least two axes, outputs and inputs, got {size}")
    if not 0 <= gain < math.inf:
        raise ValueError(f"gain must be finite and not negative, got {gain}")
    outputs, inputs = (each * math.prod(shape[2:]) for each in shape[:2])
    return gain / math.sqrt({"fan_in": inputs, "fan_out": outputs, "both": (inputs + outputs) / 2}[mode] or 1)


def _one_fan(mode: str) -> str:
    if mode not in ("fan_in", "fan_out"):
        raise ValueError(f"mode must be 'fan_in' or 'fan_out', got {mode!r}")
    return mode


def _uniform(rng: Generator, deviation: float, size: Size, dtype: Any, chunks: Any) -> Any:
    bound = deviation * math.sqrt(3)
    return rng.uniform(-bound, bound, size, dtype, chunks=chunks)


@named
def xavier_normal(
    rng: Generator, size: Size, gain: float = 1.0, dtype: Any = None, *, chunks: Any = None
) -> Any:
    """Draw normal weights with a variance of ``2 * gain**2 / (fan_in + fan_out)``.

    ``size`` is ``(outputs, inputs, *window)``, as in torch. A fan is one of the first two times the window.

    Examples
    --------
    >>> round(float(pt.random.xavier_normal(pt.random.default_rng(0), (150, 50)).std()), 2)
    0.1
    """
    deviation = _deviation(rng, size, gain, "both")
    return rng.normal(0.0, deviation, size, dtype, chunks=chunks)


@named
def xavier_uniform(
    rng: Generator, size: Size, gain: float = 1.0, dtype: Any = None, *, chunks: Any = None
) -> Any:
    """Draw uniform weights with the variance of `xavier_normal`.

    Examples
    --------
    >>> round(float(pt.random.xavier_uniform(pt.random.default_rng(0), (150, 50)).std()), 2)
    0.1
    """
    return _uniform(rng, _deviation(rng, size, gain, "both"), size, dtype, chunks)


@named
def kaiming_normal(
    rng: Generator,
    size: Size,
    gain: float = 2**0.5,
    dtype: Any = None,
    *,
    mode: Mode = "fan_in",
    chunks: Any = None,
) -> Any:
    """Draw normal weights with a variance of ``gain**2 / fan``. The default gain is that for ReLU.

    Examples
    --------
    >>> round(float(pt.random.kaiming_normal(pt.random.default_rng(0), (150, 50)).std()), 2)
    0.2
    """
    deviation = _deviation(rng, size, gain, _one_fan(mode))
    return rng.normal(0.0, deviation, size, dtype, chunks=chunks)


@named
def kaiming_uniform(
    rng: Generator,
    size: Size,
    gain: float = 2**0.5,
    dtype: Any = None,
    *,
    mode: Mode = "fan_in",
    chunks: Any = None,
) -> Any:
    """Draw uniform weights with the variance of `kaiming_normal`.

    Examples
    --------
    >>> round(float(pt.random.kaiming_uniform(pt.random.default_rng(0), (150, 50)).std()), 2)
    0.2
    """
    return _uniform(rng, _deviation(rng, size, gain, _one_fan(mode)), size, dtype, chunks)
