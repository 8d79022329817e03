"""What a running check has seen, for whoever reports on it."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import hypothesis
import pytest

from .spec import Call


class Case(NamedTuple):
    """One drawn example: a call, and the seed that chooses its layouts, chunks and directions."""

    call: Call
    choices: int


@dataclass
class Evidence:
    """The record of one check of one op on one backend."""

    #: The one case that a property is to try, instead of drawing its own.
    only: Case | None = None
    #: Whether a failing case is worth making smaller.
    shrinks: bool = True
    #: Given a case's error, whether it is a known gap. The check then goes on to its next case.
    excuses: Callable[[BaseException], bool] = lambda error: False
    #: How many cases were tried to the end.
    finished: int = 0
    #: The largest error so far, in the unit of a spec's ``ulps``.
    worst: float | None = None
    #: What is known of the latest case: its ``call``, ``choices``, ``way``, ``expected`` and ``actual``,
    #: and as ``shown``, the call that was really made if the check changed its values.
    latest: dict[str, Any] = field(default_factory=dict)


_CURRENT: ContextVar[Evidence] = ContextVar("portensor_conformance_evidence")


def current() -> Evidence:
    """Return the record being kept, or one that nobody will read."""
    return _CURRENT.get(None) or Evidence()


@contextlib.contextmanager
def recorded_in(evidence: Evidence) -> Iterator[None]:
    """Keep the record of the checks that run in the block."""
    token = _CURRENT.set(evidence)
    try:
        yield
    finally:
        _CURRENT.reset(token)


@contextlib.contextmanager
def trying(call: Call, **facts: Any) -> Iterator[None]:
    """Mark the block as one case."""
    evidence = current()
    evidence.latest = {"call": call, **facts}
    try:
        yield
    except hypothesis.errors.UnsatisfiedAssumption:
        raise
    except (Exception, pytest.fail.Exception) as error:
        if not evidence.excuses(error):
            raise
    else:
        evidence.finished += 1
    evidence.latest = {}


def note(**facts: Any) -> None:
    """Add to what is known of the latest case."""
    current().latest.update(facts)


def note_error(ulps: float) -> None:
    """Record the error of one result."""
    evidence = current()
    evidence.worst = max(evidence.worst or 0.0, ulps)
