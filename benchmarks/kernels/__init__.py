"""Triton kernels that others wrote, sound and with planted bugs. See `__main__.py`."""
