"""Every change that precaudit makes to torch's global state. Each lasts for one `with` block.

A method can be replaced only through its entry here. A hook or a setting is changed with torch's own
function, by the module that its entry names. The tests read `current()` before, inside and after a block.
"""

import signal
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch
import torch.cuda.nccl

from precaudit import _torch


@dataclass(frozen=True)
class Method:
    """A function of torch that is replaced by a wrapper around it."""

    owner: Any
    name: str

    @property
    def exists(self) -> bool:
        return self.owner is not None and hasattr(self.owner, self.name)

    def current(self) -> object:
        return None if self.owner is None else vars(self.owner).get(self.name)

    def wrapped(self, wrap: Callable[[Any], Any]) -> AbstractContextManager[None]:
        """Where this torch lacks the function, nothing is wrapped, and `proofs.py` says what that costs."""
        if not self.exists:
            return nullcontext()
        original = getattr(self.owner, self.name)
        wrapper = wrap(original)
        _torch.never_compile(wrapper, callees=self is not MODULE_CALL)
        return self.replaced(wraps(original)(wrapper))

    @contextmanager
    def wrapped_with_overrides(self, wrap: Callable[[Any], Any]) -> Iterator[None]:
        """Wrap it in every subclass that has its own too, even one that is defined inside the block."""
        done: set[type] = set()

        def cover(kind: Any) -> None:
            definer = next(base for base in kind.__mro__ if self.name in vars(base))
            if definer not in done:
                done.add(definer)
                stack.enter_context(Method(definer, self.name).wrapped(wrap))
            for subclass in kind.__subclasses__():
                cover(subclass)

        hook = Method(self.owner, "__init_subclass__")
        earlier: Any = hook.current()

        def defined(kind: Any, **options: Any) -> None:
            onward = earlier.__get__(None, kind) if earlier else super(self.owner, kind).__init_subclass__
            onward(**options)
            cover(kind)

        with ExitStack() as stack:
            cover(self.owner)
            stack.enter_context(hook.replaced(classmethod(defined)))
            yield

    @contextmanager
    def replaced(self, value: object) -> Iterator[None]:
        before, inherited = self.current(), self.name not in vars(self.owner)
        setattr(self.owner, self.name, value)
        try:
            yield
        finally:
            if inherited:
                delattr(self.owner, self.name)
            else:
                setattr(self.owner, self.name, before)


@dataclass(frozen=True)
class Setting:
    """A hook, flag or kernel that is installed through torch's own interface."""

    name: str
    changed_in: str
    current: Callable[[], object]


# These read a tensor's memory without going through the dispatcher.
SHARING = tuple(Method(torch.Tensor, name) for name in ("numpy", "data_ptr", "__dlpack__"))
COPYING = (Method(torch.Tensor, "tolist"),)
PRINTING = Method(*_torch.PRINTING)
# These round Python's numbers to a tensor's format before the dispatcher sees them.
CONSTRUCTING = Method(torch, "tensor"), Method(torch, "as_tensor"), Method(torch.Tensor, "new_tensor")
ASSIGNING = Method(torch.Tensor, "__setitem__")
# A future's callback runs in a thread that has no dispatch mode.
CALLBACKS = tuple(Method(_torch.Future, name) for name in ("then", "add_done_callback"))
# NCCL starts the collectives between these two calls only at the second.
BATCHING = tuple(Method(*where) for where in _torch.BATCHING)
# `DataParallel` copies and adds between GPUs with NCCL calls that bypass the dispatcher.
NCCL_CALLS = tuple(
    Method(torch.cuda.nccl, name)
    for name in ("broadcast", "reduce", "all_reduce", "all_gather", "reduce_scatter")
)
PEER_BROADCASTS = tuple(Method(*where) for where in _torch.PEER_BROADCASTS)
# `precaudit run` starts its trace at the first model call, and applies `--precision` to backward too.
MODULE_CALL = Method(torch.nn.Module, "__call__")
DIFFERENTIATING = tuple(Method(torch.autograd, name) for name in ("backward", "grad"))
# It learns that a process is a rank when that makes its process group.
DEFAULT_GROUP = tuple(Method(*where) for where in _torch.DEFAULT_GROUP)
# Where torch refuses `SyncBatchNorm` on the CPU, it stands in.
SYNC_BATCH_NORM = Method(torch.nn.SyncBatchNorm, "forward"), Method(*_torch.SYNC_BATCH_NORM_CHECK)


# A long run's steps are counted, and its backward passes checked, without a mode.
TENSOR_BACKWARD = Method(torch.Tensor, "backward")
SCALER_SCALE, SCALER_UPDATE = (Method(torch.amp.GradScaler, name) for name in ("scale", "update"))
# Hooks do not fire in a module that was compiled in place, and make one that was wrapped warn.
MODULE_COMPILED = Method(*_torch.MODULE_COMPILED)
GLOBAL_HOOK_WARNING = Method(*_torch.GLOBAL_HOOK_WARNING)
# A custom kernel with a reference is a region. Such a Triton kernel's own `run` is replaced too, and
# from torch 2.14 on, such a function's own `apply` and the constructor of its node.
FUNCTION_APPLY = Method(*_torch.FUNCTION_APPLY)
# Once Triton is imported, `capture/triton/launches.py` wraps its launches and its autotuner's trials. Until
# then it has an entry in `sys.meta_path`.
# The program's signal handlers wait for the end of the op that is being audited.
GET_SIGNAL, SET_SIGNAL = Method(signal, "getsignal"), Method(signal, "signal")
# An AOTInductor package runs its kernels without the dispatcher.
PACKAGE_RUNS = tuple(Method(*where) for where in _torch.PACKAGE_RUNS)


def dynamo_switch() -> Method:
    """It tells where compiled functions begin and end."""
    return Method(*_torch.dynamo_switch())


def compiled_prologue() -> Method:
    """The last moment at which a trace can start or end before a compiled function."""
    return Method(*_torch.compiled_prologue())


def graph_prologue() -> Method:
    """It tells that one of a compiled function's graphs is about to run."""
    return Method(*_torch.graph_prologue())


def inductor_call() -> Method:
    """Inductor's kernels run without the dispatcher."""
    return Method(*_torch.inductor_call())


def recomputation() -> Method:
    """Checkpointing may run a forward pass from inside a kernel's backward, where the mode is off."""
    return Method(*_torch.recomputation())


def graph_replay() -> Method:
    """A CUDA graph launches its kernels without the dispatcher."""
    return Method(torch.cuda.CUDAGraph, "replay")


BY_A_TRACE = (
    *SHARING,
    *COPYING,
    PRINTING,
    *CALLBACKS,
    *BATCHING,
    *NCCL_CALLS,
    Setting("CUDAGraph.replay", "capture/session.py", lambda: graph_replay().current()),
    Setting("the dispatch mode", "capture/session.py", _torch.active_modes),
    Setting("module hooks", "capture/observe/hooks.py", _torch.global_module_hooks),
    Setting("optimizer hooks", "capture/observe/hooks.py", _torch.global_optimizer_hooks),
    MODULE_COMPILED,
    GLOBAL_HOOK_WARNING,
    FUNCTION_APPLY,
    *PACKAGE_RUNS,
    GET_SIGNAL,
    SET_SIGNAL,
    Setting("Dynamo's switch", "capture/intercept/unseen.py", lambda: dynamo_switch().current()),
    Setting("a graph's prologue", "capture/regions/dynamo.py", lambda: graph_prologue().current()),
    Setting("Inductor's launch", "capture/regions/dynamo.py", lambda: inductor_call().current()),
    Setting("recomputation", "capture/regions/dynamo.py", lambda: recomputation().current()),
)
BY_A_TRACE_WITH_CUDA = PEER_BROADCASTS
BY_A_STEERED_TRACE = (*CONSTRUCTING, ASSIGNING)
BY_PRECISION = (
    Setting("the emulating mode", "emulate/emulator.py", _torch.active_modes),
    Setting("torch.compile, switched off", "emulate/precision.py", _torch.compile_stance),
    Setting("the fp32 flags", "emulate/flags.py", lambda: _torch.get_fp32_precision("mkldnn", "matmul")),
    Setting("the getter of cudnn.allow_tf32", "_torch/flags.py", _torch.cudnn_tf32_getter),
    Setting("CUDA's autocast policy", "emulate/overrides.py", lambda: _torch.kernels_of("aten::softmax.int")),
    Setting("the unfused LSTM", "emulate/overrides.py", lambda: _torch.kernels_of("aten::lstm.input")),
    Setting("attention's fast path", "emulate/overrides.py", torch.backends.mha.get_fastpath_enabled),
    Setting("a hook that clears autocast's cache", "emulate/precision.py", _torch.global_optimizer_hooks),
)
BY_THE_RUN_COMMAND = (
    MODULE_CALL,
    *DIFFERENTIATING,
    Setting("a hook that counts steps", "experiments/script/follower.py", _torch.global_optimizer_hooks),
    Setting("torch.compile, switched off", "experiments/script/follower.py", _torch.compile_stance),
)
BY_A_FOLLOWED_PROCESS = (*DEFAULT_GROUP, *SYNC_BATCH_NORM)
BY_WINDOWS = (
    MODULE_CALL,
    SCALER_UPDATE,
    Setting(
        "a compiled function's prologue", "capture/intercept/unseen.py", lambda: compiled_prologue().current()
    ),
    Setting("a hook that counts steps", "capture/long_runs/clock.py", _torch.global_optimizer_hooks),
)
BY_A_GUARD = (*BY_WINDOWS, TENSOR_BACKWARD, DIFFERENTIATING[0], SCALER_SCALE, GET_SIGNAL, SET_SIGNAL)
BY_EXPERIMENTS = (Setting("hooks that keep modules' outputs", "experiments/", _torch.global_module_hooks),)
