"""Property-based specs for portensor's ops, and the checks that hold any backend or function to them.

Names load on first use, because pytest imports this package for its plugin in every run.
"""

import importlib
from typing import TYPE_CHECKING, Any

from .installation import require_extra

if TYPE_CHECKING:
    from .checks import CHECKS
    from .effort import Effort
    from .functions import check, spec_of
    from .namespaces import find_target
    from .reproduction import replay
    from .selection import load_specs
    from .spec import Call, Edge, Expected, Refusal, Spec, Typed
    from .specs import SPECS
    from .targets import TARGETS, Target, Unavailable

__all__ = [
    "CHECKS",
    "SPECS",
    "TARGETS",
    "Call",
    "Edge",
    "Effort",
    "Expected",
    "Refusal",
    "Spec",
    "Target",
    "Typed",
    "Unavailable",
    "check",
    "find_target",
    "load_specs",
    "replay",
    "spec_of",
]

_MODULES = {
    "checks": "CHECKS",
    "effort": "Effort",
    "functions": "check spec_of",
    "namespaces": "find_target",
    "reproduction": "replay",
    "selection": "load_specs",
    "spec": "Call Edge Expected Refusal Spec Typed",
    "specs": "SPECS",
    "targets": "TARGETS Target Unavailable",
}

if not TYPE_CHECKING:  # or type checkers would accept any name

    def __getattr__(name: str) -> Any:
        for module, names in _MODULES.items():
            if name in names.split():
                require_extra()
                value = globals()[name] = getattr(importlib.import_module(f".{module}", __name__), name)
                return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
