"""The outcomes of a run, and what they add up to."""

import collections
import enum
import math
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple


class Status(enum.StrEnum):
    """How a check ended. Of several, the one listed first speaks for all."""

    FAILED = "failed"
    GAP_CLOSED = "gap closed"
    GAP = "known gap"
    PASSED = "passed"
    NOT_RUN = "not run"
    NOT_APPLICABLE = "not applicable"

    @property
    def ran(self) -> bool:
        return self not in (Status.NOT_RUN, Status.NOT_APPLICABLE)

    @property
    def bad(self) -> bool:
        return self in (Status.FAILED, Status.GAP_CLOSED)


class Job(NamedTuple):
    """One check of one op on one backend."""

    op: str
    backend: str
    check: str

    def __str__(self) -> str:
        return f"{self.op} on {self.backend}: {self.check}"


class Failure(NamedTuple):
    """What went wrong, as text. A part that is not known is empty."""

    error: str
    #: One line that failures with the same cause share, and the library's function in it, if any.
    cause: str = ""
    function: str = ""
    #: The call into the library and the line that raised.
    frames: str = ""
    input: str = ""
    way: str = ""
    expected: str = ""
    actual: str = ""
    snippet: str = ""
    traceback: str = ""


@dataclass(frozen=True)
class Outcome:
    """How a job ended."""

    job: Job
    status: Status
    #: Why it was not run, or why the gap exists.
    reason: str = ""
    failure: Failure | None = None
    cases: int = 0
    #: The largest error, in the unit of the spec's ``ulps``, if any values were compared.
    worst: float | None = None
    seconds: float = 0.0

    @property
    def headline(self) -> str:
        """One line on why it did not pass."""
        if self.status is Status.GAP_CLOSED:
            return f"a known gap now passes, so remove it from the file: {self.reason}"
        if self.reason or self.failure is None:
            return self.reason
        line = self.failure.error.partition("\n")[0]
        return f"{self.failure.function}: {line}" if self.failure.function else line

    @property
    def cause(self) -> str:
        return (self.failure and self.failure.cause) or self.headline

    def details(self) -> str:
        """Return all that a reader needs to understand and reproduce it, but the traceback."""
        if self.failure is None:
            return self.headline
        parts = {"known gap": self.reason, **self.failure._asdict(), "cause": "", "traceback": ""}
        titles = {
            "function": "the library's function",
            "frames": "raised at",
            "way": "called",
            "snippet": "to reproduce",
        }
        return "\n".join(
            f"{titles.get(name, name)}:\n{textwrap.indent(text, '    ')}"
            for name, text in parts.items()
            if text
        )


class Group(NamedTuple):
    """The failures on one backend that have one cause."""

    outcomes: list[Outcome]

    @property
    def title(self) -> str:
        first, count = self.outcomes[0], len(self.outcomes)
        return f"{count} {first.status} on {first.job.backend}: {first.cause}"

    def members(self) -> str:
        """Name each op, with its checks that failed."""
        checks: dict[str, list[str]] = {}
        for each in self.outcomes:
            checks.setdefault(each.job.op, []).append(each.job.check)
        return ", ".join(f"{op} ({', '.join(names)})" for op, names in checks.items())

    def details(self) -> str:
        """List the failures, and show the one with the smallest input."""
        shown = min(
            self.outcomes, key=lambda each: len(each.failure.input if each.failure else "") or math.inf
        )
        members = textwrap.fill(self.members(), 110, initial_indent="    ", subsequent_indent="    ")
        one = f"one of them:\n    {shown.job}\n" if len(self.outcomes) > 1 else ""
        return f"in:\n{members}\n{one}{shown.details()}"


class Cell(NamedTuple):
    """The outcomes of one op on one backend."""

    outcomes: list[Outcome]

    @property
    def status(self) -> Status:
        found = {each.status for each in self.outcomes}
        return next((status for status in Status if status in found), Status.NOT_RUN)

    @property
    def complete(self) -> bool:
        return all(each.status is not Status.NOT_RUN for each in self.outcomes)

    @property
    def worst(self) -> float | None:
        return max((each.worst for each in self.outcomes if each.worst is not None), default=None)

    def __str__(self) -> str:
        if not self.status.ran:
            return "not run" if self.status is Status.NOT_RUN else "n/a"
        word = {Status.PASSED: "ok" if self.complete else "part", Status.GAP: "gap"}.get(self.status, "FAIL")
        applicable = [each.status for each in self.outcomes if each.status is not Status.NOT_APPLICABLE]
        return f"{word} {applicable.count(Status.PASSED)}/{len(applicable)}"


LEGEND = (
    "n/m: n of the m checks that apply passed. part: the others were not run. n/a: none applies. "
    "gap: some fail for a known reason. "
    "The worst error is in epsilons times the reference's magnitude, beside the most allowed."
)


class Backend(NamedTuple):
    """A backend of a run."""

    name: str
    #: Whether it was named, so that it must be there.
    required: bool
    version: str = ""
    #: The name of the GPU that it ran on, if any.
    gpu: str = ""
    #: Why it could not run, if so.
    missing: str = ""

    def __str__(self) -> str:
        if self.missing:
            return f"{self.name} was {'asked for but ' if self.required else ''}not run: {self.missing}"
        return f"{self.name} {self.version}".strip() + (f" on {self.gpu}" if self.gpu else "")


@dataclass
class Run:
    """Everything that a report shows."""

    #: Each op, with the error that it is allowed.
    ulps: dict[str, float]
    backends: list[Backend]
    outcomes: list[Outcome] = field(default_factory=list)
    settings: dict[str, object] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    seconds: float = 0.0
    interrupted: bool = False

    @property
    def columns(self) -> list[str]:
        """The backends that could run."""
        return [backend.name for backend in self.backends if not backend.missing]

    @property
    def failures(self) -> list[Outcome]:
        return [each for each in self.outcomes if each.status.bad]

    def groups(self) -> list[Group]:
        """Return the failures by cause, the commonest first."""
        found: dict[tuple[str, str], Group] = {}
        for each in self.failures:
            found.setdefault((each.job.backend, each.cause), Group([])).outcomes.append(each)
        return sorted(found.values(), key=lambda group: -len(group.outcomes))

    def matrix(self) -> dict[str, dict[str, Cell]]:
        """Return the outcomes by op and backend."""
        cells = {op: {name: Cell([]) for name in self.columns} for op in self.ulps}
        for each in self.outcomes:
            cells[each.job.op][each.job.backend].outcomes.append(each)
        return cells

    def counts(self) -> dict[str, int]:
        """Return how many checks ended in each way."""
        found = collections.Counter(each.status for each in self.outcomes)
        return {status.value: found[status] for status in Status}

    def shortfalls(self) -> list[str]:
        """Return the reasons why the run does not answer what was asked."""
        found = [str(backend) for backend in self.backends if backend.required and backend.missing]
        if self.interrupted:
            return [*found, "the run was interrupted"]
        if found or any(each.status.ran for each in self.outcomes):
            return found
        return ["no check was run"]

    def summary(self) -> str:
        counts = ", ".join(f"{count} {status}" for status, count in self.counts().items() if count)
        return f"{counts or 'no checks'} in {self.seconds:.0f} s"

    @property
    def exit_code(self) -> int:
        return 130 if self.interrupted else 2 if self.shortfalls() else 1 if self.failures else 0


def worst_of(cells: Iterable[Cell]) -> float | None:
    """Return the largest error in some cells."""
    return max((cell.worst for cell in cells if cell.worst is not None), default=None)


def error_text(worst: float | None, allowed: float) -> str:
    """Write an error beside its limit."""
    return "" if worst is None else f"{worst:.3g} of {allowed:g}"
