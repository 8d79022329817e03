"""The traced array: a value with the attributes, operators and hooks of an array."""

import functools
import math
import numbers
import opcode
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import numpy as np

from ..backends import Backend, Proxy, backend_of
from ..backends.registry import BY_TYPE, RunTimeNumber, is_array
from ..base.containers import Container
from ..base.dtypes import SCALAR_KINDS
from ..ir.primitive import Primitive
from ..ir.trace import Frontend, NotRecordable, Tracer, bind, same_sequence, sample
from .aliases import by_position, numpy_call
from .class_tests import asks_for_a_class
from .for_xarray import NAMESPACE, caller_in_xarray, hides_chunks
from .namespace import DIRECT, namespace_for
from .scope import SEQUENCES, Invocation, Scope, dispatch, enclosing, traced_in

_NUMPY_LIKE = ("numpy", "dask", "cupy")
#: Types that are known not to be arrays.
OPTIONS = frozenset((*SCALAR_KINDS, slice, str, range, type(None), type(...)))
_NOT_FOOLED = ("abc", "array_api_compat", "array_api_extra", "numpy", "portensor")
_STORE_SUBSCR = opcode.opmap["STORE_SUBSCR"]
_SUBSCRIPTS = (_STORE_SUBSCR, opcode.opmap.get("BINARY_SUBSCR", opcode.opmap["BINARY_OP"]))


class _Size(int):
    """The standard's ``size``, which can also be called as torch's method of that name."""

    method: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.method(*args, **kwargs)


@numbers.Number.register
class _Scalar:
    """The class that a traced NumPy scalar reports, so that ``np.isscalar`` knows it."""


def _native(name: str, host: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    arrays = traced_in((*args, *kwargs.values()))
    if not arrays:
        return NotImplemented
    backend = next((x.backend for x in arrays if x.backend.lazy), arrays[0].backend)
    if kwargs and backend.name == "torch":
        args, kwargs = by_position(name, args, kwargs)
    return enclosing(arrays).call(Invocation(name, host, args, kwargs, backend, True))


def _forwarded(x: Any) -> Any:
    return x.plain if type(x) is TracedArray and x.plain is not None else x


class TracedArray(Proxy):
    """A stand-in for an array. It holds a value, which a write replaces, and hands all else to its scope."""

    __slots__ = ("__weakref__", "alias", "backend", "dtype_name", "plain", "scalar", "scope", "value")

    def __init__(self, value: Any, scope: Any = None) -> None:
        self.value, self.scope = value, scope
        #: What its scope knows of the memory that it shares, if it may share any.
        self.alias: Any = None
        #: Whether it stands for a NumPy scalar, which cannot be written.
        self.scalar = False
        #: The array to hand everything to, once ``fuse`` has stopped recording.
        self.plain: Any = None
        if isinstance(value, Tracer):
            self.backend, self.dtype_name = value.backend, value.dtype_name
        else:
            self.backend = backend = BY_TYPE.get(type(value)) or backend_of(value)
            self.dtype_name = backend.names[value.dtype]

    shape: Any = property(operator.attrgetter("value.shape"))

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        if self.scope is not None and self.scope.recording is not None:
            # A recording must take the branches that the function would. Our own code must not be fooled.
            caller = sys._getframe(1)
            fooled = caller.f_globals.get("__name__", "").partition(".")[0] not in _NOT_FOOLED
            # Nor must torch's C++, which would read this object's memory as a tensor's.
            if fooled and (self.backend.name != "torch" or asks_for_a_class(caller)):
                return self.dtype.type if self.scalar else type(sample(self.value))
        elif self.scope is not None and self.scope.inspected is False:
            caller = sys._getframe(1)
            library = caller.f_globals.get("__name__", "").partition(".")[0]
            if "isinstance" in caller.f_code.co_names and library not in ("portensor", "array_api_compat"):
                self.scope.inspected = True
        return _Scalar if self.scalar else type(self)

    @property
    def immutable(self) -> bool:
        """Whether ``+=`` on the array that this stands for would make a new one."""
        return self.scalar or not self.backend.writable

    @property
    def _home(self) -> Scope:
        return self.scope or Scope.pure

    def __hash__(self) -> int:
        return int(self._home.convert(hash, self)) if self.scalar else object.__hash__(self)

    @property
    def __array_namespace__(self) -> Callable[..., Any]:
        if (module := caller_in_xarray()) and self.backend.name in ("numpy", "dask"):
            if module == "xarray.core.indexing":  # It picks no points from an array that has a namespace.
                raise AttributeError("__array_namespace__")
            return lambda: NAMESPACE
        return self._namespace

    def _namespace(self, /, *, api_version: str | None = None) -> Any:
        if self.scope is None:
            return namespace_for(self.backend)
        # NumPy parameters beside Dask data have Dask's namespace.
        beside = self.scope.backend.lazy and self.backend.name == "numpy"
        return namespace_for(self.scope.backend if beside else self.backend, False)

    @property
    def dtype(self) -> Any:
        return self.backend.dtypes[self.dtype_name]

    @property
    def device(self) -> Any:
        return self.backend.device(sample(self.value))

    @property
    def ndim(self) -> int:
        return len(self.value.shape)

    @property
    def size(self) -> Any:
        if self.backend.name != "torch":
            return math.prod(self.shape)
        size = _Size(math.prod(self.shape))
        size.method = lambda dim=None: self.shape if dim is None else self.shape[dim]
        return size

    @property
    def requires_grad(self) -> Any:
        return self._attribute("requires_grad")

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self.requires_grad_(wanted)

    @property
    def data(self) -> Any:
        return self.detach() if self.backend.name == "torch" else self._attribute("data")

    @data.setter
    def data(self, value: Any) -> None:
        raise AttributeError("the data of a traced array cannot be replaced; write x.data[...] = value")

    real = property(lambda x: x._attribute("real"), lambda x, value: operator.setitem(x.real, ..., value))
    imag = property(lambda x: x._attribute("imag"), lambda x, value: operator.setitem(x.imag, ..., value))

    def to_device(self, device: Any, /, *, stream: Any = None) -> Any:
        return self._namespace().astype(self, self.dtype, copy=False, device=device)

    @property
    def T(self) -> Any:
        if self.plain is not None:
            return self.plain.T
        return self._namespace().permute_dims(self, tuple(reversed(range(self.ndim))))

    @property
    def mT(self) -> Any:
        return self._namespace().matrix_transpose(self)

    def __divmod__(self: Any, other: Any) -> Any:
        return self // other, self % other

    def __len__(self) -> int:
        if self.backend.name == "torch":
            caller = sys._getframe(1)
            # With a length, torch would read ``tensor[self]`` as an index for each of its rows.
            if caller.f_code.co_code[caller.f_lasti] in _SUBSCRIPTS:
                raise TypeError("a traced index is not a sequence of indices")
        if not self.shape:
            raise TypeError(
                "len() of a 0-d array; to join traced values, use the stack of pt.array_namespace(x)"
            )
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        if self.plain is not None:
            return self.plain[key]
        return dispatch(Invocation("getitem", self.backend.xp.getitem, (self, key), {}, self.backend))

    def __setitem__(self, key: Any, value: Any) -> None:
        if self.plain is not None and not self.scalar:
            self.plain[key] = value
            return
        if type(key) is int and isinstance(value, TracedArray) and value.alias is not None and value.shape:
            caller = sys._getframe(1)
            if caller.f_code.co_code[caller.f_lasti] != _STORE_SUBSCR and "shuffle" in caller.f_code.co_names:
                raise TypeError(
                    "shuffle takes a traced array for a list, and would lose rows; write "
                    "x[...] = x[rng.permutation(len(x))]"
                )
        self._home.set_item(self, key, value)

    def __bool__(self) -> bool:
        if (
            self.backend.lazy and not caller_in_xarray()
        ):  # array-api-compat's is_lazy_array probes with bool()
            raise TypeError(
                "the truth of a traced lazy array is not known; use xp.where, or compute it first"
            )
        return bool(self._home.convert(bool, self))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or hasattr(TracedArray, name) or (name == "chunks" and hides_chunks()):
            raise AttributeError(name)
        return self._attribute(name) if self.plain is None else getattr(self.plain, name)

    def _attribute(self, name: str) -> Any:
        kind = type(sample(self.value))
        if not callable(getattr(np.ndarray if issubclass(kind, np.generic) else kind, name)):
            return _native(f".{name}", operator.attrgetter(name), (self,), {})

        def host(x: Any, /, *args: Any, **kwargs: Any) -> Any:
            return getattr(x, name)(*args, **kwargs)

        host.__name__ = name
        return lambda *args, **kwargs: _native(f".{name}", host, (self, *args), kwargs)

    def __copy__(self, memo: Any = None) -> Any:
        return self._namespace().astype(self, self.dtype)

    __deepcopy__ = __copy__

    def exported(self, convert: Callable[[Any], Any]) -> Any:
        return self._home.export(self, self._guarded("conversion to a plain array", convert))

    def _guarded(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return a function of this array's value that refuses to load a large lazy one."""
        if not self.backend.lazy or not getattr(self.scope, "open", False):
            return function

        @functools.wraps(function)
        def call(x: Any, *args: Any) -> Any:
            return self.backend.without_computing(name, lambda: function(x, *args), [x])

        return call

    def __reduce_ex__(self, protocol: Any) -> Any:
        return operator.getitem, ([self._home.export(self, lambda x: x, True)], 0)

    def __dask_tokenize__(self) -> Any:
        """Without this hook, Dask would put a traced array in its graph as it is."""
        from dask.base import tokenize

        return self._home.export(self, tokenize, True)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return self.exported(lambda x: np.array(x, dtype=dtype, copy=copy))

    def __dlpack__(
        self, /, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: Any = None
    ) -> Any:
        options = {"stream": stream, "max_version": max_version, "dl_device": dl_device, "copy": copy}
        given = {name: value for name, value in options.items() if value is not None}
        return self.exported(lambda x: self.backend.finish(x).__dlpack__(**given))

    def __dlpack_device__(self) -> Any:
        return self.backend.finish(sample(self.value)).__dlpack_device__()

    def to_dask_array(self) -> Any:
        """Give Dask the value. Without this hook it would take a traced array for a scalar."""
        import dask.array as da

        return self.exported(da.asarray)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        if self.plain is not None and not kwargs and self.backend.name == "numpy":
            return getattr(ufunc, method)(*map(_forwarded, args))
        name, backend = ufunc.__name__, self.backend
        if method == "__call__" and ufunc is vars(np).get(name, np):
            usual = name in DIRECT and args[0] is self and not kwargs and backend.name == "numpy"
            usual = usual and args[-1] is not None
            if usual and (result := directly(DIRECT[name], *args)) is not None:
                return result
            foreign = backend.name not in _NUMPY_LIKE and isinstance(args[0], np.generic) and not kwargs
            if foreign and (standard := numpy_call(name, args, {})):  # np.sqrt(2) * tensor
                host = backend.function(standard[0])
                return dispatch(Invocation(standard[0], host, (args[0].item(), self), {}, backend))
            return self.__array_function__(ufunc, (), args, kwargs)
        name = name if method == "__call__" else f"{name}.{method}"
        return _native(f"ufunc {name}", getattr(ufunc, method), args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if self.plain is not None and args and args[0] is self:
            return function(*map(_forwarded, args), **kwargs)
        if function in (np.result_type, np.can_cast):  # These read only dtypes.
            given = [x.dtype if isinstance(x, TracedArray) else x for x in args]
            if not traced_in(tuple(kwargs.values())):
                return function(*given, **kwargs)
        name = f"{getattr(function, '__module__', 'numpy')}.{function.__name__}"
        own = self.backend.name in _NUMPY_LIKE
        return _native(name.removeprefix("numpy.") if own else name, function, args, kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        own = all(x.backend.name == "torch" for x in traced_in((*args, *kwargs.values())))
        return _native(name if own else f"torch.{name}", function, args, kwargs)


def apply(primitive: Primitive, operands: Sequence[Any], dtype: str, *params: Any) -> Any:
    """Bind a primitive to traced arrays and Python scalars."""
    result = bind(primitive, [x.value if isinstance(x, TracedArray) else x for x in operands], dtype, *params)
    return TracedArray(result) if dtype else wrapped(result)


def lift(x: Any) -> TracedArray:
    """Return an array, traced or not, as a traced one."""
    if isinstance(x, TracedArray):
        return x
    if type(x) in OPTIONS or not is_traceable(x):
        raise NotRecordable(type(x).__name__)
    return TracedArray(x)


def is_traceable(x: Any) -> bool:
    """Whether ``x`` is an array that a traced one can stand for."""
    if type(x) in OPTIONS or not is_array(x):
        return False
    plain = type(x) in (np.ndarray, np.memmap) or not isinstance(x, np.ndarray)
    return plain and x.dtype in backend_of(x).names


def wrapped(x: Any) -> Any:
    """Put a traced array in place of each value in nested lists and tuples."""
    if type(x) in OPTIONS:
        return x
    if isinstance(x, SEQUENCES):
        return same_sequence(x, map(wrapped, x))
    return TracedArray(x) if isinstance(x, Tracer) or is_traceable(x) else x


def unwrapped(x: Any) -> Any:
    """Undo `wrapped`."""
    if isinstance(x, TracedArray):
        return x.value
    return same_sequence(x, map(unwrapped, x)) if isinstance(x, SEQUENCES) else x


def with_namespace(backend: Backend, function: Callable[..., Any], *args: Any) -> Any:
    """Call ``function(xp, *args)``, which is array code, on values."""
    return unwrapped(function(namespace_for(backend), *map(wrapped, args)))


Frontend.with_namespace = staticmethod(with_namespace)


def directly(primitive: Primitive, x: Any, other: Any = None, reflected: bool = False) -> Any:
    """Take an elementwise call that needs no promotion and no care, or give None. Most calls are such."""
    scope, dtype = x.scope, x.dtype_name
    if (dtype != "float64" and dtype != "float32") or x.backend.lazy:
        return None
    if (own := x.value if scope is None else scope.direct(x)) is None:
        return None
    if other is None:
        values: Any = (own,)
    elif type(other) is float or type(other) is int:
        values = (float(other), own) if reflected else (own, float(other))
    elif type(other) is TracedArray and other.scope is scope and other.dtype_name == dtype:
        if (
            other.backend is not x.backend
            or (value := other.value if scope is None else scope.direct(other)) is None
        ):
            return None
        values = (value, own) if reflected else (own, value)
    elif isinstance(other, RunTimeNumber) and other.__class__ in (
        float,
        int,
        x.dtype.type if x.backend.scalar_results else float,
    ):
        value = cast(RunTimeNumber, other).as_array(x.backend, dtype).value
        values = (value, own) if reflected else (own, value)
    else:
        return None
    result = TracedArray(bind(primitive, values, dtype), scope)
    if not result.value.shape:
        result.scalar = x.backend.scalar_results
    return result


Scope.directly = staticmethod(directly)


def _add_operator(dunder: str, name: str) -> None:
    host = getattr(operator, f"__{dunder}__")
    primitive = DIRECT.get(name)

    def forward(self: TracedArray, *other: Any) -> Any:
        if self.plain is not None:
            return host(self.plain, *map(_forwarded, other))
        if (
            primitive
            and (not other or other[0] is not None)
            and (result := directly(primitive, self, *other)) is not None
        ):
            return result
        if name == "matmul" and isinstance(other[0], Container):
            return NotImplemented
        return dispatch(Invocation(name, host, (self, *other), {}, self.backend))

    def reflected(self: TracedArray, other: Any) -> Any:
        if self.plain is not None:
            return host(other, self.plain)
        if primitive and other is not None and (result := directly(primitive, self, other, True)) is not None:
            return result
        return dispatch(Invocation(name, host, (other, self), {}, self.backend))

    def augmented(self: TracedArray, other: Any) -> Any:
        if self.immutable:
            return forward(self, other)
        return self._home.update(self, forward, getattr(operator, f"__i{dunder}__"), other)

    setattr(TracedArray, f"__{dunder}__", forward)
    if hasattr(operator, f"__i{dunder}__"):
        setattr(TracedArray, f"__r{dunder}__", reflected)
        setattr(TracedArray, f"__i{dunder}__", augmented)


def _add_conversion(dunder: str, host: Callable[..., Any]) -> None:
    setattr(
        TracedArray,
        f"__{dunder}__",
        lambda self, *args: self._home.convert(self._guarded(f"{host.__name__}()", host), self, *args),
    )


_OPERATORS = (
    "add sub:subtract mul:multiply truediv:divide floordiv:floor_divide mod:remainder pow matmul "
    "neg:negative pos:positive abs and:bitwise_and or:bitwise_or xor:bitwise_xor invert:bitwise_invert "
    "lshift:bitwise_left_shift rshift:bitwise_right_shift eq:equal ne:not_equal lt:less le:less_equal "
    "gt:greater ge:greater_equal"
)
for _each in _OPERATORS.split():
    _add_operator(_each.partition(":")[0], _each.rpartition(":")[2])
for _host in (float, int, complex, operator.index, operator.contains, format, repr, round, str):
    _add_conversion(_host.__name__, _host)
