"""Where split runs part if no known mistake fits, and on which ranks."""

from collections.abc import Iterator

from precaudit.diagnose.compare.causes.layouts.view import View
from precaudit.diagnose.compare.locate import programs
from precaudit.diagnose.compare.locate.divergence import Divergence, is_arithmetic
from precaudit.diagnose.compare.locate.origin import origin_of
from precaudit.diagnose.compare.match.runs import Ref
from precaudit.diagnose.compare.outcome import Origin, listed


def unmatched(fork: Divergence) -> tuple[Origin | None, str]:
    view, other = View.both(fork)
    origin = view.likeliest(_candidates(view)) or other.likeliest(_candidates(other))
    said = f"from here to {fork.first.what}, no result was found in the other run"
    if fork.changes:
        said += f"; {origin_of(fork)[1]}"
    return origin, said


def _candidates(view: View) -> list[Ref]:
    """The ops whose results the other run does not have, the likeliest origin first."""
    run, fork = view.run, view.fork
    steps = [r for r in view.unconfirmed if run.site(r).step == fork.step and programs.is_step(run.node(r))]
    steps = [ref for ref in steps if is_arithmetic(run, ref)] or steps
    steps = [ref for ref in steps if not view.is_accumulation(ref)] or steps
    # A result that either run has only sampled cannot be confirmed, and may be the other run's all the same.
    others = (op for ref in view.other.suspects if (op := view.other.run.ops.get(ref)))
    sampled = {(op.site.op, op.site.phase) for op in others if op.own.sampled}
    if (
        steps
        and (first := run.ops.get(steps[0]))
        and (first.own.sampled or (first.site.op, first.site.phase) in sampled)
    ):
        changed = {(change.a, change.b)[view.index] for change in fork.changes}
        return [ref for ref in steps if ref in changed] or steps
    return steps


def remarks(fork: Divergence, origin: Origin | None) -> Iterator[str]:
    side = fork.sides[origin is not None and origin.run == "b"]
    if origin and side.run.ranks > 1:
        ranks = {ref[1] for ref, node in side.run.nodes() if node.site.place == origin.site.place}
        others = sorted(ranks - {origin.site.rank})
        also = f", and rank{'s' * (len(others) > 1)} {listed(others)} ran that op too" if others else " alone"
        yield f"The origin is on rank {origin.site.rank}{also}."
    if fused := [name for name, tensor in fork.start.tensors.items() if not tensor.ordered]:
        yield f"The order of the elements of {listed(fused, 3)} cannot be checked. A wrong one shows later."
