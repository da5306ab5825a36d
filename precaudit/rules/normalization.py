"""LayerNorm, RMSNorm and GroupNorm."""

import math
from typing import Any

import torch
from torch import Tensor

from precaudit.rules import norm_scales
from precaudit.rules.batch_norm import GRADIENTS
from precaudit.rules.call import Call
from precaudit.rules.registry import Results, Rule, Scale, register
from precaudit.rules.sampling import WORK, Grid, Piece, along, lanes, length, spread


def _dims(call: Call) -> tuple[list[int], list[int]]:
    """The normalised dimensions, and the leading ones."""
    dims = call["input"].dim()
    leading = dims - len(call["normalized_shape"])
    return list(range(leading, dims)), list(range(leading))


def _rows(call: Call) -> Grid:
    return along(lanes(call["input"].shape, _dims(call)[0], 8, WORK // 4))


def _sample_forward(call: Call) -> list[Piece]:
    rows = _rows(call)
    return [Piece({"input": rows}, {"out": rows})]


def _sample_backward(call: Call) -> list[Piece]:
    mask, rows, shape = list(call["output_mask"]), _rows(call), list(call["normalized_shape"])
    pieces = []
    if mask[0]:
        cuts = dict.fromkeys(("grad_out", "input", "mean", "rstd"), rows)
        pieces.append(Piece(cuts, {"grad_input": rows}, {"output_mask": [True] + [False] * len(mask[1:])}))
    if any(mask[1:]):
        # Given the saved statistics, each weight's gradient depends on its own column alone.
        columns = spread(shape[0], max(1, 96 // math.prod(shape[1:])))
        across, own = along({_dims(call)[0][0]: columns}), Grid((columns,))
        cuts = {"grad_out": across, "input": across, "weight": own, "bias": own}
        changes = {
            "output_mask": [False, *mask[1:]],
            "normalized_shape": [length(shape[0], columns), *shape[1:]],
        }
        pieces.append(Piece(cuts, dict.fromkeys(GRADIENTS[1:], own), changes))
    return pieces


def _scale_forward(call: Call, results: Results) -> dict[str, Scale]:
    mean, rstd = (results["_1"], results["_2"]) if "_2" in results else (0.0, results["_1"])
    terms = math.prod(call["normalized_shape"])
    return {"out": norm_scales.forward(call["input"], mean, rstd, call["weight"], call.get("bias"), terms)}


def _scale_backward(call: Call, results: Results) -> dict[str, Scale]:
    mean = call.get("mean", default=0.0)
    return norm_scales.backward(
        call["grad_out"], call["input"], mean, call["rstd"], call["weight"], *_dims(call), results
    )


def _rms_epsilon(call: Call) -> Call:
    """The default is the epsilon of the format that the kernel computes in, which fp64 would change."""
    if call["eps"] is not None:
        return call
    return call.replace(eps=torch.finfo(torch.promote_types(call["input"].dtype, torch.float32)).eps)


def _rms_forward(call: Call) -> tuple[Tensor, Tensor]:
    x, weight = call["input"], call["weight"]
    rstd = (x.square().mean(_dims(call)[0], keepdim=True) + call["eps"]).rsqrt()
    return x * rstd if weight is None else x * rstd * weight, rstd


def _rms_backward(call: Call) -> tuple[Tensor, Tensor | None]:
    grad, weight, rstd = call["grad_out"], call["weight"], call["rstd"]
    unit = call["input"] * rstd
    weighted = grad if weight is None else grad * weight
    grad_input = (weighted - unit * (weighted * unit).mean(_dims(call)[0], keepdim=True)) * rstd
    return grad_input, None if weight is None else (grad * unit).reshape(-1, *weight.shape).sum(0)


def _sample_groups(call: Call) -> list[Piece]:
    images = spread(call["N"], max(2, WORK // max(1, call["C"] * call["HxW"])))
    cut = Grid((images,))
    return [Piece({"input": cut}, {"out": cut}, {"N": length(call["N"], images)})]


def _in_order(call: Call) -> Any:
    """The CPU's kernel for channels last is unstable, in fp64 too."""
    activations = [name for name in ("input", "grad_out") if name in call.args]
    return call.replace(**{name: call[name].contiguous() for name in activations}).run()


def _grouped(call: Call, *names: str) -> list[Any]:
    """Activations as [N, groups, channels, positions], and weights to match."""
    groups = call["group"]
    inner = call["C"] // groups

    def view(name: str) -> Tensor | None:
        if name in ("weight", "bias"):
            return None if call[name] is None else call[name].view(groups, inner, 1)
        return call[name].view(call["N"], groups, inner, call["HxW"])

    return [view(name) for name in names]


def _reshaped(scales: dict[str, Scale], results: Results) -> dict[str, Scale]:
    return {
        name: scale._replace(magnitude=scale.magnitude.reshape(results[name].shape))
        for name, scale in scales.items()
        if name in results and scale.magnitude is not None
    }


def _scale_groups(call: Call, results: Results) -> dict[str, Scale]:
    x, weight, bias = _grouped(call, "input", "weight", "bias")
    mean, rstd = results["_1"][..., None, None], results["_2"][..., None, None]
    return _reshaped({"out": norm_scales.forward(x, mean, rstd, weight, bias, x[0, 0].numel())}, results)


def _scale_groups_backward(call: Call, results: Results) -> dict[str, Scale]:
    grad, x, weight = _grouped(call, "grad_out", "input", "weight")
    mean, rstd = call["mean"][..., None, None], call["rstd"][..., None, None]
    return _reshaped(norm_scales.backward(grad, x, mean, rstd, weight, [2, 3], [0, 3], results), results)


register("native_layer_norm", Rule(sample=_sample_forward, scale=_scale_forward, outputs=("out", None, None)))
register(
    "native_layer_norm_backward", Rule(sample=_sample_backward, scale=_scale_backward, outputs=GRADIENTS)
)
register(
    "_fused_rms_norm",
    Rule(_rms_forward, _sample_forward, _scale_forward, outputs=("out", None), resolve=_rms_epsilon),
)
register("_fused_rms_norm_backward", Rule(_rms_backward, _sample_backward, _scale_backward, GRADIENTS[:2]))
register("native_group_norm", Rule(_in_order, _sample_groups, _scale_groups, outputs=("out", None, None)))
register("native_group_norm_backward", Rule(_in_order, scale=_scale_groups_backward, outputs=GRADIENTS))
