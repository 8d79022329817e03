"""What ``jit`` is made of: a recording of views and writes, its schedule, and the table that replays it."""

from . import (  # noqa: F401  They register their rules.
    along_axis,
    arithmetic,
    indexing,
    library,
    linalg,
    loops,
    products,
    scatters,
    shapes,
)
