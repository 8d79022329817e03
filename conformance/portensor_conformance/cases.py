"""The cases that checks try: calls drawn from a spec, and the ways to make each."""

import contextlib
import functools
import random
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import hypothesis
import numpy as np
from hypothesis import strategies as st

import portensor as pt
from portensor.transforms import forced

from .effort import Effort, Way
from .evidence import Case, current, note, trying
from .spec import Call, Spec
from .targets import Target

Property = Callable[[Call, random.Random], None]
#: Hypothesis alone would spend up to five minutes on each failure.
_SHRINKING_SECONDS = 10
#: The kinds of dtype that a function is given if it does no promotion of its own.
_KINDS = {"any": "biufc", "ordered": "iuf", "floating": "fc", "real": "f"}


class _SmallEnough(BaseException):
    """Carries the smallest failing case so far out of Hypothesis."""


def assume(condition: bool) -> None:
    """Pass over a case that does not suit. Unlike Hypothesis's own, this also serves a replayed case."""
    if not condition:
        hypothesis.reject()


def dtypes_for(spec: Spec, target: Target) -> list[str]:
    """Return the dtypes that a spec is tried in on a target."""
    if spec.dtypes is not None:
        return [name for name in target.dtypes if name in spec.dtypes]
    if spec.decorated:
        return list(target.dtypes)
    return [
        name for name in target.dtypes if name != "float16" and np.dtype(name).kind in _KINDS[spec.domain]
    ]


def for_all(
    spec: Spec, target: Target, effort: Effort, share: float, dtypes: Sequence[str] | None = None
) -> Callable[[Property], None]:
    """Run the decorated function on calls whose arrays mostly have one dtype, and sometimes several."""
    allowed, evidence = dtypes_for(spec, target), current()
    names = [name for name in dtypes or ["float32", *allowed] if name in allowed]

    def run(test: Property) -> None:
        def attempt(case: Case) -> None:
            assume(all(map(target.holds, case.call.arrays())))
            with trying(case.call, choices=case.choices):
                test(case.call, random.Random(case.choices))

        if evidence.only is not None:
            attempt(evidence.only)
        elif names:
            choices = st.sampled_from(names)
            calls = choices.flatmap(lambda dtype: spec.calls(st.just(dtype)))
            calls = st.one_of(calls, spec.calls(choices)) if spec.decorated else calls
            examples = effort.examples_for(spec, target, share)
            _search(attempt, calls, examples, effort.seed, target.shrinks and evidence.shrinks)

    return run


def _by_seed_alone() -> contextlib.AbstractContextManager[Any]:
    """Stop Hypothesis from drawing the constants that it finds in the source of whatever has been imported.

    With them, a seed's examples depend on the tests that ran before. There is no public switch.
    """
    try:
        from hypothesis.internal.conjecture.providers import HypothesisProvider
    except ImportError:
        return contextlib.nullcontext()
    return mock.patch.object(HypothesisProvider, "_maybe_draw_constant", return_value=None, create=True)


def _search(
    attempt: Callable[[Case], None], calls: st.SearchStrategy[Call], examples: int, seed: int, shrinks: bool
) -> None:
    """Try some cases. If one fails, the smallest failing one is the last to be tried."""
    failures: list[tuple[float, Case]] = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=examples,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink][: 1 + shrinks],
        deadline=None,
        database=None,
        print_blob=False,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(calls, st.integers(0, 2**16))
    def case(call: Call, choices: int) -> None:
        if failures and time.monotonic() > failures[0][0] + _SHRINKING_SECONDS:
            raise _SmallEnough
        try:
            attempt(Case(call, choices))
        except hypothesis.errors.UnsatisfiedAssumption:
            raise
        except BaseException:
            failures.append((time.monotonic(), Case(call, choices)))
            raise

    with contextlib.suppress(_SmallEnough), _by_seed_alone():
        return case()
    with contextlib.suppress(hypothesis.errors.UnsatisfiedAssumption):
        attempt(failures[-1][1])
    raise AssertionError("a case failed, and then passed when it was tried again")


def _contexts(spec: Spec, target: Target) -> list[tuple[str, Callable[[], Any], bool]]:
    """Return each way's name, its context, and whether it is inside ``fuse``."""
    if not spec.decorated:
        return [("as written", contextlib.nullcontext, False)]
    every = [("as written", pt.plain, False), ("fused", forced, False), ("inside fuse", forced, True)]
    return every[: 3 if target.fuses else 1]


def _within(
    target: Target, name: str, context: Callable[[], Any], fuse: bool, function: Way, /, *args: Any, **kw: Any
) -> Any:
    note(way=name, actual=None)
    with target.calling(), context():
        return (pt.fuse(function) if fuse else function)(*args, **kw)


def transforms(spec: Spec, target: Target) -> Iterator[Way]:
    """Yield ways to call a function: as written and, given an executor, fused and inside ``fuse``."""
    for context in _contexts(spec, target):
        yield functools.partial(_within, target, *context)


def ways(spec: Spec, target: Target) -> Iterator[Way]:
    """Yield the op itself in each of those ways."""
    for transform in transforms(spec, target):
        yield functools.partial(transform, spec.op)
