"""``out`` on large arrays: any overlap, and no full-size temporary."""

import tracemalloc

import numpy as np
import pytest

import portensor as pt

N = 1024
FRUGAL = {
    "multiply_dim into a": lambda a, c, v: (pt.multiply_dim, (a, v, 0), {"c": c, "alpha": 2, "out": a}),
    "div_dim into c": lambda a, c, v: (pt.div_dim, (a, v, 1), {"c": c, "out": c}),
    "a and c the same": lambda a, c, v: (pt.multiply_broadcast, (a, c), {"c": a, "out": a}),
    "transposed out": lambda a, c, v: (pt.add_dim, (a, v, 1), {"out": c.T}),
    "b is a row of out": lambda a, c, v: (pt.add_dim, (a, a[3], 1), {"out": a}),
    "outer": lambda a, c, v: (pt.outer, (v, v), {"out": c}),
    "matrix_mul apart": lambda a, c, v: (pt.matrix_mul, (a, a), {"out": c}),
    "matrix_mul into c": lambda a, c, v: (pt.matrix_mul, (a, a), {"c": c, "beta": 2, "out": c}),
    "matrix_mul into b": lambda a, c, v: (pt.matrix_mul, (a, c), {"out": c}),
    "mul_and_shift into x": lambda a, c, v: (pt.mul_and_shift, (a, c, v), {"alpha": 2, "out": a}),
    "concatenate": lambda a, c, v: (pt.concatenate, ([a[:, 9:], a[:, :9]], 1), {"out": c}),
    "concatenate many": lambda a, c, v: (pt.concatenate, ([row[None] for row in a],), {"out": c}),
}
TANGLED = {
    "a transposed": lambda a, c, v: (pt.add_dim, (a.T, v, 1), {"out": a}),
    "shifted": lambda a, c, v: (pt.add_dim, (a[:-1], v, 1), {"out": a[1:]}),
    "reversed": lambda a, c, v: (pt.multiply_broadcast, (a, c), {"c": a[::-1], "out": a}),
    "a squared": lambda a, c, v: (pt.matrix_mul, (a, a), {"out": a}),
    "x transposed": lambda a, c, v: (pt.mul_and_shift, (a, c, 0), {"transpose_x": True, "out": a}),
    "rotated": lambda a, c, v: (pt.concatenate, ([a[9:], a[:9]],), {"out": a}),
}


@pytest.mark.parametrize("dtype", ["float32", "float16", "complex64"])
@pytest.mark.parametrize("name", FRUGAL | TANGLED)
def test_out(name, dtype):
    rng = np.random.default_rng(0)
    a, c = rng.integers(-2, 3, (2, N, N)).astype(dtype)
    op, args, kwargs = (FRUGAL | TANGLED)[name](a, c, rng.choice([1, 2, 4], N).astype(dtype))
    out = kwargs.pop("out")
    with pt.plain():
        expected = op(*args, **kwargs)
    op(*args, **kwargs, out=np.empty_like(out))  # compiles
    tracemalloc.start()
    assert op(*args, **kwargs, out=out) is out
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(out, expected)
    # A product of half floats has to widen its operands.
    if name in FRUGAL and not (dtype == "float16" and op in (pt.matrix_mul, pt.mul_and_shift)):
        assert peak < out.nbytes * 0.6


def test_swapping_columns_in_place(target):
    if not target.writable:
        pytest.skip(f"{target.name} arrays cannot be written")
    x = target.array(np.asarray([[1, 2], [3, 4]], np.int32 if target.name != "torch-cuda" else np.float32))
    assert target.numpy(pt.mul_and_shift(x, [[0, 1], [1, 0]], 0, out=x)).tolist() == [[2, 1], [4, 3]]


@pytest.mark.parametrize(
    ("out", "error", "pattern"),
    [
        (np.broadcast_to(0.0, (2, 2)), ValueError, "read-only"),
        (np.lib.stride_tricks.as_strided(np.zeros(2), (2, 2), (0, 8)), ValueError, "share memory"),
        (np.ma.zeros((2, 2)), TypeError, "masked"),
        ([[0, 0], [0, 0]], TypeError, "must be an array"),
    ],
)
def test_unusable_out_is_refused(out, error, pattern):
    with pytest.raises(error, match=f"outer: .*{pattern}"):
        pt.outer(np.ones(2), np.ones(2), out=out)


def test_big_endian_out():
    x = np.ones((300, 300), ">f4")
    assert (pt.add_dim(x, x[0], 1, out=x) == 2).all()
