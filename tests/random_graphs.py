"""Random array programs, and their evaluation in float64 with a bound on the rounding error."""

import itertools
import random

import numpy as np
import scipy.special

import portensor as pt

FLOATS = ["float32", "float64"]
DTYPES = [*FLOATS, *FLOATS, "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "bool"]
SHAPES = [
    (),
    (1,),
    (70,),
    (5, 3),
    (3, 37),
    (33, 33),
    (4, 1, 9),
    (6, 5, 7),
    (2, 3, 4, 5),
    (130, 67),
    (9, 9, 9),
]
LARGE_SHAPES = [(140_001,), (3, 140_001), (1100, 130), (40_000, 3), (1030, 5, 41), (300, 300), (70, 2, 1500)]

# Functions that IEEE 754 or integer arithmetic fixes exactly, by the kinds of dtype that they take.
EXACT = {
    "abs negative square sign floor ceil trunc round": ("iuf", 1),
    "sqrt reciprocal": ("f", 1),
    "isnan isinf isfinite": ("biuf", 1),
    "bitwise_invert": ("biu", 1),
    "logical_not": ("biuf", 1),
    "add subtract multiply divide": ("iuf", 2),
    "maximum minimum less less_equal greater greater_equal equal not_equal logical_and logical_xor": (
        "biuf",
        2,
    ),
    "floor_divide remainder": ("iuf", 2),
    "bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift": ("iu", 2),
}
ROUNDED = {
    "exp expm1 log log1p log2 tanh erf sin sqrt abs negative square": ("f", 1),
    "add subtract multiply divide maximum add subtract multiply": ("f", 2),
    "log10 cos tan asin acos atan sinh cosh asinh acosh atanh": ("f", 1),
    "pow atan2 hypot logaddexp": ("f", 2),
}


def special_values(dtype):
    if dtype.kind == "f":
        info = np.finfo(dtype)
        return [
            np.nan,
            np.inf,
            -np.inf,
            0.0,
            -0.0,
            info.smallest_subnormal,
            -info.tiny / 3,
            info.max,
            info.min,
        ]
    info = np.iinfo(dtype)
    return [0, 1, info.max, info.min, max(info.min, -1), info.bits, info.bits - 1]


def random_array(choose, shape, dtype):
    """Return an array with some special values, and with any order, gaps and direction of its axes."""
    rng, dtype = np.random.default_rng(choose.getrandbits(32)), np.dtype(dtype)
    values = np.asarray(rng.standard_normal(shape) * 3)
    values = (
        np.asarray(values > 0)
        if dtype.kind == "b"
        else (abs(values) if dtype.kind == "u" else values).astype(dtype)
    )
    values = np.asarray(values)
    if dtype.kind != "b" and choose.random() < 0.6:
        for _ in range(choose.randint(1, 1 + min(8, values.size // 3))):
            values.flat[rng.integers(values.size)] = choose.choice(special_values(dtype))
    if choose.random() < 0.4:
        return values
    order = choose.sample(range(len(shape)), len(shape))
    steps = [choose.choice([1, 1, 1, 2, 3, 4, 5, -1, -2]) for _ in shape]
    room = np.zeros([shape[axis] * abs(steps[axis]) for axis in order], dtype).transpose(np.argsort(order))
    view = room[(*[slice(None, None, step) for step in steps], ...)]
    view[...] = values
    return np.broadcast_to(view[:1], shape) if shape and choose.random() < 0.1 else view


def _view(choose, x):
    axis, order = choose.randrange(x.ndim), tuple(choose.sample(range(x.ndim), x.ndim))
    span = choose.choice([slice(1, None), slice(None, None, -1), slice(None, None, 2), slice(0, 1), 0, None])
    shape = choose.choice([(-1,), (x.shape[0], -1), (1, *x.shape)])
    return choose.choice(
        [
            lambda xp, x: xp.permute_dims(x, order),
            lambda xp, x: x[(*[slice(None)] * axis, span, ...)],
            lambda xp, x: xp.reshape(x, shape),
            lambda xp, x: xp.broadcast_to(x, (2, *x.shape)),
            lambda xp, x: xp.concat([x, x], axis=axis),
        ]
    )


def _step(choose, values, exact):
    """Return a name, a function of a namespace and some values, and their positions."""
    first = max(choose.randrange(len(values)) for _ in range(3))
    x, roll = values[first], choose.random()
    if x.ndim and roll < 0.12:
        return "view", _view(choose, x), [first]
    if x.ndim and roll < 0.37:
        names = ["sum", "mean", "max"] if not exact else ["max", "min", "any", "all"]
        name = choose.choice(names + ["sum", "prod"] * (x.dtype.kind != "f"))
        options = {
            "axis": tuple(choose.sample(range(x.ndim), choose.randint(1, x.ndim))),
            "keepdims": roll < 0.31,
        }
        if choose.random() < 0.5:
            options["axis"] = options["axis"][0]
        return name, lambda xp, x: _unsigned_zero(name, getattr(xp, name)(x, **options)), [first]
    others = [choose.randrange(len(values)) for _ in range(2)]
    if exact and roll < 0.45:
        return "where", lambda xp, *args: xp.where(*args), [others[1], first, others[0]]
    if exact and roll < 0.53:
        dtype = np.dtype(choose.choice(DTYPES))
        if x.dtype.kind == "f" and dtype.kind in "iu":  # out of range, the result is not specified
            return "astype", lambda xp, x: xp.astype(xp.where((x >= 0) & (x < 127), x, 1), dtype), [first]
        return "astype", lambda xp, x: xp.astype(x, dtype), [first]
    table = (EXACT if exact else ROUNDED).items()
    name, count = choose.choice(
        [(n, k) for names, (kinds, k) in table if x.dtype.kind in kinds for n in names.split()]
    )
    if count == 2 and choose.random() < 0.25:
        scalar = choose.choice([0, 1, 3, -1, 0.5, -2.5])
        return name, lambda xp, x: _unsigned_zero(name, getattr(xp, name)(x, scalar)), [first]
    operands = choose.sample([first, others[0]], 2) if count == 2 else [first]
    return name, lambda xp, *args: _unsigned_zero(name, getattr(xp, name)(*args)), operands


def _unsigned_zero(name, x):
    """The larger of 0 and -0 may be either, so leave no trace of the choice."""
    return x + 0.0 if name.startswith(("max", "min")) and x.dtype.kind == "f" else x


class Program:
    """Inputs, steps and outputs, drawn from a seed."""

    def __init__(self, seed, exact):
        choose = random.Random(seed)
        shape = choose.choice(LARGE_SHAPES if seed % 4 == 0 else SHAPES)
        shapes = [shape, shape, tuple(choose.choice([1, n]) for n in shape[choose.randint(0, len(shape)) :])]
        dtype = choose.choice(DTYPES if exact else FLOATS)
        dtypes = [
            dtype if choose.random() < 0.7 else choose.choice(DTYPES if exact else FLOATS) for _ in shapes
        ]
        self.inputs = [random_array(choose, *each) for each in zip(shapes, dtypes, strict=True)]
        self.steps, values, xp = [], list(self.inputs), pt.array_namespace(*self.inputs)
        for _ in range(choose.choice([4, 8, 14, 24])):
            name, function, operands = step = _step(choose, values, exact)
            try:
                if np.prod(np.broadcast_shapes(*[values[i].shape for i in operands])) > 1e6:
                    continue
                with np.errstate(all="ignore"):
                    value = function(xp, *[values[i] for i in operands])
            except (TypeError, ValueError, OverflowError):
                continue
            if (
                value.size
                and value.dtype.name in DTYPES
                and (name != "where" or values[operands[0]].dtype == bool)
            ):
                self.steps.append(step)
                values.append(value)
        self.dtypes = [value.dtype for value in values]
        self.outputs = [len(values) - 1, *(choose.randrange(len(values)) for _ in range(choose.randrange(4)))]

    def __call__(self, *inputs):
        xp, values = pt.array_namespace(*inputs), list(inputs)
        for _, function, operands in self.steps:
            values.append(function(xp, *[values[i] for i in operands]))
        return [values[i] for i in self.outputs]

    def in_float64(self):
        """Return each output's value and the most that rounding can move it, which is infinite if unknown."""
        values = [(x.astype(float), np.zeros(x.shape)) for x in self.inputs]
        for (name, function, operands), dtype in zip(self.steps, self.dtypes[len(values) :], strict=True):
            values.append(_bounded(name, function, [values[i] for i in operands], np.finfo(dtype)))
        return [values[i] for i in self.outputs]


class _Reference:
    erf = staticmethod(scipy.special.erf)

    def __getattr__(self, name):
        return getattr(np, name)


def _bounded(name, function, operands, info):
    xp = _Reference()
    (x, error), *_ = operands
    if name == "view":
        return function(xp, x), function(xp, error)
    value = function(xp, *[each for each, _ in operands])
    moved = np.zeros(np.shape(value))
    for signs in itertools.product([-1, 1], repeat=len(operands)):
        corner = function(
            xp, *[each + sign * bound for sign, (each, bound) in zip(signs, operands, strict=True)]
        )
        same = (corner == value) | (np.isnan(corner) & np.isnan(value))
        moved = np.maximum(
            moved, np.where(same, 0, np.nan_to_num(abs(corner - value), nan=np.inf, posinf=np.inf))
        )
    scale = abs(value)
    if name in ("sum", "mean", "max"):
        unknown = function(xp, np.isinf(error) * 1.0) > 0
        finite = np.where(np.isfinite(x), abs(x), 0)
        scale = 8 * function(xp, finite)
        unknown |= (name != "max") & (function(xp, (finite > info.max / x.size) * 1.0) > 0)
    else:
        # Corners bound a function only where it is monotonic.
        unsure = [np.isinf(bound) | ((bound > 0) & (bound >= abs(each))) for each, bound in operands]
        unknown = sum(unsure) > 0
        moved = np.maximum(moved, error) if name in ("sin", "cos") else moved
        if name == "tan":  # There may be a pole between the corners.
            unknown |= error >= abs(np.cos(x))
        if name == "pow":  # A negative base has powers only at whole exponents.
            unknown = unknown | (np.signbit(x) & (operands[-1][1] > 0))
        if name == "logaddexp":  # Its two terms may cancel.
            scale = scale + 1
    scale = np.where(np.isfinite(value), scale, 0)
    unknown = unknown | (scale + moved > info.max / 2)
    slack = np.where(np.isfinite(value), 4 * (float(info.eps) * scale + float(info.smallest_subnormal)), 0)
    return value, np.where(unknown, np.inf, moved + slack)
