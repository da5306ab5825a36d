"""The reference of a compiled graph: the ops that Dynamo captured, run eagerly, each at its own line."""

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING, Any

from torch import fx, nn
from torch.fx import GraphModule, Interpreter, Node

from precaudit import _torch
from precaudit.capture.intercept.sites import Place
from precaudit.capture.regions import narrowing
from precaudit.capture.regions.reference import Narrowed, Reference, Trial
from precaudit.records.ops import COMPILED_GRAPH, Site

if TYPE_CHECKING:
    from precaudit.capture.dispatch.mode import Tracer

_COLLECTIVE = "it holds a collective, which a replay would repeat; compile the parts between collectives"
_OWN_STATE = "its graph calls modules whole, whose parameters a replay could change"


listeners: list[Callable[[nn.Module], None]] = []
"""Each is told of the modules that a graph is about to run, as a hook would be in eager code."""


class Graph(Reference):
    compiled = True

    def __init__(self, tracer: "Tracer", module: GraphModule) -> None:
        module = _with_state_as_inputs(module)
        super().__init__(COMPILED_GRAPH, module, _code_in(module))
        self.tracer, self.module = tracer, module
        self.places: dict[Node, Place] = {}
        self.ops: dict[Node, str] = {}
        """The last op that each node was seen to dispatch."""
        self._modules: dict[Node, str] = {}
        self._located: dict[Place, dict[Node, Place]] = {}
        self._narrowed: dict[bool, Narrowed | None] = {}
        self.nbytes = sum(map(_torch.nbytes_of_results, _nodes(module)))
        self.takes_hooks = not any("saved_tensors_hooks" in str(node.target) for node in _nodes(module))
        if any("c10d" in str(node.target) for node in _nodes(module)):
            self.refusal = _COLLECTIVE
        elif any(node.op == "call_module" for node in _nodes(module)) and module.state_dict():
            self.refusal = _OWN_STATE

    def find_modules(self) -> None:
        """Name the module of each node. One graph may serve many, such as all the layers of a model."""
        frames, observer = list(_callers()), self.tracer.observer
        found: dict[Any, nn.Module | None] = {}
        own = (frame.f_locals.get("self") for frame in frames)
        around = [value for value in own if isinstance(value, nn.Module)]
        for node in _nodes(self.module):
            for scope, name, steps in _torch.module_paths(node):
                if (scope, name, *steps) not in found:
                    found[scope, name, *steps] = _module_at(frames, scope, name, steps)
        # Hooks do not fire in compiled code, so this is where a model that it calls is first seen.
        for module in [*reversed(around), *found.values()]:
            if module is not None:
                for listener in listeners:
                    listener(module)
                if not self.tracer.locator.thread.modules:
                    observer.meet(module)
        stack = self.tracer.locator.thread.modules
        names = [observer.models.name(module) for module in around]
        outer = next((name for name in names if name is not None), stack[-1][1] if stack else "")
        for node in _nodes(self.module):
            modules = [found[scope, name, *steps] for scope, name, steps in _torch.module_paths(node)]
            names = [observer.models.name(module) for module in reversed(modules) if module is not None]
            self._modules[node] = next((name for name in names if name is not None), outer)
        known = (observer.models.name(module) for module in [*around, *found.values()] if module is not None)
        self.hides_model = not stack and any(name is not None for name in known)

    def __call__(self, inputs: Sequence[Any], place: Place | None) -> list[Any]:
        if place is None:
            return _torch.tree_leaves(_Replay(self.module, None).run(*inputs))
        locator = self.tracer.locator
        if place not in self._located:
            within = {node: locator.within(place, _torch.stack_of(node), "") for node in self._modules}
            self._located[place] = within
        self.places = self._located[place]
        before = locator.thread.inherited
        try:
            return _torch.tree_leaves(_Replay(self.module, self).run(*inputs))
        finally:
            locator.thread.inherited = before

    def place_of(self, node: Node) -> Place:
        return self.places[node]._replace(module=self._modules[node], replayed=True)

    def narrow(
        self, trial: Trial, backward: bool, step_site: Callable[[str, Place], Site]
    ) -> Narrowed | None:
        if self._narrowed.get(False):  # a wrong forward pass saves wrong values for backward
            return self._narrowed[False]
        if backward not in self._narrowed:
            self._narrowed[backward] = None
            if (found := narrowing.shortest_wrong(self.module, trial, backward)) is not None:
                sites = [
                    step_site(self.ops.get(node, node.name), self.place_of(node)) for node in found.nodes
                ]
                self._narrowed[backward] = Narrowed(
                    tuple(sites), found.unsure, partial(found.keep, self.tracer.builder)
                )
        return self._narrowed[backward]


class _Replay(Interpreter):
    def __init__(self, module: GraphModule, graph: Graph | None) -> None:
        super().__init__(module)
        self.extra_traceback, self.traced = False, graph

    def run_node(self, node: Node) -> Any:
        if _torch.checkpointed_body(node):  # the same mathematics, with a line for each op
            body, *inputs = self.fetch_args_kwargs_from_env(node)[0]
            return _Replay(body, self.traced).run(*inputs)
        if self.traced is None or not node.op.startswith("call_"):
            return super().run_node(node)
        builder = self.traced.tracer.builder
        self.traced.tracer.locator.thread.inherited = self.traced.place_of(node)
        first = builder.next_node
        result = super().run_node(node)
        if builder.next_node > first and (last := builder.node(builder.next_node - 1)):
            self.traced.ops[node] = last.site.op
        return result


def _with_state_as_inputs(module: GraphModule) -> GraphModule:
    """A compiled optimizer's graph holds its tensors as attributes. The kernel gets those first, in order."""
    state = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    if not state:
        return module
    graph = fx.Graph()
    lifted = {name: graph.placeholder(f"state_{i}") for i, (name, _) in enumerate(state)}
    copied: dict[Node, Node] = {}
    for node in module.graph.nodes:
        is_state = node.op == "get_attr" and node.target in lifted
        copied[node] = lifted[node.target] if is_state else graph.node_copy(node, copied.__getitem__)
    return GraphModule(module, graph)


def _nodes(module: GraphModule) -> Iterator[Node]:
    for part in module.modules():
        if isinstance(part, GraphModule):
            yield from (node for node in part.graph.nodes if node.op.startswith("call_"))


def _code_in(module: GraphModule) -> list[Any]:
    """The functions and ops that a graph calls, and the modules that it calls whole."""
    functions = {id(node.target): node.target for node in _nodes(module) if node.op == "call_function"}
    return [*functions.values(), *(part for part in module.modules() if not isinstance(part, GraphModule))]


def _callers() -> Iterator[FrameType]:
    """The frames from the one that Dynamo rewrote to call the graph, up to the compiled function's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not any(name.startswith("__compiled_fn") for name in frame.f_code.co_names):
        frame = frame.f_back
    while frame is not None and frame.f_code.co_name != _torch.COMPILED_FUNCTION:
        yield frame
        frame = frame.f_back


def _module_at(frames: list[FrameType], scope: str, name: str, steps: list[str]) -> nn.Module | None:
    if not frames:
        return None
    value: Any = (frames[0].f_locals if scope == "L" else frames[0].f_globals).get(name)
    for step in steps:
        if isinstance(value, dict):
            value = value.get(step)
        elif isinstance(value, (list, tuple)) and step.isdigit() and int(step) < len(value):
            value = value[int(step)]
        else:
            value = getattr(value, step, None)
    return value if isinstance(value, nn.Module) else None
