"""What ``jit`` is made of: a recording of views and writes, its schedule, and the table that replays it."""

from . import arithmetic, indexing, library, linalg, loops, products, shapes  # noqa: F401  They register their rules.
