"""Looking inside another library's op whose error is unusual, by tracing the ops that its kernel calls."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from torch import Tensor

from precaudit import _torch
from precaudit.capture.measure import reference, sensitivity
from precaudit.capture.scan import whole
from precaudit.capture.scan.whole import Whole
from precaudit.capture.shadow import memory
from precaudit.numerics.formats import FP64, Format
from precaudit.records.graph import Node, Role
from precaudit.records.ops import Inside
from precaudit.records.soundness import Soundness, soundness, working_format
from precaudit.rules.call import Call, is_inexact
from precaudit.rules.registry import Results, Rule

if TYPE_CHECKING:
    from precaudit.capture.dispatch.mode import Tracer


def look_inside(
    new_tracer: Callable[[], "Tracer"], call: Call, rule: Rule, results: Results, exact: Results
) -> dict[str, tuple[Inside, Format]]:
    """Run the kernel again on copies of its inputs, under a trace of its own.

    That trace's shadow is the kernel without its rounding. If it equals `exact`, the kernel's error was
    all rounding. Otherwise the kernel computes something else. A result is left out if neither shows.
    """
    tracer, again = new_tracer(), call.map(_copy)
    provenance, site = tracer.provenance, tracer.builder.site("inside", tracer.locator.place())
    given = {provenance.read(tensor, site).node for tensor in again.tensors()}
    try:
        with _torch.autocast_restored(), _torch.only_mode(tracer):
            rerun = rule.results(again, again.run_kernel())
    except Exception:  # it has just run, so it keeps state of its own; the estimate has to do
        return {}
    for result in rerun.values():  # shows whether an op wrote it, or compiled code or NumPy
        provenance.read(result, site)
    trace = tracer.builder.contents()
    worst = max(map(soundness, trace["ops"]), default=Soundness.SOUND)
    if trace["unaudited"] or worst is Soundness.DOUBTFUL:
        return {}
    # What comes back from Python or NumPy, or was prepared beforehand, is rounded in the shadow too.
    made = [node for key, node in trace["nodes"].items() if key not in given]
    in_sight = not any(map(_hides_rounding, made))
    narrowest = min(map(working_format, trace["ops"]), key=lambda fmt: fmt.precision, default=FP64)
    found = {}
    for name, real in results.items():
        if name not in exact or not is_inexact(real) or not real.numel():
            continue
        if not _repeats(rerun[name], real, exact[name]):
            continue
        shadow = memory.shadow(rerun[name], provenance.memory.state(rerun[name]))
        fmt = min(narrowest, reference.working_format(call, real), key=lambda fmt: fmt.precision)
        left, own = whole.measure(shadow, exact[name]), reference.working_format(call, real)
        differs = reference.exceeds_an_approximation(left, own) or (in_sight and _is_isolated(left, own))
        if worst is Soundness.FAULTY or (differs and in_sight):
            found[name] = Inside.DIFFERS, fmt
        elif not differs:
            found[name] = Inside.ROUNDS, fmt
        elif whole.measure(real, exact[name]).rel <= sensitivity.noise(call, rule, results, exact, name):
            found[name] = Inside.UNSTABLE, fmt
    return found


def _hides_rounding(node: Node) -> bool:
    """An index that Python reads, and that the shadow chose alike, carries none."""
    if node.read is not None:
        return bool(node.read.error or node.flips)
    return node.forced or node.role in (Role.DRAW, Role.SOURCE)


def _is_isolated(error: Whole, fmt: Format) -> bool:
    """Whether a few elements are off by several ULPs. A cheaper approximation would be off in most."""
    return bool(error.peak > whole.JUMP * max(fmt.eps, error.rel))


def _copy(tensor: Tensor) -> Tensor:
    """With the same strides, since a kernel's fault may depend on them."""
    copy = tensor.new_empty(0)
    return copy.set_(tensor.untyped_storage().clone(), tensor.storage_offset(), tensor.shape, tensor.stride())


def _repeats(rerun: Tensor, real: Tensor, exact: Tensor) -> bool:
    """Whether the second run made the error of the first."""
    return bool(whole.measure(real, rerun.to(exact.dtype)).rel <= whole.measure(real, exact).rel / 2)
