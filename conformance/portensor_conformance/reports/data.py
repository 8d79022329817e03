"""Reports for programs: JSON and JUnit XML."""

import json
import math
from typing import Any
from xml.etree import ElementTree

from ..results import Outcome, Run, Status, worst_of
from .text import printable


def _number(error: float | None) -> float | str | None:
    return "inf" if error == math.inf else error  # JSON has no infinity.


def _entry(outcome: Outcome) -> dict[str, Any]:
    return {
        **outcome.job._asdict(),
        "status": outcome.status.value,
        "reason": outcome.reason,
        "cases": outcome.cases,
        "worst_error": _number(outcome.worst),
        "seconds": round(outcome.seconds, 3),
        "failure": outcome.failure and outcome.failure._asdict(),
    }


def as_json(run: Run) -> str:
    """Return a run as JSON."""
    report = {
        "exit_code": run.exit_code,
        "counts": run.counts(),
        "shortfalls": run.shortfalls(),
        "seconds": round(run.seconds, 1),
        "settings": run.settings,
        "environment": run.environment,
        "backends": [backend._asdict() for backend in run.backends],
        "ops": {
            op: {"worst_error": _number(worst_of(row.values())), "allowed_error": run.ulps[op]}
            for op, row in run.matrix().items()
        },
        "causes": [
            {
                "backend": group.outcomes[0].job.backend,
                "cause": group.outcomes[0].cause,
                "failures": [{"op": each.job.op, "check": each.job.check} for each in group.outcomes],
            }
            for group in run.groups()
        ],
        "results": [_entry(outcome) for outcome in run.outcomes],
    }
    return json.dumps(report, indent=1, allow_nan=False) + "\n"


def _add(
    parent: ElementTree.Element, tag: str, text: str = "", /, **attributes: object
) -> ElementTree.Element:
    element = ElementTree.SubElement(parent, tag, {name: printable(str(x)) for name, x in attributes.items()})
    element.text = printable(text)
    return element


def as_junit(run: Run) -> str:
    """Return a run as JUnit XML, with a suite for each backend. What neither passed nor failed is skipped."""
    root = ElementTree.Element("testsuites", name="portensor-conformance", time=f"{run.seconds:.3f}")
    for backend in run.backends:
        suite = _add(root, "testsuite", name=backend.name)
        properties = _add(suite, "properties")
        facts = {"version": backend.version, "gpu": backend.gpu, **run.environment, **run.settings}
        for name, value in facts.items():
            if value != "":
                _add(properties, "property", name=name, value=value)
        if backend.missing:
            case = _add(suite, "testcase", classname=backend.name, name="available")
            _add(case, "skipped", message=backend.missing)
        for outcome in run.outcomes:
            op, name, check = outcome.job
            if name == backend.name:
                case = _add(
                    suite, "testcase", classname=f"{name}.{op}", name=check, time=f"{outcome.seconds:.3f}"
                )
                if outcome.status.bad:
                    _add(case, "failure", outcome.details(), message=outcome.headline, type=outcome.cause)
                elif outcome.status is not Status.PASSED:
                    _add(case, "skipped", message=f"{outcome.status}: {outcome.reason}")
    if shortfalls := run.shortfalls():
        suite = _add(root, "testsuite", name="run")
        _add(
            _add(suite, "testcase", classname="run", name="complete"), "error", message="; ".join(shortfalls)
        )
    totals = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}
    for element in (root, *root):
        element.attrib.update({name: str(len(element.findall(f".//{tag}"))) for name, tag in totals.items()})
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="utf-8", xml_declaration=True).decode() + "\n"  # type: ignore[no-any-return]
