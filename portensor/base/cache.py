"""A cache of bounded size that any number of threads may share."""

from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class BoundedCache(dict[Key, Value]):
    """A dict that forgets its older half when it is full. A hit costs what a dict's does."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self.limit = limit

    def keep(self, key: Key, value: Value) -> Value:
        """Store ``value`` and return it."""
        if len(self) >= self.limit:
            for old in list(self.copy())[: (self.limit + 1) // 2]:
                self.pop(old, None)
        self[key] = value
        return value
