"""Auditing any Triton kernel against its twin: the same source, with every float type read as fp64.

`semantic`, `interpreted` and `compiled` import Triton, and are imported only once a kernel is launched.
"""
