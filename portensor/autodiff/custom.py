"""Derivatives that the user chooses: none, or one of their own."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Generic, ParamSpec, TypeVar

from ..backends import Backend, array_namespace, backend_of, common_backend
from ..backends.registry import is_array_or_tracer
from ..backends.trees import flattened
from ..tracing.arguments import mapped
from ..tracing.trace import Traced, innermost
from .errors import GradientError
from .trace import GradTrace
from .tracer import Opened

P = ParamSpec("P")
R = TypeVar("R")
Tree = TypeVar("Tree")


def stop_gradient(x: Tree, /) -> Tree:
    """Return the same values as constants, so that no gradient flows through them.

    ``x`` is an array, or arrays nested in lists, tuples and dicts. torch's and JAX's own autograd stop too.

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

    Under one transform both get plain arrays, so they may call compiled code. For second derivatives
    they must be traceable. torch's and JAX's own autograd use the derivative too. JAX runs ``forward`` again
    on the way back, as does torch for a second derivative.

    Examples
    --------
    >>> from scipy.special import digamma, gammaln
    >>> log_gamma = pt.custom_vjp(gammaln)
    >>> log_gamma.defvjp(lambda x: (gammaln(x), x), lambda x, g: (g * digamma(x),))
    >>> pt.grad(log_gamma)(1.0)
    array(-0.57721566)
    """

    def __init__(self, function: Callable[P, R], /, nondiff_argnums: Sequence[int] = ()) -> None:
        if not callable(function):
            raise TypeError(f"custom_vjp: expected a function, got {type(function).__name__}")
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
        result: R = _Call(self, values).run()
        return result


class _Call:
    """One call, as a function from the arrays in its arguments to those in its output."""

    def __init__(self, custom: custom_vjp[Any, Any], args: tuple[Any, ...]) -> None:
        self.custom, self.args = custom, args
        self.leaves, self.structure = flattened(args)
        self.places = [place for place, x in enumerate(self.leaves) if is_array_or_tracer(x)]
        self.output: Any = None

    def _error(self, message: str) -> GradientError:
        return GradientError(f"custom_vjp: {self.custom.name}: {message}")

    def _arguments(self, arrays: Sequence[Any]) -> Any:
        given = dict(zip(self.places, arrays, strict=True))
        return self.structure.unflatten([given.get(place, x) for place, x in enumerate(self.leaves)])

    def _results(self, output: Any, like: Any, level: int) -> tuple[Any, ...]:
        leaves, self.output = flattened(output)
        if any(isinstance(y, Traced) and y.owner.level >= level > 0 for y in leaves):
            raise self._error("it uses a traced value that is not an argument; pass that value as one")
        return tuple([y if is_array_or_tracer(y) else array_namespace(like).asarray(y) for y in leaves])

    def _plain(self, *arrays: Any) -> tuple[Any, ...]:
        return self._results(self.custom.function(*self._arguments(arrays)), arrays[0], 0)

    def _again(self, *arrays: Any) -> tuple[Any, ...]:
        return self._results(self.custom(*self._arguments(arrays)), arrays[0], 0)

    def _forward(self, level: int, arrays: Sequence[Any], needs: tuple[bool, ...]) -> Any:
        if self.custom.rule is None:
            raise self._error("it has no derivative yet; call defvjp(forward, backward)")
        args = self._arguments(arrays)
        pair = self.custom.rule[0](*args)
        if not isinstance(pair, (tuple, list)) or len(pair) != 2:
            raise self._error(f"forward must return (output, residuals), got {type(pair).__name__}")
        results, residuals = self._results(pair[0], arrays[0], level), pair[1]
        fixed = [args[place] for place in self.custom.nondiff_argnums]
        shapes = [tuple(x.shape) for x in arrays]
        unused = results if len(results) > 1 else None

        def pull(cotangents: Sequence[Any]) -> list[Any]:
            if unused is not None:
                pairs = zip(unused, cotangents, strict=True)
                cotangents = [array_namespace(y).zeros_like(y) if g is None else g for y, g in pairs]
            found = self.custom.rule[1](*fixed, residuals, self.output.unflatten(cotangents))  # type: ignore[index]
            return self._parts(found, shapes, needs, cotangents[0])

        return results, pull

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

    def _in_host_autograd(self, backend: Backend, arrays: list[Any]) -> Any:
        if not backend.autograd_enabled():  # JAX traces both directions, and its functions are pure.
            return backend.attach(
                self._plain, lambda needs, gs, xs: self._forward(0, xs, needs)[1](gs), arrays
            )
        needs = tuple([backend.watching([x]) for x in arrays])
        results, pull = self._forward(0, stop_gradient(arrays), needs)
        if backend.watching(results):
            raise self._error(
                "it uses a value that requires a gradient and is not an argument; pass it as one"
            )

        def backward(needs: tuple[bool, ...], cotangents: Sequence[Any], inputs: Sequence[Any]) -> Any:
            if not backend.watching(inputs):
                return pull(cotangents)
            again, tracked = self._forward(
                0, inputs, needs
            )  # A second derivative needs the residuals' history.
            if any(bool(backend.xp.any((a != b) & (a == a))) for a, b in zip(results, again, strict=True)):
                raise self._error("a second derivative runs forward again, and it gave another output")
            return tracked(cotangents)

        return backend.attach(lambda *_: stop_gradient(results), backward, arrays)

    def run(self) -> Any:
        arrays = [self.leaves[place] for place in self.places]
        self.leaves = [None if is_array_or_tracer(x) else x for x in self.leaves]
        args, self.args = self.args, ()
        trace = innermost(arrays)
        if isinstance(trace, GradTrace):
            opened = Opened(trace, arrays, {})
            if not opened.differentiated:
                results = trace.below(self._again, *opened.args)
                results = self._results(self.output.unflatten(results), arrays[0], trace.level)
                return self.output.unflatten(trace.constant(results, borrowed=True))
            fixed = flattened([args[place] for place in self.custom.nondiff_argnums])[0]
            if Opened(trace, fixed, {}).differentiated:
                raise self._error("an argument in nondiff_argnums is being differentiated; use stop_gradient")
            trace.customized = True
            results = trace.joint(self._again, arrays, functools.partial(self._forward, trace.level))
        elif trace is None and arrays and any(backend_of(x).watching([x]) for x in arrays):
            results = self._in_host_autograd(common_backend(arrays), arrays)
        else:
            return self.custom.function(*args)
        return self.output.unflatten(results)
