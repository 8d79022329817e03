"""scan and while_loop: against loops in Python, on every backend, staged and not, under every transform."""

import dask
import dask.array as da
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import portensor as pt
from portensor.primitives.loops import SCAN
from portensor.transforms import forced

_rng = np.random.default_rng(0)
W, XS = _rng.normal(size=(3, 3)) / 2, _rng.normal(size=(5, 3))


def staged(function):
    """Record a function on other values than it is run on, so that nothing of the first step may stay."""

    def run(*args):
        others = pt.tree_map(lambda x: x * 0.75 if x.dtype == np.float64 else x, args)
        return pt.make_graph(function)(*others)(*args)

    return run


def fused(function):
    def run(*args):
        with forced():
            return pt.fuse(function)(*args)

    return run


def under_grad(function):
    """Run a function in the scope of a gradient, which does not stage its loops."""
    return lambda *args: pt.grad(lambda t, *rest: (t, function(*rest)), has_aux=True)(1.0, *args)[1]


MODES = {"plain": lambda f: f, "staged": staged, "fused": fused, "under_grad": under_grad}


@pytest.fixture(params=MODES)
def mode(request):
    return MODES[request.param]


def assert_same(found, expected):
    pt.tree_map(lambda a, b: assert_allclose(a, b, rtol=1e-11, atol=1e-13, strict=True), found, expected)


def unrolled(f, init, xs, reverse=False, checkpoint=False):
    carry, ys = init, []
    for t in range(xs.shape[0])[:: -1 if reverse else 1]:
        carry, y = f(carry, xs[t, ...])
        ys.append(y)
    return carry, pt.array_namespace(*ys).stack(ys[:: -1 if reverse else 1])


def rnn(w, xs, scan=pt.scan, **options):
    xp = pt.array_namespace(w, xs)

    def step(carry, x):
        h, before, count = carry
        new = xp.tanh(w @ h + x) + before / 2
        return (new, h, count + 1), xp.sum(pt.nn.softmax(new) * before)

    (h, _, count), ys = scan(step, (xp.zeros_like(xs[0, :]), xp.ones_like(xs[0, :]), 0.0), xs, **options)
    return xp.sum(h * h) + xp.sum(xp.cumulative_sum(ys)) / count


def powers(x):
    return pt.while_loop(lambda c: c[1] < 100, lambda c: (c[0] + 1, c[1] * x), (0, x))


def scans_in(graph):
    return [node for node in graph._closed.graph.nodes if node.primitive is SCAN]


# Results


@pytest.mark.parametrize("reverse", [False, True])
def test_scan_on_every_backend(target, reverse):
    def step(carry, x):
        total = carry["total"] + x[0] * x[1]
        return {"total": total, "count": carry["count"] + 1}, [total, None, carry["count"]]

    a, b = XS.astype("f"), XS[:, 0].astype("f")
    init = {"total": target.array(a[0]), "count": 0}
    last, (totals, nothing, counts) = pt.scan(step, init, (target.array(a), target.array(b)), reverse=reverse)
    order = -1 if reverse else 1
    expected = (a[0] + np.cumsum((a * b[:, None])[::order], axis=0))[::order]
    assert_allclose(target.numpy(totals), expected, atol=1e-6, strict=True)
    assert_array_equal(target.numpy(last["total"]), target.numpy(totals)[0 if reverse else -1])
    assert (nothing, int(last["count"])) == (None, 5)
    assert_array_equal(pt.to_numpy(counts), np.arange(5)[::order])


def test_while_loop_on_every_backend(target):
    count, value = powers(target.array(np.asarray(3, "f")))
    assert int(count) == 4
    assert_array_equal(target.numpy(value), np.asarray(243, "f"), strict=True)


def test_gradients_and_batches_on_every_backend(target):
    w, xs = target.array(W.astype("f")), target.array(XS[:3].astype("f"))
    assert_allclose(target.numpy(pt.grad(rnn)(w, xs)), pt.grad(rnn)(W, XS[:3], unrolled), atol=1e-5)
    found = pt.vmap(powers)(target.array(np.asarray([3, 200, 20], "f")))
    assert_array_equal(target.numpy(found[1]), [243, 200, 400])


def test_python_numbers_take_the_dtype_that_the_body_gives_them(mode):
    xs = XS[:, 0].astype("f")
    (total, count, flag, wide), ys = mode(
        lambda xs: pt.scan(
            lambda c, x: ((c[0] + x, c[1] + 1, True, c[3] + np.float64(1)), c[0]), (0, 0, False, 0.0), xs
        )
    )(xs)
    assert all(type(x) is np.ndarray for x in (total, count, flag, wide))
    assert [x.dtype for x in (total, count, flag, wide, ys)] == ["f", "int64", "bool", "d", "f"]
    assert_array_equal(ys[1:], np.cumsum(xs)[:-1])


def test_numbers_alone_go_to_the_library_of_what_the_body_captures():
    step = torch.tensor(2.0, requires_grad=True)
    count, value = pt.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] * step), (0, 1.0))
    assert (type(count), value.dtype, torch.autograd.grad(value, step)[0]) == (
        torch.Tensor,
        torch.float32,
        12,
    )
    assert jax.jit(lambda n: pt.while_loop(lambda i: i < n, lambda i: i + 2, 0))(jnp.asarray(5)) == 6


def test_length_without_xs_and_xs_without_a_carry(mode):
    found = mode(lambda x: pt.scan(lambda c, _: (c * 2, c), x, length=3, unroll=2))(np.asarray(1.0))
    assert_same(found, (np.asarray(8.0), np.asarray([1.0, 2, 4])))
    assert_same(mode(lambda xs: pt.scan(lambda _, x: (None, x * 2), None, xs))(XS), (None, XS * 2))
    found = mode(lambda x: (x, pt.scan(lambda _, __: ((), 7), (), length=2)[1]))(XS)[1]
    assert_array_equal(found, [7, 7], strict=True)


def test_no_steps(mode):
    def empty(init, xs):
        return pt.scan(lambda c, x: ((c[0] / x, c[1] + x[0]), x[:2] > 0), (init, 1), xs)

    (last, number), ys = mode(empty)(XS[0], XS[:0])
    assert_same((last, number), (XS[0], np.asarray(1.0)))
    assert (ys.shape, ys.dtype, np.shares_memory(last, XS)) == ((0, 2), bool, False)

    def never(x, i):
        return pt.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] + x[c[0]]), (i, 5.0))

    assert_same(mode(never)(XS[0], np.asarray(3)), (np.asarray(3), np.asarray(5.0)))


def test_a_body_gets_arrays_of_its_own(mode):
    def function(init, xs, outside):
        def step(carry, x):
            a, b, c, d, i = carry
            a += x
            b[i % 3] *= 2
            c[0] += 1
            d -= 1
            x *= 3
            i += 1
            return (a, a, x, outside, i), (a, b, c, d)

        return pt.scan(step, (init, init, init, init, 0), xs)

    a, b, c, d, rows = *[XS[0]] * 4, []
    for i, x in enumerate(XS):
        rows.append((a + x, b * (1 + np.eye(3)[i % 3]), c + np.eye(3)[0], d - 1))
        a, b, c, d = a + x, a + x, x * 3, W[0]
    init, xs, outside = XS[0].copy(), XS.copy(), W[0].copy()
    last, ys = mode(function)(init, xs, outside)
    assert_same((last[:4], ys), ((a, b, c, d), tuple(map(np.stack, zip(*rows, strict=True)))))
    assert_same((init, xs, outside), (XS[0], XS, W[0]))
    assert not any(np.shares_memory(x, y) for x in last for y in (init, xs, outside))


def test_a_while_loop_fills_an_array(mode):
    def fill(out):
        def body(carry):
            i, out = carry
            out[i] = out[i - 1] + out[i - 2]
            return i + 1, out

        return pt.while_loop(lambda c: c[0] < 6, body, (2, out))[1]

    start = np.ones(6)
    assert_array_equal(mode(fill)(start), [1, 1, 2, 3, 5, 8])
    assert_array_equal(start, 1)


def test_a_carry_that_is_only_written_in_place_is_not_copied():
    seen = []

    def step(out, i):
        seen.append(out)
        out[i] = i
        return out, None

    pt.scan(step, np.zeros(3), np.arange(3))
    assert seen[0] is seen[2]


# Errors


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda c, x: (c["a"], x), "nested as the one it gets"),
        (lambda c, x: ({"a": c["a"][:2]}, x), r"carry\['a'\] goes .* shape \(3,\), but .* shape \(2,\)"),
        (lambda c, x: ({"a": c["a"] > 0}, x), "dtype float64 .* comes out as an array of dtype bool"),
        (lambda c, x: c, "must return a pair"),
        (lambda c, x: (c, "text"), "y is a value of type str"),
    ],
)
def test_a_bad_step_is_named(mode, step, message):
    with pytest.raises(TypeError, match=message):
        mode(lambda xs: pt.scan(step, {"a": xs[0]}, xs))(XS)


def test_bad_arguments():
    def step(c, x):
        return c, x

    for kind, message, args in [
        (ValueError, "give xs or length", (0,)),
        (ValueError, r"sizes are \[5, 3\]", (0, (XS, W))),
        (ValueError, "length is 2, but", (0, XS, 2)),
        (ValueError, "must not be negative", (0, None, -1)),
        (ValueError, "no axis to scan", (0, np.asarray(1.0))),
        (TypeError, "only arrays can be scanned", (0, [1, 2])),
        (TypeError, r"carry\[1\] is a value of type str", ((0, "a"), XS)),
    ]:
        with pytest.raises(kind, match=message):
            pt.scan(step, *args)
    with pytest.raises(TypeError, match=r"at one step, and .* at another"):
        pt.scan(lambda c, x: (c + 1, x[:c]), 1, XS)
    with pytest.raises(TypeError, match="goes into the body with dtype float64"):
        pt.scan(lambda c, x: (x, None), 0.5, np.arange(3))


@pytest.mark.parametrize("name", ["plain", "staged", "under_grad"])
def test_a_bad_condition_is_named(name):
    def writes(c):
        c[0] += 1
        return c[0] < 3

    for condition, message in [(writes, "writes to the carry"), (lambda c: c < 3, "must return one boolean")]:
        with pytest.raises(TypeError, match=message):
            MODES[name](lambda x: pt.while_loop(condition, lambda c: c + 1, x))(XS[0])  # noqa: B023


def test_a_staged_body_refuses_what_it_could_not_repeat():
    def record(step):
        return pt.make_graph(lambda xs: pt.scan(step, 0.0, xs))(XS)

    with pytest.raises(pt.GradientError, match="traced once for all steps"):
        record(lambda c, x: (c + 1 if c > 0 else c, None))
    with pytest.raises(pt.GradientError, match="a boolean index"):
        record(lambda c, x: (x[x > 0].sum(), None))
    own = np.random.default_rng(0)
    with pytest.raises(TypeError, match="library's own generator"):
        record(lambda c, x: (c + own.normal(), None))

    def counts(xs):
        count = pt.array_namespace(xs).zeros(1)

        def step(c, x):
            count[0] += 1
            return c, x

        return pt.scan(step, 0.0, xs), count

    with pytest.raises(pt.GradientError, match="writes to an array from outside"):
        pt.make_graph(counts)(XS)

    def leaks(xs):
        kept = []
        pt.scan(lambda c, x: (c, kept.append(x)), 0.0, xs)
        return kept[0] * 2

    with pytest.raises(pt.GradientError, match="used after the loop"):
        pt.make_graph(leaks)(XS)

    def hides(xs):
        def step(c, x):
            return pt.custom_vjp(lambda t: t * x[0])(c), None

        return pt.scan(step, 1.0, xs)

    with pytest.raises(pt.GradientError, match="not an argument"):
        pt.make_graph(hides)(XS)


def test_a_staged_body_may_write_to_its_copy_of_an_array_from_outside():
    def function(w, xs):
        def step(c, x):
            flat = w.T.reshape(-1)
            flat[0] = x[0]
            return c + flat, None

        return pt.scan(step, np.zeros(9), xs)[0]

    assert_same(staged(function)(W, XS), function(W, XS))


def test_draws_are_never_repeated():
    def noise(steps, folded):
        rng = pt.random.default_rng(1, like=steps)
        return pt.scan(lambda c, t: (c, (rng.fold_in(t) if folded else rng).normal(size=(2,))), (), steps)[1]

    steps = np.arange(3)
    assert len(np.unique(noise(steps, False))) == 6
    with pytest.raises(TypeError, match=r"made outside the body of pt\.scan"):
        pt.make_graph(noise)(steps, False)
    assert_allclose(pt.make_graph(noise)(steps + 1, True)(steps, True), noise(steps, True))


# Transforms


def tangent(f):
    return lambda w, xs: pt.jvp(f, (w, xs), (W.T, XS[::-1]))[1]


def over_inputs(f):
    return lambda w, xs: pt.vmap(f, (None, 1))(w, xs[:, None] * np.asarray([[1.0], [2.0]]))


def over_weights(f):
    return lambda w, xs: pt.vmap(f, (0, None))(w * np.asarray([[[1.0]], [[-1.0]]]), xs)


def gradient(f):
    return lambda w, xs: sum(np.sin(g).sum() for g in pt.grad(lambda *a: f(*a).sum(), (0, 1))(w, xs))


TRANSFORMS = [gradient, tangent, over_inputs, over_weights]


@pytest.mark.parametrize("inner", TRANSFORMS)
@pytest.mark.parametrize("outer", TRANSFORMS)
def test_transforms_nest_around_a_staged_scan(outer, inner):
    expected = outer(inner(lambda w, xs: rnn(w, xs, unrolled)))(W, XS)
    assert_same(staged(outer(inner(rnn)))(W, XS), expected)


@pytest.mark.parametrize("options", [{"reverse": True}, {"checkpoint": True}])
def test_derivatives_of_higher_order(mode, options):
    for transform in (pt.grad, pt.hessian, lambda f: gradient(gradient(gradient(f)))):
        expected = transform(lambda w, xs: rnn(w, xs, unrolled, **options))(W, XS[:3])
        assert_same(mode(transform(lambda w, xs: rnn(w, xs, **options)))(W, XS[:3]), expected)


def test_a_graph_with_a_scan_can_be_transformed():
    graph = pt.make_graph(rnn)(W * 2, XS + 1)
    assert "scan(" in str(graph)
    for transform in TRANSFORMS:
        assert_same(transform(graph)(W, XS), transform(rnn)(W, XS))


def test_recording_does_not_grow_with_the_length():
    calls = []

    def function(w, xs):
        return pt.scan(lambda h, x: (np.tanh(w @ h + x), calls.append(1)), np.zeros(3), xs)[0].sum()

    graphs = [pt.make_graph(over_inputs(gradient(function)))(W, XS[:count]) for count in (2, 5)]
    assert graphs[0].primitives == graphs[1].primitives
    assert (len(calls), graphs[0].primitives.count("scan")) == (2, 2)


@pytest.mark.parametrize(("checkpoint", "stacked"), [(False, 3), (True, 1)])
def test_what_a_gradient_stacks(checkpoint, stacked):
    def function(w, xs):
        def step(carry, x):
            h, passed = carry
            return (np.exp(np.tanh((passed * w).T @ h + x)), passed), None

        return pt.scan(step, (np.zeros(3), 2.0 * w), xs, checkpoint=checkpoint)[0][0].sum()

    body, carried, *_ = scans_in(pt.make_graph(pt.grad(function))(W, XS))[0].params
    assert [body.shapes[y] for y in body.graph.outputs[carried:]] == [(3,)] * stacked
    assert_same(staged(pt.grad(function))(W, XS), pt.grad(function)(W, XS))


def test_results_that_are_not_used_give_no_nan():
    def function(xs):
        return pt.scan(lambda c, x: (c + x, np.sqrt(c)), 0.0, xs)[0]

    assert_array_equal(staged(pt.grad(function))(np.ones(3)), np.ones(3))


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_nested_loops_indices_and_factorisations(transform):
    def function(w, xs, scan):
        def step(carry, t):
            p, out = carry
            inner, _ = scan(lambda c, x: (np.sin(c * x + xs[t, 0]), c), p[0, 0], w[t % 3])
            p = np.linalg.solve(p + np.eye(3) * 3, w) * inner
            out = out * 1.0
            out[t] = np.linalg.eigh(p @ p.T)[0][-1] + out[t - 1]
            return (p, out), pt.checkpoint(np.cos)(p)

        (_, out), ys = scan(step, (np.eye(3), xs[:, 0] * 0), np.arange(4))
        return out.sum() + ys.sum()

    expected = transform(lambda w, xs: function(w, xs, unrolled))(W, XS)
    assert_same(staged(transform(lambda w, xs: function(w, xs, pt.scan)))(W, XS), expected)


def test_a_custom_derivative_holds_at_every_step():
    halved = pt.custom_vjp(lambda x: (x * 1.0, x * 2.0))
    halved.defvjp(lambda x: (halved(x), None), lambda _, g: (g[0] / 2 + g[1],))

    def function(w, scan):
        def step(h, x):
            same, double = pt.vmap(halved)(h)
            return w @ same + x, double

        return scan(step, np.ones(3), XS)[0].sum()

    expected = pt.grad(function)(W, unrolled)
    assert_same(staged(lambda w: pt.grad(function)(w, pt.scan))(W), expected)


def test_a_batched_while_loop_runs_each_example_for_its_own_steps():
    def total(x, start):
        return pt.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] + x[c[0]] ** 2), (start, 0.0))[1]

    starts = np.asarray([3, 0, 2, 1, 3])
    kept = np.arange(3) >= starts[:, None]
    for run in (pt.vmap(total), staged(pt.vmap(total))):
        assert_same(run(XS, starts), (XS**2 * kept).sum(1))
    assert_same(pt.vmap(total, (0, None))(XS, np.asarray(1)), (XS[:, 1:] ** 2).sum(1))
    assert_same(pt.vmap(total)(XS, starts * 0 + 3), np.zeros(5))
    assert_same(pt.grad(lambda x: pt.vmap(total)(x, starts).sum())(XS), 2 * XS * kept)
    grid = np.asarray([[2.0, 200], [3, 11]])
    assert_array_equal(pt.vmap(pt.vmap(powers))(grid)[0], [[6, 0], [4, 1]])


def test_derivatives_of_a_while_loop():
    def last(x):
        return powers(x)[1]

    x = np.asarray(3.0)
    assert pt.grad(last)(x) == staged(lambda x: pt.jvp(last, (x,), (1.0,))[1])(x) == 405
    assert_array_equal(pt.vmap(lambda x: pt.jvp(last, (x,), (1.0,))[1])(np.asarray([3.0, 11])), [405, 22])
    for refused in (pt.make_graph(pt.grad(last)), lambda x: pt.vmap(pt.grad(last))(x[None])):
        with pytest.raises(pt.GradientError, match=r"Use pt\.scan"):
            refused(x)
    assert staged(pt.grad(lambda x: x * pt.stop_gradient(last(x)) + x * powers(x)[0]))(x) == 247


# The libraries


def test_torch_differentiates_a_loop_that_writes_in_place():
    def step(h, x):
        h *= 0.5
        return h, h * h * x

    init, xs = torch.tensor(W[0], requires_grad=True), torch.tensor(XS, requires_grad=True)
    assert torch.autograd.gradcheck(lambda init, xs: pt.scan(step, init, xs), (init, xs))
    w = torch.tensor(W, requires_grad=True)
    pt.vmap(rnn, (None, 0))(w, xs[None]).sum().backward()
    assert_allclose(w.grad, pt.grad(rnn)(W, XS))


def test_jax_gets_its_own_loops():
    w, xs = jnp.asarray(W, "float32"), jnp.asarray(XS, "float32")
    for function in (jax.grad(rnn), pt.grad(rnn), jax.grad(lambda w, xs: rnn(w, xs, checkpoint=True))):
        assert "scan[" in str(jax.make_jaxpr(function)(w, xs))
        assert_allclose(jax.jit(function)(w, xs), pt.grad(rnn)(W, XS), atol=1e-5)
    assert jax.jit(powers)(jnp.asarray(3.0))[1] == 243


def test_a_scan_on_dask_is_lazy():
    def refuse(*args, **kwargs):
        raise AssertionError("computed")

    xs = da.from_array(XS, chunks=(2, 2))
    with dask.config.set(scheduler=refuse):
        last, ys = pt.scan(lambda c, x: (c + x, c * x), np.zeros(3), xs)
        results = pt.scan(lambda c, x: (c + 1, c), 0, xs) + pt.scan(lambda c, x: (c, c), XS[0], xs[:0])
    assert all(isinstance(x, da.Array) for x in results)
    assert_same((last.compute(), ys.compute()), (XS.sum(0), (np.cumsum(XS, 0) - XS) * XS))
