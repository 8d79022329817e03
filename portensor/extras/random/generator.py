"""The generator: a key, and a count of the calls so far."""

from __future__ import annotations

import functools
import hashlib
import math
import operator
import secrets
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any, TypeAlias

from ...backends import Proxy, Shape, array_namespace, backend_of
from ...backends.registry import RunTimeNumber, RunTimeState, finished, is_array, plain_like
from ...backends.staging import Stage, current_stage
from ...base.dtypes import HALVES, KIND, integer_range, promote, wrap_integer
from ...base.locks import process_lock
from ...base.shapes import broadcast, check_expands, integer, one_axis
from ...core.along_axis import multiply_broadcast
from ...core.gather import take
from ...dispatch import named
from ...primitives.threefry import threefry
from .choosing import by_logits, in_order_of
from .samplers import sample

Size: TypeAlias = int | Sequence[int] | None
#: Two words: integers, or after a traced number was folded in, int32 arrays of one element.
Key: TypeAlias = tuple[Any, Any]

# An array in memory is made in rows of this length, so that no array of positions is as large as it.
_ROW = 1 << 12
# The second word of `fold_in`'s counter, which no count of calls reaches.
_FOLDED = -1
_counting = process_lock()


def shape_of(size: Size) -> Shape:
    """Read a ``size`` as NumPy does."""
    given = () if size is None else size if isinstance(size, Sequence) else (size,)
    shape = tuple([integer(each, "size") for each in given])
    if min(shape, default=0) < 0:
        raise ValueError(f"size must not be negative, got {size}")
    return shape


def _int32(x: Any) -> Any:
    xp = array_namespace(x)
    return xp.astype(x, xp.int32)


def _derived(key: Key, first: Any, second: Any) -> Key:
    words = (*key, first, second)
    if isinstance(key[0], int) and isinstance(first, int):
        a, b = threefry(*words)
        return a & 0xFFFFFFFF, b & 0xFFFFFFFF
    like = key[0] if isinstance(first, int) else first
    xp = array_namespace(like)
    a, b = xp.threefry(
        *[xp.full_like(like, wrap_integer(x, "int32")) if isinstance(x, int) else x for x in words]
    )
    return a, b


def _packed(keys: Sequence[Key], parameters: Sequence[int], dtype: str, like: Any) -> Any:
    """Return the words of some keys and then the parameters, as one vector beside ``like``."""
    backend, words = backend_of(like), [word for key in keys for word in key]
    if isinstance(words[0], int):
        return backend.asarray([wrap_integer(word, "int32") for word in (*words, *parameters)], dtype, like)
    moved: list[Any] = [x if isinstance(x, Proxy) else backend.receive(x, backend_of(x), like) for x in words]
    xp = array_namespace(*moved)
    parts = [xp.astype(x, backend.dtypes[dtype], copy=False) for x in moved]
    if parameters:
        parts.append(backend.asarray([wrap_integer(word, "int32") for word in parameters], dtype, like))
    return xp.concat(parts)


class Generator(RunTimeState):
    """A stream of random arrays, from `default_rng`.

    Every method takes ``size`` as NumPy does, and on Dask ``chunks``; by default an array with the shape of
    ``like`` gets its chunks. A floating ``dtype`` is by default that of the array parameters, or else of
    ``like``, or else the backend's default. Parameters may be arrays, except in ``integers``, and gradients
    flow to ``low``, ``high``, ``loc`` and ``scale``. The [guide](random.md) has the details.

    Examples
    --------
    >>> rng = pt.random.default_rng(0)
    >>> saved, first = rng.state, rng.normal(size=3)
    >>> rng.state = saved
    >>> bool((rng.normal(size=3) == first).all())
    True
    """

    #: The run of ``jax.jit`` or the like in which its key was chosen. It can draw in no other.
    _stage: Stage | None = None
    #: For the stand-in of an argument of ``pt.jit``, what reaches the generator of each call.
    _each_call: Callable[..., list[Any]] | None = None

    def __init__(self, key: Key, like: Any) -> None:
        self._key, self._calls, self._like, self._stage = key, 0, plain_like(like), current_stage()

    @property
    def state(self) -> dict[str, int]:
        """All that the rest of the stream depends on. It can be set, also on another backend."""
        self._check_known()
        return {"key0": self._key[0], "key1": self._key[1], "calls": self._calls}

    @state.setter
    def state(self, state: dict[str, int]) -> None:
        if not isinstance(state, dict) or state.keys() != self.state.keys():
            raise ValueError(f"state must have the keys {', '.join(self.state)}, got {state!r:.80}")
        first, second, calls = (integer(state[name], name) for name in self.state)
        if calls < 0:
            raise ValueError(f"calls must not be negative, got {calls}")
        self._key, self._calls, self._stage = (first, second), calls, current_stage()

    def _check_known(self) -> None:
        stage = current_stage()
        if self._each_call is not None or (stage is not None and stage.each_call and stage != self._stage):
            raise TypeError(
                "the state of a generator from outside jit differs for each call, so it cannot be read, set "
                "or copied inside; use rng.spawn or rng.fold_in"
            )

    def __copy__(self, memo: Any = None) -> Any:
        self._check_known()
        return self.twin()

    __deepcopy__ = __copy__

    def signature(self) -> Any:
        backend = backend_of(self._like)
        return backend, backend.dtype_name(self._like.dtype), str(backend.device(self._like))

    def constants(self) -> Any:
        return self._key

    def stand_in(self, each_call: Callable[..., list[Any]]) -> Generator:
        first, second = map(_int32, each_call(Generator.constants, self._like))
        twin = Generator((first, second), self._like)
        twin._each_call = each_call
        return twin

    def _keys(self) -> list[Key]:
        """Use up one call, and return its two keys."""
        stage = current_stage()
        each_call = self._each_call if stage == self._stage else None
        if stage is not None and stage != self._stage and stage.each_call and isinstance(self._key[0], int):
            each_call = functools.partial(stage.each_call, self)
        if each_call is not None:
            *key, low, high = map(_int32, each_call(Generator._advance, self._like))
            return [_derived((key[0], key[1]), low, high + which) for which in range(2)]
        if stage is not None and stage != self._stage:
            raise TypeError(
                f"this generator was made outside {stage.transform}, or without a seed, so every run of the "
                "code inside would repeat one draw. Pass in an integer array that differs for each run, such "
                "as the step, and draw from rng.fold_in(step); or draw outside, and pass the numbers in"
            )
        first, second, low, high = self._advance()
        return [_derived((first, second), low, high + which) for which in range(2)]

    def _advance(self) -> tuple[Any, Any, int, int]:
        """Count a call. Return the key, and the two words of the call's counter."""
        with _counting:
            number, self._calls = self._calls, self._calls + 1
        return *self._key, number, number >> 32 << 1

    def _folded(self, number: Any) -> Key:
        # The lock also keeps torch.compile out, which would take minutes over Threefry of a symbolic integer.
        with _counting:
            return _derived(self._key, number, _FOLDED)

    def _draw(
        self, sampler: str, shape: Shape, dtype: str, chunks: Any, parameters: Sequence[int] = ()
    ) -> Any:
        like, backend, size = self._like, backend_of(self._like), math.prod(shape)
        counted = "int32" if size < (1 << 31) - _ROW else "int64"
        for each in (dtype, counted):
            backend.arithmetic_dtype(each)  # which raises if the backend would narrow it
        layout = shape or (1,)
        if not backend.lazy:
            layout = (-(-size // _ROW), _ROW) if size > 4 * _ROW else (size,)
        axes = backend.xp.grid(like, layout, backend.dtypes[counted], chunks if shape else None)
        words = _packed(self._keys(), parameters, counted, like)
        values = sample([words, *axes], layout, sampler, backend.dtypes[dtype])
        if math.prod(layout) != size:
            values = array_namespace(values).reshape(values, (-1,))[:size]
        return values if layout == shape else array_namespace(values).reshape(values, shape)

    def _floating(self, dtype: Any, *parameters: Any) -> str:
        backend = backend_of(self._like)
        if dtype is None:
            for given in (parameters, [self._like]):
                names = [backend_of(x).dtype_name(x.dtype) for x in given if _is_array(x)]
                if floating := [name for name in names if KIND[name] == "f"]:
                    return promote(floating)
            return backend.default_dtype("f", self._like)
        if KIND[name := backend.named(dtype)] != "f":
            raise TypeError(f"dtype must be real floating, got {name}")
        return name

    def _given(self, size: Size, dtype: str, **parameters: Any) -> tuple[Shape, list[Any]]:
        """Return the shape of a result, and its parameters as floats or as arrays of its dtype."""
        backend = backend_of(self._like)
        values: list[Any] = []
        for name, x in parameters.items():
            if _is_array(x):
                array_namespace(self._like, x)  # which refuses a mixture of libraries
                x = backend_of(x).adopt(x) if is_array(x) else x
                if KIND[held := backend_of(x).dtype_name(x.dtype)] == "c":
                    raise TypeError(f"{name} must be real, got {held}")
                values.append(array_namespace(x).astype(x, backend.dtypes[dtype], copy=False))
            elif isinstance(x, (Real, list, tuple)):
                values.append(float(x) if isinstance(x, Real) else backend.asarray(x, dtype, self._like))
            else:
                raise TypeError(f"{name} must be a real number or an array, got {type(x).__name__}")
        shapes = [tuple(getattr(x, "shape", ())) for x in values]
        shape = functools.reduce(broadcast, shapes) if size is None else shape_of(size)
        for name, each in zip(parameters, shapes, strict=True):
            check_expands(name, each, shape, "size")
        return shape, values

    def _scaled(self, sampler: str, shape: Shape, dtype: str, chunks: Any, scale: Any, shift: Any) -> Any:
        if isinstance(scale, float) and isinstance(shift, float) and (scale, shift) == (1, 0):
            return self._draw(sampler, shape, dtype, chunks)
        return multiply_broadcast(self._draw(sampler, shape, dtype, chunks), scale, c=shift)

    @named
    def random(self, size: Size = None, dtype: Any = None, *, chunks: Any = None) -> Any:
        """Draw from [0, 1)."""
        return self._draw("uniform", shape_of(size), self._floating(dtype), chunks)

    @named
    def uniform(
        self, low: Any = 0.0, high: Any = 1.0, size: Size = None, dtype: Any = None, *, chunks: Any = None
    ) -> Any:
        """Draw ``low + (high - low) * random()``, which rounding can take to ``high``."""
        name = self._floating(dtype, low, high)
        shape, (low, high) = self._given(size, name, low=low, high=high)
        backend = backend_of(self._like)
        subtract = array_namespace(low, high).subtract if _is_array(low) and _is_array(high) else operator.sub
        width, most = (
            backend.without_warnings(subtract, high, low),
            float(backend.xp.finfo(backend.dtypes[name]).max),
        )
        width = width if _is_array(width) else float(width)
        width = _checked(
            width, (width >= 0) & (width <= most), f"high - low must fit {name}, and not be negative"
        )
        return self._scaled("uniform", shape, name, chunks, width, low)

    @named
    def normal(
        self, loc: Any = 0.0, scale: Any = 1.0, size: Size = None, dtype: Any = None, *, chunks: Any = None
    ) -> Any:
        """Draw from a normal distribution with mean ``loc`` and standard deviation ``scale``."""
        name = self._floating(dtype, loc, scale)
        shape, (loc, scale) = self._given(size, name, loc=loc, scale=scale)
        scale = _checked(scale, scale >= 0, "scale must not be negative or NaN")
        return self._scaled("normal", shape, name, chunks, scale, loc)

    @named
    def integers(
        self,
        low: int,
        high: int | None = None,
        size: Size = None,
        dtype: Any = None,
        endpoint: bool = False,
        *,
        chunks: Any = None,
    ) -> Any:
        """Draw from ``range(low, high)``, or from ``range(low)``. With ``endpoint``, the end is included."""
        backend = backend_of(self._like)
        name = backend.default_dtype("i", self._like) if dtype is None else backend.named(dtype)
        if KIND[name] not in "iu":
            raise TypeError(f"dtype must be an integer dtype, got {name}")
        first, end = (
            (0, integer(low, "low")) if high is None else (integer(low, "low"), integer(high, "high"))
        )
        count, (least, most) = end + bool(endpoint) - first, integer_range(name)
        if count < 1 or first < least or first + count - 1 > most:
            problem = "is empty" if count < 1 else f"does not fit {name}"
            raise ValueError(f"the range from {first} to {end} {problem}")
        digits = [count >> place & 0xFFFF for place in range(0, count.bit_length(), 16)]
        return self._draw("integer", shape_of(size), name, chunks, [first, first >> 32, *digits])

    @named
    def bernoulli(self, p: Any = 0.5, size: Size = None, dtype: Any = None, *, chunks: Any = None) -> Any:
        """Draw True with probability ``p``, to within ``2**-24``, or as a float64 ``p`` has it."""
        backend = backend_of(self._like)
        wanted = "bool" if dtype is None else backend.named(dtype)
        name = "float64" if _is_array(p) and backend_of(p).dtype_name(p.dtype) == "float64" else "float32"
        shape, (p,) = self._given(size, name, p=p)
        p = _checked(p, (p >= 0) & (p <= 1), "p must be from 0 to 1")
        uniforms = self._draw("uniform", shape, name, chunks)
        result = array_namespace(uniforms, p).less(uniforms, p) if _is_array(p) else uniforms < p
        return finished(array_namespace(result).astype(result, backend.dtypes[wanted], copy=False))

    @named
    def categorical(self, logits: Any, axis: int = -1, size: Size = None, *, chunks: Any = None) -> Any:
        """Draw indices along ``axis``, with the probabilities ``softmax(logits)``."""
        name = self._floating(None, logits)
        name = "float32" if name in HALVES else name
        _, (logits,) = self._given(None, name, logits=logits)
        axis = one_axis(axis, getattr(logits, "shape", ()))
        batch = (*logits.shape[:axis], *logits.shape[axis + 1 :])
        shape = batch if size is None else shape_of(size)
        check_expands("logits without its axis", batch, shape, "size")
        if not logits.shape[axis]:
            raise ValueError(
                f"logits is {tuple(logits.shape)}, so there is nothing to draw along axis {axis}"
            )
        return by_logits(logits, axis, self._draw("uniform", shape, name, chunks))

    @named
    def permutation(self, x: Any, axis: int = 0, *, chunks: Any = None) -> Any:
        """Return ``range(x)`` in a random order, or a copy of an array that is shuffled along an axis."""
        if isinstance(x, (list, tuple)):
            x = backend_of(self._like).xp.asarray(x, device=backend_of(self._like).device(self._like))
        size = x.shape[one_axis(axis, x.shape)] if _is_array(x) else integer(x, "x")
        order = in_order_of(*[self._draw("word", shape_of(size), "int32", chunks) for _ in range(2)])
        return take(x, order, axis) if _is_array(x) else order

    @named
    def spawn(self, n_children: int) -> list[Generator]:
        """Return independent generators. This one moves on by one call."""
        (count,), key = shape_of(integer(n_children, "n_children")), self._keys()[0]
        return [Generator(_derived(key, child, 0), self._like) for child in range(count)]

    @named
    def fold_in(self, number: Any) -> Generator:
        """Return the generator for an integer, which may be traced. This one does not move on.

        The result depends on this one's key and on the low 32 bits of ``number`` alone. That is the way to
        draw inside ``jax.jit``, ``jax.lax.scan``, ``vmap`` and ``torch.export``. If ``number`` is an array of
        another library than this generator's or NumPy, the result draws arrays of that library.
        """
        if isinstance(number, RunTimeNumber) and isinstance(number, Integral):
            number = number.as_array(backend_of(self._like), "int64")
        if not _is_array(number):
            return Generator(self._folded(integer(number, "number")), self._like)
        backend = backend_of(number)
        dtype = backend.dtype_name(number.dtype)
        if number.ndim or KIND[dtype] not in "iu":
            raise TypeError(f"number must be one integer, but is {tuple(number.shape)} of {dtype}")
        if backend is backend_of(plain_like(None)) and not isinstance(number, Proxy):
            return self.fold_in(int(number))
        xp = array_namespace(number)
        word = xp.reshape(_int32(number), (1,))
        key = self._folded(int(number) if current_stage() is None else word)
        return Generator(key, self._like if backend is backend_of(self._like) else word)


def _is_array(x: Any) -> bool:
    return hasattr(x, "shape") and (isinstance(x, Proxy) or not isinstance(x, Real))


def _checked(x: Any, valid: Any, message: str) -> Any:
    if _is_array(x):
        return array_namespace(x).checked(x, valid, message)
    if not valid:
        raise ValueError(f"{message}, got {x}")
    return float(x)


@named
def default_rng(seed: int | Sequence[int] | None = None, *, like: Any = None) -> Generator:
    """Return a `Generator` of arrays of the library and the device of ``like``; by default, NumPy's.

    One seed gives the same integers and uniforms on every backend, device and chunking, and normals that are
    equal to rounding. The seed is an integer or a sequence of them. Without one, the system supplies it.

    Examples
    --------
    >>> import torch
    >>> pt.random.default_rng(7).integers(10, size=5)
    array([8, 3, 5, 0, 1])
    >>> pt.random.default_rng(7, like=torch.empty(0)).integers(10, size=5)
    tensor([8, 3, 5, 0, 1])
    """
    given = [secrets.randbits(64)] if seed is None else seed if isinstance(seed, Sequence) else [seed]
    numbers = [integer(each, "seed") for each in given]
    digest = hashlib.sha256(",".join(map(str, numbers)).encode()).digest()
    rng = Generator((int.from_bytes(digest[:4], "little"), int.from_bytes(digest[4:8], "little")), like)
    if seed is None:  # Inside a staged function, the system would be asked only once.
        rng._stage = None
    return rng
