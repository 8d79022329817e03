"""NumPy's and torch's own spellings mean under the tracers what they mean untraced."""

import dask.array as da
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import portensor as pt

X = np.asarray([[0.3, -1.2, 2.4], [1.7, 0.6, -0.8], [-2.1, 1.1, 0.9]])

# Each line is an expression in x. These also run on Dask, whose own functions take NumPy's calls.
SHARED = """
np.meshgrid(x[0], x[1, :2])
np.meshgrid(x[0], x[1, :2], x[2], indexing="ij")
np.round(x) * x
np.round(x * 1.013, 1) * x
np.around(x * 1.013, decimals=1) * x
x.round() * x
x.mean(dtype=np.float32)
x.mean(0, np.float64, keepdims=True)
np.mean(x.astype(np.float32), axis=1, dtype=float)
x.sum(dtype=np.float32)
np.sum(x, 1, None, None, True)
x.prod(axis=0, dtype="float32")
np.vstack([x, x[0]])
np.vstack((x[0], x[1] ** 2, [1, 2, 3]))
np.vstack([x[0, 0], x[1, 1]])
np.hstack([x, x[:, :1]])
np.hstack([x[0], x[1, 1], x[2]])
np.append(x, x[0])
np.append(x, x[:1], axis=0)
np.amax(x, 0) + np.amin(x)
np.cumsum(x.ravel(), dtype=np.float32)
np.diag(x, 1)
np.diagonal(np.stack([x, x * x]), 1, -2, -1)
np.diff(x, axis=0, prepend=x[2:])
np.roll(x, shift=1, axis=0)
np.repeat(x, repeats=2, axis=1)
np.transpose(x, axes=(1, 0))
np.broadcast_arrays(x[0], x[:, :1])
x.astype(np.float32, copy=False)
"""
NUMPY = """
np.vecdot(x, x[0])
np.vecdot(x + 1j * x.T, x, axis=-2).imag
np.linalg.vecdot(x, x * x, axis=-2)
np.hstack([x[0].astype(np.float32), 1.0])
x.cumsum()
np.clip(x.astype(np.float32), x[0] - 0.5, 2)
np.clip(np.arange(3), x[0, 0], x[2, 1])
np.cumulative_sum(x, axis=1, include_initial=True)
np.cumulative_prod(x[0])
np.unstack(x, axis=1)
np.matrix_transpose(x) + np.linalg.matrix_transpose(x * x)
np.linalg.vector_norm(x, axis=0, ord=3) + np.linalg.matrix_norm(x, ord=2)
np.linalg.matmul(x, x) + np.linalg.outer(x[0], x[1]) + np.linalg.tensordot(x, x, axes=1)
np.linalg.cross(x, x * x, axis=-2) + np.linalg.diagonal(x) + np.linalg.trace(x, offset=1)
np.fft.fftshift(x, axes=0) + np.fft.ifftshift(x * x)
"""
TORCH = """
torch.roll(x, 1)
x.roll(shifts=(1, -1), dims=(0, 1))
torch.diff(x)
x.diff(n=2, dim=0, append=x[:1] ** 2)
torch.tile(x, (2,))
x.tile(2, 1, 2)
x.repeat(2, 1)
x.repeat_interleave(2, dim=1)
torch.tensordot(x, x, 1)
torch.tensordot(x, x * x, dims=([0], [1]))
torch.concatenate([x, x * x], axis=1)
torch.vstack([x, x[0]])
torch.hstack([x[0], x[1, 1]])
torch.prod(x, 1)
x.prod(dim=0, keepdim=True, dtype=torch.float32)
x.sum(axis=0, keepdims=True)
x.sum(dtype=torch.float32)
x.mean(1, dtype=torch.float32)
x.var(0, unbiased=False) + x.std(1, True) + x.var(correction=2)
x.cumsum(1, dtype=torch.float32)
x.to(torch.float32)
x.to(dtype=torch.float32, device="cpu")
x.to("cpu", torch.float32)
x.to(x.device, copy=True)
x.float().to(x) + x.float().type_as(x)
x.float()
x.float().double()
x.half()
x.long() * x
x[0].expand(2, -1)
x[:, :1].expand((2, 3, 4))
x[0].expand_as(x)
x.reshape(-1).view_as(x) * x.flatten().reshape_as(x)
x.expand(2, 3, 3).flatten(1)
x.expand(2, 3, 3).flatten(end_dim=1)
x.squeeze(0)
x.unbind(1)
x.chunk(2, -1)
torch.chunk(x, 5)
x.split(2)
x.split(split_size=2)
x[:0].chunk(3)
x[:0].split(2)
torch.split(x, [1, 2], dim=1)
x.movedim(0, 1)
x.flip(dims=[0])
torch.meshgrid(x[0], x[1, :2], indexing="xy")
torch.meshgrid([x[0], x[1, :2]], indexing="ij")
x.gather(1, torch.tensor([[0, 0], [2, 1], [1, 1]]))
torch.take_along_dim(x, torch.tensor([[0, 0]]), 1)
x.index_select(0, torch.tensor([2, 2, 0]))
x.masked_fill(x.gt(1), 0.5)
x.where(x.le(1), x * x)
x.float().clamp(min=x[0] - 0.5)
x.clamp_min(0) + x.clamp_max(1)
x.norm() + x.norm(1, dim=0) + torch.norm(x, dim=1, keepdim=True) + torch.norm(x, p=3)
torch.linalg.vector_norm(x, 3, dim=0) + torch.linalg.vecdot(x, x * x) + torch.linalg.cross(x, x * x)
x.diagonal(1) * x.diag(-1)
x.inverse() * x.det()
torch.round(x * 1.013, decimals=1) * x
torch.mul(x.float(), x[0, 0])
torch.where(x > 0, x[0, 0], x.float())
torch.where(other=x * x, input=x, condition=x > 0) + (x * 3).where(other=x, condition=x > 1)
torch.chunk(chunks=2, input=x)
torch.relu_(input=x * 1) + (x * 1).fill_(value=2) * torch.add(x2=x, x1=x) * (x * 1).copy_(other=x * x)
torch.cat(dim=1, tensors=[x, x * x])
torch.sub(other=x * x, input=x) + x.pow(exponent=2)
torch.pow(exponent=x, self=2) + (x * 1).div_(other=x + 3)
torch.mm(mat2=x * x, input=x) + x.mv(vec=x[0]) + torch.outer(vec2=x[0], input=x[1]) + x[0].dot(tensor=x[1])
torch.linalg.solve(B=x * x, A=x) + torch.linalg.vecdot(y=x * x, x=x) + torch.linalg.matrix_power(n=2, input=x)
torch.cholesky_solve(input2=x.tril(), input=x * x)
x.permute(dims=(1, 0)) + torch.transpose(dim1=0, dim0=1, input=x) + x.swapaxes(axis1=0, axis0=1)
x.view(size=(1, 3, 3)).movedim(destination=2, source=0).expand(size=(3, 3, 2)).reshape(shape=(2, 9))
x.repeat(repeats=(2, 1)), torch.diagonal(input=x, dim1=1, dim2=0, offset=1), torch.diff(input=x, n=2)
"""


def lines(*texts):
    return [line for text in texts for line in text.strip().splitlines()]


def function(expression):
    """Return the function of ``x`` that gives the results of an expression, as a list."""

    def results(x):
        y = eval(expression, {"np": np, "torch": torch, "x": x})
        return list(y) if isinstance(y, (list, tuple)) else [y]

    return results


def loss(results):
    """Weigh each element differently, so that one out of place shows."""
    total = 0
    for y in results:
        xp = pt.array_namespace(y)
        flat = xp.reshape(xp.astype(y, xp.float64), (-1,))
        total = total + xp.sum(flat * xp.cos(xp.arange(flat.shape[0], dtype=xp.float64)))
    return total


def traced_gradient(f, x):
    """Return the gradient of the loss, having checked the results under both tracers."""
    gradient, under_grad = pt.grad(lambda x: (loss(y := f(x)), y), has_aux=True)(x)
    expected, *traced = pt.to_numpy([f(x), under_grad, pt.fuse(f)(x)])
    for results in traced:
        for found, wanted in zip(results, expected, strict=True):
            assert_allclose(found, wanted, rtol=1e-5, strict=True)
    return pt.to_numpy(gradient)


def numerically(f):
    steps = 1e-3 * np.eye(X.size).reshape(-1, *X.shape)
    return np.reshape([(loss(f(X + step)) - loss(f(X - step))) / 2e-3 for step in steps], X.shape)


@pytest.mark.parametrize("expression", lines(SHARED, NUMPY))
def test_numpy(expression):
    f = function(expression)
    assert_allclose(traced_gradient(f, X), numerically(f), atol=2e-3)


@pytest.mark.parametrize("expression", lines(SHARED))
def test_dask(expression):
    f = function(expression)
    gradient = pt.grad(lambda x: loss(f(x)))
    assert_allclose(gradient(da.from_array(X, chunks=2)).compute(scheduler="sync"), gradient(X), atol=1e-5)


@pytest.mark.parametrize("expression", lines(TORCH))
def test_torch(expression):
    f, x = function(expression), torch.tensor(X, requires_grad=True)
    (expected,) = torch.autograd.grad(loss(f(x)), x)
    assert_allclose(traced_gradient(f, x.detach()), expected, atol=1e-5)


@pytest.mark.parametrize(
    "expression",
    [
        "np.meshgrid(x[0], x[1], sparse=True, copy=False)",
        "np.vstack([x, x], dtype=np.float32, casting='unsafe')",
        "x.gather(0, torch.tensor([[0]]))",
        "torch.norm(x, 'nuc')",
        "torch.add(x, x, alpha=2)",
        "x.to(memory_format=torch.contiguous_format)",
    ],
)
def test_a_form_with_another_meaning_is_refused(expression):
    x = torch.tensor(X) if "torch" in expression else X
    with pytest.raises(pt.GradientError, match="in this form"):
        pt.grad(lambda x: loss(function(expression)(x)))(x)


@pytest.mark.parametrize(
    "expression", ["x.sum()", "torch.prod(x, 0)", "torch.add(x, x[0].long())", "x.where(x > 0, x + 7)"]
)
def test_fuse_keeps_torchs_own_integer_results(expression):
    f, x = function(expression), torch.arange(1 << 20).to(torch.uint8)
    torch.testing.assert_close(pt.fuse(f)(x), f(x))


def test_a_cast_that_changes_nothing_is_the_same_tensor():
    def f(x):
        y = x * 2
        y.to("cpu").double().mul_(3)
        return y.sum()

    assert pt.grad(f)(torch.tensor(X)).unique().tolist() == [6]
