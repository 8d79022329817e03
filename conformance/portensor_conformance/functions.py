"""Checks for anyone's array API function."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import hypothesis
import numpy as np
from hypothesis import strategies as st

import portensor as pt
from portensor.base.trees import flattened

from .checks import CHECKS
from .effort import Effort
from .installation import require_assertions
from .judging import describe, judge
from .namespaces import BUILT_IN, canonical, find_target
from .reproduction import Origin, imports, source
from .results import Backend, Job, Run
from .selection import matching
from .spec import Call, Expected, Result, Spec, Typed
from .targets import STANDARD, Target, Unavailable

Function = Callable[..., Any]
#: The relative change in the inputs that shows how sensitive the results are.
_NUDGE = 2.0**-20


@st.composite
def _of_one_shape(draw: st.DrawFn, count: int, dtype: str) -> Call:
    shape = draw(st.lists(st.integers(1, 5), min_size=1, max_size=3))
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    parts = rng.standard_normal((2, count, *shape))
    return Call(*(parts[0] + 1j * parts[1] if "complex" in dtype else parts[0]))


def _calls(
    f: Function, args: Sequence[Any], kwargs: Mapping[str, Any], dtype: str
) -> st.SearchStrategy[Call]:
    """Draw calls whose floating arrays have the precision of one dtype."""

    def drawn(value: Any) -> st.SearchStrategy[Any]:
        leaves, structure = flattened(value, lambda x: isinstance(x, st.SearchStrategy))
        parts = [leaf if isinstance(leaf, st.SearchStrategy) else st.just(leaf) for leaf in leaves]
        return st.tuples(*parts).map(structure.unflatten)

    def cast(x: Any) -> Any:
        kind = x.dtype.kind
        return x.astype(dtype if kind == "f" else np.promote_types(dtype, "complex64")) if kind in "fc" else x

    def joined(values: Sequence[Any], keywords: dict[str, Any]) -> Call:
        call = values[0] if len(values) == 1 and isinstance(values[0], Call) else Call(*values)
        call = Call(*call.args, **call.kwargs, **keywords).map(cast)
        if not call.arrays():
            raise TypeError(f"check: the arguments must include a NumPy array, got {call!r:.80}")
        return call

    if not args:
        needed = [
            each
            for each in inspect.signature(f).parameters.values()
            if each.default is each.empty and each.kind < each.VAR_POSITIONAL and each.name not in kwargs
        ]
        args = [_of_one_shape(len(needed), dtype)]
    keywords = st.fixed_dictionaries({name: drawn(value) for name, value in kwargs.items()})
    return st.builds(joined, st.tuples(*map(drawn, args)), keywords)


def _with_magnitudes(reference: Function, scale: float, /, *args: Any, **kwargs: Any) -> tuple[Result, ...]:
    """Run a NumPy function, and estimate the size that each result's rounding error grows with."""
    call, rng = Call(*args, **kwargs), np.random.default_rng(0)

    def results(nudge: float) -> list[Any]:
        def moved(x: Any) -> Any:
            return np.array(x * (1 + nudge * rng.uniform(-1, 1, x.shape)) if x.dtype.kind in "fc" else x)

        with pt.plain():
            found = call.on(reference, [moved(x) for x in call.arrays()])
        return [np.asarray(y) for y in flattened(found)[0]]

    def largest(y: Any) -> float:
        return float(np.max(abs(y), initial=0, where=np.isfinite(y)))

    exact, nudged = results(0), []
    for _ in range(3):
        try:
            nudged.append(results(_NUDGE))
        except ValueError:  # It refuses inputs that are not, say, symmetric.
            break
    kind = "c" if any(x.dtype.kind == "c" for x in call.arrays()) else "f"
    described: list[Result] = []
    for place, y in enumerate(exact):
        if y.dtype.kind not in "fc":
            described.append(Typed(y, "integer" if y.dtype == np.intp else y.dtype.name))
            continue
        changes = [largest(other[place] - y) / _NUDGE for other in nudged if other[place].shape == y.shape]
        magnitude = max(scale, largest(y), *changes)
        other_kind = Typed(y, "complex" if kind == "f" else "real", magnitude)
        described.append(Expected(y, magnitude) if y.dtype.kind == kind else other_kind)
    return tuple(described)


def spec_of(
    f: Function,
    /,
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    reference: Function | None = None,
    dtypes: Sequence[str] = ("float32", "float64"),
    ulps: float = 64,
    scale: float = 0,
) -> Spec:
    """Make a spec for a function of array API arrays.

    Parameters
    ----------
    f : callable
        Returns an array, or arrays nested in lists, tuples, dicts, dataclasses and containers.
    *args, kwargs
        Its arguments: values, with NumPy arrays where it takes arrays, or Hypothesis strategies for them, or
        one strategy for a `Call`. Arrays and strategies may be nested. Floating arrays are cast to each of
        ``dtypes``. With no ``args``, each required parameter gets normal deviates, all of one shape.
    reference : callable, optional
        The same function for NumPy arrays in 64 bits. The default is ``f`` itself.
    dtypes : sequence of str
        Floating or complex dtypes. A backend gets those that it has.
    ulps : float
        The error allowed, in epsilons of the dtype times a magnitude: the largest of the result's elements,
        their sensitivity to relative changes in the inputs, and ``scale``.
    scale : float
        The size of the terms that cancel inside ``f``, if their rounding error is to be accepted.
    """
    if not callable(f):
        raise TypeError(f"check: f must be a function or a Spec, got {type(f).__name__}")
    inexact = [name for name in (*STANDARD, "float16") if np.dtype(name).kind in "fc"]
    if not dtypes or any(name not in inexact for name in dtypes):
        raise ValueError(f"check: dtypes must be a list of some of {', '.join(inexact)}, got {dtypes!r}")
    for name, value in (("ulps", ulps), ("scale", scale)):
        if not 0 <= value < np.inf:
            raise ValueError(f"check: {name} must be finite and not negative, got {value}")

    @functools.wraps(f)
    def op(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = flattened(f(*args, **kwargs))
        return leaves[0] if structure.is_leaf() else tuple(leaves)

    op.__name__ = getattr(getattr(f, "func", f), "__name__", type(f).__name__)
    calls = functools.partial(_calls, f, args, kwargs or {})
    once = hypothesis.settings(database=None, derandomize=True, phases=[hypothesis.Phase.generate])
    return Spec(
        op,
        "floating",
        lambda names: names.flatmap(calls),
        functools.partial(_with_magnitudes, reference or f, scale),
        ulps,
        hypothesis.find(calls("float64"), lambda _: True, settings=once),
        decorated=False,
        dtypes=tuple(dtypes),
    )


def _origin(f: Function, spec: Spec, options: Mapping[str, Any]) -> Origin:
    """Say how a snippet makes the spec of a function again."""
    lines = imports(spec.example)

    def named(function: Function, role: str) -> str:
        module, name = getattr(function, "__module__", ""), getattr(function, "__name__", "")
        if module == "__main__" or getattr(sys.modules.get(module), name, None) is not function:
            lines.append(f"# Define {role} as it was given to check.")
        else:
            lines.append(f"from {module} import {name} as {role}")
        return role

    given = [named(f, "f"), source(spec.example)]
    for name, value in options.items():
        if name != "kwargs":
            given.append(f"{name}={named(value, name) if callable(value) else source(value)}")
    return Origin("spec", ("Call", "spec_of"), (*lines, f"spec = spec_of({', '.join(given)})"))


def _targets(asked: Sequence[str | Target], required: bool, run: Run) -> dict[str, Target]:
    """Load some backends, and list them in the run."""
    targets = {}
    for each in dict.fromkeys(canonical(each) if isinstance(each, str) else each for each in asked):
        if isinstance(each, Target):
            backend = Backend(canonical(each.name), required, each.version(), each.gpu())
        else:
            backend = describe(each, required)
        run.backends.append(backend)
        if not backend.missing:
            targets[backend.name] = each if isinstance(each, Target) else find_target(each)
        elif required:
            raise Unavailable(str(backend))
    return targets


def check(
    f: Function | Spec,
    /,
    *args: Any,
    backends: Sequence[str | Target] | str | Target | None = None,
    checks: Sequence[str] | str | None = None,
    examples: int = 24,
    seed: int = 0,
    **options: Any,
) -> Run:
    """Check a function or a spec on some backends, in this process, and return the record of the run.

    Parameters
    ----------
    f : callable or Spec
    *args, **options
        For a function, the arguments of `spec_of`.
    backends : names, import paths or the plugin's ``xp_target``, optional
        The default is every one that is installed.
    checks : names, optional
        The default is ``values``, ``repeatable`` and ``derivatives`` for a function, and all for a spec.
    examples, seed : int
        How many examples each property gets, and what draws them.

    Raises
    ------
    AssertionError
        With the input, the results and a snippet for each failure, or if no check could run.
    Unavailable
        If one of ``backends`` cannot run.
    """
    __tracebackhide__ = True
    require_assertions()
    if examples < 1:
        raise ValueError(f"check: examples must be at least 1, got {examples}")
    if isinstance(f, Spec):
        if args or options:
            raise TypeError("check: a Spec has its own arguments, reference and tolerance")
        spec, origin = f, Origin("spec", (), ("# Define spec as it was given to check.",))
    else:
        spec = spec_of(f, *args, **options)
        origin = _origin(f, spec, options)
        checks = ("values", "repeatable", "derivatives") if checks is None else checks
    wanted = matching("check", [checks] if isinstance(checks, str) else checks, CHECKS)
    asked = [backends] if isinstance(backends, (str, Target)) else BUILT_IN if backends is None else backends
    run, effort = Run({spec.name: spec.ulps}, []), Effort(examples, seed, full=1)
    for name, target in _targets(asked, backends is not None, run).items():
        run.outcomes += [judge(Job(spec.name, name, each), spec, target, origin, effort) for each in wanted]
    run.seconds = sum(each.seconds for each in run.outcomes)
    if run.exit_code:
        lines = [f"{group.title}\n{group.details()}" for group in run.groups()]
        lines = lines or [f"{each.job} {each.status}: {each.reason}" for each in run.outcomes]
        raise AssertionError("\n\n".join([f"{spec.name}: {run.summary()}", *run.shortfalls(), *lines]))
    return run
