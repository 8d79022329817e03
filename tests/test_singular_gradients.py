"""Gradients where a formula divides by 0: finite where one exists, and not finite where none does."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from optional import optional

import portensor as pt

jax, torch = optional("jax"), optional("torch")


def total(x):
    return pt.array_namespace(x).sum(x)


def torch_grad(function):
    def gradient(x):
        x = x if x.requires_grad else x.requires_grad_()
        return torch.autograd.grad(function(x) + (x**3).sum() * 0, x, create_graph=True)[0]

    return gradient


#: A transform like pt.grad, and a way to make its arrays.
ENGINES = {
    "numpy": (pt.grad, lambda x: np.asarray(x, "float32")),
    "torch": (torch_grad, lambda x: torch.tensor(x, dtype=torch.float32)),
    "jax": (lambda f: jax.grad(f), lambda x: jax.numpy.asarray(x, "float32")),
}


def check_slopes(engine, function, x, first, second):
    """Compare the gradient, and the gradient of its sum."""
    grad, array = ENGINES[engine]
    assert_allclose(pt.to_numpy(grad(function)(array(x))), first, rtol=1e-4, atol=1e-5)
    assert_allclose(
        pt.to_numpy(grad(lambda x: total(grad(function)(x)))(array(x))), second, rtol=1e-4, atol=1e-4
    )


def after_steps(optimizer, count):
    """Return the loss w[1]**2 after some steps. The gradient and the state of w[0] stay 0."""

    def loss(w):
        xp = pt.array_namespace(w)
        mask, state = xp.astype(xp.iota(w, 2), w.dtype), optimizer.init(w)
        for _ in range(count):
            w, state = optimizer.update(w * mask * 2, state, w)
        return total(w * w * mask)

    return loss


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("optimizer", "count", "first", "second"),
    [
        (pt.optim.adam(0.1), 1, 1.8, 2),
        (pt.optim.adam(0.1, eps=0), 1, 1.8, 2),
        (pt.optim.adam(0.1, eps=1e-30), 1, 1.8, 2),
        (pt.optim.adamw(0.1, 0, 0, weight_decay=0), 2, 1.6, 2),
        (pt.optim.sgd(0.25, 0.5, nesterov=True), 1, 0.125, 0.125),
    ],
)
def test_a_parameter_with_no_gradient_spoils_no_other(engine, optimizer, count, first, second):
    check_slopes(engine, after_steps(optimizer, count), [1, 1], [0, first], [0, second])


def test_adam_with_a_zero_gradient_on_every_backend(target):
    with target.calling():
        found = pt.grad(after_steps(pt.optim.adam(0.1), 1))(target.array(np.ones(2, "float32")))
    assert_allclose(target.numpy(found), [0, 1.8], rtol=1e-5)


@pytest.mark.parametrize("engine", ENGINES)
def test_near_zero_adams_step_is_the_gradient_over_eps(engine):
    optimizer, (grad, array) = pt.optim.adam(0.5, eps=0.125), ENGINES[engine]
    w = array([1, 1])
    found = grad(lambda g: total(optimizer.update(g, optimizer.init(w), w)[0]))(array([0, 1e-30]))
    assert_allclose(pt.to_numpy(found), [-4, -4], rtol=1e-5)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("bound", "slope"), [(1, 1), (0, 0), (1e300, 1), (math.inf, 1)])
def test_clipping_at_zero(engine, bound, slope):
    def loss(g):
        clipped, norm = pt.optim.clip_by_global_norm([g, g[:0]], bound)
        return total(clipped[0] * (clipped[0] + 1)) + norm

    check_slopes(engine, loss, [0, 0], [slope] * 2, [2 * slope] * 2)


@pytest.mark.parametrize("engine", ENGINES)
def test_schedules_at_step_zero(engine):
    check_slopes(engine, pt.optim.inverse_sqrt_schedule(1, 4), 0, 0.25, 0)
    check_slopes(engine, pt.optim.cosine_schedule(1, 10, warmup_steps=4), 0, 0.25, 0)


def test_a_count_of_steps_that_is_an_integer_array(target):
    optimizer = pt.optim.adam(pt.optim.inverse_sqrt_schedule(0.1, 4))
    w = target.array(np.ones(1, "float32"))
    new, _ = optimizer.update(w, optimizer.init(w) | {"step": target.array(np.asarray(0, "int32"))}, w)
    assert_allclose(target.numpy(new), [0.975], rtol=1e-5)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("name", "first", "second"),
    [("mse_loss", 1, 2), ("huber_loss", 0.5, 1), ("binary_cross_entropy_with_logits", 0, 0)],
)
def test_a_weight_of_zero_cancels_an_infinity_backwards_too(engine, name, first, second):
    array = ENGINES[engine][1]

    def loss(target):
        return getattr(pt.nn, name)(array([math.inf, 0]), target, weight=array([0, 1]), reduction="sum")

    check_slopes(engine, loss, [0.5, 0.5], [0, first], [0, second])


# Factorisations


def diagonal(values, rows=None, columns=None, dtype="float64"):
    x = np.zeros((rows or len(values), columns or len(values)), dtype)
    x[range(len(values)), range(len(values))] = values
    return x


def linalg(x):
    return pt.array_namespace(x).linalg


def weighed(x):
    """Reduce with weights that have no symmetry."""
    xp = pt.array_namespace(x)
    weights = xp.cos(xp.astype(xp.iota(x, math.prod(x.shape)), x.dtype) * 1.7 + 1)
    return xp.real(xp.sum(xp.reshape(x, (-1,)) * weights))


def leading_pair(a, full=False):
    u, s, vh = linalg(a).svd(a, full_matrices=full)
    return weighed(u[..., :, :1] * vh[..., :1, :]) + total(s * s)


def hermitian(a):
    xp = pt.array_namespace(a)
    return a + xp.conj(xp.matrix_transpose(a))


def projector(column):
    xp = pt.array_namespace(column)
    return weighed(column * xp.conj(xp.matrix_transpose(column)))


def top_eigenvector(a):
    values, vectors = linalg(a).eigh(hermitian(a))
    return projector(vectors[..., -1:]) + total(values)


def largest_of_eig(a):
    values, vectors = linalg(a).eig(a)
    place = int(np.argmax(abs(pt.to_numpy(pt.stop_gradient(values)))))
    return projector(vectors[:, place : place + 1])


def first_column(a, mode="reduced"):
    q, r = linalg(a).qr(a, mode=mode)
    return weighed(q[..., :, :1] * r[..., :1, :])


def differences(function, x, step=1e-5):
    found = np.zeros_like(x)
    for place in np.ndindex(x.shape):
        for unit in (1, 1j) if np.iscomplexobj(x) else (1,):
            move = np.zeros_like(x)
            move[place] = unit * step
            found[place] += np.conj(unit) * (function(x + move) - function(x - move)) / (2 * step)
    return found


UNUSED = [
    (leading_pair, diagonal([3, 0], rows=3)),
    (leading_pair, diagonal([3, 0, 0], columns=4)),
    (leading_pair, diagonal([3, 1, 1])),
    (leading_pair, np.stack([diagonal([3, 0, 0], rows=4), diagonal([3, 2, 1], rows=4)])),
    (lambda a: leading_pair(a, full=True), diagonal([3, 0], rows=4)),
    (top_eigenvector, np.stack([diagonal([0, 0, 3]), diagonal([1, 1, 3])])),
    (largest_of_eig, diagonal([1, 3, 1])),
    (first_column, diagonal([3, 0, 0], rows=4) + np.eye(4, 3, 1) * [[1], [0], [0], [0]]),
    (first_column, diagonal([3, 0], columns=3)),
    (lambda a: first_column(a, "complete"), diagonal([3, 0], rows=3)),
]


@pytest.mark.parametrize("unit", [1, 0.6 + 0.8j], ids=["real", "complex"])
@pytest.mark.parametrize(("loss", "x"), UNUSED)
def test_vectors_that_are_not_used(loss, x, unit):
    assert_allclose(pt.grad(loss)(x * unit), differences(loss, x * unit), atol=1e-7)


@pytest.mark.parametrize(("loss", "x"), [UNUSED[0], UNUSED[5], UNUSED[8]])
def test_vectors_that_are_not_used_on_every_backend(loss, x, target):
    array = target.array(x.astype("float32"))
    if not hasattr(pt.array_namespace(array), "linalg"):
        pytest.skip("it has no linalg")
    with target.calling():
        assert_allclose(target.numpy(pt.grad(loss)(array)), differences(loss, x), atol=1e-5)


def test_a_real_square_matrix_may_lose_one_rank():
    def factors(a):
        return sum(map(weighed, linalg(a).qr(a)))

    x, along = np.asarray([[3.0, 0], [4, 0]]), np.asarray([[1.0, 2], [3, 4]])
    assert_allclose(pt.grad(factors)(x), differences(factors, x), atol=1e-7)
    assert_allclose(pt.hvp(lambda a: total(linalg(a).svdvals(a) ** 2), x, along), 2 * along)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_singular_values_whose_squares_do_not_fit(scale):
    def loss(a):
        u, _, vh = linalg(a).svd(a)
        return weighed(u[:, :1] * vh[:1, :])

    x = np.asarray([[3.0, 1], [0, 1]])
    assert_allclose(pt.grad(loss)((x * scale).astype("float32")) * scale, differences(loss, x), atol=1e-5)


def rebuilt(a):
    u, s, vh = linalg(a).svd(a, full_matrices=False)
    return weighed((u * s) @ vh)


@pytest.mark.parametrize(
    ("loss", "x"),
    [
        (lambda a: linalg(a).eigh(a)[1][0, 0], np.eye(2)),  # Its numerator is 0 too.
        (lambda a: linalg(a).svd(a)[0][0, 0], np.eye(2)),
        (lambda a: linalg(a).svd(a, full_matrices=False)[0][1, 1], diagonal([3, 0], rows=3)),
        (lambda a: linalg(a).qr(a)[0][2, 2], diagonal([3, 0, 1], rows=4)),
        (rebuilt, diagonal([3, 0], rows=3)),  # The cotangents of the last vectors are 0, yet they count.
    ],
)
def test_vectors_that_have_no_derivative_give_no_number(loss, x):
    with np.errstate(all="ignore"):
        assert not np.isfinite(pt.grad(loss)(x)).all()


@pytest.mark.parametrize(
    ("values", "x"),
    [
        (lambda a: linalg(a).svdvals(a), diagonal([3, 0, 0], rows=4)),
        (lambda a: linalg(a).eigvalsh(hermitian(a))[::-1], diagonal([3, 0, 0])),
    ],
)
def test_second_derivatives_of_values(values, x):
    def largest(a):
        return values(a)[0] ** 2

    along, step = np.cos(np.arange(x.size)).reshape(x.shape), 1e-5
    wanted = (pt.grad(largest)(x + step * along) - pt.grad(largest)(x - step * along)) / (2 * step)
    assert_allclose(pt.hvp(largest, x, along), wanted, atol=1e-6)
    # These values are used, though their cotangents are 0. The rule cannot find this Hessian, and says so.
    with np.errstate(all="ignore"):
        found = pt.hvp(lambda a: total(values(a) ** 2), x, np.eye(*x.shape, -1) * np.arange(3))
    assert not np.isfinite(found).all()
