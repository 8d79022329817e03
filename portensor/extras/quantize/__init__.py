"""Symmetric quantization to integers and floats of a few bits, and products with quantized weights."""

from . import lookup  # noqa: F401  (It gives `take` and `embedding` their hooks.)
from .array import QuantizedArray
from .converting import calibrate, dequantize, quantize
from .products import matmul

__all__ = ["QuantizedArray", "calibrate", "dequantize", "matmul", "quantize"]
