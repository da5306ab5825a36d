"""From a wrong result of a compiled graph to the few ops behind it, by compiling runs of its ops alone."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx

from precaudit import _torch
from precaudit.capture.keep.graphs import keep_graph
from precaudit.capture.record.builder import TraceBuilder
from precaudit.capture.regions import judging
from precaudit.capture.regions.copies import Copies
from precaudit.capture.regions.judging import Pair
from precaudit.capture.regions.reference import Trial
from precaudit.records.ops import Inside


@dataclass
class Slice:
    """Consecutive ops of a graph as a graph of their own, with the values that they get in this call."""

    nodes: list[fx.Node]
    module: fx.GraphModule
    trial: Trial
    layout: Any
    """How the trial's flat inputs make up those of the graph."""
    outputs: int = 0
    cotangents: dict[int, Tensor] | None = None
    unsure: bool = False

    def keep(self, builder: TraceBuilder, key: int) -> None:
        """As the reproducer of the result with that node."""
        trial, cotangents = self.trial, self.cotangents
        with _torch.unobserved():
            inputs = _torch.tree_unflatten(trial.copies.inputs(), self.layout)
        seeds = None if cotangents is None else [cotangents.get(i) for i in range(self.outputs)]
        with trial.ambient.restored():
            if (node := builder.node(key)) is not None:
                with builder.lock:
                    keep_graph(builder.keeper, node.site, key, self.module, inputs, seeds, trial.backend)


def shortest_wrong(module: fx.GraphModule, trial: Trial, backward: bool) -> Slice | None:
    """The first op at which the graph goes wrong, with as few of those before it as the fault needs.

    Each attempt costs a compilation, and a model repeats its layers. So the search starts with short runs.
    """
    steps = [
        node for node in module.graph.nodes if node.op.startswith("call_") and not _torch.sets_state(node)
    ]

    @cache
    def wrong(start: int, stop: int) -> Slice | None:
        try:
            part = _cut(module, steps[start:stop], trial)
            return part if _is_wrong(part, backward) else None
        except Exception:  # not every run of ops is a program that compiles
            return None

    stop = _least(len(steps), lambda n: wrong(0, n), first=8)
    if stop is None:
        return None
    length = _least(stop, lambda n: wrong(stop - n, stop), first=1)
    return wrong(stop - (length or stop), stop)


def _least(most: int, holds: Any, first: int) -> int | None:
    """The least count that `holds`: galloping up to one that does, and then by bisection."""
    low, high = 0, min(first, most)
    while not holds(high):
        if high == most:
            return None
        low, high = high, min(4 * high, most)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high


def _cut(module: fx.GraphModule, nodes: list[fx.Node], trial: Trial) -> Slice:
    inside, everything = set(nodes), list(module.graph.nodes)
    earlier = everything[: everything.index(nodes[0])]
    read = {given: None for node in nodes for given in node.all_input_nodes if given not in inside}
    before = [node for node in earlier if node.op.startswith("call_")]
    placeholders = [node for node in everything if node.op == "placeholder"]
    given = [node for node in read if node.op != "get_attr"]
    leading = _subgraph(module, placeholders, before, given)
    with _torch.unobserved():
        leaves = trial.copies.inputs()
    with trial.surroundings([]):
        values = list(leading(*trial.arguments(leaves)))
    # An op that returns several tensors may lie just before the cut.
    flat, spec = _torch.tree_flatten(values)
    with _torch.unobserved():
        copies = Copies(flat, trial.copies.copy)
    used = [node for node in nodes if any(user not in inside for user in node.users)]
    part = _subgraph(module, given, nodes, used)
    computed = {i for i, value in enumerate(flat) if isinstance(value, Tensor) and value.grad_fn is not None}

    def run(inputs: Any, function: Any = part) -> list[Any]:
        return _torch.tree_leaves(function(*_torch.tree_unflatten(list(inputs), spec)))

    return Slice(nodes, part, Trial(run, copies, trial.ambient, computed, backend=trial.backend), spec)


def _subgraph(
    module: fx.GraphModule, inputs: list[fx.Node], nodes: list[fx.Node], outputs: list[fx.Node]
) -> fx.GraphModule:
    """Every block such as `autocast` is entered and left as in the whole graph, whatever is left in it."""
    graph, inside = fx.Graph(), set(nodes)
    copied = {node: graph.placeholder(node.name) for node in inputs}
    for node in module.graph.nodes:
        constant = node.op == "get_attr" and any(user in inside for user in node.users)
        if node in inside or constant or _torch.sets_state(node):
            copied[node] = graph.node_copy(node, copied.__getitem__)
    graph.output(tuple(copied[node] for node in outputs))
    return fx.GraphModule(module, graph)


def _is_wrong(part: Slice, backward: bool) -> bool:
    trial, eager = part.trial, part.trial.results(None)
    part.outputs = 1 + max((int(name.split()[1]) for name in eager if name.startswith("output")), default=-1)
    dtypes = {tensor.dtype for tensor in eager.values()}
    if backward:
        generator, part.cotangents = torch.Generator().manual_seed(0), {}
        for name, tensor in eager.items():
            if name.startswith("output") and tensor.requires_grad:
                drawn = torch.randn(tensor.shape, generator=generator, device="cpu")
                part.cotangents[int(name.split()[1])] = drawn.to(tensor)
        if not part.cotangents:
            return False
        eager = trial.results(None, part.cotangents)
    # With eager's random numbers, so that both draw the same.
    options: Any = {"fallback_random": True} if trial.backend == "inductor" else None
    kernel = torch.compile(
        _torch.as_function(part.module), backend=trial.backend, dynamic=False, options=options
    )
    run: Any = trial.run
    compiled = replace(trial, run=lambda inputs: run(inputs, kernel)).results(None, part.cotangents)
    pairs = [Pair(name, compiled[name], twin, twin) for name, twin in eager.items() if twin.numel()]
    working = judging.narrowest(dtypes)
    suspects = judging.suspects(judging.measure(pairs), working)
    if suspects:
        part.unsure = judging.settle(suspects, trial, part.cotangents, working)
    return any(pair.inside is Inside.DIFFERS for pair in suspects)
