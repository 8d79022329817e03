"""Kernels on torch tensors, and the cases in which raw memory is not the whole story."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from examples_on import results_and_gradients
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import portensor as pt
from portensor.backends.torch import integer_products
from portensor_conformance import SPECS

close = torch.testing.assert_close


@pytest.fixture
def x():
    return torch.randn(600, 500, generator=torch.Generator().manual_seed(0))


def test_large_tensors_take_the_kernels(x):
    assert pt.explain(pt.nn.softmax, x.T).startswith("1 kernel")
    with torch.no_grad():
        assert pt.explain(pt.nn.softmax, torch.nn.Parameter(x)).startswith("1 kernel")
    with torch.inference_mode():
        close(pt.add_dim(x, x[0], 1, out=torch.empty_like(x)), x + x[0])


@pytest.mark.parametrize("name", SPECS)
def test_meta_tensors_stay_on_their_device(name):
    call = SPECS[name].example
    result = call.on(SPECS[name].op, [torch.tensor(x, device="meta") for x in call.arrays()])
    assert all(each.is_meta for each in (result if isinstance(result, tuple) else [result]))


def test_mixed_devices_are_refused(x):
    with pytest.raises(TypeError, match=r"add_dim: .*different devices, cpu and meta"):
        pt.add_dim(x, x[0].to("meta"), 1)
    with pytest.raises(TypeError, match="different devices"):
        pt.add_dim(x, x[0], 1, out=x.to("meta"))


def test_the_negative_bit_is_kept(x):
    negated = torch.complex(x, x).conj().imag
    assert negated.is_neg()
    close(pt.erf(negated), torch.erf(-x))
    close(pt.add_dim(x, x[0], 1, out=negated).resolve_neg(), x + x[0])


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_forward_mode_keeps_its_tangent(x):
    with forward_ad.dual_level():
        result = pt.multiply_broadcast(forward_ad.make_dual(x, torch.ones_like(x)), x)
        close(forward_ad.unpack_dual(result).tangent, x)


def test_graph_capture_sees_the_op(x):
    close(make_fx(lambda x: pt.nn.softmax(x))(x)(x * 2), torch.softmax(x * 2, -1))


def test_subclasses_come_back(x):
    class Tagged(torch.Tensor):
        pass

    assert type(pt.nn.gelu(x.as_subclass(Tagged))) is Tagged


def test_fuse_keeps_the_gradient_of_a_captured_parameter(x):
    w = torch.ones(500, requires_grad=True)
    pt.fuse(lambda x: pt.multiply_dim(x * 2, w, 1) + x * w)(x).sum().backward()
    close(w.grad, 3 * x.sum(0), rtol=1e-4, atol=1e-4)


def test_writing_out_invalidates_a_backward_pass_that_saved_it(x):
    loss = (torch.ones_like(x, requires_grad=True) * x).sum()
    pt.add_dim(x, x[0].clone(), 1, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_out_is_refused_under_autograd(x):
    out, needy = torch.zeros_like(x), x.clone().requires_grad_()
    for operand, target in [(needy, out), (x, needy)]:
        with pytest.raises(TypeError, match="gradient"):
            pt.add_dim(operand, x[0], 1, out=target)
    assert not out.any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_floats_accumulate_in_float32(x, dtype):
    half = x.to(dtype)
    close(pt.nn.layer_norm(half, axis=0), pt.nn.layer_norm(half.float(), axis=0).to(dtype))
    special = torch.tensor([np.nan, np.inf, -0.0, 1e-40, 3.4e38, 65520, 1 + 2**-8, 1 + 3 * 2**-8]).repeat(
        40_000
    )
    cast = pt.fuse(lambda x: pt.array_namespace(x).astype(x, dtype))
    close(cast(special), special.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_integers_follow_the_default_dtype():
    ints = torch.arange(3)
    assert pt.erf(ints).dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert pt.erf(ints).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_batched_autograd():
    x = torch.randn(3, 4)
    ours, theirs = (
        torch.autograd.functional.jacobian(f, x, vectorize=True)
        for f in (pt.nn.softmax, lambda x: x.softmax(-1))
    )
    torch.testing.assert_close(ours, theirs)


def test_the_very_first_call_may_be_under_torch_compile():
    script = """
import torch, portensor as pt
f = torch.compile(pt.fuse(lambda x: pt.nn.softmax(pt.add_dim(x, x[0], 1))), backend="eager", fullgraph=True)
for rows in (5, 6, 7):
    x = torch.randn(rows, 4)
    torch.testing.assert_close(f(x), torch.softmax(x + x[0], -1))
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("name", SPECS)
def test_autocast_does_not_reach_inside_an_op(name):
    arrays = [
        torch.tensor(x, dtype=torch.float32 if x.dtype.kind == "f" else None)
        for x in SPECS[name].example.arrays()
    ]
    with torch.autocast("cpu"):
        found = results_and_gradients(SPECS[name], arrays)
    close(found, results_and_gradients(SPECS[name], arrays), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("dtype", ["int8", "int64", "uint64"])
@pytest.mark.parametrize(
    ("name", "shapes", "options"),
    [
        ("matmul", [(2, 1, 3, 5), (4, 5, 2)], {}),
        ("matmul", [(5,), (2, 5, 3)], {}),
        ("matmul", [(5,), (5,)], {}),
        ("matmul", [(3, 0), (0, 2)], {}),
        ("tensordot", [(2, 3, 4), (3, 4, 5)], {}),
        ("tensordot", [(2, 3, 4), (4, 2)], {"axes": ((-1, 0), (0, 1))}),
        ("vecdot", [(5, 3), (5, 1)], {"axis": -2}),
    ],
)
def test_integer_products_as_on_a_device_that_lacks_them(monkeypatch, name, shapes, options, dtype):
    monkeypatch.setattr(integer_products, "needed", lambda x: True)
    monkeypatch.setattr(integer_products, "_TERMS", 8)
    monkeypatch.setattr(torch, "matmul", None)
    a, b = (np.random.default_rng(0).integers(0, 2**62, shape).astype(dtype) for shape in shapes)
    found = getattr(pt.array_namespace(torch.ones(1)), name)(torch.tensor(a), torch.tensor(b), **options)
    np.testing.assert_array_equal(found.numpy(), getattr(np, name)(a, b, **options), strict=True)


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "uint64"])
def test_wide_unsigned_integers_are_sorted_as_signed_ones(dtype):
    class NoUnsignedSort(torch.overrides.TorchFunctionMode):  # as on CUDA
        def __torch_function__(self, function, types, args=(), kwargs=None):
            assert "sort" not in function.__name__ or args[0].dtype.is_signed
            return function(*args, **kwargs or {})

    values = np.asarray([5, np.iinfo(dtype).max, 0, np.iinfo(dtype).max // 2 + 1], dtype)
    x = torch.from_numpy(values)
    xp = pt.array_namespace(x)
    with NoUnsignedSort():
        found = [xp.sort(x), xp.argsort(x, descending=True), pt.top_k(x, 2)[1]]
    assert [y.tolist() for y in found] == [sorted(values.tolist()), [1, 3, 0, 2], [1, 3]]


def test_ops_still_work_without_torchs_private_names():
    script = """
import torch, torch.autograd.forward_ad as forward_ad, portensor as pt
del torch._C._has_storage, torch._C._len_torch_dispatch_stack, forward_ad._current_level
torch._C._functorch.is_batchedtensor = lambda: None
x = torch.randn(300, 300)
torch.testing.assert_close(pt.take(pt.nn.softmax(x), [1], axis=0), x.softmax(-1)[1:2])
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_second_derivative_of_a_remainder_is_finite():
    b = torch.ones(2, requires_grad=True)
    y = pt.fmod(torch.full((2, 2), 2.5), b)
    (slope,) = torch.autograd.grad((y * y).sum(), b, create_graph=True)
    assert torch.autograd.grad(slope.sum(), b)[0].tolist() == [16, 16]


def test_the_adapter_may_first_load_inside_a_transform_of_torchs():
    code = "import torch, portensor as pt\n"
    code += "torch.func.grad(lambda x: pt.erf(x).sum())(torch.ones(3)); pt.erf(torch.ones(1 << 20))"
    subprocess.run([sys.executable, "-c", code], check=True)
