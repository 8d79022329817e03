"""A whole run: the backends that are there, the jobs for them, and their outcomes."""

import contextlib
import datetime
import functools
import importlib.metadata
import platform
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .effort import Effort
from .gaps import Gap
from .judging import describe, judge
from .namespaces import BUILT_IN, canonical, find_target
from .reproduction import Origin, snippet
from .results import Backend, Failure, Job, Outcome, Run, Status
from .selection import load_specs
from .workers import Lost, Pool


class Plan(NamedTuple):
    """What to run. With no backends, it is every one that is installed."""

    source: str | None
    ops: list[str]
    backends: list[str]
    checks: list[str]
    effort: Effort
    gaps: list[Gap]


def _environment() -> dict[str, str]:
    found = {"python": platform.python_version(), "platform": platform.platform()}
    for name in ("portensor", "numpy", "array-api-compat", "llvmlite", "hypothesis"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found | {"date": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")}


def _judge(source: str | None, effort: Effort, gaps: Sequence[Gap], job: Job) -> Outcome:
    return judge(
        job, load_specs(source)[job.op], find_target(job.backend), Origin.loaded(job.op, source), effort, gaps
    )


def _backends(pool: Pool, asked: list[str]) -> list[Backend]:
    names = list(dict.fromkeys(map(canonical, asked))) or list(BUILT_IN)
    found = dict(pool.map(functools.partial(describe, required=bool(asked)), [[name] for name in names]))
    return [
        Backend(name, bool(asked), missing=found[name].reason)
        if isinstance(found[name], Lost)
        else found[name]
        for name in names
    ]


def execute(plan: Plan, pool: Pool, progress: Callable[[Outcome, int], None]) -> Run:
    """Carry out a plan. ``progress`` gets each outcome, and how many there will be. Ctrl-C ends it early."""
    start, specs = time.perf_counter(), load_specs(plan.source)
    settings = {
        "examples": plan.effort.examples,
        "seed": plan.effort.seed,
        "full": bool(plan.effort.full),
        "survey": bool(plan.effort.survey),
        "checks": plan.checks,
    }
    run = Run({op: specs[op].ulps for op in plan.ops}, [], settings=settings, environment=_environment())
    jobs: list[Job] = []
    done: dict[Job, Outcome] = {}
    try:
        run.backends = _backends(pool, plan.backends)
        # An op meets all its backends in one process, while the kernels that they share are still cached.
        batches = [[Job(op, name, check) for name in run.columns for check in plan.checks] for op in plan.ops]
        jobs = [job for batch in batches for job in batch]
        gaps = [gap for gap in plan.gaps if gap.backend in run.columns]
        for job, outcome in pool.map(functools.partial(_judge, plan.source, plan.effort, gaps), batches):
            done[job] = _lost(job, outcome, plan) if isinstance(outcome, Lost) else outcome
            progress(done[job], len(jobs))
    except KeyboardInterrupt:
        run.interrupted = True
    finally:
        pool.close()
    run.outcomes = [done.get(job) or Outcome(job, Status.NOT_RUN, "the run was interrupted") for job in jobs]
    run.seconds = time.perf_counter() - start
    return run


def _lost(job: Job, lost: Lost, plan: Plan) -> Outcome:
    again = snippet(job, Origin.loaded(job.op, plan.source), plan.effort, None)
    failure = Failure(lost.reason, snippet=again)
    for gap in plan.gaps:
        if gap.covers(job) and not gap.dtypes and gap.explains(failure):
            return Outcome(job, Status.GAP, gap.reason, failure)
    return Outcome(job, Status.FAILED, failure=failure)
