"""Runs a spec's example and its gradient on any arrays, to compare a backend with NumPy."""

from numpy.testing import assert_allclose

import portensor as pt


def results_and_gradients(spec, arrays):
    """Return the results of the example on these arrays, and then the gradient of each floating one."""
    call = spec.example
    places = [place for place, x in enumerate(call.arrays()) if x.dtype.kind in "fc"]

    def results(arrays):
        result = call.on(spec.op, arrays)
        return result if isinstance(result, tuple) else (result,)

    def loss(operands, arrays):
        given = dict(zip(places, operands, strict=True))
        ys = results([given.get(place, x) for place, x in enumerate(arrays)])
        xp = pt.array_namespace(*operands, *ys)
        inexact = [y for y in (*operands, *ys) if xp.isdtype(y.dtype, ("real floating", "complex floating"))]
        return xp.sum(xp.sin(xp.abs(inexact[-1])))

    gradients = pt.grad(loss)([arrays[place] for place in places], arrays) if places else []
    return [*results(arrays), *gradients]


def assert_as_on_numpy(spec, found):
    """Check what `results_and_gradients` gave on another backend."""
    expected = results_and_gradients(spec, spec.example.arrays())
    for actual, wanted in zip(pt.to_numpy(found), expected, strict=True):
        assert actual.dtype == wanted.dtype
        assert_allclose(actual, wanted, rtol=1e-4, atol=1e-5)
