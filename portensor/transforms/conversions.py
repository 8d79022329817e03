"""Finds the names from whose values code may take a Python number or a truth, which no trace would see."""

import dis
import functools
import itertools
import types
from collections.abc import Iterable
from typing import Any, NamedTuple

# Calls whose results are Python's own numbers, and attributes that tell nothing of an array's values.
_CONVERTERS = frozenset("bool complex float int item math range round tolist".split())
_METADATA = frozenset("device dtype ndim shape size".split())
_TESTS = ("_IF_FALSE", "_IF_TRUE", "_IF_FALSE_OR_POP", "_IF_TRUE_OR_POP")
_SCOPES = ("FAST", "DEREF", "GLOBAL", "NAME", "ATTR", "METHOD")


class Flows(NamedTuple):
    """How values move between the names in one function."""

    #: The names in the expressions that are converted or tested.
    converted: frozenset[str]
    #: The names in each call, and by each name that is assigned or returned under, those in its values.
    calls: tuple[tuple[frozenset[str], frozenset[str]], ...]
    sources: tuple[tuple[str, frozenset[str]], ...]
    name: str
    parameters: frozenset[str]


def _span(instruction: dis.Instruction) -> Any:
    line, last, column, end = instruction.positions or (0, 0, 0, 0)
    return (line or 0, column or 0), (last or 0, end or 0)


def _names(instruction: dis.Instruction, action: str) -> list[str]:
    if action not in instruction.opname or not any(each in instruction.opname for each in _SCOPES):
        return []
    given = instruction.argval if type(instruction.argval) is tuple else (instruction.argval,)
    return [name for name in given if isinstance(name, str)]


@functools.lru_cache(maxsize=1024)
def flows_of(code: types.CodeType) -> tuple[Flows, ...]:
    """Read a function's instructions, and those of the functions that it defines."""
    steps = list(dis.get_instructions(code))
    loads: dict[int, list[tuple[Any, str]]] = {}
    for before, step, after in zip([steps[0], *steps], steps, [*steps[1:], steps[-1]], strict=False):
        if after.argval not in tuple(_METADATA) and before.argval != "len":
            loads.setdefault(_span(step)[0][0], []).extend((_span(step), x) for x in _names(step, "LOAD"))

    def within(step: dis.Instruction) -> frozenset[str]:
        """Return the names in the expression that an instruction ends."""
        start, stop = _span(step)
        near = [each for line in range(start[0], stop[0] + 1) for each in loads.get(line, ())]
        return frozenset([name for (low, high), name in near if start <= low and high <= stop]) - _METADATA

    converted, calls, sources, over = set[str](), [], [], frozenset[str]()
    for place, (before, step) in enumerate(itertools.pairwise(steps)):
        if step.opname.endswith(_TESTS) and before.opname not in ("IS_OP", "CONTAINS_OP"):
            converted |= within(before)
        elif step.opname.startswith("CALL"):
            (start, _), names = _span(step), within(step)
            calls.append(
                (frozenset([x for (low, _), x in loads.get(start[0], ()) if low == start]) & names, names)
            )
        elif step.opname == "RETURN_VALUE":
            sources.append((code.co_name, within(before)))
        elif step.opname == "GET_ITER":
            over = within(before)
            # Python 3.11 hands it to a comprehension, which is a function of its own.
            sources.append((f"line {_span(step)[0][0]}", over))
        elif step.opname == "FOR_ITER":  # A loop's one variable comes from what it goes over.
            over = frozenset([f"line {code.co_firstlineno}"]) if before.argval == ".0" else over
            sources += [(name, over) for name in _names(steps[place + 2], "STORE")]
        elif before.opname != "FOR_ITER" and not before.opname.startswith(("STORE", "UNPACK")):
            sources += [(name, within(before)) for name in _names(step, "STORE")]
    parameters = frozenset(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]) - {"self"}
    own = Flows(frozenset(converted), tuple(calls), tuple(sources), code.co_name, parameters)
    return own, *[each for x in code.co_consts if isinstance(x, types.CodeType) for each in flows_of(x)]


def converted_names(codes: Iterable[types.CodeType]) -> set[str]:
    """Return the names whose values may reach a conversion or a test, in any of some functions."""
    flows = [each for code in codes for each in flows_of(code)]
    found, converters, count = {name for each in flows for name in each.converted}, set(_CONVERTERS), -1
    while count < len(found) + len(converters):
        count = len(found) + len(converters)
        for each in flows:
            found.update(*[names - converters for callee, names in each.calls if callee & converters])
            found.update(*[names for name, names in each.sources if name in found])
            if each.parameters & found:
                converters.add(each.name)
    return found
