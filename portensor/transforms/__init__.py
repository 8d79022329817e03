"""The transforms: derivatives, batches, fusion and graphs."""

from ..base.settings import forced, plain
from ..ir.errors import GradientError, JitError
from .checkpoint import checkpoint
from .custom_vjp import custom_vjp, stop_gradient
from .forward import jvp
from .fuse import explain, fuse
from .gradients import grad, hvp, value_and_grad, vjp
from .jacobians import hessian, jacobian
from .jit import jit
from .loops import scan, while_loop
from .make_graph import make_graph
from .vmap import vmap

__all__ = [
    "GradientError",
    "JitError",
    "checkpoint",
    "custom_vjp",
    "explain",
    "forced",
    "fuse",
    "grad",
    "hessian",
    "hvp",
    "jacobian",
    "jit",
    "jvp",
    "make_graph",
    "plain",
    "scan",
    "stop_gradient",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
]
