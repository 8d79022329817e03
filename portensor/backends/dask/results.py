"""The value of a task that computes several arrays."""

from collections.abc import Sequence
from typing import Any


class Results:
    """The results of one task. Dask would take a tuple for a task, or a list for several chunks."""

    def __init__(self, arrays: Sequence[Any]) -> None:
        self.arrays = arrays

    def __sizeof__(self) -> int:
        return sum(x.nbytes for x in self.arrays)
