"""The checks. Each holds any spec, on any backend, to some of the promises that ops make."""

import contextlib
import functools
import inspect
import random
from collections.abc import Callable, Iterator
from typing import Any

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import portensor as pt
from portensor.fusion import forced

from .derivatives import Loss, dot
from .effort import Effort
from .oracle import assert_matches, dtype_of, reference, result_dtype
from .spec import Call, Expected, Result, Spec
from .strategies import choosers
from .targets import TARGETS, Target

Check = Callable[[Spec, Target, Effort], None]
CHECKS: dict[str, Check] = {}


def _check(function: Check) -> Check:
    CHECKS[function.__name__] = function
    return function


def _screened(check: Check) -> Check:
    """Try a check on the target's cheaper form first. A compiler's rewrites alone can fail it there."""

    @functools.wraps(check)
    def run(spec: Spec, target: Target, effort: Effort) -> None:
        if not effort.full and (screen := target.screen()):
            with contextlib.suppress(AssertionError):
                return check(spec, screen, effort)
        return check(spec, target, effort)

    return run


def _for_all(
    spec: Spec, target: Target, effort: Effort, share: float, dtypes: list[str] | None = None
) -> Callable[[Callable[[Call, random.Random], None]], None]:
    """Run the decorated function on calls whose arrays mostly have one dtype, and sometimes several."""
    choices = st.sampled_from(dtypes or ["float32", *target.dtypes])
    calls = st.one_of(choices.flatmap(lambda dtype: spec.calls(st.just(dtype))), spec.calls(choices))
    configured = hypothesis.settings(
        max_examples=effort.examples_for(spec, target, share),
        phases=hypothesis.settings().phases if target.shrinks else [hypothesis.Phase.generate],
        deadline=None,
        database=None,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    return lambda test: hypothesis.seed(effort.seed)(configured(hypothesis.given(calls, choosers())(test)))()


def _ways(spec: Spec, target: Target) -> Iterator[Callable[..., Any]]:
    """Yield the op as written, and where the backend has an executor, fused alone and inside ``fuse``."""

    def within(context: Callable[[], Any], function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with target.calling(), context():
            return function(*args, **kwargs)

    yield functools.partial(within, pt.plain, spec.op)
    if target.fuses:
        yield functools.partial(within, forced, spec.op)
        yield functools.partial(within, forced, pt.fuse(spec.op))


def _example(spec: Spec) -> Call:
    return spec.changed(spec.example, lambda x: x.astype(np.float32))


def _several(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def _verify(spec: Spec, target: Target, result: Any, expected: tuple[Result, ...], dtype: Any) -> None:
    for actual, each in zip(_several(result), expected, strict=True):
        assert target.is_native(actual), f"the result is a {type(actual).__name__}, or on another device"
        assert_matches(target.numpy(actual), each, dtype_of(each, target, dtype), spec.ulps)


def _assert_unchanged(target: Target, arrays: list[Any], originals: list[Any]) -> None:
    for x, original in zip(arrays, originals, strict=True):
        np.testing.assert_array_equal(target.numpy(x), original, err_msg="an input was changed")


@_check
@_screened
def values(spec: Spec, target: Target, effort: Effort) -> None:
    """Fused and plain runs agree with the reference for any dtypes, layouts and chunks, and stay lazy."""

    @_for_all(spec, target, effort, 1)
    def _(call: Call, choose: random.Random) -> None:
        originals, dtype = call.arrays(), result_dtype(spec, target, call)
        arrays = [target.awkward(x, choose, place == 0) for place, x in enumerate(originals)]
        if dtype is None:
            with pytest.raises(TypeError, match=f"^{spec.name}: "):
                call.on(spec.op, arrays)
            return
        expected = reference(spec, call, dtype)
        for way in effort.some(_ways(spec, target), spec, target, choose.getrandbits(8)):
            _verify(spec, target, call.on(way, arrays), expected, dtype)
        _assert_unchanged(target, arrays, originals)


@_check
def lists(spec: Spec, target: Target, effort: Effort) -> None:
    """Lists and scalars may stand beside an array, and do not widen it."""
    call, dtype = _example(spec), np.dtype(np.float32)
    first, *others = call.arrays()
    for way in effort.some(_ways(spec, target), spec, target, 0):
        result = call.on(way, [target.array(first), *(x.tolist() for x in others)])
        _verify(spec, target, result, reference(spec, call, dtype), dtype)


@_check
def out(spec: Spec, target: Target, effort: Effort) -> None:
    """``out`` gets the result as if it had been computed first, or is refused untouched."""
    if "out" not in inspect.signature(spec.op).parameters:
        with pytest.raises(TypeError, match="out"):
            spec.example.on(spec.op, spec.example.arrays(), out=None)
        return

    @_for_all(spec, target, effort, 0.6 if target.writable else 0)
    def _(call: Call, choose: random.Random) -> None:
        originals, dtype = call.arrays(), result_dtype(spec, target, call)
        hypothesis.assume(dtype is not None)
        expected = reference(spec, call, dtype)
        shape = np.shape(expected[0].value)
        for way in _ways(spec, target):
            arrays = [target.array(x) for x in originals]
            other = np.float32 if dtype != np.float32 else np.int32
            for wrong, error in [
                (np.ones(shape, other), TypeError),
                (np.ones((2, *shape), dtype), ValueError),
            ]:
                untouched = target.array(wrong)
                with pytest.raises(error if target.writable else TypeError, match=f"^{spec.name}: out"):
                    call.on(way, arrays, out=untouched)
                _assert_unchanged(target, [untouched], [wrong])
            if target.writable:
                into = _overlapping(target, arrays, originals, shape, dtype, choose)
                assert call.on(way, arrays, out=into) is into, "out was not returned"
                _verify(spec, target, into, expected, dtype)


def _overlapping(
    target: Target, arrays: list[Any], originals: list[Any], shape: Any, dtype: Any, choose: random.Random
) -> Any:
    """Return an ``out`` that is an operand, overlaps one (which it replaces), or is apart."""
    place = choose.randrange(len(arrays))
    original, size = originals[place], int(np.prod(shape))
    if original.dtype != dtype or choose.random() < 0.2:
        return target.array(np.ones(shape, dtype))
    if original.shape == shape and choose.random() < 0.6:
        return arrays[place]
    shift = choose.randrange(3)
    memory = target.array(np.concatenate([original.ravel(), np.ones(size + shift, dtype)]))
    xp = pt.array_namespace(memory)
    arrays[place] = xp.reshape(memory[: original.size], original.shape)
    return xp.reshape(memory[shift : shift + size], shape)


@_check
@_screened
def edges(spec: Spec, target: Target, effort: Effort) -> None:
    """Fixed calls give fixed values."""
    for case, (call, results) in enumerate(spec.edges):
        if any(x.dtype.name not in target.dtypes for x in spec.operands(call)):
            continue
        promoted = result_dtype(spec, target, call)
        for way in effort.some(_ways(spec, target), spec, target, case):
            found = _several(call.on(way, [target.array(x) for x in call.arrays()]))
            for place, (actual, result) in enumerate(zip(found, _several(results), strict=True)):
                if isinstance(result, np.ndarray):
                    dtype = result.dtype
                else:
                    dtype = dtype_of(reference(spec, call, promoted)[place], target, promoted)
                expected: Any = np.asarray(result, {"f": float, "c": complex}.get(dtype.kind, object))
                _verify(spec, target, actual, (Expected(expected, 16 * abs(expected)),), dtype)


@_check
def refusals(spec: Spec, target: Target, effort: Effort) -> None:
    """Bad calls get an error that names the op and the cause. So do mixed libraries and masked arrays."""
    for call, error, pattern in spec.refusals:
        for way in _ways(spec, target):
            given = [target.array(x) for x in call.arrays()]
            if error is IndexError and target.lazy:
                with pytest.raises(error, match=pattern):
                    target.numpy(call.on(way, given))
            else:
                with pytest.raises(error, match=f"^{spec.name}: .*{pattern}"):
                    call.on(way, given)
    call = _example(spec)
    *arrays, last = [target.array(x) for x in call.arrays()]
    values = target.numpy(last)
    intruders = [(np.ma.masked_array(values), "masked|cannot mix"), ("1.0", "must be an array")]
    if arrays:
        intruders.append(
            (TARGETS["numpy" if target.name == "strict" else "strict"]().array(values), "cannot mix")
        )
    for intruder, pattern in intruders:
        with pytest.raises(TypeError, match=f"^{spec.name}: .*({pattern})"):
            call.on(spec.op, [*arrays, intruder])


@_check
@_screened
def laws(spec: Spec, target: Target, effort: Effort) -> None:
    """The op's algebraic laws hold."""

    def run(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = Call(*args, **kwargs)
        with target.calling():
            result = call.on(target.at_once(op), [target.array(x) for x in call.arrays()])
        return tuple(map(target.numpy, result)) if isinstance(result, tuple) else target.numpy(result)

    @_for_all(spec, target, effort, 0.25, ["float32"])
    def _(call: Call, choose: random.Random) -> None:
        rng = np.random.default_rng(choose.getrandbits(32))
        tame = spec.changed(
            call, lambda x: np.asarray(rng.choice([-2, -1, -0.5, 0.5, 1, 2, 4], x.shape), x.dtype)
        )
        for law in spec.laws:
            np.testing.assert_allclose(*law(run, tame), rtol=1e-5, atol=1e-5, err_msg=law.__name__)


@_check
def repeatable(spec: Spec, target: Target, effort: Effort) -> None:
    """A second call gives the same bits. On Dask, an axis that the op leaves alone keeps its chunks."""
    call = _example(spec)
    first, *others = call.arrays()
    arrays = [target.array(first), *(x if target.name == "dask" else target.array(x) for x in others)]
    for way in _ways(spec, target):
        for once, again in zip(_several(call.on(way, arrays)), _several(call.on(way, arrays)), strict=True):
            assert target.numpy(once).tobytes() == target.numpy(again).tobytes()
            if target.name == "dask":
                axis = 0 if once.shape[0] == first.shape[0] else -1
                assert once.chunks[axis] == arrays[0].chunks[axis], (
                    f"chunks {arrays[0].chunks} became {once.chunks}"
                )


def _transforms(target: Target) -> Iterator[Callable[..., Any]]:
    """Yield ways to call a gradient transform: as written, with fused ops, and with all of it fused."""
    for context, outer in [(pt.plain, None), (forced, None), (forced, pt.fuse)][: 3 if target.fuses else 1]:

        def way(function: Callable[..., Any], *args: Any, context: Any = context, outer: Any = outer) -> Any:
            with target.calling(), context():
                return (outer(function) if outer else function)(*args)

        yield way


@_check
@_screened
def derivatives(spec: Spec, target: Target, effort: Effort) -> None:
    """First and second derivatives match finite differences, and have their input's dtype and chunks."""
    if not spec.operands(spec.example):
        return
    wide = "float64" in target.dtypes
    dtypes = ["float64", "complex128"] if wide else ["float32", "complex64"]
    first, second = (1e-6, 1e-4) if wide else (1e-4, 1e-3)

    @_for_all(spec, target, effort, 0.2, dtypes[: 1 if spec.domain in ("ordered", "real") else 2])
    def _(call: Call, choose: random.Random) -> None:
        rng = np.random.default_rng(choose.getrandbits(32))

        def like(x: Any) -> Any:
            """Draw values that lie well apart, and away from 0, so that no step crosses a kink."""
            if x.dtype.kind not in "fc":
                return x
            sizes = 0.5 + 1.5 * (rng.permutation(x.size) + rng.uniform(0.25, 0.75, x.size)) / max(x.size, 1)
            turns = (
                np.exp(2j * np.pi * rng.random(x.size))
                if x.dtype.kind == "c"
                else rng.choice([-1, 1], x.size)
            )
            return np.asarray((sizes * turns).reshape(x.shape), x.dtype)

        hypothesis.assume(any(x.dtype.kind in "fc" for x in call.arrays()))
        loss = Loss(spec, call.map(like), like)
        hypothesis.assume(not any(np.isnan(y).any() for y in loss.results if y.dtype.kind in "fc"))
        hypothesis.assume(any(w is not None for w in loss.weights))
        u, v = ([like(x) for x in loss.inputs] for _ in range(2))
        slope = (loss.exactly((1e-6, u)) - loss.exactly((-1e-6, u))) / 2e-6
        h = 3e-5
        curvature = sum(a * b * loss.exactly((a * h, u), (b * h, v)) for a in (1, -1) for b in (1, -1)) / (
            4 * h * h
        )
        function, arrays = loss.on(target), [target.array(x) for x in loss.inputs]
        scale = 1 + sum(float(np.sum(abs(w))) for w in loss.weights if w is not None)
        for way in effort.some(_transforms(target), spec, target, choose.getrandbits(8)):
            gradients = way(pt.grad(function), arrays)
            products = way(functools.partial(pt.hvp, function), arrays, [target.array(x) for x in v])
            for found, expected, tolerance in ((gradients, slope, first), (products, curvature, second)):
                for g, x in zip(found, arrays, strict=True):
                    assert target.is_native(g), f"a gradient is a {type(g).__name__}, or on another device"
                    assert (g.shape, g.dtype) == (x.shape, x.dtype), f"the gradient of {x!r} is {g!r}"
                    assert getattr(g, "chunks", None) == getattr(x, "chunks", None), "the chunks changed"
                actual, size = dot(target, found, u)
                assert abs(actual - expected) <= tolerance * (scale + size), (
                    f"a derivative is {actual}, but finite differences give {expected}"
                )


@_check
@_screened
def kinks(spec: Spec, target: Target, effort: Effort) -> None:
    """Gradients have fixed values where the op is not smooth, and at the ends of its range."""
    for case, (call, expected) in enumerate(spec.kinks):
        loss = Loss(spec, call, lambda y: np.arange(1.0, y.size + 1).reshape(y.shape))
        for way in effort.some(_transforms(target), spec, target, case):
            gradient = way(pt.grad(loss.on(target)), [target.array(x) for x in loss.inputs])[0]
            np.testing.assert_allclose(target.numpy(gradient), expected, rtol=1e-5, atol=1e-6)


@_check
def machinery(spec: Spec, target: Target, effort: Effort) -> None:
    """The op works inside the backend's own compiler, and its autograd agrees with finite differences."""
    call, dtype = _example(spec), np.dtype(np.float32)
    originals, expected = call.arrays(), reference(spec, call, dtype)

    def results(*arrays: Any) -> Any:
        return _several(call.on(spec.op, arrays))

    with forced():
        for transform in {"as it is": lambda f: f, **target.machinery()}.values():
            _verify(spec, target, transform(results)(*map(target.array, originals)), expected, dtype)
    places = spec.places(call)
    if not places:
        return
    last = max(place for place, each in enumerate(expected) if isinstance(each, Expected))
    shape = np.shape(expected[last].value)
    weights = np.cos(np.arange(np.prod(shape), dtype=dtype)).reshape(shape)

    def loss(*operands: Any) -> Any:
        given = dict(zip(places, operands, strict=True))
        arrays = [given[place] if place in given else target.array(x) for place, x in enumerate(originals)]
        return (results(*arrays)[last] * target.array(weights)).sum()

    with forced():
        gradients = target.gradients(loss, [target.array(originals[place]) for place in places])
    for place, gradient in zip(places, gradients or [], strict=gradients is not None):
        direction = np.random.default_rng(effort.seed).standard_normal(originals[place].shape)
        slope = np.sum(_directional_difference(spec, call, place, direction, last) * weights)
        np.testing.assert_allclose(np.sum(target.numpy(gradient) * direction), slope, rtol=1e-4, atol=1e-4)


def _directional_difference(spec: Spec, call: Call, place: int, direction: Any, result: int) -> Any:
    """Return the slope of one of the reference's results as one operand moves along ``direction``."""
    ends = []
    for step in (1e-6, -1e-6):
        arrays = spec.changed(call, lambda x: x.astype(float)).arrays()
        arrays[place] += step * direction
        ends.append(reference(spec, call.on(Call, arrays), np.dtype(float))[result].value)
    return (ends[0] - ends[1]) / 2e-6
