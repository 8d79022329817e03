"""The primitives, a family in each file, with their types, indexing maps, derivatives and batching rules."""

from . import (  # noqa: F401  Importing one registers its primitives.
    calls,
    ctc,
    distances,
    elementwise,
    factorisations,
    fft,
    gather_scatter,
    items,
    linalg,
    loops,
    lu,
    order,
    products,
    reductions,
    sampling,
    shapes,
    sparse,
    special,
    threefry,
    windows,
)
