"""The trace behind ``grad``: it has each call computed a level below, and notes how to go backwards."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from ..backends import Backend, Proxy, backend_of
from ..backends.dtypes import KIND, SCALAR_KINDS
from ..backends.registry import is_array
from ..tracing.namespace import namespace_for
from ..tracing.trace import ACTIVE, Trace, Traced, WholeOp, dispatch, innermost
from . import natives, quick, writes
from .errors import GradientError, lost
from .pulling import link
from .rules import COMPOSITES, CONSTANT, RULES, Rule
from .rules.indexing import is_basic
from .rules.shapes import from_nested
from .tape import Layout, Node
from .tracer import GradTracer, Opened, frozen

_next_level = itertools.count(1).__next__
_SEQUENCES = (list, tuple)
# Conversions that give nothing that could have had a gradient.
_HARMLESS = frozenset(("bool", "contains", "format", "index", "int", "repr", "round", "str", "methodcaller"))

#: Takes the operands' values and which need a gradient. Gives the results, and their pull.
Forward = Callable[[list[Any], tuple[bool, ...]], tuple[Any, Callable[[list[Any]], Sequence[Any]]]]


class GradTrace(Trace):
    """One run of a function that is being differentiated. As a context manager, it is the active trace."""

    def __init__(self, backend: Backend, arrays: Sequence[Any]) -> None:
        self.backend, self.level, self.parent = backend, _next_level(), ACTIVE.get()
        self.xp = namespace_for(backend)
        self.open = True
        #: Whether any value is a tracer, lazy, or of another library, so that calls must find their way.
        self.mixed = self.parent is not None or backend.lazy
        #: Whether any derivative is a user's own, and so perhaps not traceable.
        self.customized = False
        #: Whether the library's own switch for gradients was on, so that turning it off means something.
        self.switchable = backend.autograd_enabled()
        #: An error that other code may have swallowed, and the copies that it was given, with their
        #: originals.
        self.swallowed: GradientError | None = None
        self.exported: list[tuple[Any, Any]] = []
        plain = [x for x in arrays if not isinstance(x, Proxy)]
        self.fusable = all(x.owner.fusable for x in arrays if isinstance(x, Traced)) and (
            not plain or backend.executor(plain) is not None
        )

    def __enter__(self) -> Self:
        self._token = ACTIVE.set(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.open = False
        ACTIVE.reset(self._token)
        exported, self.exported = self.exported, []
        if error is not None:
            if isinstance(error.__cause__, GradientError):  # NumPy hides it, as in ``plain[0] = x[0]``.
                raise error.__cause__.with_traceback(error.__traceback__) from None
        elif self.swallowed is not None:
            raise self.swallowed
        elif any(copy.tobytes() != value.tobytes() for copy, value in exported):
            raise GradientError(
                "the result of np.asarray(x) was written to, but under grad it is a copy; write to x itself"
            )

    # Tracers

    def owns(self, x: Any) -> bool:
        """Whether ``x`` is a tracer of this trace."""
        return type(x) is GradTracer and x.owner is self

    def accepts(self, x: Any) -> bool:
        """Whether ``x`` can be the value of a tracer."""
        if not is_array(x) and not isinstance(x, Proxy):
            return False
        home = backend_of(x)
        if home is not self.backend or isinstance(x, Proxy):
            if home is not self.backend and {home.name, self.backend.name} != {"numpy", "dask"}:
                return False
            self.mixed = True
        return x.dtype in home.names and (type(x) in (np.ndarray, np.memmap) or not isinstance(x, np.ndarray))

    def differentiated(self, value: Any, parents: Sequence[Node | None] = (), pull: Any = None) -> GradTracer:
        """Return a tracer with a new node."""
        x = GradTracer(self, value)
        lazy = x.home.lazy
        if lazy and math.isnan(sum(x.shape)):
            raise ValueError(
                f"a Dask array of unknown sizes, {x.shape}, cannot be differentiated; select with xp.where "
                "in place of a boolean mask, or call compute_chunk_sizes() on the argument"
            )
        x.node = Node(Layout(x.shape, x.dtype_name, value if lazy else None), parents, pull)
        return x

    def constant(self, result: Any, borrowed: bool = False) -> Any:
        """Return a result with a tracer for each array in it."""
        if isinstance(result, _SEQUENCES):
            return _like(result, [self.constant(x, borrowed) for x in result]) if result else result
        if not self.open or not self.accepts(result):
            return result
        x = GradTracer(self, result)
        x.borrowed = borrowed
        return x

    def keep(self, x: Any) -> Any:
        """Return an argument in a form that the tape can hold: untraced, and safe from later writes."""
        if type(x) is GradTracer and x.owner is self:
            return x.held()
        if type(x) in SCALAR_KINDS:
            return x
        if isinstance(x, _SEQUENCES):
            return (list if type(x) is list else tuple)(map(self.keep, x))
        return frozen(x) if isinstance(x, Proxy) or is_array(x) else x

    # Calls

    def below(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call a function on values, with the enclosing trace active."""
        token = ACTIVE.set(self.parent)
        try:
            return function(*args)
        finally:
            ACTIVE.reset(token)

    def compute(self, name: str, host: Callable[..., Any], opened: Opened) -> Any:
        """Return the result of a call of the namespace on the values."""
        if not self.mixed and not opened.others:
            return host(*opened.args, **opened.kwargs)
        if self.backend.name in ("numpy", "dask") and (
            name == "getitem" or getattr(host, "__module__", "") != "_operator"
        ):
            homes = [x.home for x in opened.own] + [backend_of(x) for x in opened.others]
            home = next((each for each in homes if each.lazy), homes[0] if opened.own else None)
            host = host if home is None else home.function(name)
        return self.below(dispatch, name, host, opened.args, opened.kwargs)

    def call(self, name: str, host: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self.switchable and not self.backend.autograd_enabled():
            args = self._stopped(args)
        if self.open and not self.mixed and (found := quick.call(self, name, host, args, kwargs)) is not None:
            return found
        rule = RULES.get(name)
        if (kwargs and "out" in kwargs) or (rule is None and name not in CONSTANT and name not in COMPOSITES):
            return self.native(name, host, args, kwargs)
        if name in ("asarray", "astype") and self._changes_nothing(name, args, kwargs):
            return args[0]
        if name == "getitem" and self.backend.writable:
            args = args[0], self._with_integers(args[1])
        private = name == "getitem" and self.owns(args[0]) and args[0].private
        opened = Opened(self, args, kwargs)
        operands: list[str] = []
        if opened.differentiated and name not in CONSTANT:
            if rule is None:
                return COMPOSITES[name](self.xp, *args, **kwargs)
            given = dict(zip(rule.parameters, args, strict=False), **kwargs)
            found = self._operands(rule, given, opened) if len(given) == len(args) + len(kwargs) else None
            if found is None:
                return self._restated(name, host, rule, args, kwargs)
            operands = found
        result = self.compute(name, host, opened)
        if private:  # A copy of the slice leaves the next write free to go in place.
            result, args[0].private = frozen(result), True
        if rule is not None and operands:
            traced = self.recorded(name, host, args, kwargs, result, rule, given, operands)
        else:
            traced = self.constant(result)
        if (rule is not None and rule.views) or name in ("asarray", "astype", "stop_gradient"):
            self.note_sharing(name, args, kwargs, traced)
        return traced

    def _stopped(self, x: Any) -> Any:
        """Return arguments with constants in place of differentiated values."""
        if isinstance(x, _SEQUENCES):
            return _like(x, list(map(self._stopped, x)))
        return self.constant(Opened(self, (x,), {}).args[0], x.borrowed) if self.owns(x) and x.node else x

    def _with_integers(self, key: Any) -> Any:
        """Return a key with Python integers for the 0-d arrays that would give a view, as those do."""
        if type(key) is tuple:
            return tuple(map(self._with_integers, key))
        if (isinstance(key, Proxy) or is_array(key)) and not key.shape:
            home = backend_of(key)
            scalar = home.element_views or (isinstance(key, Traced) and key.immutable)
            if (
                scalar
                and KIND[home.dtype_name(key.dtype)] == "i"
                and (isinstance(key, Proxy) or home.readable(key))
            ):
                return int(key)
        return key

    def _changes_nothing(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        x, dtype = args[0], args[1] if len(args) == 2 else kwargs.get("dtype")
        if not self.owns(x) or len(args) > 2 or kwargs.get("copy", name == "astype") or x.immutable:
            return False
        return (dtype is None or dtype == x.dtype) and kwargs.get("device") in (None, x.device)

    def _operands(self, rule: Rule, given: dict[str, Any], opened: Opened) -> list[str] | None:
        """Return the parameters to take a gradient for, or None if the rule does not cover the call."""
        operands, count = [], 0
        for name, x in given.items():
            if name not in rule.pulls:
                if name not in rule.parameters:
                    return None
            elif type(x) is GradTracer and x.owner is self:
                count += x.node is not None
            elif name == "arrays" and isinstance(x, _SEQUENCES):
                count += sum(self.owns(each) and each.node is not None for each in x)
            elif not (type(x) in SCALAR_KINDS or x is None or isinstance(x, Proxy) or is_array(x)):
                return None
        for name, pull in rule.pulls.items():
            x = given.get(name)
            if pull is not None and (name == "arrays" or (self.owns(x) and x.node is not None)):  # type: ignore[union-attr]
                operands.append(name)
        return operands if count == opened.differentiated else None

    def _restated(self, name: str, host: Any, rule: Rule, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Take a call with lists for arrays, or with options that only the library has."""

        def array(parameter: str, x: Any) -> Any:
            if parameter == "arrays":
                if isinstance(x, Proxy):
                    return self.xp.unstack(x)
                return [array("", each) for each in x] if any(isinstance(i, _SEQUENCES) for i in x) else x
            if (parameter and parameter not in rule.pulls) or not isinstance(x, (*_SEQUENCES, range)):
                return x
            return from_nested(self.xp, x) if innermost([x]) else self.xp.asarray(x)

        if name == "asarray" and isinstance(args[0], _SEQUENCES):
            return from_nested(self.xp, *args, **kwargs)
        arrays = [*map(array, rule.parameters, args), *args[len(rule.parameters) :]]
        options = {parameter: array(parameter, x) for parameter, x in kwargs.items()}
        if any(
            a is not b for a, b in zip((*arrays, *options.values()), (*args, *kwargs.values()), strict=True)
        ):
            return self.call(name, host, arrays, options)
        standard = self.backend.standard_call(name, args, kwargs)
        if standard is None or (len(standard[1]), standard[2].keys()) == (len(args), kwargs.keys()):
            kinds = ", ".join([*(type(x).__name__ for x in args if not isinstance(x, Proxy)), *kwargs])
            raise lost(f"{name}, with these arguments ({kinds}),")
        return self.call(standard[0], self.backend.function(standard[0]), *standard[1:])

    def recorded(
        self,
        name: str,
        host: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        result: Any,
        rule: Rule,
        given: dict[str, Any],
        operands: list[str],
    ) -> Any:
        """Return the result of a call as tracers, with the rule's pulls on the tape."""
        if isinstance(result, _SEQUENCES) and not result:
            return result
        self.check_result(name, result)
        return self.outputs(result, *link(self, rule, given, operands, result))

    def check_result(self, name: str, result: Any) -> None:
        """Raise unless a call's results can be the values of tracers."""
        for x in result if isinstance(result, _SEQUENCES) else (result,):
            if not self.accepts(x):
                raise lost(f"{name}, which gives a {type(x).__name__} of {getattr(x, 'dtype', 'no dtype')},")

    def outputs(self, result: Any, parents: Sequence[Node | None], pull: Callable[[Any], Any]) -> Any:
        """Return one result, or a sequence of them, as tracers. Those that are not floating are constants."""
        if not isinstance(result, _SEQUENCES):
            x = self.differentiated(result, parents, pull)
            if KIND[x.dtype_name] not in "fc":
                x.node = None
            return x
        hub = (Node(None, parents, pull),)
        return _like(result, [self.outputs(x, hub, self.selector(i)) for i, x in enumerate(result)])

    def selector(self, position: int) -> Callable[[Any], Any]:
        """Return what links one of several results to the node of their call."""
        return lambda g: ({position: g},)

    def note_sharing(self, name: str, args: Sequence[Any], kwargs: Any, traced: Any) -> None:
        """Note what the results of a call would be views of, untraced."""
        base: Any = args[0] if args else None
        if kwargs.get("copy", name == "astype") or (name == "getitem" and not is_basic(args[1])):
            return
        for x in traced if isinstance(traced, _SEQUENCES) else (traced,):
            if not self.owns(x):
                continue
            x.borrowed = (
                base.borrowed if self.owns(base) else not isinstance(base, (*_SEQUENCES, *SCALAR_KINDS))
            )
            shares = name in RULES and RULES[name].views and self.owns(base) and not x.immutable
            if shares and (x.shape or x.home.element_views or name != "getitem"):
                if name == "getitem":
                    x.window = (base, args[1])
                if name == "getitem" or isinstance(x.value, Proxy) or x.home.is_view(x.value):
                    x.share_with(base)

    def joint(self, again: Callable[..., Any], operands: Sequence[Any], forward: Forward) -> Any:
        """Record a function of several arrays as one node. ``again`` is that function, for tracers."""
        Opened(self, operands, {})
        parents = [x.node if self.owns(x) else None for x in operands]
        needs = tuple([node is not None for node in parents])
        result, pull = self.below(forward, [self.keep(x) for x in operands], needs)
        self.check_result(getattr(again, "__name__", "a function"), result)
        if not isinstance(result, _SEQUENCES):
            return self.outputs(result, parents, lambda g: pull([g]))
        count = len(result)
        return self.outputs(result, parents, lambda g: pull([g.get(i) for i in range(count)]))

    def call_op(self, op: WholeOp, operands: Sequence[Any], out: Any = None) -> Any:
        from .whole_ops import on_tape

        if out is not None:
            raise TypeError("out cannot be used under grad; use the returned array instead")
        if self.switchable and not self.backend.autograd_enabled():
            operands = self._stopped(operands)
        opened = Opened(self, operands, {})
        if not op.large or (opened.differentiated and not self.fusable):
            # Some libraries' operators refuse a tracer on their right.
            lifted = [x if isinstance(x, Proxy) else self.constant(x, borrowed=True) for x in operands]
            return self.backend.quietly(op.formula, *lifted)
        if opened.differentiated:
            return on_tape(self, op, operands)
        return self.constant(self.below(op.direct, *opened.args), borrowed=bool(opened.others))

    def native(self, name: str, host: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return natives.call(self, name, host, args, kwargs)

    def convert(self, host: Callable[..., Any], x: Any, *args: Any) -> Any:
        name = getattr(host, "__name__", type(host).__name__)
        if not self.open and name in ("repr", "str"):
            return host(x.value)
        opened = Opened(self, (x, *args), {})
        if opened.differentiated and name not in _HARMLESS:
            raise lost(f"{name}(), or a function such as math.sin that calls it,")
        return host(*opened.args)

    def export(self, x: Any, convert: Callable[[Any], Any]) -> Any:
        if Opened(self, (x,), {}).differentiated:
            raise lost("Conversion to a plain array, as by np.asarray, compiled code or another library,")
        copy = frozen(x.value) if self.open else x.value  # The tape may hold the value.
        result = convert(copy)
        if self.open and result is copy and type(copy) is np.ndarray:
            self.exported.append((copy, x.value))
        return result

    def capture(self, x: Any, convert: Callable[[Any], Any]) -> Any:
        try:
            return self.export(x, convert)
        except GradientError as error:
            self.swallowed = error
            raise

    def set_item(self, target: Any, key: Any, value: Any) -> None:
        writes.set_item(self, target, key, value)

    def update(
        self, target: Any, binary: Callable[..., Any], in_place: Callable[..., Any], other: Any
    ) -> Any:
        result = binary(target, other)
        return result if target.immutable else writes.overwrite(self, target, result)


def _like(sequence: Any, items: list[Any]) -> Any:
    """Return items in the type of a sequence, which may be a named tuple."""
    return getattr(type(sequence), "_make", type(sequence))(items)
