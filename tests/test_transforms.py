"""vmap, jvp, hessian and make_graph, and how the transforms nest."""

import dataclasses
import itertools

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.special
import torch
from numpy.testing import assert_allclose, assert_array_equal
from test_grad import X, numerically, peak, squares

import portensor as pt
from portensor.transforms import forced

BATCH = np.linspace(-1, 2, 12).reshape(4, 3)


def loop(function, *batches):
    return np.stack([function(*example) for example in zip(*batches, strict=True)])


@pt.custom_vjp
def cube(x):
    return x * x * x


cube.defvjp(lambda x: (cube(x), x), lambda x, g: (3 * x * x * g,))


def mixed(x):
    xp = pt.array_namespace(x)
    y = pt.checkpoint(lambda t: xp.sin(t) * t)(x) + cube(x)
    y[0] = y[1] * y[2]
    return xp.sum(pt.nn.softmax(y) * x)


# vmap


def test_axes_and_nesting(target):
    def f(p, x, *, scale):
        return {"y": p["w"] * x * scale + p["b"], "name": "text"}

    w, x = BATCH.astype("f"), BATCH.T.astype("f")
    mapped = pt.vmap(f, in_axes=({"w": 0, "b": None}, -1), out_axes={"y": 1, "name": None})
    found = mapped({"w": target.array(w), "b": 2.0}, target.array(x), scale=target.array(w[:, 0]))
    assert found["name"] == "text"
    assert_allclose(target.numpy(found["y"]), (w * x.T * w[:, :1] + 2).T, strict=True)
    outer = pt.vmap(pt.vmap(lambda a, b: a * b, (None, 0)), (0, None))
    assert_allclose(target.numpy(outer(target.array(w[0]), target.array(w[:, 0]))), np.outer(w[0], w[:, 0]))


def test_outputs_that_do_not_vary_are_copies():
    same, number = pt.vmap(lambda x: (X, 2.0))(BATCH)
    same[0] = 9
    assert_array_equal(same[1:], [X] * 3)
    assert_array_equal(number, [2.0] * 4, strict=True)
    assert not np.shares_memory(pt.vmap(lambda x: x)(BATCH), BATCH)
    assert pt.vmap(lambda x: scipy.special.dawsn(x[0]) + x.sum())(np.zeros((0, 3))).shape == (0,)


KEYS = [
    lambda i: i,
    lambda i: (slice(None), i),
    lambda i: (i, None, ..., i[::-1]),
    lambda i: (0, slice(None, None, -2), i),
    lambda i: (..., i[:, None], i),
    lambda i: i[0],
    lambda i: (np.asarray([True, False, True]), i[0]),
]


@pytest.mark.parametrize("key", KEYS)
@pytest.mark.parametrize("axes", [(0, 0), (0, None), (None, 0)])
def test_indexing_and_assignment(key, axes):
    x, indices = np.arange(120.0).reshape(2, 3, 4, 5), np.asarray([[2, 0], [-1, 1]])

    def f(x, i):
        y = x * 1
        y[key(i)] = -x[key(i)]
        return (y * np.arange(5)).sum() + (x[key(i)] ** 2).sum(), x[key(i)], y

    given = [each if axis == 0 else each[0] for each, axis in zip((x, indices), axes, strict=True)]
    whole = [each if axis == 0 else each[[0, 0]] for each, axis in zip((x, indices), axes, strict=True)]
    for place, y in enumerate(pt.vmap(f, axes)(*given)):
        assert_array_equal(y, loop(lambda *args, place=place: f(*args)[place], *whole))
    slope = pt.grad(lambda x, i: f(x, i)[0])
    assert_allclose(pt.vmap(slope, axes)(*given), loop(slope, *whole))
    assert_allclose(slope(x[0], indices[0]), numerically(lambda x: f(x, indices[0])[0], x[0]), atol=1e-3)


@pytest.mark.parametrize("make", [np.array, torch.tensor])
def test_writes_reach_mapped_arguments(make):
    def f(x):
        x[x > 1] = 0
        x[1:] *= 2

    found, expected = make(BATCH), make(BATCH)
    pt.vmap(f, 1)(found)
    for column in range(3):
        f(expected[:, column])
    assert_array_equal(found, expected)


def test_a_library_function_with_no_rule_runs_on_each_example():
    def f(x):
        y = x.copy()
        y.sort()
        return scipy.special.dawsn(x[0]) + scipy.special.j0(y + 2) + np.convolve(x, x)[:3]

    assert_allclose(pt.vmap(f)(BATCH * [1, -1, 0.3] / 3), loop(f, BATCH * [1, -1, 0.3] / 3))


@pytest.mark.parametrize(
    ("call", "pattern"),
    [
        (lambda: pt.vmap(lambda x: x if x[0] > 0 else -x)(BATCH), "xp.where"),
        (lambda: pt.vmap(lambda x: float(x[0]))(BATCH), "one for each example"),
        (lambda: pt.vmap(lambda x: x[0].item())(BATCH), "one for each example"),
        (lambda: pt.vmap(np.asarray)(BATCH), "one for each example"),
        (lambda: pt.vmap(lambda x: x[x > 0])(BATCH), "shape"),
        (lambda: pt.vmap(np.add)(BATCH, BATCH.T), r"sizes are \[4, 3\]"),
        (lambda: pt.vmap(np.add)(BATCH, 1.0), "in_axes of None"),
        (lambda: pt.vmap(np.add, (0,))(BATCH, BATCH), "1 entries, but there are 2"),
        (lambda: pt.vmap(np.sin, 2)(BATCH), "in_axes 2 is out of range"),
        (lambda: pt.vmap(np.sin, out_axes=None)(BATCH), "differs between"),
        (lambda: pt.vmap(lambda x, y: y.__iadd__(x), (0, None))(BATCH, X.copy()), "not mapped"),
        (lambda: pt.vmap(lambda x: np.zeros(3).__iadd__(x))(BATCH), "from outside"),
    ],
)
def test_vmap_names_what_it_cannot_do(call, pattern):
    with pytest.raises((TypeError, ValueError), match=pattern):
        call()


def test_each_example_gets_its_own_random_numbers():
    rng = pt.random.default_rng(0)
    with pytest.raises(TypeError, match="fold_in"):
        pt.vmap(lambda x: x + rng.normal(size=3))(BATCH)
    draw = lambda step: rng.fold_in(step).normal(size=3)  # noqa: E731
    assert_allclose(pt.vmap(draw)(np.arange(4)), loop(draw, np.arange(4)))


# jvp and hessian


def test_jvp_of_nested_arguments(target):
    x = target.array(X.astype("f"))

    def f(p, k):
        return {"y": p["x"] * p["x"] * k, "n": p["x"] > 0, "fixed": x}, "aux"

    value, tangent, aux = pt.jvp(f, ({"x": x}, 2.0), ({"x": x}, 1.0), has_aux=True)
    assert aux == "aux"
    assert_allclose(target.numpy(value["y"]), 2 * X * X)
    assert_allclose(target.numpy(tangent["y"]), 5 * X * X)
    assert not target.numpy(tangent["n"]).any()
    assert not target.numpy(tangent["fixed"]).any()


def test_jvp_keeps_no_tape():
    def chain(x):
        for _ in range(50):
            x = np.sin(x)
        return x

    x = np.ones(1 << 15)
    assert peak(pt.jvp, chain, (x,), (x,)) < 10 * x.nbytes


def test_jvp_refuses_to_lose_a_tangent():
    for f in (np.asarray, scipy.special.dawsn, lambda x: float(x[0])):
        with pytest.raises(pt.GradientError, match="would lose"):
            pt.jvp(f, (X,), (X,))
    with pytest.raises(ValueError, match=r"tangents has shape \(2,\)"):
        pt.jvp(np.sin, (X,), (X[:2],))


def test_hessian_of_nested_arguments(target):
    def f(p):
        return pt.array_namespace(p["a"]).sum(p["a"] ** 2 * p["b"])

    blocks = pt.hessian(f)({"a": target.array(X.astype("f")), "b": target.array(np.asarray(3, "f"))})
    assert_allclose(target.numpy(blocks["a"]["a"]), 6 * np.eye(3))
    assert_allclose(target.numpy(blocks["a"]["b"]), 2 * X)
    assert_allclose(target.numpy(blocks["b"]["b"]), 0)


def test_a_jacobian_larger_than_one_batch():
    x = np.linspace(0, 1, 1500)
    assert_allclose(pt.jacobian(lambda x: np.sin(x))(x), np.diag(np.cos(x)))


# Each transform of a function from a vector to a scalar, and the same by finite differences or a loop.
TRANSFORMS = {
    "grad": (lambda f: lambda x: squares(pt.grad(f)(x)), lambda f: lambda x: squares(numerically(f, x))),
    "jvp": (
        lambda f: lambda x: pt.jvp(f, (x,), (x * x,))[1],
        lambda f: lambda x: numerically(f, x) @ (x * x),
    ),
    "vmap": (lambda f: lambda x: pt.vmap(f)(x * BATCH).sum(), lambda f: lambda x: loop(f, x * BATCH).sum()),
    "fuse": (pt.fuse, lambda f: f),
    "checkpoint": (pt.checkpoint, lambda f: f),
    "make_graph": (lambda f: pt.make_graph(f)(X + 1), lambda f: f),
}


@pytest.mark.parametrize(("outer", "middle", "inner"), list(itertools.product(TRANSFORMS, repeat=3)))
def test_transforms_nest_in_any_order(outer, middle, inner):
    f = TRANSFORMS[middle][0](TRANSFORMS[inner][0](mixed))
    if outer == "fuse":
        assert_allclose(f(X), TRANSFORMS[middle][1](TRANSFORMS[inner][0](mixed))(X), rtol=1e-5)
    with forced() if outer == "fuse" else pt.plain():
        actual = TRANSFORMS[outer][0](f)(X)
    assert_allclose(actual, TRANSFORMS[outer][1](f)(X), rtol=1e-5)


def test_they_are_lazy_on_dask():
    def f(x):
        return np.tanh(x * x).sum()

    data = da.from_array(BATCH, chunks=(2, 3))
    with dask.config.set(scheduler=pytest.fail):
        found = pt.vmap(pt.grad(f))(data), pt.jvp(f, (data,), (data,))[1], pt.hessian(f)(data[0])
    expected = loop(pt.grad(f), BATCH), (pt.grad(f)(BATCH) * BATCH).sum(), pt.hessian(f)(BATCH[0])
    for lazy, known in zip(found, expected, strict=True):
        assert_allclose(lazy.compute(), known)


def test_dask_tells_a_cotangent_from_its_transpose():
    w, x = np.arange(4.0).reshape(2, 2), da.ones((2, 2))
    pull = pt.vjp(lambda p: p * p, x)[1]
    assert_array_equal((pull(w)[0] - pull(w.T)[0]).compute(), 2 * (w - w.T))
    with pt.plain():
        assert_array_equal(pt.vjp(lambda p: p * w - p * w.T, x)[0].compute(), w - w.T)


# make_graph


def test_a_graph_holds_constants_calls_and_library_functions():
    def f(p, x):
        q, r = np.linalg.qr(x * BATCH)
        return {
            "y": pt.nn.softmax(q @ p[0]) + scipy.special.dawsn(r[0, 0]) + cube(pt.stop_gradient(x))[0, 0],
            "n": 2,
        }

    graph = pt.make_graph(f)([X], BATCH + 1)
    assert {"linalg.qr", "result", "call", "library", "custom_vjp", "stop_gradient"} <= set(graph.primitives)
    for text in ("float64[4, 3] = constant(0)", "softmax {\n    %0", "library(", "dawsn"):
        assert text in str(graph)
    found = graph([X * 2], BATCH - 3)
    assert_allclose(found["y"], f([X * 2], BATCH - 3)["y"])
    assert found["n"] == 2
    with pytest.raises(TypeError, match="make it again"):
        graph([X[:2]], BATCH)


@pytest.mark.parametrize(
    "f", [lambda x: x if x[0] > 0 else -x, lambda x: x[x > 0], np.asarray, lambda x: x.tolist()]
)
def test_python_that_needs_a_value_stops_a_recording(f):
    with pytest.raises(TypeError, match=r"make_graph: .* needs the values"):
        pt.make_graph(f)(X)


@pytest.mark.parametrize("make", [np.array, torch.tensor])
def test_a_traced_index_gives_a_view_in_a_batch_and_in_a_graph(make):
    def f(x, i):
        y = x * 1
        row = y[i]
        part = row[1:]
        y[i][0] = 7
        y *= 2
        part += x[0, :2]
        y[i] += 1
        return y + row

    batch, indices = make(np.stack([BATCH, -BATCH])), make([2, 0])
    assert_allclose(pt.vmap(f)(batch, indices), loop(f, batch, indices))
    assert_allclose(pt.make_graph(f)(batch[0], indices[0])(batch[1], indices[1]), f(batch[1], indices[1]))


def test_forward_over_reverse_through_writes():
    def f(x):
        y = x * 1
        for i in range(1, 4):
            y[i] = y[i] ** 2 * y[i - 1]
        return y.sum()

    assert_allclose(pt.jvp(pt.grad(f), (BATCH,), (BATCH,))[1], pt.hvp(f, BATCH, BATCH))


def test_vmap_refuses_one_draw_for_all_examples():
    rng = np.random.default_rng(0)
    for f, x in [(lambda x: x + rng.normal(), X), (lambda x: x + torch.randn(()), torch.ones(3))]:
        with pytest.raises(TypeError, match="same numbers"):
            pt.vmap(f)(x)


def test_an_array_that_a_dataclass_derives_is_mapped_with_it():
    @dataclasses.dataclass
    class Pair:
        u: np.ndarray

        def __post_init__(self):
            self.v = self.u * 2

    assert_array_equal(pt.vmap(lambda pair: pair.u + pair.v)(Pair(X)), 3 * X)


def test_a_graph_keeps_no_grad_and_its_constants():
    def f(x):
        with torch.no_grad():
            fixed = x * 2
        return (fixed * x).sum()

    assert pt.grad(pt.make_graph(f)(torch.ones(1)))(torch.ones(1)) == 2
    graph = pt.make_graph(lambda x: (x, np.zeros(2)))(X)
    graph(X)[1][:] = 7
    assert not graph(X)[1].any()


def test_calls_that_read_no_differentiated_value():
    assert pt.grad(lambda x: (np.ones_like(x, shape=(2, 2)) * x[0]).sum())(X)[0] == 4
    assert (
        pt.grad(lambda x: torch.cat([torch.empty(0), x + x.new_ones(2)]).sum())(torch.ones(2, 2)).sum() == 4
    )


def test_torch_compile_calls_the_transforms():
    x = torch.arange(3.0)
    for f in (
        pt.grad(squares),
        pt.vmap(pt.grad(squares)),
        lambda x: pt.vjp(torch.square, x)[1](x * 0 + 1)[0],
    ):
        assert_array_equal(torch.compile(f, backend="eager")(x), 2 * x)


def test_operands_that_numpy_converts_itself():
    big_endian, indices = np.arange(3.0).astype(">f8"), np.asarray([2, 2], ">i4")
    assert_array_equal(pt.grad(lambda x: (x * big_endian).sum() + x[indices].sum())(X), [0, 1, 4])
    assert_array_equal(pt.grad(lambda x: pt.array_namespace(x).sum([x, x]))(X), [2, 2, 2])
    assert pt.fuse(lambda x: pt.array_namespace(x).add.reduce(x))(X) == X.sum()


def test_a_jacobian_through_a_mask_on_dask():
    def f(p, data):
        y = data * p
        y[y > 0.2] = 0
        return y

    assert_allclose(pt.jacobian(f)(X, da.from_array(BATCH, chunks=2)).compute(), pt.jacobian(f)(X, BATCH))


def test_a_check_of_each_example_leaves_a_batch_its_chunks():
    def positive(x):
        xp = pt.array_namespace(x)
        return xp.checked(x, xp.all(x > 0), "x must be positive")

    x = np.arange(1.0, 15.0).reshape(2, 7)
    result = pt.vmap(positive)(da.from_array(x, chunks=(1, 7)))
    assert result.chunks == ((1, 1), (7,))
    np.testing.assert_array_equal(result.compute(), x)
    with pytest.raises(ValueError, match="x must be positive"):
        pt.vmap(positive)(da.from_array(14 - x, chunks=(1, 7))).compute()


@pytest.mark.parametrize("axes", [(0, 0), (None, 0), (0, None)])
@pytest.mark.parametrize("lazy", [False, True])
def test_a_check_that_is_batched_otherwise_than_its_array(axes, lazy):
    def check(x, y):
        xp = pt.array_namespace(x, y)
        return xp.checked(x, xp.all(y > 0), "y must be positive")

    batches = da.from_array(BATCH, chunks=(4, 2)) if lazy else BATCH, da.from_array(BATCH + 2, chunks=1)
    x, y = (each[0] if axis is None else each for each, axis in zip(batches, axes, strict=True))
    result = pt.vmap(check, axes)(x, y)
    assert_array_equal(result, np.broadcast_to(x, BATCH.shape), strict=True)
    with pytest.raises(ValueError, match="y must be positive"):
        np.asarray(pt.vmap(check, axes)(x, y - 1))
