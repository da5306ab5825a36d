"""Compiling with numba, which is optional: import this module only where an `ImportError` is handled."""

from typing import Any

import numba


def compiled(function: Any) -> Any:
    try:
        return numba.njit(nogil=True, error_model="numpy", cache=True)(function)
    except RuntimeError:  # no writable directory for the cache
        return numba.njit(nogil=True, error_model="numpy")(function)
