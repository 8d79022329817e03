"""Functionalisation: a write gives an array's root a new value, and its views read that when next used.

A result that may be a view only remembers the call that made it. Whether it is one, and of which elements, is
found when a write makes that matter, by making the same call on a blank array.
"""

from typing import Any

from ..backends import Shape
from ..backends.layout import shares_memory
from ..compiler.lazy import Symbol
from .array import TracedArray
from .calls import arrays_of, as_given, replaced
from .namespace import namespace_for
from .scope import Invocation
from .views import Region, blank_like, region_of, strides_in_memory, unknown_sharing


class Alias:
    """What is known of the memory that a traced array shares."""

    #: The array that it may be a view of, and the call and the place among its results, until that is
    #: settled.
    parent: TracedArray | None = None
    made_by: tuple[Invocation, int] | None = None
    #: The array that owns its memory, if that is another. ``unknown`` says that it only may.
    root: TracedArray | None = None
    unknown = False
    blank: Any = None
    region: Region | None = None
    #: For a root that is a slice at an index whose value is not known: the array and the key that gave it.
    window: tuple[TracedArray, Any] | None = None
    #: Whether it was made without a derivative, as by ``detach``.
    stopped = False
    #: Whether its value is memory from outside the function, which untraced code may change.
    borrowed = False
    #: For a root: the count at its last write, and its strides before its first.
    written = 0
    strides: Shape | None = None
    #: Whether nothing has read the value since a write made it, so that the next write need not copy it.
    private = False

    def __init__(self, family: list[int] | None = None) -> None:
        #: A count of writes, common to all the arrays that may share memory, and how many this one has seen.
        self.family = family or [0]
        self.seen = self.family[0]


def alias_of(x: TracedArray) -> Alias:
    """Return an array's record, which is made on first use."""
    if x.alias is None:
        x.alias = Alias()
    alias: Alias = x.alias
    return alias


def link(view: TracedArray, parent: TracedArray, made_by: tuple[Invocation, int], stopped: bool) -> None:
    """Note that one of the results of a call may be a view of an operand."""
    view.alias = alias = Alias((parent.alias or alias_of(parent)).family)
    alias.parent, alias.made_by, alias.stopped = parent, made_by, stopped


def _made_again(parent: TracedArray, call: Invocation, place: int) -> Any:
    def stand_in(x: Any) -> Any:
        if x is parent:
            return x.alias.blank
        return as_given(x, blank_like(x)) if isinstance(x, TracedArray) else x

    args, kwargs = replaced((call.args, call.kwargs), stand_in)
    return arrays_of(call._replace(args=[call.host(*args, **kwargs)], kwargs={}))[place]


def blank_of(x: TracedArray) -> Any:
    """Return the blank that stands for an array, having settled whether it is a view."""
    chain = []
    while (parent := alias_of(x).parent) is not None:
        chain.append(x)
        x = parent
    if x.alias.blank is None:
        x.alias.blank = blank_like(x, x.alias.strides)
    for view in reversed(chain):
        alias, root = view.alias, x if x.alias.root is None else x.alias.root
        alias.blank = x.backend.without_warnings(_made_again, x, *alias.made_by)
        if (shared := shares_memory(alias.blank, root.alias.blank)) is not False:
            alias.root, alias.unknown = root, shared is None
            alias.stopped |= x.alias.root is not None and x.alias.stopped
        alias.parent = alias.made_by = None
        x = view
    return x.alias.blank


def root_of(x: TracedArray) -> TracedArray:
    """Return the array that owns the memory of ``x``."""
    if x.alias is None:
        return x
    if x.alias.parent is not None:
        blank_of(x)
    root: TracedArray = x if x.alias.root is None else x.alias.root
    return root


def region_in_root(x: TracedArray, key: Any = None) -> Region:
    """Return the part of its root that a view covers, or that a basic key takes of it."""
    alias = x.alias
    if alias.unknown:
        raise unknown_sharing()
    if key is not None:
        return region_of(alias.root.alias.blank, alias.blank[key])
    alias.region = alias.region or region_of(alias.root.alias.blank, alias.blank)
    region: Region = alias.region
    return region


def catch_up(x: TracedArray) -> None:
    """Take in any writes to the memory of ``x``."""
    root, alias = root_of(x), x.alias
    if root.alias.window is not None and root.alias.seen != alias.family[0]:
        whole, key = root.alias.window
        root.value = TracedArray(whole.scope.read(whole))[key].value
        root.alias.written = root.alias.seen = alias.family[0]
    if root is not x and root.alias.written > alias.seen:
        xp, view = namespace_for(x.backend), region_in_root(x).read(TracedArray(root.value))
        view = xp.astype(view, view.dtype) if root.alias.private else view
        x.value, alias.borrowed = (xp.stop_gradient(view) if alias.stopped else view).value, False
    alias.seen = alias.family[0]


def replace_value(root: TracedArray, value: Any, private: bool) -> None:
    """Give a root the value that a write made."""
    alias = alias_of(root)
    if alias.strides is None:
        alias.strides = strides_in_memory(root.value) if root.ndim and root.backend.writable else ()
    alias.family[0] += 1
    alias.written = alias.seen = alias.family[0]
    alias.private, alias.borrowed = private, False
    root.value, root.backend = value, TracedArray(value).backend


def peek(x: Any) -> Any:
    """Return an array's present value, for a look that keeps nothing."""
    if not isinstance(x, TracedArray):
        return x
    if x.alias is not None:
        x.scope.catch_up(x)
    value = x.value
    if type(value) is Symbol and value.value is not None:
        x.value = value = value.value
    return value
