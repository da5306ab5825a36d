"""A graph that Dynamo captured, and that a compiler got wrong, as a kept program."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from precaudit import _torch
from precaudit.capture.keep import settings, terms
from precaudit.capture.keep.keeper import Keeper
from precaudit.capture.keep.storages import Storages, Stored
from precaudit.capture.keep.terms import Names
from precaudit.records.ops import Site
from precaudit.records.reproducer import source
from precaudit.records.reproducer.kept import Compiled, Program, Statement, Term
from precaudit.records.reproducer.source import Inexpressible
from precaudit.records.soundness import Soundness

_IN_PLACE = "setitem iadd isub imul itruediv ifloordiv imod ipow imatmul iand ior ixor ilshift irshift"
_HIDDEN_WRITES = ("batch_norm", "instance_norm", "embedding")
"""These may update running statistics or renormalise a weight, and their names do not say so."""


def keep_graph(
    keeper: Keeper,
    site: Site,
    node_key: int,
    graph_module: GraphModule,
    inputs: Sequence[Any],
    cotangents: Sequence[Tensor | None] | None,
    backend: str,
    *,
    options: Mapping[str, Any] | None = None,
    dynamic: bool = False,
) -> None:
    """Keep a miscompiled graph as the reproducer of the node's findings, and of an origin at its site.

    `inputs` are tensors, numbers and tuples of those, with the values from before the graph ran. With
    `cotangents`, one for each leaf of its outputs, the gradients are checked too. `options` and `dynamic` go
    to `torch.compile`. Autocast and the grad mode are read here, so call it outside `_torch.unobserved`.
    Only the first call at each place keeps anything. What cannot be kept is said when it is written.
    """
    autocast, grad_enabled = settings.autocast(), torch.is_grad_enabled() or cotangents is not None

    def program() -> _GraphProgram:
        graph = _GraphProgram(graph_module, inputs, autocast)
        given = tuple((name, terms.term(value)) for name, value in (options or {}).items())
        graph.compiled = Compiled(
            backend, given, dynamic, grad_enabled, graph.mutates, graph.seeds(cotangents)
        )
        return graph

    with _torch.unobserved():
        keeper.keep_fault(site, (node_key,), Soundness.FAULTY, program)


class _GraphProgram:
    def __init__(
        self, module: GraphModule, inputs: Sequence[Any], autocast: tuple[tuple[str, str], ...]
    ) -> None:
        self.autocast, self.names = autocast, Names()
        self.storages = Storages(self.names)
        self.compiled: Compiled | None = None
        self.parameters: list[tuple[str, Term]] = []
        self.variables: dict[Node, Term] = {}
        nodes = list(module.graph.nodes)
        placeholders = [node for node in nodes if node.op == "placeholder"]
        if len(placeholders) != len(inputs):
            raise Inexpressible(f"its graph takes {len(placeholders)} inputs, and was given {len(inputs)}")
        for node, value in zip(placeholders, inputs, strict=True):
            self.variables[node] = self._parameter(node, value)
        for node in nodes:
            if node.op == "get_attr":
                self.variables[node] = self._parameter(node, operator.attrgetter(node.target)(module))
        self.calls = [node for node in nodes if node.op.startswith("call_")]
        self.statements = tuple(map(self._statement, self.calls))
        outputs = nodes[-1].args[0]
        self.returned = tuple(map(self._term, outputs if isinstance(outputs, (list, tuple)) else [outputs]))
        self.mutates = any(map(_may_write, self.calls))

    @property
    def nbytes(self) -> int:
        return self.storages.nbytes

    def seeds(self, cotangents: Sequence[Tensor | None] | None) -> tuple[Term, ...] | None:
        if cotangents is None:
            return None
        for cotangent in cotangents:
            if cotangent is not None:
                self.storages.add(cotangent, "cotangent")
        return tuple(terms.term(cotangent, self.storages.name_of) for cotangent in cotangents)

    def build(self) -> tuple[Program, list[Stored]]:
        blocks, inputs = self.storages.copy([]), tuple(self.storages.inputs)
        dtypes = {block.name: block.dtype for block, _ in blocks}
        if any(given.dtype != dtypes[given.block] for given in inputs):
            raise Inexpressible("its inputs view one storage in several dtypes, which fp64 cannot repeat")
        program = Program(
            blocks=tuple(block for block, _ in blocks),
            inputs=inputs,
            parameters=tuple(self.parameters),
            statements=self.statements,
            returned=self.returned,
            settings=settings.flags({given.device.partition(":")[0] for given in inputs} or {"cpu"}),
            autocast=self.autocast,
            modules=settings.defining_modules([node.target for node in self.calls]),
            torch_version=str(torch.__version__),
            compiled=self.compiled,
        )
        return program, blocks

    def _parameter(self, node: Node, value: Any) -> Term:
        if isinstance(value, (list, tuple)):
            return Term("tuple", items=tuple(self._parameter(node, item) for item in value))
        wanted = node.name.removeprefix("l_").replace("self_modules_", "").replace("parameters_", "")
        is_new_tensor = isinstance(value, Tensor) and self.storages.name_of(value) is None
        name = self.storages.add(value, wanted) if is_new_tensor else self.names.new(wanted)
        self.parameters.append((name, terms.term(value, self.storages.name_of)))
        return Term("name", name)

    def _statement(self, node: Node) -> Statement:
        if node.op == "call_module":
            raise Inexpressible(f"its graph calls the module {node.target!r}, and not its ops")
        target = f".{node.target}" if node.op == "call_method" else terms.target(node.target)
        args = tuple(map(self._term, node.args))
        kwargs = tuple((name, self._term(value)) for name, value in node.kwargs.items())
        named = node.users or target == source.ENTER_AUTOCAST
        self.variables[node] = Term("name", self.names.new(node.name) if named else "")
        return Statement(self.variables[node].text, target, args, kwargs)

    def _term(self, value: Any) -> Term:
        return terms.term(value, lambda item: self.variables[item] if isinstance(item, Node) else None)


def _may_write(node: Node) -> bool:
    """A wrong yes costs only a few more lines in the script."""
    if isinstance(node.target, _torch.OpOverload) and _torch.schema(node.target).is_mutable:
        return True
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    if name.strip("_") in _IN_PLACE.split() or any(word in name for word in _HIDDEN_WRITES):
        return True
    if isinstance(node.target, _torch.OpOverloadPacket) or "out" in node.kwargs:
        return True
    # Activations take `inplace` by position too.
    flagged = any(arg is True for arg in (*node.args, *node.kwargs.values()))
    takes_flag = "inplace" in getattr(getattr(node.target, "__code__", None), "co_varnames", ())
    return (name.endswith("_") and not name.endswith("__")) or (flagged and takes_flag)
