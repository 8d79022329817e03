"""Ordinary code that a recording could get silently wrong, or stale."""

import collections
import contextlib
import copy
import dataclasses
import functools
import math
import types

import numpy as np
import pytest
import scipy.stats
import torch
import torch.nn.functional as F
from torch import nn

import portensor as pt
import portensor.numpy as pnp

U = np.ones(4)


def each(name, **cases):
    return pytest.mark.parametrize(name, list(cases.values()), ids=list(cases))


def mat():
    return np.random.default_rng(0).normal(size=(4, 4))


def ten():
    return torch.tensor(mat())


def close(a, b):
    np.testing.assert_allclose(np.asarray(a), np.asarray(b), rtol=1e-5, atol=1e-6)


def same(f, make=mat, *rest):
    """Results and writes equal those of the plain call."""
    a, b = make(), make()
    want = f(a, *rest)
    got = pt.jit(f)(b, *rest)
    if want is not None:
        assert got.shape == want.shape
        close(got, want)
    close(b, a)


def fresh(f, change, x=U):
    j = pt.jit(f)
    j(x)
    change()
    close(j(x), f(x))


@dataclasses.dataclass
class Grid:
    u: np.ndarray
    length: float

    def __post_init__(self):
        self.dx = self.length / len(self.u)


def test_dataclass_argument_with_derived_attribute():
    j = pt.jit(lambda g: g.u / g.dx)
    j(Grid(U, 1.0))
    close(j(Grid(U, 2.0)), U / 0.5)


def test_dataclass_result_with_derived_attribute():
    j = pt.jit(lambda x, a: Grid(x * 2, a))
    j(U, 1.0)
    dx = j(U, 2.0).dx
    assert (type(dx), dx) == (float, 0.5)


def test_inner_jit_function_reads_a_rebound_variable():
    scale = 1.0
    inner = pt.jit(lambda x: x * scale)
    outer = pt.jit(lambda x: inner(x) + 1)
    outer(U)
    scale = 2.0
    close(outer(U), U * 2 + 1)


@each("f", std=lambda x: x[x > 0].std(), var=lambda x: x[x > 0].var())
def test_torch_masked_std_is_unbiased(f):
    same(f, ten)


def test_torch_masked_max_with_indices_is_refused():
    with pytest.raises(pt.JitError, match="boolean index"):
        pt.jit(lambda x: x[x[:, 0] > -9].max(0)[0])(ten())


@each(
    "write",
    relu=lambda y: F.relu(y, inplace=True),
    module=nn.ReLU(True),
    relu_=torch.relu_,
    leaky=lambda y: F.leaky_relu(y, inplace=True),
)
def test_torch_in_place_activation(write):
    def f(x):
        y = x * 2
        write(y)
        return y

    same(f, ten)


@each(
    "write",
    unsqueeze_=lambda y: y.unsqueeze_(0),
    t_=lambda y: y.t_(),
    transpose_=lambda y: y.transpose_(0, 1),
    resize_=lambda y: y.resize_(16),
)
def test_torch_in_place_shape_method(write):
    def f(x):
        y = x * 2
        write(y)
        return y

    with pytest.raises(pt.JitError, match="changes the shape"):
        pt.jit(f)(ten())


@each("view", contiguous=lambda x: x.contiguous(), type_as=lambda x: x.type_as(x))
def test_torch_write_through_a_no_op_conversion(view):
    def f(x):
        view(x).mul_(3)

    same(f, ten)


def test_nan_to_num_in_place():
    def f(x):
        np.nan_to_num(x, copy=False)

    same(f, lambda: np.array([1.0, np.nan]))


def test_write_through_einsum_diagonal():
    def f(x):
        np.einsum("ii->i", x)[:] += 1

    same(f)


def test_captured_array_elements_in_a_built_array():
    w = np.arange(1.0, 5)
    fresh(lambda x: x * w + pnp.array([w[0], w[1]]).sum(), lambda: np.add(w, 1, out=w))


@each(
    "make",
    defaultdict=lambda: collections.defaultdict(float),
    deque=lambda: collections.deque([1.0]),
    userdict=lambda: collections.UserDict({0: 1.0}),
    chainmap=lambda: collections.ChainMap({0: 1.0}),
    long_list=lambda: [1.0] * 5000,
    long_dict=lambda: dict.fromkeys(range(5000), 1.0),
)
def test_item_of_a_container(make):
    p = make()
    fresh(lambda x: x * p[0], lambda: p.__setitem__(0, 5.0))


def test_read_in_getitem():
    class Config:
        def __init__(self):
            self.d = {"k": 1.0}

        def __getitem__(self, k):
            return self.d[k]

    c = Config()
    fresh(lambda x: x * c["k"], lambda: c.d.update(k=2.0))


def test_read_in_a_constructor():
    box = {"g": 1.0}

    class Model:
        def __init__(self):
            self.g = box["g"]

    fresh(lambda x: x * Model().g, lambda: box.update(g=2.0))


def test_attribute_that_appears_later():
    class Config:
        pass

    c = Config()
    fresh(lambda x: x * getattr(c, "gain", 1.0), lambda: setattr(c, "gain", 2.0))


def test_function_attribute():
    def g(x):
        return x * g.gain

    g.gain = 1.0
    fresh(lambda x: g(x), lambda: setattr(g, "gain", 2.0))


def test_singledispatch():
    box = {"g": 1.0}

    @functools.singledispatch
    def g(x):
        return x * box["g"]

    fresh(lambda x: g(x), lambda: box.update(g=2.0))


def test_import_inside_the_function(tmp_path, monkeypatch):
    (tmp_path / "my_settings.py").write_text("GAIN = 1.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    import my_settings as module

    def f(x):
        from my_settings import GAIN

        return x * GAIN

    fresh(f, lambda: setattr(module, "GAIN", 2.0))


@each(
    "change",
    eps=lambda m: setattr(m[0], "eps", 1.0),
    hook=lambda m: m.register_forward_hook(lambda m, i, o: o * 2),
)
def test_torch_module_setting(change):
    m = nn.Sequential(nn.BatchNorm1d(4)).eval()
    with torch.no_grad():
        fresh(lambda x: m(x), lambda: change(m), ten().float())


def test_dict_argument_in_another_order():
    j = pt.jit(lambda d: np.concatenate(list(d.values())))
    j({"a": U, "b": U * 2})
    close(j({"b": U * 2, "a": U}), np.r_[U * 2, U])


def test_caught_zero_division():
    def f(x, a):
        try:
            return x * (1 / a)
        except ZeroDivisionError:
            return x * 0

    j = pt.jit(f)
    j(U, 0.0)
    close(j(U, 2.0), U / 2)


@each(
    "draw", scipy=lambda: scipy.stats.norm.rvs(size=4), local=lambda: np.random.default_rng().normal(size=4)
)
def test_frozen_draw(draw):
    with pytest.raises(pt.JitError, match="drew from a generator"):
        pt.jit(lambda x: x + draw())(U)


@pytest.mark.parametrize(
    ("is_array", "make"),
    [
        (lambda x: isinstance(x, np.ndarray), mat),
        (torch.is_tensor, ten),
        (lambda x: isinstance(x[0, 0], float), mat),
    ],
    ids=["numpy", "torch", "scalar"],
)
def test_isinstance(is_array, make):
    same(lambda x: x * 2 if is_array(x) else x * 3, make)


def test_other_tests_of_a_tensors_class():
    def f(x):
        match x:
            case torch.Tensor():
                x = x + 1
        return x * (x.__class__ is torch.Tensor) + isinstance(torch.split(x, 1)[0], (int, torch.Tensor))

    same(f, ten)


TORCH_SIZES = """
torch.chunk(x, n, 1)[0]
torch.split(x, n, 1)[0]
torch.narrow(x, 1, n, 2)
torch.select(x, 1, n)
torch.transpose(x, n - 2, n - 3)
torch.unsqueeze(x[None], n)
torch.roll(x, n)
torch.sum(x[None, None], n)
torch.topk(x, n)[0]
torch.add(x, x, alpha=n)
torch.full_like(x, n)
x.chunk(n, 1)[0]
x.split(n, 1)[0]
x.tensor_split(n, 1)[0]
x.view(n, -1)
x.unflatten(1, (n, -1))
x.diagonal(n)
x.unfold(1, n, 1)
x.new_zeros(n)
x[:, :n]
x[:, n]
"""
NUMPY_SIZES = """
np.split(x, n, 1)[0]
np.array_split(x, n[None], 1)[0]
np.diagonal(x, n)
np.swapaxes(x, n - 2, n - 3)
np.rot90(x, n)
np.linalg.matrix_power(x[:, :2], n)
np.diff(x, n)
np.lib.stride_tricks.sliding_window_view(x, n, axis=1)
x.reshape(n, -1)
"""


@pytest.mark.parametrize(
    ("xp", "expression"),
    [
        (xp, line)
        for xp, lines in [(torch, TORCH_SIZES), (np, NUMPY_SIZES)]
        for line in lines.split("\n")
        if line
    ],
    ids=lambda each: getattr(each, "__name__", each),
)
def test_a_size_in_an_array_is_followed_or_refused(xp, expression):
    f, x = eval(f"lambda x, n: {expression}"), xp.asarray(np.arange(12.0).reshape(2, 6))
    captured = xp.asarray(3)
    given, capturing = pt.jit(f), pt.jit(lambda x: f(x, captured))
    np.testing.assert_array_equal(pt.jit(lambda x: f(x, xp.asarray(3)))(x), f(x, captured), strict=True)
    for size in (3, 2):
        captured[...] = size
        for call in (lambda: capturing(x), lambda: given(x, captured + 0)):
            with contextlib.suppress(pt.JitError):
                np.testing.assert_array_equal(call(), f(x, captured), strict=True)


def test_a_view_like_an_integer_tensor():
    labels = torch.arange(6)
    close(
        pt.jit(lambda x, y: x.view_as(y) + x[0, 0].expand_as(y))(torch.ones(2, 3), labels), 2 * torch.ones(6)
    )


def test_requires_grad():
    x = ten().requires_grad_()
    close(pt.jit(lambda x: x * 2 if x.requires_grad else x * 3)(x).detach(), ten() * 2)


def test_scan_body_that_writes_to_a_plain_array():
    def f(x):
        t = np.zeros(4)

        def body(c, _):
            t[:] += 1
            return c + t, None

        return pt.scan(body, x, None, length=3)[0]

    with pytest.raises(pt.JitError, match="the body changed the content of t"):
        pt.jit(f)(mat())


def test_gradient_of_std_of_one_selected_element():
    g, x = pt.grad(lambda x: x[x > 0].std()), np.array([-1.0, 2.0])
    close(pt.jit(g)(x), g(x))


def test_ravel_of_a_column_gather_is_a_copy():
    def f(x):
        y = x[:, [0, 2]]  # NumPy lays this out in Fortran order
        y.ravel()[1] = 9
        return y

    same(f)


@each(
    "f",
    full=lambda x, a: torch.full((4,), a) * x,
    full_like=lambda x, a: torch.full_like(x, a),
    tensor=lambda x, a: torch.tensor(a) * x,
    as_tensor=lambda x, a: torch.as_tensor(a) * x,
    constant_=lambda x, a: nn.init.constant_(x * 1, a),
)
def test_python_number_given_to_torch(f):
    same(f, ten, 0.5)


def test_attribute_dict():
    class AttrDict(dict):
        __getattr__ = dict.__getitem__

    p = AttrDict(a=2.0)
    same(lambda x: x * p.a)


def test_masked_integer_power_ignores_unselected_elements():
    def f(i):
        i[i >= 0] = 2 ** i[i >= 0]

    same(f, lambda: np.arange(-2, 3))


def test_transformer_layer():
    m = nn.TransformerEncoderLayer(4, 2, 8).eval()
    with torch.no_grad():
        same(lambda x: m(x), lambda: ten().float())


def test_assign_real_and_imag():
    def f(x):
        z = pnp.empty(x.shape, complex)
        z.real = x
        z.imag = 1
        return z

    same(f)


@each(
    "f",
    phase=lambda x, t: x * np.exp(1j * t),
    power=lambda x, t: abs(x) ** t,
    clip=lambda x, t: np.clip(x, min=-t),
)
def test_a_number_that_varies_records_once(f):
    runs = []
    jitted = pt.jit(lambda *args: runs.append(None) or f(*args))
    for t in (0.3, 0.7, 1.1):
        close(jitted(mat(), t), f(mat(), t))
    assert len(runs) == 1


@each("make", number=float, tensor=lambda k: torch.full((3,), k))
def test_torchs_backward_pass_uses_what_the_forward_pass_captured(make):
    state, w = types.SimpleNamespace(), torch.ones(3, requires_grad=True)
    f, loss = pt.jit(lambda w: w * state.scale), 0
    for k in (1.0, 2.0, 3.0):
        state.scale = make(k)
        loss = loss + f(w).sum()
    with pytest.raises(pt.JitError, match="between the forward and the backward"):
        torch.autograd.grad(loss, w, create_graph=True)
    loss.backward()
    assert (loss.item(), w.grad.tolist()) == (18, [6, 6, 6])


def test_torch_notices_a_write_to_a_captured_tensor_before_the_backward_pass():
    scale = torch.ones(3)
    loss = pt.jit(lambda w: (w * scale).sum())(torch.ones(3, requires_grad=True))
    scale += 1
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_a_recording_that_is_not_replayed_leaves_a_generator_alone():
    def f(w, rng):
        return (w * rng.normal(size=8)).sum()

    w = torch.ones(8, dtype=torch.float64, requires_grad=True)
    found, wanted = (g(w, pt.random.default_rng(0, like=w)).item() for g in (pt.jit(f), f))
    assert found == pytest.approx(wanted)


def test_each_call_returns_its_own_copy_of_an_object_that_the_function_made():
    base, shared = pt.random.default_rng(0), types.SimpleNamespace()
    f = pt.jit(lambda x: (x * 2, base.fold_in(1), types.SimpleNamespace(log=[], shared=shared), base))
    for _ in range(2):
        _, rng, made, same = f(U)
        assert rng.random() == base.fold_in(1).random()
        assert made.log == []
        assert made.shared is shared
        assert same is base
        made.log.append(1)


@each("use", copy=copy.copy, deepcopy=copy.deepcopy, state=lambda rng: rng.state)
def test_the_state_of_a_generator_from_outside_is_refused(use):
    rng = pt.random.default_rng(0)
    for f in (lambda x, given: (use(given), x)[1], lambda x, _: (use(rng), x)[1]):
        with pytest.raises(TypeError, match="differs for each call"):
            pt.jit(f)(U, rng)


def test_eigenvalues_are_complex_whatever_the_values():
    f = pt.jit(np.linalg.eigvals)
    for a in (mat(), mat() + mat().T):
        assert f(a).dtype == np.complex128
        np.testing.assert_allclose(f(a), np.linalg.eigvals(a))


def test_autocast_inside_the_function_holds():
    torch = pytest.importorskip("torch")

    def square(a):
        with torch.autocast("cpu"):
            return a @ a

    assert pt.jit(square)(torch.ones(3, 3)).dtype == torch.bfloat16


def test_an_empty_array_may_be_written():
    def bump(a):
        a += 1
        return a

    assert pt.jit(bump)(np.zeros((2, 13, 0))).shape == (2, 13, 0)


def _first_of(values):
    return values[0].item()


def _through_a_name(x, w):
    scale = w.sum()
    return x * w * int(scale)


@pytest.mark.parametrize(
    "make",
    [
        lambda w: lambda x: x * w * float(w[0]),
        lambda w: lambda x: x * w * math.exp(w.mean()),
        lambda w: lambda x: x * w if w[0] > 2 else x + w,
        lambda w: lambda x: x * w * _first_of(w),
        lambda w: lambda x: _through_a_name(x, w),
        lambda w: lambda x: x * w * sum([float(each) for each in w]),
    ],
)
def test_a_number_from_a_captured_array_is_not_stale(make):
    function = make(w := np.ones(3))
    jitted, x = pt.jit(function), np.ones(3)
    jitted(x)
    w[0] = 3
    np.testing.assert_allclose(jitted(x), function(x))


def test_the_shape_of_a_captured_array_does_not_tie_a_recording_to_its_values():
    layers, runs = [np.eye(3), np.eye(3)], []

    @pt.jit
    def model(x):
        runs.append(0)
        for number, w in enumerate(layers):
            x = x @ w / float(w.shape[0])
            if number < len(layers) - 1 and w is not None:
                x = np.tanh(x)
        return x

    before = model(np.ones(3))
    layers[1] *= 2
    np.testing.assert_allclose(model(np.ones(3)), 2 * before)
    assert len(runs) == 1


@pytest.mark.parametrize("folder", ["site-packages", "dist-packages"])
def test_a_package_in_another_site_folder_is_not_searched(folder, tmp_path, monkeypatch):
    from portensor.transforms.reach import Reach

    (home := tmp_path / folder).mkdir()
    (home / f"library_in_{folder[:4]}.py").write_text("INNER = 2\ndef double(x): return x * INNER\n")
    monkeypatch.syspath_prepend(home)
    library = __import__(f"library_in_{folder[:4]}")
    assert [name.label for name in Reach(lambda x: library.double(x)).names] == ["library"]
