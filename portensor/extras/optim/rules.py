"""Gradient descent and Adam, each as a formula for one parameter."""

from __future__ import annotations

from functools import partial
from typing import Any

from ...backends import Array, Operand, array_namespace, backend_of
from ...dispatch import ALWAYS, named, op
from .optimizer import Optimizer, Rate
from .settings import in_range


def _whole(param: Array, remainder: Array | None) -> Array:
    return param if remainder is None else param + remainder


def _results(new: Array, averages: list[Array], remainder: Array | None, dtype: str) -> tuple[Array, ...]:
    """Return the parameter in its own dtype, its averages, and exactly what that rounding took off it."""
    if remainder is None:
        return new, *averages
    xp = array_namespace(new)
    rounded = xp.astype(new, backend_of(new).dtypes[dtype])
    return rounded, *averages, new - xp.astype(rounded, new.dtype)


@op("real", fuse_from=ALWAYS)
def _sgd(
    param: Array,
    gradient: Operand,
    *,
    remainder: Operand | None = None,
    velocity: Operand | None = None,
    rate: Operand,
    momentum: float,
    nesterov: bool,
    dtype: str,
) -> tuple[Array, ...]:
    direction, averages = gradient, []
    if velocity is not None:
        velocity = velocity * momentum + gradient
        direction, averages = gradient + velocity * momentum if nesterov else velocity, [velocity]
    return _results(_whole(param, remainder) - rate * direction, averages, remainder, dtype)


@op("real", fuse_from=ALWAYS)
def _adam(
    param: Array,
    gradient: Operand,
    *,
    remainder: Operand | None = None,
    mean: Operand,
    mean_square: Operand,
    rate: Operand,
    unbias: Operand,
    decay: Operand | None = None,
    b1: float,
    b2: float,
    eps: float,
    dtype: str,
) -> tuple[Array, ...]:
    xp, new = array_namespace(param), _whole(param, remainder)
    mean = mean * b1 + gradient * (1 - b1)
    mean_square = mean_square * b2 + gradient * (1 - b2) * gradient
    # The root has no slope at 0, but the quotient has, as the mean is 0 there too. Without eps it is a sign.
    flat, has_eps = xp.equal(mean_square, 0.0), eps >= float(xp.finfo(new.dtype).smallest_normal)
    flat = flat if has_eps else flat & xp.equal(mean, 0.0)
    quotient = mean / (xp.sqrt(xp.where(flat, 1.0, mean_square)) * unbias + eps)
    change = rate * xp.where(flat, mean * (1 / eps) if has_eps else 0.0, quotient)
    # In float32 a factor of 1 - decay is often exactly 1, so the decay joins the step.
    new = new - (change if decay is None else change + decay * new)
    return _results(new, [mean, mean_square], remainder, dtype)


def _sgd_factors(rate: Any, step: Any, marked: bool) -> dict[str, Any]:
    return {"rate": rate}


def _adam_factors(b1: float, b2: float, decay: float, rate: Any, step: Any, marked: bool) -> dict[str, Any]:
    factors = {"rate": rate / (1 - b1**step), "unbias": (1 - b2**step) ** -0.5}
    return factors | {"decay": rate * decay} if decay and marked else factors


@named
def sgd(learning_rate: Rate, momentum: float = 0.0, nesterov: bool = False) -> Optimizer:
    """Return an `Optimizer` for gradient descent.

    A step sets ``velocity = momentum * velocity + gradient``, and takes ``learning_rate * velocity`` off the
    parameter, as in torch.

    Parameters
    ----------
    learning_rate : float or callable
        A function, such as `cosine_schedule`'s, gets the count of steps so far, starting from 0.
    momentum : float
        From 0 up to 1. With 0, no velocity is kept.
    nesterov : bool
        Whether to step along ``gradient + momentum * velocity`` instead.

    Examples
    --------
    >>> optimizer, x = pt.optim.sgd(0.25), np.asarray([4.0, 8.0])
    >>> optimizer.update(pt.grad(lambda x: (x * x).sum())(x), optimizer.init(x), x)
    (array([2., 4.]), {'step': 1})
    """
    momentum = in_range("momentum", momentum, 1)
    if nesterov and not momentum:
        raise ValueError("nesterov needs a momentum above 0")
    rule = partial(_sgd, momentum=momentum, nesterov=bool(nesterov))
    return Optimizer(learning_rate, rule, ["velocity"] if momentum else [], _sgd_factors)


def _adam_with(rate: Rate, b1: float, b2: float, eps: float, weight_decay: float, mask: Any) -> Optimizer:
    b1, b2 = in_range("b1", b1, 1), in_range("b2", b2, 1)
    rule = partial(_adam, b1=b1, b2=b2, eps=in_range("eps", eps))
    factors = partial(_adam_factors, b1, b2, in_range("weight_decay", weight_decay))
    return Optimizer(rate, rule, ["mean", "mean_square"], factors, mask)


@named
def adam(learning_rate: Rate, b1: float = 0.9, b2: float = 0.999, eps: float = 1e-8) -> Optimizer:
    """Return an `Optimizer` for Adam.

    A step takes ``learning_rate * mean / (sqrt(mean_square) + eps)`` off the parameter, with running averages
    of the gradient and of its square that are corrected for having started at 0.

    Parameters
    ----------
    learning_rate : float or callable
        As in `sgd`.
    b1, b2 : float
        The share of each average that a step keeps. From 0 up to 1.
    eps : float
        Not negative. Even with 0, an element whose gradients have all been 0 stays where it is.

    Examples
    --------
    >>> optimizer, x = pt.optim.adam(0.1), np.zeros(2)
    >>> x, state = optimizer.update(np.asarray([1000.0, -3.0]), optimizer.init(x), x)
    >>> x
    array([-0.1,  0.1])
    """
    return _adam_with(learning_rate, b1, b2, eps, 0.0, None)


@named
def adamw(
    learning_rate: Rate,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 1e-4,
    mask: Any = None,
) -> Optimizer:
    """Return an `Optimizer` for `adam` that also takes ``learning_rate * weight_decay * param`` off.

    Parameters
    ----------
    weight_decay : float
        Not negative. The default is Optax's; torch's is 0.01.
    mask : tree of bool, or callable, optional
        Which parameters decay, or a function from the parameters to that. By default, all.

    Examples
    --------
    >>> optimizer = pt.optim.adamw(0.5, weight_decay=0.5, mask={"w": True, "b": False})
    >>> params, gradients = {"w": np.ones(1), "b": np.ones(1)}, {"w": np.zeros(1), "b": np.zeros(1)}
    >>> optimizer.update(gradients, optimizer.init(params), params)[0]
    {'w': array([0.75]), 'b': array([1.])}
    """
    return _adam_with(learning_rate, b1, b2, eps, weight_decay, mask)
