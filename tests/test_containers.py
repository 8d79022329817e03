"""Sparse matrices and quantized arrays as nested structures."""

import copy
import json
import pickle
from pathlib import Path

import dask.array as da
import jax
import numpy as np
import pytest
import safetensors.numpy
import torch

import portensor as pt
from portensor.transforms import forced

X = np.asarray([[1, 2], [3, -1]], "float32")


def both():
    """What tests/data/containers1.safetensors holds."""
    return {
        "a": pt.sparse.SparseMatrix(np.asarray([1, 2, 4], "float32"), [1, 0, 1], [0, 1, 0], (2, 2)),
        "q": pt.quantize.quantize(np.asarray([[7, -1, 2], [0, 14, 6]], "float32"), 4, axis=0),
    }


def loss(tree, x):
    y = (x @ tree["a"]) @ tree["q"]
    return pt.array_namespace(y).sum(y * y) / 2


def by_torch():
    """Return the loss, and its gradients for the values and the limits."""
    values, limits = (torch.tensor(each, requires_grad=True) for each in ([1.0, 2.0, 4.0], [[7.0], [14.0]]))
    a = torch.zeros(2, 2).index_put(
        (torch.tensor([1, 0, 1]), torch.tensor([0, 1, 0])), values, accumulate=True
    )
    total = (torch.asarray(X) @ a @ (torch.tensor([[7, -1, 2], [0, 7, 3]]) / 7 * limits)).square().sum() / 2
    return total.item(), *torch.autograd.grad(total, (values, limits))


def verify(value, gradient):
    found = pt.to_numpy([value, gradient["a"].values, gradient["q"].limits])
    for actual, expected in zip(found, by_torch(), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_convert_compute_and_io(target, tmp_path):
    like = target.array(X)
    moved = pt.convert(both(), like=like)
    pt.io.save(tmp_path / "file", moved)
    for tree in moved, pt.io.load(tmp_path / "file", like=like):
        assert all(
            map(target.is_native, (tree["a"].values, tree["a"].rows, tree["q"].limits, tree["q"].codes))
        )
        assert repr(pt.to_numpy(tree)) == repr(both())
    assert not isinstance(pt.compute(moved)["q"].codes, da.Array)


def test_a_stored_file_opens():
    path = Path(__file__).parent / "data/containers1.safetensors"
    assert repr(pt.io.load(path)) == repr(both())
    assert set(safetensors.numpy.load_file(path)) == {
        "a.values",
        "a.rows",
        "a.columns",
        "q.limits",
        "q.codes",
    }


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"container": "other"}, ValueError, "damaged description"),
        ({"shape": {"tuple": [1, 2]}}, ValueError, "index 1 is out of range"),
        ({"shape": None}, ValueError, "shape must be a tuple"),
    ],
)
def test_a_stored_container_is_checked(tmp_path, change, error, message):
    arrays = {name: x for name, x in both()["a"].fields().items() if name != "shape"}
    node = {"container": "sparse", "fields": {name: {"array": name} for name in arrays} | change} | change
    metadata = {"portensor.version": "1", "portensor.tree": json.dumps(node)}
    safetensors.numpy.save_file(arrays, tmp_path / "file", metadata)
    with pytest.raises(error, match=message):
        pt.io.load(tmp_path / "file")


def test_pickle_and_copy():
    assert repr(pickle.loads(pickle.dumps(both()))) == repr(copy.deepcopy(both())) == repr(both())


def test_a_gradient_is_a_container_with_the_same_integers(target):
    x = target.array(X)
    tree, function = pt.convert(both(), like=x), pt.value_and_grad(loss)
    for context, way in [(pt.plain, function), (forced, pt.fuse(function))][: 1 + target.fuses]:
        with target.calling(), context():
            value, gradient = (target.screen() or target).at_once(way)(tree, x)
        verify(value, gradient)
        assert target.numpy(gradient["a"].rows).tolist() == [1, 0, 1]
        assert target.is_native(gradient["q"].codes)


def test_numpy_containers_beside_dask_data():
    verify(*pt.value_and_grad(loss)(both(), da.from_array(X, chunks=1)))


def test_the_other_transforms():
    tree = both()
    verify(*pt.value_and_grad(pt.checkpoint(loss))(tree, X))
    verify(loss(tree, X), pt.jacobian(loss)(tree, X))
    value, pull = pt.vjp(lambda tree: loss(tree, X), tree)
    verify(value, *pull(1.0))
    assert not pt.grad(lambda tree: loss(pt.stop_gradient(tree), X))(tree)["a"].values.any()
    # The loss is quadratic in the values.
    a, q = tree.values()
    slope = pt.hvp(lambda a: loss({"a": a, "q": q}, X), a, a)
    np.testing.assert_allclose(slope.values, by_torch()[1], rtol=1e-5)
    scaled, pull = pt.vjp(lambda a, b: pt.multiply_dim(a, b, 0), a, X[0])
    by_a, by_b = pull(scaled)
    assert (by_a.values.tolist(), by_b.tolist()) == ([4, 2, 16], [4, 34])
    blocks = pt.jacobian(lambda b: pt.multiply_dim(a, b, 0).values)(X[0])
    assert blocks.tolist() == [[0, 1], [2, 0], [0, 4]]


def test_custom_vjp():
    product = pt.custom_vjp(pt.sparse.matmul)
    product.defvjp(lambda a, x: (a @ x, a), lambda a, g: (a, 2 * (a.T @ g)))
    by_a, by_x = pt.grad(lambda a, x: product(a, x).sum(), (0, 1))(both()["a"], X[0])
    assert (by_a.values.tolist(), by_x.tolist()) == ([1, 2, 4], [10, 4])


def test_an_optimizer_trains_the_floats():
    tree, optimizer = both(), pt.optim.adam(0.1)
    gradient, _ = pt.optim.clip_by_global_norm(pt.grad(loss)(tree, X), 1.0)
    tree, _ = optimizer.update(gradient, optimizer.init(tree), tree)
    np.testing.assert_allclose(tree["a"].values, [0.9, 1.9, 3.9], rtol=1e-5)
    np.testing.assert_array_equal(tree["q"].codes, both()["q"].codes)


def test_as_arguments_of_the_hosts_compilers():
    def by_name(tree, x):  # torch.compile cannot hand an operator to a container
        return pt.quantize.matmul(pt.matrix_mul(x, tree["a"]), tree["q"]).square().sum() / 2

    for compiled, x in (
        (jax.jit(loss), jax.numpy.asarray(X)),
        (torch.compile(by_name, backend="aot_eager", fullgraph=True), torch.asarray(X)),
    ):
        np.testing.assert_allclose(compiled(pt.convert(both(), like=x), x), by_torch()[0], rtol=1e-5)
