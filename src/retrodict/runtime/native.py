"""SciPy's compiled routines, as Cython exports them."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def signature_of(capsule: Any) -> str:
    return _name_of(capsule).decode()


def address_of(capsule: Any) -> int:
    return _pointer(capsule, _name_of(capsule))


def lapack(name: str, *arguments: bytes | int | np.ndarray) -> int:
    """Returns `info`, and works on the arrays in place. Unlike SciPy's wrappers, it lets other threads run."""
    info, passed = ctypes.c_int(), list[Any]()
    for x in arguments:
        if isinstance(x, np.ndarray):
            assert x.dtype == float and x.flags.c_contiguous
            passed.append(x.ctypes)
        else:
            passed.append(x if isinstance(x, bytes) else ctypes.byref(ctypes.c_int(x)))
    _routine(name)(*passed, ctypes.byref(info))
    return info.value


@cache
def _routine(name: str) -> Callable[..., None]:
    from scipy.linalg import cython_lapack

    return ctypes.CFUNCTYPE(None)(address_of(cython_lapack.__pyx_capi__[name]))
