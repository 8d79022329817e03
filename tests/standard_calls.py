"""A call, or several, of each differentiable function of the standard, on inputs where it is smooth."""

from typing import NamedTuple

import numpy as np


class Case(NamedTuple):
    name: str
    #: Takes the namespace and the arrays.
    function: object
    shapes: list
    #: "r" if it takes real arrays, "c" if it takes complex ones.
    kinds: str
    low: float
    high: float


CASES = []


def case(name, function, *shapes, kinds="rc", low=-2.0, high=2.0):
    CASES.append(Case(name, function, list(shapes), kinds, low, high))


def calling(name, *args, **options):
    """Return a function that calls ``name`` on its arrays, followed by ``args``."""

    def function(xp, *arrays):
        for part in name.split("."):
            xp = getattr(xp, part)
        return xp(*arrays, *args, **options)

    return function


def simple(name, *shapes, args=(), kinds="rc", low=-2.0, high=2.0, **options):
    label = " ".join([name, *map(str, args), *(f"{k}={v}" for k, v in options.items()), *map(str, shapes)])
    case(label, calling(name, *args, **options), *shapes, kinds=kinds, low=low, high=high)


def constant(xp, values, like):
    return xp.asarray(values, device=getattr(like, "device", None))


def h(xp, x):
    return xp.conj(xp.matrix_transpose(x))


def well_conditioned(xp, x):
    return x + 6 * xp.eye(*x.shape[-2:], dtype=x.dtype, device=getattr(x, "device", None))


def spread_out(xp, x):
    """Make the singular values and eigenvalues distinct."""
    steps = xp.astype(xp.arange(1, x.shape[-1] + 1, device=(device := getattr(x, "device", None))), x.dtype)
    return x * 0.3 + xp.eye(*x.shape[-2:], dtype=x.dtype, device=device) * steps * 2


def hermitian(xp, x):
    return spread_out(xp, x) + h(xp, spread_out(xp, x))


for name in "abs asinh atan conj cos cosh exp expm1 negative positive real sign sin sinh square".split():
    simple(name, (2, 3), low=0.2, high=0.8)
for name in "acos asin atanh tan tanh".split():
    simple(name, (2, 3), low=-0.6, high=0.6)
for name in "acosh log log10 log1p log2 reciprocal sqrt".split():
    simple(name, (2, 3), low=1.3, high=3)
for name in "abs ceil erf erfc floor round sign trunc".split():
    simple(name, (4,), kinds="r", low=-0.45, high=-0.1)
simple("imag", (3,), kinds="c")
for name in "add divide multiply pow subtract".split():
    simple(name, (2, 1, 3), (4, 1), low=0.5, high=2)
    case(f"{name} by a scalar", lambda xp, x, name=name: getattr(xp, name)(x, 1.5), (3,), low=0.5)
    case(f"{name} of a scalar", lambda xp, x, name=name: getattr(xp, name)(1.5, x), (3,), low=0.5)
for name in "atan2 copysign floor_divide hypot logaddexp maximum minimum nextafter remainder".split():
    simple(name, (2, 3), (3,), kinds="r")
    case(f"{name} by a scalar", lambda xp, x, name=name: getattr(xp, name)(x, 0.7), (3,), kinds="r")
case("operators", lambda xp, a, b: (-a + b) * (a - 2) / (+b) ** 2 + 2**a + abs(a) ** 3, (3,), (), low=0.5)
case("mod", lambda xp, a, b: a % b + 5 % b + a // b, (3,), (3,), kinds="r", low=0.5)
case("where", lambda xp, a, b: xp.where(xp.real(a) > 0, a, b), (2, 3), (3,))
case(
    "clip", lambda xp, x, a, b: xp.clip(x, min=a / 4 - 0.5, max=b / 4 + 0.5), (3, 4), (4,), (3, 1), kinds="r"
)
case("clip by scalars", lambda xp, x: xp.clip(x, -1, 1) + xp.clip(x, max=0.5), (3, 4), kinds="r")
case("real and complex", lambda xp, x: xp.exp(xp.astype(x, xp.complex64) * 1j) * x, (3,), kinds="r")

for options in ({}, {"axis": 1}, {"axis": (0, -1), "keepdims": True}):
    for name in ("sum", "prod", "mean"):
        simple(name, (2, 3, 2), **options)
    for name in ("max", "min", "var", "std"):
        simple(name, (2, 3, 2), kinds="r", **options)
simple("var", (4, 3), kinds="r", axis=0, correction=1)
simple("sum", ())
for name in ("cumulative_sum", "cumulative_prod"):
    simple(name, (7,))
    simple(name, (3, 2), axis=0, include_initial=True)
    simple(name, (2, 5), axis=-1)
simple("diff", (3, 4), axis=0)
simple("diff", (5,), n=2)
case("diff with ends", lambda xp, x, a, b: xp.diff(x, n=2, prepend=a, append=b), (2, 3), (2, 1), (2, 2))

simple("reshape", (2, 3), args=((3, -1),))
simple("permute_dims", (2, 3, 4), args=((2, 0, 1),))
simple("moveaxis", (2, 3, 4), args=((0, 1), (-1, 0)))
simple("matrix_transpose", (2, 3, 4))
simple("broadcast_to", (3, 1), args=((2, 3, 4),))
simple("broadcast_arrays", (3, 1), (4,))
simple("expand_dims", (2, 3), axis=-2)
simple("squeeze", (2, 1, 3), axis=1)
simple("flip", (2, 3), axis=1)
simple("flip", (2, 3))
simple("roll", (2, 3), args=(2,))
simple("roll", (2, 3), args=((1, -1),), axis=(0, 1))
simple("tile", (2, 3), args=((2, 1, 2),))
simple("tile", (2, 3), args=((2,),))
simple("tril", (2, 3, 4), k=1)
simple("triu", (3, 3), k=-1)
simple("unstack", (2, 3), axis=1)
simple("meshgrid", (2,), (3,), (2,))
simple("meshgrid", (2,), (3,), indexing="ij")
simple("asarray", (2,), copy=True)
case("attributes", lambda xp, x: x.T @ x.mT.mT, (2, 3))
case("one piece", lambda xp, x: xp.unstack(x)[1], (3, 2))
case("concat", lambda xp, a, b: xp.concat([a, b, xp.ones_like(a), a], axis=-1), (2, 3), (2, 1))
case("concat flat", lambda xp, a, b: xp.concat((a, b), axis=None), (2, 3), (2,))
case("stack", lambda xp, a, b: xp.stack([a, b, a], axis=1), (2, 3), (2, 3))

for key in (1, (..., -1), (slice(1, None), None, slice(None, None, 2)), (0, 2), (slice(0), ...)):
    key = (key, ...) if key == 1 else key
    case(f"x[{key}]", lambda xp, x, key=key: x[key], (3, 4))
case("overlapping slices", lambda xp, x: x[1:] * x[:-1] + x[0], (5,))
case("x[indices]", lambda xp, x: x[constant(xp, [2, 0, 2, -1], x)], (3,))
case("x[i, j]", lambda xp, x: x[constant(xp, [[2], [2]], x), constant(xp, [1, -1, 1], x)], (3, 4))
case("x[mask]", lambda xp, x: x[xp.real(x) > 0], (3, 4))
case("take", lambda xp, x: xp.take(x, constant(xp, [2, 0, 2, -1], x), axis=1), (2, 3, 2))
case(
    "take_along_axis",
    lambda xp, x: xp.take_along_axis(x, constant(xp, [[2, 2], [0, -1]], x), axis=1),
    (2, 3),
)
case("repeat by an array", lambda xp, x: xp.repeat(x, constant(xp, [2, 0, 3], x), axis=1), (2, 3))
simple("repeat", (2, 3), args=(2,))
simple("repeat", (2, 3), args=(3,), axis=0)
simple("sort", (3, 4), kinds="r", axis=0)
simple("sort", (5,), kinds="r", descending=True)
case("unique_values", lambda xp, x: xp.sort(xp.unique_values(x)), (2, 3), kinds="r")
for name in ("unique_all", "unique_counts", "unique_inverse"):
    case(name, lambda xp, x, name=name: xp.sort(getattr(xp, name)(x).values), (4,), kinds="r")

for shapes in [
    ((2, 3), (3, 4)),
    ((3,), (3,)),
    ((3,), (2, 3, 4)),
    ((2, 2, 3), (3,)),
    ((2, 2, 3), (3, 2)),
    ((2, 1, 2, 3), (3, 3, 2)),
]:
    simple("matmul", *shapes)
simple("tensordot", (2, 3, 4), (3, 4, 2))
simple("tensordot", (2, 3, 4), (4, 5, 2), axes=((-1, 0), (0, 2)))
simple("tensordot", (2,), (3,), axes=0)
simple("vecdot", (2, 1, 3), (4, 3))
simple("vecdot", (3, 2), (3, 1), axis=-2)
simple("linalg.outer", (2,), (3,))
simple("linalg.cross", (2, 3), (1, 3))
for offset in (0, 1, -2):
    simple("linalg.diagonal", (2, 3, 4), offset=offset)
    simple("linalg.trace", (2, 4, 3), offset=offset)
for order in (2, 1, 3, 0.5, -1, np.inf, -np.inf):
    simple("linalg.vector_norm", (2, 3), axis=1, ord=order, low=0.3)
simple("linalg.vector_norm", (2, 3), keepdims=True)


def on_matrices(name, prepare, *shapes, finish=lambda xp, y: y, args=(), **options):
    call = calling(f"linalg.{name}", *args, **options)
    label = " ".join([f"linalg.{name}", *map(str, (*args, *options.values(), *shapes))])
    case(label, lambda xp, x, *more: finish(xp, call(xp, prepare(xp, x), *more)), *shapes, low=-1, high=1)


def projectors(xp, vectors):
    """Return something of a matrix of column vectors that does not depend on their phases."""
    return vectors * xp.conj(vectors[..., :1, :])


def by_real_part(xp, values, x):
    order = xp.argsort(xp.real(values), axis=-1)
    return xp.take(x, order, axis=-1)


for order in ("fro", "nuc", 2, -2, 1, -np.inf):
    on_matrices("matrix_norm", spread_out, (2, 3, 2), ord=order)
for name in ("inv", "det", "slogdet"):
    on_matrices(name, well_conditioned, (3, 3))
    on_matrices(name, well_conditioned, (2, 2, 2))
for power in (0, 1, 5, -2):
    on_matrices("matrix_power", lambda xp, x: well_conditioned(xp, x) / 6, (2, 2), args=(power,))
on_matrices("solve", well_conditioned, (3, 3), (3,))
on_matrices("solve", well_conditioned, (2, 3, 3), (3,))
on_matrices("solve", well_conditioned, (3, 3), (2, 3, 2))
on_matrices("cholesky", hermitian, (2, 3, 3))
on_matrices("cholesky", hermitian, (3, 3), upper=True)
on_matrices("eigvalsh", hermitian, (2, 3, 3))
on_matrices("eigh", hermitian, (2, 3, 3), finish=lambda xp, y: (y[0], projectors(xp, y[1])))
on_matrices("eigvals", spread_out, (3, 3), finish=lambda xp, y: by_real_part(xp, y, y))
on_matrices("eig", spread_out, (3, 3), finish=lambda xp, y: by_real_part(xp, y[0], projectors(xp, y[1])))
for shape in ((2, 3, 3), (4, 2), (2, 4)):
    on_matrices("pinv", spread_out, shape)
    on_matrices("svdvals", spread_out, shape)
    on_matrices("qr", spread_out, shape)
    on_matrices(
        "svd",
        spread_out,
        shape,
        full_matrices=False,
        finish=lambda xp, y: (y[1], projectors(xp, y[0]), projectors(xp, h(xp, y[2])), y[0] @ y[2]),
    )
on_matrices("svd", spread_out, (4, 2), finish=lambda xp, y: y[1])
on_matrices("svd", spread_out, (2, 4), finish=lambda xp, y: h(xp, y[2][2:, :]) @ y[2][2:, :])
on_matrices(
    "qr", spread_out, (4, 2), mode="complete", finish=lambda xp, y: (y[1], y[0][:, 2:] @ h(xp, y[0][:, 2:]))
)

for name, kinds in {"fft": "c", "ifft": "c", "rfft": "r", "irfft": "c", "hfft": "c", "ihfft": "r"}.items():
    simple(f"fft.{name}", (2, 4), kinds=kinds)
    simple(f"fft.{name}", (5, 2), kinds=kinds, n=3, axis=0, norm="ortho")
    simple(f"fft.{name}", (3,), kinds=kinds, n=8, norm="forward")
    if name[-4:] != "hfft":
        simple(f"fft.{name}n", (3, 4), kinds=kinds)
        simple(f"fft.{name}n", (2, 3, 4), kinds=kinds, s=(5, 3), axes=(-1, 0), norm="ortho")
simple("fft.fftshift", (3, 5), kinds="r", axes=1)
simple("fft.ifftshift", (3, 5), kinds="r")
