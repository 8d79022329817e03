"""The checks. Each holds any spec, on any backend, to some of the promises that ops make."""

import contextlib
import functools
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import pytest

import portensor as pt
from portensor.transforms import forced

from .applicability import NotApplicable, why_inapplicable
from .cases import assume, dtypes_for, for_all, transforms, ways
from .derivatives import Loss, apart, directional_difference, dot, nearby
from .effort import Effort
from .evidence import current, note, recorded_in, trying
from .fusing import assert_fuses, assert_weights_are_inputs
from .oracle import assert_matches, dtype_of, reference, result_dtype, rounded_to
from .replaying import replayed
from .spec import Call, Expected, Result, Spec
from .targets import TARGETS, Target

Check = Callable[[Spec, Target, Effort], None]
CHECKS: dict[str, Check] = {}


def _check(function: Check) -> Check:
    @functools.wraps(function)
    def run(spec: Spec, target: Target, effort: Effort) -> None:
        if reason := why_inapplicable(function.__name__, spec, target):
            raise NotApplicable(reason)
        with recorded_in(evidence := current()):
            function(spec, target, effort)
        if not evidence.finished:
            raise NotApplicable("it has no case in the dtypes that the backend and the spec share")

    CHECKS[function.__name__] = run
    return run


def _screened(check: Check) -> Check:
    """Try a check on the target's cheaper form first. A compiler's rewrites alone can fail it there."""

    @functools.wraps(check)
    def run(spec: Spec, target: Target, effort: Effort) -> None:
        if not effort.full and (screen := target.screen()):
            with contextlib.suppress(AssertionError):
                return check(spec, screen, effort)
            current().worst = None
        return check(spec, target, effort)

    return run


def _example(spec: Spec) -> Call:
    return spec.changed(spec.example, lambda x: x.astype(np.float32))


def _several(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def _assert_native(spec: Spec, target: Target, what: str, x: Any) -> None:
    scalar = not spec.decorated and target.name == "numpy" and isinstance(x, np.generic)
    if not scalar and not target.is_native(x):
        found = f"of type {type(x).__name__}, on device {getattr(x, 'device', None)}"
        note(actual=f"an object {found}")
        raise AssertionError(f"{what} is not an array of the inputs' library and device: it is {found}")


def _verify(spec: Spec, target: Target, result: Any, expected: tuple[Result, ...], dtype: Any) -> None:
    assert len(_several(result)) == len(expected), f"got {len(_several(result))} results, not {len(expected)}"
    for actual, each in zip(_several(result), expected, strict=True):
        _assert_native(spec, target, "the result", actual)
        assert_matches(target.numpy(actual), each, dtype_of(each, target, dtype), spec.ulps)


def _assert_unchanged(target: Target, arrays: list[Any], originals: list[Any]) -> None:
    for x, original in zip(arrays, originals, strict=True):
        after = target.numpy(x)
        if not np.array_equal(after, original, equal_nan=True):
            note(expected=original, actual=after)
            raise AssertionError("an input was changed")


def _assert_close(actual: Any, expected: Any, rtol: float, atol: float, complaint: str) -> None:
    note(expected=expected, actual=actual)
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol, err_msg=complaint, verbose=False)


@_check
@_screened
def values(spec: Spec, target: Target, effort: Effort) -> None:
    """Fused and plain runs agree with the reference for any dtypes, layouts and chunks, and stay lazy."""

    @for_all(spec, target, effort, 1)
    def _(call: Call, choose: random.Random) -> None:
        originals, dtype = call.arrays(), result_dtype(spec, target, call)
        arrays = [
            target.awkward(x, choose, place == 0) if spec.decorated else target.permuted(x, choose)
            for place, x in enumerate(originals)
        ]
        if dtype is None:
            with pytest.raises(TypeError, match=f"^{spec.name}: "):
                call.on(spec.op, arrays)
            return
        expected = reference(spec, call, dtype)
        shown = rounded_to(dtype_of(expected[0], target, dtype), expected[0].value)
        for way in effort.some(ways(spec, target), spec, target, choose.getrandbits(8)):
            note(expected=shown)
            result = call.on(way, arrays)
            _assert_unchanged(target, arrays, originals)
            _verify(spec, target, result, expected, dtype)


@_check
def lists(spec: Spec, target: Target, effort: Effort) -> None:
    """Lists and scalars may stand beside an array, and do not widen it."""
    call, dtype = _example(spec), np.dtype(np.float32)
    first, *others = call.arrays()
    for way in effort.some(ways(spec, target), spec, target, 0):
        with trying(call):
            result = call.on(way, [target.array(first), *(x.tolist() for x in others)])
            _verify(spec, target, result, reference(spec, call, dtype), dtype)


@_check
def out(spec: Spec, target: Target, effort: Effort) -> None:
    """``out`` gets the result as if it had been computed first, or is refused untouched."""

    @for_all(spec, target, effort, 0.6 if target.writable else 0)
    def _(call: Call, choose: random.Random) -> None:
        originals, dtype = call.arrays(), result_dtype(spec, target, call)
        assume(dtype is not None)
        expected = reference(spec, call, dtype)
        shape = np.shape(expected[0].value)
        for way in ways(spec, target):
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
        if any(x.dtype.name not in dtypes_for(spec, target) for x in spec.operands(call)):
            continue
        for way in effort.some(ways(spec, target), spec, target, case):
            with trying(call):
                found = _several(call.on(way, [target.array(x) for x in call.arrays()]))
                _verify_edge(spec, target, call, found, _several(results))


def _verify_edge(spec: Spec, target: Target, call: Call, found: Any, results: Any) -> None:
    promoted = result_dtype(spec, target, call)
    for place, (actual, result) in enumerate(zip(found, results, strict=True)):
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
        if not all(map(target.holds, call.arrays())):
            continue
        late = error is IndexError and target.lazy
        message = f"^{spec.name}: .*{pattern}" if spec.decorated and not late else pattern
        for way in ways(spec, target):
            given = [target.array(x) for x in call.arrays()]
            with trying(call, expected=f"{error.__name__}: {message}"), pytest.raises(error, match=message):
                target.numpy(call.on(way, given)) if late else call.on(way, given)
    if not spec.decorated:
        return
    call = _example(spec)
    *arrays, last = [target.array(x) for x in call.arrays()]
    values = target.numpy(last)
    intruders = [(np.ma.masked_array(values), "masked|cannot mix"), ("1.0", "must be an array")]
    if arrays:
        intruders.append(
            (TARGETS["numpy" if target.name == "strict" else "strict"]().array(values), "cannot mix")
        )
    for intruder, pattern in intruders:
        with (
            trying(call, expected=f"TypeError, with a {type(intruder).__name__} for the last array"),
            pytest.raises(TypeError, match=f"^{spec.name}: .*({pattern})"),
        ):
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

    @for_all(spec, target, effort, 0.25, ["float32"])
    def _(call: Call, choose: random.Random) -> None:
        rng = np.random.default_rng(choose.getrandbits(32))
        tame = spec.changed(
            call, lambda x: np.asarray(rng.choice([-2, -1, -0.5, 0.5, 1, 2, 4], x.shape), x.dtype)
        )
        for law in spec.laws:
            note(shown=tame, expected=None, actual=None)
            _assert_close(*law(run, tame), 1e-5, 1e-5, law.__name__)


@_check
def repeatable(spec: Spec, target: Target, effort: Effort) -> None:
    """A second call gives the same bits. On Dask, an axis that the op leaves alone keeps its chunks."""
    call = _example(spec)
    first, *others = call.arrays()
    chunked = target.name == "dask" and spec.decorated
    arrays = [target.array(first), *(x if chunked else target.array(x) for x in others)]
    for way in ways(spec, target):
        with trying(call):
            for once, again in zip(
                _several(call.on(way, arrays)), _several(call.on(way, arrays)), strict=True
            ):
                before, after = target.numpy(once), target.numpy(again)
                note(expected=before, actual=after)
                assert before.tobytes() == after.tobytes(), "a second call gave other bits"
                axis = 0 if chunked and once.shape[0] == first.shape[0] else -1
                if chunked and once.shape[axis] == first.shape[axis]:
                    note(expected=arrays[0].chunks[axis], actual=once.chunks[axis])
                    assert once.chunks[axis] == arrays[0].chunks[axis], (
                        f"chunks {arrays[0].chunks} became {once.chunks}"
                    )


@_check
def fusion(spec: Spec, target: Target, effort: Effort) -> None:
    """A call reaches an executor, and is not traced again when it is repeated, even with new weights."""

    @for_all(spec, target, effort, 0.5, ["float32"])
    def _(call: Call, choose: random.Random) -> None:
        # A call on scalars or on an empty array has no work to fuse.
        assume(any(x.ndim for x in call.arrays()) and all(x.size for x in call.arrays()))
        with target.calling():
            assert_fuses(spec, call, [target.array(x) for x in call.arrays()])

    call = _example(spec)
    arrays = [target.array(x) for x in call.arrays()]
    with trying(call), target.calling():
        assert_fuses(spec, call, arrays)
        assert_weights_are_inputs(spec, call, arrays)


def _smooth_loss(spec: Spec, call: Call, choose: random.Random) -> tuple[Loss, Callable[[Any], Any], float]:
    """Return a loss at a point where it is smooth, what draws a direction, and the size of the loss."""
    rng = np.random.default_rng(choose.getrandbits(32))
    like = functools.partial(apart, rng)
    assume(any(x.dtype.kind in "fc" for x in call.arrays()))
    # Only our own ops are known to be defined and smooth at any such values.
    point = call.map(like if spec.decorated else functools.partial(nearby, rng))
    if inside := spec.interior:
        point = point.map(lambda x: np.asarray(inside(x)) if x.dtype.kind == "f" else x)
    loss = Loss(spec, point, like)
    note(shown=loss.call)
    assume(not any(np.isnan(y).any() for y in loss.results if y.dtype.kind in "fc"))
    assume(any(w is not None for w in loss.weights))
    return loss, like, 1 + sum(float(np.sum(abs(w))) for w in loss.weights if w is not None)


def _assert_slope(what: str, actual: float, expected: float, allowed: float) -> None:
    note(expected=expected, actual=actual)
    assert abs(actual - expected) <= allowed, f"a {what} is {actual}, but finite differences give {expected}"


@_check
@_screened
def derivatives(spec: Spec, target: Target, effort: Effort) -> None:
    """``grad``, ``jvp`` and ``hvp`` match finite differences. Gradients keep the dtype and the chunks."""
    wide = "float64" in dtypes_for(spec, target)
    dtypes = ["float64", "complex128"] if wide else ["float32", "complex64"]
    first, second = (1e-6, 1e-4) if wide else (1e-4, 1e-3)

    @for_all(spec, target, effort, 0.2, dtypes[: 1 if spec.domain in ("ordered", "real") else 2])
    def _(call: Call, choose: random.Random) -> None:
        loss, like, scale = _smooth_loss(spec, call, choose)
        u, v = ([like(x) for x in loss.inputs] for _ in range(2))
        slope, curvature = loss.differences(u, v)
        function, arrays = loss.on(target), [target.array(x) for x in loss.inputs]
        if not spec.decorated:
            coarse = loss.differences(u, v, 2)
            assume(abs(coarse[0] - slope) <= first * scale / 4)
            assume(abs(coarse[1] - curvature) <= second * scale / 4)
        for way in effort.some(transforms(spec, target), spec, target, choose.getrandbits(8)):
            gradients = way(pt.grad(function), arrays)
            products = way(functools.partial(pt.hvp, function), arrays, [target.array(x) for x in v])
            for g, x in zip([*gradients, *products], arrays * 2, strict=True):
                _assert_native(spec, target, "a gradient", g)
                assert (g.shape, g.dtype) == (x.shape, x.dtype), f"the gradient of {x!r} is {g!r}"
                assert target.name != "dask" or g.chunks == x.chunks, "the chunks changed"
            actual, size = dot(target, gradients, u)
            _assert_slope("derivative", actual, slope, first * (scale + size))
            actual, terms = dot(target, products, u)
            _assert_slope("derivative", actual, curvature, second * (scale + terms))
            tangent = way(lambda x, t: pt.jvp(function, (x,), (t,))[1], arrays, [target.array(x) for x in u])
            _assert_native(spec, target, "a tangent", tangent)
            _assert_slope("tangent", float(target.numpy(tangent)), slope, first * (scale + size))


@_check
@_screened
def batches(spec: Spec, target: Target, effort: Effort) -> None:
    """``vmap`` over any of the operands gives what a loop over the examples does."""

    @for_all(spec, target, effort, 0.1, ["float64" if "float64" in dtypes_for(spec, target) else "float32"])
    def _(call: Call, choose: random.Random) -> None:
        rng = np.random.default_rng(choose.getrandbits(32))
        like = functools.partial(apart if spec.decorated else nearby, rng)
        assume(bool(call.arrays()))
        axes = [choose.choice([None, *range(x.ndim + 1)]) for x in call.arrays()]
        axes[0] = 0 if all(axis is None for axis in axes) else axes[0]
        columns = [
            [like(x) for _ in range(1 if axis is None else 2)]
            for x, axis in zip(call.arrays(), axes, strict=True)
        ]

        def function(*arrays: Any) -> tuple[Any, ...]:
            return _several(call.on(spec.op, arrays))

        with target.calling():
            loop = [function(*[target.array(each[-place]) for each in columns]) for place in (0, 1)]
        stacked = [
            target.array(x[0] if a is None else np.stack(x, a)) for x, a in zip(columns, axes, strict=True)
        ]
        for way in effort.some(transforms(spec, target), spec, target, choose.getrandbits(8)):
            for place, y in enumerate(way(pt.vmap(function, axes), *stacked)):
                _assert_native(spec, target, "a batch", y)
                actual, expected = target.numpy(y), np.stack([target.numpy(each[place]) for each in loop])
                assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), f"the batch is {y!r}"
                tolerance = 100 * float(np.finfo(actual.dtype).eps) if actual.dtype.kind in "fc" else 0
                size = float(np.max(abs(expected), initial=1, where=np.isfinite(expected)))
                _assert_close(actual, expected, tolerance, tolerance * size, "a batch differs from a loop")


@_check
@_screened
def kinks(spec: Spec, target: Target, effort: Effort) -> None:
    """Gradients have fixed values where the op is not smooth, and at the ends of its range."""
    for case, (call, expected) in enumerate(spec.kinks):
        loss = Loss(spec, call, lambda y: np.arange(1.0, y.size + 1).reshape(y.shape))
        for way in effort.some(transforms(spec, target), spec, target, case):
            with trying(call):
                gradient = way(pt.grad(loss.on(target)), [target.array(x) for x in loss.inputs])[0]
                _assert_close(target.numpy(gradient), expected, 1e-5, 1e-6, "the gradient is not the spec's")


@_check
def jit(spec: Spec, target: Target, effort: Effort) -> None:
    """Recorded on some values and replayed on others, the op and its gradient match the reference."""

    def compare(call: Call, choose: random.Random) -> None:
        originals, dtype = call.arrays(), result_dtype(spec, target, call)
        assume(dtype is not None and bool(originals))
        result, arrays = replayed(target, lambda *given: call.on(spec.op, given), originals, choose)
        _assert_unchanged(target, arrays, originals)
        _verify(spec, target, result, reference(spec, call, dtype), dtype)
        operands = {x.dtype.name for x in spec.operands(call)}
        if not operands or not operands <= {"float64", "complex128"}:
            return
        loss, like, scale = _smooth_loss(spec, call, choose)
        u, gradient = [like(x) for x in loss.inputs], pt.grad(loss.on(target))
        gradients, _ = replayed(target, lambda *given: gradient(list(given)), loss.inputs, choose)
        actual, size = dot(target, gradients, u)
        _assert_slope("derivative", actual, loss.slope(u), 1e-6 * (scale + size))

    for_all(spec, target, effort, 0.3)(compare)
    for_all(spec, target, effort, 0.15, ["float64"])(compare)


@_check
def machinery(spec: Spec, target: Target, effort: Effort) -> None:
    """The op works inside the backend's own compiler, and its autograd agrees with finite differences."""
    call, dtype = _example(spec), np.dtype(np.float32)
    originals, expected = call.arrays(), reference(spec, call, dtype)

    def results(*arrays: Any) -> Any:
        return _several(call.on(spec.op, arrays))

    for name, transform in {"as it is": lambda f: f, **target.machinery()}.items():
        with trying(call, way=name), forced():
            _verify(spec, target, transform(results)(*map(target.array, originals)), expected, dtype)
    places = spec.places(call)
    if not places or not (spec.decorated or any(isinstance(each, Expected) for each in expected)):
        return
    last = max(place for place, each in enumerate(expected) if isinstance(each, Expected))
    shape = np.shape(expected[last].value)
    weights = np.cos(np.arange(np.prod(shape), dtype=dtype)).reshape(shape)

    def loss(*operands: Any) -> Any:
        given = dict(zip(places, operands, strict=True))
        arrays = [given[place] if place in given else target.array(x) for place, x in enumerate(originals)]
        return (results(*arrays)[last] * target.array(weights)).sum()

    # Fused, the backend's autograd calls our derivative. As written, it follows each primitive.
    contexts = {"as written": pt.plain, "fused": forced} if target.fuses else {"as written": forced}
    for name, context in contexts.items():
        with trying(call, way=f"{name}, under the backend's own autograd"):
            with context():
                gradients = target.gradients(loss, [target.array(originals[place]) for place in places])
            for place, gradient in zip(places, gradients or [], strict=gradients is not None):
                direction = np.random.default_rng(effort.seed).standard_normal(originals[place].shape)
                slope = np.sum(directional_difference(spec, call, place, direction, last) * weights)
                actual = np.sum(target.numpy(gradient) * direction)
                _assert_close(actual, slope, 1e-4, 1e-4, "a derivative differs from finite differences")
