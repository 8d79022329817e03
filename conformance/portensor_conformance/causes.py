"""Why a check failed: the library's function that raised, its frames, and a key that like failures share."""

import ast
import contextlib
import inspect
import linecache
import re
import textwrap
import traceback
from collections.abc import Iterator
from types import FrameType, TracebackType
from typing import Any, NamedTuple

import array_api_strict
import pytest

from .targets import STANDARD, Target

#: The parts of a message that change from one case to the next: shapes, values and dtypes.
_DETAIL = re.compile(
    "|".join(
        [
            r"(?<!\w)\([^()A-Za-z]*\)",
            r"\[(?:[^][]|\[[^][]*\])*\]",
            r"(?<![\w.])-?(?:\d(?:[\w.+-]*\w)?|inf\b|nan\b|True\b|False\b)",
            rf"\b(?:float16|{'|'.join(STANDARD)})\b",
        ]
    )
)
#: The prefix of the names of an array's methods.
_ARRAY = "array."
_OURS = ("portensor", "portensor_conformance")


class Cause(NamedTuple):
    """Where a failure came from."""

    #: One line, which is the same for failures that one fix would cure.
    summary: str
    #: The library's function that raised or is missing, as its namespace spells it.
    function: str = ""
    #: The frames of the call into the library and of the ``raise``, as a traceback shows them.
    frames: str = ""


def message_of(error: BaseException) -> str:
    """Return an error's type and text."""
    return f"{type(error).__name__}: {str(error).strip()}".removesuffix(": ")


def is_verdict(error: BaseException) -> bool:
    """Whether an error is of the kinds that checks raise about a wrong result."""
    return isinstance(error, (AssertionError, pytest.fail.Exception))


def cause_of(error: BaseException, op: str, target: Target) -> Cause:
    """Trace an error back to the target's library, or else to the line that raised it."""
    for each in _chain(error):
        if cause := _in_library(each, target):
            return cause
    gist = _gist(error)
    if is_verdict(error) or not (entries := _entries(error)):
        # Two ops that give wrong values need not do so for one reason.
        return Cause(f"{op}: {gist.partition(': ')[2] or gist}")
    frame = entries[-1].tb_frame
    return Cause(f"{_module(frame)}.{frame.f_code.co_name} raised {gist}", frames=_shown(entries[-1:]))


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error and those that it reports on. ``pytest.raises`` fails with the wrong one as context."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or (error.__context__ if is_verdict(error) else None)


def _entries(error: BaseException) -> list[TracebackType]:
    entries, entry = [], error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    return entries


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _gist(error: BaseException) -> str:
    """Return the first line of an error, without its details and the names that ops put in front."""
    text = re.sub(r"^(\w+: )(?:\w+: )+", r"\1", message_of(error)[:1000])
    return textwrap.shorten(_DETAIL.sub("_", text).partition("\n")[0], 140, placeholder=" ...")


def _in_library(error: BaseException, target: Target) -> Cause | None:
    entries, scopes = _entries(error), _scopes(target)
    if not entries:
        return None
    if isinstance(error, AttributeError) and error.name:
        for prefix, scope in scopes.items():
            if error.obj is scope or type(error.obj) is scope:
                function = prefix + error.name
                callers = [each for each in entries if each.tb_frame.f_code.co_name != "__getattr__"]
                return Cause(f"{function} is missing", function, _shown(callers[-1:]))
    packages = {target.name.partition(".")[0], scopes[_ARRAY].__module__.partition(".")[0]}
    owners = [_module(each.tb_frame).partition(".")[0] for each in entries]
    # An error of ours may pass through the library, as it does when one of its transforms calls an op.
    ours = max((place for place, owner in enumerate(owners) if owner in _OURS), default=-1)
    members = dict(_members(scopes))
    codes = {getattr(member, "__code__", None) for member in members.values()}  # It may inherit some.
    inside = [
        place
        for place in range(ours + 1, len(entries))
        if owners[place] in packages or entries[place].tb_frame.f_code in codes
    ]
    if inside:
        first, last = inside[0], inside[-1]
        function = _name_of(entries[first].tb_frame, members)
        shown = [entries[place] for place in sorted({max(first - 1, 0), first, last})]
    elif name := _called(entries[-1]):
        # A compiled function has no frame, and nor has one that refuses its arguments' names or number.
        function = next((each for each in members if each.endswith(f".{name}")), "")
        shown = entries[-1:]
    else:
        return None
    if not function or (is_verdict(error) and _module(entries[-1].tb_frame).startswith("numpy.testing")):
        return None
    return Cause(f"{function} raised {_gist(error)}", function, _shown(shown))


def _scopes(target: Target) -> dict[str, Any]:
    """Return what holds the library's functions, by the prefix of their names."""
    xp = target.namespace()
    scopes = {f"{target.name}.": xp}
    scopes |= {f"{target.name}.{name}.": getattr(xp, name) for name in ("linalg", "fft") if hasattr(xp, name)}
    return scopes | {_ARRAY: target.array_type()}


def _members(scopes: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for prefix, scope in scopes.items():
        for name in dict.fromkeys([*array_api_strict.__all__, *dir(scope)]):
            # Any other attribute that is made on demand may import something, or warn.
            lookup = getattr if name in array_api_strict.__all__ else inspect.getattr_static
            member = lookup(scope, name, None)
            member = member.fget if isinstance(member, property) else member
            if callable(member):
                yield prefix + name, member


def _name_of(frame: FrameType, members: dict[str, Any]) -> str:
    """Find the public function that a frame runs.

    Functions that a factory or a decorator made share their code, and differ in closures or defaults.
    """
    code, variables = frame.f_code, frame.f_locals

    def likeness(name: str) -> tuple[int, bool, bool]:
        function = members[name]
        parameters = code.co_varnames[: code.co_argcount]
        bound = dict(zip(reversed(parameters), reversed(function.__defaults__ or ()), strict=False))
        bound |= function.__kwdefaults__ or {}
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The cell is empty.
                bound[variable] = cell.cell_contents
        same = sum(variable in variables and variables[variable] is x for variable, x in bound.items())
        standard = name.rpartition(".")[2] in array_api_strict.__all__
        return same, standard, name.endswith(f".{getattr(function, '__name__', '')}")

    names = [name for name, member in members.items() if getattr(member, "__code__", None) is code]
    return max(names, key=likeness, default=f"{_module(frame)}.{code.co_qualname}")


def _called(entry: TracebackType) -> str:
    """Return ``f`` if a frame stopped in a call such as ``xp.f(x)``."""
    code = entry.tb_frame.f_code
    line, last_line, column, last_column = list(code.co_positions())[entry.tb_lasti // 2]
    if line is None or last_line is None:
        return ""
    lines = [linecache.getline(code.co_filename, number).encode() for number in range(line, last_line + 1)]
    lines[-1] = lines[-1][:last_column]
    with contextlib.suppress(SyntaxError):
        match ast.parse(b"".join(lines)[column:], mode="eval").body:
            case ast.Call(func=ast.Attribute(value=owner, attr=name)):
                if re.search(r"\b(xp|source|linalg|fft)$", ast.unparse(owner)):
                    return name
    return ""


def _shown(entries: list[TracebackType]) -> str:
    summary = traceback.StackSummary.extract((each.tb_frame, each.tb_lineno) for each in entries)
    return inspect.cleandoc("\n" + "".join(summary.format()))
