"""Loading checkpoints as they are published: folders, shards, chosen names and small floats."""

import json
import os
import subprocess
import sys
import tracemalloc

import dask.array as da
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
from numpy.testing import assert_array_equal

import portensor as pt
from portensor.backends import Backend, backend_of, storage
from portensor.backends.stored_dtypes import FLOAT8

posix = pytest.mark.skipif(os.name != "posix", reason="needs symbolic links or pipes")
INDEX = "model.safetensors.index.json"
FIRST, SECOND = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
SHARDS = {"a.weight": FIRST, "b.weight": SECOND, "c.count": FIRST}
WHOLE = {"a.weight": [1.5, 2.0], "b.weight": [3.0], "c.count": 7}


def listed(tree):
    return {name: x.tolist() for name, x in tree.items()}


def write_index(folder, shards):
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": shards}))


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    first = {
        "a.weight": torch.tensor([1.5, 2]).bfloat16(),
        "c.count": torch.tensor(7),
        "stray": torch.ones(1),
    }
    safetensors.torch.save_file(first, folder / FIRST)
    safetensors.torch.save_file({"b.weight": torch.tensor([3.0])}, folder / SECOND)
    write_index(folder, SHARDS)
    return folder


def test_a_folder_or_an_index(folder, monkeypatch):
    monkeypatch.chdir(folder)
    for path in folder, folder / INDEX, INDEX, ".":
        assert listed(pt.io.load(path)) == WHOLE
    loaded = pt.io.load(folder, like=dict.fromkeys(WHOLE, torch.empty(0)) | {"b.weight": np.empty(0)})
    assert (loaded["a.weight"].dtype, type(loaded["b.weight"])) == (torch.bfloat16, np.ndarray)


def test_which_file_a_folder_stands_for(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"No \*.safetensors"):
        pt.io.load(tmp_path)
    pt.io.save(tmp_path / "one.safetensors", "one")
    assert pt.io.load(tmp_path) == "one"
    pt.io.save(tmp_path / "two.safetensors", "two")
    with pytest.raises(ValueError, match=r"several checkpoints.*one.safetensors.*two.safetensors"):
        pt.io.load(tmp_path)
    pt.io.save(tmp_path / "model.safetensors", "model")
    assert pt.io.load(tmp_path) == "model"
    pt.io.save(tmp_path / "named.json", "no index")
    assert pt.io.load(tmp_path / "named.json") == "no index"


def test_a_partial_download(folder):
    (folder / SECOND).unlink()
    assert listed(pt.io.load(folder, names=["c.count"])) == {"c.count": 7}
    with pytest.raises(FileNotFoundError, match=SECOND):
        pt.io.load(folder)
    (folder / INDEX).unlink()
    with pytest.raises(ValueError, match="shards but not their index"):
        pt.io.load(folder)


def test_chosen_names(folder):
    assert list(pt.io.load(folder, names=iter(["b.weight", "a.weight"]))) == ["b.weight", "a.weight"]
    assert list(pt.io.load(folder / FIRST, names=lambda name: "." in name)) == ["a.weight", "c.count"]
    assert pt.io.load(folder, names=[]) == {}
    with pytest.raises(ValueError, match=r"no array named 'a.weihgt'; the nearest is 'a.weight'"):
        pt.io.load(folder, names=["a.weihgt"])
    for bad in "a.weight", 3, [3]:
        with pytest.raises(TypeError, match="load: names must"):
            pt.io.load(folder, names=bad)


def test_chosen_names_of_a_saved_tree(tmp_path):
    pt.io.save(path := tmp_path / "run", {"params": [np.asarray([1j]), np.ones(1)], "step": 3})
    assert listed(pt.io.load(path, names=["params.0"], dtype="float32")) == {"params.0": [1j]}
    path.write_bytes(path.read_bytes().replace(b"step", b"stop"))
    with pytest.raises(ValueError, match="checksum"):
        pt.io.load(path, names=["params.1"])


@pytest.mark.parametrize(
    "shard", ["../outside", "in/../../outside", "..\\outside", "{}", "C:outside", "\\outside", "a\0b"]
)
def test_an_index_that_points_outside_its_folder(folder, shard):
    outside = (folder / SECOND).rename(folder.parent / "outside")
    write_index(folder, SHARDS | {"b.weight": shard.format(outside)})
    for names in None, ["a.weight"]:
        with pytest.raises(ValueError, match="points outside its folder"):
            pt.io.load(folder, names=names)


@posix
def test_links_leave_the_folder_only_in_a_cache(folder):
    (blobs := folder.parent / "blobs").mkdir()
    (link := folder.parent / "latest").symlink_to(folder)
    assert listed(pt.io.load(link)) == WHOLE
    for name in FIRST, SECOND, INDEX:
        if name != FIRST:
            with pytest.raises(ValueError, match=r"points outside its folder: .* is a link"):
                pt.io.load(folder)
        (folder / name).symlink_to((folder / name).rename(blobs / str(len(os.listdir(blobs)))))
    assert listed(pt.io.load(folder)) == WHOLE


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "is not valid JSON"),
        ("[]", "is not an index of shards"),
        ('{"weight_map": {"a": 1}}', "is not an index of shards"),
        ('{"weight_map": {"a": ""}}', "not a regular file"),
        (json.dumps({"weight_map": {"a.weight": SECOND}}), "'a.weight' is in .*no such array"),
        (json.dumps({"weight_map": {"a": INDEX}}), "is not a safetensors file"),
    ],
)
def test_a_damaged_index(folder, text, message):
    (folder / INDEX).write_text(text)
    with pytest.raises(ValueError, match=f"{INDEX} .*{message}"):
        pt.io.load(folder)


@pytest.mark.parametrize("dtype", [*sorted(FLOAT8), "bfloat16"])
def test_every_small_float(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(storage, "_PIECE", 100)
    bits = torch.arange(2**16).to(torch.int16) if dtype == "bfloat16" else torch.arange(256).to(torch.uint8)
    every = bits.view(getattr(torch, dtype)).reshape(16, -1)
    safetensors.torch.save_file({"w": every, "one": every[1, 1].clone()}, path := tmp_path / "w")
    with np.errstate(invalid="ignore"):
        expected = bits.numpy().view(getattr(ml_dtypes, dtype)).astype("float32").reshape(16, -1)
        found = pt.io.load(path)["w"]
        assert_array_equal(found, expected, strict=True)
        assert_array_equal(np.signbit(found[found == 0]), np.signbit(expected[expected == 0]))
        assert_array_equal(pt.io.load(path, dtype=float)["w"], expected.astype(float), strict=True)
    for like in None, da.empty(0), jnp.empty(0), torch.empty(0):
        kept = pt.io.load(path, like=like, dtype="stored")
        assert (str(kept["w"].dtype).removeprefix("torch."), kept["one"].shape) == (dtype, ())
        raw = kept["w"].view(torch.uint8) if isinstance(like, torch.Tensor) else kept["w"]
        assert np.asarray(raw).tobytes() == bits.numpy().tobytes()


def test_floats_are_cast_on_request(folder):
    for dtype, like in (np.float16, None), (torch.float64, torch.empty(0)), (jnp.bfloat16, jnp.empty(0)):
        loaded = pt.io.load(folder, like=like, dtype=dtype)
        assert listed(loaded) == WHOLE
        assert loaded["a.weight"].dtype == loaded["b.weight"].dtype == dtype != loaded["c.count"].dtype
    with pytest.raises(TypeError, match='dtype must be "stored"'):
        pt.io.load(folder, dtype="int8")


def test_a_stored_dtype_that_the_backend_lacks(folder):
    strict = pytest.importorskip("array_api_strict")
    with pytest.raises(TypeError, match=r"'a.weight' is bfloat16: .* has no bfloat16"):
        pt.io.load(folder, like=strict.empty(0), dtype="stored")


def test_a_library_with_bfloat16_and_no_way_to_view_bits():
    like, bits = jnp.empty(0), np.asarray([[0x3FC0, -0x4000]], "int16")
    found = Backend.receive_bits(backend_of(like), bits, "bfloat16", like)
    assert (found.dtype, found.tolist()) == (jnp.bfloat16, [[1.5, -2]])


def test_a_run_in_bfloat16_resumes_in_it(tmp_path):
    tree = {"mean": np.ones(2, "float32"), "w": np.ones(2, ml_dtypes.bfloat16)}
    pt.io.save(path := tmp_path / "run", tree)
    assert repr(pt.io.load(path, like=tree)) == repr(pt.io.load(path, like=tree["w"])) == repr(tree)
    assert pt.io.load(path)["w"].dtype == np.float32


@pytest.mark.parametrize(
    ("stored", "options", "size"),
    [
        (torch.bfloat16, {}, 4),
        (torch.bfloat16, {"dtype": "stored"}, 2),
        (torch.float8_e4m3fn, {}, 4),
        (torch.float32, {"dtype": "bfloat16"}, 2),
    ],
)
def test_no_second_copy(tmp_path, stored, options, size):
    safetensors.torch.save_file({"w": torch.ones(2**22).to(stored)}, path := tmp_path / "w")
    tracemalloc.start()
    try:
        pt.io.load(path, **options)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert size * 2**22 <= peak < size * 2**22 + 2**21


def test_a_file_that_is_replaced_or_cut_while_it_is_read(tmp_path, monkeypatch):
    def replacing(*args, **options):
        monkeypatch.undo()
        pt.io.save(path, {"new": np.ones(2**14)})
        return storage.safe_open(*args, **options)

    (path := tmp_path / "run").write_bytes(b"\xff" * 64)
    if os.name == "posix":
        monkeypatch.setattr(storage, "safe_open", replacing)
        assert list(pt.io.load(path)) == ["new"]
    pt.io.save(path, {"new": np.ones(2**14)})
    with pytest.raises(ValueError, match="truncated while 'new' was being read"):
        pt.io.load(path, names=lambda name: os.truncate(path, 1000) is None)


def test_ml_dtypes_is_imported_only_for_its_dtypes(folder):
    code = """
import sys, portensor as pt
pt.io.save(sys.argv[1] + "/again", pt.io.load(sys.argv[1]))
pt.io.load(sys.argv[1], names=["b.weight"], dtype="stored")
print("ml_dtypes" in sys.modules)
sys.modules["ml_dtypes"] = None
pt.io.load(sys.argv[1], dtype="stored")
"""
    done = subprocess.run([sys.executable, "-c", code, str(folder)], capture_output=True, text=True)
    assert done.stdout == "False\n"
    assert "'a.weight' is bfloat16: numpy has no bfloat16 without ml_dtypes" in done.stderr.splitlines()[-1]
