"""The geometry of padding and sliding windows."""

from dataclasses import dataclass

#: For each axis, how much goes before it and after it.
Margins = tuple[tuple[int, int], ...]


def reach(size: int, dilation: int) -> int:
    """Return how far a window extends, from its first element to its last."""
    return (size - 1) * dilation + 1


def window_count(length: int, size: int, step: int, dilation: int) -> int:
    """Return how many windows fit along an axis."""
    return (length - reach(size, dilation)) // step + 1


@dataclass(frozen=True)
class Window:
    """The windows along one axis, which has ``length`` elements and padding before and after them."""

    length: int
    size: int
    step: int
    dilation: int
    before: int
    after: int

    @property
    def reach(self) -> int:
        return reach(self.size, self.dilation)

    @property
    def padded(self) -> int:
        return self.before + self.length + self.after

    @property
    def places(self) -> int:
        return window_count(self.padded, self.size, self.step, self.dilation)
