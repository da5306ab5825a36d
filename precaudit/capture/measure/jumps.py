"""Whether a result's error has jumped outside its sample, as where a kernel is wrong in a few elements."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from precaudit.capture.scan import whole
from precaudit.capture.scan.whole import Whole


@dataclass(slots=True)
class Growth:
    """The error of all of a result's elements, beside the same of its op's inputs."""

    error: Whole
    given: Sequence[Whole]
    floor: float
    """The unit roundoff that the op works with."""
    only_moves: bool
    cleared: bool = False
    """It was seen as soon as the op had run, and was small."""
    remeasured: bool = False
    """It had jumped, and every element's own error was measured while the inputs were there."""
    own: Whole | None = None
    """On a GPU, of an op whose error is likely to jump: a scan of every element's own error."""

    def jump(self, real: Tensor, shadow: Tensor) -> float:
        """How many times larger it is than the inputs', and than the sample with these two rows shows.

        It is zero unless that is far more.
        """
        if not whole.exceeds(self.error, self.given, self.floor):
            return 0.0
        times = whole.excess(self.error, [*self.given, whole.measure(real, shadow)], self.floor)
        return times if times > whole.JUMP else 0.0

    def is_inherited(self) -> bool:
        """Whether a jump is known to be none of the op's own, though its inputs were gone when it showed."""
        if self.own is not None:
            return not whole.exceeds(self.own, [], self.floor)
        # An op that only moves data may pick the worst elements, but makes none worse.
        worst = max((given.peak * given.largest for given in self.given), default=0.0)
        return self.only_moves and self.error.peak * self.error.largest <= whole.JUMP * worst
