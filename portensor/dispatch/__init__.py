"""The op decorator: operands, promotion, ``out``, and who runs the call."""

from ..frontend.decompositions.torch_functions import TORCH_INSTEAD, restates
from .composites import beside, named, promoted
from .decorator import ALWAYS, NEVER, op

__all__ = ["ALWAYS", "NEVER", "TORCH_INSTEAD", "beside", "named", "op", "promoted", "restates"]
