"""`a @ b`."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from precaudit.emulate import orders, tensor_cores
from precaudit.emulate.modes import Mode
from precaudit.emulate.precision import phrase_for, precision
from precaudit.emulate.tensor_cores import GPUS, TensorCore
from precaudit.errors import UsageError
from precaudit.experiments.ops.problem import Exact, Orders, Problem, checked, read_as, shape_of
from precaudit.numerics.exact import exact_dots, ill_conditioned
from precaudit.numerics.formats import BF16, FP16, FP32, FP64, TF32, Format

_SPLITS = (2, 4, 8, 16, 32)
_CORNER_WORK = 1 << 20
_TERMS_AT_ONCE = 1 << 20


class Matmul(Problem):
    formats = (FP32, TF32, FP16, BF16)
    may_round_partial_sums = True

    def __init__(self, a: Tensor, b: Tensor, core: TensorCore | None = None) -> None:
        self.a, self.b, self.core = checked("a", a), checked("b", b), core
        if a.device != b.device:
            raise UsageError(f"a is on {a.device} but b is on {b.device}")
        if not a.numel() or not b.numel():
            raise UsageError(f"the product of {shape_of(a)} and {shape_of(b)} has nothing to measure")
        if not a.dim() or not b.dim():
            raise UsageError("a and b must have at least one dimension each")
        left, right = self.a[None] if a.dim() == 1 else self.a, self.b[:, None] if b.dim() == 1 else self.b
        mismatch = UsageError(
            f"a of shape {tuple(a.shape)} and b of shape {tuple(b.shape)} cannot be multiplied"
        )
        if left.shape[-1] != right.shape[-2]:
            raise mismatch
        try:
            batch = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
        except RuntimeError:
            raise mismatch from None
        self.shape = (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.dim() > 1 else ()))
        if not right.shape[:-2]:  # one matrix serves every batch, so it need not be repeated
            left, batch = left.flatten(0, -2), torch.Size()
        self.left, self.right = (
            x.cpu().expand(*batch, -1, -1).reshape(-1, *x.shape[-2:]) for x in (left, right)
        )
        self.depth = left.shape[-1]
        self.title = f"matmul of {shape_of(a)} and {shape_of(b)}"

    def exact(self, operands: Format) -> Exact:
        a, b = read_as(self.left, operands), read_as(self.right, operands)
        value, magnitude = a @ b, a.abs() @ b.abs()
        hard = ill_conditioned(value, magnitude, self.depth).nonzero()
        for some in hard.split(max(1, _TERMS_AT_ONCE // self.depth)) if len(hard) else ():
            n, i, j = some.unbind(1)
            value[n, i, j] = exact_dots(a[n, i], b[n, :, j])
        return Exact(value.view(self.shape), magnitude.view(self.shape), self.depth, len(hard))

    def run(self, mode: Mode) -> Tensor:
        with precision(mode.name, self.core.name if self.core else None):
            # Cast here, because autocast would leave a product of two vectors in fp32.
            return self.a.float().to(mode.dtype) @ self.b.float().to(mode.dtype)

    def emulated(self, mode: Mode) -> str | None:
        return phrase_for(mode, self.core) if self.a.is_cpu else None

    def roundoff(self, operands: Format, stored: Format) -> float:
        """Tensor cores truncate, which can cost twice what rounding to nearest does."""
        return super().roundoff(operands, stored) * (1 if operands in (FP32, FP64) else 2)

    def orders(self, mode: Mode) -> Orders:
        fused = mode.operands is FP32  # narrower products are exact in fp32, so fusing changes nothing
        ways: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
            "sequential": partial(orders.matmul_sequential, fused=fused)
        }
        if fused:
            ways["sequential without FMA"] = partial(orders.matmul_sequential, fused=False)
        ways["pairwise"] = orders.matmul_pairwise
        for splits in _SPLITS:
            if 2 * splits <= self.depth:
                ways[f"split-K {splits}"] = partial(orders.matmul_sequential, splits=splits, fused=fused)
        for gpu in () if fused else ("h100", "a100"):
            ways[f"{gpu} tensor cores"] = partial(tensor_cores.matmul, fmt=mode.operands, core=GPUS[gpu])

        def run(way: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
            a, b = read_as(self.left, mode.operands), read_as(self.right, mode.operands)
            return way(a, b).to(mode.dtype).reshape(self.shape)

        return {name: partial(run, way) for name, way in ways.items()}

    def corner(self) -> tuple[Problem, Callable[[Tensor], Tensor]]:
        side = min(32, max(4, math.isqrt(_CORNER_WORK // self.depth)))
        whole = (-1, self.left.shape[1], self.right.shape[2])
        part = Matmul(self.left[0, :side], self.right[0, :, :side])
        return part, lambda out: out.reshape(whole)[0, :side, :side]
