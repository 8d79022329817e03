"""Whether a call of an op reaches an executor, and whether its trace is cached."""

import inspect
import itertools
from collections.abc import Sequence
from typing import Any
from unittest import mock

from portensor.base.settings import Log, changed
from portensor.ir.terms import AbstractTrace
from portensor.transforms import forced

from .spec import Call, Spec

#: The ops that run as written by design, and why. Every other op must fuse.
UNFUSED = {
    **dict.fromkeys(("cho_solve", "expm", "lstsq", "lu", "solve_triangular"), "it is a library call"),
    "ctc_loss": "it reads the values of its lengths",
    "istft": "it reads the values of its window's overlap",
}
_UNSEEN = itertools.count(1)


def _observed(spec: Spec, call: Call, arrays: Sequence[Any]) -> tuple[Log, int]:
    """Make a call with fusion forced. Return its explanation, and the number of traces that it started."""
    watched = mock.patch.object(AbstractTrace, "__init__", autospec=True, side_effect=AbstractTrace.__init__)
    with watched as traces, forced(), changed(log=(log := Log())):
        call.on(spec.op, arrays)
    return log, traces.call_count


def assert_fuses(spec: Spec, call: Call, arrays: Sequence[Any]) -> None:
    """Raise if a call runs as written, or is traced again when it is repeated."""
    log, _ = _observed(spec, call, arrays)
    unfused = [line for line in log if line.endswith(", as written")]
    assert not unfused, f"the call was not fused: {unfused[0]}"
    _, traces = _observed(spec, call, arrays)
    assert not traces, "the same call was traced again"


def assert_weights_are_inputs(spec: Spec, call: Call, arrays: Sequence[Any]) -> None:
    """Raise if new values of an op's scalar factors, such as ``alpha``, need a new trace."""
    signature = inspect.signature(spec.op)
    weights = [name for name, each in signature.parameters.items() if each.annotation == "Weight"]

    def traces() -> int:
        bound = signature.bind(*call.args, **call.kwargs)
        # No cache can hold these values, even from an earlier run of this check.
        bound.arguments.update({name: 0.3 + next(_UNSEEN) / 2**20 for name in weights})
        return _observed(spec, Call(*bound.args, **bound.kwargs), arrays)[1]

    if weights:
        traces()
        assert not traces(), f"the call was traced again for a new {' and '.join(weights)}"
