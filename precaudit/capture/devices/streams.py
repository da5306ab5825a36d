"""The accelerators that a run uses: their streams, and whether they have fp64."""

from collections.abc import Iterable
from contextlib import suppress

import torch
from torch import Tensor


def capturing() -> bool:
    """Whether this thread's kernels are being recorded into a CUDA graph, and do not run."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class Devices:
    def __init__(self) -> None:
        self.used: dict[torch.device, None] = {}
        self._has_fp64: dict[torch.device, bool] = {}
        self._last: dict[torch.device, torch.Stream] = {}
        """The stream on which each device was last given work."""
        self._switched = False

    def meet(self, device: torch.device) -> None:
        if device not in self.used:
            self.used[device] = None
            if device.type == "cuda":
                self._last[device] = torch.accelerator.current_stream(device)

    def lack_fp64(self, tensors: Iterable[Tensor], asked_for: torch.device | None = None) -> bool:
        """The device that an op is `asked_for` counts in place of its tensors'."""
        if asked_for is not None and asked_for.type not in ("cpu", "meta"):
            return not self.has_fp64(asked_for)
        for tensor in tensors:  # noqa: SIM110  (quicker, and every op comes here)
            if not tensor.is_cpu and not self.has_fp64(tensor.device):
                return True
        return False

    def has_fp64(self, device: torch.device) -> bool:
        if device not in self._has_fp64:
            try:
                torch.empty(0, dtype=torch.float64, device=device)
                self._has_fp64[device] = True
            except TypeError:  # as MPS raises it
                self._has_fp64[device] = False
        return self._has_fp64[device]

    def order(self) -> None:
        """Put each device's next work after all that came before, on any stream. The host does not wait.

        The user's own events know nothing of a shadow that is made on first use or shared by two tensors, of
        cached tables, or of samples that wait for their statistics. So under a trace, streams take turns.
        """
        for device, last in self._last.items():
            current = torch.accelerator.current_stream(device.index)
            if current != last and not capturing():
                current.wait_stream(last)
                self._last[device], self._switched = current, True

    def finish(self) -> None:
        """Before shadows are freed for good: no later op will wait for a stream that still reads them."""
        if self._switched and not capturing():
            with suppress(RuntimeError):  # the run has lost its device, and has its own error to raise
                for last in self._last.values():
                    last.synchronize()

    def forget(self) -> None:
        """In a forked process, where any call to CUDA raises."""
        self._last.clear()
