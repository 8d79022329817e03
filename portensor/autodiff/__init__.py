"""Gradients: a tracer that records how to go backwards, its rules, and the transforms built on it."""

from .checkpoints import checkpoint
from .custom import custom_vjp, stop_gradient
from .errors import GradientError
from .transforms import grad, hvp, jacobian, value_and_grad, vjp

__all__ = [
    "GradientError",
    "checkpoint",
    "custom_vjp",
    "grad",
    "hvp",
    "jacobian",
    "stop_gradient",
    "value_and_grad",
    "vjp",
]
