"""The CTC recurrence on Dask. A task takes all time steps and states for a chunk of the batch."""

from functools import partial
from typing import Any

import dask.array as da

from ...backends.dask.chunks import lazy, on_chunks, whole_axes


def _by_sequence(name: str, count: int, *args: Any) -> Any:
    first = whole_axes(name, lazy(args[0]), (0, -1))
    others = [lazy(x).rechunk((-1, *first.chunks[1:])) for x in args[1:count]]
    local = partial(on_chunks, name, count)
    return da.map_blocks(
        local, first, *others, *args[count:], chunks=first.chunks, meta=first._meta, token=name
    )


REPAIRS: dict[str, Any] = {
    "ctc_flow": partial(_by_sequence, "ctc_flow", 4),
    "ctc_forward": partial(_by_sequence, "ctc_forward", 2),
}
