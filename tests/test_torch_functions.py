"""torch's functions on traced tensors, against torch. The cases come from the table that dispatches."""

import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import portensor as pt
from portensor.frontend.decompositions.torch_functions import TORCH_FUNCTIONS, TORCH_INSTEAD, torch_function
from portensor.transforms import forced

torch = pytest.importorskip("torch")
F = torch.nn.functional
ROOT = Path(__file__).parent.parent
SHAPES = {"x": (4, 6), "y": (4, 6), "p": (4, 6), "v": (6,), "c": (4,)}
SHAPES |= {"x1": (2, 4, 6), "x2": (2, 4, 5, 6), "x3": (2, 4, 3, 4, 3)}
SHAPES |= {f"w{rank}": (4, 4, *[3] * rank) for rank in (1, 2, 3)}
CASES = [(entry.name, example) for entry in TORCH_FUNCTIONS.values() for example in entry.examples]
IDS = torch.tensor([1, 3, 0, 1])


def drawn(name, seed=0):
    generator = torch.Generator().manual_seed(100 * seed + list(SHAPES).index(name))
    x = torch.randn(SHAPES[name], generator=generator, dtype=torch.float64)
    return x.sigmoid() if name == "p" else x


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-7, atol=1e-7)


def case(name, example):
    """Return a function of the tensors that an example names, and their names."""
    function = torch_function(name) or (lambda x, *args, **kwargs: getattr(x, name[1:])(*args, **kwargs))
    code = compile(f"function({example})", name, "eval")
    names = [each for each in code.co_names if each in SHAPES]

    def f(*tensors):
        given = dict(zip(names, tensors, strict=True))
        result = eval(code, {"function": function, "torch": torch, "ids": IDS, **given})
        return result[0] + result[1] if isinstance(result, tuple) else result

    return f, names


@pytest.mark.parametrize(("name", "example"), CASES)
def test_derivatives_and_batches_are_torchs(name, example):
    f, names = case(name, example)
    given, others = ([drawn(each, seed) for each in names] for seed in (0, 1))
    leaves = [x.clone().requires_grad_() for x in given]
    expected = f(*leaves)
    cotangent = torch.linspace(-1, 2, expected.numel(), dtype=expected.dtype).reshape(expected.shape)
    gradients = torch.autograd.grad(expected, leaves, cotangent, materialize_grads=True)

    value, pullback = pt.vjp(f, *given)
    close(value, expected.detach())
    close(list(pullback(cotangent)), list(gradients))
    slope = pt.jvp(f, tuple(given), tuple(others))[1]
    close((slope * cotangent).sum(), sum((a * b).sum() for a, b in zip(gradients, others, strict=True)))
    batch = [torch.stack(pair) for pair in zip(given, others, strict=True)]
    close(pt.vmap(f)(*batch), torch.stack([f(*given), f(*others)]))


@pytest.mark.parametrize("name", TORCH_FUNCTIONS)
def test_compiled_calls_give_torchs_values_and_layouts(name):
    f, names = case(name, TORCH_FUNCTIONS[name].examples[0])
    replayed = pt.jit(f)
    for seed in (0, 1):
        given = [drawn(each, seed) for each in names]
        close(replayed(*given), f(*given))
    with forced():
        fused = pt.fuse(f)(*given)
    close(fused, f(*given))
    assert fused.is_contiguous() == f(*given).is_contiguous()


@pytest.mark.parametrize("name", TORCH_FUNCTIONS)
def test_signatures_and_defaults_are_torchs(name):
    def listed(function):
        return [(each.name, each.default) for each in inspect.signature(function).parameters.values()]

    if not inspect.isfunction(theirs := torch_function(name)) or "args" in dict(listed(theirs)):
        pytest.skip("torch does not give this function's signature")
    assert listed(TORCH_FUNCTIONS[name].function)[: len(listed(theirs))] == listed(theirs)


def test_every_function_is_restated_or_said_to_be_left_out():
    own = ("torch.nn.functional", "torch._C._nn", "torch._jit_internal", "torch")
    names = {
        name.removesuffix("_")
        for name, f in vars(F).items()
        if name[0].islower() and inspect.isroutine(f) and f.__module__ in own
    }
    # The first three call methods that are restated, or have no derivative.
    known = {"sigmoid", "tanh", "one_hot", "assert_int_or_pair", "boolean_dispatch"}
    known |= {name[2:] + end for name in (*TORCH_FUNCTIONS, *TORCH_INSTEAD) for end in ("", "_with_indices")}
    assert names <= known
    assert {f"F.{name}" for name in pt.nn.__all__ if hasattr(F, name)} - {
        "F.sigmoid"
    } <= TORCH_FUNCTIONS.keys()


def test_the_manual_lists_the_table():
    subprocess.run([sys.executable, ROOT / "tools/write_torch_lists.py", "--check"], check=True)


def network():
    torch.manual_seed(0)
    nn = torch.nn
    layers = [nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(8, 5), nn.LayerNorm(5), nn.GELU(), nn.Dropout(0.0)).double()


@pytest.mark.parametrize(
    ("training", "transform"), [(True, None), (False, None), (False, pt.jit), (True, pt.fuse)]
)
def test_modules_have_gradients_and_keep_their_statistics(training, transform):
    ours, theirs, x = network().train(training), network().train(training), drawn("x2")

    ours.requires_grad_(False)
    gradient = (transform or (lambda f: f))(pt.grad(lambda x: F.cross_entropy(ours(x), IDS[:2])))(x)
    F.cross_entropy(theirs(x.requires_grad_()), IDS[:2]).backward()
    close(gradient, x.grad)
    close(dict(ours.named_buffers()), dict(theirs.named_buffers()))


@pytest.mark.parametrize(
    "write",
    [
        lambda y: F.elu(y, 0.5, True),
        lambda y: F.leaky_relu_(y, 0.2),
        lambda y: F.threshold_(y, 0.5, 2.0),
        lambda y: F.relu_(y),
        lambda y: y.sigmoid_(),
        lambda y: F.dropout(y, training=False).mul_(3),
    ],
)
def test_writes_in_place_reach_other_views(write):
    def f(x):
        y = x * 2
        write(y[1:])
        return (y * x).sum()

    x = drawn("x")
    close(pt.grad(f)(x), torch.func.grad(f)(x))
    for transform in (pt.jit, pt.fuse):
        close(transform(f)(x), f(x))
    close(pt.vmap(f)(x[None])[0], f(x))


@pytest.mark.parametrize("transform", [pt.fuse, pt.jit])
def test_torch_keeps_its_errors_and_its_other_signatures(transform):
    x, c = drawn("x2"), drawn("c") ** 2
    with forced():
        with pytest.raises(RuntimeError, match="normalized_shape"):
            transform(lambda x: F.layer_norm(x, (5,)))(x)
        assert transform(F.relu)(IDS).dtype == torch.int64

    def f(x):
        return torch.batch_norm(x, c, 2 * c, 3 * c, 4 * c, False, 0.1, 1e-5, False)

    close(pt.vmap(f)(x[None])[0], f(x))


def test_autocast_keeps_its_dtypes():
    x = drawn("x").float()
    with torch.autocast("cpu"):
        assert pt.vmap(lambda row: F.linear(row, x))(x).dtype == F.linear(x, x).dtype


@pytest.mark.parametrize(
    ("f", "advice"),
    [
        (lambda x: F.dropout(x), "call pt.nn.dropout with a generator"),
        (lambda x: F.pdist(x), r"Use pt.cdist\(x, x\) instead"),
        (lambda x: F.adaptive_max_pool1d(x, 2), "Use pt.nn.max_pool2d"),
        (
            lambda x: F.embedding(IDS, x, scale_grad_by_freq=True),
            "scale_grad_by_freq must keep their defaults",
        ),
        (lambda x: x.unfold(0, 2, 1), "Use pt.sliding_window instead"),
        (lambda x: x.topk(2).values, "Use pt.top_k instead"),
        (lambda x: torch.cdist(x, x, p=1), "torch.cdist works on tensors .* p must be 2"),
        (lambda x: torch.logaddexp2(x, x), "The nearest names that work are torch.logaddexp"),
    ],
)
def test_a_refusal_names_what_works(f, advice):
    with pytest.raises(pt.GradientError, match=advice):
        pt.grad(lambda x: f(x).sum())(drawn("x"))


@pytest.mark.parametrize(
    "make",
    [
        lambda p: torch.distributions.Normal(p, p + 1),
        lambda p: torch.distributions.Gamma(p, 2 * p),
        lambda p: torch.distributions.StudentT(5 * p, p, p),
        lambda p: torch.distributions.Beta(p, 1 + p),
        lambda p: torch.distributions.NegativeBinomial(3 * p, p, validate_args=False),
        lambda p: torch.distributions.Poisson(p, validate_args=False),
        lambda p: torch.distributions.MultivariateNormal(p, p.mT @ p + p[0].diag(), validate_args=False),
    ],
)
def test_log_densities_of_torchs_distributions(make):
    def f(p):
        return make(p).log_prob(drawn("p", 1)).sum()

    close(pt.grad(f)(drawn("p")), torch.func.grad(f)(drawn("p")))


@pytest.mark.parametrize("transform", [lambda f: f, pt.fuse])
def test_the_namespace_keeps_torchs_own_forms_of_special_functions(transform):
    def f(p, ids):
        xp = pt.array_namespace(p)
        return xp.logit(p, eps=0.3), xp.logit(p, 0.4), xp.digamma(ids + 1), xp.erfinv(ids // 3)

    p = drawn("p")
    with forced():
        found = transform(f)(p, IDS)
    expected = torch.logit(p, 0.3), torch.logit(p, 0.4), torch.digamma(IDS + 1), torch.erfinv(IDS // 3)
    torch.testing.assert_close(found, expected)
