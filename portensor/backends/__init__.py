"""The array libraries: finding them, repairing them, and reaching their memory."""

from .base import Backend, Executor, MemoryBackend
from .registry import LITERALS, Proxy, array_namespace, backend_of, common_backend
from .types import Array, Axes, Index, Mask, Namespace, Operand, Shape, Weight

__all__ = [
    "LITERALS",
    "Array",
    "Axes",
    "Backend",
    "Executor",
    "Index",
    "Mask",
    "MemoryBackend",
    "Namespace",
    "Operand",
    "Proxy",
    "Shape",
    "Weight",
    "array_namespace",
    "backend_of",
    "common_backend",
]
