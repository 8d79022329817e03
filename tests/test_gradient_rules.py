"""Each function of the standard has first and second derivatives that agree with finite differences."""

import numpy as np
import pytest
from standard_calls import CASES

import portensor as pt
from portensor.base.settings import Log, changed
from portensor.transforms import forced

PAIRS = [pytest.param(case, kind, id=f"{case.name} {kind}") for case in CASES for kind in case.kinds]
# A gradient needs sizes that are known without computing.
SIZED_BY_VALUES = ("x[mask]", "unique", "repeat by an array")


def draw(case, kind, seed):
    rng = np.random.default_rng(seed)
    parts = [rng.uniform(case.low, case.high, (2, *shape)) for shape in case.shapes]
    return [np.asarray(a + 1j * b if kind == "c" else a) for a, b in parts]


def scalar_of(case):
    """Weight the results and add them up. The square makes the second derivative of a linear case count."""

    def loss(arrays):
        xp = pt.array_namespace(*arrays)
        results, total = case.function(xp, *arrays), 0
        for y in results if isinstance(results, (tuple, list)) else [results]:
            steps = np.arange(np.prod(y.shape, dtype=int)).reshape(y.shape)
            complex_ = xp.isdtype(y.dtype, "complex floating")
            weights = np.exp(1j * (steps + 1)) if complex_ else np.cos(steps + 1)
            weights = xp.asarray(weights.tolist(), dtype=y.dtype, device=getattr(y, "device", None))
            total = total + xp.real(xp.sum(y * xp.reshape(weights, y.shape)))
        return total + total * total / 64

    return loss


def moved(arrays, directions, step):
    return [np.asarray(x + step * v) for x, v in zip(arrays, directions, strict=True)]


def wide_enough(case):
    return 1e-3 if case.name == "real and complex" else 1e-6  # it passes through complex64


@pytest.mark.parametrize(("case", "kind"), PAIRS)
def test_against_finite_differences(case, kind):
    loss, arrays, directions = scalar_of(case), draw(case, kind, 0), draw(case, kind, 1)
    step = wide_enough(case)
    ahead, behind = moved(arrays, directions, step), moved(arrays, directions, -step)
    value, gradients = pt.value_and_grad(loss)(arrays)
    np.testing.assert_allclose(value, loss(arrays), rtol=1e-12)
    assert [(g.shape, g.dtype) for g in gradients] == [(x.shape, x.dtype) for x in arrays]
    slope = sum(np.sum(g * v).real for g, v in zip(gradients, directions, strict=True))
    np.testing.assert_allclose(slope, (loss(ahead) - loss(behind)) / (2 * step), rtol=step, atol=step)

    curvatures = pt.hvp(loss, arrays, directions)
    for actual, a, b in zip(curvatures, pt.grad(loss)(ahead), pt.grad(loss)(behind), strict=True):
        expected = (a - b) / (2 * step)
        np.testing.assert_allclose(actual, expected, atol=step * (1 + abs(expected).max(initial=0)))


@pytest.mark.parametrize(("case", "kind"), PAIRS)
def test_every_backend_gives_the_same(case, kind, target, request):
    if target.name == "jax" and CASES.index(case) % 4:
        pytest.skip("JAX compiles each operation, so it runs a sample")
    loss = scalar_of(case)
    dtype = {"r": np.float64, "c": np.complex128}[kind]
    dtype = dtype if np.dtype(dtype).name in target.dtypes else {"r": np.float32, "c": np.complex64}[kind]
    tolerance = max(np.finfo(dtype).eps * 2000, wide_enough(case) ** 2 * 10)
    originals = [x.astype(dtype) for x in draw(case, kind, 0)]
    expected, arrays = pt.grad(loss)(originals), [target.array(x) for x in originals]
    if target.name == "dask" and case.name.startswith(SIZED_BY_VALUES):
        with pytest.raises((ValueError, TypeError), match="unknown sizes"):
            pt.grad(loss)(arrays)
        return
    with target.calling():
        ways = [pt.grad(pt.checkpoint(loss) if target.name == "numpy" else loss)(arrays)]
        if target.fuses:
            with forced(), changed(log=(log := Log())):
                ways.append(pt.fuse(pt.value_and_grad(loss))(arrays)[1])
            # Some complex cases have no kernel, but those too must have been traced and planned.
            planned = ("kernel:", "tasks:") if kind == "r" else ("kernel:", "tasks:", "on ")
            assert any(line.startswith(planned) for line in log), f"nothing was fused: {log}"
    for gradients in ways:
        for g, x, wanted in zip(gradients, arrays, expected, strict=True):
            assert target.is_native(g)
            assert getattr(g, "chunks", None) == getattr(x, "chunks", None)
            scale = 1 + abs(wanted).max(initial=0)
            np.testing.assert_allclose(target.numpy(g), wanted, atol=tolerance * scale, strict=True)


@pytest.mark.parametrize(("case", "kind"), PAIRS)
def test_forward_mode_and_batches_agree_with_reverse_mode(case, kind):
    loss, arrays, directions = scalar_of(case), draw(case, kind, 0), draw(case, kind, 1)
    tolerance, slope = 10 * wide_enough(case) ** 2, pt.grad(loss)
    expected = sum((g * v).sum().real for g, v in zip(slope(arrays), directions, strict=True))
    assert pt.jvp(loss, (arrays,), (directions,))[1] == pytest.approx(expected, rel=tolerance, abs=tolerance)
    if not case.name.startswith(SIZED_BY_VALUES[:2]):
        batch = list(map(np.stack, zip(arrays, directions, strict=True)))
        for found, *each in zip(pt.vmap(slope)(batch), slope(arrays), slope(directions), strict=True):
            np.testing.assert_allclose(found, np.stack(each), rtol=tolerance, atol=tolerance)
