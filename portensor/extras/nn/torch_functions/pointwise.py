"""Activations and losses."""

from typing import Any

from ....backends import array_namespace
from ....core.softmax import softmax
from ....dispatch import restates
from .. import (
    activations,
    losses,
    piecewise,
    probabilities,
    regression_losses,
)
from ..alignment import ctc_loss
from .families import Op, restate_each

# Activations


def _unary(op: Op) -> Op:
    return lambda input: op(input)


def _in_place(op: Op) -> Op:
    return lambda input, inplace=False: op(input)


def _with_alpha(op: Op) -> Op:
    return lambda input, alpha=1.0, inplace=False: op(input, alpha)


def _shrink(op: Op) -> Op:
    return lambda input, lambd=0.5: op(input, lambd)


restate_each(_unary, activations, "logsigmoid softsign tanhshrink", "elementwise", "x")
restate_each(_in_place, activations, "mish selu silu", "elementwise", "x")
restate_each(_in_place, piecewise, "hardsigmoid hardswish relu relu6", "elementwise", "4 * x")
restate_each(_with_alpha, activations, "celu elu", "elementwise", "x", "x, 0.5")
restate_each(_shrink, piecewise, "hardshrink softshrink", "elementwise", "x", "x, lambd=0.2")
restates("torch.relu .relu", "elementwise", "x")(_unary(piecewise.relu))
restates("torch.sigmoid .sigmoid torch.special.expit", "elementwise", "x")(_unary(activations.sigmoid))
restates("F.gelu", "elementwise", "x", "x, approximate='tanh'")(
    lambda input, approximate="none": activations.gelu(input, approximate)
)
restates("F.softplus", "elementwise", "x", "x, 2, 1")(
    lambda input, beta=1.0, threshold=20.0: activations.softplus(input, beta, threshold)
)
restates("F.leaky_relu", "elementwise", "x", "x, 0.2")(
    lambda input, negative_slope=0.01, inplace=False: piecewise.leaky_relu(input, negative_slope)
)
restates("F.hardtanh", "elementwise", "x", "x, -0.5, 0.25")(
    lambda input, min_val=-1.0, max_val=1.0, inplace=False: piecewise.hardtanh(input, min_val, max_val)
)
restates("F.threshold", "elementwise", "x, 0.25, 3.0")(
    lambda input, threshold, value, inplace=False: piecewise.threshold(input, threshold, value)
)
restates("F.prelu", "batched", "x2, c")(lambda input, weight: piecewise.prelu(input, weight))
restates("F.glu", "batched", "x", "x, 0")(lambda input, dim=-1: activations.glu(input, dim))


def _along(op: Op) -> Op:
    def function(input: Any, dim: Any = None, _stacklevel: int = 3, dtype: Any = None) -> Any:
        """``dim`` must be given."""
        x = input if dtype is None else array_namespace(input).astype(input, dtype, copy=False)
        return None if dim is None else op(x, dim)

    return function


def _as_method(op: Op) -> Op:
    return lambda input, dim, dtype=None: _along(op)(input, dim, dtype=dtype)


restate_each(_along, probabilities, "log_softmax softmin", "op", "x, -1", "x2, dim=1")
restates("F.softmax", "op", "x, -1", "x.mT, 0", "x.float(), 1, dtype=torch.float64")(_along(softmax))
restates("torch.softmax .softmax", "op", "x, -1")(_as_method(softmax))
restates("torch.log_softmax .log_softmax", "op", "x, dim=0")(_as_method(probabilities.log_softmax))


# Losses


def _reduction(size_average: Any, reduce: Any, reduction: str) -> Any:
    if size_average is not None or reduce is not None:
        raise ValueError("torch runs its deprecated options")
    return reduction


@restates(
    "F.cross_entropy",
    "batched",
    "x, ids",
    "x, ids, v.detach() ** 2, ignore_index=1",
    "x, p, label_smoothing=0.1",
)
def _cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    size_average: Any = None,
    ignore_index: int = -100,
    reduce: Any = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    how = _reduction(size_average, reduce, reduction)
    return losses.cross_entropy(input, target, weight, ignore_index, how, label_smoothing)


restates("F.nll_loss", "batched", "x, ids", "x, ids, v.detach() ** 2, reduction='none'")(
    lambda input, target, weight=None, size_average=None, ignore_index=-100, reduce=None, reduction="mean": (
        losses.nll_loss(input, target, weight, ignore_index, _reduction(size_average, reduce, reduction))
    )
)
restates("F.binary_cross_entropy", "batched", "p, p.flip(0)", "p, p.flip(0), v.detach(), reduction='sum'")(
    lambda input, target, weight=None, size_average=None, reduce=None, reduction="mean": (
        losses.binary_cross_entropy(input, target, weight, _reduction(size_average, reduce, reduction))
    )
)
restates("F.binary_cross_entropy_with_logits", "op", "x, p", "x, p, pos_weight=v.detach() ** 2")(
    lambda input, target, weight=None, size_average=None, reduce=None, reduction="mean", pos_weight=None: (
        losses.binary_cross_entropy_with_logits(
            input, target, weight, _reduction(size_average, reduce, reduction), pos_weight
        )
    )
)
restates("F.kl_div", "batched", "x, p, reduction='batchmean'", "x, y, reduction='sum', log_target=True")(
    lambda input, target, size_average=None, reduce=None, reduction="mean", log_target=False: losses.kl_div(
        input, target, _reduction(size_average, reduce, reduction), log_target
    )
)


def _of_errors(op: Op) -> Op:
    return lambda input, target, size_average=None, reduce=None, reduction="mean", weight=None: op(
        input, target, _reduction(size_average, reduce, reduction), weight
    )


restate_each(_of_errors, regression_losses, "l1_loss mse_loss", "op", "x, y", "x, y, reduction='none'")
restates("F.huber_loss", "op", "x, y", "x, y, 'sum', 0.5")(
    lambda input, target, reduction="mean", delta=1.0, weight=None: regression_losses.huber_loss(
        input, target, reduction, delta, weight
    )
)
restates("F.smooth_l1_loss", "op", "x, y", "x, y, beta=0.5")(
    lambda input, target, size_average=None, reduce=None, reduction="mean", beta=1.0: (
        regression_losses.smooth_l1_loss(input, target, _reduction(size_average, reduce, reduction), beta)
    )
)


@restates("F.ctc_loss", "torch", "x1.log_softmax(-1).movedim(1, 0), ids.reshape(2, 2) + 1, (4, 4), (2, 1)")
def _ctc_loss(
    log_probs: Any,
    targets: Any,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: Any = "mean",
    zero_infinity: bool = False,
) -> Any:
    return ctc_loss(log_probs, targets, input_lengths, target_lengths, blank, reduction, zero_infinity)
