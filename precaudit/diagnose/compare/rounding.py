"""Explaining a gap that is only rounding: which kind, where the bits part, and what amplifies it."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from functools import cached_property

from precaudit.diagnose import accuracy
from precaudit.diagnose.compare import fusion, messages
from precaudit.diagnose.compare.clues import casts, rounded
from precaudit.diagnose.compare.locate import programs
from precaudit.diagnose.compare.locate.marks import MarkIndex, measured_norm
from precaudit.diagnose.compare.match import boundaries
from precaudit.diagnose.compare.match.results import StepResults, pooled
from precaudit.diagnose.compare.match.runs import Ref, Run
from precaudit.diagnose.compare.outcome import Origin, Outcome
from precaudit.numerics.formats import FP32, FP64, Format, find_format
from precaudit.records.graph import Role
from precaudit.records.ops import OpRecord, Phase, Site
from precaudit.records.rounded import Standing
from precaudit.records.values import Kind

_AMPLIFICATION, _JUMP = 100, 8
"""By how much an update or a choice must magnify an error to be named for it. No verdict rests on these."""
_NARROW_SUM = 3
"""Roundings of the result. A fused kernel that only keeps a few intermediates in 16 bits stays below."""
_NORMALISING = ("addcdiv", "div", "sign", "_fused_adam", "_fused_adamw", "_fused_adagrad")


class Rounding:
    def __init__(self, a: Run, b: Run, steps: list[StepResults]) -> None:
        self.a, self.b, self.steps = a, b, steps
        results = [result for step in steps for result in step.results]
        self.differing = [result for result in results if not result.gap.identical]
        if not self.differing and a.steered and b.steered and _overruled(a) != _overruled(b):
            self.differing = results  # only steering has made their bits equal
        self.cones = (
            a.lineage(a.refs(seen for result in self.differing for seen in result.a)),
            b.lineage(b.refs(seen for result in self.differing for seen in result.b)),
        )
        self.ops = [
            [run.ops[ref] for ref in sorted(cone) if ref in run.ops and run.node(ref).role is not Role.MOVE]
            for run, cone in zip((a, b), self.cones, strict=True)
        ]
        self.parted = next((s for s in steps if not all(r.gap.identical for r in s.results)), steps[0])

    def outcome(self) -> Outcome:
        amplifier, said = next(self._amplifiers(), (None, None))
        outcome = self.narrower or self._reordered()
        evidence = (*outcome.evidence, *filter(None, [said]), *fusion.blind_spot(self.a, self.b, self.cones))
        return replace(outcome, amplifier=amplifier, evidence=evidence)

    @cached_property
    def narrower(self) -> Outcome | None:
        """Where one run uses fewer bits. Levels are whole numbers, so no op's format shows a quantiser."""
        stored = rounded.narrower(self.a, self.b)
        quantised = any(each.is_quantised for run in (self.a, self.b) for each in rounded.of_run(run))
        skipped = fusion.skipped_roundings(self.a, self.b, self.cones)
        return (
            (stored if quantised else None) or self._narrower_op() or stored or skipped or self._extra_cast()
        )

    def _extra_cast(self) -> Outcome | None:
        """Both runs use a format, but only one rounds this value to it."""
        cast = casts.extra_cast(self.a, self.b, self.cones, self.differing)
        if cast is None:
            return None
        origin = Origin.at(cast.run, cast.ref)
        return messages.EXTRA_CAST.at(origin, run=cast.run, narrow=cast.format, wide=cast.other)

    def _narrower_op(self) -> Outcome | None:
        """The first op at a place where the other run's narrowest format is wider."""
        modules = [{op.site.module for op in ops} for ops in self.ops]
        keys: list[Callable[[OpRecord], Hashable]] = [
            lambda op: None,
            lambda op: (op.site.module, op.site.phase, op.site.op),
        ]
        updating = {id(op) for run in (self.a, self.b) for op in _on_gradients(run)}

        def by_module(op: OpRecord) -> Hashable:
            return op.site.module, Phase.OPTIMIZER if id(op) in updating else op.site.phase

        if modules[0] == modules[1]:
            keys.append(by_module)
        found = []
        for key in keys:
            narrowest: list[dict[Hashable, Format]] = [{}, {}]
            for table, ops in zip(narrowest, self.ops, strict=True):
                for op in ops:
                    table[key(op)] = min(table.get(key(op), fmt := accuracy.narrowest(op)), fmt, key=_width)
            for table, run, cone in zip(narrowest, (self.a, self.b), self.cones, strict=True):
                # A run that only moves data is as wide as that data.
                moved = (accuracy.narrowest(run.ops[ref]) for ref in cone if ref in run.ops)
                table.setdefault(None, min(moved, key=_width, default=FP32))
            for index, run in enumerate((self.a, self.b)):
                for op in self.ops[index]:
                    fmt, other = accuracy.narrowest(op), narrowest[1 - index].get(key(op))
                    # The other run may not have this op at all, and one that is exact has lost nothing.
                    exact = key is by_module and op.own.measured and not op.own.sampled and not op.own.rel
                    if other is not None and _width(fmt) < _width(other) and not exact:
                        found.append((op.site.step, op.node, run.label, op, fmt, other))
                        break
        if not found:
            return self._narrow_accumulator()
        *_, label, op, fmt, other = min(found, key=lambda item: item[:3])
        hidden = find_format(op.dtype) is FP32 and fmt is not FP32
        message = messages.NARROWER
        if hidden and op.effective_format == fmt.name and op.site.op.startswith("aten."):
            message = messages.NARROWER_PRODUCT
        elif hidden or fmt.precision >= FP32.precision:
            message = messages.NARROWER_OP
        return message.at(Origin(label, op.site), run=label, narrow=fmt, wide=other, hidden=hidden)

    def _narrow_accumulator(self) -> Outcome | None:
        """The formats are the same, but one run alone has a kernel that loses more than its result does."""
        for index, run in ((1, self.b), (0, self.a)):
            others = self.ops[1 - index]
            places = {(op.site.module, op.site.phase) for op in others if adds_narrowly(op)}
            # Which of two calls of one narrow kernel is beyond the threshold is chance.
            shared = {op.site.op for op in others if op.split.narrow_accumulation > op.split.output_rounding}
            for op in filter(adds_narrowly, self.ops[index]):
                if op.site.op in shared or (op.site.module, op.site.phase) in places:
                    continue
                origin, fmt = Origin(run.label, op.site), accuracy.narrowest(op)
                return messages.NARROW_SUM.at(origin, run=run, format=fmt, error=op.own.rel)
        return None

    def _reordered(self) -> Outcome:
        origin, op = self._bits_part()
        fused = self._first_fused(origin, op)
        formats = sorted({accuracy.narrowest(op) for ops in self.ops for op in ops}, key=_width)
        evidence = [messages.NOTHING_NARROWER] if formats and formats[0] is FP32 else []
        if fused:
            outcome = messages.REORDERED.at(fused[0], seen=fused[1])
        elif origin:
            evidence += self._within_bounds(origin.site.module)
            detail = origin.site.module and self._other_ops(origin.site)
            outcome = messages.REORDERED.at(origin, op=op, measured=op and op.own.measured, detail=detail)
        else:
            outcome = messages.REORDERED.at(None, seen=None)
        return replace(outcome, evidence=(*evidence, *self._whole_ulps()))

    def _first_fused(self, origin: Origin | None, op: OpRecord | None) -> tuple[Origin, str] | None:
        """A kernel whose result parts from its reference's, unless the bits have parted before it."""
        for run, cone in zip((self.b, self.a), self.cones[::-1], strict=True):
            for ref, fused in fusion.parted(run, cone).items():
                earlier = run is self.b and op is not None and not op.site.replayed and op.node < ref[0]
                if not earlier and not (origin and origin.site.step < run.site(ref).step):
                    return Origin.at(run, ref), fusion.said(fused)
        return None

    def _other_ops(self, site: Site) -> str:
        """What each run executes in the origin's module that the other does not."""
        there = [
            dict.fromkeys(
                programs.op_name(node)
                for ref in sorted(cone)
                if (node := run.node(ref)).site.module == site.module
                and node.site.phase is site.phase
                and node.role is Role.COMPUTE
            )
            for run, cone in zip((self.a, self.b), self.cones, strict=True)
        ]
        alone = [[name for name in there[i] if name not in there[1 - i]] for i in (0, 1)]
        merged = any(step.alignment.split for step in self.steps) and "batch_norm" in " ".join(alone[0])
        return messages.OTHER_OPS(merged=merged, a=alone[0], b=alone[1]) if all(alone) else ""

    def _within_bounds(self, module: str) -> list[str]:
        bounds = [
            op.bound.worst_case
            for ops in self.ops
            for op in ops
            if op.bound and op.site.module == module and not op.site.replayed
        ]
        if not module or not bounds:
            return []
        text = messages.BEYOND_A_BOUND if max(bounds) > 1 else messages.WITHIN_BOUNDS
        return [text(module=module)]

    def _whole_ulps(self) -> Iterator[str]:
        """Why the same few differences keep turning up, shown on a result that was kept whole."""
        for result in self.parted.results:
            (x, y), gap = result.vectors, result.gap
            fmt = find_format(x.dtype)
            if x.real is None or y.real is None or not fmt or result.combined or not result.a:
                continue
            kept_whole = x.real.shape == (result.a[0].value.numel,) and len(x.real) > 1
            if kept_whole and 0 < gap.relative(gap.real or 0) < 64 * fmt.eps:
                pairs = [(p, q) for p, q in zip(x.real, y.real, strict=True) if p != q]
                steps = sorted(abs(p - q) / _ulp(min(abs(p), abs(q)), fmt) for p, q in pairs)
                median = steps[len(steps) // 2]
                yield messages.WHOLE_ULPS(result=result, count=len(steps), size=len(x.real), median=median)
                return

    def _twins(self, index: int, step: int) -> Iterator[tuple[OpRecord, bool | None]]:
        """Each op of a step, and whether the other run has its bits; None if not even its shadow."""
        others = MarkIndex(op for op in self.ops[1 - index] if op.site.step == step)
        for op in self.ops[index]:
            if op.site.step == step and op.norm:
                twins = others.twins(op)  # equal bits give one mark, up to the order of its fp64 sum
                same = (abs(op.mark.real - twin.mark.real) <= 1e-14 * measured_norm(op) for twin in twins)
                yield op, any(same) if twins else None

    def _bits_part(self) -> tuple[Origin | None, OpRecord | None]:
        b, step = self.b, self.parted
        refs = [(op.node, op.site.rank) for op, same in self._twins(1, step.step) if same is False]
        for diff in boundaries.diffs(self.a, b, step.alignment):
            scaled = diff.backward and not diff.agrees()
            refs += b.refs(diff.b) if not diff.same_bits and not scaled else []
        refs += b.refs(seen for result in step.results if not result.gap.identical for seen in result.b)
        if self.a.ranks != b.ranks and not all(r.gap.identical for r in step.of_kind(Kind.GRADIENT)):
            # A bucket of gradients has no twin in the other run, but it is where their sums are regrouped.
            sums = (op for op in self.ops[1] if op.site.op.startswith("c10d.") and op.site.step == step.step)
            refs += [(op.node, op.site.rank) for op in sums]
        if not refs:
            return None, None
        ref = min(refs)
        # A copy, or the adding up of gradients, only shows a difference that the op before it made.
        while (b.node(ref).role in (Role.MOVE, Role.CAST) or _is_bookkeeping(b, ref)) and b.inputs(ref):
            ref = max(b.inputs(ref))
        return Origin.at(b, ref), b.ops.get(ref)

    def precision_share(self) -> float | None:
        """Errors that both runs make alike cancel, so only the ops without a twin of the same bits count."""
        totals: dict[bool, float] = defaultdict(float)
        for run, cone in zip((self.a, self.b), self.cones, strict=True):
            totals[True] += sum(min(run.node(ref).brought, 1) ** 2 for ref in cone)
        for index in (0, 1):
            # Against a run that is in fp64 throughout, all that fp32 loses is for its narrower format.
            theirs = {accuracy.narrowest(op) for op in self.ops[1 - index]}
            for op, same in self._twins(index, self.parted.step):
                if not same and 0 < op.own.rel < math.inf and not accuracy.is_noise(op):
                    shares = accuracy.shares(op)
                    narrower = theirs == {FP64} and accuracy.narrowest(op) is not FP64
                    for cause, part in shares.items():
                        weight = min(op.own.rel, 1) ** 2 / (sum(shares.values()) or 1)
                        totals[narrower or cause is accuracy.Cause.PRECISION] += part * weight
        return totals[True] / sum(totals.values()) if 0 < sum(totals.values()) < math.inf else None

    def _amplifiers(self) -> Iterator[tuple[Site, str]]:
        yield from self._flips()
        for step in self.steps:
            if not self.a.summarised(step.step) and not self.b.summarised(step.step):
                yield from self._optimizer(step)

    def _flips(self) -> Iterator[tuple[Site, str]]:
        for run, cone in zip((self.b, self.a), self.cones[::-1], strict=True):
            flipped = {ref for ref in cone if run.node(ref).flips and ref not in run.reads}
            # A rounding that the shadows skip is the gap itself, whichever way its halves fall.
            skipped = {each.site.place for each in rounded.of_run(run) if each.standing is Standing.RESTORED}
            flipped = {ref for ref in flipped if run.site(ref).place not in skipped}
            for ref in sorted(flipped & run.ops.keys()):  # `round` and its kin decide and return floats
                yield run.site(ref), flip_sentence(run, ref)
            for ref in sorted(cone) if flipped else ():
                for decision in flipped.intersection(run.inputs(ref)):
                    before = max(map(run.error, [*run.inputs(decision), *run.inputs(ref)]), default=0)
                    if run.error(ref) > _JUMP * before > 0:
                        yield run.site(decision), flip_sentence(run, decision)

    def _optimizer(self, step: StepResults) -> Iterator[tuple[Site, str]]:
        """An update whose gap is far larger, for its size, than that of the gradients."""
        gradients, parameters = step.of_kind(Kind.GRADIENT), step.of_kind(Kind.PARAMETER)
        gradient_gap = pooled(gradients, lambda result: result.gap.real or 0.0)
        update = math.hypot(*(result.moved(self.a) for result in parameters))
        if not gradient_gap or not update or not math.isfinite(gradient_gap):
            return
        worst = max(parameters, key=lambda result: result.gap.real or 0)
        fmt = min(filter(None, (find_format(v.dtype) for v in worst.vectors)), key=_width, default=FP32)
        gap = worst.gap.real or 0
        if gap / update > _AMPLIFICATION * gradient_gap and gap > 16 * fmt.eps * worst.gap.size:
            ref = update_op(self.b, self.b.refs(worst.b))
            if ref is not None:
                after = worst.gap.relative(gap)
                said = messages.AMPLIFIED(before=gradient_gap, after=after, name=worst.name, step=step.step)
                yield self.b.site(ref), said


def _overruled(run: Run) -> list[int]:
    """For each choice that the shadow took otherwise, in how many elements."""
    return [node.flips for _, node in run.nodes() if node.flips]


def update_op(run: Run, refs: list[Ref]) -> Ref | None:
    """The op of a parameter's update that divides by the gradient's size or takes its sign."""
    todo, seen = refs[:1], set()
    while todo:
        ref = todo.pop(0)
        node = run.node(ref)
        if (
            node.site.phase is Phase.OPTIMIZER
            and node.site.step == run.site(refs[0]).step
            and ref not in seen
        ):
            if programs.op_name(node) in _NORMALISING and "other" not in dict(node.arguments):
                return ref
            seen.add(ref)
            todo += run.inputs(ref)
    return None


def flip_sentence(run: Run, ref: Ref) -> str:
    node = run.node(ref)
    return messages.FLIPS(run=run, node=node, size=math.prod(node.shape))


def adds_narrowly(op: OpRecord) -> bool:
    return (
        op.split.narrow_accumulation > _NARROW_SUM * op.split.output_rounding > 0
        and not accuracy.is_noise(op)
    )


def _is_bookkeeping(run: Run, ref: Ref) -> bool:
    node = run.node(ref)
    adds_in_place = programs.op_name(node) == "add" and node.site.op.endswith("_")
    return adds_in_place and node.site.phase is Phase.BACKWARD and len(node.inputs) == 2


def _on_gradients(run: Run) -> list[OpRecord]:
    """The ops outside any module that go on with a step's gradients, as clipping by hand does."""
    found: set[Ref] = set()
    for ref, node in run.nodes():
        if node.site.phase is Phase.FORWARD and not node.site.module:
            given = (earlier for earlier in run.inputs(ref) if run.site(earlier).step == node.site.step)
            if any(earlier in found or run.site(earlier).phase is Phase.BACKWARD for earlier in given):
                found.add(ref)
    return [run.ops[ref] for ref in found if ref in run.ops]


def _width(fmt: Format) -> tuple[int, int]:
    return fmt.precision, fmt.emax


def _ulp(x: float, fmt: Format) -> float:
    return fmt.eps * 2.0 ** max(math.frexp(x)[1] - 1 if x else fmt.emin, fmt.emin)
