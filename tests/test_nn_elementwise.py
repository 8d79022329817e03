"""Activations, norms and losses: gradients beside torch's, accuracy in the tails, and passes over data."""

import math
import re
from functools import partial

import numpy as np
import pytest
from optional import optional

import portensor as pt
from portensor.transforms import forced

torch, F = optional("torch"), optional("torch.nn.functional")

ACTIVATIONS = (
    "relu relu6 leaky_relu elu celu selu sigmoid logsigmoid silu mish softplus softsign tanhshrink hardtanh "
    "hardsigmoid hardswish hardshrink softshrink glu"
).split()
RNG = np.random.default_rng(0)
LOGITS, IDS = RNG.standard_normal((300, 1000), np.float32), RNG.integers(0, 1000, 300)


def torch_gradients(function, *arrays):
    tensors = [torch.tensor(x, requires_grad=True) for x in arrays]
    return torch.autograd.grad(function(*tensors).sum(), tensors)


def gradients(function, *arrays):
    return pt.grad(lambda *xs: function(*xs).sum(), tuple(range(len(arrays))))(*arrays)


def large_steps(function, *arrays):
    """Return the number of passes as large as the logits or glu's result, and the calls left to the host."""
    plan = pt.explain(function, *arrays)
    sizes = [math.prod(map(int, each.split(" x "))) for each in re.findall(r"pass over ([\d x]+):", plan)]
    hosted = {name for each in re.findall(r"on numpy: (.*)", plan) for name in each.split(", ")}
    return sum(2 * size >= LOGITS.size for size in sizes), hosted


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_have_torchs_gradients_at_every_kink(name):
    x = np.concatenate([np.arange(-50, 50, 0.25), [-800, 800, -1e10, 1e10]])
    (expected,) = torch_gradients(getattr(F, name), x)
    tensor = torch.tensor(x)
    for context in (pt.plain, forced):
        with context():
            ours = getattr(pt.nn, name)
            for (found,) in (gradients(ours, x), gradients(ours, tensor), torch_gradients(ours, x)):
                # torch's hardsigmoid has a float32 sixth for its slope.
                np.testing.assert_allclose(found, expected, 1e-7 if name == "hardsigmoid" else 1e-12, 1e-13)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_have_finite_gradients_at_the_extremes(name):
    x = np.asarray([-3e38, -1e20, -100, -1e-40, 1e-40, 100, 1e20, 3e38, -np.inf, np.inf], np.float32)
    x = np.concatenate([np.ones_like(x), x]) if name == "glu" else x
    for context in (pt.plain, forced):
        with context(), np.errstate(over="ignore"):
            y, pull = pt.vjp(getattr(pt.nn, name), x)
            assert np.isfinite(pull(np.full_like(y, 4))).all()


@pytest.mark.parametrize(
    ("function", "x", "slope"),
    [
        (pt.nn.sigmoid, [-80, 80], [1, 1]),
        (pt.nn.softplus, [-80], [1]),
        (pt.nn.logsigmoid, [80], [1]),
        (pt.nn.silu, [-80], [-79]),
        (pt.nn.elu, [-80], [1]),
        (partial(pt.nn.binary_cross_entropy_with_logits, target=[0, 1], reduction="sum"), [-80, 80], [1, -1]),
    ],
)
def test_gradients_keep_their_digits_in_the_tails(function, x, slope):
    (found,) = gradients(function, np.asarray(x, np.float32))
    np.testing.assert_allclose(found, np.multiply(slope, math.exp(-80)), rtol=2e-6)


@pytest.mark.parametrize("name", [*ACTIVATIONS, "softmin", "quiet_softmax", "rms_norm"])
def test_one_kernel_does_all_the_arithmetic(name):
    assert large_steps(getattr(pt.nn, name), LOGITS) == (1, set())


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1, "weight": np.abs(LOGITS[0])}])
def test_cross_entropy_takes_one_pass_each_way(options):
    loss = partial(pt.nn.cross_entropy, **options)
    assert large_steps(loss, LOGITS, IDS)[0] == 1
    assert large_steps(pt.grad(loss), LOGITS, IDS)[0] == 1  # The loss itself is not needed for this.


@pytest.mark.parametrize("smoothing", [0, 0.2])
@pytest.mark.parametrize("context", [pt.plain, forced])
def test_ignored_rows_reach_neither_gradient(smoothing, context):
    logits, weight = RNG.standard_normal((2, 4, 7)), RNG.uniform(1, 2, 7)
    ids = np.asarray([[1, 6, 0, 0], [3, 0, 2, 2]])
    theirs = partial(F.cross_entropy, ignore_index=0, label_smoothing=smoothing)
    (expected,) = torch_gradients(lambda x: theirs(x.mT, torch.tensor(ids), torch.tensor(weight)), logits)
    loss = partial(pt.nn.cross_entropy, ignore_index=0, label_smoothing=smoothing, axis=-1)
    with context():
        clean = gradients(lambda x, w: loss(x, ids, w), logits, weight)
        logits[ids == 0] = [[np.nan], [np.inf], [-np.inf]]
        spoilt = gradients(lambda x, w: loss(x, ids, w), logits, weight)
    np.testing.assert_allclose(spoilt[0], expected, atol=1e-15)
    np.testing.assert_array_equal(spoilt[1], clean[1])
    assert np.isfinite(spoilt[1]).all()


def test_probabilities_take_part_in_promotion_and_ids_do_not():
    logits = np.zeros((2, 3), np.float32)
    assert pt.nn.cross_entropy(logits, np.asarray([0, 1])).dtype == np.float32
    assert pt.nn.cross_entropy(logits, np.full((2, 3), 1 / 3)).dtype == np.float64
    assert pt.nn.cross_entropy(logits, pt.one_hot(np.asarray([0, 1]), 3)) == pytest.approx(math.log(3))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("kl_div", {"reduction": "batchmean"}),
        ("kl_div", {"reduction": "sum", "log_target": True}),
        ("mse_loss", {"weight": True}),
        ("l1_loss", {"weight": True}),
        ("huber_loss", {"weight": True, "delta": 0.5}),
        ("binary_cross_entropy_with_logits", {"weight": True, "pos_weight": True}),
    ],
)
def test_reduced_losses_and_their_gradients_are_torchs(name, options):
    x, target, weight = RNG.uniform(0.01, 1, (3, 70, 90))
    x = x * 4 - 2
    ours, theirs = (
        partial(
            getattr(module, name), **{k: convert(weight) if "weight" in k else v for k, v in options.items()}
        )
        for module, convert in [(pt.nn, np.asarray), (F, torch.tensor)]
    )
    np.testing.assert_allclose(ours(x, target), theirs(torch.tensor(x), torch.tensor(target)), rtol=1e-13)
    np.testing.assert_allclose(gradients(ours, x, target), torch_gradients(theirs, x, target), 1e-11, 1e-16)


@pytest.mark.parametrize("given", [lambda x: (None, None), lambda x: pt.moments(x, (0, 2, 3))])
def test_batch_norm_trains_as_torchs_does(given):
    x, (weight, bias) = RNG.standard_normal((8, 3, 20, 20)), RNG.standard_normal((2, 3))
    found = gradients(lambda x, *rest: pt.nn.batch_norm(x, *given(x), *rest) ** 3, x, weight, bias)
    expected = torch_gradients(
        lambda x, *rest: F.batch_norm(x, None, None, *rest, True) ** 3, x, weight, bias
    )
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-12)
