"""`whole.measure` for a result on a GPU: copies or reductions now, and their meaning once they arrive."""

import math
from functools import partial

import torch
from torch import Tensor
from torch.linalg import vector_norm

from precaudit.capture.devices.staging import SENT_WHOLE, Staging
from precaudit.capture.scan import whole

_CHUNK = 1 << 25
"""Elements to work on at once, which bounds the scratch memory at 640 MB."""


class Watch:
    def __init__(self, real: Tensor, true: Tensor, staging: Staging) -> None:
        with torch.inference_mode(False):
            self.extremes = torch.empty(4, dtype=torch.float64, device="cpu")
            """The least and greatest element, real and shadow, once they have arrived."""
        self._staging = staging
        self._whole: whole.Whole | None = None
        if real.numel() <= SENT_WHOLE:
            staging.on_arrival(partial(self._from_copies, staging.take(real), staging.take(true)))
            return
        chunks = zip(*(flat.split(_CHUNK) for flat in whole.flattened(real, true)), strict=True)
        figures = [[staging.take(x) for x in _reductions(*chunk)] for chunk in chunks]
        staging.on_arrival(partial(self._from_reductions, figures))

    def result(self) -> whole.Whole:
        """It waits for the GPU, unless a flush has done so since."""
        if self._whole is None:
            self._staging.wait()
        assert self._whole is not None
        return self._whole

    def _from_copies(self, real: Tensor, true: Tensor) -> None:
        self._whole = whole.measure(real, true)
        for i, extreme in enumerate(x for flat in whole.flattened(real, true) for x in flat.aminmax()):
            self.extremes[i] = extreme

    def _from_reductions(self, figures: list[list[Tensor]]) -> None:
        table = torch.tensor([list(map(float, row)) for row in figures], dtype=torch.float64, device="cpu")
        error, size = vector_norm(table[:, :2], dim=0).tolist()
        worst, largest = table[:, 2:4].amax(0).tolist()
        self.extremes[0::2], self.extremes[1::2] = table[:, 4::2].amin(0), table[:, 5::2].amax(0)
        if not table[:, 4].isnan().equal(table[:, 6].isnan()):
            error = worst = math.inf
        peak = _ratio(worst, largest)
        in_range = size < math.inf and (size > 0 or not largest)  # the squares of fp64 values may not be
        self._whole = whole.Whole(_ratio(error, size) if in_range else peak, peak, largest)


def arrived(errors: list[whole.Whole | Watch]) -> list[whole.Whole]:
    return [error.result() if isinstance(error, Watch) else error for error in errors]


def _reductions(real: Tensor, true: Tensor) -> tuple[Tensor, ...]:
    # inf - inf is agreement. So is NaN - NaN, and a NaN on one side alone shows in the extremes.
    error = torch.sub(true, real).nan_to_num_(0, math.inf, -math.inf)
    size = real.nan_to_num(0, 0, 0)
    norms = vector_norm(error), vector_norm(size, dtype=torch.float64)
    peaks = vector_norm(error, math.inf), vector_norm(size, math.inf)
    return *norms, *peaks, *real.aminmax(), *true.aminmax()


def _ratio(top: float, bottom: float) -> float:
    return top / bottom if bottom else math.inf if top else 0.0
