"""Custom kernels for gather, scatter and top-k, which fused kernels cannot express.

They view an array as (outer, indexed, inner) axes. Each call does one numbered part of the work, and no
result depends on how many parts there are. Indices were checked earlier, but an index that is out of range
still never reaches memory.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Literal

from ...base.dtypes import BITS, KIND, integer_range
from ...base.indices import COMBINERS
from ...compiler.llvm.builder import Function, Value, Variable, suffix_of
from ...compiler.llvm.expressions import astype, emit
from .jit import VECTOR_BYTES, Compiled

#: What lies along the last of the three axes: one element, a contiguous row with one index, or anything.
Inner = Literal["one", "row", "any"]


# The prefetch distance in rows, and how many indices a scatter filters at once.
_AHEAD, _SIFTED = 8, 512
# The longest line, in bytes, that is fetched whole before its elements are read in any order.
_FETCHED = 1 << 16
# How many elements of a row give top-k its floor.
_SAMPLED = 2048


def begin_part(words: int) -> tuple[Function, Value, list[Value]]:
    """Start a custom kernel. Return its function, the number of its part, and its int64 arguments."""
    code = Function("part", ["ptr", "ptr", "int64", "int64"])
    start = code.args[0].load("ptr")
    number = (code.args[0] + 8).load() - code.args[0].load()
    return code, number, [(start + 8 * place).load() for place in range(words)]


def pointer(word: Value) -> Value:
    return word.convert("inttoptr", "ptr")


def prefetch(address: Value) -> None:
    """Prefetch a cache line for reading. The address need not be valid."""
    address.code.call(
        "llvm.prefetch.p0", [address, *[address.code.constant(hint, "int32") for hint in (0, 3, 1)]]
    )


def _prefetch(row: Value, size: Value) -> None:
    code = row.code
    with code.loop(0, code.at_most(size, 512), 64) as offset:
        prefetch(row + offset)


def _vectors(count: Value, lanes: int) -> Iterator[tuple[Value, int]]:
    """Yield the start and the lanes of each vector of a run: long ones, short ones, then elements."""
    begin: Value | int = 0
    for run in (lanes, lanes // 4, 0):
        end = count & -run if run else count
        with count.code.loop(begin, end, run or 1) as place:
            yield place, run
        begin = end


def _copy(target: Value, source: Value, size: Value) -> None:
    """Copy at least a vector of bytes. ``memcpy`` is slower for rows of a few kilobytes."""
    code = target.code
    with code.loop(0, size, VECTOR_BYTES) as start:
        start = code.at_most(start, size - VECTOR_BYTES)
        (target + start).store((source + start).load("uint8", VECTOR_BYTES))


def _line(start: Value, steps: Sequence[Value], o: Value) -> Value:
    """Return an array's address at index ``o`` of the outer axis.

    ``steps`` are its three strides, then the length of a run along the outer axis, and the runs' stride.
    """
    return start + o % steps[3] * steps[0] + o / steps[3] * steps[4]


@contextmanager
def _elements(code: Function, inner: Inner, count: Value) -> Iterator[Value]:
    if inner == "one":
        yield code.constant(0)
    else:
        with code.loop(0, count) as place:
            yield place


@cache
def compile_gather(item: int, inner: Inner) -> Compiled:
    """Compile ``result[o, j, i] = x[o, indices[o, j, i], i]``. A part is a run of the result's rows."""
    code, number, words = begin_part(18)
    result, x, indices = map(pointer, words[:3])
    outer, count, width, size, run = words[3:8]
    steps, index_steps = words[8:13], words[13:]
    first, stop = number * run, code.at_most((number + 1) * run, outer * count)

    def source(j: Value, i: Value | int) -> Value:
        index = (index_line + j * index_steps[1] + index_steps[2] * i).load()
        index = code.where(index.view("uint64") < size.view("uint64"), index, 0)
        return line + index * steps[1] + steps[2] * i

    with code.loop(first / count, (stop + count - 1) / count) as o:
        line, index_line = _line(x, steps, o), _line(indices, index_steps, o)
        end = code.at_most(stop - o * count, count)
        begin = code.at_least(first - o * count, 0)
        if inner == "one":
            dense = steps[1].equals(item) & (size * item <= code.at_most((end - begin) * 64, _FETCHED))
            with code.when(dense), code.loop(0, size * item, 64) as offset:
                prefetch(line + offset)
        with code.loop(begin, end) as j:
            row = result + (o * count + j) * (width * item)
            if inner == "row":
                _prefetch(source(code.at_most(j + _AHEAD, end - 1), 0), width * item)
                long = width * item >= VECTOR_BYTES
                with code.when(long):
                    _copy(row, source(j, 0), width * item)
                with code.when(~long):
                    code.call("memcpy", [row, source(j, 0), width * item], "ptr")
            else:
                with _elements(code, inner, width) as i:
                    (row + i * item).store(source(j, i).load(f"uint{8 * item}"))
    return Compiled([(code, None)])


@cache
def compile_scatter(
    dtype: str, total_dtype: str, reduce: str, inner: Inner, scaled: bool = False
) -> Compiled:
    """Compile ``total[o, indices[o, j, i], i] += values[o, j, i]``, or another way of combining.

    A part owns a run of the first axis and a run of the indices, and takes its values in their order. It
    first copies its totals from ``start``, or without one fills them, which leaves them in the cache. Totals
    of a wider dtype are kept in scratch memory.
    """
    code, number, words = begin_part(23)
    result, values, indices, start = map(pointer, words[:4])
    outer, count, width, size, outer_run, owners, share, fill, scale = words[4:13]
    steps, index_steps = words[13:18], words[18:]
    first, low = number / owners * outer_run, number % owners * share
    owned = code.at_least(code.at_most(size - low, share), 0).view("uint64")
    item, total_item = BITS[dtype] // 8, BITS[total_dtype] // 8

    lanes, wide = 2 * VECTOR_BYTES // total_item, dtype != total_dtype
    length = owned.view("int64") * width

    def move(target: Value, to: str, source: Value, given: str) -> None:
        for i, run in _vectors(length, lanes):
            (target + i * (BITS[to] // 8)).store(
                astype((source + i * (BITS[given] // 8)).load(given, run), to)
            )

    def index_at(j: Value, i: Value | int) -> tuple[Value, Value]:
        index = (index_line + j * index_steps[1] + index_steps[2] * i).load()
        return index - low, (index - low).view("uint64") < owned

    def combine(target: Value, source: Value, lanes: int) -> None:
        new = astype(source.load(dtype, lanes), total_dtype)
        if scaled:
            new = new * astype(scale.view("float64"), total_dtype)
        if reduce != "set":
            new = emit(COMBINERS[reduce], total_dtype, [target.load(total_dtype, lanes), new])
        target.store(new)

    def rows() -> None:
        """Filter the owned rows without branching, so that the next ones can be prefetched."""
        kept = code.allocate(f"[{2 * _SIFTED} x i64]")
        with code.loop(0, count, _SIFTED) as batch:
            found = Variable(code.constant(0))
            with code.loop(batch, code.at_most(batch + _SIFTED, count)) as j:
                index, mine = index_at(j, 0)
                (kept + found.get() * 16).store(line + j * steps[1])
                (kept + found.get() * 16 + 8).store(total + index * (width * total_item))
                found.set(found.get() + mine.convert("zext", "int64"))
            with code.loop(0, found.get()) as place:
                _prefetch(
                    (kept + code.at_most(place + _AHEAD, found.get() - 1) * 16).load("ptr"), width * item
                )
                source, target = ((kept + place * 16 + offset).load("ptr") for offset in (0, 8))
                for i, run in _vectors(width, lanes):
                    combine(target + i * total_item, source + i * item, run)

    with code.loop(first, code.at_most(first + outer_run, outer)) as o:
        line, index_line = _line(values, steps, o), _line(indices, index_steps, o)
        offset = (o * size + low) * width * item
        total = code.args[0] + 64 if wide else result + offset
        with code.when(words[3].equals(0)):
            bits = fill if total_item == 8 else fill.convert("trunc", f"int{8 * total_item}")
            for i, run in _vectors(length, lanes):
                (total + i * total_item).store(bits.splat(run))
        with code.when(words[3].differs(0) & (words[3].differs(words[0]) | wide)):
            move(total, total_dtype, start + offset, dtype)
        if inner == "row":
            rows()
        else:
            with code.loop(0, count) as j, _elements(code, inner, width) as i:
                index, mine = index_at(j, i)
                with code.when(mine):
                    target = total + (index * width + i) * total_item
                    combine(target, line + j * steps[1] + i * steps[2], 0)
        if wide:
            move(result + offset, dtype, total, total_dtype)
    return Compiled([(code, None)])


def _key(x: Value, largest: bool) -> Value:
    """Return a signed integer that is greater for a better value. NaN is the greatest value, and -0 is 0."""
    signed = f"int{BITS[x.dtype]}"
    least, most = integer_range(signed)
    if KIND[x.dtype] == "f":
        raw = (x + 0.0).view(signed)
        key = x.code.where(x.differs(x), most, raw ^ ((raw >> BITS[signed] - 1) & most))
    else:
        key = x if KIND[x.dtype] == "i" else x.view(signed) ^ least
    return key if largest else ~key


def _sift() -> Function:
    """``sift(keys, ids, size, key, id)`` replaces the worst entry, which is the root, of a heap."""
    code = Function("sift", ["ptr", "ptr", "int64", "int64", "int64"])
    keys, ids, size, key, index = code.args

    def entry(place: Value) -> tuple[Value, Value]:
        return (keys + place * 8).load(), (ids + place * 8).load()

    def worse(a: tuple[Value, Value], b: tuple[Value, Value]) -> Value:
        return (a[0] < b[0]) | (a[0].equals(b[0]) & (a[1] > b[1]))

    def put(place: Value, pair: tuple[Value, Value]) -> None:
        (keys + place * 8).store(pair[0])
        (ids + place * 8).store(pair[1])

    hole, sinking = Variable(code.constant(0)), Variable(size > 1)
    with code.repeat(sinking):
        left = hole.get() * 2 + 1
        right = code.at_most(left + 1, size - 1)
        child = code.where(worse(entry(right), entry(left)), right, left)
        rises = worse(entry(child), (key, index))
        with code.when(rises):
            put(hole.get(), entry(child))
            hole.set(child)
        sinking.set(rises & (child * 2 + 1 < size))
    put(hole.get(), (key, index))
    return code


def _lanes_as_bits(mask: Value) -> Value:
    """Return an int64 with a bit for each of 8, 16 or 32 lanes, the first lowest."""
    bits = mask.code.emit(f"bitcast {mask} to i{mask.lanes}", f"uint{mask.lanes}")
    return bits.convert("zext", "int64")


def _kth_greatest(keys: Variable, k: Value) -> Value:
    """Return a key that at least ``k`` lanes reach. It uses the vector up."""
    code, least = k.code, integer_range(keys.dtype)[0]
    name = f"llvm.vector.reduce.smax.{suffix_of(keys.dtype, keys.lanes)}"
    with code.loop(1, k):
        keys.set(code.where(keys.get().equals(code.call(name, [keys.get()], keys.dtype)), least, keys.get()))
    return code.call(name, [keys.get()], keys.dtype)


@cache
def compile_top_k(dtype: str, largest: bool) -> Compiled:
    """Compile the indices of the ``k`` best of each contiguous row. A part is a run of rows.

    A heap holds the best so far, and only those elements of a vector that can enter it are visited.
    For a small ``k``, the best of each lane over the start of the row first gives a floor that few reach.
    """
    code, number, words = begin_part(8)
    result, scratch, x = map(pointer, words[:3])
    rows, size, k, run, row_step = words[3:]
    item, keys = BITS[dtype] // 8, scratch + number * k * 8
    lanes, signed = min(32, 4 * VECTOR_BYTES // item), f"int{8 * item}"

    with code.loop(number * run, code.at_most((number + 1) * run, rows)) as row:
        start, ids = x + row * row_step, result + row * k * 8

        def offer(j: Value, always: bool = False) -> None:
            key = astype(_key((start + j * item).load(dtype), largest), "int64")
            with code.when(code.constant(True, "bool") if always else key > keys.load()):
                code.call("sift", [keys, ids, k, key, j], "int64")

        with code.loop(0, k) as place:
            for array, worst in zip((keys, ids), integer_range("int64"), strict=True):
                (array + place * 8).store(code.constant(worst))
        with code.loop(0, k) as j:
            offer(j, always=True)
        whole = k + ((size - k) & -lanes)
        tops = Variable(code.constant(integer_range(signed)[0], signed, lanes))
        with code.loop(k, code.where(k <= lanes // 4, code.at_most(whole, _SAMPLED), 0), lanes) as at:
            tops.set(code.at_least(tops.get(), _key((start + at * item).load(dtype, lanes), largest)))
        floor = _kth_greatest(tops, code.at_most(k, lanes // 4))
        with code.loop(k, whole, lanes) as at:
            vector = _key((start + at * item).load(dtype, lanes), largest)
            marks = _lanes_as_bits((vector >= floor) & (vector > astype(keys.load(), signed)))
            left, more = Variable(marks), Variable(marks.differs(0))
            with code.repeat(more):
                offer(at + code.call("llvm.cttz.i64", [left.get(), code.constant(True, "bool")], "int64"))
                marks = _lanes_as_bits(vector > astype(keys.load(), signed))
                left.set(left.get() & (left.get() - 1) & marks)
                more.set(left.get().differs(0))
        with code.loop(whole, size) as j:
            offer(j)
        with code.loop(1, k) as turn:  # The worst goes to the end, again and again.
            last, worst_id = (k - turn) * 8, ids.load()
            code.call("sift", [keys, ids, k - turn, (keys + last).load(), (ids + last).load()], "int64")
            (ids + last).store(worst_id)
    return Compiled([(code, None), (_sift(), None)])
