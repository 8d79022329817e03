"""Every example in the table of NumPy's functions agrees with NumPy, and with finite differences."""

import math
import subprocess
import sys
import tracemalloc
import warnings
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.integrate
import scipy.linalg
import scipy.sparse
import scipy.spatial
import scipy.special
from numpy.testing import assert_allclose

import portensor as pt
from portensor.frontend.aliases.numpy import NAMES
from portensor.frontend.decompositions.numpy import TABLE

ROOT = Path(__file__).parent.parent
SHAPES = {"x": (3, 4), "p": (3, 4), "t": (2, 3, 4), "m": (4, 4), "u": (3,), "v": (4,), "s": ()}
HOLES = np.arange(12).reshape(3, 4) % 5 == 1
#: The examples' other names. ``k`` holds traced integers, and ``i`` constant ones.
DERIVED = {
    "z": "x + 1j * p",
    "n": "np.where(HOLES, np.nan, x)",
    "k": "(p[0] * 7).astype(int) % 4",
    "i": "np.array([2, 0, 2, 1])",
}


def inputs(seed):
    rng = np.random.default_rng(seed)
    arrays = {name: rng.normal(size=shape) for name, shape in SHAPES.items()}
    return arrays | {"p": np.abs(arrays["p"]) + 0.2, "m": arrays["m"] + np.diag([4.0, 8, 12, 16])}


POINT, OTHER, DIRECTION = inputs(0), inputs(1), inputs(2)


class Case:
    """One example of an entry, as a function of the arrays that it names."""

    def __init__(self, entry, example):
        self.entry, self.code = entry, compile(f"(lambda *a, **k: (a, k))({example})", example, "eval")
        self.derived = {name: compile(text, name, "eval") for name, text in DERIVED.items()}
        self.derived = {name: code for name, code in self.derived.items() if name in self.code.co_names}
        used = {name for code in (self.code, *self.derived.values()) for name in code.co_names}
        self.names = [name for name in SHAPES if name in used]

    def pick(self, arrays, dtype=float):
        return [np.asarray(arrays[name] * (5 if dtype is int else 1)).astype(dtype) for name in self.names]

    def __call__(self, arrays):
        scope = {"np": np, "HOLES": HOLES, **dict(zip(self.names, arrays, strict=True))}
        scope |= {name: eval(code, scope) for name, code in self.derived.items()}
        (args, kwargs), name = eval(self.code, scope), self.entry.name
        if name[0] == ".":
            found = getattr(args[0], name[1:])
            y = found(*args[1:], **kwargs) if callable(found) else found
        else:
            y = eval(name, {**vars(np), "special": scipy.special})(*args, **kwargs)
        if self.entry.writes:
            assert y is None
            return [args[0]]
        return list(y) if isinstance(y, (list, tuple)) else [y]


def cases(keep=lambda entry: True):
    return [
        pytest.param(Case(entry, example), id=f"{entry.name}({example})")
        for entry in TABLE.values()
        if entry.name[0] == "." or entry.name.startswith("special") or hasattr(np, entry.name.split(".")[0])
        for example in entry.examples
        if keep(entry)
    ]


def loss(results):
    """Weigh each element differently, so that one out of place shows."""
    total = 0.0
    for y in results:
        weights = np.cos(np.arange(math.prod(y.shape))).reshape(y.shape)
        y = (y * (1 + 0.5j)).real if y.dtype.kind == "c" else y
        total = total + np.sum(np.where(np.isfinite(y), y, 0) * weights)
    return total


def check(found, expected, tolerance=1e-11):
    for ours, theirs in zip(found, expected, strict=True):
        assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance, strict=True)


@pytest.mark.parametrize("case", cases())
def test_values_derivatives_batches_and_graphs(case):
    point, other, direction = map(case.pick, (POINT, OTHER, DIRECTION))
    expected, scalars = case(point), []

    def forward(arrays):
        results = case(arrays)
        scalars[:] = map(np.isscalar, results)
        return loss(results), results

    gradient, results = pt.grad(forward, has_aux=True)(point)
    check(results, expected)
    assert scalars == list(map(np.isscalar, expected))

    ahead, behind = ([x + h * d for x, d in zip(point, direction, strict=True)] for h in (1e-6, -1e-6))
    single = any(y.dtype == np.float32 for y in expected)
    slope = sum(np.vdot(g, d) for g, d in zip(gradient, direction, strict=True))
    assert_allclose(pt.jvp(lambda a: loss(case(a)), (point,), (direction,))[1], slope, rtol=1e-5, atol=1e-6)
    if not single:  # whose rounding would swamp so small a step
        assert_allclose(slope, (loss(case(ahead)) - loss(case(behind))) / 2e-6, rtol=1e-5, atol=1e-6)

    both = [np.stack(pair) for pair in zip(point, other, strict=True)]
    batch = pt.vmap(case)(both)
    check(batch, [np.stack(pair) for pair in zip(expected, case(other), strict=True)], 1e-6)
    for ours, theirs in zip(batch, expected, strict=True):
        if not any(np.shares_memory(theirs, x) for x in point):
            assert not any(np.shares_memory(ours, x) for x in both)
    # A graph has no values to read, and would show a call that is left to NumPy.
    graph = pt.make_graph(case)(point)
    assert "library" not in str(graph)
    check(graph(other), case(other), 1e-6)


@pytest.mark.parametrize("case", cases())
def test_other_dtypes(case):
    for dtype in (np.float32, int):
        point = case.pick(POINT, dtype)
        with warnings.catch_warnings(action="ignore"):
            try:
                expected = case(point)
            except (TypeError, ValueError):
                continue
            results = pt.vmap(case)([x[None] for x in point])
        check([y[0] for y in results], expected, 2e-4)


@pytest.mark.parametrize("case", cases(lambda entry: not entry.writes))
def test_a_write_to_the_result_reaches_the_operand_only_if_numpy_gives_a_view(case):
    def written(arrays):
        arrays = [x * 1 for x in arrays]
        for y in case(arrays):
            if y.ndim:
                y[...] = 7
        return arrays

    point = case.pick(POINT)
    try:
        expected = written(point)
    except (ValueError, DeprecationWarning):  # The view is read-only, or is about to be.
        return
    if case.entry.name.lstrip(".") in ("real", "imag"):
        with pytest.raises(pt.GradientError, match="another dtype"):
            pt.jvp(written, (point,), (point,))
        return
    check(pt.jvp(written, (point,), (point,))[0], expected)


@pytest.mark.parametrize(
    "case", cases(lambda entry: entry.name[0] != "." or hasattr(da.Array, entry.name[1:]))
)
def test_dask(case):
    point = case.pick(POINT)
    gradient = pt.grad(lambda arrays: (loss(results := case(arrays)), results), has_aux=True)
    with dask.config.set(scheduler=lambda *args, **kwargs: pytest.fail("it was computed")):
        lazy, fused = gradient(chunked(point)), pt.fuse(case)(chunked(point))
    slopes, results = gradient(point)
    if case.entry.name == "linalg.svd":  # Dask's own chooses other signs.
        fused = [y * np.sign(y * expected) for y, expected in zip(fused, results, strict=True)]
    for found, expected in zip([*lazy, fused], [slopes, results, results], strict=True):
        check(da.compute(*found, scheduler="sync", optimize_graph=False), expected, 1e-6)


def chunked(arrays):
    return [da.from_array(x, chunks=3) for x in arrays]


def test_numpys_writes_under_fuse_reach_a_dask_array_and_not_its_copies():
    def f(x):
        before, copy = x * 2, np.copy(x)
        np.fill_diagonal(copy, 5)
        np.add.at(x, (slice(None), [0, 0]), 1)
        return before, copy, x + 1

    (lazy,), plain = chunked([POINT["x"]]), POINT["x"].copy()
    results = pt.fuse(f)(lazy)
    assert {y.chunks for y in (*results, lazy)} == {((3,), (3, 1))}
    check(da.compute(*results, lazy), [*f(plain), plain])


@pytest.mark.parametrize("copy", [lambda x: x.flatten(), lambda x: np.tile(x, 1), lambda x: x.repeat(1)])
def test_a_write_to_a_copy_leaves_the_dask_array_that_dask_would_give_for_it(copy):
    (x,) = chunked([POINT["v"]])
    pt.fuse(lambda x: np.put(copy(x), [0], 99))(x)
    check([x.compute()], [POINT["v"]])


@pytest.mark.parametrize(
    "write",
    [
        lambda x: np.copyto(dst=x, src=0.0),
        lambda x: np.copyto(src=0.0, dst=x),
        lambda x: np.fill_diagonal(x, 0, wrap=True),
        lambda x: np.place(x, x > 0, [0]),
        lambda x: np.copyto(da.ones((3, 4)), x),
    ],
)
def test_a_write_that_dask_would_lose_is_refused(write):
    with pytest.raises(TypeError, match="cannot write to a Dask array"):
        pt.fuse(write)(*chunked([POINT["x"]]))


def test_dasks_blocked_solve_still_takes_a_matrix_that_no_task_may_hold():
    a = np.random.default_rng(0).normal(size=(24, 24))
    with dask.config.set({"portensor.memory": 1 << 10, "portensor.hold": 0}):
        x = pt.fuse(np.linalg.solve)(*chunked([a + 24 * np.eye(24), a[0]]))
    check([(a + 24 * np.eye(24)) @ x.compute()], [a[0]])


def test_every_alias_is_in_the_table():
    listed = {getattr(getattr(np, name, None), "__name__", name) for name in NAMES if "." not in name}
    listed = {name for name in listed if hasattr(np, name)} | {name for name in NAMES if "." in name}
    assert listed <= TABLE.keys()


def test_the_manual_lists_the_table():
    generated = subprocess.check_output([sys.executable, ROOT / "tools/write_numpy_page.py"], text=True)
    assert (ROOT / "docs/numpy.md").read_text() == generated, "run make docs"


@pytest.mark.parametrize(
    ("f", "pattern"),
    [
        (lambda v: np.partition(v, 1), "Use np.sort or pt.top_k instead"),
        (lambda v: np.pad(v, 1, "median"), 'The mode is "constant", "edge"'),
        (lambda v: np.nan_to_num(v, copy=False), "Defaults only for `copy`"),
        (lambda v: np.subtract.reduce(v), "Use np.sum or np.cumsum"),
        (lambda v: np.power.accumulate(v * v), "nearest names that work are np.power, np.power.outer"),
        (lambda v: np.emath.sqrt(v * v), "nearest names that work are np.sqrt"),
        (lambda v: scipy.special.beta(v * v, 2), r"Use np.exp\(pt.special.betaln"),
        (lambda v: scipy.special.zeta(2, v * v), "Use pt.special.polygamma"),
        (lambda v: scipy.special.erfi(v), "lists the functions of scipy.special that work"),
        (lambda v: scipy.special.gamma(v + 1j).real, "scipy.special.gamma works on real operands"),
        (lambda v: scipy.special.stdtr(3, v), "Use pt.custom_vjp, with the density"),
        (lambda v: np.array([[v[0], 1], [0, v[1]]]), "import portensor.numpy as np"),
        (lambda v: np.zeros(2).__setitem__(0, v[0]), "import portensor.numpy as np"),
        (lambda v: np.r_[v, 1], "Use np.hstack"),
        (lambda v: np.vectorize(abs)(v), r"Use pt.vmap\(function\)"),
        (lambda v: np.poly1d(v)(2), "Use np.polyval in place of np.poly1d"),
        (lambda v: np.polynomial.polynomial.polyval(2, v), "Use np.polyval, whose highest power"),
        (lambda v: np.polynomial.legendre.legval(2, v), "matrix of basis functions"),
        (lambda v: scipy.sparse.csr_array(np.eye(4)) @ v, "pt.sparse.from_scipy"),
        (lambda v: v @ scipy.sparse.csr_array(np.eye(4)), "pt.sparse.from_scipy"),
        (lambda v: scipy.linalg.block_diag(v, v), "Use np.block"),
        (lambda v: scipy.spatial.distance.pdist(v[:, None]), "Use pt.cdist"),
        (lambda v: np.linalg.lstsq(np.outer(v, [1, 0]), v)[0], "full rank"),
    ],
)
def test_a_refusal_names_what_works(f, pattern):
    with pytest.raises(pt.GradientError, match=pattern):
        pt.grad(lambda v: f(v).sum())(POINT["v"])


@pytest.mark.parametrize(
    "f",
    [
        lambda v: np.split(v, 3),
        lambda v: np.pad(v, -1),
        lambda v: np.quantile(v, 2),
        lambda v: np.average(v, weights=[1, -1, 1, -1]),
        lambda v: np.bincount([0, -1, 0, 0], v),
        lambda v: np.inner(v, v[:3]),
        lambda v: np.take(v, [4]),
        lambda v: np.add.at(v * 1, [4], 1),
    ],
)
def test_an_error_is_numpys_own(f):
    with pytest.raises((ValueError, IndexError, ZeroDivisionError)) as expected:
        f(POINT["v"])
    with pytest.raises(expected.type):
        pt.grad(f)(POINT["v"])


def test_advice_is_not_about_the_scipy_function_that_called_the_transform():
    gradient = pt.grad(lambda y: np.array([y[0], 1]).sum())
    with pytest.raises(pt.GradientError, match=r"import portensor\.numpy"):
        scipy.integrate.solve_ivp(lambda t, y: gradient(y), (0, 1), [1.0])


@pytest.mark.parametrize("transform", [pt.vmap, pt.jit])
def test_questions_about_dtypes_need_no_values(transform):
    def f(x):
        return x.astype(np.result_type(np.float32, x)) * np.can_cast(x, np.int32)

    x = np.arange(4, dtype=np.int16).reshape(2, 2)
    check([transform(f)(x)], [f(x)])


@pytest.mark.parametrize("name", ["inv_boxcox", "inv_boxcox1p", "pseudo_huber"])
def test_scipys_formulas_at_their_edges(name):
    edges = np.asarray([0, 1e-200, 1e-9, 0.009, -0.011, 0.5, -0.5, 1, -1, 3, 1e100])
    a, b = np.meshgrid(edges, edges)
    f = getattr(scipy.special, name)
    expected = f(a, b)
    known = (a if name == "pseudo_huber" else b) != 1e-200  # There SciPy's own formulas fail.
    assert_allclose(pt.vmap(f)(a, b)[known], expected[known], rtol=1e-12, atol=1e-150)


def test_jit_takes_the_length_of_a_bincount_from_captured_bins():
    bins = np.array([2, 0, 2, 1], np.int32)
    f = pt.jit(lambda v: np.bincount(bins, v))
    for last in (1, 5):
        bins[-1] = last
        check([f(POINT["v"])], [np.bincount(bins, POINT["v"])])


def test_a_write_through_a_view_reaches_its_base():
    def f(x):
        y = x * 1
        np.add.at(y[1], [0, 0, 3], x[2, :3] ** 2)
        np.fill_diagonal(y.T[1:], x[0, 0])
        np.maximum.accumulate(x[0], out=y[2])
        return y

    x, d = POINT["x"], DIRECTION["x"]
    value, tangent = pt.jvp(f, (x,), (d,))
    check([value, tangent], [f(x), (f(x + 1e-6 * d) - f(x - 1e-6 * d)) / 2e-6], 1e-6)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.minimum(x, np.add.outer(x[:, 3], x[3])) + np.outer(x[0], x[1]),
        lambda x: np.nanmean(np.select([x > 1, x < -1], [np.nan, np.fabs(x)], 0.5), 0),
    ],
)
def test_fuse_compiles_them(f):
    x = np.random.default_rng(0).normal(size=(600, 600))
    check([pt.fuse(f)(x)], [f(x)])
    assert "on its values" not in str(pt.explain(f, x))


@pytest.mark.parametrize("transform", [lambda f: f, pt.jit])
@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.convolve(x, x[:1000], "same"),
        lambda x: np.correlate(x, x[10:]),
        lambda x: np.polyfit(x, np.sin(x), 2),
        lambda x: np.linalg.pinv(x.reshape(-1, 2)),
        lambda x: np.linalg.pinv(x.reshape(2, -1)),
    ],
)
def test_gradients_over_long_vectors_take_linear_memory(f, transform):
    def total(x):
        return loss([f(x)])

    x, direction = np.random.default_rng(0).normal(size=(2, 6000))
    gradient = transform(pt.grad(total))
    gradient(x)
    pt.release_memory()
    tracemalloc.start()
    found = gradient(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 * x.nbytes
    slope = (total(x + 1e-5 * direction) - total(x - 1e-5 * direction)) / 2e-5
    assert_allclose(found @ direction, slope, rtol=1e-6)


def test_a_convolution_of_parameters_beside_dask_data():
    def f(w, data):
        return np.sum(np.convolve(w, w[:10]) * data)

    w, data = np.cos(np.arange(20.0)), np.sin(np.arange(29.0))
    lazy = pt.grad(f)(w, da.from_array(data, 8))
    check([lazy.compute(scheduler="sync")], [pt.grad(f)(w, data)])
    check([pt.hessian(f)(w, data) @ w], [pt.grad(f)(w, data)])  # as it is a quadratic form
