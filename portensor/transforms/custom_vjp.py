"""Derivatives that the user chooses: none, or one of their own."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Generic, ParamSpec, TypeVar

import numpy as np

from ..backends import Backend, array_namespace, backend_of, common_backend
from ..backends.registry import is_array_or_tracer
from ..backends.staging import uncompiled
from ..base.trees import flattened
from ..frontend.aliasing import peek
from ..frontend.arguments import mapped
from ..frontend.array import TracedArray
from ..frontend.calls import plain, untraced
from ..frontend.functional import FunctionalScope
from ..frontend.guards import fingerprint
from ..frontend.scope import enclosing
from ..ir.errors import GradientError
from ..ir.trace import Tracer, backend_among, bind, dtype_of, is_differentiated, layers
from ..primitives.calls import CUSTOM_VJP, Custom
from ..primitives.elementwise import FULL_LIKE
from .session import check_callable

P = ParamSpec("P")
R = TypeVar("R")
Tree = TypeVar("Tree")


def stop_gradient(x: Tree, /) -> Tree:
    """Return the same values as constants, so that no gradient flows through them.

    ``x`` is an array, or arrays nested in lists, tuples, dicts and dataclasses. torch's and JAX's own
    autograd stop too.

    Examples
    --------
    >>> pt.grad(lambda x: x * pt.stop_gradient(x))(3.0)
    array(3.)
    """
    result: Tree = mapped(lambda x: array_namespace(x).stop_gradient(x) if is_array_or_tracer(x) else x, x)
    return result


class custom_vjp(Generic[P, R]):
    """Give a function a derivative of your own, as ``jax.custom_vjp`` does.

    Call ``defvjp(forward, backward)`` on the result. ``forward`` takes the function's arguments and returns
    ``(output, residuals)``. ``backward`` takes the arguments in ``nondiff_argnums``, the residuals and the
    output's cotangent. It returns a tuple with a cotangent, or None, for each other argument.

    Under one gradient transform both get copies as plain arrays, so they may call compiled code. For second
    derivatives, `jvp` and `vmap` they must be array code. torch's and JAX's own autograd use the derivative
    too. JAX and ``torch.func`` run ``forward`` again on the way back, as does torch for a second derivative.

    Examples
    --------
    >>> from scipy.special import digamma, gammaln
    >>> log_gamma = pt.custom_vjp(gammaln)
    >>> log_gamma.defvjp(lambda x: (gammaln(x), x), lambda x, g: (g * digamma(x),))
    >>> pt.grad(log_gamma)(1.0)
    array(-0.57721566)
    """

    def __init__(self, function: Callable[P, R], /, nondiff_argnums: Sequence[int] = ()) -> None:
        check_callable("custom_vjp", function)
        functools.update_wrapper(self, function, updated=())
        self.function, self.nondiff_argnums = function, sorted(nondiff_argnums)
        self.name = getattr(function, "__name__", "a function")
        self.rule: tuple[Callable[..., Any], Callable[..., Any]] | None = None

    def defvjp(self, forward: Callable[..., Any], backward: Callable[..., Any]) -> None:
        """Set the derivative."""
        self.rule = forward, backward

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        values: tuple[Any, ...] = args
        if kwargs:
            bound = inspect.signature(self.function).bind(*args, **kwargs)
            bound.apply_defaults()
            if bound.kwargs:
                raise TypeError(f"custom_vjp: {self.name} cannot take keyword-only arguments")
            values = bound.args
        result: R = _run(self, values)
        return result


def _isolated(name: str, function: Callable[..., list[Any]], values: Sequence[Any]) -> list[Any]:
    """Call a user's function on arrays that it cannot spoil, and return values that it cannot change."""
    values = [
        x.value if isinstance(x, Tracer) and not x.trace.level and x.value is not None else x for x in values
    ]
    if any(isinstance(x, Tracer) for x in values):
        with FunctionalScope("custom_vjp", backend_among(values), outlives=True) as scope:
            traced = list(map(scope.adopt, values))
            results = [y if y is None else scope.operand(_as_array(y, traced[0])) for y in function(*traced)]
            written = any(x.alias is not None and x.alias.written for x in traced)
    else:
        copies = [backend_of(x).snapshot(backend_of(x).finish(x)) for x in values]
        before = list(map(fingerprint, copies))
        results = [y if y is None else _as_array(y, copies[0]) for y in untraced(function, *copies)]
        written = before != list(map(fingerprint, copies))
        for place, y in enumerate(results):
            if isinstance(y, TracedArray):
                results[place] = peek(y)
            elif y is not None and not any(y is x for x in copies):
                results[place] = backend_of(y).snapshot(y)
    if written and name:
        raise GradientError(f"custom_vjp: {name}: it writes to an argument; return the new value instead")
    return results


def _as_array(y: Any, like: Any) -> Any:
    if isinstance(y, np.generic):
        return np.asarray(y)
    return y if is_array_or_tracer(y) else array_namespace(like).asarray(y)


class _Call:
    """One call, as a function from the arrays in its arguments to those in its output."""

    def __init__(self, custom: custom_vjp[Any, Any], args: tuple[Any, ...]) -> None:
        self.custom = custom
        leaves, self.structure = flattened(args)
        self.places = [place for place, x in enumerate(leaves) if is_array_or_tracer(x)]
        self.leaves = [None if is_array_or_tracer(x) else x for x in leaves]
        self.output: Any = None

    def _error(self, message: str) -> GradientError:
        return GradientError(f"custom_vjp: {self.custom.name}: {message}")

    def _arguments(self, arrays: Sequence[Any]) -> Any:
        given = dict(zip(self.places, arrays, strict=True))
        return self.structure.unflatten([given.get(place, x) for place, x in enumerate(self.leaves)])

    def _function(self, *values: Any) -> tuple[Any, ...]:
        """Run the function itself on values, whose gradients only the library's own autograd may want."""
        backend = backend_among(values)
        if (
            backend.autograd
            and not any(isinstance(x, Tracer) for x in values)
            and backend.autograd.watching(values)
        ):
            return self._in_host_autograd(backend, values)
        return self._plain(*values)

    def _plain(self, *values: Any) -> tuple[Any, ...]:
        def function(*arrays: Any) -> list[Any]:
            leaves, self.output = flattened(self.custom.function(*self._arguments(arrays)))
            return leaves

        return tuple(_isolated(self.custom.name, function, values))

    def _forward(self, values: Sequence[Any], needs: tuple[bool, ...], level: int) -> Any:
        """Run the user's ``forward``. Its results must not hold a tracer of ``level`` or above."""
        if (rule := self.custom.rule) is None:
            raise self._error("it has no derivative yet; call defvjp(forward, backward)")
        kept: dict[str, Any] = {}

        def forward(*arrays: Any) -> list[Any]:
            args = self._arguments(arrays)
            pair = rule[0](*args)
            if not isinstance(pair, (tuple, list)) or len(pair) != 2:
                raise self._error(f"forward must return (output, residuals), got {type(pair).__name__}")
            results, self.output = flattened(pair[0])
            rest, kept["structure"] = flattened(
                ([args[place] for place in self.custom.nondiff_argnums], pair[1])
            )
            kept["leaves"] = [None if is_array_or_tracer(x) else x for x in rest]
            return [*results, *filter(is_array_or_tracer, rest)]

        flat = _isolated(self.custom.name, forward, values)
        if any(x.trace.level == level for y in flat for x in layers(y)):
            raise self._error("it uses a traced value that is not an argument; pass that value as one")
        output, count, shapes = self.output, self.output.num_leaves, [tuple(x.shape) for x in values]
        # With several results, the unused ones get zeros, so those are residuals too.
        residuals = flat[count:] + (flat[:count] if count > 1 else [])

        def backward(*arrays: Any) -> list[Any]:
            remaining = iter(arrays[count:])
            fixed, saved = kept["structure"].unflatten(
                [next(remaining) if x is None else x for x in kept["leaves"]]
            )
            return self._parts(
                rule[1](*fixed, saved, output.unflatten(arrays[:count])), shapes, needs, arrays[0]
            )

        def on_values(saved: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
            if count > 1:
                pairs = zip(saved[-count:], cotangents, strict=True)
                cotangents = [bind(FULL_LIKE, (y, 0), dtype_of(y)) if g is None else g for y, g in pairs]
            return _isolated("", backward, [*cotangents, *(saved[:-count] if count > 1 else saved)])

        return tuple(flat[:count]), residuals, on_values

    def _parts(self, found: Any, shapes: list[Any], needs: tuple[bool, ...], like: Any) -> list[Any]:
        """Check what ``backward`` returned, and give the part of each array."""
        structures, fixed = self.structure.children(), self.custom.nondiff_argnums
        count = len(structures) - len(fixed)
        if not isinstance(found, (tuple, list)) or len(found) != count:
            got = f"{len(found)} of them" if isinstance(found, (tuple, list)) else type(found).__name__
            raise self._error(f"backward must return a tuple of {count} cotangent(s), got {got}")
        given = iter(found)
        leaves: list[Any] = []
        for place, structure in enumerate(structures):
            part = None if place in fixed else next(given)
            try:
                leaves += [None] * structure.num_leaves if part is None else structure.flatten_up_to(part)
            except ValueError as error:
                raise self._error(
                    f"the cotangent of argument {place} is not nested as it is: {error}"
                ) from None
        parts = [leaves[place] if need else None for place, need in zip(self.places, needs, strict=True)]
        parts = [
            part if part is None or is_array_or_tracer(part) else array_namespace(like).asarray(part)
            for part in parts
        ]
        for part, shape in zip(parts, shapes, strict=True):
            if part is not None and tuple(part.shape) != shape:
                raise self._error(
                    f"backward gave a cotangent of shape {tuple(part.shape)} for an array of {shape}"
                )
        return parts

    def _vjp(self, needs: tuple[bool, ...], cotangents: Sequence[Any], arrays: Sequence[Any]) -> Any:
        """Run both passes, and return the results and the cotangents of the arrays."""
        results, residuals, backward = self._forward(arrays, needs, -1)
        return results, backward(residuals, cotangents)

    def _in_host_autograd(self, backend: Backend, arrays: Sequence[Any]) -> tuple[Any, ...]:
        autograd: Any = backend.autograd
        if autograd.functional():
            return tuple(autograd.attach(self._plain, lambda *args: self._vjp(*args)[1], arrays))
        needs = tuple([autograd.watching([x]) for x in arrays])
        results, residuals, first_backward = self._forward(stop_gradient(list(arrays)), needs, -1)
        if autograd.watching(results):
            raise self._error(
                "it uses a value that requires a gradient and is not an argument; pass it as one"
            )

        def backward(needs: tuple[bool, ...], cotangents: Sequence[Any], inputs: Sequence[Any]) -> Any:
            if not autograd.watching(inputs):
                return first_backward(residuals, cotangents)
            again, parts = self._vjp(needs, cotangents, inputs)  # A second derivative needs their history.
            if any(bool(backend.xp.any((a != b) & (a == a))) for a, b in zip(results, again, strict=True)):
                raise self._error("a second derivative runs forward again, and it gave another output")
            return parts

        return tuple(autograd.attach(lambda *_: stop_gradient(results), backward, arrays))


@uncompiled
def _run(custom: custom_vjp[Any, Any], args: tuple[Any, ...]) -> Any:
    arrays = [x for x in flattened(args)[0] if is_array_or_tracer(x)]
    traced = [x for x in arrays if isinstance(x, TracedArray)]
    scope, call = enclosing(traced, not traced), _Call(custom, args)
    if traced and (scope.owns_new_arrays or all(x.scope is None for x in traced)):
        fixed = flattened([args[place] for place in custom.nondiff_argnums])[0]
        if any(isinstance(x, TracedArray) and is_differentiated(peek(x)) for x in fixed):
            raise call._error("an argument in nondiff_argnums is being differentiated; use stop_gradient")
        primitive = Custom(custom.name, call._function, call._forward)
        operands = [np.asarray(x) if isinstance(x, np.generic) else x for x in arrays]
        results = scope.apply(lambda *values: bind(CUSTOM_VJP, values, "", primitive), operands)
        return call.output.unflatten(results)
    known = [x for x in map(peek, arrays) if not isinstance(x, Tracer)]
    if any(backend_of(x).autograd and backend_of(x).autograd.watching([x]) for x in known):  # type: ignore[union-attr]
        results = call._in_host_autograd(common_backend(arrays), list(map(plain, arrays)))
        return call.output.unflatten(results)
    return custom.function(*args)
