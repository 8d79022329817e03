"""Recurrences on Dask. A task takes the whole of time and of the chain, for some of the other axes."""

from functools import partial
from typing import Any

import dask.array as da

from .chunks import lazy, on_chunks, whole_axes


def _by_chain(name: str, count: int, *args: Any) -> Any:
    first = whole_axes(name, lazy(args[0]), (0, -1))
    others = [lazy(x).rechunk((-1, *first.chunks[1:])) for x in args[1:count]]
    local = partial(on_chunks, name, count)
    return da.map_blocks(
        local, first, *others, *args[count:], chunks=first.chunks, meta=first._meta, token=name
    )


REPAIRS: dict[str, Any] = {
    "flow": partial(_by_chain, "flow", 4),
    "path_sums": partial(_by_chain, "path_sums", 2),
}
