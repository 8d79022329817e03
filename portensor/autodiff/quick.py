"""The commonest calls under ``grad``: on plain arrays, with plain options.

On tiny arrays, matching a call to its rule takes longer than the call. Here that is done once for each form
of call, and gives a generated function that builds the pull.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..backends import array_namespace
from ..backends.dtypes import SCALAR_KINDS
from ..fusion.settings import DEFAULT, LARGE_TRACED, SETTINGS
from .rules import RULES, Rule
from .tape import Layout, Node
from .tracer import GradTracer

_OPTIONS = frozenset((*SCALAR_KINDS, slice, str, type(None), type(...)))
_INEXACT = frozenset(("float16", "bfloat16", "float32", "float64", "complex64", "complex128"))
# These may return their operand, or write over a cotangent.
_NEED_CARE = ("asarray", "astype", "with_item")


class _Form(NamedTuple):
    rule: Rule
    #: The differentiated parameters.
    operands: list[str]
    #: Takes the result and the call's values. Gives the pull.
    link: Callable[..., Any]


_forms: dict[tuple[Any, ...], _Form | None] = {}


def _form(name: str, roles: Sequence[bool | None], keywords: Sequence[str]) -> _Form | None:
    """Match a form of call to its rule. A role is True if differentiated, and None for an option."""
    rule = RULES.get(name)
    if rule is None or name in _NEED_CARE or "arrays" in rule.pulls or len(roles) > len(rule.parameters):
        return None
    given = dict(zip(rule.parameters, roles, strict=False))
    operands = [parameter for parameter, role in given.items() if role]
    rest = rule.parameters[len(roles) :]
    if (
        not operands
        or any(rule.pulls.get(parameter) is None for parameter in operands)
        or any(role is None and parameter in rule.pulls for parameter, role in given.items())
        or any(keyword not in rest or keyword in rule.pulls for keyword in keywords)
    ):
        return None
    scope: dict[str, Any] = {"_namespace": array_namespace}
    shapes, parts = [], []
    for operand in operands:
        pull = rule.pulls[operand]
        assert pull is not None
        if "origin" in pull.wants or ("shapes" in pull.wants and len(rule.pulls) > 1):
            return None
        known = {each: each for each in ("y", *given, *keywords)}
        known |= {"shape": f"_{operand}_shape", "shapes": f"{{{operand!r}: _{operand}_shape}}"}
        passed = ["g=g", *["xp=_namespace(g)"] * pull.takes_namespace]
        passed += [f"{want}={known[want]}" for want in pull.wants if want in known]
        scope[f"_{operand}_pull"] = pull.function
        shapes.append(f"    _{operand}_shape = tuple({operand}.shape)\n")
        parts.append(f"_{operand}_pull({', '.join(passed)}), ")
    head = f"def link(y, {', '.join([*given, *keywords])}):\n"
    exec(f"{head}{''.join(shapes)}    return lambda g: ({''.join(parts)})", scope)
    return _Form(rule, operands, scope["link"])


def _is_option(x: Any) -> bool:
    return _OPTIONS.issuperset(map(type, x)) if type(x) is tuple else type(x) in _OPTIONS


def call(trace: Any, name: str, host: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Carry out and record a call, or return None if it is not of the common kind."""
    values: list[Any] = []
    roles: list[bool | None] = []
    parents: list[Node] = []
    size = 0
    for x in args:
        if type(x) is GradTracer:
            if x.owner is not trace or x.borrowed or x.private or (x.writes and x.seen != x.writes[0]):
                return None
            values.append(x.value)
            size += math.prod(x.shape)
            roles.append(x.node is not None)
            if x.node is not None:
                parents.append(x.node)
        elif type(x) in SCALAR_KINDS or _is_option(x):
            values.append(x)
            roles.append(False if type(x) in SCALAR_KINDS else None)
        else:
            return None
    key = (name, *roles, *kwargs)
    form = _forms[key] if key in _forms else _forms.setdefault(key, _form(name, roles, [*kwargs]))
    if form is None or (kwargs and not all(map(_is_option, kwargs.values()))):
        return None
    result, rule = host(*values, **kwargs), form.rule
    usual = trace.backend.names.get(getattr(result, "dtype", None)) in _INEXACT
    if usual and rule.fuses:
        usual = size + math.prod(result.shape) < LARGE_TRACED and SETTINGS.get() is DEFAULT
    if usual:
        y = GradTracer(trace, result)
        pull = form.link(result, *values, **kwargs)
        y.node = Node(Layout(y.shape, y.dtype_name), parents, pull)
    else:
        given = dict(zip(rule.parameters, args, strict=False), **kwargs)
        y = trace.recorded(name, host, args, kwargs, result, rule, given, form.operands)
    if rule.views:
        trace.note_sharing(name, args, kwargs, y)
    return y
