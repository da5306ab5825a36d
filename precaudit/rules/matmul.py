"""Matrix products."""

from typing import Any

import torch
from torch import Tensor

from precaudit.rules.call import Call
from precaudit.rules.registry import Results, Rule, Scale, Unsupported, absolute, register
from precaudit.rules.sampling import ALL, SAMPLE, WORK, Grid, Piece, broadcast_cut, length, share_out, spread

_OPERANDS = {
    "mm": ("self", "mat2"),
    "bmm": ("self", "mat2"),
    "mv": ("self", "vec"),
    "dot": ("self", "tensor"),
    "vdot": ("self", "other"),
    "addmm": ("mat1", "mat2"),
    "_addmm_activation": ("mat1", "mat2"),
    "addmv": ("mat", "vec"),
    "baddbmm": ("batch1", "batch2"),
    "addbmm": ("batch1", "batch2"),
}


def _reference(call: Call) -> Any:
    if "out_dtype" not in call.op.names:
        return call.run()
    args = {name: value for name, value in call.args.items() if name not in ("out_dtype", "out")}
    return getattr(torch.ops.aten, call.op.base).default(**args)


def _unscaled(call: Call) -> tuple[str, ...]:
    return ("self",) if call.args.get("beta") == 0 else ()


def _sample(call: Call) -> list[Piece] | None:
    base = call.op.base.removesuffix("_")
    left, right = _OPERANDS[base]
    a, b = call[left], call[right]
    if a.dim() == 1:
        return None
    side = max(10, 4 * WORK // max(1, a.shape[-1]))
    if b.dim() == 1:
        out = [spread(len(a), min(SAMPLE, 4 * side))]
        cuts = {left: Grid(tuple(out))}
    else:
        batch = [ALL if base == "addbmm" else spread(len(a), 8)] if a.dim() == 3 else []
        copies = length(len(a), batch[0]) if batch else 1
        rows, columns = share_out([a.shape[-2], b.shape[-1]], max(64, min(SAMPLE, side * side) // copies))
        cuts = {left: Grid((*batch, rows)), right: Grid((*batch, ALL, columns))}
        out = [rows, columns] if base == "addbmm" else [*batch, rows, columns]
    if left != "self":
        cuts["self"] = broadcast_cut(call["self"], out)
    return [Piece(cuts, {"*": Grid(tuple(out))})]


def _scale(call: Call, results: Results) -> dict[str, Scale]:
    base = call.op.base.removesuffix("_")
    left, _ = _OPERANDS[base]
    a = call[left]
    terms = a.shape[-1] * (len(a) if base == "addbmm" else 1)
    # A 16-bit product may be rounded before the bias is added, and cuBLAS rounds the parts of a split sum.
    staged = len(a) + 1 if base == "addbmm" else int(left != "self" or call.copied or not a.is_cpu)
    return dict.fromkeys(
        results, Scale(max(1, terms) + 2 * (left != "self"), _reference(absolute(call)), staged)
    )


def grouped(a: Tensor, b: Tensor, offs: Tensor | None) -> Tensor:
    """One product for each group; `offs` ends the groups along the dimension that a 2-D operand shares."""
    if offs is None:
        return a @ b
    ends = offs.tolist()
    groups = [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]
    if a.dim() == b.dim():
        return torch.stack([a[:, group] @ b[group] for group in groups])
    if ends[-1] < (len(a) if a.dim() == 2 else b.shape[-1]):
        raise Unsupported("it leaves the part of its result after the last group without values")
    out = a.new_zeros(a.shape[-2], b.shape[-1])
    for i, group in enumerate(groups):
        if a.dim() == 2:
            out[group] = a[group] @ b[i]
        else:
            out[:, group] = a[i] @ b[:, group]
    return out


for _name, _operands in _OPERANDS.items():
    _linear = _name != "_addmm_activation"
    register(
        [name for name in (_name, f"{_name}_") if hasattr(torch.ops.aten, name)],
        Rule(_reference, _sample, _scale if _linear else None, ignores=_unscaled, operands=_operands),
    )


def _grouped(call: Call) -> Tensor:
    out = grouped(call["self"], call["mat2"], call["offs"])
    return out if call["bias"] is None else out + call["bias"]


def _scale_grouped(call: Call, results: Results) -> dict[str, Scale]:
    return {"out": Scale(max(1, call["self"].shape[-1]), _grouped(absolute(call)), staged=1)}


register("_grouped_mm", Rule(_grouped, scale=_scale_grouped, operands=("self", "mat2")))
