"""Run one check, and turn whatever happens into an outcome."""

import dataclasses
import functools
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import hypothesis
import numpy as np
import pytest

from .applicability import NotApplicable, why_inapplicable
from .cases import dtypes_for
from .causes import cause_of, is_verdict, message_of
from .checks import CHECKS
from .effort import Effort
from .evidence import Case, Evidence, recorded_in
from .gaps import Gap
from .namespaces import find_target
from .reproduction import Origin, snippet, source
from .results import Backend, Failure, Job, Outcome, Status
from .spec import Spec
from .targets import Target, Unavailable

#: A gap may show in few examples, so it gets this many times the usual number before it counts as closed.
_PERSISTENCE = 10


def describe(name: str, required: bool) -> Backend:
    """Load a backend, and return its version and GPU, or why it cannot run."""
    try:
        target = find_target(name)
        return Backend(name, required, target.version(), target.gpu())
    except Unavailable as reason:
        return Backend(name, required, missing=str(reason))
    except Exception as error:
        return Backend(name, required, missing=f"loading it raised {message_of(error)}")


def _cut(text: str) -> str:
    return text if len(text) <= 2000 else f"{text[:1500]} ... {text[-400:]}"


def _shown(value: Any) -> str:
    if not isinstance(value, np.ndarray):
        return "" if value is None else str(value)
    values = np.array2string(value, separator=", ", threshold=200, floatmode="unique", max_line_width=100)
    return f"{values}  ({value.dtype}, shape {value.shape})"


def _failure(
    job: Job, target: Target, origin: Origin, effort: Effort, error: BaseException, facts: dict[str, Any]
) -> Failure:
    case = Case(facts["call"], facts["choices"]) if "choices" in facts else None
    call, cause = facts.get("shown") or facts.get("call"), cause_of(error, job.op, target)
    raised = "" if is_verdict(error) else type(error).__name__
    return Failure(
        error=message_of(error),
        cause=cause.summary,
        function=cause.function,
        frames=cause.frames,
        input=_cut(job.op + source(call).removeprefix("Call")) if call else "",
        way=facts.get("way", ""),
        expected=_shown(facts.get("expected")),
        actual=_shown(facts.get("actual")) or (raised and f"raised {raised}"),
        snippet=snippet(job, origin, effort, case),
        traceback="".join(traceback.format_exception(error)),
    )


def _attempt(
    job: Job,
    spec: Spec,
    target: Target,
    origin: Origin,
    effort: Effort,
    excused: Sequence[Gap],
    shrinks: bool,
) -> Outcome:
    """Run a check once. It passes over the cases that meet one of the ``excused`` gaps."""
    met: list[tuple[Gap, Failure]] = []

    def excuses(error: BaseException) -> bool:
        if not excused:
            return False
        failure = _failure(job, target, origin, effort, error, evidence.latest)
        explaining = [(gap, failure) for gap in excused if gap.explains(failure)]
        met.extend(explaining)
        return bool(explaining)

    evidence, status, reason, failure = Evidence(shrinks=shrinks, excuses=excuses), Status.PASSED, "", None
    with recorded_in(evidence), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            CHECKS[job.check](spec, target, effort)
        except NotApplicable as skipped:
            status, reason = Status.NOT_APPLICABLE, str(skipped)
        except pytest.skip.Exception as skipped:
            status, reason = Status.NOT_RUN, str(skipped)
        except hypothesis.errors.Unsatisfiable:
            status, reason = Status.NOT_RUN, "none of the drawn calls suits this check"
        except (Exception, pytest.fail.Exception) as error:
            if not excuses(error):
                status, failure = Status.FAILED, _failure(job, target, origin, effort, error, evidence.latest)
    if met and status is not Status.FAILED:
        gap, failure = met[0]
        status, reason = Status.GAP, gap.reason
    return Outcome(job, status, reason, failure, evidence.finished, evidence.worst)


def _expecting(gaps: Sequence[Gap], attempt: Callable[[Effort, bool], Outcome], effort: Effort) -> Outcome:
    """Run a check that must fail as one of some gaps says, or pass if there are none."""
    if not gaps:
        return attempt(effort, True)
    effort = effort._replace(examples=_PERSISTENCE * max(effort.examples, Effort().examples), full=1)
    outcome = attempt(effort, False)
    if outcome.status is Status.PASSED:
        return dataclasses.replace(outcome, status=Status.GAP_CLOSED, reason=gaps[0].reason)
    if outcome.status is not Status.FAILED or outcome.failure is None:
        return outcome
    for gap in gaps:
        if gap.explains(outcome.failure):
            return dataclasses.replace(outcome, status=Status.GAP, reason=gap.reason)
    return attempt(effort, True)


def judge(
    job: Job, spec: Spec, target: Target, origin: Origin, effort: Effort, gaps: Sequence[Gap] = ()
) -> Outcome:
    """Run a job, if it applies and it is its turn. Dtypes that have a gap are tried apart from the others."""
    start = time.perf_counter()
    if reason := why_inapplicable(job.check, spec, target):
        return Outcome(job, Status.NOT_APPLICABLE, reason)
    if not effort.runs(job.check, spec, target):
        return Outcome(job, Status.NOT_RUN, "left out of this seed's sample; --full runs it")
    excused = [gap for gap in gaps if gap.covers(job) and gap.anywhere]
    gaps = [gap for gap in gaps if gap.covers(job) and not gap.anywhere]

    def attempt(dtypes: Sequence[str], effort: Effort, shrinks: bool) -> Outcome:
        return _attempt(
            job, dataclasses.replace(spec, dtypes=dtypes), target, origin, effort, excused, shrinks
        )

    apart = [gap for gap in gaps if gap.dtypes]
    rest = [name for name in dtypes_for(spec, target) if not any(name in gap.dtypes for gap in apart)]
    groups = [([gap for gap in gaps if not gap.dtypes], rest), *[([gap], list(gap.dtypes)) for gap in apart]]
    parts = [_expecting(known, functools.partial(attempt, dtypes), effort) for known, dtypes in groups]
    return dataclasses.replace(
        min(parts, key=lambda part: list(Status).index(part.status)),
        cases=sum(part.cases for part in parts),
        worst=max((part.worst for part in parts if part.worst is not None), default=None),
        seconds=time.perf_counter() - start,
    )
