"""A library's own functions and methods under ``grad``. Those that the standard has get its gradient."""

from collections.abc import Callable, Sequence
from typing import Any

from ..backends import Proxy
from ..tracing.trace import innermost
from . import writes
from .errors import into_plain_array, lost
from .tracer import Opened, frozen

# What these give does not vary smoothly with the values.
_NO_GRADIENT = frozenset(
    "_meta all allclose any argmax argmin argsort argwhere array_equal chunks chunksize count_nonzero dim "
    "element_size empty_like flags flatnonzero is_complex is_cpu is_cuda is_floating_point isclose "
    "iscomplexobj isrealobj itemsize nbytes ndim nonzero npartitions numblocks numel ones_like "
    "requires_grad result_type searchsorted shape size strides zeros_like".split()
)
# These write to their first argument, as do torch's names that end in one underscore.
_WRITERS = frozenset(
    ".fill .partition .put .resize .sort copyto fill_diagonal place put put_along_axis putmask".split()
)
_OPERATORS = {"__iadd__": "add_", "__isub__": "sub_", "__imul__": "mul_", "__itruediv__": "div_"}


def _run(trace: Any, name: str, host: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    lower = innermost((*args, *kwargs.values()))
    if lower is None and trace.parent is not None:
        return trace.below(trace.parent.call, name, host, args, kwargs)
    return trace.below(lower.native, name, host, args, kwargs) if lower else host(*args, **kwargs)


def call(trace: Any, name: str, host: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Take a call that is not one of the standard's."""
    opened, name = Opened(trace, args, kwargs), _OPERATORS.get(name, name)
    if name == "__setitem__":
        return writes.set_item(trace, *args)
    if "out" in kwargs:
        out, rest = kwargs["out"], {option: x for option, x in kwargs.items() if option != "out"}
        out = out[0] if isinstance(out, tuple) and len(out) == 1 else out
        if out is None:
            return call(trace, name, host, args, rest)
        if opened.differentiated or innermost([out]):
            if "where" in kwargs or not trace.owns(out):
                raise lost(f"{name} with where and out") if trace.owns(out) else into_plain_array()
            return writes.overwrite(trace, out, call(trace, name, host, args, rest))
    torch_writer = name.endswith("_") and not name.endswith("__")
    writer = torch_writer or name.endswith(".at") or (name in _WRITERS and trace.backend.name != "torch")
    if writer and args and (opened.differentiated or trace.owns(args[0])):
        return _write(trace, name, host, args, kwargs, opened)
    if opened.differentiated and name.lstrip(".") not in _NO_GRADIENT:
        return _standard(trace, name, args, kwargs)
    result = trace.constant(
        _run(trace, name, host, opened.args, opened.kwargs),
        borrowed=bool(opened.others) or any(x.borrowed for x in opened.own),
    )
    mutable = (
        trace.owns(result) and opened.own and not result.immutable and not isinstance(result.value, Proxy)
    )
    if mutable and name.lstrip(".") not in _NO_GRADIENT and result.home.is_view(result.value):
        result.share_with(opened.own[0])
    return result


def _standard(trace: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    standard = trace.backend.standard_call(name, args, kwargs) if args else None
    if standard is None:
        raise lost(f"{name.removeprefix('ufunc ')}, which in this form is not in the array API standard,")
    return trace.call(standard[0], trace.backend.function(standard[0]), *standard[1:])


def _write(
    trace: Any, name: str, host: Any, args: Sequence[Any], kwargs: dict[str, Any], opened: Opened
) -> Any:
    target = args[0]
    if not trace.owns(target):
        raise into_plain_array()
    if opened.differentiated:
        if not name.endswith("_"):
            raise lost(f"{name}, which writes in place,")
        return writes.overwrite(trace, target, _standard(trace, name[:-1], args, kwargs))
    copy = frozen(target.value)
    result = _run(trace, name, host, [copy, *opened.args[1:]], opened.kwargs)
    writes.overwrite(trace, target, copy)
    return None if result is None else target
