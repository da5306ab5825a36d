"""Comparing what two runs executed: their ops and scalar arguments, apart from casts and shapes."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product

from precaudit.diagnose.compare.match.gaps import FLOOR
from precaudit.diagnose.compare.match.runs import Ref, Run, op_name
from precaudit.numerics.formats import BF16, FP16, FP32, FP64
from precaudit.records.graph import Argument, Node, Role
from precaudit.records.ops import Phase, Site
from precaudit.records.scalars import is_hidden
from precaudit.records.values import Kind

Signature = tuple[str, tuple[tuple[str, Argument], ...]]

_COPIES = ("_to_copy", "clone", "copy", "lift_fresh_copy")
_NO_OP = (Role.STATE, Role.SOURCE, Role.ESCAPE)
_LOWEST = {-fmt.max for fmt in (FP16, BF16, FP32, FP64)} | {-math.inf}
_PLAIN_SUM = "add", (("alpha", 1),)
_SIZED = ("arange", "ones_like", "zeros_like", "zeros", "new_zeros", "ones", "new_ones", "zero")


def is_copy(node: Node) -> bool:
    if node.fused:  # the ops of its reference are the steps
        return True
    return op_name(node) in _COPIES and node.role is not Role.DECISION


def is_step(node: Node) -> bool:
    """Whether the node is a step of the mathematics."""
    return node.role not in _NO_OP and not is_copy(node)


def is_accumulation(site: Site) -> bool:
    """Autograd adds up a parameter's gradients over the micro-batches, which one batch does not need."""
    return (site.op, site.phase) == ("aten.add_", Phase.BACKWARD)


def signature(node: Node) -> Signature:
    name = op_name(node)
    if name in _SIZED:
        return name, ()
    return name, tuple((key, _comparable(value)) for key, value in node.arguments)


def floats(node: Node) -> list[float]:
    return [value for _, value in signature(node)[1] if isinstance(value, float)]


def _comparable(value: Argument) -> Argument:
    """Every format has its own lowest float to mask with, and NaN does not equal itself."""
    if isinstance(value, float) and (value in _LOWEST or math.isnan(value)):
        return "nan" if math.isnan(value) else "lowest"
    return value


@dataclass(frozen=True)
class Change:
    """An op whose arguments differ, or one that only one run has."""

    a: Ref | None
    b: Ref | None
    arguments: tuple[tuple[str, Argument, Argument], ...] = ()


def changes(a: Run, ours: Iterable[Ref], b: Run, theirs: Iterable[Ref], *, counted: bool) -> list[Change]:
    """The ops among `ours` and `theirs` without a twin; those that differ only in arguments come first.

    If the runs repeat their ops equally often, the number of times is `counted` too.
    """
    sides = [
        [ref for ref in sorted(refs) if is_step(run.node(ref))] for run, refs in ((a, ours), (b, theirs))
    ]
    only_a = _without_twin(a, sides[0], b, sides[1], counted)
    only_b = _without_twin(b, sides[1], a, sides[0], counted)
    only_a, only_b = _without_noise(a, only_a, b, only_b)
    found = []
    for ref in list(only_b):
        name, arguments = signature(b.node(ref))
        twins = [other for other in only_a if op_name(a.node(other)) == name]
        twins.sort(key=lambda other: a.site(other).module != b.site(ref).module)
        if twins:
            mine, yours = dict(signature(a.node(twins[0]))[1]), dict(arguments)
            differing = tuple(
                (k, mine.get(k), yours.get(k))
                for k in {**mine, **yours}
                if _differ(mine.get(k), yours.get(k))
            )
            same_axes = _axes(a.node(twins[0])) == _axes(b.node(ref)) is not None
            if differing := tuple(item for item in differing if item[0] != "dim" or not same_axes):
                found.append(Change(twins[0], ref, differing))
            only_a.remove(twins[0])
            only_b.remove(ref)
    alone = [(not b.inputs(ref), Change(None, ref)) for ref in only_b]
    alone += [(not a.inputs(ref), Change(ref, None)) for ref in only_a]
    # An op that reads nothing, such as `zeros`, only prepares for the one that matters.
    return [*found, *(change for _, change in sorted(alone, key=lambda item: item[0]))]


def _differ(x: Argument, y: Argument) -> bool:
    """Numbers that Python computed from two shadows differ by fp64's own rounding, which is no change.

    Nor is a number that is data: `inputs.py` asks whether the runs have the same.
    """
    if is_hidden(x) or is_hidden(y):
        return False
    if isinstance(x, float) and isinstance(y, float):
        return not math.isclose(x, y, rel_tol=FLOOR)
    return x != y


def _without_noise(a: Run, ours: list[Ref], b: Run, theirs: list[Ref]) -> tuple[list[Ref], list[Ref]]:
    """Without the ops whose numbers the other run has too, but for their last bits."""
    distinct = [{signature(run.node(ref)) for ref in refs} for run, refs in ((a, ours), (b, theirs))]
    alike = set()
    for x, y in product(*distinct):
        if x[0] == y[0] and len(x[1]) == len(y[1]):
            pairs = zip(x[1], y[1], strict=True)
            if all(name == other and not _differ(p, q) for (name, p), (other, q) in pairs):
                alike |= {x, y}
    return (
        [ref for ref in ours if signature(a.node(ref)) not in alike],
        [ref for ref in theirs if signature(b.node(ref)) not in alike],
    )


def _axes(node: Node) -> set[int] | None:
    """The op's `dim`, counted from the front, as one run may write -1 where the other writes 2."""
    arguments = dict(node.arguments)
    dims = [int(dim) for dim in re.findall(r"-?\d+", str(arguments.get("dim")))]
    rank = len(node.shape) + (len(dims) if arguments.get("keepdim") is False else 0)
    return {dim % rank for dim in dims} if dims and rank else None


def _without_twin(run: Run, refs: list[Ref], other: Run, others: list[Ref], counted: bool) -> list[Ref]:
    # Twins on the same source line are paired first, so that the op left over is the one that was added.
    available = Counter(signature(other.node(ref)) for ref in others)
    on_line = Counter((signature(other.node(ref)), other.site(ref).place[1:]) for ref in others)
    waiting = []
    for ref in refs:
        key = signature(run.node(ref))
        if on_line[key, run.site(ref).place[1:]] > 0:
            on_line[key, run.site(ref).place[1:]] -= counted
            available[key] -= counted
        else:
            waiting.append((ref, key))
    left = []
    for ref, key in waiting:
        if available[key] > 0:
            available[key] -= counted
        else:
            left.append(ref)
    return left


def arguments_apart(changes: list[Change]) -> float:
    """The largest relative difference between changed arguments; infinite unless all are numbers."""
    apart = 0.0
    for _, x, y in (argument for change in changes for argument in change.arguments):
        numbers = isinstance(x, (int, float)) and isinstance(y, (int, float)) and y
        apart = max(apart, abs(x / y - 1) if numbers else math.inf)  # type: ignore[operator]
    return apart


def without_means(run: Run, refs: set[Ref]) -> set[Ref]:
    """A mean's backward divides by its count, which is a size, and changes when the batch is divided."""
    means = {
        (node.site.file, node.site.line, node.divisor) for _, node in run.nodes() if op_name(node) == "mean"
    }
    return {
        ref
        for ref in refs
        if ((node := run.node(ref)).site.op, node.site.phase) != ("aten.div", Phase.BACKWARD)
        or (node.site.file, node.site.line, dict(node.arguments).get("other")) not in means
    }


def expressions(run: Run, *, sized: bool = False, scalars: bool = True) -> dict[Ref, int]:
    """For each node, a hash of the expression that computed it. Parameters and buffers count by name.

    If the runs have no reason to differ in sizes, the hash is `sized`, and holds those too. Without
    `scalars`, it is that of the ops alone.
    """
    names = {ref: name for name, seen in run.seen(Kind.START).items() for ref in run.refs(seen)}
    found: dict[Ref, int] = {}
    for ref, node in run.nodes():
        terms = [found[earlier] for earlier in run.inputs(ref)]
        inputs = tuple(dict.fromkeys(terms))
        if ref in names:
            found[ref] = hash(names[ref])
        elif is_copy(node) and len(inputs) == 1:
            found[ref] = inputs[0]
        elif node.role in _NO_OP:
            found[ref] = hash(())
        elif node.site.phase is Phase.BACKWARD and signature(node) == _PLAIN_SUM and terms:
            # A cast changes the order in which autograd adds up a tensor's gradients.
            found[ref] = terms[0] + sum(terms[1:] or terms)
        else:
            op = signature(node) if scalars else op_name(node)
            found[ref] = hash((op, node.output, inputs, _sizes(node) if sized else ()))
    return found


def _sizes(node: Node) -> tuple[object, ...]:
    workspace = node.output.startswith("_") and len(node.shape) < 2
    return () if workspace else (node.shape, node.arguments if op_name(node) == "arange" else ())


def show(value: Argument, other: Argument = None) -> str:
    """An argument as the user wrote it, with enough digits to tell it from `other`."""
    if isinstance(value, float) and isinstance(other, (int, float)) and f"{value:.6g}" != f"{other:.6g}":
        return f"{value:.6g}"
    return repr(value)
