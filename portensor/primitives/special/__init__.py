"""Special functions. Each has one body, for arrays and for generated kernels alike."""

from . import bessel, beta, error_function, gamma, logit, normal, polygamma  # noqa: F401
from .formula import FORMULAS, polynomial

__all__ = ["FORMULAS", "polynomial"]
