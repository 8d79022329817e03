"""The op decorator: operands, promotion, ``out``, and who runs the call."""

from .decorator import ALWAYS, NEVER, op

__all__ = ["ALWAYS", "NEVER", "op"]
