"""Whether a result's error has jumped outside its sample, as where a kernel is wrong in a few elements."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from precaudit.capture.scan import whole
from precaudit.capture.scan.whole import Whole
from precaudit.numerics.formats import FP32
from precaudit.numerics.stats import relative


@dataclass(slots=True)
class Growth:
    """The error of all of a result's elements, beside the same of its op's inputs."""

    error: Whole
    given: Sequence[Whole]
    floor: float
    """The unit roundoff that the op works with."""
    only_moves: bool
    """The op only moves data, so its sample has no reference. Then every input has its error in `given`."""
    cleared: bool = False
    """It was seen as soon as the op had run, and was small."""
    remeasured: bool = False
    """It had jumped, and every element's own error was measured while the inputs were there."""
    own: Whole | None = None
    """On a GPU, of an op whose error is likely to jump: a scan of every element's own error."""

    def is_large(self) -> bool:
        """Whether it is far larger than the inputs'."""
        if self.only_moves:
            return self._beyond_the_worst_input() > whole.JUMP
        return whole.exceeds(self.error, self.given, self.floor)

    def jump(self, real: Tensor, shadow: Tensor) -> float:
        """How many times larger it is than the inputs', and than the sample with these two rows shows.

        It is zero unless that is far more.
        """
        if not self.is_large():
            return 0.0
        if self.only_moves:
            return self._beyond_the_worst_input()
        times = whole.excess(self.error, [*self.given, whole.measure(real, shadow)], self.floor)
        return times if times > whole.JUMP else 0.0

    def is_inherited(self) -> bool:
        """Whether a jump is known to be none of the op's own, though its inputs were gone when it showed."""
        return self.own is not None and not whole.exceeds(self.own, [], self.floor)

    def _beyond_the_worst_input(self) -> float:
        """Moving data may pick the worst elements, but makes none worse."""
        worst = FP32.min_normal  # under `set_flush_denormal`, a shadow may have lost a subnormal
        for given in self.given:
            worst = max(worst, given.worst)
        return relative(self.error.worst, worst)
