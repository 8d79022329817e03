"""Standard code that is right on NumPy is right through our namespace on Dask and torch, traced or not.

Calls are written as text, in terms of ``xp`` and the arrays, so that each one names its own test.
"""

import array_api_compat.numpy
import array_api_extra as xpx
import dask
import dask.array as da
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import portensor as pt
from portensor.backends.dask import chunks

RNG = np.random.default_rng(0)
ARRAYS = {
    "v": np.asarray([1.0, 5, 2, -3, 4]),
    "m": np.arange(24.0).reshape(4, 6) - 7,
    "t": RNG.standard_normal((3, 4, 3)),
    "spd": (lambda x: x @ x.mT + 3 * np.eye(4))(RNG.standard_normal((2, 4, 4))),
    "swap": np.eye(4)[::-1].copy(),
    "tie": np.asarray([[0.0, 0, 9, 0], [9, 0, 0, 0]]),
    "i": np.asarray([3, 0, 3, -1]),
    "k": np.asarray(2),
    "u8": np.asarray([1, 0, 1, 3], np.uint8),
    "i8": np.asarray([[100, -7, 3], [5, 90, 1], [2, 2, 2]], np.int8),
    "big": np.asarray([2**64 - 1, 2**63 + 1, 2**53 + 1], np.uint64),
}
MAKE = {"numpy": np.array, "torch": torch.tensor, "dask": lambda x: da.from_array(x, chunks=2)}


def refuse(*args, **kwargs):
    raise AssertionError("a Dask array was computed")


def beside_a_gradient(f):
    """Run a function on the constants of a gradient trace."""

    def run(*arrays):
        one = pt.array_namespace(*arrays).ones(())
        return pt.grad(lambda x, *rest: (x, f(*rest)), has_aux=True)(one, *arrays)[1]

    return run


TRACERS = {"untraced": lambda f: f, "fuse": pt.fuse, "grad": beside_a_gradient}


def lines(text):
    return [line for line in map(str.strip, text.strip().splitlines()) if line and line[0] != "#"]


def prepared(call, arrays):
    """Return a call as a function, and the arrays that it names."""
    code = compile(call, "<call>", "eval")
    names = [name for name in arrays if name in code.co_names] or ["v"]

    def f(*given, xp=None):
        xp = xp or pt.array_namespace(*given)
        plain = xp is array_api_compat.numpy
        helpers = {"get": np.ndarray.__getitem__, "put": assigned} if plain else {}
        helpers = helpers or {"get": xp.getitem, "put": xp.with_item}
        return eval(code, {"xp": xp, "s": np.s_, **helpers, **dict(zip(names, given, strict=True))})

    return f, [arrays[name] for name in names]


def assigned(x, key, value):
    x = x.copy()
    x[key] = value
    return x


def evaluated(f, arrays, library):
    """Return a function's results as a list of NumPy arrays. Nothing may be computed during the call."""
    with dask.config.set(scheduler=refuse):
        y = f(*map(MAKE[library], arrays))
    y = list(y) if isinstance(y, (list, tuple)) else [y]
    with dask.config.set(scheduler="sync"):
        found = pt.to_numpy(y)
    for lazy, value in zip(y, found, strict=True):
        if isinstance(lazy, da.Array):
            assert lazy.dtype == value.dtype
            assert all(np.isnan(a) or a == b for a, b in zip(lazy.shape, value.shape, strict=True))
    return found


def check(call, library, arrays=ARRAYS):
    f, given = prepared(call, arrays)
    expected = f(*given, xp=array_api_compat.numpy)
    expected = expected if isinstance(expected, (list, tuple)) else [expected]
    for name, tracer in TRACERS.items():
        for found, wanted in zip(evaluated(tracer(f), given, library), expected, strict=True):
            if found.dtype.kind in "fc":
                tolerance = 100 * np.finfo(found.dtype).eps
                assert_allclose(found, wanted, tolerance, tolerance, err_msg=name, strict=True)
            else:
                assert_array_equal(found, wanted, err_msg=name, strict=True)


def check_raises(call, library, error, pattern):
    f, given = prepared(call, ARRAYS)
    for tracer in TRACERS.values():
        with pytest.raises(error, match=pattern):
            evaluated(tracer(f), given, library)


# Dask. ``get`` and ``put`` are what a tracer's x[key] and x[key] = value call.

WRONG_ON_DASK = """
xp.tensordot(t, t, axes=((-2,), (1,)))
xp.linalg.cholesky(spd[0, ...]), xp.linalg.cholesky(spd, upper=True)
xp.linalg.inv(swap), xp.linalg.inv(spd)
xp.argmax(tie), xp.argmin(-tie, keepdims=True)
xp.matmul(i8, i8), xp.tensordot(i8, i8, axes=1), xp.vecdot(i8, i8)
xp.clip(big, 2**53, 2**64 - 2), xp.clip(big, min=1)
xp.mean(v[v > 0]), xp.var(v[v > 0], correction=1), xp.std(v[v > 0])
xp.eye(2, 5, k=1), xp.tril(i8, k=-1), xp.triu(m, k=2)
"""
MISSING_ON_DASK = """
xp.take_along_axis(m, xp.argsort(-m, axis=0), axis=0)
xp.take(m, i, axis=1), xp.take(v, u8)
xp.repeat(m, xp.abs(i), axis=0), xp.repeat(v, 0)
xp.zeros(xp.broadcast_shapes((2, 1), (3,)), dtype=xp.float16)
xp.matrix_transpose(t), xp.linalg.matrix_transpose(t)
xp.reshape(m, (3, 8)), xp.reshape(m[:0, :], (3, 0))
xp.fft.fft(m + 0j, axis=0), xp.fft.irfftn(xp.fft.rfftn(m), s=(4, 6), axes=(0, 1))
xp.max(v[v > 4]), xp.min(m[m[:, 0] > 6], axis=0), xp.max(m[m[:, 0] > 6], axis=1, keepdims=True)
xp.max(xp.concat([m[:0, :], m]), axis=0), xp.cumulative_sum(xp.concat([v[:0], v]))
[xp.linalg.det(spd), *xp.linalg.slogdet(spd), *xp.linalg.eigh(spd)]
xp.linalg.pinv(t), xp.linalg.cross(t, t[:1, ...] ** 2), xp.linalg.matrix_power(spd, -2)
xp.linalg.solve(spd, m), xp.linalg.solve(spd, v[:4])
xp.searchsorted(v, m, sorter=xp.argsort(v)), xp.searchsorted(xp.sort(v), 2.0, side="right")
xp.sort(m * (-1) ** m, axis=1, descending=True), xp.argsort(tie, axis=1, descending=True)
"""
COMPUTED_BY_DASK = """
xp.diff(m, axis=0, prepend=m[3:, :], append=m[:2, :])
xp.asarray([v, v * 2]), xp.asarray([[v[0], 1], [2, v[1]]], dtype=xp.float32)
xp.linspace(v[0], v[1], 4), xp.linspace(0, v[1], 4, endpoint=False), xp.linspace(v[0], 2, 1)
xp.linspace(v[3], k, 4, dtype=xp.int32), xp.linspace(v[0], v[1], 0), xp.linspace(v, v[0], 3)
xp.linspace(xp.astype(v[0], xp.float32), 2.0, 3)
"""
KEYS = """
get(m, (i, i)), get(m, (k, i)), get(m, s[..., i]), get(t, s[:, i, 1])
get(m, xp.reshape(i, (2, 2))), get(m, (i[:, None], u8))
get(m, k), get(m, (k, k)), get(t, s[None, k, ..., -k]), get(t, s[1, ::-1, k])
get(m, s[1:3, i]), get(v, u8)
get(m, m > 0), get(t, t[..., 0] > 0), get(v, k > 0), get(v, k < 0)
get(m, s[::-1, 4:0:-2]), get(t, s[None, 1, ::-1])
put(v, k, 7), put(m, k, m[0, :]), put(m, (k, -k), v[1])
put(t, s[None, k, ..., k], v[:4]), put(t, s[1, ::-1, k], v[:4]), put(m, s[:0, k], 1)
put(v, i[1:], v[:3]), put(m, (i[:2], u8[:2]), v[:2]), put(m, s[..., u8[1:]], v[:3])
put(m, s[1:3, i[1:]], 0), put(v, xp.reshape(u8, (2, 2)), 9)
put(m, m > 0, 0), put(m, m > 0, v[:1]), put(m, v[:4] > 1, m[0, :]), put(v, k > 0, 0)
put(v, v > 0, v[1:]), put(m, v[:4] > 1, m[:2, :]), put(v, v > 9, v[:0])
put(v, v > 0, v[v > 0] * 2), put(m, m > 0, -m[m > 0]), put(m, v[:4] > 1, -m[v[:4] > 1])
put(v[v > 0], v[v > 0] > 2, 0)
put(m, s[::-1, 4:0:-2], m[:, :2]), put(v, s[None, ::-1], v), put(m, s[:0], 1)
"""


@pytest.mark.parametrize("call", lines(WRONG_ON_DASK + MISSING_ON_DASK + COMPUTED_BY_DASK))
def test_dask(call):
    check(call, "dask")


@pytest.mark.parametrize("library", ["dask", "torch"])
@pytest.mark.parametrize("call", lines(KEYS))
def test_keys(call, library):
    if library == "torch":  # which has no negative step beside an array
        call = call.replace("1, ::-1, k", "1, :, k")
    check(call, library)


@pytest.mark.parametrize("library", ["dask", "torch"])
@pytest.mark.parametrize(
    "call",
    lines("""
    xp.take(v, i + 2)
    xp.take(v, i - 5)
    xp.take_along_axis(m, i[:, None] + 3, axis=1)
    get(v, k + 3)
    get(m, (i + 1, i))
    get(m, s[1:3, i + 3])
    put(v, k + 3, 0)
    put(v, i + 2, 0)
    put(m, s[1:3, i + 3], 0)
    """),
)
def test_an_index_out_of_range_is_an_error(call, library):
    check_raises(call, library, IndexError, "out of (range|bounds)")


@pytest.mark.parametrize(
    ("call", "error", "pattern"),
    [
        ("xp.arange(k)", TypeError, "arange must be known now"),
        ("get(v, s[k:])", TypeError, "slice must be known now"),
        ("put(v, s[:k], 0)", TypeError, "slice must be known now"),
        ("get(v, i > 0)", IndexError, r"mask of shape \(4,\)"),
        ("get(v, (k, k))", IndexError, "too many"),
        ("put(v, v > 0, v[:3])", ValueError, "3 values .* another number"),
        ("put(v, v > 0, v[v != 1])", ValueError, "same mask and chunks"),
        ("put(v, v > 0, m[m > 0])", ValueError, "same mask and chunks"),
        ("xp.max(v[v > 9])", ValueError, "no elements"),
        *[
            (call.replace("some", "m[m[:, 0] > 0]"), ValueError, "compute_chunk_sizes")
            for call in lines("""
            xp.argmax(some)
            xp.reshape(some, (-1, 2))
            xp.roll(some, 1, axis=0)
            xp.sort(some, axis=0)
            xp.take(some, u8, axis=0)
            xp.tril(some)
            xp.linalg.pinv(some)
            xp.fft.rfft(some, axis=0)
            """)
        ],
    ],
)
def test_what_dask_cannot_do_is_a_named_error(call, error, pattern):
    check_raises(call, "dask", error, pattern)


@pytest.mark.parametrize("library", ["dask", "torch"])
@pytest.mark.parametrize(
    "call",
    lines("""
    v[xp.argmax(v)]
    m[k, 1:] * t[None, k, 0, k]
    m[i, u8] + xp.take(v, u8)
    m[::-1, 4:0:-2]
    v[u8[3]]
    put(m, (k, k), v[0]) * m
    put(m, s[:, k], v[:4]) * m
    put(v, u8[1:], m[0, :3]) * v
    put(m, m > 0, v[0]) * m
    put(v, s[::-1], m[0, :5]) * v
    xp.take_along_axis(m, i[:, None], axis=1)
    xp.linspace(v[0], v[1], 4, dtype=v.dtype)
    xp.asarray([v[0], v[3] * v[1]]) * xp.diff(v[:2], prepend=v[4:])
    xp.tensordot(t, t, axes=((-2,), (1,)))
    xp.linalg.cholesky(spd) + xp.linalg.inv(spd)
    xp.matmul(xp.astype(m, xp.float32), m.mT)
    xp.reshape(m, (3, 8))
    """),
)
def test_gradients_flow_through_the_repairs(call, library):
    f, given = prepared(call, ARRAYS)
    floating = tuple(place for place, x in enumerate(given) if x.dtype.kind == "f")
    gradient = pt.grad(lambda *xs: pt.array_namespace(*xs).sum(f(*xs) ** 2), floating)
    for found, wanted in zip(*(evaluated(gradient, given, each) for each in (library, "numpy")), strict=True):
        assert_allclose(found, wanted, rtol=1e-6, atol=1e-12, strict=True)


def test_assignment_keeps_the_chunks_and_takes_numpy_keys():
    m, xp = ARRAYS["m"], pt.array_namespace(da.ones(1))
    x = da.from_array(m, chunks=((1, 3), (2, 4)))
    for key in (m > 3, m[:, 0] > 0, (np.asarray([0, 0]), 1), np.asarray(1), x > 3, x.argmax() % 4):
        result = xp.with_item(x, key, -1)
        assert result.chunks == x.chunks
        assert_array_equal(result, assigned(m, pt.compute(key), -1))


def test_array_api_extras_isclose_runs_on_dask_under_grad():
    def f(x):
        fixed = pt.stop_gradient(x)
        return x.__array_namespace__().where(xpx.isclose(fixed, fixed.round()), x, 0).sum()

    assert evaluated(pt.grad(f), [np.asarray([1.0, 1.5, 2, 2.5, 3])], "dask")[0].tolist() == [1, 0, 1, 0, 1]


def test_dask_has_from_dlpack():
    result = pt.array_namespace(da.ones(1)).from_dlpack(torch.arange(3))
    assert result.compute().tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "call", ["xp.sort(m)", "xp.argsort(m, axis=0)", "xp.fft.fft(m)", "xp.zeros_like(m)", "pt.pad(m, 0)"]
)
def test_the_callers_chunks_are_kept(call):
    m = da.from_array(ARRAYS["m"], chunks=((1, 3), (2, 4)))
    assert eval(call, {"xp": pt.array_namespace(m), "pt": pt, "m": m}).chunks == m.chunks


def test_a_slice_too_large_for_memory_is_refused_at_the_call():
    huge = da.ones((1 << 22, 1 << 22), chunks=1 << 20)
    xp = pt.array_namespace(huge)
    for function in (xp.linalg.inv, xp.linalg.cholesky, xp.linalg.eigh, xp.fft.fftn):
        with pytest.raises(ValueError, match=r"whole, but one takes 128\.00 TiB"):
            function(huge)


def test_a_tall_matrix_is_factorised_block_by_block(monkeypatch):
    monkeypatch.setattr(chunks, "memory_bytes", lambda: 1600)
    tall = RNG.standard_normal((24, 3))
    x = da.from_array(tall, chunks=(8, 2))
    xp = pt.array_namespace(x)
    q, r = xp.linalg.qr(x)
    u, sizes, vh = xp.linalg.svd(x, full_matrices=False)
    assert_allclose(q @ r, tall)
    assert_allclose(u * sizes @ vh, tall)
    assert_allclose(xp.linalg.svdvals(x), np.linalg.svdvals(tall))


def test_windows_may_be_wider_than_a_chunk():
    (found,) = evaluated(lambda x: pt.sliding_window(x, 5, axis=1), [ARRAYS["m"]], "dask")
    assert_array_equal(found, np.lib.stride_tricks.sliding_window_view(ARRAYS["m"], 5, axis=1))


def test_ops_refuse_dasks_expression_mode(monkeypatch):
    x = da.ones(3)
    monkeypatch.setattr(da, "array_expr_enabled", lambda: True)
    with pytest.raises(TypeError, match="array-expression mode"):
        pt.nn.softmax(x)


# Accuracy


@pytest.mark.parametrize("library", MAKE)
@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("xp.sum(x[:5000, :], axis=0)", 5000),
        ("xp.sum(x[:5000, :], axis=0, dtype=xp.float16)", 5000),
        ("xp.mean(x, axis=0)", 1),
        ("xp.mean(x)", 1),
        ("xp.var(x, axis=0)", 0.25),
        ("xp.std(x)", 0.5),
        ("xp.cumulative_sum(x[:5000, :], axis=0)[-1, :]", 5000),
    ],
)
def test_float16_totals_neither_stall_nor_overflow(call, expected, library):
    x = np.tile(np.float16([[0.5, 1.5], [1.5, 0.5]]), (50_000, 1))
    x = da.from_array(x, chunks=(40_000, 2)) if library == "dask" else MAKE[library](x)
    f, _ = prepared(call, {"x": x})
    for tracer in TRACERS.values():
        found = pt.to_numpy(tracer(f)(x))
        assert found.dtype == np.float16
        assert_allclose(found, expected, rtol=1e-3)


@pytest.mark.parametrize("wrap", [np.asarray, da.from_array])
def test_float32_sums_are_accurate_along_any_axis(wrap):
    x = wrap(np.full((500_000, 2), 0.1, np.float32))
    xp = pt.array_namespace(x)
    for total in (xp.sum(x, axis=0), xp.sum(x, axis=0, dtype=xp.float32), xp.mean(x, axis=0) * 500_000):
        assert_allclose(total, 50_000, rtol=1e-5)


# torch


@pytest.mark.parametrize(
    "call",
    lines("""
    xp.add(xp.astype(v, xp.float32), v[0]), xp.multiply(i8, k)
    xp.take(v, u8), xp.take(m, xp.astype(i, xp.int8), axis=1), xp.repeat(m, u8, axis=0)
    xp.take_along_axis(m, xp.astype(i[:, None], xp.int32), axis=1)
    xp.sum(u8), xp.prod(u8), xp.cumulative_sum(u8), xp.linalg.trace(xp.astype(i8, xp.uint8))
    xp.matmul(xp.astype(m, xp.float32), m.mT), xp.linalg.matmul(m, xp.astype(m.mT, xp.float32))
    xp.matmul(xp.astype(m, xp.float16), xp.astype(m.mT, xp.float32))
    xp.tensordot(xp.astype(m, xp.float16), m), xp.vecdot(m, xp.astype(m, xp.float16))
    xp.linalg.vecdot(m, xp.astype(m, xp.float16))
    xp.std(m, axis=0, correction=0.5)
    xp.maximum(v, 1.5), xp.minimum(1.5, v), xp.flip(m, axis=0)
    xp.unique_all(i)
    """),
)
def test_torch(call):
    check(call, "torch")


def test_torch_promotes_as_the_standard_does():
    xp = pt.array_namespace(torch.ones(1))
    names = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float32 float64 complex64 complex128"
    for first in map(np.dtype, names.split()):
        for second in map(np.dtype, names.split()):
            pair = getattr(xp, first.name), getattr(xp, second.name)
            common = np.result_type(first, second)
            defined = any({first.kind, second.kind, common.kind} <= set(kinds) for kinds in ("b", "iu", "fc"))
            assert xp.can_cast(*pair) == (defined and common == second)
            assert not defined or xp.result_type(*pair) == getattr(xp, common.name)
    assert xp.result_type(torch.ones(1, dtype=xp.uint16), 1, xp.uint32) == xp.uint32


UNARY = (
    "abs argmax argmin bitwise_invert count_nonzero diff flip max min negative nonzero prod sign square sum "
    "tril triu linalg.trace"
)
BINARY = (
    "add bitwise_and bitwise_or bitwise_xor equal floor_divide greater greater_equal less less_equal maximum "
    "minimum multiply not_equal pow remainder subtract"
)
PRODUCTS = "isin matmul tensordot vecdot linalg.cross linalg.matmul linalg.tensordot linalg.vecdot"
UNSIGNED = [
    *[f"xp.{name}(a)" for name in UNARY.split()],
    *[f"xp.{name}(a, b), xp.{name}(a, 3), xp.{name}(top, b)" for name in BINARY.split()],
    *[f"xp.{name}(a, b)" for name in PRODUCTS.split()],
    *lines("""
    xp.bitwise_left_shift(a, xp.remainder(b, 16)), xp.bitwise_right_shift(a, xp.remainder(a, 16))
    xp.max(a, axis=0), xp.argmin(a, axis=1), xp.linalg.outer(a[0, :], b[0, :])
    xp.sum(a, dtype=a.dtype), xp.prod(b, axis=0, dtype=a.dtype), xp.cumulative_sum(a, axis=1, dtype=a.dtype)
    xp.clip(a, 2, top - 1), xp.clip(a, max=b), xp.clip(a, -1, top + 1), xp.clip(a)
    xp.diff(a, prepend=b, append=a), xp.searchsorted(xp.sort(b[1, :]), a)
    get(a, s[::-1]), put(a, xp.greater(a, b), top), put(a, s[::-1], b)
    """),
]


@pytest.mark.parametrize("call", UNSIGNED)
def test_torchs_wide_unsigned_integers(call):
    for dtype in (np.uint16, np.uint32, np.uint64):
        top = int(np.iinfo(dtype).max)
        a = np.asarray([[top, 0, 5], [top - 1, top // 2 + 2, top // 2], [3, top, 2]], dtype)
        b = np.asarray([[3, 1, 5], [top, top // 2 + 1, 7], [top - 2, 1, top // 2 + 1]], dtype)
        check(call.replace("top", str(top)), "torch", {"a": a, "b": b})


@pytest.mark.parametrize("dtypes", [("uint16", "int8"), ("uint8", "uint32"), ("int32", "uint32")])
def test_torch_mixes_wide_unsigned_integers_with_others(dtypes):
    a, b = (np.asarray([[np.iinfo(dtype).max, 1], [3, 2]], dtype) for dtype in dtypes)
    calls = [f"xp.{name}(a, b)" for name in f"{BINARY} matmul".split() if name != "pow"]
    calls += ["xp.where(xp.less(a, b), a, b)", "xp.concat([a, b])", "xp.stack([a, b])"]
    check(", ".join(calls), "torch", {"a": a, "b": b})


def test_unsigned_operands_with_no_common_dtype_are_refused():
    check_raises("xp.add(big, i[:3])", "torch", TypeError, "no integer dtype holds both")
    check_raises("xp.add(big, -1)", "torch", OverflowError, "-1 is out of range for uint64")


@pytest.mark.parametrize("call", ["xp.remainder(big, 7)", "xp.clip(big, 1, 5)", "put(v, s[::-1], 2)"])
def test_torchs_repairs_stay_on_the_device(call):
    f, given = prepared(call, ARRAYS)
    assert f(*[torch.tensor(x).to("meta") for x in given]).is_meta


def test_a_traced_tensors_size_is_a_number_and_a_method():
    assert pt.fuse(lambda x: (x.size + 0, x.size(1)))(torch.ones(2, 3)) == (6, 3)


# The rest


def test_a_traced_dask_array_has_the_standards_attributes():
    f = pt.fuse(lambda x: x.mT + x.__array_namespace__().ones(4, device=x.device))
    assert_array_equal(evaluated(f, [ARRAYS["m"]], "dask")[0], ARRAYS["m"].T + 1)


def test_mixtures_that_array_api_compat_refuses():
    lazy, tensor = da.ones(2), torch.ones(2)
    assert pt.array_namespace(np.ones(2), lazy) is pt.array_namespace(lazy)
    assert pt.array_namespace(np.float64(2), tensor) is pt.array_namespace(tensor)
    with pytest.raises(TypeError, match=r"cannot mix torch and dask.*pt\.convert"):
        pt.array_namespace(tensor, lazy)


def test_jax_checks_indices_and_ops_do_not_narrow():
    x = jnp.ones(3)
    xp = pt.array_namespace(x)
    for function in (xp.take, xp.take_along_axis):
        with pytest.raises(IndexError, match="index 3 is out of range"):
            function(x, jnp.asarray([3]))
    with jax.enable_x64(False), pytest.raises(TypeError, match="jax_enable_x64"):
        pt.outer(jnp.ones(2, jnp.uint32), jnp.ones(2, jnp.int32))


def test_an_op_gives_an_array_and_a_numpy_scalar_does_not_widen_it():
    x = np.ones(3, np.float32)
    assert type(pt.logsumexp(x, 0)) is np.ndarray
    assert pt.multiply_broadcast(x, np.sqrt(2)).dtype == np.float32
