"""Saying in an optimizer's own terms how two updates differ: which parameter, and which setting.

A trace holds ops, not `param_groups`. A fused kernel names its settings. In other optimizers, a setting is
recognised by the place that its number has in the dataflow of one parameter's update.
"""

import math
from collections import defaultdict
from collections.abc import Iterator

from precaudit.diagnose.compare.locate import programs
from precaudit.diagnose.compare.locate.divergence import Divergence
from precaudit.diagnose.compare.match.gaps import FLOOR
from precaudit.diagnose.compare.match.runs import Ref, Run
from precaudit.diagnose.compare.outcome import listed
from precaudit.records.graph import Argument, Node
from precaudit.records.ops import Phase
from precaudit.records.values import Kind

_DECAY_FACTOR = "the decay factor (1 - lr * weight_decay)"
_SCALARS = ("other", "scalar", "scalars", "value", "weight", "alpha")
"""What the plain and the foreach ops call their number. `alpha` is last: beside another, it is only 1."""


class Update:
    """The optimizer's ops behind one parameter's new value."""

    def __init__(self, run: Run, name: str, step: int) -> None:
        self.run, self.step = run, step
        self.weights = set(run.refs(run.state(Kind.PARAMETER, name, step - 1)))
        self.written = run.refs(run.seen(Kind.PARAMETER, step).get(name, ()))[:1]
        self.ops = self._behind(self.written)
        roots = [ref for ref in self.ops if programs.op_name(run.node(ref)) in ("sqrt", "rsqrt")]
        self.under_root = self._behind(roots)
        """The root of the second moment, and the ops that lead to it."""

    def _behind(self, refs: list[Ref]) -> set[Ref]:
        found, todo = set(), list(refs)
        while todo:
            ref = todo.pop()
            node = self.run.node(ref)
            in_this_update = (node.site.phase, node.site.step) == (Phase.OPTIMIZER, self.step)
            is_op = programs.is_step(node) or programs.is_copy(node)
            if in_this_update and is_op and ref not in found:
                found.add(ref)
                todo += self.run.inputs(ref)
        return found

    def settings(self) -> dict[str, Argument]:
        """Those with one value. A flat buffer of many parameters may be updated with several."""
        values = defaultdict(set)
        for ref in sorted(self.ops):
            for name, value in self._settings_of(ref):
                values[name].add(value)
        return {name: found.pop() for name, found in values.items() if len(found) == 1}

    def _settings_of(self, ref: Ref) -> Iterator[tuple[str, Argument]]:
        node, inputs = self.run.node(ref), self.run.inputs(ref)
        op, number = programs.op_name(node), _number(node)
        if op.startswith("_fused_"):
            yield from node.arguments
            return
        if number is None or not inputs:
            return
        in_place = node.site.op.endswith("_")
        if op == "mul" and in_place and inputs[0] in self.weights:
            yield _DECAY_FACTOR, number
        elif op == "add" and not self.weights.isdisjoint(inputs[1:]):
            yield "weight_decay", number
        elif op in ("add", "addcdiv") and ref in self.written and len(inputs) > 1:
            if (op, number) != ("add", 1):  # or what it adds has been scaled already
                yield "the step size (lr, with any bias correction)", -number
        elif op in ("mul", "lerp") and in_place and self._is_state(inputs[0]):
            name = "beta2 (or alpha)" if ref in self.under_root else "beta1 (or momentum)"
            yield name, number if op == "mul" else 1 - number
        elif op == "add" and len(inputs) == 1 and node.shape and self._behind(inputs) & self.under_root:
            yield "eps", number

    def _is_state(self, ref: Ref) -> bool:
        """The optimizer brought it along, or has just made it of nothing, as in its first step."""
        if ref in self.weights or self.run.site(ref).phase is not Phase.OPTIMIZER:
            return False
        return ref not in self.ops or "zeros" in self.run.site(ref).op

    def decays(self) -> bool | None:
        """None if the update uses the old weights in a way that may or may not be a decay."""
        settings = self.settings()
        if settings.get(_DECAY_FACTOR, 1) != 1 or settings.get("weight_decay", 0) != 0:
            return True
        readers = [ref for ref in self.ops if not self.weights.isdisjoint(self.run.inputs(ref))]
        if len(readers) != 1:
            return None
        if _DECAY_FACTOR in settings or "weight_decay" in settings:
            return False
        only_adds = programs.op_name(self.run.node(readers[0])) in ("add", "sub", "addcdiv")
        if only_adds and readers == self.written and len(self.run.inputs(readers[0])) > 1:
            return False
        return None


def _number(node: Node) -> float | None:
    arguments = dict(node.arguments)
    value = next((arguments[name] for name in _SCALARS if name in arguments), None)
    return value if isinstance(value, (int, float)) else None


def other_settings(fork: Divergence) -> str:
    """For runs in which only parameters disagree: each setting that differs, with its parameters."""
    decayed, changed = defaultdict(list), defaultdict(list)
    for result in fork.now.disagreeing:
        ours, theirs = Update(fork.a, result.name, fork.step), Update(fork.b, result.name, fork.step)
        decays = ours.decays(), theirs.decays()
        in_a, in_b = ours.settings(), theirs.settings()
        if decays in ((True, False), (False, True)):
            decayed["a" if decays[0] else "b"].append(result.name)
            in_a.pop(_DECAY_FACTOR, None)  # that sentence covers both
            in_a.pop("weight_decay", None)
        for name, x in in_a.items():
            y = in_b.get(name, x)
            if not _same(x, y):
                said = f"{name} is {programs.show(x, y)} in a against {programs.show(y, x)} in b"
                changed[said].append(result.name)

    sentences = []
    for label, names in decayed.items():
        sentences.append(f"{listed(names, 3)} {'is' if len(names) == 1 else 'are'} decayed only in {label}")
    for said, names in changed.items():
        sentences.append(f"for {listed(names, 3)}, {said}")
    return "; ".join(sentences)


def _same(x: Argument, y: Argument) -> bool:
    if isinstance(x, float) and isinstance(y, float):
        return math.isclose(x, y, rel_tol=FLOOR)
    return x == y
