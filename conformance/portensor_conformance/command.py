"""The command line."""

import argparse
import os
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from .applicability import why_inapplicable
from .checks import CHECKS
from .effort import Effort
from .gaps import SHIPPED, load_gaps
from .installation import require_assertions
from .namespaces import BUILT_IN
from .reports import FORMATS, terminal
from .runner import Plan, execute
from .selection import load_specs, matching
from .workers import Pool

_EXIT_CODES = """exit status: 0 if all that ran passed or is a known gap; 1 if a check failed or a known gap
passed; 2 if an argument is wrong, a backend that was asked for is missing, or nothing ran;
130 if interrupted"""


def _at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, got {text}")
        return int(text)

    return integer


def _report(text: str) -> Path:
    path = Path(text)
    if path.suffix.lower() not in FORMATS:
        raise argparse.ArgumentTypeError(f"{text} must end in one of {', '.join(FORMATS)}")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"the folder {path.parent} does not exist")
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"{text} cannot be written")
    return path


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="portensor-conformance",
        description="Check ops against their specs on array API backends.",
        epilog=_EXIT_CODES,
    )
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

    def several(option: str, metavar: str, text: str, kind: Callable[[str], object] = str) -> None:
        parser.add_argument(
            option, action="append", default=[], type=kind, metavar=metavar, help=f"{text}; repeatable"
        )

    def number(option: str, least: int, default: int, text: str) -> None:
        parser.add_argument(
            option, type=_at_least(least), default=default, metavar="N", help=f"{text} (default: {default})"
        )

    several(
        "--backend", "NAME", f"{', '.join(BUILT_IN)}, or a namespace's import path (default: all installed)"
    )
    several("--op", "PATTERN", "an op's name, or a pattern such as 'conv*' (default: all)")
    several("--check", "PATTERN", f"any of {', '.join(CHECKS)} (default: all)")
    number("--examples", 1, Effort().examples, "examples for each property; slow backends get a share")
    number("--seed", 0, 0, "draws the examples, and the sample of slow checks")
    parser.add_argument("--full", action="store_true", help="run every check in every way, not a sample")
    parser.add_argument("--list", action="store_true", help="list the ops and their checks, and run nothing")
    several("--report", "FILE", "write a .json, .html or .xml (JUnit) report", _report)
    parser.add_argument("--gaps", type=Path, metavar="FILE", help="known gaps, in place of those shipped")
    parser.add_argument(
        "--specs", metavar="MODULE", help="check the SPECS of this module or .py file instead"
    )
    number("--jobs", 0, min(cores, 8), "worker processes; 0 runs the checks in this one")
    number("--timeout", 1, 600, "seconds before a worker's check counts as hung")
    return parser


def _plan(options: argparse.Namespace) -> Plan:
    require_assertions()
    specs = load_specs(options.specs)
    gaps = options.gaps or (None if options.specs else SHIPPED)
    survey = not (options.op or options.backend or options.specs)
    return Plan(
        options.specs,
        matching("op", options.op, specs),
        options.backend,
        matching("check", options.check, CHECKS),
        # A check that is asked for by name does not wait for its turn.
        Effort(options.examples, options.seed, options.full or bool(options.check), survey),
        load_gaps(gaps, specs) if gaps else [],
    )


def _listing(plan: Plan) -> str:
    """Return a line for each op: its name, and the checks that apply to it on some backend."""
    specs, width = load_specs(plan.source), max(map(len, plan.ops))
    checks = {op: [each for each in plan.checks if not why_inapplicable(each, specs[op])] for op in plan.ops}
    return "\n".join(f"{op:{width}}  {' '.join(names)}".rstrip() for op, names in checks.items())


def run(arguments: Sequence[str]) -> int:
    """Run the command, and return its exit status."""
    parser = _parser()
    options = parser.parse_args(arguments)
    if os.getcwd() not in sys.path:  # so that the script finds the modules that python -m finds
        sys.path.append(os.getcwd())
    try:
        plan = _plan(options)
    except ValueError as error:
        parser.error(str(error))
    if options.list:
        print(_listing(plan))
        return 0
    # A run that is told to end, as by a CI job's time limit, still reports what it has.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with terminal.progress() as advance:
            result = execute(plan, Pool(options.jobs, options.timeout), advance)
    finally:
        signal.signal(signal.SIGTERM, before)
    for path in options.report:
        path.write_text(FORMATS[path.suffix.lower()](result), encoding="utf-8")
    terminal.show(result)
    return result.exit_code
