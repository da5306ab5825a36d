"""What a node keeps of its result's values: digests, divisors, and how the shadow chose."""

from typing import Any

import torch
from torch import Tensor

from precaudit.capture.devices.staging import with_room
from precaudit.capture.dispatch.plan import Output
from precaudit.capture.measure.choices import wrong_choices
from precaudit.capture.record.builder import TraceBuilder
from precaudit.numerics import sketch
from precaudit.records.graph import Role
from precaudit.rules import decisions
from precaudit.rules.attention_math import SWALLOWING
from precaudit.rules.call import Call
from precaudit.rules.registry import Results, Rule


def values(
    builder: TraceBuilder, key: int, output: Output, call: Call, rule: Rule, real: Tensor, returned: Any
) -> None:
    if output.role is Role.DRAW:
        draw(builder, key, real)
    elif output.holds_tokens:
        # A sampler's model never reads its last token. This shows that another run scores what it drew.
        builder.fill_later(key, "digest", int, sketch.digest(real))
    elif output.weighs_scores and rule.top_scores and (tops := rule.top_scores(call)) is not None:
        lowest = tops.nan_to_num(0, 0, 0).min()
        builder.fill_later(key, "swallowed", lambda top: float(top) < -SWALLOWING, lowest)
    divisor = rule.divisor(call, returned) if rule.divisor and returned is not None else None
    if divisor is not None:
        builder.fill_later(key, "divisor", float, divisor.clone() if isinstance(divisor, Tensor) else divisor)


def draw(builder: TraceBuilder, key: int, real: Tensor) -> None:
    numbers = torch.view_as_real(real) if real.is_complex() else real
    builder.fill_later(key, "digest", int, with_room(lambda x: sketch.digest(x.float()), numbers))


def largest(builder: TraceBuilder, key: int, real: Tensor) -> None:
    """For a result that no scan has given it to. A window shows the headroom to overflow by it."""
    if real.is_floating_point() and real.element_size() > 1:
        builder.fill_later(key, "largest", float, real.nan_to_num(0, 0, 0).abs().max())


def choices(
    builder: TraceBuilder,
    key: int,
    call: Call,
    rule: Rule,
    results: Results,
    name: str,
    shadow: Tensor,
    judged: bool,
) -> bool:
    """Count where the shadow chose otherwise. If the kernel is to be `judged`, ask whether rounding is why.

    Returns whether it is known now that the kernel chose wrongly.
    """
    real = results[name]
    flips = with_room(lambda real, true: ((real != true) & ~true.isnan()).sum(), real, shadow)
    if flips.is_cpu and not flips:
        return False
    builder.fill_later(key, "flips", int, flips)
    if not judged:
        return False
    try:
        wrong = wrong_choices(call, rule, results, name)
    except torch.OutOfMemoryError:
        wrong = wrong_choices(call.on_the_host(), rule, {n: t.cpu() for n, t in results.items()}, name)
    builder.fill_later(key, "wrong_choices", int, wrong)
    return real.is_cpu and bool(wrong)


def ties(builder: TraceBuilder, key: int, wide: Call, chosen: Tensor) -> None:
    count = decisions.ties(wide)
    if not chosen.is_cpu or count:
        builder.fill_later(key, "ties", int, count)
        builder.fill_later(key, "digest", int, sketch.digest(chosen))
