"""Reading the dtypes of a file that NumPy or plait lacks."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from plait._C import dtype
from plait._core.dtypes import NUMPY_TYPES
from plait.safetensors._format import DTYPES


class Reading(NamedTuple):
    """How to get the values of a dtype."""

    dtype: dtype
    """The same dtype, or else a wider one that holds its values."""
    bits: np.dtype[Any]
    decode: Callable[[NDArray[Any]], NDArray[Any]] | None = None


def _from_bfloat16(bits: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(bits.astype(np.int32) << 16).view(np.float32)


@functools.cache
def _float8_values(code: str) -> NDArray[np.float32]:
    """The value of each byte. The FNUZ kinds have no infinity, and a NaN in the place of -0."""
    byte = np.arange(256)
    if code == "F8_E8M0":
        return np.where(byte == 0xFF, np.nan, 2.0 ** (byte - 127)).astype(np.float32)
    fraction_bits, bias = (3, 7) if "E4M3" in code else (2, 15)
    bias += code.endswith("FNUZ")
    magnitude = byte & 0x7F
    exponent, fraction = magnitude >> fraction_bits, magnitude % 2**fraction_bits / 2**fraction_bits
    values = (fraction + (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - bias)
    if code.endswith("FNUZ"):
        values[0x80] = np.nan
    elif code == "F8_E4M3":
        values[magnitude == 0x7F] = np.nan
    else:
        values[magnitude == 0x7C], values[magnitude > 0x7C] = np.inf, np.nan
    return np.array(np.where(byte & 0x80, -values, values), np.float32)


def _float8(code: str) -> Reading:
    return Reading(
        dtype.float32, np.dtype("u1"), lambda bits: np.asarray(_float8_values(code)[bits])
    )


READINGS = {
    **{
        code: Reading(each, NUMPY_TYPES[each].newbyteorder("<"))
        for code, each in DTYPES.items()
        if each in NUMPY_TYPES
    },
    "BF16": Reading(dtype.bfloat16, np.dtype("<i2"), _from_bfloat16),
    "U16": Reading(dtype.int32, np.dtype("<u2")),
    "U32": Reading(dtype.int64, np.dtype("<u4")),
    "U64": Reading(dtype.int64, np.dtype("<u8")),
    **{
        code: _float8(code)
        for code in ("F8_E4M3", "F8_E5M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ", "F8_E8M0")
    },
}
