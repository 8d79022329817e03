"""Symmetric quantization to 8, 4 and 2 bits, and products with quantized weights."""

from .array import QuantizedArray
from .converting import calibrate, dequantize, quantize
from .products import matmul

__all__ = ["QuantizedArray", "calibrate", "dequantize", "matmul", "quantize"]
