"""Random ops. None is ever replayed: fp64 would draw other numbers, and move the user's generator."""

from typing import Any

import torch

from precaudit.rules import elementwise
from precaudit.rules.call import Call, Signature
from precaudit.rules.registry import Rule, Scale, Unsupported, register
from precaudit.rules.sampling import Piece

_FILLS = """bernoulli_ uniform_ normal_ exponential_ random_ cauchy_ geometric_ log_normal_ rand_like
    randn_like randint_like"""


_DRAWS = """bernoulli binomial cauchy exponential geometric log_normal multinomial normal normal_functional
    poisson random uniform _sample_dirichlet _standard_gamma _fill_mem_eff_dropout_mask_"""

DRAWS_INSIDE = (
    "it draws random numbers inside, so it cannot be repeated in fp64; give it a rule with register_rule"
)


def is_random(op: Signature) -> bool:
    return torch.Tag.nondeterministic_seeded in op.func.tags or "generator" in op.names


def is_draw(op: Signature) -> bool:
    """Whether the op's result is nothing but a draw from a distribution."""
    if op.namespace == "aten" and op.base in (*_FILLS.split(), *_DRAWS.split()):
        return True
    return is_random(op) and op.tensors == op.outs


def _refuse(call: Call) -> None:
    raise Unsupported(DRAWS_INSIDE)


def rule(op: Signature) -> Rule | None:
    """An op that both draws and computes cannot be checked without a rule of its own."""
    return Rule(_refuse) if is_random(op) else None


def _keep(call: Call) -> float:
    if call.op.base == "_fused_dropout":
        return call["p"]
    return 1.0 if call["train"] is False else 1 - call["p"]


def _mask(call: Call, returned: Any) -> dict[str, torch.Tensor]:
    return {"mask": returned[1]}


def _dropout(call: Call) -> tuple[torch.Tensor]:
    keep = _keep(call)
    return (call.get("input", "self") * call.args["mask"] * (1 / keep if keep else 0.0),)


def _sample_dropout(call: Call) -> list[Piece] | None:
    pieces = elementwise.sample(call)
    if pieces is None or pieces[0].outputs is None:
        return None
    cut = pieces[0].outputs["*"]
    return [Piece({**pieces[0].cuts, "mask": cut}, {"out": cut})]


def _rrelu(call: Call) -> torch.Tensor:
    if call["training"]:
        raise Unsupported("it draws its slopes inside the kernel")
    return torch.nn.functional.leaky_relu(call["self"], (call["lower"] + call["upper"]) / 2)


register(_FILLS, Rule(overwrites=("self",), follows=("out",)))
# With a probability `p`, the tensor gives only the shape. So `torch.func` draws dropout's masks.
register("bernoulli", Rule(ignores=lambda call: ("self",) if "p" in call.args else (), follows=("out",)))
register(
    "native_dropout _fused_dropout",
    Rule(
        reference=_dropout,
        sample=_sample_dropout,
        scale=lambda call, results: {"out": Scale(4, staged=2)},
        outputs=("out", "mask"),
        drawn=_mask,
        follows=("mask",),
    ),
)
register(
    "rrelu_with_noise rrelu_with_noise_", Rule(reference=_rrelu, overwrites=("noise",), follows=("noise",))
)
