"""A damaged file is a ValueError that names the file and the cause."""

import json
import random
import re

import dask.array as da
import numpy as np
import pytest

import portensor as pt

ROUNDS = 300


@pytest.fixture
def path(tmp_path):
    params = {"w": np.ones((2, 2), "float32")}
    tree = {
        "params": params,
        "tied": params["w"],
        "state": pt.optim.adam(0.1).init(params),
        "rng": pt.random.default_rng(0).state,
        "sparse": pt.sparse.from_dense(np.eye(2, dtype="float32")),
        "quantized": pt.quantize.quantize(np.ones((2, 4), "float32"), 4, block=2),
        (1, "a"): [np.ones(2, complex), np.zeros((0, 2)), float("inf"), 1j, None],
    }
    pt.io.save(path := tmp_path / "run.safetensors", tree)
    return path


def taken_apart(path, checksum):
    """Return the header and the data. Releases up to 0.2.0 wrote no checksum."""
    whole = path.read_bytes()
    end = 8 + int.from_bytes(whole[:8], "little")
    header = json.loads(whole[8:end])
    if not checksum:
        del header["__metadata__"]["portensor.checksum"]
    return json.dumps(header, sort_keys=True).encode(), whole[end:]


def put_together(path, header, data):
    path.write_bytes(len(header).to_bytes(8, "little") + header + data)


def outcome(path):
    """Return what loads, or None for the right error."""
    try:
        return pt.io.load(path)
    except ValueError as error:
        if type(error) is not ValueError or not str(error).startswith(f"load: {path} "):
            raise
        return None


def mutated(node, rng):
    """Return some JSON with one part replaced or left out."""
    if isinstance(node, str) and node.startswith("{") and rng.random() < 0.95:
        return json.dumps(mutated(json.loads(node), rng))
    if not node or not isinstance(node, (dict, list)) or rng.random() < 0.08:
        arrays = [{"array": "tied"}, {"array": "tied", "same": []}, {"array": "tied", "pairs": True}]
        return rng.choice(
            [None, True, -1, 0, 3, 2**62, 10**30, 0.5, "", "F8_E4M3", "I32", "tied", [], {}, [[]], *arrays]
        )
    key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
    key = next(
        (each for each in ("__metadata__", "portensor.tree") if each in node and rng.random() < 0.7), key
    )
    node = node.copy()
    if rng.random() < 0.05:
        del node[key]
    else:
        node[key] = mutated(node[key], rng)
    return node


@pytest.mark.parametrize("checksum", [True, False])
def test_random_damage_to_the_header(path, checksum):
    whole, rng, refused = repr(pt.io.load(path)), random.Random(0), 0
    header, data = taken_apart(path, checksum)
    for _ in range(ROUNDS):
        place = rng.randrange(len(header))
        flipped = header[:place] + bytes([header[place] ^ 1 << rng.randrange(8)]) + header[place + 1 :]
        for damaged in (flipped, json.dumps(mutated(json.loads(header), rng)).encode()):
            put_together(path, damaged, data)
            found = outcome(path)
            refused += found is None
            if (
                checksum and found is not None and b"portensor." in damaged
            ):  # Without any, it is a foreign file.
                assert repr(found) == whole
    assert refused > ROUNDS


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("portensor.version", "portensor.versiom", "portensor.version must be a number"),
        ('version": "1', 'version": "x', "portensor.version must be a number, got 'x'"),
        ("portensor.tree", "portensor.trea", "portensor.tree is missing"),
        (r"\"rows\"", r"\"rowz\"", "a SparseMatrix has the fields"),
        (r"\"bits\": 4, ", "", "a QuantizedArray has the fields"),
        (r"\"bits\": 4", r"\"bits\": 2", "'quantized.limits' do not fit: .*codes is"),
        ("[2, 2]}", "[2, 1]}", "truncated or damaged"),
        (r"\"tuple\": [2, 2]", r"\"tuple\": [2, 1]", "'sparse.values' do not fit: .*out of range"),
        (r"\"pairs\"", r"\"pears\"", "no part of the format"),
        (r"\"state.mean.w\"", r"\"state.mean.w\", \"pairs\": true", "should be pairs of float64"),
        (r"\"same\": \"params.w\"", r"\"same\": \"sparse.rows\"", "cannot be the same array"),
        (r"\"key1\"", r"\"key0\"", "has one of them twice"),
        ('"U8"', '"F8_E4M3"', "a dtype that portensor never stores"),
        ("[0, 2]", f"[0, {2**63}]", "a shape that no array can have"),
    ],
)
@pytest.mark.parametrize("like", [None, da.empty(0)], ids=["numpy", "dask"])
def test_the_cause_is_named(path, old, new, cause, like):
    header, data = taken_apart(path, checksum=False)
    put_together(path, header.replace(old.encode(), new.encode()), data)
    with pytest.raises(ValueError, match=f"{re.escape(str(path))} .*{cause}"):
        pt.io.load(path, like=like)


@pytest.mark.parametrize(("old", "new"), [(r"\"step\", 0", r"\"step\", 8"), ("key1", "key2"), ("F32", "I32")])
def test_the_checksum_finds_damage_that_is_well_formed(tmp_path, old, new):
    pt.io.save(path := tmp_path / "run", {"step": 0, "key1": 5, "w": np.ones(1, "float32")})
    path.write_bytes(path.read_bytes().replace(old.encode(), new.encode()))
    with pytest.raises(ValueError, match=r"run is damaged: .*checksum"):
        pt.io.load(path)


def test_a_tree_that_has_no_end_is_refused(tmp_path):
    shared, deep = [1], []
    pt.io.save(path := tmp_path / "run", [shared, shared])
    shared.append({"again": shared})
    with pytest.raises(ValueError, match=re.escape("tree['a'] contains itself, at tree['a'][1]['again']")):
        pt.io.save(path, {"a": shared})
    for _ in range(5000):
        deep = [deep]
    with pytest.raises(ValueError, match="nested too deeply"):
        pt.io.save(path, deep)
    assert pt.io.load(path) == [[1], [1]]
