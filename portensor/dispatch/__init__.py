"""The op decorator: operands, promotion, ``out``, and who runs the call."""

from .composites import named, promoted
from .decorator import ALWAYS, NEVER, op

__all__ = ["ALWAYS", "NEVER", "named", "op", "promoted"]
