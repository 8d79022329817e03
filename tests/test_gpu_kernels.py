"""The GPU's kernels without a GPU: emulated, assembled, and launched through a stand-in for the driver."""

import ctypes
import re
import runpy
import shutil
import subprocess
import threading
from array import array
from pathlib import Path
from types import SimpleNamespace

import dask.array as da
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from random_graphs import Program

import portensor as pt
from benchmarks import gpu as benchmark
from portensor.backends.numpy import BACKEND as NUMPY
from portensor.backends.torch import BACKEND as TORCH
from portensor.compiler import tiling
from portensor.targets.cuda import driver, kernel, launch
from portensor.targets.cuda.ptx import ptx_of
from portensor.targets.cuda.target import GpuTarget
from portensor.transforms import forced
from portensor_conformance import SPECS, emulation

pytestmark = pytest.mark.skipif(not emulation.AVAILABLE, reason="the emulator needs Linux")
PTXAS = shutil.which("ptxas")


@pytest.fixture
def gpu():
    with emulation.emulated_gpu(TORCH) as gpu, forced():
        gpu.launched.clear()
        yield gpu


@pytest.fixture
def like_cupy(monkeypatch):
    """NumPy's arrays, which have CuPy's strides and dtypes, under ``fuse`` and as Dask's chunks."""
    monkeypatch.setattr(NUMPY, "executor", lambda arrays: "gpu")
    with emulation.emulated_gpu(NUMPY) as gpu, forced(), np.errstate(all="ignore"):
        gpu.launched.clear()
        yield gpu


def assemble(specs, folder):
    """Assemble kernels as one module, if that can be done here, and check that none spills."""
    assert specs
    if PTXAS is None:
        return
    header, bodies = ptx_of(next(iter(specs))).partition(".address_size 64")[0] + ".address_size 64\n", []
    for number, spec in enumerate(specs):
        body = ptx_of(spec).partition(".address_size 64")[2]
        assert f".maxntid {spec.mapping.threads}" in body
        bodies.append(
            re.sub(
                r"(?<![.\w])(kernel|shared|reduce_angle|two_over_pi)(?=\b|_param)", rf"\g<1>{number}", body
            )
        )
    (folder / "kernels.ptx").write_text(header + "".join(bodies))
    for card in ("sm_80", "sm_90"):
        command = [PTXAS, "-v", f"-arch={card}", "kernels.ptx", "-o", "kernels.cubin"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        frames = re.findall(r"\d+ bytes stack frame.*", done.stderr)
        assert len(frames) >= len(specs)
        assert set(frames) == {"0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"}


def with_gradients(function):
    def run(*arrays):
        result, pull = pt.vjp(function, *arrays)
        return result, *pull(normal(*result.shape, dtype=torch.bfloat16).flip(-1).to(result.dtype))

    return run


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)


@pytest.mark.parametrize("names", np.array_split(sorted(SPECS), 8), ids=lambda names: names[0])
def test_every_specs_kernels_run_and_assemble(names, gpu, tmp_path):
    for name in names:
        spec = SPECS[name]
        tensors = [torch.from_numpy(x.copy()) for x in spec.example.arrays()]
        with pt.plain():
            expected = spec.example.on(spec.op, tensors)
        torch.testing.assert_close(spec.example.on(spec.op, tensors), expected, equal_nan=True, msg=name)
    assemble(gpu.launched, tmp_path)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_elementary_functions_run_and_assemble(dtype, like_cupy, tmp_path):
    a, b = (np.random.default_rng(0).standard_normal((2, 300)) * np.repeat([1, 9, 1e30], 100)).astype(dtype)
    unary = "sin cos tan asin acos atan sinh cosh asinh acosh atanh log10"
    for name in f"{unary} pow atan2 hypot logaddexp nextafter floor_divide".split():
        function = getattr(np, name)
        actual = pt.fuse(lambda *arrays, function=function: function(*arrays))(*(a, b)[: function.nin])
        tolerance = 8 * np.finfo(dtype).eps
        assert_allclose(actual, function(*(a, b)[: function.nin]), tolerance, tolerance, err_msg=name)
    assemble(like_cupy.launched, tmp_path)


REDUCTIONS = [
    ((700, 3), 1),
    ((130, 40), 1),
    ((9, 1024), 1),
    ((3, 1001), 1),
    ((3, 6000), 1),
    ((2, 20001), 1),
    ((5, 300), 0),
    ((100, 70), 0),
    ((700, 48), 0),
    ((3000, 3), 0),
    ((6, 50, 20), 1),
    ((40, 5, 60), (0, 2)),
    ((400, 3, 7, 7), (0, 2, 3)),
    ((300, 120), None),
]


@pytest.mark.parametrize(("shape", "axis"), REDUCTIONS, ids=str)
def test_reductions_both_ways(shape, axis, gpu, tmp_path):
    def function(x, weight):
        return pt.nn.softmax(x * weight, axis) + pt.logsumexp(x, axis, keepdims=True)

    run, arrays = with_gradients(function), (normal(*shape), normal(shape[-1]))
    with pt.plain():
        expected = run(*[x.double() for x in arrays])
    for actual, wanted in zip(run(*arrays), expected, strict=True):
        assert_allclose(actual, wanted, rtol=1e-4, atol=1e-5 * wanted.abs().max().item())
    assemble(gpu.launched, tmp_path)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("width", [1024, 4096])
def test_layer_norm_and_gelu_in_each_dtype(dtype, width, gpu, tmp_path):
    run = with_gradients(lambda x, w, b: pt.nn.gelu(pt.nn.layer_norm(x, w, b)))
    arrays = [normal(*shape, dtype=dtype) for shape in [(3, width), (width,), (width,)]]
    with pt.plain():
        expected = run(*[x.double() for x in arrays])
    for actual, wanted in zip(run(*arrays), expected, strict=True):
        assert actual.dtype == dtype
        assert_allclose(actual.double(), wanted, atol=16 * torch.finfo(dtype).eps * wanted.abs().max().item())
    assemble(gpu.launched, tmp_path)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_halves_accumulate_in_float32(dtype, gpu):
    assert pt.average(torch.ones(70_000, dtype=dtype)).item() == 1


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int64, torch.bool], ids=str)
def test_exact_reductions(dtype, gpu, tmp_path):
    def function(x):
        xp = pt.array_namespace(x)
        return xp.max(x, axis=1), xp.min(x, axis=0), xp.sum(x), xp.any(x != 0, axis=1)

    x = (normal(70, 2000) * 30).to(torch.int64).to(dtype)
    torch.testing.assert_close(pt.fuse(function)(x), function(x))
    assemble(gpu.launched, tmp_path)


def test_a_row_is_read_once_in_vectors(gpu):
    pt.nn.softmax(normal(8, 1024))
    (spec,) = gpu.launched
    text = ptx_of(spec)
    assert (
        len(re.findall(r"ld\.global", text))
        == len(re.findall(r"ld\.global\S*\.v[24]", text))
        == spec.mapping.spots
    )
    assert len(re.findall(r"st\.global\S*\.v[24]", text)) == spec.mapping.spots


def test_a_users_arithmetic_is_not_contracted(gpu):
    pt.fuse(lambda a, b: a * b + a)(normal(64), normal(64))
    (text,) = map(ptx_of, gpu.launched)
    assert "fma" not in text
    assert "mul.rn.f32" in text  # which the assembler may not merge either


def test_new_sizes_and_scalars_compile_nothing(gpu):
    for rows, alpha in ((16, 2.0), (900, 0.25)):
        pt.multiply_dim(x := normal(rows, 128), normal(128), 1, c=x, alpha=alpha)
    assert len(gpu.launched) == 1


def test_results_do_not_depend_on_alignment(gpu):
    shifted = normal(1 + 5 * 512)[1:].reshape(5, 512)
    assert_array_equal(pt.nn.softmax(shifted), pt.nn.softmax(shifted.clone()))
    assert len(gpu.launched) == 2


def test_out_may_be_an_operand(gpu):
    x, b = normal(37, 52), normal(52)
    expected = x * b + x
    assert pt.multiply_dim(x, b, 1, c=x, out=x) is x
    assert_array_equal(x, expected)


def test_indices_of_64_bits(gpu, monkeypatch, tmp_path):
    monkeypatch.setattr(launch, "NARROW_LIMIT", 0)
    x = normal(7, 13, 333).permute(2, 0, 1)[::2]
    for axis in (0, 1):
        assert_allclose(pt.nn.softmax(x, axis), torch.softmax(x, axis), rtol=1e-5)
    assert {spec.counter for spec in gpu.launched} == {"int64"}
    assemble(gpu.launched, tmp_path)


@pytest.mark.parametrize("size", [1, 2, 3, 7, 1024, 1025, 50257, 2**30 + 1, 2**31 - 1])
def test_division_by_multiplying(size):
    _, multiplier, shift = launch._division(size)
    for number in {0, size - 1, size, (2**31 - 1) // size * size - 1, 2**31 - 1}:
        assert (number * multiplier % 2**64) >> shift == number // size


@pytest.mark.parametrize("seed", range(60))
def test_random_programs_give_the_same_bits(seed, like_cupy):
    program = Program(seed, exact=True)
    for actual, expected in zip(pt.fuse(program)(*program.inputs), program(*program.inputs), strict=True):
        assert_array_equal(actual, expected, strict=True)


def test_dask_runs_kernels_on_its_chunks(like_cupy):
    x = normal(60, 40)
    assert_allclose(pt.nn.softmax(da.from_array(x.numpy(), (25, 40)), 0).compute(), x.softmax(0), rtol=1e-5)
    assert like_cupy.launched


def test_attention_runs_in_tiles(gpu, monkeypatch):
    monkeypatch.setattr(GpuTarget, "tile_bytes", 2048)
    monkeypatch.setattr(tiling, "REUSE", 1)
    arrays = [normal(2, length, 4) for length in (43, 47, 47)]
    run = with_gradients(pt.nn.scaled_dot_product_attention)
    assert "in tiles" in pt.explain(run, *arrays)
    with pt.plain():
        expected = run(*arrays)
    torch.testing.assert_close(run(*arrays), expected)


@pytest.mark.parametrize(
    ("old", "new"),
    [("call void @llvm.nvvm.barrier0()", ""), ("icmp slt", "icmp sle"), ("align 16", "align 4096")],
    ids=["no barrier", "one too many", "misaligned"],
)
def test_the_emulator_catches_faults(old, new, gpu, monkeypatch):
    monkeypatch.setattr(emulation, "kernel_text", lambda spec: kernel.kernel_text(spec).replace(old, new))
    monkeypatch.setattr(emulation, "_compiled", emulation._compiled.__wrapped__)
    x = normal(3, 1024)
    with pytest.raises(AssertionError):
        assert_allclose(pt.nn.softmax(x), torch.softmax(x, 1), rtol=1e-5)


def test_work_on_another_device_selects_it(gpu, monkeypatch):
    state, seen = SimpleNamespace(current=0), []

    class Using:
        def __init__(self, device):
            self.device = device

        def __enter__(self):
            state.current = self.device

        def __exit__(self, *error):
            state.current = 0

    for name, function in {
        "device_of": lambda x: 3,
        "current": lambda: state.current,
        "using": Using,
    }.items():
        monkeypatch.setattr(gpu, name, function)
    monkeypatch.setattr(gpu, "stream", lambda device: seen.append(device) or 0)
    pt.nn.gelu(normal(10))
    assert (seen, state.current) == ([3], 0)


class FakeCuda:
    """The driver's functions as C callbacks, so that every argument crosses ctypes as it would."""

    def __init__(self):
        self.local, self.launches, self.status = threading.local(), [], 0
        self.message = ctypes.create_string_buffer(b"out of resources")
        for name, parameters in driver.SIGNATURES.items():
            setattr(self, name, ctypes.CFUNCTYPE(ctypes.c_int, *parameters)(getattr(self, name)))

    def cuInit(self, flags):
        return 0

    def cuGetErrorString(self, status, message):
        ctypes.cast(message, ctypes.POINTER(ctypes.c_void_p))[0] = ctypes.addressof(self.message)
        return 0

    def cuDeviceGet(self, device, number):
        device[0] = number + 10
        return 0

    def cuDevicePrimaryCtxRetain(self, context, device):
        context[0] = device << 40
        return 0

    def cuCtxGetCurrent(self, context):
        context[0] = getattr(self.local, "context", None)
        return 0

    def cuCtxSetCurrent(self, context):
        self.local.context = context
        return 0

    def cuModuleLoadData(self, module, text):
        module[0] = self.local.context + 1
        return int(b".entry kernel(" not in text)

    def cuModuleGetFunction(self, function, module, name):
        function[0] = module + 1
        return int(name != b"kernel")

    def cuLaunchKernel(self, function, *rest):
        *sizes, stream, parameters, extra = rest
        first, buffer, second, size, end = (ctypes.c_uint64 * 5).from_address(extra)
        words = array("q", ctypes.string_at(buffer, ctypes.c_size_t.from_address(size).value))
        self.launches.append(
            (self.local.context, function, sizes, stream, parameters, (first, second, end), words)
        )
        return self.status


def test_the_driver_launches_in_the_devices_context_on_any_thread(gpu):
    pt.nn.gelu(normal(10))
    (spec,), cuda, words = gpu.launched, FakeCuda(), array("q", [1 << 45, -3, 7])
    opened = driver.Driver(cuda)
    loaded = opened.load(spec, 1)
    assert opened.load(spec, 1) is loaded
    thread = threading.Thread(target=opened.launch, args=(loaded, 9, words, 5 << 40))
    thread.start()
    thread.join()
    assert cuda.launches == [
        (11 << 40, (11 << 40) + 2, [9, 1, 1, 256, 1, 1, 0], 5 << 40, None, (1, 2, 0), words)
    ]
    cuda.status = 701
    with pytest.raises(RuntimeError, match=r"CUDA error 701 .* out of resources"):
        opened.launch(loaded, 9, words, 0)


def test_the_drivers_functions_are_as_its_header_has_them():
    headers = sorted(Path("/usr/local").glob("cuda*/include/cuda.h"))
    if not headers:
        pytest.skip("the CUDA toolkit is not installed")
    text = headers[-1].read_text()
    for name, parameters in driver.SIGNATURES.items():
        assert not re.search(rf"#define {name}\s+{name}_v\d", text)
        declared = re.search(rf"CUresult CUDAAPI {name}\((.*?)\);", text, re.DOTALL)[1].split(",")
        by_value = [bool(re.match(r"\s*(unsigned int|int|CUresult|CUdevice) \w", each)) for each in declared]
        assert by_value == [kind in (ctypes.c_int, ctypes.c_uint) for kind in parameters]
    for name, value in {
        "END": driver._END,
        "BUFFER_POINTER": driver._BUFFER,
        "BUFFER_SIZE": driver._BUFFER_SIZE,
    }.items():
        assert int(re.search(rf"#define CU_LAUNCH_PARAM_{name}_AS_INT\s+(\w+)", text)[1], 16) == value


def test_the_benchmark_runs_on_the_emulated_gpu(gpu):
    def seconds(run):
        run()
        return 1.0

    device = benchmark.Device(torch.from_numpy, np.asarray, seconds, lambda function: function)
    figures = benchmark.measure(device, (8, 64), rounds=1)
    assert figures["softmax"]["% of a copy's bandwidth"] == 100
    assert figures["outer"]["% of a copy's bandwidth"] == pytest.approx(100 * (512 + 72) / 1024)
    assert figures["geometric mean"]["x CuPy by hand"] == 1


def test_a_stage_of_the_gpu_command_passes_only_if_it_ends_well():
    stage = runpy.run_path(str(Path(__file__).parent.parent / "tools/check_gpu.py"))["stage"]
    forced_on = "from portensor.backends.gpu import KERNELS; assert KERNELS"
    assert stage(["-c", forced_on], 120)["outcome"] == "passed"
    assert stage(["-c", "raise SystemExit(1)"], 120)["outcome"] == "failed"
    assert stage(["-c", "import time; time.sleep(600)"], 0.1)["outcome"] == "out of time"


def test_many_reductions_share_the_memory_that_a_block_may_have(gpu):
    def moments(x):
        return sum((x * (x + i)).sum(0) for i in range(14)) * x

    x = normal(64, 64)
    assert_allclose(pt.fuse(moments)(x), moments(x.double()), rtol=1e-5)
    sizes = [int(size) for spec in gpu.launched for size in re.findall(r"shared\[(\d+)\]", ptx_of(spec))]
    assert 32 << 10 < max(sizes) <= 48 << 10


def test_a_kernel_may_have_over_4_kib_of_parameters(gpu, tmp_path):
    arrays = [normal(*[1 + (number >> bit & 1) for bit in range(7)]) for number in range(127, 27, -1)]
    assert_array_equal(pt.fuse(lambda x: sum(x[1:], x[0]))(arrays), sum(arrays[1:], arrays[0]))
    (spec,) = gpu.launched
    assert ptx_of(spec).count(".param .") > 544
    assemble([spec], tmp_path)


def test_a_reshape_that_cupy_cannot_make_a_view(like_cupy, monkeypatch):
    def reshape(x, shape, copy=None):
        try:
            return np.reshape(x, shape, copy=copy)
        except ValueError:
            raise AttributeError("incompatible shape") from None

    monkeypatch.setattr(NUMPY.xp, "reshape", reshape)
    x = np.arange(12.0).reshape(3, 4)
    assert_array_equal(pt.fuse(lambda x: (x + 1).T.reshape(2, 6) * 2)(x), (x + 1).T.reshape(2, 6) * 2)
