"""NumPy's allocator hook (NEP 49), which only its C API offers."""

import ctypes
from contextvars import Context
from typing import Any, NamedTuple

import numpy as np

# Places in the table of NumPy's C API, which are fixed within one version of its ABI.
_ABI_VERSION, _SET_HANDLER, _GET_HANDLER = 0, 304, 305
_CAPSULE_NAME = b"mem_handler"
_MULTIARRAY = getattr(getattr(np, "_core", None), "multiarray", None)
_handler_name = getattr(_MULTIARRAY, "get_handler_name", lambda: None)


class Callbacks(NamedTuple):
    """The addresses in a ``PyDataMemAllocator``. Each function takes the context first."""

    context: int
    malloc: int
    calloc: int
    realloc: int
    free: int


class _Handler(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char * 127), ("version", ctypes.c_uint8), ("words", ctypes.c_size_t * 5))


def _pointer(capsule: Any, name: bytes | None) -> int:
    signature = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)
    return int(signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name))


def _api(place: int, *types: Any) -> Any:
    table = _pointer(getattr(_MULTIARRAY, "_ARRAY_API", None), None)
    return ctypes.PYFUNCTYPE(*types)(ctypes.c_size_t.from_address(table + 8 * place).value)


def uses_default_allocator() -> bool:
    """Whether the caller has left NumPy's allocator as it is."""
    return bool(_handler_name() == "default_allocator")


def default_callbacks() -> Callbacks:
    """Return NumPy's own allocator, or raise ``LookupError`` if this is not a NumPy that we know."""
    try:
        if ctypes.sizeof(ctypes.c_void_p) == 8 and _api(_ABI_VERSION, ctypes.c_uint)() >> 24 == 2:
            capsule = Context().run(_api(_GET_HANDLER, ctypes.py_object))
            handler = _Handler.from_address(_pointer(capsule, _CAPSULE_NAME))
            if (handler.name, handler.version) == (b"default_allocator", 1):
                return Callbacks(*handler.words)
    except (AttributeError, ValueError):
        pass
    raise LookupError("NumPy's allocator hook was not found")


def context_with(name: str, callbacks: Callbacks) -> Context:
    """Return a context in which NumPy allocates through some callbacks. No other context is changed."""
    handler = _Handler(name.encode(), 1, tuple(callbacks))
    # The capsule only points at these, and every array that it allocates keeps it.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((handler, _CAPSULE_NAME)))
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
    capsule = signature(("PyCapsule_New", ctypes.pythonapi))(ctypes.addressof(handler), _CAPSULE_NAME, None)
    context = Context()
    context.run(_api(_SET_HANDLER, ctypes.py_object, ctypes.py_object), capsule)
    return context
