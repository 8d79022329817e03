"""The page for users of NiuTensor and burn names only what exists, and its calls give the originals' results.

The calls are read from the page. NiuTensor's values are from its CPU build or its formulas, and burn's were
worked out from its source.
"""

import ast
import functools
import inspect
import itertools
import math
import re
from pathlib import Path

import array_api_strict
import numpy as np
import pytest

import portensor as pt

PAGE = (Path(__file__).parent.parent / "docs/coming-from.md").read_text()
INF, NAN, LOG2 = math.inf, math.nan, math.log(2)
#: The standard's own namespace, so that no extension of NumPy's passes for a part of it.
ROOTS = {"pt": pt, "xp": array_api_strict, "rng": pt.random.default_rng(0)}


def spans(text):
    return re.findall(r"`([^`]+)`", text)


def calls_by_row():
    """Map the first cell of each row to the calls that its second cell writes out."""
    rows = [line.split(" | ") for line in PAGE.partition("## Left out")[0].splitlines() if line[:3] == "| `"]
    found = [
        (theirs[2:].replace("`", ""), [span for span in spans(ours) if not re.fullmatch(r"[\w.]+", span)])
        for theirs, ours, *_ in rows
    ]
    return {theirs: calls for theirs, calls in found if calls}


CALLS = calls_by_row()
OURS = sorted({span for span in spans(PAGE) if re.search(r"\b(pt|xp|rng)\.", span)})


def named(node):
    """Return what a dotted name of ours refers to, or None for any other expression."""
    root, *path = ast.unparse(node).split(".")
    if root in ROOTS and all(part.isidentifier() for part in path):
        return functools.reduce(getattr, path, ROOTS[root])
    return None


@pytest.mark.parametrize("span", OURS)
def test_names_and_arguments_exist(span):
    for node in ast.walk(ast.parse(span)):
        if isinstance(node, ast.Attribute):
            named(node)
        elif isinstance(node, ast.Call) and (function := named(node.func)):
            inspect.signature(function).bind(*node.args, **{each.arg: None for each in node.keywords})


@pytest.mark.parametrize(
    ("keyword", "functions"),
    [
        ("transpose_a", [pt.matrix_mul]),
        ("leading_axis", [pt.merge]),
        ("label_smoothing", [pt.nn.cross_entropy]),
        ("output_padding", [pt.nn.conv_transpose1d, pt.nn.conv_transpose2d, pt.nn.conv_transpose3d]),
        ("return_indices", [pt.nn.max_pool1d, pt.nn.max_pool2d]),
        ("count_include_pad", [pt.nn.avg_pool1d, pt.nn.avg_pool2d]),
        ("softcap", [pt.nn.scaled_dot_product_attention]),
        ("argnums", [pt.grad, pt.value_and_grad]),
    ],
)
def test_keywords_in_the_notes_exist(keyword, functions):
    assert f"`{keyword}" in PAGE
    assert all(keyword in inspect.signature(function).parameters for function in functions)


def f(*values):
    return np.asarray(values, np.float64)


def i(*values):
    return np.asarray(values, np.int64)


def b(*values):
    return np.asarray(values, bool)


X, SQUARE = f([1, 5, 3], [4, 2, 9]), f([1, 2], [3, 4])
PROBABLE = {"p": f([0.5, 0.5], [0.2, 0.8]), "gold": f([1, 0], [0.5, 0.5])}
COPIED = {"y": X, "x": PROBABLE["p"], "to": i(2, 0), "index": i(1, 0)}
KEYS = {"q": f([[[0], [0]]]), "k": f([[[0], [0], [0]]]), "v": f([[[3], [5], [10]]])}
SPECTRUM = f([[[8, 0], [2, 0], [0, 0]], [[10, 0], [-2, 2], [-2, 0]], [[12, 0], [0, -2], [0, 0]]])
FRAMED = {"n": 4, "hop": 2, "window": f(1, 1, 1, 1)}

#: For each row that writes calls out, by the start of its first cell: the variables, and each call's result.
#: ``x`` is ``X`` and ``d`` is 1 unless they are given. A tuple is several arrays, and a function is a test.
CASES = {
    "Sum, Sub": ({"a": f(6, 8), "b": f(2, 4), "beta": 2}, [10, 16], [2, 0], [12, 32], [3, 2]),
    "MatrixMulBatched": ({"a": SQUARE.T[None], "b": SQUARE[None], "alpha": 2}, [[[20, 28], [28, 40]]]),
    "ScaleAndShift": ({"x": f(1, 2), "scale": 3, "shift": 1}, [4, 7]),
    "Descale": ({"x": i(-7, 7), "n": 2}, [-3, 3], [-1, 1]),
    "Round": ({"x": f(0.5, 1.5, 2.5, -2.5, 0.7, math.nextafter(0.5, 0))}, [1, 2, 3, -3, 1, 0]),
    "Mask": ({"mask": i([1, 0, 2], [0, 1, 1]), "alpha": -1.0}, [[1, -1, 3], [-1, 2, 9]]),
    "ReduceSum,": ({"shift": f(3, 5), "power": 2}, [8, 26]),
    "ReduceVariance": ({}, [8 / 3, 26 / 3]),
    "ReduceVariance with": ({"mean": f(3, 5)}, [1.671085, 3.342171]),
    "Sort": ({}, [[5, 3, 1], [9, 4, 2]], [[1, 2, 0], [2, 0, 1]]),
    "TopK": ({"k": 2}, ([[5, 3], [9, 4]], [[1, 2], [2, 0]])),
    "Split": ({"x": SQUARE, "n": 2}, ([[1], [3]], [[2], [4]]), [[[1], [3]], [[2], [4]]]),
    "Unsqueeze": ({"x": f(1, 2), "n": 3}, [[1, 1, 1], [2, 2, 2]]),
    "Select,": ({"index": i(2, 0), "low": 1, "high": 3}, [[3, 1], [9, 4]], [[5, 3], [2, 9]]),
    "Gather,": ({"index": i([1], [0])}, [[[4, 2, 9]], [[1, 5, 3]]], [[5], [4]]),
    "CopyIndexed": (COPIED, [[0.5, 5, 0.5], [0.2, 2, 0.8]]),
    "SpreadForGather": (COPIED, [[1.5, 5, 3.5], [4.2, 2, 9.8]]),
    "CopyInGrid": ({"x": X[..., None], "index": i([2, 0, 1], [1, 1, 0])}, f([3, 1, 5], [2, 2, 4])[..., None]),
    "IndexToOnehot": ({"index": i(2), "n": 4, "p": 0.2}, [[0.05, 0.05, 0.8, 0.05]]),
    "OnehotToIndex": ({"x": i([0, 1, 0], [0, 0, 0])}, [1, 0]),
    "Get, Set": ({"key": (1, 2), "index": 2, "values": f(7, 8)}, 9, [[1, 5, 7], [4, 2, 8]]),
    "SetDataWithOffset": ({"index": i(4, 0), "values": f(7, 8)}, [[8, 5, 3], [4, 7, 9]]),
    "SetDataFixedCond": ({"x": f(1, 2), "mask": f(0, 3), "alpha": 7.0}, [1, 7]),
    "SetDataLowTri": ({"x": SQUARE, "alpha": 7, "shift": -1}, [[0, 0], [7, 0]]),
    "SetDataRandP": (
        {"x": np.ones(1000), "low": 0, "high": 2, "p": 0.5, "alpha": 4},
        lambda y: set(y) == {0, 4} and 2.8 < y.mean() < 3.2,
    ),
    "CopyValues": ({}, X),
    "Rectify": ({"x": f(-2, 0.5, 2)}, [0, 0.5, 2], [-1, 0.5, 1]),
    "Normalize": (
        {"x": f([2, 4], [5, 3]), "weight": f(1, 2), "bias": f(0, 10), "eps": 3},
        [[-0.5, 11], [0.5, 9]],
    ),
    "L1Normalize": (
        {"mean": f(3, 5), "distance": f(2, 4), "weight": f(1, 2, 3), "bias": f(0, 0, 10)},
        [[-1, 2, 10], [-0.25, -1.5, 13]],
    ),
    "Dropout with": ({"x": np.ones((2, 40)), "p": 0.5}, lambda y: set(map(tuple, y.T)) == {(0, 0), (2, 2)}),
    "DropoutWithIndex": ({"index": i(4, 0), "scale": 2}, [[0, 10, 6], [8, 0, 18]]),
    "CrossEntropy,": (PROBABLE, *[[0.6931472, 0.9162908]] * 2),
    "CrossEntropyWeight": (PROBABLE | {"weight": f(2, 3), "padding": f(0, 1)}, [0, 1.944153]),
    "LossCompute": ({"p": f([0.2], [0.8]), "gold": f([1], [0])}, 0.64, 1.609438, 0.32),
    "categorical": ({"x": f([0, 5, 0], [0, 0, 2]), "n": 3}, [[1, 1, 1], [2, 2, 2]]),
    "one_hot": ({"index": i(-1, 0), "n": 3, "d": 0}, [[0, 1], [0, 0], [1, 0]]),
    "tril_mask": (
        {"shape": (2, 3), "k": 1},
        *([[0, 0, 1], [0, 0, 0]], [[1, 0, 0], [1, 1, 0]], [[1, 0, 1], [1, 1, 0]]),
    ),
    "meshgrid": ({"a": f(1, 2), "b": f(3)}, ([[1], [2]], [[3], [3]]), [[[1], [2]], [[3], [3]]]),
    "cartesian_grid": ({"shape": (1, 2)}, [[[0, 0], [0, 1]]]),
    "roll": ({"shift": 1}, [[5, 3, 1], [2, 9, 4]]),
    "repeat": ({"x": f([1, 2]), "times": [2], "n": 2}, [[1, 2], [1, 2]], [[1, 2, 1, 2]]),
    "split": ({"x": f([1, 2, 3]), "size": 2, "sizes": [1, 2]}, ([[1, 2]], [[3]]), ([[1]], [[2, 3]])),
    "chunk": ({"x": np.arange(7), "n": 3, "d": 0}, ([0, 1, 2], [3, 4, 5], [6])),
    "iter_dim": ({"x": SQUARE}, ([[1], [3]], [[2], [4]])),
    "pad": ({"x": SQUARE, "pairs": [(1, 0)]}, [[0, 1, 2], [0, 3, 4]]),
    "unfold": ({"x": np.arange(6), "d": 0, "size": 2, "step": 3}, [[0, 1], [3, 4]]),
    "slice,": ({"key": np.s_[:1, 1:], "start": 1, "n": 2}, [[5, 3]], [[5, 3], [2, 9]], [5, 2]),
    "slice with": ({"x": np.arange(8), "low": 1, "high": 7, "step": 2}, [6, 4, 2]),
    "slice_assign": ({"key": np.s_[:1, 1:], "values": f([7, 8])}, [[1, 7, 8], [4, 2, 9]]),
    "select,": ({"index": i(2, 2), "values": SQUARE}, [[3, 3], [9, 9]], [[1, 5, 6], [4, 2, 16]]),
    "gather,": ({"index": i([2, 2], [0, 1]), "values": SQUARE}, [[3, 3], [4, 2]], [[1, 5, 6], [7, 6, 9]]),
    "mask_where": ({"x": f(1, 2), "mask": b(0, 1), "values": f(7, 8)}, [1, 8], [2]),
    "nonzero": ({"mask": b([0, 1], [1, 1])}, ([0, 1, 1], [1, 0, 1]), [[0, 1], [1, 0], [1, 1]]),
    "div of": ({"a": i(-7, 7, 7), "b": i(2, -2, 2)}, [-3, -3, 3]),
    "deg2rad": ({"x": f(2)}, [math.radians(2)], [math.degrees(2)]),
    "is_nan": ({"x": f(1, NAN)}, True),
    "is_close": (
        {"a": f(1, 10, INF, INF, 1, NAN), "b": f(10, 1, INF, -INF, INF, NAN), "rtol": 1, "atol": 0.5},
        [1, 0, 1, 0, 0, 0],
    ),
    "sum,": ({}, [24], [[9], [15]], [9, 15]),
    "max_abs": ({"x": -X}, [[5], [9]]),
    "max_dim_with": ({}, ([[5], [9]], [[1], [2]]), ([[1], [2]], [[0], [1]])),
    "var,": ({}, [[4], [13]], ([[4], [13]], [[3], [5]])),
    "cov": ({"x": X.T, "correction": 1}, [[4, -2], [-2, 13]]),
    "median": ({"x": f([9, 1, 4, 2])}, [[2]]),
    "dot": ({"a": SQUARE, "u": f(2, 3), "v": f(1, 10)}, [32], [5], [21, 43]),
    "vector_norm,": ({"x": f([3, -4]), "p": -INF}, [[3]]),
    "vector_normalize": (
        {"x": f([3, 4], [0, 0]), "y": f([1, 0]), "p": 1},
        [[3 / 7, 4 / 7], [0, 0]],
        [[0.6], [0]],
    ),
    "hann_window": ({"n": 4}, [4 / 46, 25 / 46, 1, 25 / 46]),
    "stft": (FRAMED | {"x": f([1, 2, 3, 4])}, SPECTRUM),
    "istft": (FRAMED | {"x": SPECTRUM}, [[1, 2, 3, 4]]),
    "gelu_approximate": (
        {"x": f(0, 1), "alpha": 1, "beta": 2},
        *([0, 0.841192], [LOG2 / 2, math.log1p(math.exp(2)) / 2], [0, 0]),
    ),
    "hard_sigmoid": (
        {"x": f(-4, 1, 3), "alpha": 0.2, "beta": 0.5, "lambd": 1, "bias": 0.5},
        *([0, 0.7, 1], [-3.5, 0, 2.5]),
    ),
    "linear,": (
        {"x": f([1, 10]), "weight": X, "bias": f(0, 0, 100), "index": i([1])},
        *([[41, 25, 193]], [[[4, 2, 9]]]),
    ),
    "batch_norm": ({"x": f([7]), "mean": f(1), "var": f(3), "gamma": f(5), "beta": f(2), "eps": 1}, [[17]]),
    "attention,": (
        KEYS | {"mask": b([0, 0, 1], [1, 1, 1]), "bias": f(0, math.log(3), 9)},
        *([[[[4], [0]]]], [[[[4.5], [0]]]]),
    ),
    "attention with": (KEYS | {"n": 2, "m": 3}, [[[[4], [6]]]]),
    "deform_conv2d": (
        {"x": f([[[1], [3]]]), "offset": f([[[0.5], [0]], [[0], [0]]]), "mask": f([[[2], [1]]])}
        | {"weight": f([[[1]]]), "bias": f(10)},
        [[[[14], [13]]]],
    ),
    "interpolate": ({"x": f([[[0, 3]]]), "size": (1, 4)}, [[[[0, 1, 2, 3]]]]),
    # Halfway between elements the weights are as 225, -50 and 9, and those beyond an end are left out.
    "interpolate with": ({"x": f([[[0, 0, 4]]]), "size": (1, 5)}, [[[[0, -0.5, 0, 2.25, 4]]]]),
    "grid_sample_2d": (
        {"theta": f([[2, 0, 1], [0, 1, 0]]), "shape": (1, 1, 2, 2)},
        [[[[-1, -1], [3, -1]], [[-1, 1], [3, 1]]]],
    ),
    "cross_entropy_with": ({"x": np.zeros((1, 3, 2)), "target": np.full((1, 3, 2), 0.5)}, [LOG2]),
    # Two frames spell one label in three ways, and no label in one.
    "ctc_loss": (
        {
            "x": np.full((2, 2, 2), -LOG2),
            "target": i([1], [1]),
            "frames": i(2, 2),
            "labels": i(1, 0),
            "blank": 0,
        },
        [math.log(4 / 3), 2 * LOG2],
    ),
    "quantize_dynamic": ({"x": f(7, 2.2, -14, 3.1), "bits": 4, "block": 2}, [7, 2, -14, 4]),
    "QuantValue::E4M3": ({"x": f(6, 2.8, -12, 1.1), "format": "e2m1", "block": 2}, [6, 3, -12, 1]),
    "quantize,": ({"x": f(0.6, -1.1, 9), "bits": 4, "scale": 0.5}, [0.5, -1, 3.5]),
    "compute_range": ({"x": f(1, -3)}, [3], 2),
}


def row_of(start):
    (row,) = [start] if start in CALLS else [theirs for theirs in CALLS if theirs.startswith(start)]
    return row


def test_every_call_that_is_written_out_has_a_case():
    assert sorted(map(row_of, CASES)) == sorted(CALLS)


@pytest.fixture(scope="module", params=["numpy", "array_api_strict", "torch", "dask.array"])
def like(request):
    return pytest.importorskip(request.param).ones(1)


@pytest.mark.parametrize("start", CASES)
def test_calls_give_the_results_of_the_originals(start, like):
    if start == "nonzero" and hasattr(like, "dask"):
        pytest.skip("as the page says, Dask needs the sizes before it can stack")
    given, *results = CASES[start]
    for call, expected in zip(CALLS[row_of(start)], results, strict=True):
        names = pt.convert({"x": X, "d": 1} | given, like=like)
        names |= {"pt": pt, "xp": pt.array_namespace(like), "itertools": itertools}
        names["rng"] = pt.random.default_rng(0, like=like)
        with np.errstate(divide="ignore", invalid="ignore"):
            exec(call if ";" in call else f"y = {call}", names)
            found = pt.to_numpy(names["y"])
        if callable(expected):
            assert expected(found), call
            continue
        pairs = zip(found, expected, strict=True) if isinstance(expected, tuple) else [(found, expected)]
        for actual, values in pairs:
            np.testing.assert_allclose(
                np.asarray(actual, float), np.asarray(values, float), 1e-6, 1e-7, err_msg=call, strict=True
            )


@pytest.mark.parametrize("start", ["ReduceVariance", "var,", "cov"])
def test_statistics_that_fit_float16_do_not_overflow(start):
    x = np.tile(np.float16([[100], [-100]]), (500, 1))
    names = {"pt": pt, "xp": pt.array_namespace(x), "x": x, "d": 0, "correction": 0}
    call = CALLS[row_of(start)][0]
    exec(call if ";" in call else f"y = {call}", names)
    assert names["y"].dtype == np.float16
    assert names["y"].item() == (10008 if start == "var," else 10000)  # which has a correction of 1


@pytest.mark.parametrize(
    ("ours", "expected"),
    [
        (lambda: pt.grad(pt.nn.relu)(0.0), 0),
        (lambda: pt.grad(pt.nn.hardtanh)(1.0), 0),
        (lambda: pt.grad(pt.nn.relu6)(6.0), 0),
        (lambda: pt.grad(lambda x: pt.array_namespace(x).clip(x, min=0))(0.0), 1),
        (lambda: pt.grad(lambda x: pt.array_namespace(x).maximum(x, 1.0))(1.0), 0.5),
        (lambda: pt.nn.log_softmax(f(0, -50))[1], -50),
        (lambda: pt.nn.hardsigmoid(f(1)), 1 / 6 + 1 / 2),
        (lambda: pt.median(f(9, 1, 4, 2)), 3),
        (lambda: [len(piece) for piece in pt.chunk(np.arange(7), 3)], [3, 2, 2]),
        (lambda: pt.nn.scaled_dot_product_attention(**KEYS, is_causal=True).ravel(), [3, 4]),
        (lambda: pt.nn.max_pool1d(f([1, 2, 3]), 1, stride=3, ceil_mode=True), [[1]]),
        (lambda: pt.quantize.dequantize(pt.quantize.quantize(f(2.5, 7), 4)), [2, 7]),
        (lambda: pt.nn.grid_sample(f([[[1, 2]]]), f([[[0, 0]]]), "nearest").ravel(), [1]),
    ],
)
def test_what_the_notes_say_of_our_own_ops(ours, expected):
    np.testing.assert_allclose(ours(), expected)
