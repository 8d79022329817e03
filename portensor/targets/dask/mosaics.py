"""Slices, joins and shifts on Dask, as windows on the chunks that they come from.

Dask cuts a chunk wherever a shifted copy of it has a boundary, so each step of a stencil multiplies the
chunks. A `Mosaic` only notes which boxes of which arrays it is made of, and can be assembled in any chunks.
One task cuts the halos from a chunk, and one assembles a chunk of all the shifted copies.
"""

import functools
import itertools
import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Alias, Task, TaskRef

from ...backends import backend_of
from ...backends.dask.chunks import grid, is_iota, plain_chunk
from ...backends.dask.memory import chunk_bytes, held_bytes
from ...backends.dask.results import Results
from ...base.shapes import resized
from ...base.slicing import as_slice
from ...base.types import Shape
from ...base.windows import Margins
from .graph_statistics import RESULT_BYTES
from .grids import Chunks, common_refinement
from .joins import in_one_pass
from .layers import CulledLayer, Layers, ancestors
from .stages import end_of_pass, in_memory, is_large, is_large_layer, is_shared

Box = tuple[range, ...]
Key = tuple[slice, ...]
# A part of a chunk is thin if the chunk is at least this many times its size.
_THIN = 4


class Tile(NamedTuple):
    """A box of a Dask array, or one filled with a scalar, and where in a mosaic it starts."""

    source: Any
    taken: Box
    starts: Shape


def _within(taken: range, start: int, stop: int) -> range:
    """Return the positions in ``taken`` of the indices from ``start`` to ``stop``."""
    if taken.step > 0:
        return range(bisect_left(taken, start), bisect_left(taken, stop))
    return range(len(taken) - bisect_left(taken[::-1], stop), len(taken) - bisect_left(taken[::-1], start))


def _part(taken: range, positions: range, start: int) -> range:
    """Return the indices at some positions, counted from ``start``."""
    part = taken[positions.start : positions.stop]
    return range(part.start - start, part.stop - start, part.step)


def _by_chunk(taken: range, bounds: Sequence[int]) -> Iterator[tuple[int, range, range]]:
    """Yield each chunk that some indices fall in, their positions, and the indices within that chunk."""
    first, last = (bisect_right(bounds, index) - 1 for index in (taken[0], taken[-1]))
    for block in range(first, last + 1) if taken.step > 0 else range(first, last - 1, -1):
        if positions := _within(taken, bounds[block], bounds[block + 1]):
            yield block, positions, _part(taken, positions, bounds[block])


def _bounds(sizes: Sequence[int]) -> list[int]:
    return list(itertools.accumulate(sizes, initial=0))


def _with_axis(items: tuple[Any, ...], axis: int, item: Any) -> tuple[Any, ...]:
    return (*items[:axis], item, *items[axis + 1 :])


def can_assemble(x: Any) -> bool:
    """Whether a Dask array has elements, in chunks that can be written to."""
    return bool(x.size > 0 and x.ndim and backend_of(x._meta).writable)


class Mosaic(NamedTuple):
    """An array with elements, made of tiles that do not overlap. ``chunks`` are those that suit it."""

    tiles: tuple[Tile, ...]
    chunks: Chunks
    meta: Any

    @classmethod
    def of(cls, x: Any) -> "Mosaic":
        """Return all of a Dask array."""
        return cls((Tile(x, tuple(map(range, x.shape)), (0,) * x.ndim),), x.chunks, x._meta)

    @property
    def shape(self) -> Shape:
        return tuple(map(sum, self.chunks))

    def sliced(self, box: Sequence[range | None]) -> "Mosaic":
        """Take some indices, or with None all, along each axis."""
        ranges = [range(size) if each is None else each for each, size in zip(box, self.shape, strict=True)]
        tiles = []
        for source, taken, starts in self.tiles:
            axes = list(zip(ranges, taken, starts, strict=True))
            places = [_within(wanted, start, start + len(own)) for wanted, own, start in axes]
            if all(places):
                pairs = zip(axes, places, strict=True)
                kept = [own[as_slice(_part(wanted, each, start))] for (wanted, own, start), each in pairs]
                tiles.append(Tile(source, tuple(kept), tuple([each.start for each in places])))
        chunks = [
            tuple([len(positions) for _, positions, _ in _by_chunk(wanted, _bounds(sizes))])
            for wanted, sizes in zip(ranges, self.chunks, strict=True)
        ]
        return Mosaic(tuple(tiles), tuple(chunks), self.meta)

    def along(self, axis: int, start: int, stop: int) -> "Mosaic":
        """Take a range of one axis."""
        return self.sliced(_with_axis((None,) * len(self.chunks), axis, range(start, stop)))

    def padded(self, margins: Margins, value: Any) -> "Mosaic":
        """Add margins that hold a scalar. The first and last chunks take in those that are narrow."""
        x = self
        for axis, (before, after) in enumerate(margins):
            slab = math.prod(resized(tuple(map(max, x.chunks)), axis, x.meta.dtype.itemsize))
            longest = max(*x.chunks[axis], chunk_bytes() // slab)
            sizes, parts = list(x.chunks[axis]), [x]
            for width, end in ((before, 0), (after, -1)):
                count = round(width / longest)
                own = [(width + part) // count for part in range(count)]
                sizes[end] += 0 if own else width
                sizes = [*sizes, *own] if end else [*own, *sizes]
                tile = Tile(value, tuple(map(range, resized(x.shape, axis, width))), (0,) * len(x.chunks))
                margin = [Mosaic((tile,), _with_axis(x.chunks, axis, (width,)), x.meta)] if width else []
                parts = [*parts, *margin] if end else [*margin, *parts]
            x = joined(parts, axis)._replace(chunks=_with_axis(x.chunks, axis, tuple(sizes)))
        return x

    def with_box(self, box: Box, value: "Mosaic") -> "Mosaic":
        """Put a value in place of a box whose steps are 1."""
        for axis in reversed(range(len(box))):
            around = self.sliced((*box[:axis], *[None] * (len(box) - axis)))
            start, stop, size = box[axis].start, box[axis].stop, self.shape[axis]
            before = [around.along(axis, 0, start)] if start else []
            value = joined([*before, value, *([around.along(axis, stop, size)] if stop < size else [])], axis)
        return value._replace(chunks=self.chunks)

    def array(self) -> Any:
        """Return it as a Dask array."""
        return _assembled([self])[0]


def _without_slivers(parts: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    """Join the chunks of some pieces. At a seam, a thin chunk becomes part of its neighbour."""
    sizes, longest = list(parts[0]), max(map(max, parts))
    for first, *rest in parts[1:]:
        merges = _THIN * min(sizes[-1], first) <= longest and sizes[-1] + first <= 1.5 * longest
        sizes[-1:] = [sizes[-1] + first, *rest] if merges else [sizes[-1], first, *rest]
    return tuple(sizes)


def joined(parts: Sequence[Mosaic], axis: int) -> Mosaic:
    """Concatenate. If one source is as long as the result, as in a roll, the result has its chunks."""
    bounds = _bounds([part.shape[axis] for part in parts])
    tiles = [
        tile._replace(starts=_with_axis(tile.starts, axis, tile.starts[axis] + start))
        for part, start in zip(parts, bounds, strict=False)
        for tile in part.tiles
    ]
    chunks = list(zip(*[part.chunks for part in parts], strict=True))
    own = _without_slivers(chunks[axis])
    sources = [tile.source.chunks[axis] for tile in tiles if isinstance(tile.source, da.Array)]
    own = next((sizes for sizes in sources if sum(sizes) == bounds[-1] and max(sizes) <= 2 * max(own)), own)
    cuts = [own if each == axis else common_refinement(choices) for each, choices in enumerate(chunks)]
    return Mosaic(tuple(tiles), tuple(cuts), parts[0].meta)


class _Piece(NamedTuple):
    """A part of one chunk of a source, and its place in one chunk of a mosaic."""

    #: The key of that chunk, or else a scalar.
    source: Any
    taken: Key
    target: Key
    #: The share of the source's chunk that it is.
    share: float


def _pieces(
    tile: Tile, given: Sequence[list[int]] | None, wanted: Sequence[list[int]]
) -> Iterator[tuple[Shape, _Piece]]:
    """Cut a tile at the bounds of its source's chunks, if it has any, and at those of its mosaic's."""
    x, axes = tile.source, []
    given = given or [[0, max(each[0], each[-1]) + 1] for each in tile.taken]
    for taken, start, own, bounds in zip(tile.taken, tile.starts, given, wanted, strict=True):
        axes.append(
            [
                (
                    target,
                    block,
                    as_slice(_part(local, each, 0)),
                    as_slice(place),
                    len(each) / (own[block + 1] - own[block]),
                )
                for block, at, local in _by_chunk(taken, own)
                for target, each, place in _by_chunk(range(start + at.start, start + at.stop), bounds)
            ]
        )
    for cuts in itertools.product(*axes):
        target, block, key, place, shares = zip(*cuts, strict=True)
        yield (
            target,
            _Piece((x.name, *block) if isinstance(x, da.Array) else x, key, place, math.prod(shares)),
        )


def _halos(keys: Sequence[Key], chunk: Any) -> Results:
    return Results([chunk[key].copy() for key in keys])


def _may_be_view(part: Any, chunk: Any, all_used: bool) -> bool:
    """A view keeps all of its chunk alive, even once that has been spilled. A broadcast takes no memory."""
    is_broadcast = any(
        n > 1 and not s for n, s in zip(part.shape, getattr(part, "strides", ()), strict=False)
    )
    return is_broadcast or (4 if all_used else 2) * part.size >= chunk.size


def _assemble(plans: Sequence[Any], shape: Shape, metas: Sequence[Any], all_used: bool, *sources: Any) -> Any:
    """Make one chunk of each mosaic. A step of a plan is ``(source, key, target)``, as `_assembled` says."""
    chunks = []
    for plan, meta in zip(plans, metas, strict=True):
        values = [
            key if at is None else sources[at].arrays[key] if type(key) is int else sources[at][key]
            for at, key, _ in plan
        ]
        at, key, _ = plan[0]
        if len(plan) == 1 and type(key) is tuple and _may_be_view(values[0], sources[at], all_used):
            chunks.append(values[0])
            continue
        chunks.append(np.empty_like(meta, shape=shape, order="C"))
        for value, (*_, target) in zip(values, plan, strict=True):
            chunks[-1][target] = plain_chunk(value)
    return chunks[0] if len(chunks) == 1 else Results(chunks)


def _nth(place: int, results: Results) -> Any:
    return results.arrays[place]


def _follows_reduction(x: Any) -> bool:
    graph = Layers([x.dask])
    behind = ancestors(graph, [x.name], lambda name: is_shared(graph, name))
    return any("-aggregate-" in str(name) for name in behind) and any(
        is_large_layer(graph, name) for name in behind
    )


def _assembled(mosaics: Sequence[Mosaic]) -> list[Any]:
    """Return mosaics with equal chunks as Dask arrays that share their tasks."""
    chunks, metas = mosaics[0].chunks, [each.meta for each in mosaics]
    given = {x.name: x for each in mosaics for x, *_ in each.tiles if isinstance(x, da.Array)}
    sources = list(given.values())
    if not any(map(is_large, sources)) and math.prod(mosaics[0].shape) * metas[0].itemsize > held_bytes():
        # Whatever meets this large array must wait for the reductions that it is made of.
        sources = [end_of_pass(x) if _follows_reduction(x) else x for x in sources]
    arrays = dict(zip(given, in_one_pass(sources), strict=True))
    blocks: dict[Shape, list[list[_Piece]]] = {}
    described, wanted = [], list(map(_bounds, chunks))
    bounds = {x.name: list(map(_bounds, x.chunks)) for x in arrays.values()}
    for number, mosaic in enumerate(mosaics):
        for x, box, starts in mosaic.tiles:
            x = arrays[x.name] if isinstance(x, da.Array) else x
            described.append(repr((number, label := getattr(x, "name", x), box, starts)))
            for target, piece in _pieces(Tile(x, box, starts), bounds.get(label), wanted):
                blocks.setdefault(target, [[] for _ in mosaics])[number].append(piece)
    token = tokenize(described, chunks, [(type(each).__module__, each.dtype.str) for each in metas])
    name, halo_name, tasks = f"assemble-{token}", f"halos-{token}", {}
    all_used = 2 * math.prod(mosaics[0].shape) >= sum(x.size for x in arrays.values())
    # The thin pieces of each chunk, and the key of the task that cuts them out.
    halos: dict[Any, tuple[Any, list[Key]]] = {}
    cut = Counter[Any]()  # the share of each chunk that those pieces are
    for block, parts in blocks.items():
        shares: dict[Any, float] = {}
        for piece in itertools.chain(*parts):
            if type(piece.source) is tuple:
                shares[piece.source] = shares.get(piece.source, 0) + piece.share
        # A chunk that gives only a halo need not be held, or sent to another worker, for that.
        major = max(shares.values(), default=0)
        thin = {source for source, share in shares.items() if _THIN * share <= major}
        cut.update({source: shares[source] for source in thin})
        numbers = {source: number for number, source in enumerate(shares)}
        plans: list[list[Any]] = [[] for _ in parts]
        for plan, pieces in zip(plans, parts, strict=True):
            for source, taken, place, _ in pieces:
                if type(source) is not tuple:
                    plan.append((None, source, place))
                elif source in thin:
                    (keys := halos.setdefault(source, ((halo_name, len(halos)), []))[1]).append(taken)
                    plan.append((numbers[source], len(keys) - 1, place))
                else:
                    plan.append((numbers[source], taken, place))
        shape = tuple([sizes[each] for sizes, each in zip(chunks, block, strict=True)])
        reads = [TaskRef(halos[each][0] if each in thin else each) for each in shares]
        tasks[name, *block] = Task(
            (name, *block), functools.partial(_assemble, plans, shape, metas, all_used), *reads
        )
    graph = HighLevelGraph.merge(*[x.dask for x in arrays.values()])
    layers, names = dict(graph.layers), {x.name for x in arrays.values()}
    dependencies = {**graph.dependencies, name: names}
    if halos:
        cuts = {
            key: Task(key, functools.partial(_halos, keys), TaskRef(source))
            for source, (key, keys) in halos.items()
        }
        size = max(math.prod(x.chunksize) * x.itemsize for x in arrays.values()) * max(cut.values())
        layers[halo_name] = MaterializedLayer(cuts, collection_annotations={RESULT_BYTES: size})
        dependencies |= {halo_name: {source[0] for source in halos}, name: {*names, halo_name}}
    whole = da.Array(
        HighLevelGraph(layers | {name: CulledLayer(tasks)}, dependencies), name, chunks, meta=metas[0]
    )
    if len(mosaics) == 1:
        return [whole]
    size = math.prod(whole.chunksize) * sum(each.dtype.itemsize for each in metas)
    whole.dask.layers[name].collection_annotations[RESULT_BYTES] = size
    axes = tuple(range(len(chunks)))
    return [
        da.blockwise(functools.partial(_nth, place), axes, whole, axes, meta=meta, token="shifted")
        for place, meta in enumerate(metas)
    ]


def _cut_in_memory(x: Any, chunks: Chunks) -> Any:
    """Return an array in memory as views, which are data and not tasks, so that no read can wait for them."""
    if type(whole := in_memory(x)) is not np.ndarray or 0 in whole.strides:
        return None
    name = f"array-{tokenize(x.name, chunks)}"
    places = zip(np.ndindex(*map(len, chunks)), da.core.slices_from_chunks(chunks), strict=True)
    return da.Array({(name, *index): whole[key] for index, key in places}, name, chunks, meta=x._meta)


def in_chunks(operands: Sequence[Any], wanted: Sequence[Chunks]) -> list[Any]:
    """Return the operands of some tasks, which are Dask arrays or mosaics, as arrays with given chunks."""
    results, groups = list(operands), dict[Chunks, dict[int, Mosaic]]()
    for place, (x, chunks) in enumerate(zip(operands, wanted, strict=True)):
        pairs = list(zip(x.chunks, chunks, strict=True))
        # Dask's own plans how to merge many chunks.
        merges = any(max(sizes) > 2 * max(own) for own, sizes in pairs)
        differs = not isinstance(x, Mosaic) and x.chunks != chunks
        if differs and (cut := _cut_in_memory(x, chunks)) is not None:
            results[place] = cut
        elif differs and is_iota(x):  # Pieces of its own chunks would all be cut at once, and then wait.
            (results[place],) = grid(x, x.shape, x.dtype, chunks)
        elif isinstance(x, Mosaic) and merges:
            results[place] = x.array().rechunk(chunks)
        elif isinstance(x, Mosaic) or (x.chunks != chunks and not merges and can_assemble(x)):
            mosaic = x if isinstance(x, Mosaic) else Mosaic.of(x)
            groups.setdefault(chunks, {})[place] = mosaic._replace(chunks=chunks)
        elif x.chunks != chunks:
            results[place] = x.rechunk(chunks)
    for group in groups.values():
        for place, x in zip(group, _assembled(list(group.values())), strict=True):
            results[place] = x
    return results


def rechunked(x: Any, chunks: Chunks) -> Any:
    """Do as Dask's ``rechunk``, which would copy every part of a large broadcast at once."""
    return in_chunks([x], [chunks])[0]


def _assigned(key: Key, chunk: Any, value: Any) -> Any:
    chunk = plain_chunk(chunk).copy()
    chunk[key] = value
    return chunk


def with_strided_box(x: Any, box: Box, value: Any) -> Any:
    """Put a value, which has the box's shape or none, in place of a box whose steps are positive."""
    axes = [list(_by_chunk(taken, _bounds(sizes))) for taken, sizes in zip(box, x.chunks, strict=True)]
    if value.ndim:
        value = rechunked(value, tuple([tuple([len(local) for *_, local in cuts]) for cuts in axes]))
    x, value = in_one_pass([x, value])
    name = f"setitem-{tokenize(x.name, repr(box), value.name)}"
    tasks = {(name, *block): Alias((name, *block), (x.name, *block)) for block in np.ndindex(*x.numblocks)}
    for place in np.ndindex(*map(len, axes)):
        block, _, local = zip(*[cuts[each] for cuts, each in zip(axes, place, strict=True)], strict=True)
        operands = TaskRef((x.name, *block)), TaskRef((value.name, *place[: value.ndim]))
        assign = functools.partial(_assigned, tuple(map(as_slice, local)))
        tasks[name, *block] = Task((name, *block), assign, *operands)
    return da.Array(HighLevelGraph.from_collections(name, tasks, [x, value]), name, x.chunks, meta=x._meta)
