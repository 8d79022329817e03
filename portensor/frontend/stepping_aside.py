"""When ``fuse`` stops recording a call, and when later calls need not be recorded at all."""

import dis
import math
import sys
from collections.abc import Sequence
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

import numpy as np

from ..backends.layout import item_size
from ..base.settings import LARGE_TRACED, SETTINGS
from ..compiler.compile import plan_for
from ..compiler.lazy import LazyTrace
from ..compiler.payoff import MEDIUM, stands_alone
from ..ir.trace import Call, Tracer
from .aliasing import peek
from .scope import Invocation

_LIBRARIES = ("portensor", "numpy", "torch", "array_api_compat")
_BY_A_VECTOR = [1, 1], [1, 2]


def _is_complex(x: Any) -> bool:
    if isinstance(x, np.ndarray):
        return bool(x.dtype.kind == "c")
    return isinstance(x, complex) or getattr(x, "dtype_name", "").startswith("complex")


@lru_cache(maxsize=256)
def _loops(code: CodeType) -> list[range]:
    """Return the offsets that each backward jump spans."""
    # An exception handler jumps back too, with an instruction of its own from Python 3.13 on.
    return [
        range(each.argval, each.offset + 1)
        for each in dis.get_instructions(code)
        if each.opcode in dis.hasjrel and each.argval < each.offset and "NO_INTERRUPT" not in each.opname
    ]


def _in_a_loop() -> bool:
    """Whether any frame of the user's, from the caller's up to ``fuse``, is in a loop."""
    frame: FrameType | None = sys._getframe(1)
    while frame and (module := frame.f_globals.get("__name__", "")) != "portensor.transforms.fuse":
        ours = module.partition(".")[0] in _LIBRARIES
        if not ours and any(frame.f_lasti in span for span in _loops(frame.f_code)):
            return True
        frame = frame.f_back
    return False


class Policy:
    """Follows one call. A later one may skip the recording only if that cannot change a bit of its result."""

    def __init__(self, lazy: LazyTrace) -> None:
        self.lazy, self.ledger = lazy, lazy.ledger
        self.may_step_aside = not lazy.backend.lazy and SETTINGS.get().fuse == "large"
        self.stepped_aside = False
        #: Whether another call with arguments of the same types would record the same operations.
        self.repeatable = True
        self._largest = 0

    @property
    def all_small(self) -> bool:
        """Whether nothing came near to being fused."""
        return self._largest < LARGE_TRACED and not self.ledger.medium_results and not self.lazy.used

    @property
    def may_run_as_written(self) -> bool:
        """Whether a like call would give the same bits untraced, and lose nothing."""
        if not self.may_step_aside or not self.repeatable:
            return False
        # What torch's autograd leaves to us depends on its state.
        stateless = self.lazy.backend.autograd is None
        unpaid = self.stepped_aside or self.ledger.profit < 0
        return self.all_small or (stateless and self.ledger.exact and unpaid)

    def argument(self, x: Any) -> None:
        """Count an argument."""
        if self.may_step_aside:
            self.ledger.allow_for((size := math.prod(x.shape)) * item_size(x))
            self._largest = max(self._largest, size)

    def result(self, x: Any, is_view: bool) -> None:
        """Count an array that the library has made."""
        if self.may_step_aside:
            self._largest = max(self._largest, size := math.prod(x.shape))
            if not is_view and self.lazy.backend.name == "numpy":  # The others have threads of their own.
                self.ledger.library_result(size)

    def reads_values(self, innermost: bool) -> None:
        """Note that the function's path may depend on values from here on.

        No later choice could stand for other calls, so this is the last chance to step aside for good.
        """
        ledger = self.ledger
        if self.stepped_aside or not self.repeatable or ledger.balance == -math.inf:
            return
        idle = self.may_step_aside and innermost and not self.lazy.used and not ledger.medium_results
        if idle and (self._largest < MEDIUM or _in_a_loop()):
            ledger.balance, ledger.fuse_from = -math.inf, math.inf
        else:
            self.repeatable = False

    def leaves_to_library(self, call: Invocation) -> bool:
        """Whether deferring a call gains nothing: it is complex, or a known matrix by a known vector."""
        if not self.may_step_aside:
            return False
        values = [peek(x) for x in call.args if hasattr(x, "shape")]
        pending = [x for x in values if isinstance(x, Tracer)]
        if call.name == "matmul" and not pending and sorted([len(x.shape) for x in values]) in _BY_A_VECTOR:
            return True
        return any(map(_is_complex, call.args)) and not any(map(_is_complex, pending))

    def runs_directly(self, call: Call, values: Sequence[Any]) -> bool:
        """Whether an op on known values has nothing that later work could fuse with, as a gather has not."""
        if not self.may_step_aside or call.key is None or any(isinstance(x, Tracer) for x in values):
            return False
        lazy, sizes = self.lazy, [math.prod(x.shape) for x in values]
        if not lazy.defers(values, math.prod(sizes[:2]) if call.expands else 0):
            return False
        plan = plan_for(call, lazy.backend, lazy.executor, values)
        return plan.graph is not None and stands_alone(plan.graph, plan.shapes)
