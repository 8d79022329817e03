"""Moving nested arrays between libraries: convert, to_numpy and compute."""

import itertools
import sys
from collections import namedtuple

import array_api_strict as strict
import dask
import dask.array as da
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import portensor as pt

MAKE = {
    "numpy": np.array,
    "torch": torch.tensor,
    "jax": jnp.array,
    "dask": lambda x: da.from_array(np.array(x), chunks=2),
    "strict": lambda x: strict.asarray(x, copy=True),
}
LIKE = {name: make(np.zeros(1, np.float32)) for name, make in MAKE.items()}
X = np.arange(6, dtype=np.float32).reshape(2, 3)
every_library = pytest.mark.parametrize("library", MAKE)


def check(result, library, expected):
    """Compare through each library's own export, not ours."""
    assert type(result) is type(LIKE[library])
    values = np.from_dlpack(result) if library == "strict" else np.asarray(result)
    assert_array_equal(values, expected, strict=True)


def refuse(*args, **kwargs):
    raise AssertionError("a Dask array was computed")


@pytest.mark.parametrize(("source", "library"), list(itertools.product(MAKE, MAKE)))
def test_every_pair_keeps_values_shapes_and_dtypes(source, library):
    typed = [X.astype(dtype) for dtype in "bool int8 uint8 uint16 int32 uint32 complex64".split()]
    for x in (X, X[0, 1, ...], X[:0], X[:, :0], np.float32([np.nan, -np.inf]), *typed):
        check(pt.convert(MAKE[source](x), like=LIKE[library]), library, x)


@every_library
def test_to_numpy(library):
    for x in (X, X[0, 1, ...], X[:0]):
        check(pt.to_numpy(MAKE[library](x)), "numpy", x)


@pytest.mark.parametrize("move", [pt.to_numpy, pt.compute, lambda tree: pt.convert(tree, like=X)])
def test_structure_and_other_leaves_are_kept(move):
    pair, other = namedtuple("Pair", "first second"), object()
    tree = {"z": [da.ones(2), (None, 1.5)], "a": pair(X, "text"), "m": other, "type": np.ndarray}
    result = move(tree)
    assert list(result) == list(tree)
    check(result["z"][0], "numpy", np.ones(2))
    assert result["z"][1] == (None, 1.5)
    assert type(result["a"]) is pair
    assert result["a"].first is X
    assert (result["a"].second, result["m"], result["type"]) == ("text", other, np.ndarray)
    assert isinstance(tree["z"][0], da.Array)


def test_one_tree_may_hold_every_library():
    for result in pt.convert({name: make(X) for name, make in MAKE.items()}, like=LIKE["torch"]).values():
        check(result, "torch", X)


@pytest.mark.parametrize(
    ("source", "library"), list(itertools.product(["numpy", "torch", "strict"], repeat=2))
)
def test_memory_is_shared(source, library):
    x = MAKE[source](X)
    result = pt.convert(x[:, ::2], like=LIKE[library])
    x[1, 2] = -1
    assert float(result[1, 1]) == -1


def test_jax_does_not_see_later_writes():
    x = X.copy()
    result = pt.convert(x, like=LIKE["jax"])
    x[...] = 0
    check(result, "jax", X)


def read_only():
    x = X.copy()
    x.flags.writeable = False
    return x


def field():
    records = np.zeros(3, [("flag", "u1"), ("value", "f4")])
    records["value"] = X[1]
    return records["value"]


AWKWARD = {
    "big-endian": X.astype(">f4"),
    "read-only": read_only(),
    "reversed": X[::-1, ::-1],
    "broadcast": np.broadcast_to(X[0], (2, 3)),
    "Fortran order": np.asfortranarray(X),
    "unaligned field": field(),
    "scalar": np.float32(2),
}


@every_library
@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_numpy_arrays(name, library):
    x = AWKWARD[name]
    check(pt.convert(x, like=LIKE[library]), library, np.asarray(x, np.float32))


def test_big_endian_chunks_and_reversed_strict_arrays_reach_torch():
    check(pt.convert(da.from_array(X.astype(">f4")), like=LIKE["torch"]), "torch", X)
    check(pt.convert(strict.asarray(X)[::-1, :], like=LIKE["torch"]), "torch", X[::-1])


def test_a_memory_map_becomes_a_plain_array(tmp_path):
    np.save(tmp_path / "x.npy", X)
    for library in MAKE:
        check(pt.convert(np.load(tmp_path / "x.npy", mmap_mode="r"), like=LIKE[library]), library, X)


@pytest.mark.parametrize("x", [read_only(), jnp.array(X)])
def test_torch_cannot_write_to_read_only_memory(x):
    pt.convert(x, like=LIKE["torch"]).zero_()
    assert_array_equal(x, X)


@pytest.mark.parametrize("library", ["jax", "numpy", "dask"])
def test_bfloat16_goes_there_and_back(library):
    x = torch.tensor([1.5, -3e38, 2**-100], dtype=torch.bfloat16)
    for each in (x, x[0], x[::2]):
        there = pt.convert(each, like=LIKE[library])
        assert there.dtype == jnp.bfloat16
        assert pt.to_numpy(there).tolist() == each.tolist()
        torch.testing.assert_close(pt.convert(there, like=x), each, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("dtype", "library"),
    [("bfloat16", "strict"), ("float16", "strict")],
)
def test_a_dtype_that_the_library_lacks_is_refused(dtype, library):
    with pytest.raises(TypeError, match=f"convert: .* has no {dtype}; cast"):
        pt.convert(torch.ones(2, dtype=getattr(torch, dtype)), like=LIKE[library])


def test_bfloat16_on_numpy_needs_ml_dtypes(monkeypatch):
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    with pytest.raises(TypeError, match="to_numpy: numpy has no bfloat16 without ml_dtypes; pip install"):
        pt.to_numpy(torch.ones(2, dtype=torch.bfloat16))


@pytest.mark.parametrize("source", ["numpy", "torch", "dask", "strict"])
@pytest.mark.parametrize("dtype", ["float64", "int64", "uint64", "complex128"])
def test_jax_never_narrows(source, dtype):
    x = np.asarray([2**40 + 1], dtype)
    with jax.enable_x64(False), pytest.raises(TypeError, match=f"convert: .*{dtype}.*jax_enable_x64"):
        pt.convert(MAKE[source](x), like=LIKE["jax"])
    with jax.enable_x64(True):
        check(pt.convert(MAKE[source](x), like=LIKE["jax"]), "jax", x)


@pytest.mark.parametrize("library", ["numpy", "jax", "dask", "strict"])
def test_torchs_lazy_signs_and_autograd(library):
    z = torch.tensor([1 + 2j, 3 - 4j])
    check(pt.convert(z.conj(), like=LIKE[library]), library, np.complex64([1 - 2j, 3 + 4j]))
    check(pt.convert(z.conj().imag, like=LIKE[library]), library, np.float32([-2, 4]))
    check(pt.convert(torch.nn.Parameter(torch.tensor(X)), like=LIKE[library]), library, X)
    check(pt.convert(torch.tensor(X, requires_grad=True) * 2, like=LIKE[library]), library, X * 2)


def test_within_a_library_its_own_autograd_goes_on():
    x = torch.ones(2, requires_grad=True)
    assert pt.convert(x, like=LIKE["torch"]) is x
    assert jax.grad(lambda x: pt.convert(x, like=LIKE["jax"]).sum())(jnp.ones(2)).tolist() == [1, 1]


def test_the_device_is_that_of_like():
    elsewhere = strict.zeros(1, device=strict.Device("device1"))
    for make in MAKE.values():
        assert pt.convert(make(X), like=torch.empty(0, device="meta")).is_meta
        assert pt.convert(make(X), like=elsewhere).device == elsewhere.device
    check(pt.to_numpy(pt.convert(X, like=elsewhere)), "numpy", X)


MASKED = np.ma.masked_less(X, 2)


@every_library
@pytest.mark.parametrize("x", [MASKED, da.from_array(MASKED, chunks=1)], ids=["whole", "chunks"])
def test_masked_arrays_are_refused(x, library):
    with pytest.raises(TypeError, match=r"convert: masked arrays .*filled"):
        pt.convert({"x": x}, like=LIKE[library])


def test_masks_are_never_dropped():
    undeclared = da.from_array(X, chunks=1).map_blocks(np.ma.masked_less, 2, meta=X[:0, :0])
    for x in (MASKED, np.ma.masked, undeclared):
        with pytest.raises(TypeError, match="to_numpy: masked arrays"):
            pt.to_numpy(x)
    assert_array_equal(pt.compute(undeclared).mask, MASKED.mask)


def test_bad_arguments_name_their_cause():
    with pytest.raises(TypeError, match="like must be an array, got module"):
        pt.convert(X, like=torch)
    with pytest.raises(TypeError, match="convert: dtype <U1 is not supported"):
        pt.convert(np.asarray(["a"]), like=LIKE["torch"])


@pytest.mark.parametrize("move", [pt.compute, pt.to_numpy, lambda tree: pt.convert(tree, like=LIKE["torch"])])
def test_shared_dask_work_is_done_once(move):
    calls = []
    x = da.arange(6.0, chunks=2).map_blocks(lambda chunk: calls.append(1) or chunk, meta=np.empty(0))
    result = move({"total": x.sum(), "rest": [x * 2, x[x > 3]]})
    assert len(calls) == 3
    assert [each.tolist() for each in (result["total"], *result["rest"])] == [15, [0, 2, 4, 6, 8, 10], [4, 5]]


def test_compute_gives_arrays_and_leaves_other_libraries_alone():
    others = [LIKE[name] for name in ("numpy", "torch", "jax", "strict")]
    total, same = pt.compute((da.ones(3).sum(), others))
    check(total, "numpy", np.asarray(3.0))
    assert all(a is b for a, b in zip(same, others, strict=True))


def test_dask_to_dask_is_lazy_and_keeps_the_chunks():
    x = MAKE["dask"](X)
    with dask.config.set(scheduler=refuse):
        assert pt.convert(x, like=LIKE["dask"]).chunks == x.chunks
        assert isinstance(pt.convert(x[x > 0], like=LIKE["dask"]), da.Array)


@every_library
def test_grad_converts_captured_arrays_to_the_library_of_a_tracer(library):
    def f(x):
        return pt.array_namespace(x).sum(pt.convert(x, like=x) * pt.convert(torch.tensor(X), like=x))

    check(pt.grad(f)(MAKE[library](X)), library, X)


@pytest.mark.parametrize(
    ("library", "move"),
    [
        ("numpy", lambda x: pt.convert(x, like=LIKE["torch"])),
        ("torch", pt.to_numpy),
        ("dask", pt.to_numpy),
        ("dask", pt.compute),
    ],
)
def test_grad_moves_constants_but_never_loses_a_gradient(library, move):
    x = MAKE[library](X)
    with pytest.raises(pt.GradientError, match="would lose"):
        pt.grad(lambda x: move(x).sum())(x)
    gradient = pt.grad(lambda x: x.sum() * float(move(pt.stop_gradient(x)).sum()))(x)
    check(gradient, library, np.full_like(X, 15))


@pytest.mark.parametrize(("source", "library"), list(itertools.product(["numpy", "torch", "dask"], repeat=2)))
def test_under_fuse(source, library):
    def f(x):
        there = pt.convert({"y": x * 2}, like=LIKE[library])["y"]
        return pt.convert(there + 1, like=x) * x

    check(pt.fuse(f)(MAKE[source](X)), source, (X * 2 + 1) * X)


def test_compute_under_fuse():
    assert pt.fuse(lambda x: pt.compute([x.sum()])[0].item())(MAKE["dask"](X)) == 15


@pytest.mark.parametrize(
    "tracer", [pt.fuse, lambda f: lambda x: pt.vjp(lambda x: x * f(pt.stop_gradient(x)), x)]
)
def test_shared_dask_work_is_done_once_under_a_tracer(tracer):
    calls = []
    x = da.arange(6.0, chunks=2).map_blocks(lambda chunk: calls.append(1) or chunk, meta=np.empty(0))
    tracer(lambda t: float(sum(pt.compute([t.sum(), t.max(), x.min()]))))(x)
    assert len(calls) == 3
