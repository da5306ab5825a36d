"""Taking data out of the scalar arguments of ops: the labels in `pred - y` and in `scores[i, label]`.

A number is data if Python had read it from data before an op took it. What was read before the trace shows
only by how it varies: a setting is one number at its place, and labels are many. Other numbers stay, so that
a report can name an epsilon or a learning rate.

Runs whose hidden numbers differ are `undetermined`, unless another input shows them to be `different_inputs`.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable

import numpy as np

from precaudit.numerics import digests
from precaudit.numerics.formats import FP16, FP32, Format
from precaudit.records.graph import Argument, Node, Role
from precaudit.records.ops import Phase, is_a_launch
from precaudit.records.plain import altered

GIVEN = "given"
"""Until a trace is sealed, a node with this `output` has as its arguments the numbers that Python read."""
READ = ("read", True)
"""Afterwards, this argument marks each source that they came from."""
HIDDEN = "(data)"
"""Stands for a number. A digest of many such numbers may follow, which shows if two runs had the same."""
SELECT = "aten.select_backward"

_OPERANDS = frozenset({"self", "other", "value", "fill_value", "s", "alpha", "min", "max", "weight"})
"""The arguments that stand where a tensor could."""
_LIMITS = frozenset({"start", "end"})

Nodes = dict[int, Node]
Slot = tuple[int, str]
"""A node's key and the name of an argument."""


def is_hidden(argument: Argument) -> bool:
    return isinstance(argument, str) and argument.startswith(HIDDEN)


def without_data(nodes: Nodes, data: Collection[int], summarised: Collection[int]) -> Nodes:
    """`data` are the nodes that hold elements of it, and `summarised` the steps whose reads are lost."""
    given = {key: node for key, node in nodes.items() if node.role is Role.ESCAPE and node.output == GIVEN}
    reads = {key: node for key, node in given.items() if node.inputs[0] in data}
    found = {key: node for key, node in nodes.items() if key not in given}
    for key in _sources(nodes, reads.values(), data):
        found[key] = altered(found[key], arguments=(READ,))
    slots = _with_data(nodes, reads, summarised)
    _hide(found, slots, with_digest=True)
    # No index is a setting, and nothing need show where a list of labels came from.
    for indices in _indices_by_place(nodes):
        _hide(found, indices, with_digest=len(set(indices.values())) > 1)
    return found


def _sources(nodes: Nodes, reads: Iterable[Node], data: Collection[int]) -> list[int]:
    behind, todo = set(), [read.inputs[0] for read in reads]
    while todo:
        key = todo.pop()
        if key in data and key not in behind:
            behind.add(key)
            todo += nodes[key].inputs
    return [key for key in behind if nodes[key].role is Role.SOURCE]


def _operands(node: Node) -> dict[str, float]:
    found: dict[str, float] = {}
    for name, value in node.arguments:
        if (name, value) == ("alpha", 1):  # which every addition has
            continue
        is_operand = name in _OPERANDS or is_a_launch(node.site.op)  # whose names tell nothing
        if (
            is_operand
            and isinstance(value, (int, float))
            and type(value) is not bool
            and math.isfinite(value)
        ):
            found[name] = value
    return found


def _with_data(nodes: Nodes, reads: Nodes, summarised: Collection[int]) -> dict[Slot, float]:
    """The arguments that are data, in the order of execution."""
    known: set[Argument] = set(_read_earlier(nodes))
    found: dict[Slot, float] = {}
    # What a line has used before Python read that number is a literal, which a label only happens to equal.
    literals: set[tuple[str, int, float]] = set()
    lines: set[tuple[str, int]] = set()
    for key, node in nodes.items():
        site = node.site
        if key in reads:
            known.update(number for _, number in node.arguments)
        if not node.arguments or site.phase is Phase.OPTIMIZER or node.role is Role.ESCAPE:
            continue
        line = site.file, site.line
        for name, number in _operands(node).items():
            if (*line, number) in literals:
                continue
            if site.phase is Phase.BACKWARD and line not in lines and not is_a_launch(site.op):
                continue  # backward has only the numbers of its forward op, and its formula's own
            if number in known or (site.step in summarised and line in lines):
                found[key, name] = number
                lines.add(line)
            elif site.phase is Phase.FORWARD:
                literals.add((*line, number))
        if site.op == "aten.slice_backward":
            limits = {name: x for name, x in node.arguments if name in _LIMITS and isinstance(x, int)}
            if not known.isdisjoint(x for x in limits.values() if x):
                found |= {(key, name): x for name, x in limits.items()}  # as in `t : t + 1`
    return found


def _read_earlier(nodes: Nodes) -> set[float]:
    """The floats that came out of an fp32 array, though no read shows it, and that vary at one place."""
    by_place = defaultdict(set)
    for node in nodes.values():
        if not node.arguments or node.site.phase is not Phase.FORWARD:
            continue
        if node.role is Role.ESCAPE or node.returned is not None:
            continue
        for name, number in _operands(node).items():
            # A literal either needs all of fp64's digits, as 0.1 does, or few, as 0.5 does.
            if isinstance(number, float) and _fits(number, FP32) and not _fits(number, FP16):
                by_place[node.site.place, name].add(number)
    return {number for numbers in by_place.values() if len(numbers) > 1 for number in numbers}


def _fits(number: float, fmt: Format) -> bool:
    return math.ldexp(math.frexp(number)[0], fmt.precision).is_integer()


def _indices_by_place(nodes: Nodes) -> Iterable[dict[Slot, float]]:
    """A view has no node, but its backward does."""
    found: dict[object, dict[Slot, float]] = defaultdict(dict)
    for key, node in nodes.items():
        if node.site.op == SELECT and isinstance(index := dict(node.arguments).get("index"), int):
            found[node.site.place][key, "index"] = index
    return found.values()


def _hide(nodes: Nodes, slots: dict[Slot, float], *, with_digest: bool) -> None:
    """All get one digest, since that of a single label could be looked up."""
    text = HIDDEN
    if slots and with_digest:
        distinct = np.array([list(dict.fromkeys(slots.values()))], dtype=np.float64)
        digest = digests.of_sequences(distinct, np.ones(distinct.shape, dtype=bool))[0, 0]
        text += f" {int(digest):x}"
    for key, hidden in slots:
        node = nodes[key]
        arguments = tuple((name, text if name == hidden else value) for name, value in node.arguments)
        nodes[key] = altered(node, arguments=arguments, divisor=None)
