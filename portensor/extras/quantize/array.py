"""The quantized container."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, final

from ...backends import Index, Operand, Shape, backend_of
from ...base.containers import Container
from ...base.shapes import sizes_of
from ...dispatch import named, promoted
from .formats import INTEGERS, bits_of
from .layout import Blocks, packed_shape


@final
class QuantizedArray(Container):
    """Codes of a few bits, and a limit for each block of them. `quantize` makes one.

    An element is ``code / (2**(bits - 1) - 1) * limit``, or in a floating format, the code's value over the
    greatest one, times the limit. It is a nested structure to `convert`, `fuse`, `grad` (the limits have
    gradients) and `io`. `nn.linear` takes it as a weight, and `nn.embedding` and `take` as a table.

    Parameters
    ----------
    limits : real array
        The magnitude that the greatest code stands for, with one for each block along each axis.
    codes : integer array
        int8 for 8 bits. Otherwise uint8, packed along the last axis as two's complements, the first code in
        the lowest bits. Each row starts a new byte. A float's code is its bits.
    shape : tuple of int
    bits : {8, 4, 2}, optional
        As in `quantize`.
    block : int or tuple of int, optional
        As in `calibrate`.
    format : {"int", "e4m3", "e5m2", "e2m1"}

    Examples
    --------
    >>> q = pt.quantize.QuantizedArray([14.0], np.asarray([0xF7, 0x02], "uint8"), (3,), bits=4)
    >>> pt.quantize.dequantize(q)
    array([14., -2.,  4.])
    """

    kind, expander = "quantized", "pt.quantize.dequantize"
    varying, fixed, settings = ("limits",), ("codes",), ("shape", "bits", "block", "format")
    optional = ("format",)
    hooks: ClassVar[dict[str, Callable[..., Any]]] = {}

    limits: Any
    codes: Any
    bits: int
    block: Shape
    format: str = INTEGERS

    @named
    def __init__(
        self,
        limits: Operand,
        codes: Index,
        shape: Sequence[int],
        bits: int | None = None,
        block: int | Sequence[int] | None = None,
        format: str = INTEGERS,
    ) -> None:
        shape, bits = sizes_of(shape), bits_of(bits, format)
        blocks, stored = Blocks.of(shape, None, block), "int8" if bits == 8 else "uint8"
        limits, codes = promoted("real", {"limits": limits}, codes=codes)
        backend = backend_of(codes)
        if backend.dtype_name(codes.dtype) != stored:
            raise TypeError(f"codes must be {stored} for {bits} bits, got {backend.dtype_name(codes.dtype)}")
        for name, x, wanted in (
            ("limits", limits, blocks.counts),
            ("codes", codes, packed_shape(blocks.shape, bits)),
        ):
            if tuple(x.shape) != wanted:
                raise ValueError(
                    f"{name} is {tuple(x.shape)}, but shape {shape} in {bits} bits and blocks of "
                    f"{blocks.block} needs {wanted}"
                )
        self._fill(limits=limits, codes=codes, shape=shape, bits=bits, block=blocks.block, format=format)


def check_quantized(name: str, x: Any) -> None:
    """Raise unless an argument is quantized."""
    if not isinstance(x, QuantizedArray):
        raise TypeError(f"{name} must be a QuantizedArray, got {type(x).__name__}; see pt.quantize.quantize")
