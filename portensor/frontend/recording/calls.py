"""The ways to record a call: on known arrays, in primitives, or as a step that the library runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...backends import backend_of
from ...backends.layout import shares_memory
from ...base.cache import BoundedCache
from ...base.dtypes import KIND
from ...base.slicing import is_basic, items_of
from ...ir.trace import same_sequence
from ...replay.nodes import View
from .. import writes
from ..array import TracedArray
from ..calls import (
    LibraryCall,
    aliasing,
    arrays_of,
    decomposed,
    is_pure,
    is_scalar,
    replaced,
    run_usual,
    standard_forms,
    untraced,
    with_usual_operands,
)
from ..decompositions import Decomposition
from ..metadata import LIKE, METADATA, described
from ..scope import Invocation
from ..views import blank_like
from .cells import Cell, Window, cell_of

_ALWAYS_VIEWS = frozenset(
    "broadcast_to expand_dims flip matrix_transpose moveaxis permute_dims squeeze".split()
)
# NumPy makes their results real if it can.
_TYPED_BY_VALUES = ("linalg.eig", "linalg.eigvals")
#: For a call on arrays of some layouts, whether it gives the first (``"same"``), a ``"view"``, or neither.
_sharing: BoundedCache[Any, str] = BoundedCache(1024)


def record_call(scope: Any, call: Invocation) -> Any:
    """Carry out a call whose arguments are arrays and plain options."""
    if (usual := run_usual(scope, call)) is not None:
        y, views = usual
        return _named(
            scope,
            y.value,
            y.scalar,
            call.args[:1] if views and _shared(scope, call, call.name, call.args[:1]) else (),
        )
    if _leaves_unwritten(call):
        call = call._replace(host=_zeroing(call.host))
    arrays, first = arrays_of(call), call.args[0] if call.args else None
    follows = scope.follows(arrays)
    if call.native or call.kwargs:
        if call.name in METADATA and isinstance(first, TracedArray):
            scope.asks_autograd |= call.name == ".requires_grad"
            return described(call, first.value)
        if (found := writes.as_write(scope, call)) is not None:
            return found[0]
    if not follows:
        return on_known(scope, call, arrays)
    for form, rule in standard_forms(call) if call.name != "linspace" else ():  # whose rounding differs
        steps = scope.trace.library_steps
        if (result := decomposed(form, rule, scope.operand)) is not None:
            # If Python has to run a part anyway, the library's own call is one step, and is what the user
            # chose.
            if scope.trace.library_steps > steps and call.native and call.name not in _TYPED_BY_VALUES:
                break
            if (found := _from_primitives(scope, call, form, rule, result, arrays)) is not None:
                return found
    if call.name.lstrip(".") in LIKE and len(arrays) == 1 and first is arrays[0]:
        blank = blank_like(TracedArray(scope.operand(first)))
        return on_known(scope, call._replace(args=(blank, *call.args[1:])), None)
    if (converted := with_usual_operands(call)) is not None:
        return record_call(scope, converted)
    return _as_step(scope, call, arrays)


def _leaves_unwritten(call: Invocation) -> bool:
    if call.name == "ndarray":  # unless it is given a buffer
        return len(call.args) < 3 and call.kwargs.get("buffer") is None
    return call.name in ("empty", "empty_like", ".new_empty", "new_empty")


def _zeroing(make: Callable[..., Any]) -> Callable[..., Any]:
    """Old contents would become a constant of the recording, and show in the results of every call."""

    def zeros(*args: Any, **kwargs: Any) -> Any:
        x = make(*args, **kwargs)
        if isinstance(x, np.ndarray) and not x.dtype.hasobject:
            x[...] = np.zeros((), x.dtype)
        elif hasattr(x, "zero_"):
            x.detach().zero_()
        return x

    return zeros


def _size_in(scope: Any, x: View) -> int:
    """Return the value of a known array that may be a size or an axis, or else 0."""
    known = None if x.shape or KIND[x.dtype_name] not in "iu" else scope.trace.known(x)
    return 0 if known is None else int(known)


def _shared(scope: Any, call: Invocation, name: str, arrays: Sequence[Any]) -> str:
    """Ask the library, on blanks, whether a call gives an operand back or a view of one."""
    if name in _ALWAYS_VIEWS or name == "getitem":
        return "view" if name != "getitem" or is_basic(items_of(call.args[1])) else ""
    values = list(map(scope.operand, arrays))
    sizes = [0, *[_size_in(scope, x) for x in values[1:]]]
    options = repr(replaced((call.args, call.kwargs), lambda _: None))
    key = (call.name, call.backend, options, *sizes, *[x.key[2:] for x in values])
    if (found := _sharing.get(key)) is None:
        blanks = [blank_like(TracedArray(x)) for x in values]
        for x, blank, size in zip(values, blanks, sizes, strict=True):
            if KIND[x.dtype_name] != "f" or len(blanks) > 1:  # It may be read, as an index.
                blank[...] = size
        remaining = iter(blanks)
        args, kwargs = replaced((call.args, call.kwargs), lambda _: next(remaining))
        result = call.backend.without_warnings(lambda: untraced(call.host, *args, **kwargs))
        made = arrays_of(call._replace(args=[result], kwargs={}))
        views = any(shares_memory(y, blank) for y in made for blank in blanks)
        found = _sharing.keep(key, "same" if result is blanks[0] else "view" if views else "")
    return found


def _source(scope: Any, value: Any, arrays: Sequence[Any]) -> TracedArray | None:
    """Return the operand whose memory a value is in."""
    for x in arrays if type(value) is View else ():
        given: TracedArray = x if isinstance(x, TracedArray) else scope.captured(x)
        if given.scope is scope and not given.scalar and getattr(given.value, "node", None) is value.node:
            return given
    return None


def _named(scope: Any, value: Any, scalar: bool, sources: Sequence[Any]) -> Any:
    source = None if scalar else _source(scope, value, sources)
    return scope.adopt(value, scalar) if source is None else scope.named(value, cell_of(source))


def _from_primitives(
    scope: Any, call: Invocation, form: Invocation, rule: Decomposition, result: Any, arrays: Sequence[Any]
) -> Any:
    """Name what a decomposition gave, or give None if the library's result is a view and this is not."""
    results = [result] if isinstance(result, TracedArray) else list(result)
    first, shared = arrays[0], ""
    if not getattr(first, "scalar", False) and (
        rule.views
        or getattr(results[0], "value", None) is scope.operand(first)
        or aliasing(call, form, arrays)
        or (call.kwargs.get("copy") is False)
        or call.name == ".type_as"
    ):
        shared = _shared(scope, form if form.name == "getitem" else call, form.name, arrays)
    if shared == "same":
        return first if isinstance(first, TracedArray) else scope.captured(first)
    if not all(isinstance(y, TracedArray) for y in results):
        return None
    named = []
    for y in results:
        value, scalar = y.value, is_scalar(form, rule, y)
        if call.name in (".contiguous", "contiguous", ".copy") and type(value) is View:
            value = scope.trace.row_major(value)
        named.append(_named(scope, value, scalar, arrays if shared else ()))
    if (
        shared
        and form.name not in _ALWAYS_VIEWS
        and form.name != "getitem"
        and not any(y.alias or y.scalar for y in named)
    ):
        return None
    if form.name == "getitem" and not named[0].scalar and getattr(first, "scope", None) == scope:
        indices = [each for each in items_of(form.args[1]) if not is_basic((each,))]
        if indices and all(map(_is_integer, indices)):  # Untraced, they would be integers, and this a view.
            scope.make_traced(first)
            key = replaced(form.args[1], lambda each: TracedArray(scope.operand(each)))
            cell_of(named[0]).window = Window(first, key, named[0].value, first.alias.node)
    return named[0] if isinstance(result, TracedArray) else same_sequence(result, named)


def _is_integer(x: Any) -> bool:
    usual = type(x) is TracedArray and not x.shape and KIND[x.dtype_name] in "iu"
    return bool(usual and (x.scalar or x.backend.element_views))


def on_known(scope: Any, call: Invocation, arrays: Sequence[Any] | None) -> Any:
    """Have the library run a call now. With no ``arrays``, its operands are blanks."""
    if arrays is None:
        return scope.adopt(untraced(call.host, *call.args, **call.kwargs))
    library = LibraryCall(call, arrays)
    flat, _ = library.bind([x.value if isinstance(x, TracedArray) else x for x in arrays])
    for x in () if is_pure(call) else arrays:
        if isinstance(x, TracedArray) and type(x.alias) is Cell:
            x.alias.constants.clear()
    results = []
    for value, scalar in zip(flat, library.scalars, strict=True):
        position, backend = library.source(value), backend_of(value)
        source = None if position is None else arrays[position]
        if isinstance(source, TracedArray) and type(source.alias) is Cell:
            results.append(source if value is source.value else scope.named(value, source.alias))
        elif backend.executor([backend.finish(value)]) != "cpu":
            results.append(value)
        else:
            results.append(scope.adopt(value if source is None else backend.snapshot(value), scalar))
    return library.result(results)


def _as_step(scope: Any, call: Invocation, arrays: Sequence[Any]) -> Any:
    library = LibraryCall(call, arrays, [not is_pure(call) or "copy" in call.kwargs] * len(arrays))
    flat, written = library.bind(list(map(scope.operand, arrays)))
    # Views are named first, so that they see the writes.
    results = [_named(scope, *each, arrays) for each in zip(flat, library.scalars, strict=True)]
    for x, new in zip(arrays, written, strict=True):
        if new is not None:
            writes.overwrite(scope, x if isinstance(x, TracedArray) else scope.captured(x), TracedArray(new))
    return library.result(results)
