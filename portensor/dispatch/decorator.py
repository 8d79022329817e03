"""The op decorator. It finds the formula for a call's types, and names the op in errors."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from ..backends import Backend, backend_of
from ..backends.generic import Generic
from ..backends.registry import RunTimeNumber, is_array_or_tracer
from ..base.cache import BoundedCache
from ..base.containers import Container
from ..base.settings import LARGE
from .composites import put_name
from .formula import Definition, Formula
from .operands import Domain, fixed, resolve, weight
from .signature import Signature

Body = TypeVar("Body", bound=Callable[..., Any])

#: As ``fuse_from``: for an op whose formula takes so many passes that a kernel is quicker at any size.
ALWAYS = 1
#: As ``fuse_from``: for an op that only takes views.
NEVER = math.inf


def op(
    domain: Domain,
    *,
    fuse_from: float = LARGE,
    expands: bool = False,
    needs: str | None = None,
    views: bool = False,
) -> Callable[[Body], Body]:
    """Make an op of a function over the array API namespace.

    The annotations say what each parameter is: ``Array``, ``Operand``, ``Mask``, ``Index`` and ``Unpromoted``
    are arrays (the first may be a ``Sequence`` of them), ``Weight`` is a scalar factor, and the rest are
    options. The body gets arrays of one backend, and but for the last three kinds, of one dtype. It never
    sees ``out``.

    Parameters
    ----------
    domain : str
        ``"any"`` if it only moves data, ``"ordered"`` if it compares real numbers, ``"arithmetic"`` if
        integers stay integers, ``"floating"`` if they become floats,
        and ``"real"`` if complex numbers are refused too.
    fuse_from : float
        The number of elements from which the CPU's kernels take over.
    expands : bool
        Whether the result can be as large as the product of the first two operands' sizes.
    needs : str, optional
        A primitive beyond the standard. Where a library lacks it, kernels take over at any size.
    views : bool
        Whether a result may be a view of an operand, which a write could then go through.
    """

    def decorate(body: Body) -> Body:
        signature = Signature(body)
        definition = Definition(
            body.__name__.lstrip("_"),
            signature.unsorted(),
            domain,
            fuse_from,
            expands,
            needs,
            bool(signature.weights),
            views,
            tuple([i for i, name in enumerate(signature.operands) if signature.apart.get(name) == "Mask"]),
            tuple([i for i, name in enumerate(signature.options) if name == "skipna"]),
        )
        return cast(Body, signature.entry(_Op(definition, signature).call))

    return decorate


def _backend_among(operands: Sequence[Any]) -> Backend | None:
    for x in operands:
        if is_array_or_tracer(x):
            return backend_of(x)
    return None


class _Op:
    def __init__(self, definition: Definition, signature: Signature) -> None:
        self.definition, self.signature = definition, signature
        self.variadic = signature.variadic
        self.formulas: BoundedCache[Any, Formula] = BoundedCache(256)

    def call(
        self, types: Any, operands: Any, weights: tuple[Any, ...], options: tuple[Any, ...], out: Any
    ) -> Any:
        try:
            if self.variadic:
                types = self._types_of_sequence(types, operands)
            if not (cached := type(operands[0]) is np.ndarray):
                backend = _backend_among(operands)
                cached = backend is None or not backend.compiling()
                types = (backend, types) if cached else types  # Traced arrays of all backends have one type.
            try:
                formula = self.formulas.get(types) if cached else None
            except TypeError:  # The standard does not promise that dtypes can be hashed.
                formula, cached = None, False
            if formula is None or (formula.conditional and not formula.still_holds(operands)):
                # No formula is ever kept for a container, so ordinary calls do not look for one.
                for x in operands:
                    if isinstance(x, Container) and (hook := x.hooks.get(self.definition.name)):
                        return hook(**self.signature.by_name(operands, weights, options, out))
                if any(isinstance(x, RunTimeNumber) for x in options):
                    options, cached = tuple(map(fixed, options)), False
                formula, operands, weights = self._resolve(
                    types if cached else None, operands, weights, options
                )
            return formula.run(operands, weights, options, out)
        except (TypeError, ValueError, IndexError) as error:
            put_name(self.definition.name, error)
            raise

    def _types_of_sequence(self, types: Any, arrays: Any) -> Any:
        if not isinstance(arrays, (list, tuple)):
            raise TypeError(
                f"{self.signature.operands[0]} must be a list or tuple, got {type(arrays).__name__}"
            )
        if not arrays:
            raise ValueError(f"{self.signature.operands[0]} is empty")
        return (types, *[(type(x), getattr(x, "dtype", None)) for x in arrays])

    def _resolve(
        self, types: Any, operands: Sequence[Any], weights: tuple[Any, ...], options: tuple[Any, ...]
    ) -> tuple[Formula, list[Any], tuple[Any, ...]]:
        """Check and convert the arguments. The formula is kept if it follows from their types alone."""
        signature = self.signature
        names = signature.operands
        if self.variadic:
            names = [f"{names[0]}[{place}]" for place in range(len(operands))]
        given = {
            name: x
            for name, x in zip(names, operands, strict=True)
            if x is not None or name not in signature.optional
        }
        scalars = tuple([weight(name, w) for name, w in zip(signature.weights, weights, strict=True)])
        typing, arrays = resolve(self.definition.domain, given, signature.apart, scalars)
        converted = [arrays.get(name) for name in names]
        formula = Formula(self.definition, typing, converted, options, remember=types is not None)
        unchanged = all(a is b for a, b in zip([*operands, *weights], [*converted, *scalars], strict=True))
        # Lazy arrays are checked one by one, as are those whose type need not tell their namespace. Integer
        # weights promote booleans or not by their value.
        general = not typing.backend.lazy and not isinstance(typing.backend, Generic)
        general = general and not (weights and "bool" in formula.dtypes)
        if types is not None and unchanged and general:
            self.formulas.keep(types, formula)
        return formula, converted, scalars
