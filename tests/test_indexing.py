"""Gathering, scattering and selecting at sizes that the conformance specs do not reach."""

import dask
import dask.array as da
import jax
import numpy as np
import pytest
import torch
from dask.callbacks import Callback

import portensor as pt
from portensor.base.settings import changed
from portensor.targets.cpu import gather_scatter
from portensor_conformance import TARGETS

UFUNCS = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}
LAYOUTS = {
    "dense": lambda x: x,
    "fortran": np.asfortranarray,
    "backwards": lambda x: np.flip(np.flip(x).copy()),
    "gaps": lambda x: np.repeat(x, 2, -1)[..., ::2],
    "broadcast": lambda x: np.broadcast_to(x[:1], x.shape),
}
# Single elements, whole rows with a ragged end, and short rows, along each axis.
SHAPES = [((300_007,), 0), ((4001, 75), 0), ((75, 4001), 1), ((7, 1201, 37), 1), ((31, 3301, 3), 1)]
every_shape = pytest.mark.parametrize(("shape", "axis"), SHAPES, ids=str)
every_dtype = pytest.mark.parametrize(
    "dtype", ["float32", "float64", "float16", "int8", "int64", "uint16", "uint64", "bool", "complex64"]
)


def values(shape, dtype, seed=0):
    """Return small integers, on which arithmetic is exact in any order, and for floats a few NaNs."""
    rng = np.random.default_rng(seed)
    x = rng.integers(-3, 4, shape).astype(dtype)
    if x.dtype.kind == "f":
        x.flat[rng.integers(x.size, size=5)] = np.nan
    return x


def places(shape, size):
    return np.random.default_rng(1).integers(-size, size, shape)


def resized(shape, axis, size):
    return (*shape[:axis], size, *shape[axis + 1 :])


def scattered(x, indices, updates, axis, reduce):
    key = [slice(None)] * x.ndim if indices.ndim == 1 else list(np.indices(indices.shape, sparse=True))
    key[axis] = indices
    total = x.astype(np.float32 if x.dtype == np.float16 else x.dtype)
    with np.errstate(all="ignore"):
        if reduce == "set":
            total[tuple(key)] = np.ascontiguousarray(updates)
        else:
            UFUNCS[reduce].at(total, tuple(key), updates.astype(total.dtype))
        return total.astype(x.dtype)


def best(x, k, axis, largest):
    ranks = np.unique(x, return_inverse=True)[1]
    indices = np.argsort(-ranks if largest else ranks, axis, kind="stable").take(range(k), axis)
    return np.take_along_axis(x, indices, axis), indices


def assert_same(actual, expected):
    np.testing.assert_array_equal(pt.to_numpy(actual), expected, strict=True)


def forms(*arrays):
    """Yield the arrays in each layout."""
    for layout in LAYOUTS.values():
        yield [layout(x) for x in arrays]


@every_shape
@every_dtype
def test_large_gathers(shape, axis, dtype):
    size = shape[axis]
    for x, some, each in forms(values(shape, dtype), places(size + 9, size), places(shape, size)):
        assert_same(pt.take(x, some, axis), np.take(x, some, axis))
        assert_same(pt.take_along_axis(x, each, axis), np.take_along_axis(x, each, axis))


@every_shape
@every_dtype
def test_large_scatters(shape, axis, dtype):
    size = shape[axis] // 2
    given = values(resized(shape, axis, size), dtype), values(shape, dtype, 1)
    reduces = ["set", *UFUNCS][: 3 if dtype == "complex64" else 5]
    for turn, (x, updates) in enumerate(forms(*given)):
        some, each = (LAYOUTS["backwards"](places(n, size)) for n in (shape[axis], shape))
        for op, indices, offset in ((pt.scatter, some, 0), (pt.scatter_along_axis, each, 1)):
            reduce = reduces[(turn + offset + len(dtype)) % len(reduces)]
            assert_same(op(x, indices, updates, axis, reduce), scattered(x, indices, updates, axis, reduce))


@every_shape
@pytest.mark.parametrize("dtype", ["float32", "int8", "uint64"])
@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy], ids=["numpy", "torch"])
def test_large_segments(shape, axis, dtype, convert):
    data, ids = values(shape, dtype), places(shape[axis], 100) % 100
    low, high = (-np.inf, np.inf) if dtype == "float32" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    for op, reduce, nothing in (
        (pt.segment_sum, "add", 0),
        (pt.segment_min, "min", high),
        (pt.segment_max, "max", low),
    ):
        start = np.full(resized(shape, axis, 103), nothing, dtype)
        assert_same(op(convert(data), convert(ids), 103, axis), scattered(start, ids, data, axis, reduce))


@every_shape
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int8", "int64", "uint16", "uint64"])
def test_large_selections(shape, axis, dtype):
    x = (np.random.default_rng(0).standard_normal(shape) * 30).astype(int).astype(dtype)
    if x.dtype.kind == "f":
        x.flat[:: x.size // 9] = np.nan
    for turn, (y,) in enumerate(forms(x)):
        k, largest = [10, 1, 700, shape[axis], 33][turn], turn % 2 == 0
        for actual, expected in zip(pt.top_k(y, k, axis, largest), best(y, k, axis, largest), strict=True):
            assert_same(actual, expected)


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_large_paddings(mode):
    for shape, widths in (((701, 403), ((2, 900), (3, 0))), ((9, 170, 190), ((1, 2), (0, 5), (7, 1)))):
        for (x,) in forms(values(shape, "float32")):
            assert_same(pt.pad(x, widths, mode), np.pad(x, widths, mode))


@every_shape
def test_bits_do_not_depend_on_threads(shape, axis, monkeypatch):
    x, ids = np.random.default_rng(0).standard_normal(shape, np.float32), places(shape[axis], 999) % 999
    each = places(shape, shape[axis])

    def work():
        results = [
            pt.segment_sum(x, ids, 999, axis),
            pt.segment_sum(x.astype(float), ids % 3, 3, axis),
            pt.scatter(x, ids, x, axis),
            pt.scatter(x, ids, x, axis, "mul"),
            pt.scatter_along_axis(x, each, x, axis, "add"),
            *pt.top_k(x, 5, axis),
        ]
        return [result.tobytes() for result in results]

    with changed(threaded=False):
        alone = work()
    for threads in (2, 7):  # which decides how the result's rows are shared out
        monkeypatch.setattr(gather_scatter, "thread_count", lambda openmp, threads=threads: threads)
        assert work() == alone


@pytest.mark.parametrize(
    "op",
    [
        lambda x, ids: pt.take(x, ids),
        lambda x, ids: pt.segment_sum(x, ids, 100),
        lambda x, ids: pt.top_k(x, 3),
    ],
)
def test_large_calls_run_natively_in_parts(op):
    plan = pt.explain(op, np.ones((4001, 275), np.float32), np.arange(4001) % 100)
    assert " part(s)" in plan


def test_a_long_sum_is_accurate(target):
    count = 2_000_000
    data, ids = target.array(np.full(count, 0.1, np.float32)), target.array(np.zeros(count, np.int32))
    start = target.array(np.zeros(2, np.float32))
    for fuse in ("never", "large")[: 1 + target.fuses]:
        with changed(fuse=fuse):
            totals = [pt.segment_sum(data, ids, 2), pt.segment_mean(data, ids, 2) * count]
            totals.append(pt.scatter(start, ids, data, reduce="add"))
        for total in totals:
            np.testing.assert_allclose(target.numpy(total), [200_000, 0], rtol=2e-6)


@pytest.mark.parametrize("dtype", [*TARGETS["numpy"]().dtypes, "bfloat16"])
@pytest.mark.parametrize("fuse", ["never", "always"])
def test_every_dtype_on_torch(dtype, fuse):
    """torch lacks many of its functions for some dtypes, and random calls meet few of the pairs."""
    ordered, ids = not dtype.startswith("complex"), [2, 0, 2, 1, 0]

    def results(x):
        yield from [pt.pad(x, n, mode) for n in (2, 9) for mode in ("constant", "reflect", "edge", "wrap")]
        yield from [pt.take(x, ids), pt.take_along_axis(x, [ids]), pt.sliding_window(x, 2, 0)]
        for reduce in ["set", *UFUNCS][: 5 if ordered else 3]:
            yield from [pt.scatter(x, ids, x, 0, reduce), pt.scatter_along_axis(x, [ids], x, 1, reduce)]
        yield pt.segment_sum(x, ids, 3)
        if ordered:
            yield from [pt.segment_min(x, ids, 3), pt.segment_max(x, ids, 3), pt.median(x, 0)]
            yield from [*pt.top_k(x, 2), *pt.top_k(x, 2, 0, False)]
            yield from [pt.cumulative_max(x, 0), pt.cumulative_min(x, 1)]

    x = np.random.default_rng(0).integers(0, 4, (5, 5)).astype(dtype.replace("bfloat16", "float32"))
    with changed(fuse=fuse):
        found = list(results(torch.from_numpy(x).to(getattr(torch, dtype))))
    for actual, expected in zip(found, results(x), strict=True):
        np.testing.assert_array_equal(actual.to(torch.complex128), expected)


def test_widths_may_be_arrays():
    x, widths = np.ones((2, 2)), np.array([[1, 0], [0, 2]])
    for given in (widths, list(widths)):
        assert_same(pt.pad(x, given), np.pad(x, widths))


def test_under_jit_an_id_out_of_range_joins_no_segment():
    total = jax.jit(lambda data, ids: pt.segment_sum(data, ids, 2))(
        np.float32([1, 2, 4]), np.int32([5, -1, 0])
    )
    assert total.tolist() == [4, 0]


ROWS = 6000
X, UPDATES = values((ROWS, 4), "float32"), values((ROWS, 4), "float32", 1)
SOME, EACH = places(ROWS, ROWS), places((ROWS, 4), ROWS)
PAIRS = np.stack([SOME, SOME % 4], 1)
#: Each is a function of x, the updates and indices, and then those indices.
ALONG_CHUNKS = {
    "take": (lambda x, u, i: pt.take(x, i), SOME),
    "take_along_axis": (lambda x, u, i: pt.take_along_axis(x, i, 0), EACH[:300]),
    "gather_nd": (lambda x, u, i: pt.gather_nd(x, i), PAIRS),
    "scatter": (lambda x, u, i: pt.scatter(x, i, u), SOME),
    "scatter_add": (lambda x, u, i: pt.scatter(x, i, u, reduce="add"), SOME),
    "scatter_along_axis": (lambda x, u, i: pt.scatter_along_axis(x, i, u, 0), EACH),
    "scatter_along_axis_max": (lambda x, u, i: pt.scatter_along_axis(x, i, u, 0, "max"), EACH),
    "scatter_nd": (lambda x, u, i: pt.scatter_nd(x, i, u[:, 0]), PAIRS),
    "segment_sum": (lambda x, u, i: pt.segment_sum(x, i, 50), SOME % 49),
    "segment_mean": (lambda x, u, i: pt.segment_mean(x, i, 50), SOME % 49),
    "segment_max": (lambda x, u, i: pt.segment_max(x, i, 50), SOME % 49),
    "top_k": (lambda x, u, i: pt.top_k(x, 20, 0)[1], None),
    "top_k_values": (lambda x, u, i: pt.top_k(x, 20, 0, False)[0], None),
    "sliding_window": (lambda x, u, i: pt.sliding_window(x, 5, 0, 3), None),
    **{
        f"pad_{mode}": (lambda x, u, i, mode=mode: pt.pad(x, ((700, 3), (1, 0)), mode), None)
        for mode in ("constant", "reflect", "edge", "wrap")
    },
}


def largest_array(value):
    if isinstance(value, (list, tuple)):
        return max(map(largest_array, value), default=0)
    return getattr(value, "size", 0)


@pytest.fixture
def small_chunks():
    with dask.config.set({"portensor.chunk-size": 1 << 12}):  # A result that is smaller may be one chunk.
        yield


@pytest.mark.parametrize("fuse", ["large", "never"])
@pytest.mark.parametrize(
    ("name", "lazy"),
    [(name, lazy) for name, (_, i) in ALONG_CHUNKS.items() for lazy in (False, True)[: 1 + (i is not None)]],
)
def test_a_chunked_axis_is_not_merged(name, lazy, fuse, small_chunks):
    op, indices = ALONG_CHUNKS[name]
    x, updates = da.from_array(X, chunks=(340, 4)), da.from_array(UPDATES, chunks=(1100, 4))
    with TARGETS["dask"]().calling(), changed(fuse=fuse):
        result = op(x, updates, da.from_array(indices, chunks={0: 900}) if lazy else indices)
    sizes = []

    def note(key, value, *rest):
        if getattr(value, "dtype", X.dtype) == X.dtype:  # Indices that came whole may stay so.
            sizes.append(largest_array(value))

    with Callback(posttask=note):
        dask.get(result.dask, result.__dask_keys__())
    assert_same(result, op(X, UPDATES, indices))
    assert max(sizes) <= X.size / 3
    if name.startswith("scatter"):
        assert result.chunks == x.chunks


@pytest.mark.parametrize("reduce", ["set", "add"])
def test_the_gradient_of_a_scatter_into_many_chunks(reduce, small_chunks):

    def loss(x, updates):
        put = pt.scatter_along_axis(x, EACH, updates, 0, reduce)
        return pt.array_namespace(put).sum(pt.take_along_axis(put, EACH[::-1], 0) ** 2)

    arrays = np.nan_to_num(X), np.nan_to_num(UPDATES)
    lazy = pt.grad(loss, (0, 1))(*[da.from_array(x, chunks=(1700, 3)) for x in arrays])
    for actual, expected in zip(lazy, pt.grad(loss, (0, 1))(*arrays), strict=True):
        assert_same(actual, expected)


def test_a_bad_lazy_index_is_found_in_any_chunk():
    x, indices = da.ones((60, 2), chunks=(7, 2)), da.from_array(np.arange(1, 61), chunks=9)
    for result in (pt.take(x, indices), pt.scatter(x, indices, x), pt.segment_sum(x, indices, 60)):
        with pytest.raises(IndexError, match="index 60 is out of range"):
            result.compute()
