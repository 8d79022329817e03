"""Where blocks and packed codes lie. Files that users keep hold this layout, so it cannot change."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ...backends import Shape, array_namespace
from ...base.shapes import integer, one_axis


def extended(x: Any, shape: Shape) -> Any:
    """Add zeros at the ends of the axes, up to a shape."""
    if tuple(x.shape) == shape or not x.ndim:
        return x
    margins = tuple([(0, wanted - size) for size, wanted in zip(x.shape, shape, strict=True)])
    return array_namespace(x).padded(x, margins, 0)


class Blocks(NamedTuple):
    """A shape, of rank 1 or more, cut into blocks that each share a limit. The last ones may be short."""

    shape: Shape
    block: Shape

    @classmethod
    def of(cls, shape: Sequence[int], axis: int | None, block: int | Sequence[int] | None) -> "Blocks":
        """Read the options of `calibrate`."""
        whole = tuple(shape) or (1,)
        if block is not None and axis is not None:
            raise ValueError(f"give axis or block, not both; got axis={axis} and block={block}")
        if block is None:
            kept = None if axis is None else one_axis(axis, tuple(shape))
            sizes = [1 if each == kept else size for each, size in enumerate(whole)]
        else:
            sizes = [integer(each, "block") for each in (block if isinstance(block, Sequence) else [block])]
            if len(sizes) > len(whole) or min(sizes, default=1) < 1:
                raise ValueError(
                    f"block must be at most {len(whole)} positive size(s), for shape {tuple(shape)}, "
                    f"got {block}"
                )
            sizes = [1] * (len(whole) - len(sizes)) + sizes
        return cls(whole, tuple([max(1, min(pair)) for pair in zip(sizes, whole, strict=True)]))

    @property
    def counts(self) -> Shape:
        """The number of blocks along each axis, which is the shape of the limits."""
        return tuple([-(-size // step) for size, step in zip(self.shape, self.block, strict=True)])

    def _axes(self) -> list[tuple[int, bool]]:
        """Return the size of each axis of `split`, and whether it runs within a block."""
        return [
            axis
            for count, step in zip(self.counts, self.block, strict=True)
            for axis in [(count, False)] * (count != 1 or step == 1) + [(step, True)] * (step > 1)
        ]

    @property
    def within(self) -> Shape:
        """The axes of `split` that run within a block."""
        return tuple([axis for axis, (_, inside) in enumerate(self._axes()) if inside])

    @property
    def _filled(self) -> Shape:
        return tuple([count * step for count, step in zip(self.counts, self.block, strict=True)])

    def split(self, x: Any) -> Any:
        """Fill the last blocks with zeros, and give blocks axes of their own."""
        return array_namespace(x).reshape(
            extended(x, self._filled), tuple([size for size, _ in self._axes()])
        )

    def joined(self, x: Any) -> Any:
        """Undo `split`."""
        x = array_namespace(x).reshape(x, self._filled)
        return x if self._filled == self.shape else x[tuple(map(slice, self.shape))]

    def spread(self, limits: Any) -> Any:
        """Reshape limits, so that they broadcast to `split`."""
        shape = tuple([1 if inside else size for size, inside in self._axes()])
        return array_namespace(limits).reshape(limits, shape)


def packed_shape(shape: Shape, bits: int) -> Shape:
    """Return the shape of the stored codes. Each row starts a new byte."""
    return (*shape[:-1], -(-shape[-1] * bits // 8))


def packed(codes: Any, bits: int) -> Any:
    """Put neighbours along the last axis in one byte, as two's complements, the first in the lowest bits."""
    if bits == 8:
        return codes
    xp, count = array_namespace(codes), 8 // bits
    *leading, size = packed_shape(codes.shape, bits)
    groups = xp.reshape(extended(codes, (*leading, size * count)), (*leading, size, count))
    first, *others = [xp.astype(groups[..., place] & (1 << bits) - 1, xp.uint8) for place in range(count)]
    for place, field in enumerate(others, 1):
        first = first | field << place * bits
    return first


def unpacked(stored: Any, bits: int, size: int) -> Any:
    """Undo `packed`, for ``size`` codes along the last axis."""
    if bits == 8:
        return stored
    xp, sign = array_namespace(stored), 1 << bits - 1
    fields = [xp.astype(stored >> shift & (1 << bits) - 1, xp.int8) for shift in range(0, 8, bits)]
    groups = xp.stack([(field ^ sign) - sign for field in fields], axis=-1)
    codes = xp.reshape(groups, (*stored.shape[:-1], stored.shape[-1] * len(fields)))
    return codes if codes.shape[-1] == size else codes[..., :size]


def picked(stored: Any, bits: int, places: Any) -> Any:
    """Undo `packed`, for the codes at a vector of places along the last axis."""
    xp, count, sign = array_namespace(stored, places), 8 // bits, 1 << bits - 1
    if bits == 8:
        return xp.gather(stored, places, stored.ndim - 1)
    held, shifts = xp.gather(stored, places // count, stored.ndim - 1), (places & count - 1) * bits
    fields = xp.astype(held >> xp.astype(shifts, xp.uint8) & (1 << bits) - 1, xp.int8)
    return (fields ^ sign) - sign
