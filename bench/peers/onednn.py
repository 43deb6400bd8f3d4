"""oneDNN's float32 product, on NumPy's arrays."""

import ctypes
import ctypes.util
from functools import partial

_sgemm = ctypes.CDLL(ctypes.util.find_library("dnnl")).dnnl_sgemm
_integer, _real, _matrix = ctypes.c_int64, ctypes.c_float, [ctypes.c_void_p, ctypes.c_int64]
_sgemm.argtypes = [*[ctypes.c_char] * 2, *[_integer] * 3, _real, *_matrix * 2, _real, *_matrix]


def product(a, b, c):
    """A function that sets c = a @ b. Each of `a` and `b` is dense, or the transpose of that."""
    forms = [b"N" if each.flags.c_contiguous else b"T" for each in (a, b)]
    left, right, out = ((each.ctypes.data, max(each.strides) // 4) for each in (a, b, c))
    return partial(_sgemm, *forms, *c.shape, len(b), 1, *left, *right, 0, *out)
