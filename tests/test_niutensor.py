"""The values that NiuTensor computed, on every backend."""

import json
from pathlib import Path

import numpy as np
import pytest

import portensor as pt
from portensor.transforms import forced

CASES = json.loads((Path(__file__).parent / "data" / "niutensor.json").read_text())
CALLS = {
    "MultiplyDim": lambda a, b, n, **options: pt.multiply_dim(a, b, n, **options),
    "MultiplyDimMe": lambda a, b, n, alpha=0: pt.multiply_dim(a, b, n, c=a, alpha=alpha),
    "MultiplyBroadcast": pt.multiply_broadcast,
    "DivDim": lambda a, b, n, **options: pt.div_dim(a, b, n, **options),
    "SumDim": lambda a, b, n, **options: pt.add_dim(a, b, n, **options),
    "MulAndShift": pt.mul_and_shift,
    "MatrixMul": pt.matrix_mul,
    "Concatenate": lambda tensors, dim: pt.concatenate(tensors, dim),
    "MergeList": lambda tensors, dim: pt.concatenate(tensors, dim),
    "Merge": lambda a, where_to_merge, leading_dim: pt.merge(a, where_to_merge, leading_axis=leading_dim),
    "Split": lambda a, where_to_split, split_num: pt.array_namespace(a).stack(
        pt.split(a, split_num, where_to_split)
    ),
}


def arguments(case, target):
    def convert(name, value):
        if name == "tensors":
            return [convert("", each) for each in value]
        return target.array(np.asarray(value, np.float32)) if isinstance(value, list) else value

    return {name: convert(name, value) for name, value in case["args"].items()}


@pytest.mark.parametrize("context", [pt.plain, forced])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["op"])
def test_outputs(case, context, target):
    with context():
        result = CALLS[case["op"]](**arguments(case, target))
    np.testing.assert_allclose(
        target.numpy(result), np.asarray(case["out"], np.float32), rtol=1e-6, strict=True
    )


@pytest.mark.parametrize("context", [pt.plain, forced])
@pytest.mark.parametrize("case", [case for case in CASES if "grads" in case], ids=lambda case: case["op"])
def test_gradients(case, context, target):
    given, weights = arguments(case, target), target.array(np.asarray(case["weights"], np.float32))

    def loss(inputs):
        terms = CALLS[case["op"]](**given | inputs) * weights
        return pt.array_namespace(terms).sum(terms)

    with context():
        gradients = pt.grad(loss)({name: given[name] for name in case["grads"]})
    for name, expected in case["grads"].items():
        pairs = (
            zip(gradients[name], expected, strict=True)
            if name == "tensors"
            else [(gradients[name], expected)]
        )
        for gradient, values in pairs:
            np.testing.assert_allclose(
                target.numpy(gradient), np.asarray(values, "f"), rtol=1e-5, strict=True
            )
