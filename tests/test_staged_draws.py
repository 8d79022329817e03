"""Transforms that run Python once must not silently repeat a draw."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from optional import optional

import portensor as pt
from portensor.backends import staging

jax, torch = optional("jax"), optional("torch")
X = np.ones((2, 32), "float32")
default_rng = pt.random.default_rng
OUTSIDE = default_rng(5)

#: Each runs a function of a row over the rows of x.
IN_JAX = {
    "jit": lambda f, x: jax.jit(f)(x[0]),
    "jit of grad": lambda f, x: jax.jit(jax.grad(lambda x: f(x).sum()))(x[0]),
    "scan": lambda f, x: jax.lax.scan(lambda carry, row: (carry, f(row)), 0, x),
    "fori_loop": lambda f, x: jax.lax.fori_loop(0, 2, lambda _, row: f(row), x[0]),
    "cond": lambda f, x: jax.lax.cond(True, f, f, x[0]),
    "vmap": lambda f, x: jax.vmap(f)(x),
    "vmap of grad": lambda f, x: jax.vmap(jax.grad(lambda x: f(x).sum()))(x),
    "checkpoint": lambda f, x: jax.grad(jax.checkpoint(lambda x: f(x).sum()))(x[0]),
}
DRAWS = [
    lambda rng, x: pt.nn.dropout(x, rng=rng),
    lambda rng, x: x + rng.normal(size=32, dtype="float32"),
    lambda rng, x: x + rng.integers(9, size=32, dtype="int32"),
    lambda rng, x: x + rng.spawn(1)[0].random(32, "float32"),
    lambda rng, x: x + pt.random.kaiming_uniform(rng, (1, 32), dtype="float32")[0],
]


def refused():
    return pytest.raises(TypeError, match=r"made outside .* rng\.fold_in\(step\)")


@pytest.mark.parametrize("transform", IN_JAX)
def test_jax_refuses_a_generator_from_outside(transform):
    x = jax.numpy.asarray(X)
    for rng in (default_rng(0, like=x), default_rng(0)):
        for draw in DRAWS:
            with refused():
                IN_JAX[transform](lambda row, draw=draw, rng=rng: draw(rng, row), x)
        assert rng.state["calls"] == 0


def test_a_generator_belongs_to_the_body_that_made_it():
    def inside(transform, seed, x):
        rng = default_rng(seed, like=x)
        return transform(lambda row: pt.nn.dropout(row, rng=rng), x)

    def slope(f, x):
        return jax.grad(lambda row: f(row).sum())(x[0])

    x, wanted = jax.numpy.asarray(X), pt.nn.dropout(X[0], rng=default_rng(0))
    assert_array_equal(jax.jit(lambda x: inside(slope, 0, x))(x), wanted)
    for transform, seed in ((IN_JAX["scan"], 0), (IN_JAX["vmap"], 0), (slope, None)):
        with refused():
            jax.jit(lambda x, transform=transform, seed=seed: inside(transform, seed, x))(x)


def test_jax_grad_draws_anew_on_each_call():
    x = jax.numpy.asarray(X[0])
    rng, same = pickle.loads(pickle.dumps(default_rng(0))), default_rng(0)
    slope = jax.grad(lambda x: pt.nn.dropout(x, rng=rng).sum())
    for _ in range(2):
        assert_array_equal(slope(x), pt.nn.dropout(X[0], rng=same))


def test_jit_is_still_noticed_without_jaxs_private_names(monkeypatch):
    monkeypatch.setattr(staging, "_jax_trace", lambda: jax.no_such_name)
    x, rng = jax.numpy.asarray(X), default_rng(0)
    with refused():
        IN_JAX["jit"](lambda row: pt.nn.dropout(row, rng=rng), x)
    assert_array_equal(rng.random(3), default_rng(0).random(3))


def folded(x, step):
    rng = OUTSIDE.fold_in(step)
    return pt.nn.dropout(x, rng=rng) + rng.integers(9, size=32, dtype="int32")


def test_fold_in_gives_the_same_numbers_traced_or_not():
    x, steps = jax.numpy.asarray(X), jax.numpy.asarray([0, -3])
    wanted = [folded(X[0], step) for step in (0, -3)]
    assert not np.array_equal(*wanted)
    assert_array_equal(jax.lax.map(lambda pair: folded(*pair), (x, steps)), wanted)
    assert_array_equal(jax.vmap(folded)(x, steps), wanted)


def test_fold_in_depends_on_the_key_and_the_number_alone(target):
    rng = default_rng(1)
    first = rng.fold_in(7).state
    assert rng.state["calls"] == 0
    children = [child.state for child in rng.spawn(8)]
    assert rng.fold_in(target.array(np.asarray(7, "int32"))).state == first
    assert first not in [*children, rng.fold_in(8).state, default_rng(2).fold_in(7).state]


@pytest.mark.parametrize("number", [0.5, True, np.ones(2, int), np.asarray(1.0)])
def test_fold_in_takes_one_integer(number):
    with pytest.raises(TypeError, match=r"fold_in: number must be (an|one) integer"):
        default_rng(0).fold_in(number)


def exported(function, *args):
    module = type("Module", (torch.nn.Module,), {"forward": lambda self, x, step: function(x, step)})
    return torch.export.export(module(), args).module()


def mapped(function, *args):
    return lambda x, step: torch.vmap(function)(x[None], step[None])[0]


@pytest.mark.filterwarnings(
    "ignore:.*torch.jit.trace.* is deprecated", "ignore:.*might cause the trace to be"
)
@pytest.mark.filterwarnings(
    "ignore:torch.as.*tensor results are registered as constants", "ignore:torch.asarray"
)
@pytest.mark.parametrize("stage", [exported, mapped, lambda f, *args: torch.jit.trace(f, args)])
def test_torchs_tracers_need_fold_in_too(stage):
    x, step = torch.ones(32), torch.tensor(0)
    with refused():
        stage(lambda x, step: pt.nn.dropout(x, rng=OUTSIDE) + step, x, step)(x, step)
    assert_array_equal(stage(folded, x, step)(x, step + 4), folded(X[0], 4))
