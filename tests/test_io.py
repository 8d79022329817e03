"""Saving and loading."""

import collections
import math
import os
import pickle
import re
import signal
import stat
import subprocess
import sys
import tracemalloc
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal
from optional import optional

import portensor as pt
from portensor.backends import storage

jnp, torch, for_torch = optional("jax.numpy"), optional("torch"), optional("safetensors.torch")
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions, links or signals")

ROOT = Path(__file__).parent.parent
ONE = np.ones(1)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.safetensors"


def again(path, tree, **options):
    pt.io.save(path, tree)
    return pt.io.load(path, **options)


def python(code, *args):
    command = [sys.executable, "-c", code, *map(str, args)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def everything():
    """What tests/data/version1.safetensors holds."""
    tied = np.arange(6, dtype="float32").reshape(2, 3)
    return {
        "z": [tied, (np.asarray(7, "int8"), {}, [], ())],
        "a.b": np.asarray([True, False]),
        "a": {"b": np.asarray([1.5], "float16"), "b#2": np.zeros((0, 2))},
        "tied": tied,
        "__metadata__": np.asarray([1 - 2j]),
        "keys": {
            0: np.asarray([1], "uint64"),
            "0": None,
            (1, "é"): 2,
            None: 3,
            "": np.asarray(2j, "complex64"),
        },
        "scalars": [None, True, 2**70, 1.0, -0.0, 0.1, math.inf, math.nan, 1 - 2j, "text", "array"],
    }


def test_nesting_comes_back_as_it_was(path):
    loaded = again(path, everything())
    assert repr(loaded) == repr(everything())
    assert loaded["tied"] is loaded["z"][0]


def test_a_stored_file_of_version_1_opens():
    loaded = pt.io.load(ROOT / "tests/data/version1.safetensors")
    assert repr(loaded) == repr(everything())
    assert loaded["tied"] is loaded["z"][0]


@pytest.mark.parametrize("tree", [None, 3, {}, (), [[]], ONE])
def test_small_trees(path, tree):
    assert repr(again(path, tree)) == repr(tree)


def test_other_containers_and_numpy_scalars_come_back_plain(path):
    point = collections.namedtuple("point", "x y")(np.float64(1), 2)
    assert repr(again(path, collections.OrderedDict(b=point, a=1))) == "{'b': (array(1.), 2), 'a': 1}"


def test_every_dtype_on_every_backend(path, target):
    arrays = {
        dtype: np.arange(6).reshape(3, 2).astype(dtype) for dtype in target.dtypes if dtype != "bfloat16"
    }
    arrays |= {"0-d": np.asarray(2, "float32"), "empty": np.zeros((2, 0), "float32")}
    given = {name: target.array(x) for name, x in arrays.items()}
    loaded = again(path, given, like=given["float32"])
    for name, x in arrays.items():
        assert target.is_native(loaded[name])
        assert_array_equal(target.numpy(loaded[name]), x, strict=True)


def test_any_layout(path):
    x = np.arange(24.0).reshape(4, 6)
    record = np.asarray([(1, 2.0), (3, 4.0)], "i1,f8")
    views = [x.T, x[::-1, ::2], x.astype(">f4").T, np.broadcast_to(x[0], (2, 6)), record["f1"], (x * 1j).T]
    assert [each.tolist() for each in again(path, views)] == [each.tolist() for each in views]
    t = torch.tensor(x, requires_grad=True)
    tensors = [t.T, t[1:, 2], t.bfloat16().T, (t * 1j).conj(), t[0].expand(2, 6), t.bfloat16()[1, 1]]
    loaded = again(path, [*views, *tensors])
    assert [each.tolist() for each in loaded] == [each.tolist() for each in (*views, *tensors)]
    assert all(each.flags.writeable for each in loaded)


def test_dask_arrays_are_computed_together(path):
    reads = []
    x = da.ones(4, chunks=2).map_blocks(lambda block: reads.append(1) or block, meta=ONE[:0])
    assert repr(again(path, [x.sum(), x[x > 0]])) == "[array(4.), array([1., 1., 1., 1.])]"
    assert len(reads) == 2


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_torchs_halves_load_exactly(path, dtype, target):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(getattr(torch, dtype))
    for_torch.save_file({"a.weight": every, "count": torch.tensor(5)}, path)
    loaded = pt.io.load(path, like=target.array(np.ones(1, "float32")))
    xp, name = pt.array_namespace(loaded["count"]), dtype
    kept = name in target.dtypes or target.name in ("jax", "torch")
    assert str(loaded["a.weight"].dtype).rpartition(".")[2] == (name if kept else "float32")
    with np.errstate(invalid="ignore"):
        assert_array_equal(target.numpy(xp.astype(loaded["a.weight"], xp.float32)), every.float().numpy())
    assert int(loaded["count"]) == 5


@pytest.mark.parametrize("x", [np.asarray([2**40]), np.asarray([0.1])])
def test_values_are_never_narrowed(path, x):
    with pytest.raises(TypeError, match=f"'big' is {x.dtype}: .*jax_enable_x64"):
        again(path, {"big": x}, like=jnp.zeros(1))


def test_torch_loads_ours_under_dotted_names(path):
    shared = np.ones((2, 2), "float32")
    pt.io.save(path, [{"weight": shared, "bias": torch.ones(2, dtype=torch.bfloat16)}, {"weight": shared}])
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2, bias=False))
    model.load_state_dict(for_torch.load_file(path))
    assert model(torch.ones(2)).tolist() == [6, 6]


def test_no_needless_copies(path):
    x = np.ones(2**21)
    again(path, [ONE, torch.ones(1)])
    tracemalloc.start()
    try:
        pt.io.save(path, [x, torch.from_numpy(x)])
        saving = tracemalloc.get_traced_memory()[1]
        pt.io.load(path, like=torch.empty(0))
        loading = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert saving < 0.1 * x.nbytes
    assert loading < 2.1 * x.nbytes


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ({"a": [{1}]}, "save: tree['a'][0] is of type set, which cannot be stored"),
        ({"a": {b"key": 1}}, "a key of tree['a'] is of type bytes"),
        ([np.asarray([None])], "at tree[0], dtype object is not supported"),
        ([np.ma.masked_array([1.0], [True])], "the mask would be lost"),
    ],
)
def test_what_cannot_be_stored_leaves_the_old_file(path, tree, message):
    pt.io.save(path, "old")
    with pytest.raises(TypeError, match=re.escape(message)):
        pt.io.save(path, tree)
    assert (pt.io.load(path), os.listdir(path.parent)) == ("old", [path.name])


def test_an_interrupted_save_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    def interrupted(arrays, new, metadata):
        new.write_bytes(b"half")
        raise KeyboardInterrupt

    pt.io.save(path, "old")
    monkeypatch.setattr(storage, "save_file", interrupted)
    with pytest.raises(KeyboardInterrupt):
        pt.io.save(path, ONE)
    assert (pt.io.load(path), os.listdir(path.parent)) == ("old", [path.name])


@posix
def test_a_full_disk_and_a_killed_process(path):
    pt.io.save(path, "old")
    done = python(
        """
import os, resource, signal, sys, numpy as np, portensor as pt
resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))
try:
    pt.io.save(sys.argv[1], np.ones(10**6))
except OSError as error:
    print(error, os.listdir(os.path.dirname(sys.argv[1])), flush=True)
os.fsync = lambda file: signal.raise_signal(signal.SIGKILL)
pt.io.save(sys.argv[1], "new")
""",
        path,
    )
    assert done.returncode == -signal.SIGKILL
    assert done.stdout.startswith(f"could not write {path}")
    assert done.stdout.endswith(f"['{path.name}']\n")
    assert (pt.io.load(path), len(os.listdir(path.parent))) == ("old", 2)
    assert (again(path, "newer"), os.listdir(path.parent)) == ("newer", [path.name])


def test_a_save_does_not_disturb_another_in_progress(path, monkeypatch):
    def with_another(arrays, new, metadata):
        safetensors.numpy.save_file(arrays, new, metadata)
        monkeypatch.undo()
        pt.io.save(path, "inner")

    monkeypatch.setattr(storage, "save_file", with_another)
    assert again(path, "outer") == "outer"


@posix
def test_permissions_are_those_of_any_file(path):
    before = os.umask(0o027)
    try:
        pt.io.save(path, 1)
    finally:
        os.umask(before)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    path.chmod(0o664)
    pt.io.save(path, 2)
    assert stat.S_IMODE(path.stat().st_mode) == 0o664


@posix
def test_a_link_is_written_through(path):
    link = path.with_name("latest")
    link.symlink_to(path.name)
    for value in (1, 2):
        pt.io.save(link, value)
        assert (link.is_symlink(), pt.io.load(path)) == (True, value)


def test_bad_paths(path):
    for call in (pt.io.load, lambda path: pt.io.save(path, 1)):
        with pytest.raises(FileNotFoundError, match=path.name):
            call(path / "inside")
    for folder in path.parent, f"{path}/":
        with pytest.raises(IsADirectoryError):
            pt.io.save(folder, 1)
    with pytest.raises(TypeError, match="path comes first"):
        pt.io.save({"w": ONE}, path)


@posix
def test_a_pipe_is_not_replaced(path):
    os.mkfifo(path)
    with pytest.raises(OSError, match="Not a regular file"):
        pt.io.save(path, 1)


def test_a_file_that_is_cut_anywhere(path):
    pt.io.save(path, {"w": np.ones(4)})
    whole = path.read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match=f"{path.name} is {'truncated' if size else 'empty'}"):
            pt.io.load(path)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda file: torch.save({"w": torch.ones(1)}, file), "a pickle from torch.save"),
        (lambda file: torch.save(1, file, _use_new_zipfile_serialization=False), "it is a pickle"),
        (lambda file: pickle.dump({"w": ONE}, file), "it is a pickle"),
        (lambda file: np.save(file, ONE), "an .npy file"),
        (lambda file: file.write(b"version https://git-lfs.github.com/spec/v1\n"), "Git LFS pointer"),
        (lambda file: file.write(b"<!DOCTYPE html><html>"), "it begins with b'<!DOCTYPE"),
    ],
)
def test_a_foreign_file_is_named(path, write, message):
    with path.open("wb") as file:
        write(file)
    with pytest.raises(ValueError, match=f"is not a safetensors file: .*{message}"):
        pt.io.load(path)


@pytest.mark.parametrize(
    ("version", "tree", "message"),
    [
        ("3", "anything", "has version 3 of portensor's format.*upgrade portensor"),
        ("1", "{", "damaged description"),
        ("1", '{"set": []}', "damaged description.*no part of the format"),
        ("1", '{"array": "v"}', "disagree about 'v'"),
        ("1", "null", "disagree about 'w'"),
    ],
)
def test_metadata_that_cannot_be_trusted(path, version, tree, message):
    safetensors.numpy.save_file({"w": ONE}, path, {"portensor.version": version, "portensor.tree": tree})
    with pytest.raises(ValueError, match=message):
        pt.io.load(path)


def test_a_dtype_that_we_lack(path):
    packed = torch.ones(1, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    for_torch.save_file({"w": packed, "b": torch.ones(1)}, path)
    with pytest.raises(TypeError, match="'w' has dtype F4"):
        pt.io.load(path)
    assert pt.io.load(path, names=["b"]) == {"b": 1}


def test_safetensors_is_an_extra():
    done = python("""
import sys, portensor as pt
print({"safetensors", "ml_dtypes"} & set(sys.modules))
sys.modules["safetensors"] = None
pt.io.load("any")
""")
    assert done.stdout == "set()\n"
    assert "pip install 'portensor[safetensors]'" in done.stderr.splitlines()[-1]
