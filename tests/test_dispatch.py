"""Operands, namespaces and signatures."""

import inspect
import pickle

import array_api_compat
import dask.array as da
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import portensor as pt
from portensor.transforms import forced
from portensor_conformance import SPECS

VIEWS = {"chunk", "flatten", "merge", "sliding_window", "split", "swapaxes"}
ON_THE_LIBRARY = {
    "cumulative_max",
    "cumulative_min",
    "einsum",
    "cho_solve",
    "expm",
    "lstsq",
    "lu",
    "solve_triangular",
    "blackman_window",
    "hamming_window",
    "hann_window",
}


@pytest.mark.parametrize("name", sorted(SPECS.keys() - VIEWS - ON_THE_LIBRARY))
def test_every_op_reaches_the_kernels(name):
    call = SPECS[name].example
    with forced():
        assert "\nkernel: " in call.on(
            lambda *args, **kwargs: pt.explain(SPECS[name].op, *args, **kwargs), call.arrays()
        )


def test_namespaces():
    x, lazy = np.ones(2), da.ones(2)
    assert array_api_compat.is_numpy_namespace(pt.array_namespace(x, 1.0, None, [1]))
    assert array_api_compat.is_dask_namespace(pt.array_namespace(x, lazy))
    assert array_api_compat.is_torch_namespace(pt.array_namespace(np.float32(1), torch.ones(2)))
    assert pt.array_namespace(x).linalg.vector_norm(x * 0) == 0
    with pytest.raises(TypeError, match=r"cannot mix numpy and torch arrays; move one first"):
        pt.array_namespace(x, torch.ones(2))
    with pytest.raises(TypeError, match="at least one array"):
        pt.array_namespace([1.0])


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize(
    ("make", "error", "pattern"),
    [
        (lambda: np.matrix([[1.0, 2.0]]), TypeError, "np.matrix"),
        (lambda: np.ones(2).view(np.recarray), TypeError, "subclass"),
        (lambda: np.asarray(["a", "b"]), TypeError, "dtype <U1 is not supported"),
        (lambda: [[1], [2, 3]], ValueError, "b is a ragged list"),
        (lambda: [np.ones(1), np.ones(1)], TypeError, "list of arrays"),
        (lambda: None, TypeError, "b must be an array"),
        (lambda: {1, 2}, TypeError, "b must be an array, got set"),
        (lambda: np.ones(2, np.uint64), TypeError, "no integer dtype holds both int64 and uint64"),
    ],
)
def test_bad_operands(make, error, pattern):
    with pytest.raises(error, match=f"^add_dim: .*{pattern}"):
        pt.add_dim(np.ones(2, np.int64), make(), 0)


def test_some_operand_must_be_an_array():
    with pytest.raises(TypeError, match="softmax: at least one operand must be an array"):
        pt.nn.softmax([1.0, 2.0])
    assert type(pt.erf(np.float32(0))) is np.ndarray
    assert pt.outer([1, 2], torch.ones(1)).tolist() == [[1], [2]]


def test_jax_does_not_narrow_silently():
    with pytest.raises(TypeError, match="needs int64"):
        pt.outer(jnp.ones(2, jnp.uint32), jnp.ones(2, jnp.int32))


def test_options_that_compare_equal_are_told_apart():
    x = np.ones((100, 100), np.int32)
    assert [pt.add_dim(x, x[0], 1, beta=beta).dtype for beta in (2, 2.0, 2)] == [
        np.int32,
        np.float64,
        np.int32,
    ]
    with pytest.raises(TypeError, match="axis must be an integer"):
        pt.add_dim(x, x[0], True, beta=2)
    assert pt.logsumexp(x, [0]).shape == pt.logsumexp(x, np.int64(0)).shape == (100,)


def test_ops_are_ordinary_functions():
    from portensor.io import save
    from portensor.nn import softmax
    from portensor.optim import adam

    assert (save, adam) == (pt.io.save, pt.optim.adam)
    assert pickle.loads(pickle.dumps(softmax)) is softmax
    assert list(inspect.signature(pt.outer).parameters) == ["a", "b", "out"]
    with pytest.raises(TypeError, match=r"outer\(\) missing 1 required positional argument: 'b'"):
        pt.outer(np.ones(2))
