"""Writes that a transform cannot see, memory that it must not keep, and torch's autograd inside one."""

import contextlib
import dataclasses
import gc
import tracemalloc
import weakref

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from test_grad import X, numerically, peak

import portensor as pt

SIZES = [3, 600]
MAKERS = [np.ones, lambda shape: torch.ones(shape, dtype=torch.float64)]


def gradient(f):
    return lambda x: pt.grad(lambda w, x: (w * f(x)).sum())(x * 0, x)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("make", MAKERS)
@pytest.mark.parametrize("transform", [pt.fuse, gradient, pt.vmap])
def test_a_write_through_another_name_is_seen(transform, make, size):
    x = make((size, size))

    def f(given):
        y = given * 2
        x[1, 2] = 7
        return y

    if transform is pt.fuse and size == 3:  # Nothing is pending.
        assert_array_equal(transform(f)(x), make((3, 3)) * 2)
        return
    with pytest.raises(pt.GradientError, match="through one name"):
        transform(f)(x)
    x[0, 0] = 1  # It is writable again.


def test_views_and_results_stay_writable_after_a_watch():
    base = np.ones((2, 600, 600))
    first, part = pt.fuse(lambda a, b: (a * 2 + b, b[0]))(base, base[1])
    for x in (base, first, part):
        assert x.flags.writeable


@pytest.mark.parametrize("make", MAKERS)
def test_large_captured_arrays_are_checked_and_not_copied(make):
    frozen, x = make((1000, 1000)), make((1000,))

    def loss(x):
        return (frozen.T @ (frozen @ x)).sum()

    def spoiling(x):
        y = loss(x)
        frozen[5, 7] = 0
        return y

    assert peak(pt.grad(loss), x) < 100_000
    with pytest.raises(pt.GradientError, match="large one that it captured"):
        pt.grad(spoiling)(x)


def refilling(buffer):
    def loss(x):
        for step in range(3):
            buffer[:] = step
            x = x + buffer
        return x.mean()

    return loss


def test_a_captured_buffer_that_the_tape_does_not_need_may_be_refilled():
    loss = refilling(buffer := np.zeros(100_000))
    assert pt.value_and_grad(loss)(buffer * 0)[0] == 3


@pytest.mark.parametrize("transform", [pt.fuse, pt.grad, lambda f: pt.fuse(pt.grad(f))])
def test_a_stored_array_keeps_nothing_else_alive(transform):
    kept = []

    def f(x):
        kept.append(np.sin(np.exp(x)).mean())
        return (x * x).sum()

    x = np.ones((600, 600))
    alive = weakref.ref(x)
    transform(f)(x)
    tracemalloc.start()
    for _ in range(5):
        transform(f)(x)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    del x
    gc.collect()
    assert held < 1 << 20
    assert alive() is None


@pytest.mark.parametrize(
    ("lib", "write"),
    [
        (np, lambda c: np.clip(c, 0, 9, c)),
        (np, lambda c: np.add.at(c, [1, 1], 2)),
        (np, lambda c: c.sort()),
        (np, lambda c: np.fill_diagonal(c.reshape(2, 2), 0)),
        (torch, lambda c: torch.nn.functional.relu(c, inplace=True)),
        (torch, lambda c: c.view(2, 2).t().clamp_(min=0)),
    ],
)
def test_a_librarys_own_write_changes_the_function_but_not_its_caller(lib, write):
    def f(w, c):
        before = (w * c).sum()
        write(c)
        return before + 10 * (w * c).sum()

    data, written = (lib.asarray([4.0, -3, 2, -1]) for _ in range(2))
    write(written)
    assert_array_equal(pt.grad(f)(lib.ones(4), data), data + 10 * written)
    assert data.tolist() == [4, -3, 2, -1]


def test_setting_an_attribute_raises():
    for transform in (pt.fuse, pt.grad):
        with pytest.raises(AttributeError, match="shape"):
            transform(lambda x: setattr(x * 2, "shape", (3, 1)))(X)


def shuffled(x):
    np.random.default_rng(0).shuffle(x)


@pytest.mark.filterwarnings("ignore:you are shuffling")
def test_numpys_generators_get_real_arrays_or_an_error():
    found, expected = np.arange(20.0).reshape(2, 10, 1)[[0, 0]]
    pt.fuse(shuffled)(found)
    shuffled(expected)
    assert_array_equal(found, expected)
    with pytest.raises(TypeError, match="would lose rows"):
        pt.fuse(lambda x: shuffled(x))(found)
    assert_array_equal(found, expected)
    filled = pt.fuse(lambda x: np.random.default_rng(0).standard_normal(out=x * 2))(np.ones(300_000))
    assert_array_equal(filled, np.random.default_rng(0).standard_normal(300_000))


def test_a_fused_function_sees_what_it_would_untraced():
    large = -np.ones((600, 600))
    assert pt.fuse(lambda x: np.isscalar(x.sum()) and not np.isscalar(x))(large)
    with np.errstate(invalid="raise"), pytest.raises(FloatingPointError):
        pt.fuse(lambda x: np.sqrt(x * 2))(large)
    branch = pt.fuse(lambda x: isinstance(x, np.ndarray))
    assert branch(X) == branch(X)


def test_a_fused_method_of_a_dataclass_may_set_its_attributes():
    @dataclasses.dataclass
    class Model:
        w: np.ndarray
        steps: int = 0

        @pt.fuse
        def step(self):
            self.w, self.steps = self.w * 2, self.steps + 1

    model = Model(np.ones((600, 600)))
    model.step()
    assert (type(model.w), model.w[0, 0], model.steps) == (np.ndarray, 2, 1)


def test_a_namespace_from_outside_makes_and_takes_traced_arrays(target):
    x = target.array(X.astype("f"))
    xp = pt.array_namespace(x)

    def loss(w):
        y = xp.zeros((2, 3), dtype=x.dtype, device=w.device)
        y[0, ...] = w * x
        return xp.sum(xp.reshape(y, (3, 2)))

    assert_array_equal(target.numpy(pt.grad(loss)(x)), X)


# torch's autograd


@pytest.mark.parametrize("size", SIZES)
def test_a_layer_inside_fuse_gets_its_gradient(size):
    layer, x = torch.nn.Linear(size, size), torch.ones(size, size)

    def f(x):
        h = x * 2
        h += layer(x)
        with torch.no_grad():
            scale = (h * h).mean()
        return (h * h / scale).mean()

    found, expected = (torch.autograd.grad(g(x), layer.weight) for g in (pt.fuse(f), f))
    torch.testing.assert_close(found, expected)


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, w: x * w)
    backward = staticmethod(lambda ctx, g: (None, 2 * g))


def test_an_autograd_function_is_followed_or_refused():
    w = torch.ones(600, 600, requires_grad=True)
    pt.fuse(lambda x: Doubled.apply(x + 1, w).sum())(torch.ones(600, 600)).backward()
    assert (w.grad == 2).all()
    with pytest.raises(pt.GradientError, match="custom_vjp"):
        pt.grad(lambda x: Doubled.apply(x, 2.0).sum())(torch.ones(2))


@pytest.mark.parametrize("outer", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
def test_no_grad_means_the_same_wherever_it_is_nested(outer):
    def f(x):
        y = x * 2
        with torch.no_grad():
            fixed = x * 3
            y[0] = 0
        return (y * y + fixed * x).sum()

    x = torch.tensor([1.0, 2.0], requires_grad=True)
    with outer():
        found = pt.grad(f)(x)
    assert found.tolist() == [3, 22]
    assert found.requires_grad == (outer is contextlib.nullcontext)


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # torch.compile's own, after any graph break
def test_a_custom_derivative_holds_under_torchs_own_transforms():
    rounded = pt.custom_vjp(torch.round)
    rounded.defvjp(lambda x: (torch.round(x), x), lambda x, g: (g * x,))
    x = torch.tensor([0.25, 2.0], requires_grad=True)
    assert_array_equal(torch.func.vmap(torch.func.grad(rounded))(x.detach()), x.detach())
    for wrap in (torch.autocast("cpu"), lambda f: torch.compile(f, backend="eager")):
        assert_array_equal(torch.autograd.grad(wrap(lambda x: rounded(x))(x).sum(), x)[0], x.detach())


def test_a_custom_derivative_may_reuse_its_buffers():
    buffer = np.empty(3)
    double = pt.custom_vjp(lambda x: x * 2)
    double.defvjp(lambda x: (np.multiply(x, 2, out=buffer), buffer), lambda y, g: (g.__imul__(y),))
    assert_array_equal(pt.grad(lambda x: ((double(x) + x) * X + double(x * 0)).sum())(X), 2 * X * X + X)
    double.defvjp(lambda x: (x.__imul__(2), None), lambda _, g: (g,))
    with pytest.raises(pt.GradientError, match="writes to an argument"):
        pt.grad(lambda x: double(x).sum())(X)


# Masks


DATA = np.asarray([[1.0, np.nan], [np.nan, np.nan], [3.0, 5.0]])


def by_assignment(xp, w, data):
    errors = (w - data) ** 2
    errors[xp.isnan(data)] = 0
    return xp.sum(errors)


MASKED = [
    lambda xp, w, data: xp.sum(xp.where(xp.isnan(data), 0.0, (w - data) ** 2)),
    lambda xp, w, data: xp.sum(
        xp.where(~xp.isnan(data.T), xp.reshape((w - data) * (w - data), (3, 2)).T, 0.0)
    ),
    lambda xp, w, data: xp.sum(((w - data) ** 2)[~xp.isnan(data)]),
    lambda xp, w, data: 3 * pt.average((w - data) ** 2, skipna=True),
    lambda xp, w, data: xp.sum(xp.where(xp.isnan(data), 0.0, pt.nn.relu((w - data) ** 2))),
    by_assignment,
]


@pytest.mark.parametrize("f", MASKED)
@pytest.mark.parametrize("context", [contextlib.nullcontext, pt.transforms.forced])
def test_what_a_mask_drops_adds_nothing_to_a_derivative(f, context, target):
    if target.name == "dask" and f is MASKED[2]:
        pytest.skip("a boolean index gives unknown sizes")
    w, data = target.array(np.asarray(2, "f")), target.array(DATA.astype("f"))

    def loss(w, data):
        return f(pt.array_namespace(w, data), w, data)

    for transform in (lambda g: g, pt.fuse):
        with context():
            assert_allclose(target.numpy(transform(pt.grad(loss))(w, data)), -6, rtol=1e-5)
            assert_allclose(target.numpy(transform(pt.grad(pt.grad(loss)))(w, data)), 6, rtol=1e-5)


def test_a_cotangent_that_is_zero_by_chance_is_not_a_mask():
    assert pt.grad(pt.grad(lambda x: np.where(x > -1, np.sin(x), 0.0) ** 2))(0.0) == 2
    with np.errstate(all="ignore"):
        assert np.isnan(pt.grad(lambda x: 0 * np.sqrt(x))(-1.0))


@pytest.mark.parametrize("varies", [False, True])
def test_filling_an_array_copies_it_once(varies, monkeypatch):
    copies, backend = [], pt.backends.backend_of(X)
    monkeypatch.setattr(backend, "snapshot", lambda x: copies.append(x.size) or x.copy("K"))

    def f(x):
        table = pt.array_namespace(x).ones((50, 3))
        for i in range(1, 50):
            table[i] = table[i - 1] * (x if varies else 0.5)
            table[i][0] += table[i - 1, 1]
        return (table * x).sum()

    assert_allclose(pt.grad(f)(X / 2), numerically(f, X / 2), rtol=1e-5)
    assert copies.count(150) <= 3


@pytest.mark.parametrize("size", SIZES)
def test_elements_and_rows_of_pending_work(size):
    def f(x):
        y = x * 2
        first, last = y[0, 0], (y[:, 0] > 0).sum() - 1
        y[0, 0], y[1, 1] = y[1, 1], y[0, 0]
        y /= first
        y[last][0] = 9
        return y * first

    x = np.arange(1.0, size * size + 1).reshape(size, size)
    assert_array_equal(pt.fuse(f)(x), f(x))


def test_a_captured_tensor_takes_a_traced_index():
    table, ids = torch.arange(27.0).reshape(3, 3, 3), torch.tensor([[0, 1], [2, 2]])
    assert_array_equal(pt.fuse(lambda ids: table[ids])(ids), table[ids])
    assert pt.grad(lambda w, ids: (w * table[ids]).sum())(torch.ones(()), ids) == table[ids].sum()


def test_a_refilled_buffer_is_read_in_time_when_fused():
    loss = refilling(buffer := np.zeros(300_000))
    for transform in (pt.fuse(pt.value_and_grad(loss)), pt.value_and_grad(pt.fuse(loss))):
        assert transform(buffer * 0)[0] == 3


@dataclasses.dataclass(slots=True)
class State:
    u: np.ndarray
    n: int = 0
    log: list = dataclasses.field(default_factory=list)


@pytest.mark.parametrize("size", SIZES)
def test_a_dataclass_keeps_its_identity_and_its_state(size):
    def step(states, again):
        state = states[0]
        state.u, state.n = state.u * 2, again.n + 1
        state.log.append(again.n)
        return state

    state = State(np.ones((size, size)))
    for _ in range(3):
        assert pt.fuse(step)([state], state) is state
    assert (type(state.u), state.u[0, 0], state.n, state.log) == (np.ndarray, 8, 3, [1, 2, 3])
    assert pt.fuse(lambda other: (setattr(other, "n", 7), state.n)[1])(state) == 7


def test_state_in_a_dataclass_outlasts_a_gradient():
    def loss(w, state):
        y = (w * state.u).sum()
        state.n += 1
        state.u *= 0.5
        return y

    state = State(X.copy())
    assert_array_equal(pt.grad(loss)(X, state), X)
    assert (state.n, state.u.tolist()) == (1, (X / 2).tolist())
