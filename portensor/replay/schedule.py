"""Puts a recording in the order that it runs in, with no dead code, and in groups that fuse."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from .geometry import axis_map, extent
from .nodes import MAP, NEVER, REDUCE, STEP, WRITE, Node, View
from .trace import LARGE

# The most nodes in a group. Small work is cut short, so that its few kernels repeat and compile quickly.
_SMALL_GROUP, _LARGE_GROUP = 32, 1024
# How many later writes are compared with a view one by one. The rest are taken together.
_LOOK_AHEAD = 8


def overwritten(x: View, time: int) -> bool:
    """Whether a view's memory may have changed before some time."""
    write = x.node.after
    for _ in range(_LOOK_AHEAD):
        if write is None or not write.live or write.time >= time:
            return False
        if write.region is not None and x.overlaps(write.region):
            return True
        write = write.after
    low, high = extent(x.shape, x.strides, x.item)
    start, stop = _spoilt(write)
    return x.offset + low < stop and start < x.offset + high


def _spoilt(write: Node | None) -> tuple[int, int]:
    """Return the bytes between which a write and all that follow it lie."""
    chain = []
    while write is not None and write.spoils is None:
        chain.append(write)
        write = write.after
    start, stop = (write and write.spoils) or (NEVER, -NEVER)
    for write in reversed(chain):
        if (region := write.region) is not None:
            low, high = extent(region.shape, region.strides, region.item)
            start, stop = min(start, region.offset + low), max(stop, region.offset + high)
        write.spoils = start, stop
    return start, stop


def arrangement(x: View) -> tuple[int | None, ...] | None:
    """Return how a view permutes and broadcasts all of its node, or None if it does anything else."""
    node = x.node
    if x.dtype_name != node.dtype:
        return None
    found = axis_map(node.shape, node.strides, x.offset, x.shape, x.strides)
    return found and found.order


def _require(node: Node | None, time: int) -> None:
    if node is not None:
        node.live = True
        node.needed = min(node.needed, time)


def _merged_into(group: Node) -> Node:
    while group.group is not group:
        group = group.group  # type: ignore[assignment]
    return group


def _merge(early: Node, late: Node) -> bool:
    """Delay a group, if it can wait, to make it part of a later one that reads the same large value."""
    if WRITE in (early.kind, late.kind) or early.depth != late.depth:
        return False
    if len(early.members) + len(late.members) > _LARGE_GROUP:
        return False
    for node in early.members:
        if node.needed <= late.time or any(overwritten(x, late.time) for x in node.args):
            return False
    for node in early.members:
        node.group = late
    late.members = sorted(late.members + early.members, key=lambda node: -node.time)
    return True


def _group_for(node: Node) -> Node:
    """Return the last node of the group that computes this one."""
    group = node.group and _merged_into(node.group)
    if group is None or group.depth != node.depth:
        return node
    large = math.prod(node.shape) >= LARGE
    # A large value that others need too is a second result of its first reader's kernel.
    if node.needed != NEVER and (not large or node.needed <= group.time or group.kind is WRITE):
        return node
    if len(group.members) >= _SMALL_GROUP and (
        len(group.members) >= _LARGE_GROUP or not (large or math.prod(group.shape) >= LARGE)
    ):
        return node
    for x in node.args:
        if x.node.after is not None and overwritten(x, group.time) and not overwritten(x, node.time):
            return node
    return group


def schedule(nodes: Sequence[Node], outputs: Iterable[Node]) -> list[Node]:
    """Return the steps, and the last node of each group, in order. A group's ``members`` are in reverse."""
    for time, node in enumerate(nodes):
        node.time = time
        for x in node.results:
            x.node.time = time
    for node in outputs:
        _require(node, len(nodes))
    tasks = []
    for node in reversed(nodes):
        if node.kind is STEP:
            if node.live or any(x.node.live for x in node.results):
                tasks.append(node)
                for x in node.args:
                    _require(x.node, node.time)
                    x.node.shadowed = False
                for x in node.results:
                    x.node.live = True
                    _require(x.node.before, node.time)
            continue
        if not node.live:
            continue
        if node.shadowed and node.after.live:  # type: ignore[union-attr]
            _require(node.before, node.time)
            continue
        reader, node.group = node.group, _group_for(node)
        if (group := node.group) is node:
            _require(node, NEVER if reader is None else reader.time)
            node.members = []
            tasks.append(node)
            _require(node.before, node.time)
        group.members.append(node)
        for x in node.args:
            source = x.node
            source.live = True
            if source.shadowed and x.overlaps(source.region):  # type: ignore[arg-type]
                source.shadowed = False
            if source.kind is not MAP and source.kind is not REDUCE:
                continue
            plain = x.shape == source.shape and x.strides == source.strides and x.dtype_name == source.dtype
            if not (plain and not x.offset) and arrangement(x) is None:
                _require(source, group.time)
            elif source.group is None:
                source.group = group
            elif (other := _merged_into(source.group)) is not group:
                early, late = (group, other) if group.time < other.time else (other, group)
                if math.prod(source.shape) >= LARGE and _merge(early, late):
                    source.group = group = late
                else:
                    source.group = early
                    _require(source, late.time)
    return [node for node in reversed(tasks) if node.kind is STEP or node.group is node]
