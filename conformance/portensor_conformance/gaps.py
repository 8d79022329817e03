"""Known gaps: the checks that a backend is expected to fail, and why."""

import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from .checks import CHECKS
from .namespaces import canonical
from .results import Failure, Job
from .selection import matching
from .targets import STANDARD

SHIPPED = Path(__file__).with_name("gaps.toml")
_BY_DTYPE = ("values", "out", "edges")


class Gap(NamedTuple):
    """One ``[[gap]]`` of a file. If it names ops, each of its checks must fail for each of them.

    One that names none is a fault of the library wherever it shows, and excuses each case that meets it.
    """

    backend: str
    ops: list[str]
    checks: list[str]
    reason: str
    #: A regular expression that the error or its cause must contain. Any other failure is a real one.
    error: str = ""
    #: The dtypes that it is confined to, if any. The check must pass in the others.
    dtypes: tuple[str, ...] = ()

    @property
    def anywhere(self) -> bool:
        return not self.ops

    def covers(self, job: Job) -> bool:
        named = job.op in self.ops and job.check in self.checks
        return job.backend == self.backend and (named or self.anywhere)

    def explains(self, failure: Failure) -> bool:
        return any(re.search(self.error, text) for text in (failure.error, failure.cause))


def _gap(entry: Any, ops: list[str]) -> Gap:
    if not isinstance(entry, dict):
        raise ValueError("it is not a table")
    for key, value in entry.items():
        if key not in Gap._fields:
            raise ValueError(f"{key} is none of {', '.join(Gap._fields)}")
        if key in ("ops", "checks", "dtypes"):
            if not isinstance(value, list) or not value or not all(isinstance(x, str) for x in value):
                raise ValueError(f"{key} must be a list of names, got {value!r}")
        elif not isinstance(value, str):
            raise ValueError(f"{key} must be a string, got {value!r}")
    anywhere = "error" in entry and not entry.keys() & {"ops", "checks", "dtypes"}
    for key in ("backend", "error", "reason") if anywhere else ("backend", "ops", "checks", "reason"):
        if not str(entry.get(key, "")).strip():
            raise ValueError(f"it has no {key}")
    if "dtypes" in entry and not set(entry["checks"]) <= set(_BY_DTYPE):
        raise ValueError(f"dtypes can narrow only these checks: {', '.join(_BY_DTYPE)}")
    return Gap(
        canonical(entry["backend"]),
        [] if anywhere else matching("op", entry["ops"], ops),
        [] if anywhere else matching("check", entry["checks"], CHECKS),
        entry["reason"].strip(),
        re.compile(entry.get("error", "")).pattern,
        tuple(matching("dtype", entry["dtypes"], (*STANDARD, "float16"))) if "dtypes" in entry else (),
    )


def load_gaps(path: Path, ops: Iterable[str]) -> list[Gap]:
    """Read a TOML file of gaps in these ops."""
    try:
        tables = tomllib.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise ValueError(f"the gaps in {path} cannot be read: {error}") from None
    entries, gaps, ops = tables.pop("gap", []), [], list(ops)
    if tables or not isinstance(entries, list):
        raise ValueError(f"{path} must hold only [[gap]] tables")
    for number, entry in enumerate(entries, 1):
        try:
            gaps.append(_gap(entry, ops))
        except (ValueError, re.error) as error:
            raise ValueError(f"gap {number} in {path}: {error}") from None
    return gaps
