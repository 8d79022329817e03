"""Dtypes by name, and the one promotion rule that ops follow on every backend."""

from collections.abc import Iterable

#: Each dtype's kind (bool, unsigned, integer, floating, complex) and width in bits.
DTYPES: dict[str, tuple[str, int]] = {
    "bool": ("b", 8),
    **{f"uint{bits}": ("u", bits) for bits in (8, 16, 32, 64)},
    **{f"int{bits}": ("i", bits) for bits in (8, 16, 32, 64)},
    "bfloat16": ("f", 16),
    **{f"float{bits}": ("f", bits) for bits in (16, 32, 64)},
    **{f"complex{bits}": ("c", bits) for bits in (64, 128)},
}
KIND = {name: kind for name, (kind, _) in DTYPES.items()}
BITS = {name: bits for name, (_, bits) in DTYPES.items()}
HALVES = ("float16", "bfloat16")
#: A higher kind absorbs a lower one.
RANK = {"b": 0, "u": 1, "i": 1, "f": 2, "c": 3}
SCALAR_KINDS: dict[type, str] = {bool: "b", int: "i", float: "f", complex: "c"}


def integer_range(dtype: str) -> tuple[int, int]:
    """Return the least and the greatest value of an integer or boolean dtype."""
    kind, bits = DTYPES[dtype]
    if kind == "i":
        return -(1 << bits - 1), (1 << bits - 1) - 1
    return 0, 1 if kind == "b" else (1 << bits) - 1


def wrap_integer(value: int, dtype: str) -> int:
    """Return the value of ``dtype`` that equals ``value`` in its wrapping arithmetic."""
    low, high = integer_range(dtype)
    return (value - low) % (high - low + 1) + low


def promote(names: Iterable[str]) -> str:
    """Promote as the standard does; across kinds, where it is silent, the higher kind's dtype wins."""
    dtypes = set(names)
    top = max(RANK[KIND[name]] for name in dtypes)
    if top == RANK["c"]:
        return "complex128" if dtypes & {"float64", "complex128"} else "complex64"
    rivals = sorted(name for name in dtypes if RANK[KIND[name]] == top)
    if len(rivals) == 1:
        return rivals[0]
    if top == RANK["f"]:
        return "float64" if "float64" in rivals else "float32"
    if all(KIND[name] == "u" for name in rivals):
        return f"uint{max(BITS[name] for name in rivals)}"
    if "uint64" in rivals:
        raise TypeError(f"no integer dtype holds both {rivals[0]} and uint64; cast one of them first")
    return f"int{max(BITS[name] * (2 if KIND[name] == 'u' else 1) for name in rivals)}"


#: The dtypes that have derivatives.
INEXACT = frozenset(name for name, kind in KIND.items() if kind in "fc")
