"""Slices and rolls of computed values, stores into slices, thin products, and the passes over a graph."""

import os
import random
import re
import tracemalloc

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from random_graphs import random_array

import portensor as pt
from portensor.backends.layout import axis_order
from portensor.compiler import stencils
from portensor.ir.graph import Graph, Node
from portensor.ir.passes import eliminate_common_subexpressions, eliminate_dead_code
from portensor.ir.primitive import INPUT, PRIMITIVES
from portensor.transforms import forced

SEEDS = range(int(os.environ.get("STENCILS", "60")))
_VALUES = """
{a} + {b}; {a} - {b}; {a} * 2; xp.where({a} > {b}, {a}, {b}); {a} + {b}[:1]; {a} - {b}[..., 2:3]
{a}[1:] - {a}[:-1]; {a}[..., 2:] + {a}[..., :-2]; {a}[::-1] + {b}; {a}[::2] - {b}[1::2]; {a}[1:] + {b}[1:]
xp.roll({a}, 1, axis=0) + {b}; xp.roll({a}, -2, axis=-1) - xp.roll({a}, 1, axis=-1); xp.roll({a}, 3) - {b}
xp.roll({a}, (1, -1), axis=(0, -1)); xp.roll({a}, 1, axis=0)[::-2]; xp.concat([{a}[1:], {b}[:1]]) + {a}
xp.cumulative_sum({a}, axis=0); xp.cumulative_sum({a}, axis=-1); xp.argmax({a} + 1, axis=0) + {b}
xp.argmin(-{a}, axis=-1, keepdims=True)
{a}.T; {a}[1:-1]; {a}[1]; {a} - xp.sum({b}, axis=0); xp.sum({a}[1:], axis=-1); {a}[..., :2] @ {b}[..., :2, :]
"""
_WRITES = """
{a}[...] = {b}; {a} += {b}; {a} -= {b} * 2; {a}[1:-1] = {b}[2:] + {b}[:-2]; {a}[1:] += {a}[:-1] * 2
{a}[0] = {b}[1] * 2; {a}[..., 1] = 3; {a}[::-1] = {b} + 1; {a}[...] = {a} - {a}[:1]; {a} += {a}.T + 1
{a}[:] = xp.roll({a}, 1, axis=0) + {b}; {a}[...] = {a} - xp.sum({a}, axis=0); {a}[1:, 1:] = {b}[:1, 1:] * 2
{a}[{a} > 1] = 0; {a}[{b} < 0] = 2
"""


def options(text):
    return [each.strip() for line in text.strip().splitlines() for each in line.split(";")]


def random_function(seed, writes):
    """Return a function of small whole numbers, whose sums are exact, and what makes its arguments."""
    choose = random.Random(seed)
    shape = choose.choice([(12,), (8, 8), (6, 10), (4, 6, 8)])
    dtype = choose.choice(["int64", "int64", "float64"])

    def arguments():
        arrays = [random_array(random.Random(seed + n), shape, dtype) for n in (0, 1)]
        arrays = [x if x.flags.writeable else x.copy() for x in arrays]
        for n, x in enumerate(arrays):
            x[...] = np.random.default_rng([seed, n]).integers(-3, 4, shape)
        return arrays

    lines, names = [], ["v0", "v1"]
    scope = dict(zip(names, arguments(), strict=True), xp=np)
    while len(lines) < 8:
        a, b = (choose.choice(names[-2:] if choose.random() < 0.7 else names) for _ in "ab")
        if write := writes and choose.random() < 0.4:
            line = choose.choice(options(_WRITES)).format(a=choose.choice(names), b=b)
        else:
            line = f"v{len(names)} = " + choose.choice(options(_VALUES)).format(a=a, b=b)
        try:
            exec(line, scope)
        except (IndexError, TypeError, ValueError):
            continue
        if write or np.size(scope[f"v{len(names)}"]) > 1:
            lines.append(line)
            names += [] if write else [f"v{len(names)}"]
    kept = [names[-1], *choose.sample(names, choose.choice([0, 0, 1, 3]))]
    body = ["xp = pt.array_namespace(v0)", *lines, f"return {', '.join(kept)},"]
    exec(source := "def function(v0, v1):\n" + "".join(f"    {line}\n" for line in body), scope := {"pt": pt})
    return scope["function"], arguments, source


@pytest.mark.parametrize("writes", [False, True], ids=["values", "writes"])
@pytest.mark.parametrize("seed", SEEDS)
def test_random_stencils(seed, writes, monkeypatch):
    monkeypatch.setattr(stencils, "_MIN_PART", 1)
    function, arguments, source = random_function(2 * seed + writes, writes)
    plain, given = arguments(), arguments()
    expected = function(*plain)
    with forced():
        actual = pt.fuse(function)(*given)
    for got, wanted in zip((*actual, *given), (*expected, *plain), strict=True):
        assert_array_equal(got, wanted, source, strict=True)
        assert axis_order(got.shape, got.strides) == axis_order(wanted.shape, wanted.strides), source


@pytest.fixture
def grid():
    return np.random.default_rng(0).standard_normal((600, 500))


def laplacian(x):
    return x[2:, 1:-1] + x[:-2, 1:-1] + x[1:-1, 2:] + x[1:-1, :-2] - 4 * x[1:-1, 1:-1]


def limited_flux(x):
    change = (lap := laplacian(x))[1:] - lap[:-1]
    flux = np.where(change > 0, 0, change)
    return flux[1:] - flux[:-1]


def rectified(x):
    y = x * 2
    y[y < 0] = 0
    return y + x


def periodic(x):
    return np.roll(x, 1, 0) + np.roll(x, -1, 0) - 2 * x


@pytest.mark.parametrize(
    ("function", "kernels", "full_size"),
    [
        (lambda x: laplacian(x * x), 1, 1),
        (lambda x: laplacian(laplacian(x)), 1, 1),
        (limited_flux, 1, 1),
        (lambda x: laplacian(np.exp(x)), 2, 2),
        (lambda x: np.square((x * 2)[1:] - x[:-1]).sum(1), 1, 0),
        (lambda x: np.diff(x * x, axis=0) * 2, 1, 1),
        (rectified, 1, 1),
        (periodic, 3, 1),
        (lambda x: periodic(x * 2 + 1), 3, 1),
        (lambda x: periodic(periodic(x)), 6, 2),
    ],
)
def test_a_stencil_is_one_pass_unless_that_repeats_much(function, kernels, full_size, grid):
    lines = [line for line in pt.explain(function, grid).splitlines() if line.startswith("kernel:")]
    large = [line for line in lines if re.search(r"\[\d{3}, \d{3}\]", line)]
    assert (len(lines), len(large)) == (kernels, full_size)
    assert_allclose(pt.fuse(function)(grid), function(grid), atol=1e-12, strict=True)


@pytest.mark.parametrize("convert", [np.array, torch.tensor], ids=["numpy", "torch"])
def test_rolls_and_stores_in_each_library(convert, grid):
    def function(a, b):
        xp = pt.array_namespace(a)
        kept = xp.roll(a.T, (1, 2), axis=(0, 1)) * 2
        b[1:-1, 1:-1] = inner = laplacian(a)
        b += a * a
        return kept, inner, xp.roll(a.T, 1, axis=0)

    plain, given = ([convert(grid), convert(grid)] for _ in range(2))
    for got, wanted in zip((*pt.fuse(function)(*given), *given), (*function(*plain), *plain), strict=True):
        got, wanted = np.asarray(got), np.asarray(wanted)
        assert_array_equal(got, wanted, strict=True)
        assert got.strides == wanted.strides


def assign(a, b):
    b[1:-1, 1:-1] = laplacian(a)


def accumulate(a, b):
    b += np.outer(a[:, 0], a[0]) * a


def update_rows(a, b):
    named = a * 2  # It is never needed whole.
    b[1:] -= named[1:] - named[:-1]


@pytest.mark.parametrize("function", [assign, accumulate, update_rows])
def test_a_store_needs_no_temporary(function, grid):
    fused, actual, expected = pt.fuse(function), grid + 1, grid + 1
    assert pt.explain(function, grid, grid + 1).startswith("1 kernel(s), 1 pass(es)")
    tracemalloc.start()
    fused(grid, actual)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    function(grid, expected)
    assert_array_equal(actual, expected)
    assert peak < grid.nbytes / 4


def test_a_stored_value_is_watched_only_while_it_is_needed(grid):
    def forgets(x):
        x[...] = x * 2
        grid[0] = 1

    def keeps(x):
        x[...] = y = x * 2
        grid[0] = 1
        return y

    pt.fuse(forgets)(grid)
    with pytest.raises(TypeError, match="name"):
        pt.fuse(keeps)(grid)
    assert grid.flags.writeable


def test_a_store_raises_what_the_library_would(grid):
    def store(x, y):
        y[...] = x * 2

    def add(x, y):
        y += x * 2

    frozen = grid.copy()
    frozen.flags.writeable = False
    for function in (store, add):
        with pytest.raises(ValueError, match="read-only"):
            pt.fuse(function)(grid, frozen)
        with pytest.raises(ValueError, match="broadcast"):
            pt.fuse(function)(grid, grid[:1].copy())
    with pytest.raises(TypeError, match="Cannot cast"):
        pt.fuse(add)(grid, np.zeros(grid.shape, int))


@pytest.mark.parametrize(
    ("left", "right", "dtype"),
    [
        ((300, 3, 3), (300, 3, 3), "float64"),
        ((20, 1, 2, 4), (30, 4, 1), "float32"),
        ((300, 3, 3), (3,), "float64"),
        ((40, 1), (1, 50), "float64"),
        ((2, 40, 30), (30, 50), "int64"),
        ((30,), (30, 50), "int8"),
    ],
)
def test_thin_products_fuse(left, right, dtype):
    a, b = (np.random.default_rng(0).integers(-9, 9, shape).astype(dtype) for shape in (left, right))

    def function(a, b):
        return (a * 2) @ b + 1

    with forced():
        text = pt.explain(function, a, b)
        assert_array_equal(pt.fuse(function)(a, b), function(a, b), strict=True)
    assert text.startswith("1 kernel(s)")
    assert "matmul" not in text


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "uint64"])
@pytest.mark.parametrize("shape", [(70,), (9, 1100), (3, 37, 5), (700, 50)])
def test_cumulative_results_and_positions_are_the_librarys(shape, dtype):
    x = random_array(random.Random(f"{shape}{dtype}"), shape, dtype)

    def function(x):
        calls = np.cumsum, np.cumprod, np.argmax, np.argmin
        return [call(-x, axis) for call in calls for axis in (*range(x.ndim), None)]

    with forced(), np.errstate(all="ignore"):
        for got, wanted in zip(pt.fuse(function)(x), function(x), strict=True):
            assert type(got) is type(wanted)
            assert_array_equal(got, wanted, strict=True)


def test_cumulative_sums_and_positions_have_kernels(grid):
    assert "kernel: cumulative_sum" in pt.explain(lambda x: x.cumsum(1), grid)
    text = pt.explain(lambda x: np.add.outer(x[:, 0], x[0]).argmin(1), grid)
    assert text.startswith("1 kernel(s), 1 pass(es)")
    assert "-> int64[600]" in text


def test_equal_nodes_are_computed_once_and_dead_ones_never():
    def node(name, *args):
        return Node(PRIMITIVES[name], args, "float64")

    inputs = [Node(INPUT, (), "float64", (position,)) for position in range(2)]
    graph = Graph(
        (*inputs, node("exp", 0), node("log", 1), node("exp", 0), node("add", 2, 4), node("add", 4, 2)),
        (5, 6),
    )
    assert eliminate_common_subexpressions(eliminate_dead_code(graph)) == Graph(
        (*inputs, node("exp", 0), node("add", 2, 2), node("add", 2, 2)), (3, 4)
    )


def test_a_repeated_product_runs_once():
    x = np.ones((520, 520))
    text = pt.explain(lambda x: (x @ x) * (x @ x), x)
    assert text.count("matmul") + text.count("GEMM") == 1


@pytest.mark.parametrize("subscripts", ["ij,j->i", "ij,i->j"])
def test_a_large_matrix_times_a_vector_is_a_kernel_on_torch(subscripts):
    x = torch.from_numpy(np.random.default_rng(0).standard_normal((520, 520)))
    assert_allclose(pt.einsum(subscripts, x, x[3]), torch.einsum(subscripts, x, x[3]), atol=1e-11)
    assert "matmul" not in pt.explain(pt.einsum, subscripts, x, x[3])


@pytest.mark.parametrize("shape", [(2, 70, 5, 3), (1100, 3, 8), (40, 9, 2, 2)])
def test_reductions_on_both_sides_of_a_kept_axis(shape):
    def function(x, w):
        axes = (x.ndim - 3, x.ndim - 1)
        moved = x - np.max(x, axis=axes, keepdims=True)
        total = np.sum(np.exp(moved) * w, axis=axes, keepdims=True)
        return moved / total, total, np.sum(np.broadcast_to(w, x.shape), axis=axes) + np.min(x, axis=axes)

    x, w = (np.random.default_rng(0).uniform(1, 2, each) for each in (shape, shape[-1]))
    with forced():
        for found, expected in zip(pt.fuse(function)(x, w), function(x, w), strict=True):
            assert_allclose(found, expected, rtol=1e-12, strict=True)
