"""The dtypes of the safetensors format, and how to widen the small floats without ml_dtypes."""

import functools
from typing import Any

import numpy as np

#: For each 8-bit float: the bits of its mantissa, the bias of its exponent, and its codes for NaN.
_FLOAT8 = {
    "float8_e4m3fn": (3, 7, [0x7F, 0xFF]),
    "float8_e4m3fnuz": (3, 8, [0x80]),
    "float8_e5m2": (2, 15, [0x7D, 0x7E, 0x7F, 0xFD, 0xFE, 0xFF]),
    "float8_e5m2fnuz": (2, 16, [0x80]),
    "float8_e8m0fnu": (0, 127, [0xFF]),
}
FLOAT8 = frozenset(_FLOAT8)
#: The floats that NumPy lacks, and the integers that their bits are read as.
RAW = {"bfloat16": "int16", **dict.fromkeys(FLOAT8, "uint8")}
#: The dtype that each of the format's codes stands for.
CODES = {
    "BOOL": "bool",
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}


@functools.cache
def _values(dtype: str) -> Any:
    """Return the value of each of the 256 codes."""
    (mantissa, bias, nans), codes = _FLOAT8[dtype], np.arange(256)
    if mantissa:
        exponents = np.maximum((codes & 0x7F) >> mantissa, 1)
        significands = (codes & 0x7F) - (exponents - 1 << mantissa)
        values = np.ldexp(significands, exponents - bias - mantissa) * np.where(codes < 0x80, 1, -1)
    else:  # an exponent alone, with no sign and no zero
        values = np.ldexp(1.0, codes - bias)
    values[nans] = np.nan
    if dtype == "float8_e5m2":
        values[[0x7C, 0xFC]] = np.inf, -np.inf
    return values.astype(np.float32)


def cast_into(out: Any, raw: Any, dtype: str) -> None:
    """Cast a vector of a stored dtype, which for those in `RAW` is given as its bits."""
    if dtype == "bfloat16":  # It is the upper half of a float32.
        if out.dtype == np.float32:
            np.left_shift(raw, 16, out=out.view(np.int32), dtype=np.int32)
            return
        raw = np.left_shift(raw, 16, dtype=np.int32).view(np.float32)
    elif dtype in FLOAT8:
        raw = _values(dtype).take(raw)
    with np.errstate(all="ignore"):
        out[...] = raw
