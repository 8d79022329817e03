"""The array libraries: finding them, repairing them, and reaching their memory."""

from ..base.types import Array, Axes, Index, Mask, Namespace, Operand, Shape, Unpromoted, Weight
from . import loading  # noqa: F401  It finds adapters for the registry.
from .base import Backend, Executor, MemoryBackend
from .registry import LITERALS, Proxy, array_namespace, backend_of, common_backend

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
    "Unpromoted",
    "Weight",
    "array_namespace",
    "backend_of",
    "common_backend",
]
