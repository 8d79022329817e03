"""Floating codes against ml_dtypes, and lookups against the expanded table."""

import pickle
import tracemalloc

import jax
import ml_dtypes
import numpy as np
import pytest
import safetensors
import torch
from numpy.testing import assert_allclose, assert_array_equal
from portensor.quantize import QuantizedArray, dequantize, quantize

import portensor as pt
from portensor.transforms import forced

FLOATS = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2, "e2m1": ml_dtypes.float4_e2m1fn}
KINDS = [{"bits": 8}, {"bits": 4}, {"bits": 2}, *[{"format": name} for name in FLOATS]]
X = np.random.default_rng(0).standard_normal((5, 7), "float32")


def every(format):
    return np.arange(16 if format == "e2m1" else 256, dtype="uint8").view(FLOATS[format])


def as_stored(floats, format):
    bits = floats.view("uint8")
    return bits[::2] | bits[1::2] << 4 if format == "e2m1" else bits.view("int8")


def under_jax(function):
    return lambda *args: jax.jit(function)(*pt.convert(args, like=jax.numpy.empty(0)))


def contexts(target):
    return [pt.plain, forced] if target.fuses and not target.one_way else [forced]


@pytest.mark.parametrize("format", FLOATS)
def test_every_code_and_every_tie(target, format):
    values, top = every(format).astype("float32"), float(ml_dtypes.finfo(FLOATS[format]).max)
    finite = np.sort(values[np.isfinite(values)])
    ties = (finite[1:] + finite[:-1]) / 2
    x = np.concatenate([finite, ties, ties * np.float32(1 + 1e-6), ties * np.float32(1 - 1e-6), finite[:1]])

    def both_ways(x, limits, codes):
        back = dequantize(QuantizedArray(limits, codes, values.shape, format=format))
        return quantize(x, format=format).codes, back

    arrays = x, np.asarray([top], "float32"), as_stored(every(format), format)
    for context in contexts(target):
        with target.calling(), context():
            results = (target.screen() or target).at_once(both_ways)(*map(target.array, arrays))
        codes, back = map(target.numpy, results)
        assert_allclose(back, values, rtol=2**-22)
        wanted = as_stored(x.astype(FLOATS[format]), format)
        assert_array_equal(codes, wanted, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    ("format", "relative", "absolute"), [("e4m3", 16, 458752), ("e5m2", 8, 7 * 2**30), ("e2m1", 4, 24)]
)
def test_the_error_bound(format, relative, absolute, dtype):
    rng, info = np.random.default_rng(0), ml_dtypes.finfo(dtype)
    scales = np.asarray([1, 0, float(info.max), float(info.tiny) * 1000, float(info.tiny) / 16])[:, None]
    x = (rng.uniform(-1, 1, (5, 999)) ** rng.integers(1, 30, 999) * scales).astype(dtype)
    q = quantize(x, format=format, axis=0)
    assert dequantize(q).dtype == x.dtype
    x, back, limits = (each.astype(float) for each in (x, dequantize(q), q.limits))
    rounding = 2 * float(info.eps) * limits + float(info.smallest_subnormal)
    assert (abs(back - x) <= np.maximum(abs(x) / relative, limits / absolute) + rounding).all()
    assert_array_equal(abs(back).max(1, keepdims=True), limits)


def test_given_limits_saturate():
    assert dequantize(quantize(np.asarray([1e9, -500, 1]), format="e4m3", limits=448)).tolist() == [
        448,
        -448,
        1,
    ]


@pytest.mark.parametrize("format", FLOATS)
def test_products_transforms_and_files(tmp_path, format):
    q = quantize(X, format=format, block=3)
    dense = dequantize(q)
    for linear in pt.nn.linear, pt.fuse(pt.nn.linear), pt.jit(pt.nn.linear), under_jax(pt.nn.linear):
        assert_allclose(linear(X, q), X @ dense.T, atol=1e-5)
    gradient = pt.grad(lambda q: dequantize(q).sum())(q)
    assert gradient.format == format
    assert_allclose((gradient.limits * q.limits).sum(), dense.sum(), rtol=1e-5)
    pt.io.save(tmp_path / "q", q)
    for again in pt.io.load(tmp_path / "q"), pickle.loads(pickle.dumps(q)):
        assert repr(again) == repr(q)
        assert_array_equal(dequantize(again), dense)


def test_only_floating_formats_need_version_2(tmp_path):
    for format, version in ("int", "1"), ("e2m1", "2"):
        pt.io.save(path := tmp_path / format, quantize(X, format=format))
        with safetensors.safe_open(path, "np") as file:
            metadata = file.metadata()
        assert metadata["portensor.version"] == version
        assert ("format" in metadata["portensor.tree"]) == (version == "2")


@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize("block", [None, 1, 3, (2, 3, 4)])
def test_take_gives_what_the_expanded_array_has(kind, block):
    q = quantize(np.stack([X, 2 * X, -X]).astype("float16" if block == 3 else "float32"), block=block, **kind)
    for axis in range(-1, 2):
        for indices in [[2, -1], [0, -3]], 1, np.zeros(0, "uint8"):
            assert_array_equal(pt.take(q, indices, axis), pt.take(dequantize(q), indices, axis), strict=True)


@pytest.mark.parametrize("kind", [KINDS[1], KINDS[3]], ids=str)
def test_lookups_on_every_backend(target, kind):
    q, ids = quantize(X, block=(2, 3), **kind), np.asarray([[4, 0], [1, 1]], "int32")

    def lookups(limits, codes, ids):
        table = QuantizedArray(limits, codes, q.shape, block=q.block, **kind)
        return pt.nn.embedding(ids, table), pt.take(table, ids, 1)

    for context in contexts(target):
        with target.calling(), context():
            found = (target.screen() or target).at_once(lookups)(*map(target.array, (q.limits, q.codes, ids)))
        assert all(map(target.is_native, found))
        for ours, wanted in zip(found, (dequantize(q)[ids], dequantize(q)[:, ids]), strict=True):
            assert_allclose(target.numpy(ours), wanted, rtol=1e-6, strict=True)


def test_lookups_under_transforms():
    q, ids = quantize(X, 4, block=4), np.asarray([4, 0, 1, 1], "int32")
    jitted = pt.jit(pt.nn.embedding)
    for lookup in (
        jitted,
        pt.fuse(pt.nn.embedding),
        pt.vmap(pt.nn.embedding, (0, None)),
        under_jax(pt.nn.embedding),
    ):
        for each in ids, ids[::-1].copy():
            assert_allclose(lookup(each, q), dequantize(q)[each], rtol=1e-6)
    with pytest.raises(IndexError):
        jitted(ids + 1, q)
    table, tensor = pt.convert((q, ids), like=torch.empty(0))
    compiled = torch.compile(lambda ids: pt.nn.embedding(ids, table), backend="aot_eager", fullgraph=True)
    assert_allclose(compiled(tensor), dequantize(q)[ids], rtol=1e-6)
    ours, wanted = (
        pt.grad(lambda q, f=f: (pt.nn.embedding(ids, f(q), padding_idx=0) ** 2).sum())(q).limits
        for f in (lambda q: q, dequantize)
    )
    assert_allclose(ours, wanted, rtol=1e-5)
    assert not ours[0].any()


def test_the_table_is_never_whole():
    q = QuantizedArray(np.ones((2**14, 8), "float16"), np.ones((2**14, 128), "uint8"), (2**14, 256), 4, 32)
    pt.nn.embedding([3, 5], q)
    tracemalloc.start()
    pt.nn.embedding([3, 5], q)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < q.limits.nbytes / 2


Q = quantize(X)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: quantize(X, format="E4M3"), ValueError, "^quantize: format must be one of"),
        (lambda: quantize(X, 8, format="e2m1"), ValueError, "'e2m1' has 4 bits, got bits=8"),
        (lambda: quantize(X * np.inf, format="e5m2"), ValueError, "NaN or infinity"),
        (lambda: pt.nn.embedding([-1], Q), IndexError, "^embedding: index -1 is out of range"),
        (lambda: pt.nn.embedding([0], quantize(X[0])), ValueError, "^embedding: table must be"),
        (lambda: pt.nn.embedding([0], Q, 5), ValueError, "padding_idx 5 is out of range"),
        (lambda: pt.nn.embedding(Q, X), TypeError, "ids is a QuantizedArray"),
        (lambda: pt.take(quantize(X, 4), [7], 1), IndexError, "^take: index 7 is out of range"),
        (lambda: pt.take(Q, [0.5]), TypeError, "indices must hold integers"),
        (lambda: pt.take(quantize(X[0, 0]), [0]), ValueError, "axis 0 is out of range"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()
