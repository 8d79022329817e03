"""When to fuse. The choice is local to a thread or an asyncio task."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple

#: The number of elements from which an op is worth planning and compiling.
LARGE = 1 << 12
#: The same for a user's function, which is traced on every call.
LARGE_TRACED = 1 << 18


class Log(list[str]):
    """The lines of an explanation, and what it has learnt of the memory that Dask will need."""

    def __init__(self) -> None:
        super().__init__()
        #: The bytes that the hungriest task takes.
        self.working = 0


class NeedsValues(BaseException):
    """A call that is being explained would compute a lazy array. No handler of errors may take it."""


class Settings(NamedTuple):
    """How the current context runs graphs."""

    fuse: Literal["large", "never", "always"] = "large"
    #: Whether kernels may use more threads than the caller's.
    threaded: bool = True
    #: Where executors describe what they do, if anyone asked.
    log: Log | None = None

    def wants(self, size: float, fuse_from: float = LARGE) -> bool:
        """Whether to fuse work on ``size`` elements."""
        return size >= fuse_from if self.fuse == "large" else self.fuse == "always"

    def note(self, line: str) -> None:
        """Add a line to the explanation."""
        if self.log is not None:
            self.log.append(line)


DEFAULT = Settings()
SETTINGS: ContextVar[Settings] = ContextVar("portensor_settings", default=DEFAULT)


@contextmanager
def changed(**changes: Any) -> Iterator[None]:
    """Change some settings inside the block."""
    token = SETTINGS.set(SETTINGS.get()._replace(**changes))
    try:
        yield
    finally:
        SETTINGS.reset(token)


def plain() -> AbstractContextManager[None]:
    """Turn fusion off inside a ``with`` block, so that ops and fused functions run as written.

    Other threads and asyncio tasks are not affected.

    Examples
    --------
    >>> with pt.plain():
    ...     pt.nn.softmax(np.zeros(4))
    array([0.25, 0.25, 0.25, 0.25])
    """
    return changed(fuse="never")


def forced() -> AbstractContextManager[None]:
    """Fuse at any size inside a ``with`` block. This is how tests reach the kernels with small arrays."""
    return changed(fuse="always")
