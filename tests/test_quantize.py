"""Quantized arrays against scalar loops. The product also has a conformance spec."""

import math
import random
import tracemalloc
from fractions import Fraction
from functools import partial

import dask.array as da
import jax
import numpy as np
import pytest
import torch
from portensor.quantize import QuantizedArray, calibrate, dequantize, matmul, quantize

import portensor as pt
from portensor.transforms import forced

LAYOUTS = [
    ((5, 7), 4, {"block": (2, 3)}, (2, 3)),
    ((3, 70), 2, {"block": 32}, (1, 32)),
    ((2, 3, 5), 8, {"axis": -2}, (2, 1, 5)),
    ((9,), 4, {}, (9,)),
    ((), 2, {}, (1,)),
    ((4, 3), 8, {"block": 1}, (1, 1)),
    ((2, 3), 2, {"block": 50}, (1, 3)),
    ((0, 5), 4, {"axis": 1}, (1, 1)),
    ((3, 0), 2, {}, (3, 1)),
]


def values(rng, shape, dtype, block):
    """Draw blocks of any scale, some of them all zero."""
    info, x = np.finfo(dtype), np.array(rng.uniform(-1, 1, shape or (1,)))
    scales = [1, 1, 0, float(info.max), float(info.tiny) * 1000, float(info.tiny) / 16]
    for corner in np.ndindex(*[math.ceil(size / step) for size, step in zip(x.shape, block, strict=True)]):
        x[tuple(slice(i * step, (i + 1) * step) for i, step in zip(corner, block, strict=True))] *= (
            rng.choice(scales)
        )
    return x.astype(dtype).reshape(shape)


def code_at(codes, index, bits):
    byte, shift = divmod(index[-1] * bits, 8)
    field = (int(codes[(*index[:-1], byte)]) >> shift) % 2**bits
    return field - 2**bits * (field >= 2 ** (bits - 1))


def verify(x, bits, block, limits, codes, back, flushes):
    assert (back.shape, back.dtype, limits.dtype) == (x.shape, x.dtype, x.dtype)
    x, back, info, most = np.atleast_1d(x), np.atleast_1d(back), np.finfo(x.dtype), 2 ** (bits - 1) - 1
    assert (codes.shape, codes.itemsize) == ((*x.shape[:-1], math.ceil(x.shape[-1] * bits / 8)), 1)
    places = {
        index: tuple(i // n for i, n in zip(index, block, strict=True)) for index in np.ndindex(x.shape)
    }
    least = Fraction(float(info.tiny if flushes else info.smallest_subnormal))
    for index, place in places.items():
        value, found = Fraction(float(x[index])), Fraction(float(back[index]))
        limit = max(abs(Fraction(float(x[other]))) for other in places if places[other] == place)
        assert abs(found - value) <= limit * (Fraction(1, 2 * most) + 2 * Fraction(float(info.eps))) + least
        if not flushes or limit > 500 * least:
            assert Fraction(float(limits[place])) == limit
            assert found == value or abs(value) not in (0, limit)
        if not flushes:
            assert abs(code_at(codes, index, bits) - value / (limit or 1) * most) <= 0.5001


@pytest.mark.parametrize("case", range(len(LAYOUTS)))
def test_codes_and_the_error_bound(target, case):
    (shape, bits, options, block), rng = LAYOUTS[case], np.random.default_rng(case)
    dtypes = [name for name in ("float32", "float16", "float64") if name in target.dtypes]
    x = values(rng, shape, dtypes[case % len(dtypes)], block)

    def parts(x):
        q = quantize(x, bits, **options)
        again = quantize(x, bits, **options, limits=calibrate(x, **options))
        return q.limits, q.codes, dequantize(q), again.codes

    ways = [(pt.plain, parts), (forced, parts), (forced, pt.fuse(parts))][: 3 if target.fuses else 1]
    runner = target.screen() or target
    for context, function in [ways[case % len(ways)]] if target.one_way else ways:
        with target.calling(), context():
            results = runner.at_once(function)(target.awkward(x, random.Random(case), True))
        assert all(map(target.is_native, results))
        limits, codes, back, again = map(target.numpy, results)
        verify(x, bits, block, limits, codes, back, flushes=target.name == "jax")
        np.testing.assert_array_equal(again, codes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_large_array_meets_the_bound(dtype):
    x = torch.randn(300, 1001, generator=torch.Generator().manual_seed(0)).to(dtype)
    q = quantize(x, 4, block=32)
    limits = q.limits.double().repeat_interleave(32, 1)[:, :1001]
    assert ((dequantize(q).double() - x).abs() <= limits * (0.5 / 7 + 2 * torch.finfo(dtype).eps)).all()
    assert q.codes.nbytes == 300 * 501


@pytest.mark.parametrize("bits", [8, 4])
def test_the_bound_survives_a_compiler_that_rewrites_divisions(bits):
    x = (np.asarray([[3.4028234e38], [1e38], [0.99452], [1e-37]]) * [1, -0.7, 0.3]).astype("float32")

    def parts(x):
        q = quantize(x, bits, axis=0)
        return q.limits, q.codes, dequantize(q)

    limits, codes, back = map(np.asarray, jax.jit(parts)(x))
    verify(x, bits, (1, 3), limits, codes, back, flushes=True)


def test_given_limits_clip_and_ties_go_to_even():
    x = np.asarray([[-9.0, 0.5, 1.5, 2.5, 9], [1, 2, 3, 4, 5]])
    back = dequantize(quantize(x, 4, axis=0, limits=[[7], [0]]))
    np.testing.assert_allclose(back, [[-7, 0, 2, 2, 7], [0] * 5])


@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_values_that_are_not_finite_are_refused(target, bad):
    x = target.array(np.asarray([[1, 2, 3], [4, bad, 6]], "float32"))
    for call in calibrate, lambda x: quantize(x, axis=0).codes, lambda x: quantize(x, limits=1).codes:
        with pytest.raises(ValueError, match="NaN or infinity"), forced():
            target.numpy(call(x))


ONE, Q = np.ones((2, 4)), quantize(np.ones((2, 4)))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: quantize(ONE, 3), ValueError, "^quantize: bits must be 8, 4 or 2"),
        (lambda: quantize(ONE, axis=0, block=2), ValueError, "not both"),
        (lambda: quantize(ONE, axis=2), ValueError, "axis 2 is out of range"),
        (lambda: quantize(ONE, block=0), ValueError, "positive"),
        (lambda: quantize(ONE, block=(1, 1, 1)), ValueError, "at most 2"),
        (lambda: quantize(ONE, limits=-1), ValueError, "not negative"),
        (lambda: quantize(ONE, axis=0, limits=[1, 2]), ValueError, r"limits is \(2,\).*\(2, 1\)"),
        (lambda: quantize(ONE * 1j), TypeError, "expected real input"),
        (lambda: quantize(np.ma.masked_array(ONE)), TypeError, "masked"),
        (lambda: quantize(Q), TypeError, "x is a QuantizedArray"),
        (lambda: dequantize(ONE), TypeError, "^dequantize: q must be a QuantizedArray"),
        (lambda: pt.nn.softmax(Q), TypeError, r"^softmax: .*pt.quantize.dequantize\(x\)"),
        (lambda: pt.nn.linear(Q, ONE), TypeError, "^linear: x is a QuantizedArray"),
        (lambda: pt.nn.linear(ONE, Q, ONE), ValueError, "^linear: bias is"),
        (lambda: Q @ ONE, TypeError, "x is a QuantizedArray"),
        (lambda: torch.ones(2) @ Q, TypeError, "cannot mix"),
        (lambda: np.asarray(Q), TypeError, "dequantize"),
        (lambda: QuantizedArray(Q.limits, Q.codes, (2, 5)), ValueError, "^QuantizedArray: "),
        (lambda: setattr(Q, "bits", 4), AttributeError, "cannot be changed"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("seed", range(30))
def test_blocks_cut_bytes_and_end_anywhere(seed):
    rng, choose = np.random.default_rng(seed), random.Random(seed)
    shape = (choose.randint(1, 43), choose.randint(1, 43))
    block = tuple(choose.choice([1, 2, 3, 4, 7, 19, 32, 43]) for _ in shape)
    w = quantize(rng.standard_normal(shape), choose.choice([8, 4, 2]), block=block)
    dense, rows = dequantize(w), choose.choice([1, 2, 5, 60])
    x, y, bias = (rng.standard_normal(each) for each in ((rows, shape[0]), (rows, shape[1]), shape[:1]))
    for context in pt.plain, forced:
        with context():
            np.testing.assert_allclose(x @ w, x @ dense, atol=1e-12)
            np.testing.assert_allclose(pt.nn.linear(y, w, bias), y @ dense.T + bias, atol=1e-12)


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"axis": 0},
        {"block": 16},
        {"bits": 4, "block": 32},
        {"bits": 4, "block": (32, 1)},
        {"bits": 2, "block": (3, 8)},
        {"format": "e4m3", "axis": 1},
        {"format": "e5m2"},
        {"format": "e2m1", "block": 16},
    ],
    ids=str,
)
@pytest.mark.parametrize("rows", [2, 50])
def test_products_decode_as_they_multiply(options, transpose, rows):
    rng = np.random.default_rng(0)
    w = quantize(rng.standard_normal((70, 88), "float32"), **options)
    x, dense = rng.standard_normal((rows, w.shape[transpose]), "float32"), dequantize(w)
    product = partial(matmul, transpose_w=transpose)
    for function, context in (product, pt.plain), (product, forced), (pt.jit(product), forced):
        with context():
            np.testing.assert_allclose(function(x, w), x @ (dense.T if transpose else dense), atol=2e-5)


def test_halves_round_once_on_every_backend(target):
    dtype = "float16" if "float16" in target.dtypes else "float32"
    x, weights = np.asarray([6e4, 6e4, -6e4, -5e4], dtype), np.ones((4, 3), dtype)
    w = pt.convert(quantize(weights, 4), like=target.array(x))
    with target.calling():
        product = (target.screen() or target).at_once(matmul)(target.array(x), w)
    assert target.numpy(product).tolist() == [x.astype(float).sum().astype(dtype)] * 3


def _summed(x, w):
    return pt.array_namespace(x).sum(x @ w)


@pytest.mark.parametrize("function", [matmul, pt.fuse(matmul), pt.grad(_summed, (0, 1))])
@pytest.mark.parametrize("rows", [2, 16])
def test_the_weights_are_never_whole(function, rows):
    weights = np.random.default_rng(0).standard_normal((2048, 4096), "float32")
    run = partial(function, weights[:rows, :2048].copy(), quantize(weights, 4, block=32))
    run()
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < weights.nbytes / 4


def test_dask_keeps_chunks():
    x = da.ones((12, 64), chunks=(5, 32))
    q = quantize(x, 4, block=16)
    assert (q.codes.chunks, q.limits.chunks) == (((5, 5, 2), (16, 16)), ((5, 5, 2), (2, 2)))
    assert dequantize(q).chunks == x.chunks


def test_gradients_reach_x_through_the_limits_only():
    x = np.asarray([[7.0, 2.2], [1.0, -3.5]])
    for context in pt.plain, forced:
        with context():
            gradient = pt.grad(lambda x: dequantize(quantize(x, 4, axis=0)).sum())(x)
        np.testing.assert_allclose(gradient, [[9 / 7, 0], [0, 5 / 7]])


def test_inside_torch():
    def there_and_back(x):
        return dequantize(quantize(x, 4, block=3))

    x = torch.arange(16.0).reshape(2, 8)
    assert there_and_back(x.to("meta")).device.type == "meta"
    for transform in torch.vmap, partial(torch.compile, backend="aot_eager", fullgraph=True):
        torch.testing.assert_close(transform(there_and_back)(x), there_and_back(x))
