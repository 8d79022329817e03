"""Windows, resampling and padding."""

from typing import Any

from ....backends import array_namespace
from ....core.padding import pad
from ....dispatch import restates
from .. import (
    adaptive,
    convolution,
    pooling,
    sampling,
    shuffles,
)
from ..resampling import interpolate
from .families import Op, restate_each


def _conv(op: Op) -> Op:
    return lambda input, weight, bias=None, stride=1, padding=0, dilation=1, groups=1: op(
        input, weight, bias, stride, padding, dilation, groups
    )


def _conv_transpose(op: Op) -> Op:
    return lambda input, weight, bias=None, stride=1, padding=0, output_padding=0, groups=1, dilation=1: op(
        input, weight, bias, stride, padding, output_padding, groups, dilation
    )


def _max_pool(op: Op, indices: bool = False) -> Op:
    def function(
        input: Any,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        return op(input, kernel_size, stride or None, padding, dilation, ceil_mode, indices or return_indices)

    return function


def _avg_pool(op: Op) -> Op:
    def function(
        input: Any,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: Any = None,
    ) -> Any:
        return op(input, kernel_size, stride or None, padding, ceil_mode, count_include_pad, divisor_override)

    return function


def _adaptive(op: Op) -> Op:
    return lambda input, output_size: op(input, output_size)


def _ranks(name: str) -> str:
    return " ".join([f"{name}{rank}d" for rank in (1, 2, 3)])


restate_each(
    _conv, convolution, _ranks("conv"), "torch", "x#, w#, c, 2, 1", "x#, w#[:, :2], padding='same', groups=2"
)
restate_each(_conv_transpose, convolution, _ranks("conv_transpose"), "torch", "x#, w#, c, 2, 1, 1")
restate_each(_max_pool, pooling, _ranks("max_pool"), "torch", "x#, 2", "x#, 3, 2, 1, ceil_mode=True")
for _rank in (1, 2, 3):
    restates(f"F.max_pool{_rank}d_with_indices", "torch", f"x{_rank}, 2")(
        _max_pool(getattr(pooling, f"max_pool{_rank}d"), indices=True)
    )
restate_each(_avg_pool, pooling, _ranks("avg_pool"), "torch", "x#, 2", "x#, 3, 2, 1, count_include_pad=False")
restate_each(_adaptive, adaptive, _ranks("adaptive_avg_pool"), "torch", "x#, 2")
restates("F.unfold", "torch", "x2, 2, padding=1, stride=(1, 2)")(
    lambda input, kernel_size, dilation=1, padding=0, stride=1: convolution.unfold(
        input, _pair(kernel_size), dilation, padding, stride
    )
)
restates("F.fold", "torch", "x1, (3, 4), 2")(
    lambda input, output_size, kernel_size, dilation=1, padding=0, stride=1: convolution.fold(
        input, output_size, _pair(kernel_size), dilation, padding, stride
    )
)
restates("F.pixel_shuffle", "batched", "x2, 2")(
    lambda input, upscale_factor: shuffles.pixel_shuffle(input, upscale_factor)
)
restates("F.pixel_unshuffle", "batched", "x2[:, :, :4], 2")(
    lambda input, downscale_factor: shuffles.pixel_unshuffle(input, downscale_factor)
)
restates(
    "F.grid_sample",
    "torch",
    "x2, x2[..., :2], align_corners=False",
    "x2, x2[..., :2], 'bicubic', 'border', True",
)(
    lambda input, grid, mode="bilinear", padding_mode="zeros", align_corners=None: sampling.grid_sample(
        input, grid, mode, padding_mode, align_corners
    )
)
restates("F.affine_grid", "batched", "x1[:, :2, :3], x2.shape, True")(
    lambda theta, size, align_corners=None: sampling.affine_grid(theta, tuple(size), align_corners)
)


def _pair(sizes: Any) -> Any:
    return sizes if isinstance(sizes, int) or len(sizes) > 1 else sizes[0]


@restates(
    "F.interpolate",
    "torch",
    "x2, scale_factor=2",
    "x2, (3, 8), mode='bicubic', antialias=True",
    "x1, 9, None, 'linear', True",
)
def _interpolate(
    input: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: Any = "nearest",
    align_corners: Any = None,
    recompute_scale_factor: Any = None,
    antialias: bool = False,
) -> Any:
    return interpolate(input, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias)


_PADDINGS: dict[str, Any] = {
    "constant": "constant",
    "reflect": "reflect",
    "replicate": "edge",
    "circular": "wrap",
}


def _padded(x: Any, widths: Any, mode: str, value: Any) -> Any:
    pairs = [(0, 0)] * (x.ndim - len(widths) // 2) + [*zip(widths[::2], widths[1::2], strict=True)][::-1]
    if mode not in _PADDINGS or (mode != "constant" and (value or min(widths) < 0)):
        return None
    x = pad(x, [(max(a, 0), max(b, 0)) for a, b in pairs], _PADDINGS[mode], constant_values=value or None)
    if min(widths, default=0) >= 0:
        return x
    kept = [slice(max(-a, 0), max(size + min(b, 0), 0)) for (a, b), size in zip(pairs, x.shape, strict=True)]
    return array_namespace(x).astype(x[tuple(kept)], x.dtype)


@restates(
    "F.pad",
    "batched",
    "x, (1, 2)",
    "x, (-1, 2, 1, -2), value=3.0",
    *[f"x2, (1, 2, 2, 0), {m!r}" for m in _PADDINGS],
)
def _pad(input: Any, pad: Any, mode: str = "constant", value: Any = None) -> Any:
    """Negative widths are for the mode ``"constant"``."""
    return _padded(input, pad, mode, value)
