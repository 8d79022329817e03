"""Writes in place under ``grad``. Each gives a tracer a new value, and leaves the old one to the tape."""

from typing import Any

from ..backends import Proxy
from ..backends.dtypes import KIND, RANK
from .errors import into_plain_array
from .rules import RULES
from .tape import plain_key
from .tracer import GradTracer, Opened


def _check_target(trace: Any, target: Any) -> None:
    if not trace.owns(target):
        raise into_plain_array()


def _write(trace: Any, target: GradTracer, new: GradTracer) -> None:
    if target.window is None:
        target.become(new)
    else:
        set_item(trace, *target.window, new)


def overwrite(trace: Any, target: Any, new: Any) -> Any:
    """Give ``target`` the values of ``new``, as an augmented assignment or an ``out`` does, and return it."""
    _check_target(trace, target)
    new = new if trace.owns(new) else trace.constant(new)
    if not trace.owns(new):  # The trace has ended.
        return new
    if new.shape != target.shape:
        raise ValueError(
            f"a result of shape {tuple(new.shape)} does not fit an array of shape {tuple(target.shape)}"
        )
    if new.dtype_name != target.dtype_name:
        if RANK[KIND[new.dtype_name]] > RANK[KIND[target.dtype_name]]:
            raise TypeError(f"a {new.dtype_name} result cannot be written into a {target.dtype_name} array")
        new = trace.xp.astype(new, target.dtype)
    if not new.shape and new.immutable:
        new = trace.xp.asarray(new)  # NumPy gave a scalar
    _write(trace, target, new)
    return target


def set_item(trace: Any, target: Any, key: Any, value: Any) -> None:
    """Carry out ``target[key] = value``."""
    _check_target(trace, target)
    private, args = target.private and plain_key(target.value, key), (target, key, value)
    if private and target.window is None and trace.open and not isinstance(value, (list, tuple)):
        rest = Opened(trace, (key, value), {})
        if not trace.mixed and not any(isinstance(x, Proxy) for x in rest.others) and target.private:
            _in_place(trace, target, args, rest)
            return
    new = trace.xp.with_item(*args)
    if not trace.owns(new):
        target.value = new
        return
    _write(trace, target, new)
    target.private = target.window is None and not trace.mixed and target.home.writable


def _in_place(trace: Any, target: GradTracer, args: tuple[Any, ...], rest: Opened) -> None:
    """Write to a value that nothing else has seen, so that filling an array takes linear time."""
    result = target.value
    result[rest.args[0]] = rest.args[1]
    rule = RULES["with_item"]
    given = dict(zip(rule.parameters, args, strict=True))
    operands = [name for name in rule.pulls if trace.owns(given[name]) and given[name].node is not None]
    if operands:
        host = trace.backend.xp.with_item
        target.become(trace.recorded("with_item", host, args, {}, result, rule, given, operands))
    else:
        target.become(target)
    target.private = True
