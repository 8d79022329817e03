"""Optimisers, clipping, schedules and the adapter for SciPy."""

import copy
import math
import re

import array_api_strict as strict
import dask.array as da
import numpy as np
import optree
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from optional import optional

import portensor as pt
from portensor.dispatch import formula
from portensor.targets.cpu import kernel

jax, torch = optional("jax"), optional("torch")

#: Ours from a learning rate, and torch's class with the same settings.
PAIRS = {
    "sgd": (pt.optim.sgd, "SGD", {}),
    "momentum": (lambda r: pt.optim.sgd(r, 0.8), "SGD", {"momentum": 0.8}),
    "nesterov": (lambda r: pt.optim.sgd(r, 0.8, True), "SGD", {"momentum": 0.8, "nesterov": True}),
    "adam": (pt.optim.adam, "Adam", {}),
    "adamw": (
        lambda r: pt.optim.adamw(r, 0.7, 0.9, 1e-3, 0.3),
        "AdamW",
        {"betas": (0.7, 0.9), "eps": 1e-3, "weight_decay": 0.3},
    ),
}


def tree(seed, dtype="float64"):
    draw = np.random.default_rng(seed).standard_normal
    arrays = {"w": draw((5, 3)), "layers": [(draw(4), None), draw(())], "none": draw((0, 2))}
    return optree.tree_map(lambda x: np.asarray(x, dtype), arrays)


def assert_trees_close(actual, expected, **tolerance):
    optree.tree_map(lambda a, b: assert_allclose(a, b, strict=True, **tolerance), actual, expected)


@pytest.mark.parametrize("name", PAIRS)
def test_steps_are_torchs_on_every_backend(name, target):
    ours, theirs, settings = PAIRS[name]
    dtype = "float64" if "float64" in target.dtypes else "float32"
    rate = pt.optim.cosine_schedule(0.1, 8, 2)
    tensors = optree.tree_map(torch.tensor, tree(0, dtype))
    reference = getattr(torch.optim, theirs)(optree.tree_leaves(tensors), **settings)
    optimizer, params = ours(rate), optree.tree_map(target.array, tree(0, dtype))
    with target.calling():
        state = optimizer.init(params)
        for step in range(5):
            gradients = tree(step + 1, dtype)
            params, state = optimizer.update(optree.tree_map(target.array, gradients), state, params)
            optree.tree_map(lambda x, g: setattr(x, "grad", torch.tensor(g)), tensors, gradients)
            reference.param_groups[0]["lr"] = rate(step)
            reference.step()
    assert state.pop("step") == 5
    assert all(map(target.is_native, optree.tree_leaves((params, state))))
    assert_trees_close(pt.to_numpy(params), pt.to_numpy(tensors), rtol=0, atol=20 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("name", PAIRS)
def test_a_step_is_one_kernel_and_is_planned_once(name, dtype, monkeypatch):
    optimizer = PAIRS[name][0](pt.optim.inverse_sqrt_schedule(0.1, 2))
    x = np.ones((600, 600), dtype)
    state = optimizer.init(x)
    assert pt.explain(optimizer.update, x, state, x).startswith("1 kernel(s), 1 pass(es)")
    _, state = optimizer.update(x, state, x)
    monkeypatch.delattr(formula, "Plan")
    compiled = kernel.compile_kernel.cache_info().misses
    for _ in range(3):
        x, state = optimizer.update(x, state, x)
    assert kernel.compile_kernel.cache_info().misses == compiled


def test_nothing_is_changed_in_place():
    optimizer, params = pt.optim.adamw(0.1), tree(0)
    given = tree(1), optimizer.update(tree(2), optimizer.init(params), params)[1], params
    before = copy.deepcopy(given)
    optimizer.update(*given)
    assert_trees_close(given, before, rtol=0)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", PAIRS)
def test_half_precision_follows_float32_exactly(name, dtype):
    # Each step is far below the parameter's rounding, and in float16 the square and eps would be 0.
    optimizer, gradient = PAIRS[name][0](1e-4), torch.tensor([0.5, 2**-14, 0.0])
    dtype = getattr(torch, dtype)
    params = {"half": torch.ones(3, dtype=dtype), "full": torch.ones(3)}
    state = optimizer.init(params)
    for _ in range(100):
        params, state = optimizer.update({"half": gradient.to(dtype), "full": gradient}, state, params)
    assert params["half"][0] < 1
    assert torch.equal(params["half"], params["full"].to(dtype))
    assert torch.equal(params["half"] + state["remainder"]["half"], params["full"])


def test_parameters_keep_their_dtype_whatever_the_gradients_and_the_state_have():
    optimizer = pt.optim.adam(np.float64(0.5))
    for dtype in ("float16", "float32"):
        x, state = optimizer.update(np.ones(2), optimizer.init(np.ones(2)), np.ones(2, dtype))
        assert_allclose(x, np.full(2, 0.5, dtype), rtol=1e-5, strict=True)
        assert state["mean"].dtype == "float32"


def test_a_mask_may_be_a_function():
    optimizer = pt.optim.adamw(1, weight_decay=0.5, mask=lambda p: [x.ndim > 1 for x in p])
    params = [np.ones((1, 1)), np.ones(1)]
    new, _ = optimizer.update([x * 0 for x in params], optimizer.init(params), params)
    assert [x.item() for x in new] == [0.5, 1]


def test_numpy_parameters_with_dask_gradients_stay_lazy():
    optimizer, params = pt.optim.sgd(0.5, 0.5), {"w": np.zeros(2), "b": 1.0}
    x = da.ones((6, 2), chunks=(3, 2))
    gradients = pt.grad(lambda p, x: (x @ p["w"] + p["b"]).mean())(params, x)
    gradients, _ = pt.optim.clip_by_global_norm(gradients, 10)
    new = optimizer.update(gradients, optimizer.init(params), params)
    assert isinstance(new[0]["w"], da.Array)
    params, state = pt.convert(pt.compute(new), like=torch.empty(0))
    assert (params["w"].tolist(), params["b"].item(), state["step"]) == ([-0.5, -0.5], 0.5, 1)


@pytest.mark.parametrize(
    "schedule", [pt.optim.cosine_schedule(0.1, 5, 2), pt.optim.inverse_sqrt_schedule(0.1, 2)]
)
@pytest.mark.parametrize("transform", [pt.fuse, lambda f: jax.jit(f)], ids=["fuse", "jit"])
def test_a_whole_step_under_a_transform(transform, schedule):
    optimizer = pt.optim.adamw(schedule)

    def step(x, state):
        gradient, _ = pt.optim.clip_by_global_norm(pt.grad(lambda x: (x**2).sum())(x), 1.0)
        return optimizer.update(gradient, state, x)

    results = []
    for run in (step, transform(step)):
        x = np.linspace(1, 2, 2**18, dtype="float32")
        state = optimizer.init(x)
        for _ in range(4):
            x, state = run(x, state)
        results.append(x)
    assert_allclose(*results, rtol=1e-4)


def test_the_learning_rate_has_a_gradient():
    def after_a_step(rate, x):
        return pt.optim.sgd(rate).update(x, {"step": 0}, x)[0].sum()

    assert pt.grad(after_a_step)(np.asarray(0.1), np.asarray([1.0, 2.0])) == -3


ONE = np.ones(1)


@pytest.mark.parametrize(
    ("gradients", "error", "message"),
    [
        ({"a": [ONE]}, ValueError, "update: there is no gradients['a'][1] to go with params['a'][1]"),
        ({"a": [ONE, None]}, ValueError, "there is no gradients['a'][1]"),
        ({"a": [ONE, ONE], "b": ONE}, ValueError, "there is no params['b'] to go with gradients['b']"),
        ({"a": [ONE, np.ones(3)]}, ValueError, "gradients['a'][1] is (3,), but params['a'][1] is (1,)"),
        (
            {"a": [ONE, ONE * 1j]},
            TypeError,
            "gradients['a'][1] must be a real floating array, got complex128",
        ),
        ({"a": [ONE, strict.ones(1)]}, TypeError, "at params['a'][1], adam: cannot mix numpy and "),
    ],
)
def test_a_mismatch_gives_its_path(gradients, error, message):
    optimizer, params = pt.optim.adam(0.1), {"a": [ONE, ONE]}
    with pytest.raises(error, match=re.escape(message)):
        optimizer.update(gradients, optimizer.init(params), params)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pt.optim.adam(-1), "adam: learning_rate must be at least 0"),
        (lambda: pt.optim.adam(ONE), "learning_rate must be a scalar"),
        (lambda: pt.optim.adam(1, (0.9, 0.99)), "b1 must be a real number, got tuple"),
        (lambda: pt.optim.adamw(1, b2=1), "b2 must be at least 0 and less than 1"),
        (lambda: pt.optim.sgd(1, nesterov=True), "nesterov needs a momentum"),
        (lambda: pt.optim.sgd(1).init({"n": np.arange(2)}), "params['n'] must be a real floating array"),
        (lambda: pt.optim.sgd(lambda step: math.nan).update(ONE, {"step": 0}, ONE), "got nan"),
        (
            lambda: pt.optim.adam(1).update(ONE, {"step": 0}, ONE),
            "state must come from this optimiser's init",
        ),
        (
            lambda: pt.optim.sgd(1, 0.5).update(ONE, {"step": 0, "velocity": np.ones(2)}, ONE),
            "state['velocity'] is (2,), but params is (1,)",
        ),
        (lambda: pt.optim.cosine_schedule(1, 5, 5), "less than total_steps"),
        (lambda: pt.optim.inverse_sqrt_schedule(1, 0), "warmup_steps must be at least 1"),
        (lambda: pt.optim.clip_by_global_norm(ONE, math.nan), "max_norm must be at least 0"),
        (lambda: pt.optim.clip_by_global_norm({}, 1), "holds no arrays"),
        (lambda: pt.optim.minimize(sum, ONE.astype("float16")), "float32 or float64 arrays, got float16"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        call()


@pytest.mark.parametrize(
    ("dtype", "size", "bound"),
    [
        ("float16", 1.5e4, 1),
        ("float32", 1, 1),
        ("float32", 8e37, 1e-6),
        ("float32", 1e-30, 1e-32),
        ("float64", 4e307, 1e-20),
        ("float64", 1e-300, 1e-302),
    ],
)
def test_clipping_neither_overflows_nor_underflows(dtype, size, bound, target):
    if dtype not in target.dtypes:
        pytest.skip(f"{target.name} has no {dtype}")
    units = [np.asarray([0.0, 3.0]), np.asarray(4.0), np.zeros(2), np.zeros(0)]
    given = [target.array(np.asarray(x * size, dtype)) for x in units]
    with target.calling():
        clipped, norm = pt.optim.clip_by_global_norm(given, bound)
    assert all(map(target.is_native, [*clipped, norm]))
    clipped, norm = pt.to_numpy((clipped, norm))
    tolerance = 4 * np.finfo(dtype).eps
    assert_trees_close(clipped, [np.asarray(x / 5 * bound, dtype) for x in units], rtol=tolerance)
    assert_allclose(
        norm, 5 * size if 5 * size < float(np.finfo(norm.dtype).max) else math.inf, rtol=tolerance
    )


def test_clipping_leaves_small_gradients_exactly_and_shows_bad_ones():
    mixed = [tree(0), tree(1, "float32"), tree(2, "float16")]
    expected = math.hypot(*[each for x in optree.tree_leaves(mixed) for each in x.flat])
    for bound in (100, math.inf):
        clipped, norm = pt.optim.clip_by_global_norm(mixed, bound)
        assert_trees_close(clipped, mixed, rtol=0)
        assert_allclose(norm, expected, rtol=1e-14)
    assert_array_equal(pt.optim.clip_by_global_norm(np.zeros(2), 0)[0], [0, 0])
    for bad in (math.nan, math.inf):
        clipped, norm = pt.optim.clip_by_global_norm(np.asarray([bad, 1]), 1)
        assert_array_equal([norm, clipped[0]], [bad, math.nan])


def test_the_cosine_schedule_is_torchs():
    reference = torch.optim.SGD([torch.zeros(1)], lr=0.3)
    theirs = torch.optim.lr_scheduler.CosineAnnealingLR(reference, 7, eta_min=0.01)
    ours = pt.optim.cosine_schedule(0.3, 10, warmup_steps=3, end=0.01)
    assert_allclose([ours(step) for step in range(3)], [0.1, 0.2, 0.3])
    for step in range(3, 11):
        assert ours(step) == pytest.approx(theirs.get_last_lr()[0])
        reference.step()
        theirs.step()


def _bowl(params, centre):
    xp = pt.array_namespace(centre)
    return xp.sum((params["x"] - centre) ** 2) + (params["y"][0] - 3) ** 2


def test_minimize_on_every_backend(target):
    centre = np.asarray([[1, 2], [3, 4]], "float32")
    start = optree.tree_map(target.array, {"y": (np.zeros((), "float32"),), "x": centre * 0})
    result = pt.optim.minimize(_bowl, start, (target.array(centre),))
    assert all(map(target.is_native, optree.tree_leaves((result.x, result.jac))))
    assert_trees_close(pt.to_numpy(result.x), {"y": (np.asarray(3, "float32"),), "x": centre}, atol=1e-4)


@pytest.mark.parametrize("method", ["BFGS", "Newton-CG", "trust-constr", "Powell", "SLSQP"])
def test_minimize_by_other_methods(method):
    found = pt.optim.minimize(_bowl, {"x": np.zeros(2), "y": [0.0]}, (np.ones(2),), method).x
    assert_trees_close(found, {"x": np.ones(2), "y": [np.asarray(3.0)]}, atol=1e-4)


def test_minimize_passes_bounds_on():
    found = pt.optim.minimize(_bowl, {"y": [0.0], "x": np.zeros(1)}, (ONE,), bounds=[(0, 0.5), (0, 2)]).x
    assert (found["x"].item(), found["y"][0].item()) == (0.5, 2)
