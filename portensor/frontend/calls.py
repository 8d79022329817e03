"""The two ways to carry out a call: in primitives, or else by the array library."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..backends import backend_of
from ..backends.layout import shares_memory
from ..backends.registry import is_array
from ..base.settings import SETTINGS
from ..ir.errors import GradientError
from ..ir.primitive import PRIMITIVES
from ..ir.trace import LAZY, NotRecordable, Tracer, backend_among, bind, concrete, same_sequence
from ..primitives.calls import LIBRARY, Opaque
from .aliases import numpy_call, restated
from .array import OPTIONS, TracedArray, is_traceable, unwrapped, wrapped
from .decompositions import Decomposition, decomposition_of
from .decompositions.numpy import numpy_rule
from .decompositions.numpy.bfloat16 import is_irregular, with_numpys_dtypes
from .decompositions.torch_functions import torch_rule
from .scope import SCOPE, SEQUENCES, Invocation, Scope, is_numbers, traced_in

_NO_RULE_FITS = (NotRecordable, AttributeError, TypeError, ValueError, IndexError, OverflowError)
# The namespace's functions that have no decomposition. Unlike a library's own, they write to no argument.
_PURE = frozenset(
    "arange broadcast_shapes empty eye grid isin nonzero ones overlap_add zeros "
    ".all .any .argmax .argmin .argsort .item .nonzero .tolist".split()
)
# Functions that some library answers with the operand itself, or with a view, for some dtypes or options.
_MAY_ALIAS = frozenset(
    [name for name, each in PRIMITIVES.items() if each.kind == "elementwise" and each.arity == 1]
    + "asarray clip from_dlpack positive".split()
)
_USUAL = frozenset(
    "expand_dims getitem matmul matrix_transpose max maximum mean min minimum permute_dims pow reshape "
    "squeeze sum where equal greater greater_equal less less_equal not_equal".split()
)
# NumPy's spellings of those that give no view.
_USUAL_IN_NUMPY = frozenset(
    "dot matmul max maximum mean min minimum power sum where .dot .max .mean .min .sum".split()
)
_BASIC = frozenset((int, float, slice, type(None), type(...)))
# What cannot hold a derivative or an array's memory.
_INERT = (bool, int, str, bytes, type, np.dtype)


def replaced(x: Any, function: Callable[[Any], Any]) -> Any:
    """Apply a function to each array, traced or not, in nested lists, tuples and dicts."""
    if type(x) in OPTIONS:
        return x
    if isinstance(x, TracedArray):
        return function(x)
    if isinstance(x, SEQUENCES):
        return x if is_numbers(x) else same_sequence(x, [replaced(each, function) for each in x])
    if type(x) is dict:
        return {name: replaced(each, function) for name, each in x.items()}
    return function(x) if not isinstance(x, np.generic) and is_traceable(x) else x


def arrays_of(call: Invocation) -> list[Any]:
    """Return a call's arrays, traced or not, in order."""
    found: list[Any] = []
    for x in (*call.args, *call.kwargs.values()) if call.kwargs else call.args:
        if isinstance(x, TracedArray):
            found.append(x)
        elif type(x) not in OPTIONS:
            _collect(x, found)
    return found


def _collect(x: Any, found: list[Any]) -> None:
    if isinstance(x, (tuple, list, dict)):
        for each in x.values() if type(x) is dict else () if isinstance(x, dict) or is_numbers(x) else x:
            if isinstance(each, TracedArray):
                found.append(each)
            elif type(each) not in OPTIONS:
                _collect(each, found)
    elif not isinstance(x, np.generic) and is_traceable(x):
        found.append(x)


def at_home(call: Invocation, arrays: Sequence[Any]) -> Invocation:
    """Give a call to Dask if any operand is Dask's, and to NumPy if all are NumPy's."""
    if not arrays or call.backend.name not in ("numpy", "dask"):
        return call
    backends = [x.backend if isinstance(x, TracedArray) else backend_of(x) for x in arrays]
    home = next((each for each in backends if each.lazy), backends[0])
    if home is call.backend or home.name not in ("numpy", "dask"):
        return call
    creates = not any(isinstance(x, TracedArray) for x in arrays)
    if (
        call.native
        or creates
        or (getattr(call.host, "__module__", "") == "_operator" and call.name != "getitem")
    ):
        return call if creates else call._replace(backend=home)
    return call._replace(backend=home, host=home.function(call.name))


def standard_forms(call: Invocation) -> Iterator[tuple[Invocation, Decomposition]]:
    """Yield the ways to read a call as a function of the namespace that has a decomposition."""
    for form, rule in _forms(call):
        yield form, with_numpys_dtypes(call, rule) if call.native and is_irregular(call) else rule


def _forms(call: Invocation) -> Iterator[tuple[Invocation, Decomposition]]:
    if "out" in call.kwargs:
        return
    if not call.native and (rule := decomposition_of(call.name)) is not None:
        yield call, rule
    found = restated(call.backend.name, call.name, call.args, call.kwargs) if call.args else None
    if found is not None and (rule := decomposition_of(found[0])) is not None:
        yield Invocation(found[0], call.backend.function(found[0]), *found[1:], call.backend), rule
    if (rule := numpy_rule(call)) is not None:
        yield Invocation(f"numpy.{call.name}", *call[1:]), rule
    if (rule := torch_rule(call)) is not None:
        yield Invocation(f"torch.{call.name}", *call[1:]), rule


def decomposed(form: Invocation, rule: Decomposition, value_of: Callable[[Any], Any]) -> Any:
    """Run a decomposition on the values of a call's arrays. Give None if it does not cover the call."""

    def pure(x: Any) -> TracedArray:
        array = TracedArray(value_of(x))
        array.scalar = isinstance(x, TracedArray) and x.scalar
        return array

    args = [x if type(x) in OPTIONS else replaced(x, pure) for x in form.args]
    try:
        return rule.function(
            form.host, *args, **(replaced(form.kwargs, pure) if form.kwargs else form.kwargs)
        )
    except GradientError:
        raise
    except _NO_RULE_FITS:
        return None


def run_usual(scope: Scope, call: Invocation) -> tuple[TracedArray, bool] | None:
    """Run a common call on the scope's own arrays and plain options, or give None if it needs more care.

    Its one result is new, or else, as the flag says, may be a view of the first operand.
    """
    if call.native and call.name in _USUAL_IN_NUMPY and call.backend.name == "numpy":
        if is_irregular(call) or (found := numpy_call(call.name, call.args, call.kwargs)) is None:
            return None
        call = Invocation(found[0], call.backend.function(found[0]), found[1], found[2], call.backend)
    name, host, given, kwargs, backend, native = call
    if native or name not in _USUAL or backend.lazy or not given or type(given[0]) is not TracedArray:
        return None
    args: list[Any] = []
    for x in given:
        if type(x) is TracedArray:
            usual = (
                x.scope is scope
                and x.backend is backend
                and not x.scalar
                and not (args and name == "getitem")
            )
            if not usual or (value := scope.direct(x)) is None:
                return None
            x = TracedArray(value)
        elif type(x) not in _BASIC and not (type(x) is tuple and _BASIC.issuperset(map(type, x))):
            return None
        args.append(x)
    for option, x in kwargs.items():
        if option in ("out", "copy") or not (
            type(x) in OPTIONS or (type(x) is tuple and OPTIONS.issuperset(map(type, x)))
        ):
            return None
    rule: Any = decomposition_of(name)
    try:
        y: TracedArray = rule.function(host, *args, **kwargs)
    except GradientError:
        raise
    except _NO_RULE_FITS:
        return None
    y.scope, y.scalar = scope, not y.value.shape and is_scalar(call, rule, y)
    return y, rule.views


def with_usual_operands(call: Invocation) -> Invocation | None:
    """Convert the operands that NumPy would convert itself and primitives do not take, if there are any."""

    def converted(x: Any, listed: bool = False) -> Any:
        if type(x) is np.ndarray and not is_traceable(x):  # such as big-endian data, or ml_dtypes' float8
            wanted = np.dtype("f") if x.dtype.isnative else x.dtype.newbyteorder()
            return x.astype(wanted) if np.can_cast(x.dtype, wanted) else x
        if listed and isinstance(x, SEQUENCES) and (found := traced_in(x)):
            return found[0].__array_namespace__().asarray(x)
        items = list(map(converted, x)) if type(x) in SEQUENCES and not is_numbers(x) else ()
        return type(x)(items) if any(map(operator.is_not, items, x if items else ())) else x

    listed = call.name in ("max", "mean", "min", "prod", "std", "sum", "var")
    args = [converted(x, listed and not place) for place, x in enumerate(call.args)]
    return call._replace(args=args) if any(map(operator.is_not, args, call.args)) else None


def is_scalar(form: Invocation, rule: Decomposition, y: TracedArray) -> bool:
    """Whether NumPy would give a scalar for a decomposition's result."""
    if y.shape or not y.backend.scalar_results or rule.array:
        return False
    if form.name == "getitem":
        key = form.args[1]
        return key is not ... and not (type(key) is tuple and any(item is ... for item in key))
    keeps = (rule.views and form.name not in ("unstack", "numpy.einsum")) or form.name == "astype"
    return not keeps or getattr(form.args[0], "scalar", False)


def is_pure(call: Invocation) -> bool:
    """Whether a call is known to write to none of its operands."""
    if "out" in call.kwargs or len(call.args) > getattr(call.host, "nin", len(call.args)):
        return False
    if call.name.startswith("ufunc ") and "." not in call.name:
        return True
    if call.name in _PURE and (not call.native or len(call.args) == 1):
        return True
    if not call.native and (call.name.startswith(("linalg.", "fft.")) or decomposition_of(call.name)):
        return len(call.args) <= 3  # NumPy's functions take ``out`` by position too.
    return next(standard_forms(call), None) is not None


_aliasing: dict[Any, str | None] = {}


def aliasing(call: Invocation, form: Invocation, arrays: Sequence[Any]) -> str | None:
    """Try an elementwise call on a tiny array. Give ``"same"`` if it returns that, or else ``"view"``."""
    if form.name not in _MAY_ALIAS or len(arrays) != 1 or not isinstance(x := arrays[0], TracedArray):
        return None
    if x.immutable or not form.args or form.args[0] is not x:
        return None
    options = [
        type(each) if type(each) is float else each for each in (*form.args[1:], *form.kwargs.values())
    ]
    try:
        key = (x.backend, call.name, call.native, x.dtype_name, *form.kwargs, *map(str, options))
        if key not in _aliasing:
            tiny = x.backend.xp.ones((1,) * x.ndim, dtype=x.dtype, device=x.device)
            args, kwargs = replaced((call.args, call.kwargs), lambda _: tiny)
            result = x.backend.without_warnings(lambda: call.host(*args, **kwargs))
            shared = is_array(result) and shares_memory(result, tiny)
            _aliasing[key] = "same" if result is tiny else "view" if shared else None
    except Exception:  # The real call will raise it too.
        return None
    return _aliasing[key]


def as_given(x: Any, array: Any) -> Any:
    """Return the array behind a traced one in the form that untraced code would have."""
    if isinstance(x, TracedArray) and x.backend.scalar_results:
        return np.asanyarray(array)[()] if x.scalar else np.asanyarray(array)
    return array


def untraced(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a function that gets plain arrays, outside every transform."""
    scope, lazy = SCOPE.set(None), LAZY.set(None)
    try:
        return function(*args, **kwargs)
    finally:
        SCOPE.reset(scope)
        LAZY.reset(lazy)


def differs(a: Any, b: Any) -> bool:
    """Whether an array's copy has been changed."""
    if a.shape != b.shape:
        return True
    if isinstance(a, np.ndarray):
        return bool(a.tobytes() != b.tobytes())
    return bool(backend_of(a).xp.any((a != b) & ((a == a) | (b == b))))


class LibraryCall:
    """A call that the array library runs, as a flat function of its arrays."""

    def __init__(self, call: Invocation, arrays: Sequence[Any], copied: Sequence[bool] = ()) -> None:
        self.copied = copied or [False] * len(arrays)
        # Only their kinds are kept, as a graph may hold this call for long.
        self.kinds = [
            x.scalar if isinstance(x, TracedArray) and x.backend.scalar_results else None for x in arrays
        ]
        self.call = call._replace(args=replaced(call.args, _slot), kwargs=replaced(call.kwargs, _slot))
        #: Whether to say in `Opaque.views` what the traces below would hide.
        self.finds_views = False
        self.opaque = Opaque(
            call.name.removeprefix("ufunc "),
            self._run,
            self._probe,
            self._replay,
            any(self.copied),
            not isinstance(call.host, np.ufunc) and not call.name.startswith(("linalg.", "fft.")),
        )
        #: The last result, with a slot for each array, and what that run was given.
        self.template: Any = None
        self.given: list[Any] = []
        #: For each array of the result, whether it is a NumPy scalar.
        self.scalars: list[bool] = []

    def _as_given(self, values: Sequence[Any]) -> list[Any]:
        return [
            x if kind is None else np.asanyarray(x)[()] if kind else np.asanyarray(x)
            for x, kind in zip(values, self.kinds, strict=True)
        ]

    def _call(self, given: Sequence[Any]) -> Any:
        args, kwargs = _filled((self.call.args, self.call.kwargs), iter(given))
        if not self.call.backend.lazy:
            return untraced(self.call.host, *args, **kwargs)
        run = functools.partial(untraced, self.call.host, *args, **kwargs)
        return self.call.backend.without_computing(self.opaque.name.lstrip("."), run, given)

    def _noted(self, result: Any) -> list[Any]:
        results: list[Any] = []
        self.template = self._emptied(result, results)
        self.scalars = [isinstance(y, np.generic) for y in results]
        return results

    def _probe(self, *values: Any) -> list[Any]:
        return self._noted(self._call(self._as_given(values)))

    def _replay(self, *values: Any) -> list[Any]:
        result, found = self._call(self._as_given(values)), list[Any]()
        if type(result) is np.ndarray:
            return [result]
        self._emptied(result, found)
        return found

    def _run(self, *values: Any) -> tuple[Any, ...]:
        before = self._as_given(values)
        self.given = given = [
            backend_of(x).snapshot(x)
            if copy and backend_of(x).writable and not isinstance(x, np.generic)
            else x
            for x, copy in zip(before, self.copied, strict=True)
        ]
        results = self._noted(self._call(given))
        if self.finds_views and given:
            self.opaque.views = any(self.source(y) == 0 for y in results)
        pairs = zip(given, before, strict=True)
        return *results, *[x if x is not old and differs(x, old) else None for x, old in pairs]

    def _emptied(self, y: Any, results: list[Any]) -> Any:
        if isinstance(y, SEQUENCES) and not is_numbers(y):
            return same_sequence(y, [self._emptied(each, results) for each in y])
        if is_traceable(y):
            results.append(y)
            return _SLOT
        if y is not None:
            self.opaque.other = type(y).__name__
            self.opaque.smooth |= not isinstance(y, _INERT)
        return y

    def bind(self, values: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """Run the call. Return the arrays of its result, and the new value, or None, of each operand."""
        flat = bind(LIBRARY, values, "", self.opaque) if values else self._run()
        return list(flat[: len(self.scalars)]), list(flat[len(self.scalars) :])

    def source(self, y: Any) -> int | None:
        """Return the position of the operand that an array of the last result may share memory with."""
        if isinstance(y, np.generic):
            return None
        fresh = isinstance(y, np.ndarray) and y.base is None
        for place, x in enumerate(self.given):
            if x is y or (not fresh and shares_memory(y, x) is not False):
                return place
        return None

    def result(self, arrays: Sequence[Any]) -> Any:
        """Return the last result, with these in place of its arrays."""
        template, self.template, self.given = self.template, None, []
        return _filled(template, iter(arrays))


_SLOT = object()


def _slot(x: Any) -> Any:
    return _SLOT


def _filled(x: Any, arrays: Iterator[Any]) -> Any:
    if x is _SLOT:
        return next(arrays)
    if isinstance(x, SEQUENCES):
        return x if is_numbers(x) else same_sequence(x, [_filled(each, arrays) for each in x])
    return {name: _filled(each, arrays) for name, each in x.items()} if type(x) is dict else x


def is_transformed(values: Sequence[Any]) -> bool:
    """Whether any value is in a trace that needs primitives: any but the lazy one."""
    return any(isinstance(x, Tracer) and x.trace.level for x in values)


def is_deferred(values: Sequence[Any]) -> bool:
    """Whether the lazy trace wants work on these values."""
    lazy = LAZY.get()
    return lazy is not None and bool(values) and bool(lazy.defers(values))


class _PureScope(Scope):
    """The library's own code: op bodies and rules, which never write."""

    def __init__(self) -> None:
        self.level, self.open, self.parent = 0, True, None

    def call(self, call: Invocation) -> Any:
        arrays = arrays_of(call)
        call, values = at_home(call, arrays), [x.value if isinstance(x, TracedArray) else x for x in arrays]
        if (transformed := is_transformed(values)) or is_deferred(values):
            for form, rule in standard_forms(call):
                if (transformed or rule.fuses) and (result := decomposed(form, rule, unwrapped)) is not None:
                    return result
        if not call.native and not any(isinstance(x, Tracer) for x in values) and SETTINGS.get().log is None:
            args, kwargs = replaced((call.args, call.kwargs), unwrapped)
            return wrapped(call.host(*args, **kwargs))
        library = LibraryCall(call, arrays)
        return library.result(wrapped(library.bind(values)[0]))

    def apply(self, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        return wrapped(function(*map(unwrapped, operands)))

    def adopt(self, value: Any, scalar: bool = False) -> Any:
        return TracedArray(value)

    def export(self, x: Any, convert: Callable[[Any], Any], stored: bool = False) -> Any:
        return convert(concrete(x.value, "Conversion to a plain array"))

    def convert(self, host: Callable[..., Any], x: Any, *args: Any) -> Any:
        return host(concrete(x.value, f"{host.__name__}()", host in (float, complex)), *args)


class _Outside(_PureScope):
    """Takes the arrays that have outlived their transforms. Each stands for its value."""

    def call(self, call: Invocation) -> Any:
        args, kwargs = replaced((call.args, call.kwargs), plain)
        return at_home(call, arrays_of(call)).host(*args, **kwargs)

    def apply(self, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        return untraced(function, *[backend_of(x).finish(plain(x)) for x in operands])

    def apply_into(
        self, out: Any, function: Any, direct: Callable[..., Any], operands: Sequence[Any]
    ) -> None:
        direct(*map(plain, operands), out=plain(out))

    def adopt(self, value: Any, scalar: bool = False) -> Any:
        array = backend_among([value]).finish(concrete(value))
        return array[()] if scalar else array


def plain(x: Any) -> Any:
    """Return the array that a traced one stands for, and anything else as it is."""
    return x.exported(lambda array: array) if isinstance(x, TracedArray) else x


Scope.pure, Scope.outside = _PureScope(), _Outside()
