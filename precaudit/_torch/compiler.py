"""Dynamo and Inductor. Importing either takes a second, so that waits until a function here is called."""

import math
import re
import sys
from collections.abc import Callable
from types import CellType, FrameType, FunctionType
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch._ops import HigherOrderOperator as HigherOrderOperator
from torch.fx import GraphModule, Node

from precaudit._torch.hooking import located

COMPILED_FUNCTION, GRAPH_LAUNCHER = "compile_wrapper", "_fn"
"""Dynamo's wrappers around a compiled function, and around code that it must leave alone."""
PACKAGE_RUNS = tuple(located("torch._C._aoti:AOTIModelPackageLoader", name) for name in ("run", "boxed_run"))
"""The methods that launch the kernels of an AOTInductor package."""


def dynamo_switch() -> tuple[Any, str]:
    """The function that switches Dynamo on and off. A compiled function calls it on both ends."""
    return located("torch._dynamo.eval_frame:", "_maybe_set_eval_frame")


def compiled_prologue() -> tuple[Any, str]:
    """A function that a compiled one calls before it notes the dispatcher state to restore."""
    return located("torch._dynamo.eval_frame:", "_is_skip_guard_eval_unsafe_stance")


def graph_prologue() -> tuple[Any, str]:
    """A function that is called with None before any code that Dynamo must leave alone, such as a graph's."""
    return located("torch._dynamo.eval_frame:", "_callback_from_stance")


def inductor_call() -> tuple[Any, str]:
    """The method that launches the kernels of one graph."""
    return located("torch._inductor.output_code:CompiledFxGraph", "__call__")


def recomputation() -> tuple[Any, str]:
    """The function through which non-reentrant checkpointing runs a forward pass again."""
    return torch.utils.checkpoint, "_run_fn_with_dynamo_disabled"


def has_compiled() -> bool:
    """Whether Dynamo has made a graph in this process. Where that cannot be told, it may have."""
    generated = getattr(sys.modules.get("torch._dynamo.convert_frame"), "output_codes", None)
    return bool(getattr(generated, "seen", True))


def dynamo_is_on() -> bool:
    return torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None


def never_compile(function: Callable[..., Any], *, callees: bool = True) -> None:
    """Keep Dynamo out of a function's frames. Unlike `torch.compiler.disable`, it costs nothing per call."""
    frames: Any = torch._C._dynamo.eval_frame
    skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(
        function.__code__, frames._FrameExecStrategy(skip, skip if callees else default)
    )


class CompiledGraph(NamedTuple):
    module: GraphModule
    """What Dynamo captured, before any decomposition."""
    kernel: CellType | None
    """Holds the function that the backend made of it, which takes a list of the graph's inputs.

    None if this torch keeps that where it is not found.
    """


def _switch_caller() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith("precaudit."):
        frame = frame.f_back
    return frame


def compiled_function_frame() -> FrameType | None:
    """The caller of `dynamo_switch` or `compiled_prologue`, if that is a compiled function."""
    frame = _switch_caller()
    return frame if frame.f_code.co_name == COMPILED_FUNCTION else None


def graph_about_to_run() -> CompiledGraph | None:
    """The graph that the caller of `graph_prologue` is about to run, if AOTAutograd compiled it.

    Dynamo always captures the graph afresh, so it is there even if the kernels came from a cache.
    """
    frame = _switch_caller()
    if frame.f_code.co_name != GRAPH_LAUNCHER:
        return None
    forward: Any = frame.f_locals.get("fn")
    module = getattr(getattr(forward, "named_parameters", None), "__self__", None)
    if not isinstance(forward, FunctionType) or module is None:
        return None
    # Its closure holds a list of parameters and one function, under names that releases change.
    kernels = [cell for cell in forward.__closure__ or () if callable(cell.cell_contents)]
    return CompiledGraph(module, kernels[0] if len(kernels) == 1 else None)


def stack_of(node: Node) -> list[tuple[str, int]]:
    """The files and lines that led to a node, the outermost first."""
    found = re.findall(r'^\s*File "(.*)", line (\d+), in ', node.meta.get("stack_trace") or "", re.MULTILINE)
    return [(file, int(line)) for file, line in found]


def module_paths(node: Node) -> list[tuple[str, str, list[str]]]:
    """The modules whose calls led to a node: "L" or "G" for a local or global, its name, and attributes."""
    paths = []
    for path, _ in node.meta.get("nn_module_stack", {}).values():
        if found := re.fullmatch(r"([LG])\['(\w+)'\](.*)", path):
            steps = [step for step in re.findall(r"[^.\[\]']+", found[3]) if step != "_modules"]
            paths.append((found[1], found[2], steps))
    return paths


def sets_state(node: Node) -> bool:
    """Whether a node enters or leaves a block such as `autocast` or `no_grad`."""
    name = getattr(node.target, "__name__", "") if node.op == "call_function" else ""
    return name.startswith(("_enter_", "_exit_", "_set_", "_sdpa_kernel", "_backend_from_string"))


def checkpointed_body(node: Node) -> bool:
    """Whether a node calls its first argument on the others, under activation checkpointing."""
    return isinstance(node.target, HigherOrderOperator) and node.target.name() == "tag_activation_checkpoint"


def is_seeding(func: Any, args: Any) -> bool:
    """Whether this is the op with which Inductor draws one seed for each random op of a graph."""
    return func is torch.ops.aten.randint.low_out and args[0] == torch.iinfo(torch.int64).min


def inductor_numbers(kind: str, seed: Tensor, like: Tensor, bounds: tuple[int, ...] = ()) -> Tensor:
    """What Inductor's `rand`, `randn` or `randint` gives for a seed, flat. Only a compiled kernel knows."""
    from torch._inductor import inductor_prims

    def draw(seeds: Tensor, sized: Tensor) -> Tensor:
        seed = inductor_prims.lookup_seed(seeds, 0)
        if kind == "randint":
            return inductor_prims.randint(*bounds, sized.shape, seed)
        return inductor_prims.random(sized.shape, seed, kind)

    # Any length from two on shares one kernel, and an element's number depends on its index alone.
    sized = torch.empty(max(2, like.numel()), dtype=torch.uint8, device=like.device)
    return torch.compile(draw, dynamic=True, fullgraph=True)(seed.reshape(1).clone(), sized)[: like.numel()]


def compile_stance() -> str:
    from torch._dynamo import eval_frame

    return eval_frame._stance.stance


def as_function(module: GraphModule) -> Callable[..., Any]:
    """A graph's code. Compiling the module itself would use up a limit that the user's models share."""
    return module.forward


GRAPH_CONTEXTS: dict[Any, str] = {
    torch.amp.autocast_mode._enter_autocast: "enter_autocast",
    torch.amp.autocast_mode._exit_autocast: "exit_autocast",
    torch._C._set_grad_enabled: "grad_mode",
}
"""What Dynamo puts into a graph for a `with` statement."""


def nbytes_of_results(node: Node) -> int:
    """As Dynamo saw them, views too. A dynamic size counts as it was then, and an unknown one as zero."""
    total = 0
    for value in torch.utils._pytree.tree_leaves(node.meta.get("example_value")):
        if isinstance(value, Tensor):
            sizes = [size.node.hint or 0 if isinstance(size, torch.SymInt) else size for size in value.shape]
            total += math.prod(sizes) * value.itemsize
    return total
