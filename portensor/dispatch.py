"""The op decorator: operands, promotion, ``out``, and who runs the call."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from .backends import Backend, Proxy, array_namespace, backend_of
from .backends.dtypes import KIND, wrap_integer
from .backends.registry import is_array
from .backends.shapes import AxisError
from .fusion.cache import BoundedCache
from .fusion.execute import Runner, largest, runner_for
from .fusion.settings import LARGE, SETTINGS, Settings
from .operands import Domain, Typing, resolve, weight
from .tracing.recording import record
from .tracing.trace import innermost

Body = TypeVar("Body", bound=Callable[..., Any])

#: As ``fuse_from``: for an op whose formula takes so many passes that a kernel is quicker at any size.
ALWAYS = 1
#: As ``fuse_from``: for an op that only takes views.
NEVER = math.inf

# How each large call ran last time, by its op, dtypes, shapes and options.
_runners: BoundedCache[Any, tuple[Runner | None, bool]] = BoundedCache(1024)


def op(domain: Domain, *, fuse_from: float = LARGE, expands: bool = False) -> Callable[[Body], Body]:
    """Make an op of a function over the array API namespace.

    The annotations say what each parameter is: ``Array``, ``Operand`` and ``Mask`` are arrays (the first may
    be a ``Sequence`` of them), ``Weight`` is a scalar factor, and the rest are options. The body gets arrays
    of one backend and one dtype, and never sees ``out``.

    Parameters
    ----------
    domain : str
        ``"any"`` if it only moves data, ``"arithmetic"`` if integers stay integers, ``"floating"`` if they
        become floats, and ``"real"`` if complex numbers are refused too.
    fuse_from : float
        The number of elements from which the CPU's kernels take over.
    expands : bool
        Whether the result can be as large as the product of the first two operands' sizes.
    """
    return lambda body: cast(Body, _Op(body, domain, fuse_from, expands).entry)


class _Op:
    def __init__(self, body: Callable[..., Any], domain: Domain, fuse_from: float, expands: bool) -> None:
        self.name, self.domain, self.fuse_from, self.expands = body.__name__, domain, fuse_from, expands
        parameters = inspect.signature(body).parameters
        roles = {
            name: str(p.annotation).removesuffix(" | None") for name, p in parameters.items() if name != "out"
        }
        self.variadic = next(iter(roles.values())).startswith("Sequence[")
        self.names = [
            name for name, role in roles.items() if role in ("Array", "Operand", "Mask", "Sequence[Array]")
        ]
        self.masks = [roles[name] == "Mask" for name in self.names]
        self.optional = [parameters[name].default is None for name in self.names]
        self.weights = [name for name, role in roles.items() if role == "Weight"]
        self.options = [name for name in roles if name not in self.names and name not in self.weights]
        self.typings: BoundedCache[Any, _Formula] = BoundedCache(256)
        self.entry, self.body = self._bind(body, parameters)

    def _bind(
        self, body: Callable[..., Any], parameters: Any
    ) -> tuple[Callable[..., Any], Callable[..., Any]]:
        """Write the public function, which sorts its arguments by role, and the call that puts them back.

        They are generated, as dataclasses generates ``__init__``, so that Python itself binds the arguments.
        """
        bare = inspect.Signature(
            [p.replace(annotation=p.empty, default=p.empty) for p in parameters.values()]
        )
        operands = self.names[0] if self.variadic else f"({', '.join(self.names)},)"
        weights, options = (
            "(" + "".join(f"{n}, " for n in names) + ")" for names in (self.weights, self.options)
        )
        passed = [f"{n}={n}" if p.kind is p.KEYWORD_ONLY else n for n, p in parameters.items() if n != "out"]
        source = (
            f"def entry{bare}:\n"
            f"    return _call({operands}, {weights}, {options}, {'out' if 'out' in parameters else None})\n"
            f"def unsorted(_operands, _weights, _options):\n"
            f"    {operands}, {weights}, {options} = _operands, _weights, _options\n"
            f"    return _body({', '.join(passed)})\n"
        )
        scope: dict[str, Any] = {"__name__": body.__module__, "_call": self.call, "_body": body}
        exec(compile(source, f"<op {self.name}>", "exec"), scope)
        entry = functools.wraps(body)(scope["entry"])
        entry.__defaults__, entry.__kwdefaults__ = body.__defaults__, body.__kwdefaults__  # type: ignore[attr-defined]
        return entry, scope["unsorted"]

    def call(self, operands: Any, weights: tuple[Any, ...], options: tuple[Any, ...], out: Any) -> Any:
        try:
            if self.variadic and not (isinstance(operands, (list, tuple)) and operands):
                empty = isinstance(operands, (list, tuple))
                got = "an empty list" if empty else type(operands).__name__
                raise (ValueError if empty else TypeError)(
                    f"{self.names[0]} must be a list of arrays, got {got}"
                )
            formula, arrays, weights = self._prepare(operands, weights)
            return formula.run(arrays, weights, options, out)
        except (TypeError, ValueError, IndexError) as error:
            if type(error) in (TypeError, ValueError, IndexError, AxisError) and len(error.args) == 1:
                error.args = (f"{self.name}: {str(error).removeprefix(self.name + ': ')}",)
            raise

    def _prepare(
        self, operands: Sequence[Any], weights: tuple[Any, ...]
    ) -> tuple["_Formula", list[Any], tuple[Any, ...]]:
        """Return the formula for these types, the operands that were given, and the weights."""
        arrays = [x for x in operands if x is not None]
        key = None
        if arrays and is_array(arrays[0]) and not backend_of(arrays[0]).compiling():
            key = (*[(type(x), getattr(x, "dtype", None)) for x in operands], *map(type, weights))
            try:
                formula = self.typings.get(key)
            except TypeError:
                formula = key = None
            if formula is not None and formula.still_holds(arrays[0]):
                return formula, arrays, weights

        given = [x is not None for x in operands]
        names = [f"{self.names[0]}[{i}]" for i in range(len(operands))] if self.variadic else self.names
        masks, optional = ([False] * len(names),) * 2 if self.variadic else (self.masks, self.optional)
        for name, is_given, may_lack in zip(names, given, optional, strict=True):
            if not is_given and not may_lack:
                raise TypeError(f"{name} must be an array, got None")
        scalars = tuple([weight(name, w) for name, w in zip(self.weights, weights, strict=True)])
        names, masks = ([x for x, keep in zip(each, given, strict=True) if keep] for each in (names, masks))
        typing, converted = resolve(self.domain, names, masks, arrays, scalars)
        formula = _Formula(self, typing, given, converted)
        # The answer is kept if it followed from the types alone.
        unchanged = all(a is b for a, b in zip([*arrays, *weights], [*converted, *scalars], strict=True))
        boolean = weights and all(typing.backend.dtype_name(x.dtype) == "bool" for x in converted)
        if key is not None and unchanged and not boolean and not typing.backend.lazy and not formula.traced:
            self.typings.keep(key, formula)
        return formula, converted, scalars


class _Formula:
    """An op's body, with the casts for operands of particular dtypes."""

    def __init__(self, op: _Op, typing: Typing, given: list[bool], arrays: Sequence[Any]) -> None:
        self.op, self.typing, self.given = op, typing, given
        self.backend = backend = typing.backend
        dtypes = [backend.dtype_name(x.dtype) for x in arrays]
        self.casts = [
            (place, backend.dtypes[to]) for place, to in enumerate(typing.casts) if to != dtypes[place]
        ]
        self.gaps = [place for place, is_given in enumerate(given) if not is_given]
        self.wraps = KIND[typing.working] in "iu"
        self.traced = any(isinstance(x, Proxy) for x in arrays)
        self.identity = (op, backend, typing.result, *given, *dtypes)

    def still_holds(self, like: Any) -> bool:
        """Whether the backend's default dtype is still the one that this formula took."""
        result = self.typing.result
        return not self.typing.by_default or self.backend.default_dtype(KIND[result], like) == result

    def apply(self, arrays: Sequence[Any], weights: tuple[Any, ...], options: tuple[Any, ...]) -> Any:
        """Run the body as written, on arrays or on tracers."""
        operands = list(arrays)
        for place, dtype in self.casts:
            operands[place] = array_namespace(operands[place]).astype(operands[place], dtype)
        for place in self.gaps:
            operands.insert(place, None)
        typing = self.typing
        if self.wraps:  # so that beta=-1 subtracts unsigned integers too
            weights = tuple([w if w in (0, 1) else wrap_integer(w, typing.working) for w in weights])
        result = self.op.body(operands, weights, options)
        if typing.result != typing.working:
            return array_namespace(result).astype(result, self.backend.dtypes[typing.result])
        return result

    def run(self, arrays: list[Any], weights: tuple[Any, ...], options: tuple[Any, ...], out: Any) -> Any:
        backend = self.backend
        if self.traced or isinstance(out, Proxy):
            return self._hand_to_trace(arrays, weights, options, out)
        backend.check(arrays)
        if out is not None:
            _check_out(backend, out, arrays, self.typing.result)
        if not backend.compiling():
            settings = SETTINGS.get()
            shapes = tuple([x.shape for x in arrays])
            size = (
                math.prod(shapes[0]) * math.prod(shapes[1])
                if self.op.expands
                else max(map(math.prod, shapes))
            )
            if settings.wants(math.inf if backend.lazy else size, self.op.fuse_from):
                runner, several = self._runner(arrays, shapes, weights, options, settings)
                if runner is not None and out is not None:
                    _check_out_shape(out, runner.result_shape)
                    runner.run_into(arrays, settings, out)
                    return out
                if runner is not None:
                    results = runner.run(arrays, settings)
                    return tuple(results) if several else results[0]
            if settings.log is not None:
                settings.note(f"on {backend.name}: {self.op.name}, as written")
        result = backend.quietly(self.apply, arrays, weights, options)
        if out is None:
            return result if type(result) is tuple else backend.finish(result)
        _check_out_shape(out, result.shape)
        backend.write(out, result)
        return out

    def _runner(
        self,
        arrays: list[Any],
        shapes: Any,
        weights: tuple[Any, ...],
        options: tuple[Any, ...],
        settings: Settings,
    ) -> tuple[Runner | None, bool]:
        """Return what runs this call fused, if anything does, and whether it gives a tuple."""
        backend = self.backend
        executor = backend.executor(arrays)
        if executor is None:
            return None, False
        # The options go in by their text, which tells 1 from 1.0 and True, and is there for lists too.
        key = (self.identity, shapes, weights, repr(options), settings.fuse)
        found = _runners.get(key)
        if found is None:
            shapes = tuple(map(tuple, shapes))
            graph, scalars, several = record(lambda *xs: self.apply(xs, weights, options), backend, arrays)
            worthwhile = backend.lazy or settings.wants(largest(graph, shapes), self.op.fuse_from)
            runner = (
                runner_for(executor, backend, graph, scalars, shapes, settings, 0) if worthwhile else None
            )
            found = _runners.keep(key, (runner, several))
        return found

    def _hand_to_trace(
        self, arrays: list[Any], weights: tuple[Any, ...], options: tuple[Any, ...], out: Any
    ) -> Any:
        def direct(*values: Any, out: Any = None) -> Any:
            untraced = _Formula(self.op, self.typing, self.given, values)
            return untraced.run([self.backend.adopt(x) for x in values], weights, options, out)

        direct.__name__ = self.op.name
        trace = innermost([*arrays, out])
        assert trace is not None
        if out is None:
            return trace.call_op(
                direct, lambda *xs: self.apply(xs, weights, options), arrays, self.op.expands
            )
        trace.on_backend(direct, arrays, {"out": out}, pure=False)
        return out


def _check_out(backend: Backend, out: Any, arrays: Sequence[Any], dtype: str) -> None:
    if not is_array(out) or isinstance(out, np.generic):
        raise TypeError(f"out must be an array, got {type(out).__name__}")
    if backend.writable and backend_of(out) is not backend:
        raise TypeError(f"out is a {backend_of(out).name} array, but the operands are {backend.name} arrays")
    backend.check_out(out)
    backend.check([arrays[0], out])
    if backend.dtype_name(out.dtype) != dtype:
        raise TypeError(f"out has dtype {backend.dtype_name(out.dtype)}, but the result has dtype {dtype}")


def _check_out_shape(out: Any, shape: Sequence[int]) -> None:
    if out.shape != shape:
        raise ValueError(f"out has shape {tuple(out.shape)}, but the result has shape {tuple(shape)}")
