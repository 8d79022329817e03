"""A failure as Python source, and the function that such source calls."""

import dataclasses
import inspect
import sys
from collections import OrderedDict, defaultdict, deque
from typing import Any, NamedTuple

import numpy as np

from portensor.base.containers import Container
from portensor.base.trees import is_nested_dataclass

from .checks import CHECKS
from .effort import Effort
from .evidence import Case, Evidence, recorded_in
from .installation import require_assertions
from .namespaces import find_target
from .results import Job
from .spec import Call, Spec


class Origin(NamedTuple):
    """How a snippet gets a spec: an expression, the harness's names in it, and the lines that it needs."""

    expression: str
    names: tuple[str, ...] = ()
    lines: tuple[str, ...] = ()

    @classmethod
    def loaded(cls, op: str, source: str | None) -> "Origin":
        if source is None:
            return cls(f"SPECS[{op!r}]", ("SPECS",))
        return cls(f"load_specs({source!r})[{op!r}]", ("load_specs",))


def replay(
    check: str,
    spec: Spec,
    backend: str,
    call: Call | None = None,
    *,
    choices: int = 0,
    seed: int = 0,
    full: bool = False,
) -> None:
    """Run one check in this process, and raise what it raises.

    Given a ``call``, a check that draws its calls tries that one alone. ``choices`` fixes its layouts, chunks
    and directions.
    """
    require_assertions()
    with recorded_in(Evidence(only=None if call is None else Case(call, choices))):
        CHECKS[check](spec, find_target(backend), Effort(seed=seed, full=full))


def _elements(x: Any) -> str:
    if x.ndim:
        return f"[{', '.join(map(_elements, x))}]"
    return f"complex({x.real!s}, {x.imag!s})" if x.dtype.kind == "c" else str(x)


def _fields(value: Any) -> dict[str, Any]:
    """Return the keywords that make a container, a dataclass or a named tuple again."""
    if is_nested_dataclass(type(value)):
        names = [each.name for each in dataclasses.fields(value)]
        fields = {name: getattr(value, name) for name in names if hasattr(value, name)}
        return fields | getattr(value, "__dict__", {})
    if isinstance(value, Container):
        return value.fields()
    return dict(value._asdict()) if isinstance(value, tuple) and hasattr(value, "_asdict") else {}


def _needs_assembling(value: Any) -> bool:
    """Whether a dataclass's constructor might not give it back from its attributes."""
    kind = type(value)
    if not is_nested_dataclass(kind):
        return False
    own_code = hasattr(kind, "__post_init__") or not kind.__dataclass_params__.init
    return own_code or inspect.signature(kind).parameters.keys() != _fields(value).keys()


def _is_importable(value: Any) -> bool:
    """Whether a value, such as a dataclass's activation, is a function that its module holds by its name."""
    module = sys.modules.get(getattr(value, "__module__", None) or "")
    return inspect.isroutine(value) and getattr(module, getattr(value, "__name__", ""), None) is value


def imports(value: Any) -> list[str]:
    """Return the statements that import the classes and functions in `source` of a value."""
    if isinstance(value, Call):
        return imports([value.args, value.kwargs])
    if _is_importable(value):
        return [f"from {value.__module__} import {value.__name__}"]
    kind = type(value)
    if not isinstance(value, (Container, dict, list, tuple, deque)) and not is_nested_dataclass(kind):
        return []
    items: Any = _fields(value) or (() if is_nested_dataclass(kind) else value)
    lines = [] if kind.__module__ == "builtins" else [f"from {kind.__module__} import {kind.__name__}"]
    if _needs_assembling(value):
        lines.append("from portensor.base.trees import assembled")
    for item in items.values() if isinstance(items, dict) else items:
        lines += imports(item)
    return list(dict.fromkeys(lines))


def source(value: Any) -> str:
    """Return an expression for a call or one of its arguments, exactly, given ``np``, ``inf`` and ``nan``."""
    if _is_importable(value):
        return str(value.__name__)
    match value:
        case Call():
            keywords = [f"{name}={source(each)}" for name, each in value.kwargs.items()]
            return f"Call({', '.join([*map(source, value.args), *keywords])})"
        case np.ndarray() if not value.size:
            return f"np.zeros({value.shape}, {value.dtype.name!r})"
        case np.ndarray():
            return f"np.array({_elements(value)}, {value.dtype.name!r})"
        case np.dtype():
            return f"np.dtype({value.name!r})"
        case type() if issubclass(value, np.generic):
            return f"np.{np.dtype(value).name}"
        case type():
            return value.__name__
        case complex() if not isinstance(value, np.generic):
            return f"complex({value.real}, {value.imag})"
        case dict():
            items = f"{{{', '.join(f'{key!r}: {source(each)}' for key, each in value.items())}}}"
            if isinstance(value, defaultdict):
                return f"defaultdict({source(value.default_factory)}, {items})"
            return f"OrderedDict({items})" if isinstance(value, OrderedDict) else items
        case deque():
            return f"deque({source(list(value))})"
        case _ if _needs_assembling(value):
            keywords = [f"{name}={source(each)}" for name, each in _fields(value).items()]
            return f"assembled({', '.join([type(value).__name__, *keywords])})"
        case _ if fields := _fields(value):
            return f"{type(value).__name__}({', '.join(f'{name}={source(x)}' for name, x in fields.items())})"
        case list():
            return f"[{', '.join(map(source, value))}]"
        case tuple():
            return f"({', '.join(map(source, value))}{',' * (len(value) == 1)})"
    return repr(value)


def snippet(job: Job, origin: Origin, effort: Effort, case: Case | None) -> str:
    """Return a program that fails as a job did. Without a case, it goes through the check's own."""
    arguments = [repr(job.check), origin.expression, repr(job.backend)]
    names, lines = {"replay", *origin.names}, list(origin.lines)
    if case is not None:
        names.add("Call")
        lines += [line for line in imports(case.call) if line not in lines]
        lines.append(f"call = {source(case.call)}")
        arguments += ["call", f"choices={case.choices}"]
    arguments += [f"seed={effort.seed}"] * bool(effort.seed) + ["full=True"] * bool(effort.full)
    head = ["import numpy as np", "from numpy import inf, nan"] if "Call" in names else []
    head.append(f"from portensor_conformance import {', '.join(sorted(names))}")
    return "\n".join([*head, *lines, f"replay({', '.join(arguments)})"])
