"""stop_gradient, custom_vjp and checkpoint; fused backward passes; torch's and JAX's own autograd."""

import jax
import numpy as np
import pytest
import scipy.special
import torch
from numpy.testing import assert_allclose, assert_array_equal
from test_grad import X, numerically, peak, squares

import portensor as pt
from portensor.transforms import forced

WRAPS = [
    pt.grad,
    lambda f: pt.grad(pt.fuse(f)),
    lambda f: pt.fuse(pt.grad(f)),
    lambda f: pt.grad(pt.checkpoint(f)),
]


@pt.custom_vjp
def doubled_gradient(x):
    return x * x


doubled_gradient.defvjp(lambda x: (doubled_gradient(x), x), lambda x, g: (4 * x * g,))


def mixed(x):
    return pt.array_namespace(x).sum(doubled_gradient(x) + x * pt.stop_gradient({"x": x})["x"])


@pytest.mark.parametrize("wrap", WRAPS)
def test_chosen_derivatives_survive_every_transform(wrap, target):
    with forced():
        assert_array_equal(target.numpy(wrap(mixed)(target.array(X.astype("f")))), 5 * X)


def test_the_hosts_autograd_uses_them_too():
    x = torch.tensor(X, requires_grad=True)
    assert_array_equal(torch.autograd.grad(mixed(x), x)[0], 5 * X)
    assert_array_equal(jax.jit(jax.grad(mixed))(X.astype("f")), 5 * X)


def test_a_custom_derivative_may_call_compiled_code():
    f = pt.custom_vjp(scipy.special.j0)
    f.defvjp(lambda x: (scipy.special.j0(x), x), lambda x, g: (-g * scipy.special.j1(x),))
    assert_allclose(pt.grad(lambda x: f(x * x).sum())(X), -2 * X * scipy.special.j1(X * X))
    assert_allclose(pt.jacobian(lambda a: f(a * np.arange(1, 9)))(1.0)[1], -2 * scipy.special.j1(2))
    with pytest.raises(pt.GradientError, match="j0"):
        pt.hvp(lambda x: f(x).sum(), X, X)


def test_a_traceable_custom_derivative_has_one_of_its_own():
    assert pt.grad(pt.grad(doubled_gradient))(3.0) == 4


def test_nested_arguments_and_outputs_and_options():
    f = pt.custom_vjp(lambda mode, p, k=2: {"a": p[0] * k, "b": p[1]}, nondiff_argnums=(0,))
    f.defvjp(
        lambda mode, p, k: (f(mode, p, k), k),
        lambda mode, k, g: ([g["a"] * k * len(mode), g["b"] + 7], None),
    )
    assert_array_equal(pt.grad(lambda p: f("xyz", p, k=5)["a"].sum())([X, X]), [[15] * 3, [7] * 3])


@pytest.mark.parametrize(
    ("rule", "pattern"),
    [
        (None, "call defvjp"),
        ((lambda x: x, None), r"\(output, residuals\)"),
        ((lambda x: (x, None), lambda _, g: g), "tuple of 1"),
        ((lambda x: (x, None), lambda _, g: (g[:2],)), r"shape \(2,\) for an array of \(3,\)"),
    ],
)
def test_a_faulty_custom_derivative_is_named(rule, pattern):
    f = pt.custom_vjp(np.positive)
    if rule:
        f.defvjp(*rule)
    with pytest.raises(pt.GradientError, match=f"positive: .*{pattern}"):
        pt.grad(lambda x: f(x).sum())(X)


def test_a_custom_function_cannot_capture_a_differentiated_value():
    def loss(x):
        f = pt.custom_vjp(lambda y: y * x)
        f.defvjp(lambda y: (y * x, None), lambda _, g: (g,))
        return f(x).sum()

    with pytest.raises(pt.GradientError, match="not an argument"):
        pt.grad(loss)(X)


# Checkpoints


def test_a_checkpoint_replays_the_recording_and_not_the_function():
    rng, masks = np.random.default_rng(0), []

    @pt.checkpoint
    def dropout(x):
        masks.append(rng.random(x.shape) < 0.5)
        return x * masks[-1]

    assert_array_equal(pt.grad(lambda x: dropout(x).sum())(np.ones(50)), *masks)


def test_checkpoints_capture_nest_and_write():
    def loss(x, checkpoint):
        w = np.sin(x)

        def inner(y):
            y *= w
            return np.linalg.qr(y[:, None] + np.eye(3))[1], "text", y > 0

        def outer(y):
            r, _, positive = checkpoint(inner)(y)
            return {"r": pt.nn.softmax(r) * y * w * positive}

        return squares(checkpoint(outer)(x * 2)["r"]) + checkpoint(lambda: w.sum())()

    for transform in (pt.grad, lambda f: lambda x, c: pt.hvp(f, x, X, c)):
        assert_allclose(transform(loss)(X, pt.checkpoint), transform(loss)(X, lambda f: f))
    assert_allclose(
        pt.grad(loss)(X, pt.checkpoint), numerically(lambda x: loss(x, pt.checkpoint), X), rtol=1e-6
    )


def test_checkpoints_lower_the_peak():
    def block(x):
        for _ in range(6):
            x = np.sin(x)
        return x

    def network(x, block):
        for _ in range(6):
            x = block(x)
        return x.sum()

    x = np.ones(1 << 16)
    assert peak(pt.grad(network), x, pt.checkpoint(block)) < peak(pt.grad(network), x, block) / 2


# Fused backward passes


@pytest.mark.parametrize("op", [pt.nn.softmax, pt.nn.layer_norm, pt.nn.gelu, pt.nn.log_softmax])
def test_an_ops_backward_pass_is_one_kernel(op):
    x = np.random.default_rng(0).normal(size=(64, 256)).astype("f")
    pull = pt.vjp(op, x)[1]
    assert pt.explain(lambda: pull(x)).startswith("1 kernel(s), 1 pass(es)")
    t = torch.tensor(x, requires_grad=True)
    y = op(t)
    assert pt.explain(lambda: y.backward(t.detach())).startswith("1 kernel(s), 1 pass(es)")
    assert_array_equal(t.grad, pull(x)[0])


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_torchs_autograd_goes_twice_through_fused_ops(dtype):
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randn(s, dtype=dtype, generator=generator, requires_grad=True) for s in ((2, 3), (3,)))

    def f(a, b):
        y = pt.div_dim(a, b, 1, c=a, alpha=0.5)
        return y if dtype.is_complex else pt.nn.layer_norm(y, b)

    with forced():
        assert torch.autograd.gradcheck(f, (a, b))
        assert torch.autograd.gradgradcheck(f, (a, b))


def test_torch_notices_a_write_to_an_operand_that_a_fused_op_kept():
    x = torch.ones(4, requires_grad=True) * 2
    y = pt.nn.gelu(x)
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()


def test_torchs_autograd_flows_through_grad():
    x = torch.tensor(X, requires_grad=True)
    pt.grad(lambda x: pt.logsumexp(x**3))(x).sum().backward()
    assert_allclose(x.grad, pt.hvp(lambda x: pt.logsumexp(x**3), X, np.ones(3)))
