"""Caches that any number of threads may share, without locks."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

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


class cached_property(Generic[Value]):
    """A property that is computed on first use. Threads that race to compute it all get the first result.

    Python 3.11's own holds one lock for all instances, on which a forked child can wait for ever.
    """

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self.compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> Value:
        if instance is None:
            return cast(Value, self)
        return cast(Value, vars(instance).setdefault(self.compute.__name__, self.compute(instance)))
