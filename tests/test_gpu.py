"""What only a real GPU can show: streams, graph capture, and that nothing waits for the device."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import portensor as pt
from portensor.backends.gpu import KERNELS

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU"),
    pytest.mark.skipif(not KERNELS, reason="PORTENSOR_GPU_KERNELS is not 1"),
]
VALUES = np.random.default_rng(0).standard_normal((512, 1024), np.float32)


def work(x):
    """Rows, a leading axis in parts, and a broadcast."""
    return pt.nn.gelu(pt.nn.layer_norm(x)) + pt.nn.softmax(x, 0)


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((1 << 18, 3), 1), ((999, 1024), 1), ((5, 100_003), 1), ((40_000, 96), 0), ((2048, 2048), None)],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_large_reductions_both_ways(shape, axis, dtype):
    x, g = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    results = []
    for leaf in (x.cuda().requires_grad_(), x.double().requires_grad_()):
        y = pt.nn.log_softmax(leaf, axis)
        results.append([each.detach().double().cpu() for each in (y, *torch.autograd.grad(y, leaf, g.to(y)))])
    for actual, expected in zip(*results, strict=True):
        assert_allclose(actual, expected, atol=8 * torch.finfo(dtype).eps * expected.abs().max().item())


@pytest.mark.filterwarnings("ignore:Synchronization debug mode is a prototype")
def test_torch_never_waits():
    x = torch.from_numpy(VALUES).cuda().requires_grad_()
    assert "kernel:" in pt.explain(work, x.detach())
    torch.cuda.set_sync_debug_mode("error")
    try:
        work(x).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_allclose(x.grad.cpu(), pt.grad(lambda x: work(x).sum())(VALUES), atol=1e-4)


def test_torch_keeps_the_order_of_its_stream():
    x, source = torch.zeros(VALUES.shape, device="cuda"), torch.from_numpy(VALUES).cuda()
    work(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(1 << 28)
        result = work(x.copy_(source)).cpu()
    assert_allclose(result, work(VALUES), atol=1e-5)


def test_torch_captures_a_graph():
    x, graph = torch.zeros(VALUES.shape, device="cuda"), torch.cuda.CUDAGraph()
    work(x)
    with torch.cuda.graph(graph):
        result = work(x)
    x.copy_(torch.from_numpy(VALUES))
    graph.replay()
    assert_allclose(result.cpu(), work(VALUES), atol=1e-5)


def test_cupy_captures_a_graph(cupy):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.zeros(VALUES.shape, "float32")
        work(x)  # which also fills the pool of this stream
        stream.begin_capture()
        result = work(x)
        graph = stream.end_capture()
        x.set(VALUES)
        graph.launch(stream)
        assert_allclose(result.get(), work(VALUES), atol=1e-5)


def test_dask_with_cupy_chunks(cupy):
    lazy = pytest.importorskip("dask.array").from_array(cupy.asarray(VALUES), (200, -1), asarray=False)
    result = pt.compute(work(lazy))
    assert isinstance(result, cupy.ndarray)
    assert_allclose(result.get(), work(VALUES), atol=1e-5)


@pytest.mark.parametrize(("own", "other"), [("torch", "cupy"), ("cupy", "torch")])
def test_one_library_does_not_need_the_other(own, other):
    pytest.importorskip(own)
    make = "torch.ones(9999, device='cuda')" if own == "torch" else "cupy.ones(9999)"
    script = f"import sys, {own}, portensor as pt; print(pt.explain(pt.nn.softmax, {make}))"
    script += f"; assert '{other}' not in sys.modules"
    assert "block(s)" in subprocess.check_output([sys.executable, "-c", script], text=True)
