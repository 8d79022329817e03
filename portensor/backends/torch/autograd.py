"""torch's autograd."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from ..autograd import Autograd, Backward
from . import internals


def _conjugates(arrays: Sequence[Any]) -> list[Any]:
    """torch's complex gradients are the conjugates of ours."""
    return [None if g is None else g.conj().resolve_conj() for g in arrays]


def _backward(ctx: Any, *cotangents: Any) -> Any:
    found = ctx.vjp_rule(ctx.needs_input_grad[2:], _conjugates(cotangents), ctx.saved_tensors)
    return None, None, *_conjugates(found)


def _setup(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.vjp_rule = inputs[1]
    ctx.save_for_backward(*inputs[2:])


class _Attached(torch.autograd.Function):
    """Any function of ours, as one node of torch's graph."""

    backward = staticmethod(_backward)

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        _setup(ctx, inputs, None)
        return inputs[0](*inputs[2:])


class _Transformable(torch.autograd.Function):
    """The same in the form that ``torch.func`` needs, which takes longer to call."""

    generate_vmap_rule = True
    backward = staticmethod(_backward)
    setup_context = staticmethod(_setup)

    @staticmethod
    def forward(*inputs: Any) -> Any:
        return inputs[0](*inputs[2:])


class TorchAutograd(Autograd):
    taped = True
    enabled = staticmethod(torch.is_grad_enabled)

    def watching(self, arrays: Sequence[Any]) -> bool:
        if torch.is_grad_enabled() and any(x.requires_grad for x in arrays):
            return True
        return not torch.compiler.is_compiling() and bool(
            internals.in_functorch() or internals.in_forward_mode()
        )

    def attach(self, forward: Callable[..., Any], backward: Backward, arrays: Sequence[Any]) -> Any:
        kind: Any = _Transformable if self.functional() else _Attached
        return kind.apply(forward, backward, *arrays)

    def functional(self) -> bool:
        return bool(internals.in_functorch() or internals.in_forward_mode())

    def switched(self, on: bool) -> AbstractContextManager[Any]:
        return torch.enable_grad() if on else torch.no_grad()

    def in_custom_forward(self) -> bool:
        if torch.is_grad_enabled() or torch.is_inference_mode_enabled():
            return False
        return not internals.forward_grad_enabled()

    def straight_through(self, old: Any, new: Any) -> Any:
        if not old.requires_grad:
            return new
        with torch.enable_grad():
            result = old.clone()
        with torch.no_grad():
            return result.copy_(new)

    def version(self, x: Any) -> int:
        return 0 if x.is_inference() else int(internals.version_of(x))
