"""Assertions about numerical precision. One that had nothing to check fails."""

from precaudit.testing.runs import assert_accurate, assert_equivalent
from precaudit.testing.values import assert_ulp

__all__ = ["assert_accurate", "assert_equivalent", "assert_ulp"]
