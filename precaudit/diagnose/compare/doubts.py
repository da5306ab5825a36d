"""The reasons for which two traces can leave a verdict open, and the rerun that settles each."""

from enum import Enum, auto

from precaudit.records.comparison import Rerun


class Doubt(Enum):
    UNRECORDED = auto()
    """A trace lacks what the comparison needs, or shows other code than runs without it."""
    UNCOMPARED = auto()
    """A result of one run has no counterpart in the other."""
    INPUTS = auto()
    """The data or the draws cannot be shown to be the same."""
    KERNEL = auto()
    """An op is unaudited, or further off than is usual."""
    UNEXPLAINED = auto()
    """A run's error is more than the samples of its ops account for."""
    CHOICE = auto()
    """Real rounding reached the shadows through a choice, or through Python."""
    ROUNDED_START = auto()
    """Weights or data were rounded, or are quantised, where the shadows cannot skip it."""
    ROUNDED_STATE = auto()
    """The optimizer's state was rounded. A reference is a model, and holds none of that."""
    ROUNDED_CONSTANT = auto()
    CONDITIONING = auto()
    """fp64's own rounding may account for the shadows' gap."""
    AMBIGUOUS = auto()
    """The programs themselves leave it open, however they are traced."""


_RERUNS: dict[Doubt | None, Rerun] = {
    Doubt.CHOICE: Rerun.STEERED,
    Doubt.ROUNDED_START: Rerun.REFERENCE,
    Doubt.UNEXPLAINED: Rerun.EXHAUSTIVE,
}
_MAY_FOLLOW_FROM_A_CHOICE = Doubt.UNCOMPARED, Doubt.INPUTS, Doubt.ROUNDED_CONSTANT, Doubt.CONDITIONING


def rerun_for(doubt: Doubt | None, *, rounding_chose: bool) -> Rerun | None:
    """`rounding_chose` says that somewhere in either run, rounding changed a choice or reached Python."""
    if rounding_chose and doubt in _MAY_FOLLOW_FROM_A_CHOICE:
        return Rerun.STEERED
    return _RERUNS.get(doubt)
