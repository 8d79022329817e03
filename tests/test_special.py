"""What the specs of the special functions leave out: hard places, high derivatives, and SciPy's own names."""

import math
import os
import subprocess
import sys
from functools import partial

import dask.array as da
import mpmath as mp
import numpy as np
import pytest
import scipy.special
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal

import portensor as pt
from portensor import special
from portensor_conformance import SPECS
from portensor_conformance.oracle import assert_matches

DTYPES = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def both_ways(op, *args):
    """Return the results of a kernel, and of the same body on arrays."""
    with pt.plain():
        on_arrays = op(*args)
    return op(*args), on_arrays


def everywhere(dtype, seed):
    """Draw from every scale, from the middle, and from beside 1 and the poles."""
    rng, info, count = np.random.default_rng(seed), np.finfo(dtype), 24
    scales = np.exp(rng.uniform(np.log(info.smallest_subnormal), np.log(info.max), count))
    tiny = np.exp(rng.uniform(np.log(info.eps), 0, count))
    middles = [rng.uniform(-size, size, count) for size in (1, 4, 40, 180)]
    poles = rng.integers(-40, 3, count) + tiny * rng.choice([-1, 1], count)
    return rng.permutation(np.concatenate([scales, -scales[::4], *middles, 1 - tiny, poles])).astype(dtype)


@DTYPES
@pytest.mark.parametrize(
    "name", "gammaln gamma digamma polygamma betaln ndtr log_ndtr ndtri erfinv logit i0".split()
)
def test_the_whole_range(name, dtype):
    spec, x = SPECS[name], everywhere(dtype, 0)
    others = {"polygamma": (2,), "betaln": (everywhere(dtype, 1),)}.get(name, ())
    with np.errstate(all="ignore"):
        expected = spec.reference(*[np.float64(a) if np.ndim(a) else a for a in (*others, x)])
    for actual in both_ways(spec.op, *others, x):
        assert_matches(actual, expected, np.dtype(dtype), spec.ulps)
    # A kernel skips a branch that no lane takes, which must not show in the lanes beside one that does.
    order = np.argsort(x)
    assert_array_equal(
        spec.op(*[a[order] if np.ndim(a) else a for a in (*others, x)]), spec.op(*others, x)[order]
    )


@DTYPES
def test_betaln_of_each_pair_of_awkward_values(dtype):
    sizes = [0, 1e-30, 0.5, 1, 1.5, 3, 8, 8.5, 1e6 + 0.5, 3e38, math.inf]
    values = np.array([*sizes, *np.negative(sizes), math.nan], dtype)
    a, b = np.meshgrid(values, values)
    with np.errstate(all="ignore"):
        expected = SPECS["betaln"].reference(np.float64(a), np.float64(b))
    for actual in both_ways(special.betaln, a, b):
        assert_matches(actual, expected, np.dtype(dtype), SPECS["betaln"].ulps)


@DTYPES
@pytest.mark.parametrize(
    ("op", "exact", "zero"),
    [
        (special.gammaln, mp.loggamma, 1),
        (special.gammaln, mp.loggamma, 2),
        (special.digamma, mp.digamma, 1.4616321449683622),
        (special.digamma, mp.digamma, -0.5040830082644554),
    ],
)
def test_the_relative_error_is_small_beside_a_zero(op, exact, zero, dtype):
    eps = np.finfo(dtype).eps
    steps = np.geomspace(eps, 0.24, 20)
    x = (zero + np.concatenate([-steps, [0], steps])).astype(dtype)
    with mp.workprec(150):
        expected = [float(exact(each)) for each in x.tolist()]
    for actual in both_ways(op, x):
        assert_allclose(actual, expected, rtol=4 * eps)


@pytest.mark.parametrize(("dtype", "count"), [(np.float32, 14), (np.float64, 23)])
def test_factorials_are_exact(dtype, count):
    for actual in both_ways(special.gamma, np.arange(1, count + 1, dtype=dtype)):
        assert actual.tolist() == list(map(math.factorial, range(count)))


@pytest.mark.parametrize(
    ("op", "exact", "x"),
    [
        (special.gamma, mp.gamma, np.array([171.6, -170.5, -175 + 2.0**-40])),
        (special.gamma, mp.gamma, np.array([35.03, -33.5, -36 + 2.0**-18], np.float32)),
        (special.gammaln, mp.loggamma, np.array([2.5e305, 5e-324])),
        (special.i0, partial(mp.besseli, 0), np.array([713.9])),
        (special.i0, partial(mp.besseli, 0), np.array([-91.8], np.float32)),
        (partial(special.polygamma, 200), partial(mp.psi, 200), np.array([4.0, 100, 2000])),
        (partial(special.polygamma, 40), partial(mp.psi, 40), np.array([2, 16, 100], np.float32)),
    ],
)
def test_nothing_overflows_before_the_result(op, exact, x):
    for actual in both_ways(op, x):
        assert_allclose(actual, [float(exact(each)) for each in x.tolist()], rtol=100 * np.finfo(x.dtype).eps)


def derivative(f):
    return pt.grad(lambda x: f(x).sum())


def log_ndtr(x):
    return mp.log(mp.ncdf(x)) if x < 0 else mp.log1p(-mp.ncdf(-x))


def betaln(a, b):
    return (mp.loggamma(a) + mp.loggamma(b) - mp.loggamma(a + b)).real


#: An op, the same in mpmath, and points that include those where a plain formula for a derivative cancels.
SMOOTH = {
    "gammaln": (special.gammaln, lambda x: mp.loggamma(x).real, [-7.25, -0.125, 0.01, 1, 2, 8, 1e4]),
    "gamma": (special.gamma, mp.gamma, [-2.25, 0.5, 1, 3, 20]),
    "betaln in a": (lambda a: special.betaln(a, 2.5), lambda a: betaln(a, 2.5), [-3.125, 0.1, 2.5, 8, 1e6]),
    "betaln, tiny b": (lambda a: special.betaln(a, 2**-30), lambda a: betaln(a, 2**-30), [0.5, 3, 100]),
    "betaln in b": (lambda b: special.betaln(1e6, b), lambda b: betaln(10**6, b), [0.5, 30, 1e6]),
    "ndtr": (special.ndtr, mp.ncdf, [-6, 0.5, 4]),
    "log_ndtr": (special.log_ndtr, log_ndtr, [-1e5, -30, -4.1, -3.9, 0, 2, 5]),
    "ndtri": (special.ndtri, lambda p: mp.sqrt(2) * mp.erfinv(2 * p - 1), [1e-6, 0.3, 0.99]),
    "erfinv": (special.erfinv, mp.erfinv, [-0.999, 0.25]),
    "logit": (special.logit, lambda p: mp.log(p / (1 - p)), [1e-6, 0.25, 0.9]),
    "entr": (special.entr, lambda x: -x * mp.log(x), [1e-3, 1, 50]),
    "i0": (special.i0, partial(mp.besseli, 0), [-30, -11, 1e-5, 1, 21, 25]),
}


def exact_derivative(exact, x, order):
    with mp.workprec(150):
        return np.array([float(mp.diff(exact, mp.mpf(each), order)) for each in x.tolist()])


@pytest.mark.parametrize("name", SMOOTH)
def test_derivatives_to_the_fourth(name):
    f, exact, points = SMOOTH[name]
    x = np.array(points, np.float32)
    for order in range(1, 5):
        f, expected = derivative(f), exact_derivative(exact, x, order)
        assert_allclose(f(x.astype(float)), expected, rtol=1e-13 if order < 3 else 1e-10, err_msg=order)
        if order < 3:
            assert_allclose(f(x), expected, rtol=1e-5, err_msg=order)


@pytest.mark.parametrize("name", SMOOTH)
def test_torchs_autograd_can_follow_a_body(name):
    torch = pytest.importorskip("torch")
    f, exact, points = SMOOTH[name]
    x = torch.tensor(points, dtype=torch.float64, requires_grad=True)
    with pt.plain():
        (found,) = torch.autograd.grad(f(x).sum(), x)
    assert_allclose(found, exact_derivative(exact, x, 1), rtol=1e-9, atol=1e-14)


@pytest.mark.parametrize("name", ["gammaln", "log_ndtr"])
def test_jax_takes_our_derivatives_in_both_modes(name):
    jax = pytest.importorskip("jax")
    f, exact, points = SMOOTH[name]
    x = np.array(points, np.float32)
    found = jax.jit(jax.vmap(jax.jacfwd(jax.grad(f))))(x)
    assert_allclose(found, exact_derivative(exact, x, 2), rtol=1e-5)


def test_jax_keeps_the_digits_beside_digammas_zeros():
    jax = pytest.importorskip("jax")
    x = np.array([1.4616321, 1.4616323, -0.50408304, -0.504083], np.float32)
    assert_allclose(
        special.digamma(jax.numpy.asarray(x)), [float(mp.digamma(v)) for v in x.tolist()], rtol=5e-7
    )


def test_a_body_is_one_layer_on_dask():
    a, b = np.linspace(0.5, 20, 12).reshape(3, 4), np.arange(1.0, 5)
    with pt.plain():
        lazy = special.betaln(da.from_array(a, chunks=2), da.from_array(b, chunks=3))
    assert len(lazy.dask.layers) < 12
    assert_allclose(lazy.compute(), scipy.special.betaln(a, b), rtol=1e-13)


def test_a_likelihood_in_scipys_names_compiles_whole():
    def likelihood(r, counts):
        terms = (
            scipy.special.gammaln(counts + r) - scipy.special.gammaln(counts + 1) - scipy.special.gammaln(r)
        )
        return np.sum(terms + scipy.special.xlogy(counts, 0.25))

    r, counts = np.array(2.5), np.arange(50)
    assert "library" not in str(pt.make_graph(pt.grad(likelihood))(r, counts))
    expected = np.sum(scipy.special.digamma(counts + r) - scipy.special.digamma(r))
    assert_allclose(pt.jit(pt.grad(likelihood))(r, counts), expected, rtol=1e-14)


@pytest.mark.skipif(bool(os.environ.get("SCIPY_ARRAY_API")), reason="SciPy then follows some of them")
@pytest.mark.parametrize("transform", [pt.grad, pt.vmap, pt.jit])
@pytest.mark.parametrize(
    ("f", "advice"),
    [
        (scipy.special.logsumexp, "Use pt.special.logsumexp in place of scipy.special.logsumexp"),
        (scipy.special.softmax, "Use pt.nn.softmax"),
        (lambda x: scipy.special.polygamma(1, x), "Use pt.special.polygamma"),
        (lambda x: scipy.stats.t.logpdf(x, 3), "with pt.special, in place of the method logpdf"),
    ],
)
def test_a_function_that_converts_its_argument_names_ours(f, advice, transform):
    with pytest.raises(pt.GradientError, match=advice):
        transform(lambda x: f(x).sum())(np.ones((2, 3)))


def test_another_ufunc_of_the_same_name_is_not_taken_for_scipys(monkeypatch):
    gamma, x = scipy.special.gamma, np.array([1.5, 2.5])
    monkeypatch.setattr(scipy.special, "gamma", scipy.special.j0)  # The first is now a stranger.
    with pytest.raises(pt.GradientError, match="would lose"):
        pt.grad(lambda x: gamma(x).sum())(x)


def test_scipy_is_not_imported_and_its_array_api_mode_works():
    program = """
import sys, numpy as np, portensor as pt
x = np.array([1.5, 4.0])
expected = pt.grad(lambda x: pt.special.gammaln(x).sum() + pt.logsumexp(x))(x)
assert "scipy" not in sys.modules
from scipy.special import gammaln, logsumexp
assert np.allclose(pt.grad(lambda x: gammaln(x).sum() + logsumexp(x))(x), expected)
"""
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"SCIPY_ARRAY_API": "1"}, check=True)
