"""Which arithmetic this thread is emulating, for the tracer and its reports."""

from precaudit._torch import TorchDispatchMode, active_modes


class Emulation(TorchDispatchMode):
    """A dispatch mode that stands in for hardware. At most one is on a thread's stack, at the bottom."""

    phrase: str | None = None


def describe() -> str | None:
    """What CPU ops are emulating, such as "tf32" or "bf16 on h100 tensor cores"; None when nothing.

    Ops on other devices are never emulated.
    """
    for mode in active_modes():
        if isinstance(mode, Emulation):
            return mode.phrase
    return None
