"""Suspending `torch.set_flush_denormal`, under which even a cast to fp64 reads a subnormal as zero."""

import sys

import torch


class KeepingSubnormals:
    """A context. It is a class because every new shadow enters one, and a generator costs thrice as much."""

    def __enter__(self) -> None:
        self._was_flushing = sys.float_info.min / 2 == 0 and torch.set_flush_denormal(False)

    def __exit__(self, *_: object) -> None:
        if self._was_flushing:
            torch.set_flush_denormal(True)
