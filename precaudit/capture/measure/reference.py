"""Measuring one op: its result beside the same op in fp64 on the same inputs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from precaudit.capture.devices import allocation
from precaudit.capture.scan.whole import Whole
from precaudit.numerics.formats import FORMATS, FP64, Format, accumulator_for, format_of
from precaudit.numerics.rounding import Shortening, shorten
from precaudit.rules.call import (
    Call,
    is_inexact,
    is_list_type,
    is_tensor_type,
    map_tensors,
    tensors_in,
    wide_dtype,
)
from precaudit.rules.registry import Results, Rule, Scale, Unsupported
from precaudit.rules.sampling import (
    SMALL,
    WHOLE,
    Piece,
    Selector,
    sample_of,
)

READINGS = {"tf32": ("tf32", False), "tf32_away": ("tf32", True), "bf16": ("bf16", False)}
"""Ways in which hardware reads fp32 operands: the format, and whether ties round away from zero."""
_SHORTENINGS = [Shortening(FORMATS[name].precision, away) for name, away in READINGS.values()]
_EVERYTHING = Piece()
_NARROW = frozenset((torch.float32, torch.float16, torch.bfloat16))

Take = Callable[[Tensor], Tensor]


class Cut(NamedTuple):
    """A piece of an op, with contiguous fp64 copies of its real inputs."""

    piece: Piece
    call: Call


class Found(NamedTuple):
    """What a piece says about one result."""

    selector: Selector
    rows: dict[str, Tensor]
    scale: Scale | None


def cut(call: Call, rule: Rule) -> Cut:
    """All of a call, with its inputs in fp64. For an op in place, those are copies."""
    return Cut(_EVERYTHING, widened(call, copy=bool(rule.written(call))))


def cut_out(call: Call, cuts: Mapping[str, Take], take: Take) -> Call:
    """The call with what `take` makes of each tensor, or of its part if the argument has a cut."""
    args = {**call.args}
    for name in args:
        value, cut = args[name], cuts[name] if name in cuts else None  # noqa: SIM401  (every op comes here)
        if is_tensor_type(type(value)):
            args[name] = take(cut(value) if cut else value)
        elif name in call.op.tensors and is_list_type(type(value)):
            args[name] = [t if t is None else take(cut(t) if cut else t) for t in value]
    return Call(call.op, args, None, call.copied)


def widened(call: Call, *, copy: bool = False) -> Call:
    return cut_out(call, {}, partial(_widen, copy=True) if copy else _widen)


def selector_of(piece: Piece, name: str) -> Selector | None:
    """The elements of a result that the piece computes, if any."""
    return WHOLE if piece.outputs is None else piece.outputs.get(name, piece.outputs.get("*"))


def pieces(call: Call, rule: Rule, exhaustive: bool) -> Sequence[Piece]:
    if rule.sample and not exhaustive:
        sizes = list(map(Tensor.numel, call.tensors()))
        if sizes and max(sizes) > SMALL and (min(sizes) or not rule.operands):
            return rule.sample(call) or (_EVERYTHING,)
    return (_EVERYTHING,)


def _widen(part: Tensor, copy: bool = False) -> Tensor:
    # A kernel's fault with strided inputs can be in its fp64 version too, so references get contiguous ones.
    if part.dtype in _NARROW:
        return part.to(torch.float64, memory_format=torch.contiguous_format)
    return part.to(wide_dtype(part.dtype), memory_format=torch.contiguous_format, copy=copy).contiguous()


def run_wide(call: Call, rule: Rule, results: Results, like: Tensor | None = None) -> dict[str, Tensor]:
    """The rule's reference on a call whose tensors are in fp64. `results` are the real op's.

    With `like`, the op writes to memory of ours in that layout if it can.
    """
    call = _asking_for_fp64(call, results)
    if like is not None:
        call = allocation.writing_like(call, like)
    return rule.results(call, rule.reference(call))


def evaluate(call: Call, rule: Rule, results: Results) -> dict[str, Tensor]:
    """`run_wide` that leaves the call's inputs as they are."""
    return run_wide(_unwritten(call, rule), rule, results)


def working_format(call: Call, real: Tensor) -> Format:
    """The narrowest format among an op's tensors. A kernel that is given one may compute in it."""
    narrowest = format_of(real.dtype) or FP64
    for tensor in call.tensors():
        fmt = format_of(tensor.dtype)
        if fmt is not None and fmt.precision < narrowest.precision:
            narrowest = fmt
    return narrowest


def is_unusual(error: Whole, fmt: Format) -> bool:
    """Whether an error is more than a couple of roundings to `fmt`, and a short sum's in fp32."""
    usual = usual_error(fmt)
    return bool(error.rel > usual or error.peak > 2 * usual)


def exceeds_an_approximation(error: Whole, fmt: Format) -> bool:
    """Whether an error is more than a formula for `fmt` may differ from the true one by, rounding aside.

    No sum rounds here, so this allows only the 4 ULPs that math libraries promise in fp32.
    """
    allowed = min(usual_error(fmt), 4 * fmt.eps)
    return bool(error.rel > allowed or error.peak > 2 * allowed)


def usual_error(fmt: Format) -> float:
    return 2 * fmt.unit_roundoff + 16 * accumulator_for(fmt).unit_roundoff


def _asking_for_fp64(call: Call, results: Results) -> Call:
    """Widen whatever else sets the result's dtype: dtype arguments, `out` tensors, integer operands."""
    op = call.op
    promotes = op.is_pointwise and not _has_inexact_array(call)
    if not (promotes or op.dtypes or op.outs):
        return call
    first = next(iter(results.values())).dtype
    inexact = first.is_floating_point or first.is_complex
    changes: dict[str, Any] = {}
    for name in op.dtypes:
        given = call.args.get(name)
        if isinstance(given, torch.dtype):
            changes[name] = wide_dtype(given)
        elif inexact and name == "dtype" and not op.outs and not any(map(is_inexact, call.tensors())):
            changes[name] = wide_dtype(first)
    for name in op.outs:
        changes[name] = map_tensors(_fresh, call.args[name])
    if inexact and promotes:
        operands = [
            n for n in op.tensors if n not in ("condition", "mask", "exponent", *op.outs) and n in call.args
        ]
        changes |= {name: map_tensors(_promoted, call.args[name]) for name in operands}
    return call.replace(**changes) if changes else call


def _has_inexact_array(call: Call) -> bool:
    """Whether an operand with dimensions, which outranks numbers and integers, sets the result's dtype."""
    for tensor in call.tensors():  # noqa: SIM110  (twice as quick, and every op comes here)
        if tensor.ndim and is_inexact(tensor):
            return True
    return False


def _fresh(out: Tensor) -> Tensor:
    return torch.empty(0, dtype=wide_dtype(out.dtype), device=out.device)


def _promoted(tensor: Tensor) -> Tensor:
    return tensor if is_inexact(tensor) else tensor.double()


def check_wide(real: Tensor, wide: Tensor) -> None:
    if wide.dtype is not wide_dtype(real.dtype):
        raise Unsupported(f"on fp64 arguments it returned {wide.dtype}; give it a rule with register_rule")


def references(cuts: list[Cut], rule: Rule, results: Results) -> Iterator[tuple[str, Found]]:
    """Evaluate the pieces, and match what they give to the real results that get a record."""
    for piece, call in cuts:
        wide = evaluate(call, rule, results)
        scales = _scales(_asking_for_fp64(call, results), rule, wide) if rule.scale else {}
        readings: list[dict[str, Tensor]] = []
        for name, real in results.items():
            if name not in wide or not is_recorded(name, real, rule):
                continue
            if (selector := selector_of(piece, name)) is None:
                continue
            check_wide(real, exact := wide[name])
            rows = {"real": selector(real), "exact": piece.trim(exact)}
            if rows["real"].shape != rows["exact"].shape:
                raise Unsupported("in fp64 its result has another shape")
            scale = scales.get(name)
            if scale is not None and (size := scale.magnitude) is not None:
                rows["magnitude"] = piece.trim(size if size.shape == exact.shape else size.expand_as(exact))
                scale = Scale(scale.terms, None, scale.staged)
            if rule.operands and real.dtype is torch.float32 and _may_be_narrow(rows, scale):
                readings = readings or [run_wide(read, rule, results) for read in _read_narrowly(call, rule)]
                rows |= {key: piece.trim(found[name]) for key, found in zip(READINGS, readings, strict=True)}
            yield name, Found(selector, rows, scale)


def add_earlier(found: dict[str, Found], cut: Cut, was: Tensor | None) -> None:
    """Give the result of an in-place op the rows of what it changed. `was` is the shadow of that."""
    rows = found["out" if "out" in found else "self"].rows
    rows["before"] = tensors_in(cut.call["self"])[0]
    if was is not None:
        rows["was"] = was


def is_recorded(name: str, real: Tensor, rule: Rule) -> bool:
    return is_inexact(real) and real.numel() > 0 and name[0] != "_" and name not in rule.follows


def _unwritten(call: Call, rule: Rule) -> Call:
    """A call whose reference may write in place while `call` keeps the inputs."""
    if not (written := rule.written(call)):
        return call
    kept = [name for name in written if name not in call.op.outs and name in call.args]
    return call.replace(**{name: map_tensors(Tensor.clone, call.args[name]) for name in kept})


def _scales(call: Call, rule: Rule, wide: Results) -> Mapping[str, Scale]:
    assert rule.scale is not None
    for name in ("out", "self"):
        if name in wide and not (wide[name].dtype.is_floating_point and wide[name].nbytes):
            return {}
    try:
        return {} if True in map(Tensor.is_complex, call.tensors()) else rule.scale(call, wide)
    except torch.OutOfMemoryError:
        raise  # the host may have room
    except (RuntimeError, IndexError, ValueError):  # the record then says that it has no bound
        return {}


def plausible_error(magnitude: Any, terms: Any) -> Any:
    """The least error that rounded operands could explain.

    TF32 moves a sum by about `2^-12 * sqrt(sum(terms^2))`, which is at least `2^-12 * magnitude / sqrt(n)`.
    """
    return 2.0**-15 * magnitude / terms**0.5


def _may_be_narrow(rows: dict[str, Tensor], scale: Scale | None) -> bool:
    """Whether to try narrower operand formats. On a GPU always, since looking would stall the stream."""
    if not rows["real"].is_cpu or scale is None or "magnitude" not in rows:
        return True
    error = torch.dist(rows["real"], rows["exact"]).item()
    return error > plausible_error(torch.linalg.vector_norm(rows["magnitude"]).item(), scale.terms or 1)


def _read_narrowly(call: Call, rule: Rule) -> Iterator[Call]:
    """The call under each of the `READINGS`."""
    operands = {name: shorten(call[name], *_SHORTENINGS) for name in rule.operands}
    for i, way in enumerate(_SHORTENINGS):
        narrow = _unwritten(call, rule).replace(**{name: read[i] for name, read in operands.items()})
        narrow.read = partial(_read, way)
        yield narrow


def _read(way: Shortening, operand: Tensor) -> Tensor:
    return shorten(operand, way)[0]


def moved(real: Tensor) -> Found:
    """For a large op that only moves data: its own error is zero by definition."""
    selector = sample_of(real)
    part = selector(real).to(wide_dtype(real.dtype))
    return Found(selector, {"real": part, "exact": part}, Scale(1))
