"""Writes in a functional scope: assignment, augmented assignment, ``out``, and the libraries' own."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..backends.layout import axis_order
from ..base.dtypes import KIND, RANK, SCALAR_KINDS
from ..base.slicing import is_basic, items_of
from ..ir.errors import into_captured, into_plain_array, lost
from ..ir.trace import layers
from ..primitives.elementwise import STRAIGHT_THROUGH
from .aliasing import alias_of, region_in_root, replace_value, root_of
from .array import TracedArray, apply
from .calls import decomposed, is_transformed, replaced, standard_forms
from .decompositions.indexing import with_item
from .decompositions.numpy import numpy_rule
from .decompositions.torch_functions import TORCH_FUNCTIONS, name_of, torch_function, updates_statistics
from .namespace import namespace_for
from .promotion import as_array, cast
from .scope import Invocation, traced_in
from .views import in_order, strides_in_memory

_OPERATORS = {"__iadd__": "add_", "__isub__": "sub_", "__imul__": "mul_", "__itruediv__": "div_"}
# These assign their second argument to their first.
_ASSIGNERS = frozenset((".copy_", ".fill", ".fill_", "copy_", "copyto", "fill_"))


def _pure(scope: Any, x: Any) -> Any:
    read = scope.reader()
    return replaced(x, lambda each: TracedArray(read(each)))


def _commit(scope: Any, target: TracedArray, change: Callable[[Any, bool], Any], private: bool) -> None:
    """Give the root of ``target`` the value ``change(root, donate)``."""
    root = root_of(target)
    alias = alias_of(root)
    if target is not root:
        target.backend.check_out(target.alias.blank)
    donate = alias.private and alias.window is None
    old = TracedArray(root.scope.read(root))
    if scope.is_direct() and not (target is not root and target.alias.stopped):
        new = change(old, donate)
    else:  # The write changes the values, and the derivative knows nothing of it.
        xp, private = namespace_for(old.backend), False
        changed = xp.stop_gradient(change(xp.stop_gradient(old), False))
        new = apply(STRAIGHT_THROUGH, (old, changed), old.dtype_name)
    root.scope.before_write(root, new.value)
    replace_value(root, new.value, private and new.backend.writable)
    if alias.window is not None:
        set_item(scope, *alias.window, root)
        alias.seen = alias.family[0]


def _is_functional(x: Any) -> bool:
    return isinstance(x, TracedArray) and getattr(x.scope, "owns_new_arrays", False)


def _outside(scope: Any) -> Exception:
    return into_captured() if scope.recording is scope else into_plain_array()


def _assign_outside(scope: Any, target: Any, value: TracedArray) -> None:
    """Write into an array that no functional scope follows."""
    if is_transformed([value.value]):
        raise _outside(scope)
    target[...] = scope.adopt(value.value) if isinstance(target, TracedArray) else value.exported(lambda x: x)


def overwrite(scope: Any, target: Any, new: Any) -> Any:
    """Give ``target`` the values of ``new``, as an augmented assignment or an ``out`` does, and return it."""
    new = _pure(scope, np.asarray(new) if isinstance(new, np.generic) else new)
    if not _is_functional(target):
        _assign_outside(scope, target, new)
        return target
    if new.shape != target.shape:
        raise ValueError(
            f"a result of shape {tuple(new.shape)} does not fit an array of shape {tuple(target.shape)}"
        )
    if RANK[KIND[new.dtype_name]] > RANK[KIND[target.dtype_name]]:
        raise TypeError(f"a {new.dtype_name} result cannot be written into a {target.dtype_name} array")
    new = cast(new, target.dtype_name)
    if target.scope is target.scope.recording:
        target.scope.store(target, new.value)
    elif root_of(target) is target:
        if target.ndim > 1 and target.backend.writable:
            strides = alias_of(target).strides or strides_in_memory(target.value)
            new = in_order(new, axis_order(target.shape, strides))
        _commit(scope, target, lambda old, donate: new, False)
    elif 0 not in target.shape:
        region = region_in_root(target)
        _commit(scope, target, lambda old, donate: region.write(old, new, donate), True)
        if target.alias.stopped and scope.is_direct():  # A detached view has a history of its own.
            target.value, target.alias.seen = new.value, target.alias.family[0]
    return target


def apply_into(scope: Any, out: Any, function: Callable[..., Any], operands: Sequence[Any]) -> None:
    """Carry out an op that was given an ``out``."""
    if not isinstance(out, TracedArray):
        raise TypeError(f"out must be made inside the function under {scope.name}; use the returned array")
    result = scope.apply(function, operands)
    if (result.shape, result.dtype_name) != (out.shape, out.dtype_name):
        kind = ValueError if result.shape != out.shape else TypeError
        found, given = (f"{x.dtype_name}{list(x.shape)}" for x in (result, out))
        raise kind(f"out is {given}, but the result is {found}")
    overwrite(scope, out, result)


def set_item(scope: Any, target: TracedArray, key: Any, value: Any) -> None:
    """Carry out ``target[key] = value``."""
    target.scalar = False  # Code that cannot tell it from an array, such as array-api-extra's, assigns to it.
    key, value = _pure(scope, (key, value))
    items = items_of(key)
    if root_of(target) is target:
        _commit(scope, target, lambda old, donate: with_item(None, old, key, value, donate), True)
    elif is_basic(items) and not target.alias.stopped and target.backend.assigns_any_view:
        region = region_in_root(target, items if any(item is ... for item in items) else (*items, ...))
        if 0 not in region.shape:
            given = value if type(value) in SCALAR_KINDS else as_array(value, TracedArray(target.value))
            _commit(scope, target, lambda old, donate: region.write(old, given, donate), True)
    else:
        overwrite(scope, target, with_item(None, _pure(scope, target), key, value))


def _into_out(scope: Any, call: Invocation, out: Any) -> Any:
    kwargs = {name: x for name, x in call.kwargs.items() if name not in ("out", "where", "casting")}
    result = scope.call(call._replace(kwargs=kwargs))
    xp = result.__array_namespace__()
    result = result if result.shape == out.shape else xp.broadcast_to(result, tuple(out.shape))
    if call.kwargs.get("casting") == "unsafe":
        result = xp.astype(result, out.dtype)
    if (where := call.kwargs.get("where", True)) is not True:
        result = xp.where(where, result, out)
    return overwrite(scope, out, result)


def _layer_write(scope: Any, call: Invocation, name: str) -> Any:
    """Carry out a call of one of torch's layers that returns or writes an operand, or else give None."""
    if (entry := TORCH_FUNCTIONS.get(name.removesuffix("_"))) is None or not call.args:
        return None
    given, values = entry.arguments(call), [x.value for x in traced_in((*call.args, *call.kwargs.values()))]
    if not is_transformed(values):
        return None
    if "dropout" in name:
        return None if given["training"] and given["p"] else call.args[0]
    if name != entry.name:
        host = torch_function(entry.name) or (lambda x, *args: getattr(x, entry.name[1:])(*args))
        return overwrite(scope, call.args[0], scope.call(call._replace(name=call.name[:-1], host=host)))
    if given.get("inplace"):
        pure = call._replace(args=(), kwargs=given | {"inplace": False})
        return overwrite(scope, call.args[0], scope.call(pure))
    if updates_statistics(given) and any(each.trace.differentiates for x in values for each in layers(x)):
        # torch updates the statistics, in a call that has no derivative.
        scope.call(call._replace(args=(), kwargs=replaced(given, lambda x: x.detach())))
        return scope.call(call._replace(args=(), kwargs=given | {"running_mean": None, "running_var": None}))
    return None


def as_write(scope: Any, call: Invocation) -> tuple[Any] | None:
    """Carry out a library's own write that involves a trace. Give its result in a tuple, or else None."""
    if (layer := name_of(call)) and (result := _layer_write(scope, call, layer)) is not None:
        return (result,)
    name, args = _OPERATORS.get(call.name, call.name), call.args
    out = call.kwargs.get("out")
    out = out[0] if isinstance(out, tuple) and len(out) == 1 else out
    in_place = name.endswith("_") and not name.endswith("__")
    if name == "__setitem__":
        if is_transformed([x.value for x in traced_in(args)]):
            raise _outside(scope)
        return None
    if "out" in call.kwargs and out is None:
        return (scope.call(call._replace(kwargs={k: x for k, x in call.kwargs.items() if k != "out"})),)
    rule = numpy_rule(call, writes=True)
    traced = rule is not None and is_transformed([x.value for x in traced_in((*args, *call.kwargs.values()))])
    if traced and rule is not None and (new := decomposed(call, rule, scope.reader())) is not None:
        overwrite(scope, args[0], new)
        return (None,)
    if out is None and not args:
        return None
    if out is None and not in_place and (name not in _ASSIGNERS or getattr(args[0], "scalar", False)):
        return None
    if not is_transformed([x.value for x in traced_in((*args, *call.kwargs.values()))]):
        return None
    if out is not None:
        if not _is_functional(out):
            raise _outside(scope)
        if "where" in call.kwargs and not isinstance(call.host, np.ufunc):
            raise lost(f"{name} with where and out")
        return (_into_out(scope, call, out),)
    if not _is_functional(args[0]):
        raise _outside(scope)
    if (name in _ASSIGNERS and len(args) == 2 and not call.kwargs) or name.lstrip(".") == "zero_":
        args[0][...] = args[1] if len(args) == 2 else 0
        return (args[0] if in_place else None,)
    pure = call._replace(name=name[:-1])
    for form, rule in standard_forms(pure) if in_place else ():
        if not rule.views or form.name == "stop_gradient":
            return (overwrite(scope, args[0], scope.call(form)),)
    return None
