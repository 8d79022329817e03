"""Dataclasses are nested structures wherever dicts are."""

import enum
import json
import re
import textwrap
from collections import OrderedDict
from dataclasses import dataclass, field, make_dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pytest
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import portensor as pt
from portensor_conformance import check

STATIC = {"static": True}
W, B = np.asarray([1.0, 2.0]), np.asarray([0.5, 3.0])


@dataclass
class Plain:
    w: Any
    b: Any


@dataclass(frozen=True)
class Frozen:
    w: Any
    b: Any
    activation: Any = field(default=abs, metadata=STATIC)


@dataclass(frozen=True, slots=True)
class Slots:
    w: Any
    b: Any


@dataclass(kw_only=True)
class Keywords:
    w: Any
    b: Any


@dataclass(init=False)
class OwnInit:
    w: Any
    b: Any
    unset: Any
    unset_setting: Any = field(metadata=STATIC)

    def __init__(self, both):
        self.w, self.b = both

    def __repr__(self):
        return "OwnInit"


@dataclass
class PostInit:
    w: Any
    b: Any = field(init=False)

    def __post_init__(self):
        assert (self.w > 0).all()
        self.w, self.b, self.width = self.w * 2, B.copy(), len(self.w)


@dataclass
class Model:
    layers: list
    heads: int = field(default=2, metadata=STATIC)


class Pair(NamedTuple):
    first: Any
    second: Any


LAYERS = [Plain(W, B), Frozen(W, B), Slots(W, B), Keywords(w=W, b=B), OwnInit((W, B)), PostInit(W / 2)]
each_kind = pytest.mark.parametrize("layer", LAYERS, ids=lambda x: type(x).__name__)


def loss(layer):
    return pt.array_namespace(layer.w).sum((layer.w - 3) ** 2 + layer.b**2)


def assert_layer(found, kind, w, b, **tolerance):
    assert type(found) is kind
    assert_allclose(pt.to_numpy(found.w), w, **tolerance)
    assert_allclose(pt.to_numpy(found.b), b, **tolerance)


@pytest.fixture
def path(tmp_path):
    pytest.importorskip("safetensors")
    return tmp_path / "run.safetensors"


@each_kind
def test_training_matches_that_of_a_dict(layer):
    optimizer = pt.optim.adamw(0.1, weight_decay=0.5, mask=lambda p: pt.tree_map(lambda x: x[0] > 0.7, p))

    def trained(params, function):
        state = optimizer.init(params)
        for _ in range(3):
            gradients, _ = pt.optim.clip_by_global_norm(pt.grad(function)(params), 1.0)
            params, state = optimizer.update(gradients, state, params)
        return params, state

    params, state = trained(Model([layer], heads=5), lambda model: loss(model.layers[0]))
    expected, expected_state = trained({"w": W, "b": B}, lambda p: loss(Plain(**p)))
    assert params.heads == 5
    assert_layer(params.layers[0], type(layer), **expected)
    assert_layer(state["mean"].layers[0], type(layer), **expected_state["mean"])


@each_kind
@pytest.mark.parametrize("method", ["L-BFGS-B", "Newton-CG"])
def test_minimize(layer, method):
    pytest.importorskip("scipy")
    assert_layer(pt.optim.minimize(loss, layer, method=method).x, type(layer), 3, 0, atol=1e-5)


def test_an_optimiser_may_be_the_first_to_meet_a_class():
    kind = make_dataclass("New", ["w", "b"])
    assert_layer(pt.optim.adam(0.1).init(kind(W, B))["mean"], kind, 0, 0)


def test_errors_spell_fields_as_attributes():
    with pytest.raises(TypeError, match=r"params\.layers\[0\]\.b must be .* got int; .*static"):
        pt.optim.sgd(0.1).init(Model([Plain(W, 3)]))
    with pytest.raises(ValueError, match=r"gradients\.b is \(1,\), but params\.b is \(2,\)"):
        pt.optim.sgd(0.1).update(Plain(W, B[:1]), {"step": 0}, Plain(W, B))


@each_kind
def test_conversion(layer):
    da = pytest.importorskip("dask.array")
    lazy = pt.convert(layer, like=da.ones(1))
    assert isinstance(lazy.w, da.Array)
    for found in (pt.compute(lazy), pt.to_numpy(lazy)):
        assert isinstance(found.b, np.ndarray)
        assert_layer(found, type(layer), W, B)


@each_kind
def test_stop_gradient(layer):
    gradient = pt.grad(lambda p: loss(pt.stop_gradient(p)) + p.w.sum())(layer)
    assert_layer(gradient, type(layer), 1, 0)


def test_a_copy_keeps_other_attributes_and_leaves_unset_fields_unset():
    own, post = pt.tree_map(np.negative, LAYERS[-2:])
    assert vars(own).keys() == {"w", "b"}
    assert post.width == 2


def test_a_cached_property_is_computed_again():
    @dataclass
    class Cached:
        w: Any

        @cached_property
        def total(self):
            return self.w.sum()

    layer = Cached(W)
    assert layer.total == 3
    assert pt.tree_map(np.negative, layer).total == -3
    assert_array_equal(pt.grad(lambda p: p.total)(layer).w, [1, 1])


def test_enums_and_subclasses_of_built_in_types_are_leaves():
    class Choice(Plain, enum.Enum):
        ONE = 1, 2

    @dataclass
    class Output(OrderedDict):
        logits: Any

    for x in (Choice.ONE, Output(W), Plain):
        assert pt.to_numpy([x])[0] is x


@each_kind
def test_a_file_holds_a_dict_and_like_restores_the_class(layer, path):
    pt.io.save(path, Model([layer], heads=5))
    loaded = pt.io.load(path)
    assert loaded.keys() == {"layers"}
    assert loaded["layers"][0].keys() == {"w", "b"}
    restored = pt.io.load(path, like=Model([pt.tree_map(np.zeros_like, layer)], heads=7))
    assert (type(restored), restored.heads) == (Model, 7)
    assert_layer(restored.layers[0], type(layer), W, B)


def test_the_file_is_that_of_a_dict(path):
    from safetensors import safe_open

    def metadata(tree):
        pt.io.save(path, tree)
        with safe_open(path, "np") as file:
            return file.metadata()

    found = metadata(Frozen(W, B))
    assert found == metadata({"w": W, "b": B})
    assert json.loads(found["portensor.version"]) == 1


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_training_resumes(path, whole, dtype):
    optimizer, start = pt.optim.adam(0.1), Frozen(W.astype(dtype), B)
    params, state = optimizer.update(start, optimizer.init(start), start)
    pt.io.save(path, (params, state))
    saved, saved_state = pt.io.load(path, like=(start, optimizer.init(start) if whole else None))
    assert type(saved_state["mean"]) is (Frozen if whole else dict)
    resumed, straight = optimizer.update(start, saved_state, saved), optimizer.update(start, state, params)
    pt.tree_map(assert_array_equal, resumed, straight)


def test_each_leaf_of_like_gives_a_library(path):
    da = pytest.importorskip("dask.array")
    sparse = pt.sparse.from_dense(np.eye(2))
    pt.io.save(path, [Plain(W, W), Pair(B, {"deep": B}), sparse, 7])
    like = [Plain(B, B), Pair(da.ones(1), None), sparse, 0]
    tied, pair, matrix, step = pt.io.load(path, like=like)
    assert tied.w is tied.b
    assert (type(pair.first), type(pair.second["deep"]), step) == (da.Array, np.ndarray, 7)
    assert_array_equal(matrix @ W, W)


def test_a_foreign_file_loads_into_a_dataclass(path):
    from safetensors.numpy import save_file

    save_file({"w": W, "b": B}, path)
    assert_layer(pt.io.load(path, like=Slots(None, None)), Slots, W, B)


@pytest.mark.parametrize(
    ("saved", "words"),
    [
        ({"layers": [{"w": W}]}, "it has nothing for like.layers[0].b"),
        ({"layers": [{"w": W, "b": B, "c": B}]}, "it has 'c' at like.layers[0], which has no such entry"),
        ({"layers": []}, "it has nothing for like.layers[0]"),
        ({"layers": [W]}, "like.layers[0] is of type Plain, unlike the array that"),
        ({"layers": None}, "like.layers is of type list, unlike None that"),
        ([W], "like is of type Model, unlike the list that"),
    ],
)
def test_a_file_that_is_nested_otherwise_is_refused(path, saved, words):
    pt.io.save(path, saved)
    with pytest.raises(ValueError, match=re.escape(f"is not nested as like is: {words}")):
        pt.io.load(path, like=Model([Plain(W, B)]))


def test_what_cannot_be_saved_is_named(path):
    with pytest.raises(TypeError, match=r"tree\.b is of type set"):
        pt.io.save(path, Plain(W, {1}))
    circle = Plain(W, None)
    circle.b = circle
    with pytest.raises(ValueError, match=r"tree contains itself, at tree\.b"):
        pt.io.save(path, circle)
    with pytest.raises(TypeError, match="like must be an array"):
        pt.io.load(path, like=Plain)


@pytest.mark.parametrize("size", [2, 1 << 19])
def test_an_array_that_outlived_fuse_is_saved(path, size):
    state = {"t": np.ones(size)}

    @pt.fuse
    def add(x):
        state["t"] = state["t"] + x
        state["again"], state["total"] = state["t"], x.sum()

    add(np.ones(size))
    pt.io.save(path, state)
    loaded = pt.io.load(path, like=state)
    assert_array_equal(loaded["t"], np.full(size, 2.0), strict=True)
    assert loaded["again"] is loaded["t"]
    assert loaded["total"] == size


def test_a_differentiated_array_is_not_saved(path):
    with pytest.raises(pt.GradientError):
        pt.grad(lambda x: pt.io.save(path, Plain(x, x)))(W)
    assert not path.exists()


@each_kind
def test_check_casts_and_moves_the_fields(layer):
    def f(model):
        return Plain(model.layers[0].w * model.heads, [model.layers[0].b ** 2])

    assert check(f, Model([layer]), backends=["numpy", "strict"], examples=2).counts()["passed"] == 6


def test_check_draws_from_strategies_in_fields():
    layer = Slots(st.just(W), st.integers(2, 3))
    assert check(lambda p: p.w**p.b, layer, backends="numpy", examples=3).counts()["passed"] == 3


def doubling(model):
    model.layers[0].w[...] *= 2
    return model.layers[0].w


@each_kind
def test_a_failure_is_replayed(layer):
    with pytest.raises(AssertionError, match="an input was changed") as caught:
        check(doubling, Model([layer]), backends="numpy", checks="values", examples=1)
    snippet = textwrap.dedent(re.search(r"to reproduce:\n((?:    .*\n?)+)", str(caught.value))[1])
    with pytest.raises(AssertionError, match="an input was changed"):
        exec(snippet, {})
