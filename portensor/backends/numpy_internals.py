"""The details of NumPy that we use for speed. Each is probed once, and has a public way behind it."""

import ctypes
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import Context
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np


def _with_errstate(function: Callable[..., Any], *args: Any) -> Any:
    with np.errstate(all="ignore"):
        return function(*args)


def _find_error_state() -> tuple[Any, Any]:
    """Look for the context variable behind ``np.errstate``, and for its value that ignores all errors."""
    context, before = Context(), np.geterr()
    context.run(np.seterr, all="ignore")
    if len(context) != 1:
        np.seterr(**before)
        return None, None
    return next(iter(context.items()))


def _find_without_warnings() -> Callable[..., Any]:
    """Setting that variable is several times quicker than entering ``np.errstate``."""
    state, ignore_all = _find_error_state()
    if state is None:
        return _with_errstate

    def call(function: Callable[..., Any], *args: Any) -> Any:
        token = state.set(ignore_all)
        try:
            return function(*args)
        finally:
            state.reset(token)

    return call if set(call(np.geterr).values()) == {"ignore"} else _with_errstate


def _raises_errors() -> bool:
    return not {"ignore", "warn"}.issuperset(np.geterr().values())


def _find_raises_errors() -> Callable[[], bool]:
    """The answer stays the same for as long as that variable does."""
    state, cached = _find_error_state()[0], lru_cache(16)(lambda value: _raises_errors())
    return _raises_errors if state is None else lambda: cached(state.get())


def _find_address() -> Callable[[Any], int]:
    """Look for the data pointer just after an array's header. Reading it is ten times quicker than asking."""
    pointer_at, offset, sample = ctypes.c_size_t.from_address, object.__basicsize__, np.empty(1)
    if pointer_at(id(sample) + offset).value == sample.ctypes.data:
        return lambda x: pointer_at(id(x) + offset).value
    return lambda x: int(x.ctypes.data)


_ALL_MEMORY = (ctypes.c_char * (sys.maxsize >> 2)).from_address(1)


def array_at(address: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any, owner: Any) -> Any:
    """Return an array over the memory at an address. It keeps an owner alive, and is read-only if that is."""
    if owner is None:  # An empty tensor's address is 0.
        return np.ndarray(shape, dtype, _ALL_MEMORY, max(address - 1, 0), strides)  # type: ignore[arg-type]
    data = (address, isinstance(owner, np.ndarray) and not owner.flags.writeable)
    interface = {
        "data": data,
        "shape": shape,
        "strides": strides,
        "typestr": np.dtype(dtype).str,
        "version": 3,
    }
    array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))
    return array.view(dtype) if array.dtype.kind == "V" else array  # The interface cannot spell bfloat16.


@contextmanager
def entropy_taken() -> Iterator[list[int]]:
    """Give a list that gets an item whenever this thread has the system seed a NumPy generator."""
    module, thread, taken = vars(np.random.bit_generator), threading.get_ident(), list[int]()
    if (source := module.get("randbits")) is None:
        yield taken
        return

    def noting(bits: int) -> Any:
        if threading.get_ident() == thread:
            taken.append(bits)
        return source(bits)

    module["randbits"] = noting
    try:
        yield taken
    finally:
        if module["randbits"] is noting:
            module["randbits"] = source


#: Calls a function with its arguments, without NumPy's floating-point warnings.
without_warnings = _find_without_warnings()
#: Returns the address of an array's first element.
address_of = _find_address()
#: Whether ``np.errstate`` turns some floating-point error into an exception or a callback.
raises_errors = _find_raises_errors()
