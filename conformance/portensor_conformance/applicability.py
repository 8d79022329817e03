"""Which checks have anything to ask of an op on a backend. One that has nothing is not a pass."""

import inspect

import pytest

from .fusing import UNFUSED
from .spec import Spec
from .targets import Target


class NotApplicable(pytest.skip.Exception):  # type: ignore[misc, name-defined]
    """Raised by a check that does not apply. pytest reports it as a skip."""

    __module__ = "builtins"  # so that pytest's summary shows the bare name, as it does for its own


def why_inapplicable(check: str, spec: Spec, target: Target | None = None) -> str:
    """Return why a check does not apply to a spec on a target, or on any, and "" if it does."""
    match check:
        case "lists" | "out" | "fusion" | "jit" if not spec.decorated:
            return "the function does not promise what the op decorator does"
        case "lists" if len(spec.example.arrays()) < 2:
            return "the op takes one array"
        case "out" if "out" not in inspect.signature(spec.op).parameters:
            return "the op has no out"
        case "edges" | "laws" | "kinks" if not getattr(spec, check):
            return f"the spec has no {check}"
        case "refusals" if not spec.decorated and not spec.refusals:
            return "the spec has no refusals"
        case "batches" | "jit" if not spec.example.arrays():
            return "the op takes no array"
        case "derivatives" if not spec.operands(spec.example):
            return "the op has no operand to differentiate by"
        case "fusion" if spec.name in UNFUSED:
            return f"{spec.name} does not fuse, as {UNFUSED[spec.name]}"
        case "fusion" if target and not target.fuses:
            return "the backend has no executor"
        case "jit" if target and target.name not in ("numpy", "torch"):
            return "jit replays only NumPy's arrays, and torch's on the CPU"
        case "machinery" if target and not target.has_machinery:
            return "the backend has no compiler or autograd that the harness knows"
    return ""
